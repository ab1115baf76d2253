import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import cKDTree
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation

from waldo_ros import Camera, Frame
from waldo_ros.geometry.transforms import (
    invert_transform,
    make_local_frames,
    make_transform,
    normalize_vectors,
    transform_points,
)
from waldo_ros.kernels.preprocessing import compute_normals
from waldo_ros.kernels.rigid_fit import fit_rigid_transforms, sample_farthest_points
from waldo_ros.kernels.thinning import thin_points
from waldo_ros.matching.sampling import sample_without_replacement
from waldo_ros.objects.rendering import render_mesh
from waldo_ros.synthetic.shapes import create_box

generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)
CAMERA = Camera(300, 280, 83.2, 57.9)


def sample_pose(rng, center=(0, 0, 0)):
    return make_transform(Rotation.from_quat(rng.normal(size=4)).as_matrix(), center + rng.normal(0, 0.02, 3))


def render_tilted_plane(normal, shape=(120, 160)):
    return (normal[2] / (CAMERA.backproject(np.ones(shape, np.float32)) @ normal)).astype(np.float32)


@given(generators)
def test_inverse_undoes_a_pose(rng):
    pose, points = sample_pose(rng), rng.normal(size=(5, 3))
    assert np.allclose(transform_points(invert_transform(pose), transform_points(pose, points)), points)


@given(generators)
def test_local_frames_are_rotations_with_the_given_z(rng):
    axes = normalize_vectors(np.vstack([rng.normal(size=(5, 3)), np.eye(3)]))
    rotations = make_local_frames(axes * 0, axes)[:, :3, :3]
    assert np.allclose(rotations[:, :, 2], axes)
    assert np.allclose(np.linalg.det(rotations), 1)


@given(generators)
def test_a_rigid_fit_recovers_a_pose_and_ignores_weightless_points(rng):
    pose, source = sample_pose(rng), rng.normal(size=(12, 3))
    target, weights = transform_points(pose, source), rng.uniform(0.1, 1, 12)
    target[:4], weights[:4] = rng.normal(size=(4, 3)), 0
    fitted = fit_rigid_transforms(*(torch.tensor(array, dtype=torch.float32) for array in (source, target, weights)))
    assert np.allclose(fitted, pose, atol=1e-5)  # kernels are single precision


@given(generators)
def test_a_rigid_fit_never_returns_a_reflection(rng):
    source = torch.tensor(rng.normal(size=(8, 3))).float()
    pose = fit_rigid_transforms(source, source * torch.tensor([1, 1, -1]), torch.ones(8))
    assert torch.linalg.det(pose[:3, :3]).item() == pytest.approx(1, abs=1e-5)  # float32


@given(generators)
def test_a_rendered_box_lifts_back_onto_its_faces(rng):
    size, pose = rng.uniform(0.03, 0.1, 3), sample_pose(rng, (0, 0, 0.5))
    shown = render_mesh(create_box(size), pose, CAMERA, 120, 160)
    observed = CAMERA.backproject(shown.depth)[shown.depth > 0]
    assert np.allclose(
        (np.abs(transform_points(invert_transform(pose), observed)) - size / 2).max(axis=1), 0, atol=1e-5
    )
    assert (np.sum(shown.normals[shown.depth > 0] * observed, axis=1) < 0).all()
    # No cracks, and no far side showing through: the silhouette is the corners' hull, and its middle is the near side.
    hull = cv2.convexHull(CAMERA.project(transform_points(pose, create_box(size).vertices)).astype(np.float32))
    inner = [(v, u) for v, u in np.ndindex(30, 40) if cv2.pointPolygonTest(hull, (4 * u, 4 * v), True) > 0.01]
    assert all(shown.depth[4 * v, 4 * u] > 0 for v, u in inner)
    u, v = np.rint(CAMERA.project(pose[:3, 3])).astype(int)
    assert shown.depth[v, u] < pose[2, 3]


@given(generators)
def test_normals_of_a_plane(rng):
    normal = normalize_vectors(np.append(rng.uniform(-0.7, 0.7, 2), -1))
    assert (
        compute_normals(torch.from_numpy(render_tilted_plane(normal)), CAMERA.intrinsics).numpy()[5:-5, 5:-5] @ normal
    ).min() > 0.9999


@given(generators, st.integers(2000, 15000))
def test_a_shrunk_frame_shows_the_same_surface(rng, pixels):
    normal = normalize_vectors(np.append(rng.uniform(-0.3, 0.3, 2), -1))
    small = Frame(np.zeros((120, 160, 3), np.uint8), render_tilted_plane(normal), CAMERA).downscale(pixels)
    assert small.depth.size < 1.03 * pixels
    assert abs(np.mean(small.camera.backproject(small.depth) @ normal - normal[2])) < 5e-5


@given(generators)
def test_thinning_keeps_points_apart_and_leaves_none_uncovered(rng):
    points = rng.normal(size=(400, 3)).astype(np.float32)
    kept, owner = thin_points(points, np.tile(np.float32([0, 0, 1]), (400, 1)), 0.5, 0.0)
    assert pdist(points[kept]).min() >= 0.5
    assert np.linalg.norm(points - points[kept][owner], axis=1).max() < 0.5


@given(generators, st.integers(2, 50))
def test_every_prefix_of_farthest_points_covers_the_cloud(rng, count):
    points = rng.normal(size=(200, 3)).astype(np.float32)
    prefix = points[sample_farthest_points(torch.from_numpy(points[None]), 50)[0, :count]]
    assert cKDTree(prefix).query(points)[0].max() <= pdist(prefix).min() + 1e-5


def test_weighted_draws_follow_the_weights_and_never_repeat():
    rng, weights = np.random.default_rng(0), np.array([1.0, 0, 3, 6])
    draws = sample_without_replacement(torch.from_numpy(weights), 3, torch.from_numpy(rng.random((4000, 4)))).numpy()
    assert (np.sort(draws) == [0, 2, 3]).all()
    assert np.allclose(np.bincount(draws[:, 0]) / 4000, weights / 10, atol=0.025)
