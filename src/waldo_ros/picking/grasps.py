"""Object-frame grasps, expanded by the object's symmetries and weighted by its pose hypotheses."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import cKDTree

from waldo_ros.errors import InputError
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.symmetries import Symmetries
from waldo_ros.geometry.transforms import invert_transform

MAX_GRASPS = 50_000  # after expansion by the symmetries
AXIS_SAMPLE_COUNT = 12  # about a continuous symmetry axis
_FINE_AXIS_SAMPLE_COUNT = 4 * AXIS_SAMPLE_COUNT
_TRANSLATION_TOLERANCE, _ROTATION_TOLERANCE = 0.01, np.radians(15)  # meters and radians, between equal grasps


class RankedGrasp(NamedTuple):
    world_from_gripper: Array
    score: float  # the weight of the hypotheses under which this equals an input grasp; 0 if it cannot be executed
    source: int  # the index of the input grasp that it was expanded from


def expand_grasps(
    object_from_grippers: Array, hypotheses: Sequence[tuple[Array, float]], symmetries: Symmetries
) -> list[RankedGrasp]:
    """Return each grasp under each symmetry, in input order.

    `hypotheses` are (pose, weight) pairs, the reported pose first. All arguments use the mesh file's frame.
    """
    grasps, transforms = np.reshape(object_from_grippers, (-1, 4, 4)), symmetries.sample_transforms(AXIS_SAMPLE_COUNT)
    if len(grasps) * len(transforms) > MAX_GRASPS:
        raise InputError(
            f"{len(grasps)} grasps in {len(transforms)} symmetric places is over the limit of {MAX_GRASPS}"
        )
    candidates = hypotheses[0][0] @ (transforms @ grasps[:, None]).reshape(-1, 4, 4)
    valid_grasp_tree = cKDTree(_embed_poses(symmetries.sample_transforms(_FINE_AXIS_SAMPLE_COUNT) @ grasps[:, None]))
    scores = np.zeros(len(candidates))
    for pose, weight in hypotheses:
        scores += weight * (
            valid_grasp_tree.query(_embed_poses(invert_transform(pose) @ candidates), distance_upper_bound=1)[0] < 1
        )
    return [RankedGrasp(pose, min(float(scores[k]), 1.0), k // len(transforms)) for k, pose in enumerate(candidates)]


def _embed_poses(poses: Array) -> Array:
    """Map `poses` (..., 4, 4) to (N, 12) points whose distance is 1 at the grasp tolerance."""
    scales = np.array([np.sqrt(2) * _ROTATION_TOLERANCE] * 3 + [_TRANSLATION_TOLERANCE])
    return np.asarray(poses[..., :3, :] / scales).reshape(-1, 12)
