"""From an instance's competing hypotheses to its pose distribution, and to the logits of its confidence."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from waldo_ros.geometry.arrays import Array
from waldo_ros.objects.model import ObjectModel
from waldo_ros.verification.selection import Candidate, Instance

# Lengths in diameters.
MAX_POSE_ERROR, MAX_POSITION_ERROR = 0.15, 0.2  # of a right pose, and of an object that is present
_MERGE_DISTANCE = 0.07
_MIN_WEIGHT = 0.005
_MIN_PROBABILITY = 0.002  # weaker competitors are never collected


class PoseDistribution(NamedTuple):
    """The hypotheses that claim the same pixels share a softmax with "nothing is here", whose logit is 0."""

    poses: Array  # (N, 4, 4) of the best hypothesis's object, that one first; no symmetry maps one to another
    weights: Array
    logits: (
        Array  # (3,): that anything is here; then that it is this object at this position; then that it has this pose
    )


def _compute_presence(instance: Instance, model: ObjectModel) -> float:
    """Return the uncalibrated probability that the best hypothesis's object is at its position, in any orientation."""
    position, radius = instance.best.pose[:3, 3], MAX_POSITION_ERROR * model.diameter
    nearby = (
        candidate for candidate in _get_own_candidates(instance) if math.dist(candidate.pose[:3, 3], position) < radius
    )
    return sum(math.exp(candidate.logit) for candidate in nearby) / (1 + _sum_odds(instance))


def compute_pose_distribution(instance: Instance, model: ObjectModel) -> PoseDistribution:
    candidates, total = _get_own_candidates(instance), _sum_odds(instance)
    poses, odds = (
        np.stack([candidate.pose for candidate in candidates]),
        np.exp([candidate.logit for candidate in candidates]),
    )
    weights: Array = np.ones(1)
    kept, correct_fraction = np.zeros(1, int), np.ones(1)
    if len(poses) > 1:
        distances = model.symmetries.compute_distances(poses, poses, model.control_points) / model.diameter
        leaders = np.arange(len(poses))
        for k in range(1, len(poses)):
            leaders[k] = np.argmax((distances[k] < _MERGE_DISTANCE) & (leaders == np.arange(len(poses))))
        weights = np.bincount(leaders, odds / odds.sum(), len(poses))
        kept = np.r_[0, 1 + np.argsort(-weights[1:], kind="stable")[: np.count_nonzero(weights[1:] > _MIN_WEIGHT)]]
        near_distances = (
            model.near_symmetries.compute_distances(poses[:1], poses, model.control_points)[0] / model.diameter
        )
        correct_fraction = np.interp(
            np.minimum(distances[0], near_distances), (0.6 * MAX_POSE_ERROR, 1.2 * MAX_POSE_ERROR), (1, 0)
        )
        poses[1:] = model.symmetries.find_nearest_equivalent(poses[1:], poses[0])
    present, correct = _compute_presence(instance, model) * (1 + total), odds @ correct_fraction
    conditionals = np.clip([present / total, correct / present], _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    return PoseDistribution(
        poses[kept], weights[kept] / weights[kept].sum(), np.array([math.log(total), *logit(conditionals)])
    )


def _get_own_candidates(instance: Instance) -> list[Candidate]:
    """Return the candidates of the best hypothesis's object. One at another scale counts as another object."""
    object_index = instance.best.object_index
    return [
        candidate
        for candidate in instance.candidates
        if candidate.object_index == object_index and candidate.scale == 1
    ]


def _sum_odds(instance: Instance) -> float:
    return sum(math.exp(candidate.logit) for candidate in instance.candidates)
