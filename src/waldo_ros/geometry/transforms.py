"""Rigid motions as 4x4 matrices, named by their frames: `a_from_b` takes points of b to a."""

import cv2
import numpy as np
from numpy.typing import ArrayLike

from waldo_ros.errors import InputError
from waldo_ros.geometry.arrays import Array


def make_transform(rotation: ArrayLike, translation: ArrayLike) -> Array:
    rotation = np.asarray(rotation)
    pose = np.zeros((*rotation.shape[:-2], 4, 4))
    pose[..., :3, :3], pose[..., :3, 3], pose[..., 3, 3] = rotation, translation, 1
    return pose


def validate_transform(transform: ArrayLike, name: str) -> Array:
    """Return a (4, 4) float64 copy of a user's rigid `transform`. `name` is its name in error messages."""
    pose = np.array(transform, float)
    if pose.shape != (4, 4) or not np.isfinite(pose).all():
        raise InputError(f"{name} must be a finite 4x4 matrix; got {pose.tolist()}")
    rotation = pose[:3, :3]
    errors = np.append(rotation.T @ rotation - np.eye(3), pose[3] - (0, 0, 0, 1))
    if np.abs(errors).max() > 0.02 or np.linalg.det(rotation) < 0:
        raise InputError(f"{name} must be a rotation and a translation over the row 0, 0, 0, 1; got {pose.tolist()}")
    return pose


def make_translation(translation: ArrayLike) -> Array:
    return make_transform(np.eye(3), translation)


def make_rotation_about(rotation: Array, pivot: Array) -> Array:
    return make_transform(rotation, pivot - rotation @ pivot)


def transform_points(pose: Array, points: Array) -> Array:
    return points @ np.swapaxes(pose[..., :3, :3], -1, -2) + pose[..., None, :3, 3]


def normalize_vectors(vectors: Array) -> Array:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def make_local_frames(origins: Array, z_axes: Array, x_hints: Array | None = None) -> Array:
    """Return `world_from_local` (..., 4, 4) with `z_axes`, and with x axes as close as possible to `x_hints`."""
    if x_hints is None:
        x_hints = np.eye(3)[np.argmin(np.abs(z_axes), axis=-1)]
    z = normalize_vectors(z_axes.astype(float))
    y = normalize_vectors(np.cross(z, x_hints))
    return make_transform(np.stack([np.cross(y, z), y, z], axis=-1), origins)


def invert_transform(pose: Array) -> Array:
    rotation = np.swapaxes(pose[..., :3, :3], -1, -2)
    return make_transform(rotation, -(rotation @ pose[..., :3, 3:])[..., 0])


def fit_rigid_transform(source: Array, target: Array) -> Array:
    """Return the (4, 4) transform that takes the points `source` (N, 3) nearest to `target`."""
    left, _, right = np.linalg.svd((target - target.mean(axis=0)).T.astype(float) @ (source - source.mean(axis=0)))
    rotation = left * (1, 1, np.linalg.det(left @ right)) @ right
    return make_transform(rotation, target.mean(axis=0) - rotation @ source.mean(axis=0))


def compute_motion(start: Array, end: Array) -> Array:
    """Return (6,): the translation, then the rotation vector, from `start` to `end` in the parent frame's axes."""
    return np.concatenate([end[:3, 3] - start[:3, 3], cv2.Rodrigues(end[:3, :3] @ start[:3, :3].T)[0][:, 0]])


def apply_motion(pose: Array, motion: Array) -> Array:
    return make_transform(cv2.Rodrigues(motion[3:])[0] @ pose[:3, :3], pose[:3, 3] + motion[:3])


def rotate_covariance(covariance: Array, rotation: Array) -> Array:
    """Express the (6, 6) `covariance` of a `compute_motion` vector in other axes, given their (3, 3) `rotation`."""
    block_rotation = np.zeros((6, 6))
    block_rotation[:3, :3] = block_rotation[3:, 3:] = rotation
    return block_rotation @ covariance @ block_rotation.T


def translate_covariance(covariance: Array, offset: Array) -> Array:
    """Express the (6, 6) `covariance` about another origin. `offset` is the old origin minus the new one."""
    jacobian = np.eye(6)
    jacobian[:3, 3:] = np.cross(np.eye(3), offset)
    return jacobian @ covariance @ jacobian.T


def sample_sphere_directions(count: int) -> Array:
    """Return (count, 3) evenly distributed unit vectors, on a Fibonacci spiral."""
    z = 1 - (2 * np.arange(count) + 1) / count
    angle = np.arange(count) * np.pi * (3 - np.sqrt(5))
    return np.stack([np.sqrt(1 - z * z) * np.cos(angle), np.sqrt(1 - z * z) * np.sin(angle), z], axis=1)


def make_look_at_poses(directions: Array, distance: float) -> Array:
    """Return `camera_from_object` (N, 4, 4) for cameras that face the origin from `directions` (N, 3)."""
    return invert_transform(make_local_frames(directions * distance, -directions))
