"""BOP's three pose errors."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.camera import Camera
from waldo_ros.geometry.transforms import make_transform, normalize_vectors, transform_points
from waldo_ros.io.mesh_files import read_mesh
from waldo_ros.kernels.rasterize import render_depth

ERROR_THRESHOLDS = np.arange(1, 11) * 0.05
VSD_DELTA = 0.015
CONTINUOUS_STEPS = 315
_BOUND_VERTEX_COUNT = 256


@dataclass(frozen=True, eq=False)
class EvaluationModel:
    vertices: Array
    faces: Array
    diameter: float
    symmetries: Array


def read_evaluation_model(path: Path, info: dict[str, Any]) -> EvaluationModel:
    mesh, center = read_mesh(path, "mm")
    discrete = np.reshape([np.eye(4).ravel(), *map(np.ravel, info.get("symmetries_discrete", []))], (-1, 4, 4))
    discrete[:, :3, 3] /= 1000
    continuous = []
    for symmetry in info.get("symmetries_continuous", []):
        angles = np.arange(CONTINUOUS_STEPS) * 2 * np.pi / CONTINUOUS_STEPS
        rotations = Rotation.from_rotvec(
            np.outer(angles, normalize_vectors(np.array(symmetry["axis"], float)))
        ).as_matrix()
        offset = np.array(symmetry["offset"], float) / 1000
        continuous.append(make_transform(rotations, offset - rotations @ offset))
    symmetries = (np.concatenate(continuous or [np.eye(4)[None]])[:, None] @ discrete).reshape(-1, 4, 4)
    # Shuffled, so that the first few vertices suffice to reject a wrong symmetry.
    order = np.random.default_rng(0).permutation(len(mesh.vertices))
    vertices = (mesh.vertices + center).astype(np.float32)[order]
    return EvaluationModel(
        vertices, np.argsort(order).astype(np.int32)[mesh.faces], info["diameter"] / 1000, symmetries
    )


def compute_surface_errors(
    model: EvaluationModel, estimate: Array, truth: Array, camera: Camera
) -> tuple[float, float]:
    """Return MSSD in diameters, and MSPD in pixels."""
    true_poses, errors = truth @ model.symmetries, np.full(2, np.inf)
    # A few vertices give a lower bound for each symmetry, which rules out nearly all of them.
    bounds = _compute_max_displacements(model.vertices[:_BOUND_VERTEX_COUNT], estimate, true_poses, camera)
    for index in np.argsort(bounds[:, 0]):
        if np.any(bounds[index] < errors):
            errors = np.minimum(errors, _compute_max_displacements(model.vertices, estimate, true_poses[index], camera))
    return errors[0] / model.diameter, errors[1]


def _compute_max_displacements(vertices: Array, estimate: Array, true_poses: Array, camera: Camera) -> Array:
    """Return (..., 2): the largest displacement of a vertex in meters and in pixels, for `true_poses` (..., 4, 4)."""
    estimated, expected = transform_points(estimate, vertices), transform_points(true_poses, vertices)
    with np.errstate(divide="ignore", invalid="ignore"):
        offsets = estimated - expected, camera.project(estimated) - camera.project(expected)
        squares = np.stack([np.einsum("...i,...i", offset, offset).max(axis=-1) for offset in offsets], axis=-1)
    return np.sqrt(np.where(np.isnan(squares), np.inf, squares))


def compute_vsd_errors(model: EvaluationModel, estimate: Array, truth: Array, camera: Camera, depth: Array) -> Array:
    """Return the visible surface discrepancy for each misalignment tolerance in ERROR_THRESHOLDS."""
    renders = [
        render_depth(model.vertices, model.faces, pose, camera.intrinsics, depth.shape) for pose in (estimate, truth)
    ]
    top, left = (min(window[axis].start for window, _ in renders) for axis in (0, 1))
    bottom, right = (max(window[axis].stop for window, _ in renders) for axis in (0, 1))
    images = np.zeros((3, bottom - top, right - left), np.float32)
    for image, ((rows, columns), rendered) in zip(images, renders, strict=False):
        image[rows.start - top : rows.stop - top, columns.start - left : columns.stop - left] = rendered
    images[2] = depth[top:bottom, left:right]
    v, u = np.nonzero(images[0] + images[1])
    ray_lengths = np.sqrt(1 + ((u + left - camera.cx) / camera.fx) ** 2 + ((v + top - camera.cy) / camera.fy) ** 2)
    estimated, expected, measured = images[:, v, u] * ray_lengths

    def compute_visibility_mask(distance: Array) -> Array:
        return (distance > 0) & ((distance - measured <= VSD_DELTA) | (measured == 0))

    truth_mask = compute_visibility_mask(expected)
    estimate_mask = compute_visibility_mask(estimated) | (truth_mask & (estimated > 0))
    union = np.count_nonzero(truth_mask | estimate_mask)
    residuals = np.abs(estimated - expected)[truth_mask & estimate_mask] / model.diameter
    return 1 - np.count_nonzero(residuals < ERROR_THRESHOLDS[:, None], axis=1) / max(union, 1)
