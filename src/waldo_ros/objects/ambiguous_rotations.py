"""Rotations that nearly preserve an object's shape, so that only texture or a small feature distinguishes them."""

import numpy as np
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.transforms import make_local_frames, make_rotation_about, transform_points
from waldo_ros.hypotheses import HypothesisBatch, get_poses, view_records
from waldo_ros.kernels.launch import CPU
from waldo_ros.kernels.nms import Suppression, suppress_duplicate_poses
from waldo_ros.objects.surface import Surface, pack_surface

MAX_AMBIGUOUS_ROTATIONS = 48
# In diameters.
_MAX_MEAN_RESIDUAL = 0.028
_MAX_QUANTILE_RESIDUAL = 0.016  # a quantile, so that a protrusion such as a handle is ignored
_NMS_DISTANCE = 0.07
_RESIDUAL_QUANTILE = 0.8


def find_ambiguous_rotations(surface: Surface) -> Array:
    points, tree = surface.points[:128], cKDTree(surface.points)
    directions, pivot = estimate_revolution_axes(surface)
    frames = [(axes, _compute_box_center(surface.points, axes)) for axes in compute_shape_axes(surface)]
    frames.append(
        (directions, pivot + directions[:, 0] * (directions[:, 0] @ (_compute_box_center(points, directions) - pivot)))
    )
    transforms = np.concatenate([sample_rotations_about_axes(*frame) for frame in frames])
    residuals = (
        tree.query(transform_points(transforms, points), distance_upper_bound=0.15 * surface.diameter)[0]
        / surface.diameter
    )
    costs = np.minimum(
        residuals.mean(axis=1) / _MAX_MEAN_RESIDUAL,
        np.sort(residuals)[:, int(_RESIDUAL_QUANTILE * len(points))] / _MAX_QUANTILE_RESIDUAL,
    )
    transforms = np.concatenate([np.eye(4)[None], transforms[np.argsort(costs)[: np.count_nonzero(costs < 1)]]])
    batch, suppression = (
        HypothesisBatch.from_poses(transforms[None], 0, CPU),
        Suppression(_NMS_DISTANCE, MAX_AMBIGUOUS_ROTATIONS + 1),
    )
    survivors = suppress_duplicate_poses(
        pack_surface(surface), batch.records, batch.get_descending_order(), suppression
    )
    records = view_records(survivors.numpy()[0, 1:])
    return get_poses(records[records["valid"] != 0])


def compute_shape_axes(surface: Surface) -> tuple[Array, Array]:
    """Return two (3, 3) bases, as columns: the principal axes, and the most frequent normals.

    The second is for cubes and prisms, whose principal axes are degenerate.
    """
    normals = surface.normals[:1000]
    cosines = np.abs(normals @ normals.T)
    votes = np.sum(cosines > 0.98, axis=1)
    first = votes.argmax()
    second = np.argmax(votes - 1e4 * np.maximum(cosines[first] - 0.1, 0))
    normal_axes = make_local_frames(np.zeros(3), normals[first], normals[second] + 1e-6)[:3, :3]
    return np.linalg.eigh(np.cov(surface.points.T))[1], normal_axes


def estimate_revolution_axes(surface: Surface) -> tuple[Array, Array]:
    """Return candidate axes of revolution as (3, 3) columns, best first, and a point (3,) on the best axis."""
    points, normals = surface.points[:2000].astype(float), surface.normals[:2000].astype(float)
    moments, weights = np.cross(points, normals), np.ones((len(points), 1))
    for kernel_scale in np.geomspace(0.1, 0.02, 10) * surface.diameter:
        # For each rotation direction, the translation that best cancels the normal velocity locates the axis.
        translations = -np.linalg.solve(normals.T @ (weights * normals) + np.eye(3), normals.T @ (weights * moments))
        normal_velocities = moments + normals @ translations
        directions = np.linalg.eigh(normal_velocities.T @ (weights * normal_velocities))[1]
        weights = (1 + (normal_velocities @ directions[:, :1] / kernel_scale) ** 2) ** -2
    return directions, np.cross(directions[:, 0], translations @ directions[:, 0])


def sample_rotations_about_axes(axes: Array, pivot: Array) -> Array:
    """Return (144, 4, 4) rotations in 15° steps about each column of `axes`, with and without a 180° flip."""
    rotations = []
    for k in range(3):
        axial_rotations = Rotation.from_rotvec(np.outer(np.arange(24) * np.pi / 12, axes[:, k]))
        rotations += [
            axial_rotations.as_matrix(),
            (axial_rotations * Rotation.from_rotvec(np.pi * axes[:, k - 1])).as_matrix(),
        ]
    return make_rotation_about(np.concatenate(rotations), pivot)


def _compute_box_center(points: Array, axes: Array) -> Array:
    projections = points @ axes
    return axes @ (projections.min(axis=0) + projections.max(axis=0)) / 2
