import numpy as np
import pytest
from reference_scene import INTRINSICS, RECORDED, create_scene_data, floats, integers
from scipy.spatial import cKDTree

from waldo_ros import Camera
from waldo_ros.kernels.cloud import sample_voxel_clouds
from waldo_ros.kernels.launch import CPU
from waldo_ros.kernels.plane import fit_largest_plane
from waldo_ros.kernels.preprocessing import compute_normals
from waldo_ros.kernels.segmentation import segment_color_patches, segment_convex_surfaces

CAMERA = Camera(300, 300, 80, 60)
DEPTH = RECORDED["depth"] / 1e4


@pytest.fixture(scope="module")
def reference_scene():
    return create_scene_data(DEPTH, RECORDED["rgb"], INTRINSICS)


def segment_image(depth, rgb=None):
    scene = create_scene_data(depth, np.zeros((120, 160, 3)) if rgb is None else rgb, CAMERA.intrinsics)
    segments = segment_convex_surfaces(scene, (60, 80), CPU)
    return segments.numpy(), segment_color_patches(scene, segments).numpy()


def compute_purity(labels, other_labels):
    """Return the fraction of pixels that are in the most frequent of `other_labels` within their label."""
    return sum(np.bincount(other_labels[labels == label]).max() for label in np.unique(labels)) / labels.size


def test_normals_match_the_release():
    assert np.abs(compute_normals(floats(DEPTH), INTRINSICS).numpy()[::5, ::5] - RECORDED["normals"]).max() < 0.002


def test_segments_match_the_release(reference_scene):
    segments = segment_convex_surfaces(reference_scene, RECORDED["segments"].shape, CPU).numpy()
    assert min(compute_purity(segments, RECORDED["segments"]), compute_purity(RECORDED["segments"], segments)) > 0.995


def test_color_patches_resemble_the_sequential_ones_of_the_release(reference_scene):
    segments, expected = (
        segment_convex_surfaces(reference_scene, RECORDED["segments"].shape, CPU),
        RECORDED["color_patches"],
    )
    patches = segment_color_patches(reference_scene, segments).numpy()
    assert compute_purity(patches, segments.numpy()) == 1
    assert min(compute_purity(patches, expected), compute_purity(expected, patches)) > 0.75
    assert len(np.unique(patches)) == pytest.approx(len(np.unique(expected)), rel=0.3)


@pytest.mark.parametrize(("shape", "segment_count"), [("step", 2), ("valley", 2), ("ridge", 1), ("flat", 1)])
def test_depth_jumps_and_concave_creases_split_a_surface(shape, segment_count):
    x = np.tile(np.arange(160) - 80.0, (120, 1))
    offsets = {"step": 0.05 * (x > 0), "valley": -np.abs(x) / 700, "ridge": np.abs(x) / 700, "flat": 0 * x}
    segments = segment_image(0.5 + offsets[shape])[0][1:-1, 1:-1]
    assert segments.all()
    assert len(np.unique(segments)) == segment_count


def test_holes_get_no_label_and_colors_split_a_segment():
    depth, rgb = np.full((120, 160), 0.5), np.tile([200, 40, 40], (120, 160, 1))
    depth[:40, :40], rgb[:, 100:] = 0, (40, 40, 200)
    segments, patches = segment_image(depth, rgb)
    assert not segments[:20, :20].any() and not patches[:20, :20].any()
    assert segments[40, 30] == segments[40, 70]
    assert len(np.unique(patches[25:, :46])) == len(np.unique(patches[25:, 54:])) == 1
    assert patches[40, 30] != patches[40, 70]


def test_the_largest_plane_is_fitted_and_faces_the_camera():
    normal, rng = np.array([0.36, -0.48, -0.8]), np.random.default_rng(0)
    depth = -0.6 / (CAMERA.backproject(np.ones((120, 160))) @ normal) + rng.normal(0, 5e-4, (120, 160))
    depth[:50, :90] = 0.4
    plane = fit_largest_plane(create_scene_data(depth, np.zeros((120, 160, 3)), CAMERA.intrinsics), CPU)[0]
    assert np.allclose(plane, (*normal, 0.6), atol=0.002)


def test_voxel_clouds_cover_the_surface_in_ascending_order_of_x(reference_scene):
    clouds, measured = (
        sample_voxel_clouds(reference_scene, DEPTH.shape, 2, floats([0.01, 0.02]), integers([0, 0])),
        Camera(*INTRINSICS).backproject(DEPTH),
    )
    surface = measured[::10, ::10][RECORDED["normals"][::2, ::2, 2] != 0]
    assert clouds.counts[0] > 2 * clouds.counts[1]
    for points, pixels, count, size in zip(
        clouds.points.numpy(), clouds.pixels.numpy(), clouds.counts, (0.01, 0.02), strict=True
    ):
        points, (x, y) = points[:count], pixels[:count].T
        assert np.diff(points[:, 0]).min() > -size
        assert np.abs(measured[y, x] - points).max() < size
        assert cKDTree(points).query(surface)[0].max() < 1.5 * size


def test_edge_samples_of_a_plate_point_across_its_edges():
    depth = np.full((120, 160), 0.5)
    depth[30:90, 40:120] = 0.485
    scene = create_scene_data(depth, np.zeros((120, 160, 3)), CAMERA.intrinsics)
    clouds = sample_voxel_clouds(scene, depth.shape, 2, floats([0.008, 0.008]), integers([0, 1]))
    plain, with_edges = ([part[k, : clouds.counts[k]].numpy() for part in clouds[:2]] for k in range(2))
    assert plain[1][:, 2].max() < -0.5
    points, normals = (part[np.abs(with_edges[1][:, 2]) < 0.3] for part in with_edges)
    assert points[:, 2].max() < 0.486
    for axis, half_size in enumerate([0.0647, 0.0485]):
        for sign in (-1, 1):
            positions = sign * points[sign * normals[:, axis] > 0.9, axis]
            assert len(positions) > 6
            assert np.abs(positions - half_size).max() < 0.008
