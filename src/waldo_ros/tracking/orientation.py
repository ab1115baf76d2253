"""A track's pose against its competing rotations, which shape alone cannot tell from it."""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.frame import Frame
from waldo_ros.objects.library import ObjectLibrary
from waldo_ros.tracking.region_of_interest import (
    INVALID_LOGIT,
    ROTATION_FINAL_STAGE,
    ROTATION_SCREENING_STAGE,
    RegionOfInterest,
)
from waldo_ros.verification.confidence import MAX_POSE_ERROR
from waldo_ros.verification.scorers import DeviceScorers

_MAX_COMPETITORS = 3  # that are refined in full
_MAX_LOGIT_DEFICIT = 8.0  # behind the tracked pose after screening, beyond which a rotation does not compete
_MIN_SWITCH_MARGIN = 2.0
_MAX_OFFSET = 0.25  # diameters; a pose that ICP takes farther is on another instance


class OrientationCheck(NamedTuple):
    pose: Array  # (4, 4) camera_from_centered: the tracked pose refined, or a competitor that is clearly better
    switched: bool
    logit: float  # with the texture features
    margin: float  # over all the competitors together


def check_orientation(
    frame: Frame, noise_scale: float, library: ObjectLibrary, scorers: DeviceScorers, pose: Array
) -> OrientationCheck:
    """`library` holds one object, and `pose` is its (4, 4) camera_from_centered."""
    model, region = library.models[0], RegionOfInterest(frame, noise_scale, library, pose[None], 0.3)

    def find_distinct(poses: Array, reference: Array) -> Array:
        distances = model.near_symmetries.compute_distances(poses, reference[None], model.control_points)[:, 0]
        offsets = np.linalg.norm(poses[:, :3, 3] - pose[:3, 3], axis=1)
        return np.asarray((distances > MAX_POSE_ERROR * model.diameter) & (offsets < _MAX_OFFSET * model.diameter))

    poses = np.concatenate([pose[None], pose @ model.ambiguous_rotations])
    screened = region.fit_poses(poses, library.views, scorers, ROTATION_SCREENING_STAGE)
    finalists = [pose]
    remaining = find_distinct(screened.poses, pose) & (screened.logits > screened.logits[0] - _MAX_LOGIT_DEFICIT)
    while remaining.any() and len(finalists) <= _MAX_COMPETITORS:
        index = np.argmax(np.where(remaining, screened.logits, -np.inf))
        finalists.append(screened.poses[index])
        remaining &= find_distinct(screened.poses, finalists[-1])
    fits = region.fit_poses(np.stack(finalists), library.views, scorers, ROTATION_FINAL_STAGE)
    is_better = find_distinct(fits.poses, fits.poses[0]) & (fits.logits > fits.logits[0] + _MIN_SWITCH_MARGIN)
    best = int(np.argmax(np.where(is_better, fits.logits, -np.inf)))
    competitors = fits.logits[find_distinct(fits.poses, fits.poses[best])]
    margin = fits.logits[best] - logsumexp([INVALID_LOGIT, *competitors])
    return OrientationCheck(fits.poses[best], best > 0, float(fits.logits[best]), float(margin))
