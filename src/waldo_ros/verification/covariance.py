"""How far a right pose may be from the truth.

Errors are (x, y, z) in meters, then a small rotation about the camera's x, y and z in radians, as in ROS.
"""

from collections.abc import Sequence

import numpy as np

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.transforms import normalize_vectors, translate_covariance
from waldo_ros.kernels.structs import IN_HOLE
from waldo_ros.kernels.tolerances import compute_consumer_tolerance
from waldo_ros.objects.model import ObjectModel
from waldo_ros.verification.cascade import CascadeContext
from waldo_ros.verification.scorers import ERROR_SOURCE_COUNT
from waldo_ros.verification.selection import Instance

_UNIFORM_ANGLE_VARIANCE = np.pi**2 / 3
_TYPICAL_PIXEL_COUNT = 1000
_DEPTH_BIAS, _SIZE_ERROR = 0.003, 0.5  # a fraction of the depth, and pixels


def compute_error_sources(context: CascadeContext, instances: Sequence[Instance]) -> Array:
    """Return (instances, sources, 6, 6) about each model's center. A covariance is their sum under fitted weights.

    Noise averages out over a surface. The camera's bias and misregistration do not, so they are separate sources.
    """
    sources = np.zeros((len(instances), ERROR_SOURCE_COUNT, 6, 6))
    if not instances:
        return sources
    positions = np.array([instance.best.pose[:3, 3] for instance in instances])
    depths, rays = positions[:, 2], normalize_vectors(positions)
    diameters = np.array([context.library.models[instance.best.object_index].diameter for instance in instances])
    tolerances = compute_consumer_tolerance(depths, diameters)
    prior = np.where(np.arange(6) < 3, 1, diameters[:, None] ** 2 / 16) / (5 * tolerances[:, None]) ** 2
    measured = np.array([instance.fit.information for instance in instances])
    sources[:, 0] = np.linalg.inv((measured + measured.swapaxes(1, 2)) / 2 + prior[:, None] * np.eye(6))
    pixel_counts, pixel_sizes = (
        np.array([instance.pixel_count for instance in instances]),
        depths / context.scene.intrinsics[0],
    )
    sources[:, 1] = sources[:, 0] * (_TYPICAL_PIXEL_COUNT / pixel_counts)[:, None, None]
    noise_scale = context.scene.noise_scale
    # With neither depth nor a support, the distance is as exact as the apparent size.
    is_from_size = np.array([instance.best.mode == IN_HOLE for instance in instances])
    range_errors = depths * np.where(is_from_size, _SIZE_ERROR * pixel_sizes / diameters, _DEPTH_BIAS * noise_scale)
    sources[:, 2, :3, :3] = rays[:, None] * rays[..., None] * range_errors[:, None, None] ** 2
    sources[:, 3, :3, :3] = np.eye(3) * noise_scale * pixel_sizes[:, None, None] ** 2
    sources[:, 4, 3:, 3:] = np.eye(3) * noise_scale * (pixel_sizes / diameters)[:, None, None] ** 2
    return sources


def compute_symmetry_covariance(pose: Array, model: ObjectModel) -> Array:
    """Return the (6, 6) covariance of the rotations about continuous symmetry axes."""
    symmetries = max(model.symmetries, model.near_symmetries, key=lambda group: len(group.axes))
    if not len(symmetries.axes):
        return np.zeros((6, 6))
    axes, pivot = symmetries.axes @ pose[:3, :3].T, pose[:3, :3] @ symmetries.pivot
    motions = np.hstack([np.cross(pivot, axes), axes])
    return _UNIFORM_ANGLE_VARIANCE * motions.T @ motions


def translate_to_file_origin(covariance: Array, pose: Array, model: ObjectModel) -> Array:
    return translate_covariance(covariance, pose[:3, :3] @ model.center)
