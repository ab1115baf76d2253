"""ROS poses and transforms as matrices, and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from waldo_ros.errors import InputError
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.transforms import make_transform


def decode_transform(transform: Any) -> Array:
    return _make_matrix(transform.translation, transform.rotation)


def decode_pose(pose: Any) -> Array:
    return _make_matrix(pose.position, pose.orientation)


def flatten_poses(poses: Sequence[Array] | Array) -> list[list[float]]:
    """Return x, y, z, and the quaternion with w last, as Python floats: rclpy corrupts any other type."""
    if not len(poses):
        return []
    poses = np.asarray(poses)
    rows: list[list[float]] = np.hstack([poses[:, :3, 3], Rotation.from_matrix(poses[:, :3, :3]).as_quat()]).tolist()
    return rows


def _make_matrix(position: Any, quaternion: Any) -> Array:
    values = [position.x, position.y, position.z, quaternion.x, quaternion.y, quaternion.z, quaternion.w]
    if not (np.isfinite(values).all() and abs(np.linalg.norm(values[3:]) - 1) < 0.1):
        raise InputError(f"a pose must be finite, with a unit quaternion; got {values}")
    return make_transform(Rotation.from_quat(values[3:]).as_matrix(), values[:3])
