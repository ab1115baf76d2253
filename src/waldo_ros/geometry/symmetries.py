"""The turns that leave an object as it was, and poses compared up to those turns."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.transforms import make_rotation_about, make_translation, transform_points

MAX_SYMMETRY_COUNT = 120
_SAME_TURN = np.radians(4)


class Symmetries(NamedTuple):
    """In the object's frame. `pose @ turn`, spun by any angle about any of the axes, is as right as `pose`."""

    turns: Array  # (N, 4, 4), the identity first
    axes: Array  # unit directions: none, one for a turned part, or three for a ball
    pivot: Array  # a point on the axes

    @classmethod
    def none(cls) -> Symmetries:
        return cls(np.eye(4)[None], np.zeros((0, 3)), np.zeros(3))

    def translate(self, offset: Array) -> Symmetries:
        """For a frame in which every point of the object lies `offset` farther."""
        return Symmetries(
            make_translation(offset) @ self.turns @ make_translation(-offset), self.axes, self.pivot + offset
        )

    def sample_transforms(self, steps: int) -> Array:
        """Every turn, with each axis in so many steps."""
        angles = np.arange(1, steps) * 2 * np.pi / steps
        rotations = Rotation.from_rotvec(np.vstack([np.zeros(3), *(np.outer(angles, axis) for axis in self.axes)]))
        return (self.turns[:, None] @ make_rotation_about(rotations.as_matrix(), self.pivot)).reshape(-1, 4, 4)

    def find_nearest_equivalent(self, poses: Array, reference: Array) -> Array:
        """Each pose's equal that is turned least from the reference. Both may be batches that broadcast."""
        if len(self.turns) == 1 and not len(self.axes):
            return np.broadcast_arrays(poses, reference)[0].copy()
        options, back = poses[..., None, :, :] @ self.turns, reference[..., None, :3, :3].swapaxes(-1, -2)
        left = back @ options[..., :3, :3]
        if len(self.axes) == 1:
            axis, skew = self.axes[0], left - left.swapaxes(-1, -2)
            angle = np.arctan2(skew[..., (1, 2, 0), (2, 0, 1)] @ axis, _trace(left) - left @ axis @ axis)
            spins = Rotation.from_rotvec(np.outer(angle, axis)).as_matrix().reshape(left.shape)
            options = options @ make_rotation_about(spins, self.pivot)
        elif len(self.axes):
            options = options @ make_rotation_about(left.swapaxes(-1, -2), self.pivot)
        best = _trace(back @ options[..., :3, :3]).argmax(axis=-1)[..., None, None, None]
        options = np.broadcast_to(options, (*left.shape[:-2], 4, 4))
        return np.take_along_axis(options, best, axis=-3)[..., 0, :, :]

    def compute_distances(self, poses: Array, others: Array, probes: Array) -> Array:
        """(poses, others): the largest shift of a probe that no symmetry explains."""
        shifts = transform_points(self.find_nearest_equivalent(poses[:, None], others[None]) - others, probes)
        return np.linalg.norm(shifts, axis=-1).max(axis=-1)

    def describe(self) -> str:
        if len(self.axes) > 1:
            return "the same from every side"
        if len(self.axes):
            direction = ", ".join(f"{value:g}" for value in self.axes[0].round(2) + 0)
            return f"the same at any turn about ({direction})" + ", and end over end" * (len(self.turns) > 1)
        return f"the same {len(self.turns)} ways round" if len(self.turns) > 1 else "not symmetric"


def deduplicate_rotations(turns: Array) -> Array:
    """Without those that repeat an earlier one's rotation."""
    rotations = turns[:, :3, :3].reshape(-1, 9)
    return turns[~np.tril(rotations @ rotations.T > 1 + 2 * np.cos(_SAME_TURN), -1).any(axis=1)]


def compute_group_closure(turns: Array) -> Array:
    """These turns and all that they make in a row; or, where there is no end to them, over MAX_SYMMETRY_COUNT."""
    group, known = deduplicate_rotations(turns), 0
    while known < len(group) <= MAX_SYMMETRY_COUNT:
        known, fresh = len(group), group[known:]
        for turn in turns:
            group = deduplicate_rotations(np.concatenate([group, fresh @ turn]))[: MAX_SYMMETRY_COUNT + 1]
    return group


def _trace(matrices: Array) -> Array:
    return np.trace(matrices, axis1=-2, axis2=-1)
