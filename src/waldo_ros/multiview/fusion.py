"""The observations of several views, fused into instances.

A pose has the logit of its most confident view. Other views add half of theirs where they favor it, since views
of one object err together, and subtract where they see through it. Poses at one position then compete in a softmax.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.transforms import apply_motion, compute_motion, translate_covariance
from waldo_ros.multiview.hand_eye import CalibrationError
from waldo_ros.multiview.observations import CameraView, Observation

_SAME_POSE_DISTANCE, _SAME_POSITION_DISTANCE = 0.15, 0.25  # diameters
_AGREEMENT_WEIGHT, _MAX_LOGIT = 0.5, 7.0
_PENALTY_BY_FREE_SPACE = (0.03, 0.3), (0.0, 8.0)
_MIN_MEASUREMENT_PRESENCE = 0.1
_MAX_SKEW = 0.05  # seconds; an older view of a moving object is not averaged with a newer one
_CALIBRATION_SIGMAS = np.array([0.002] * 3 + [0.005] * 3)  # meters and radians


class FusedInstance(NamedTuple):
    estimate: Observation
    sources: list[tuple[int, int]]  # the indices of each view and of its observation, the most confident first


class _Vote(NamedTuple):
    source: tuple[int, int]
    observation: Observation
    pose: Array  # of one of its hypotheses
    aligned_pose: Array  # the same, with the view's calibration error removed
    probability: float
    is_reported: bool  # it is the observation's first hypothesis


@dataclass(eq=False)
class _Pose:
    votes: list[_Vote]  # at most one of each view, the most confident first
    logit: float = 0.0
    competitors: list["_Pose"] = field(default_factory=list)

    @property
    def leader(self) -> _Vote:
        return self.votes[0]


def fuse_views(views: Sequence[CameraView], errors: Sequence[CalibrationError]) -> list[FusedInstance]:
    """Return the instances of any confidence, the most confident first."""
    votes = [
        vote
        for view_index, (view, error) in enumerate(zip(views, errors, strict=True))
        for index, observation in enumerate(view.observations)
        for vote in _create_votes((view_index, index), observation, error)
    ]
    votes.sort(key=lambda vote: (not vote.observation.is_independent, -vote.probability))
    views = [
        replace(view, world_from_camera=error.correction @ view.world_from_camera) if error.distance else view
        for view, error in zip(views, errors, strict=True)
    ]
    poses = _group_votes(votes)
    for pose in poses:
        pose.logit = _compute_logit(pose, views)
    # Which camera is wrong is unknown, so a large error is the uncertainty of every pose.
    large_error = max((error.distance for error in errors if error.is_large), default=0.0)
    instances = [_create_instance(pose, views, large_error) for pose in _select_poses(poses)]
    return sorted(instances, key=lambda instance: -instance.estimate.confidence)


def _create_votes(source: tuple[int, int], observation: Observation, error: CalibrationError) -> list[_Vote]:
    """Small calibration errors average out in the fused pose, so they are removed only for the association."""
    aligned = observation.transform(error.correction)
    observation = aligned if error.is_large else observation
    probabilities = np.minimum(observation.presence * observation.weights, observation.confidence)
    probabilities[0] = observation.confidence
    return [
        _Vote(source, observation, observation.poses[k], aligned.poses[k], float(probability), k == 0)
        for k, probability in enumerate(probabilities)
    ]


def _group_votes(votes: Sequence[_Vote]) -> list[_Pose]:
    poses: list[_Pose] = []
    positions = np.zeros((len(votes), 3))
    for vote in votes:
        model, matches = vote.observation.model, []
        offsets = np.linalg.norm(positions[: len(poses)] - vote.aligned_pose[:3, 3], axis=1)
        for pose in (poses[k] for k in np.flatnonzero(offsets < _SAME_POSE_DISTANCE * model.diameter)):
            is_other_view = all(other.source[0] != vote.source[0] for other in pose.votes)
            if pose.leader.observation.object == vote.observation.object and is_other_view:
                pair = vote.aligned_pose[None], pose.leader.aligned_pose[None]
                matches.append((model.near_symmetries.compute_distances(*pair, model.control_points)[0, 0], pose))
        distance, nearest = min(matches, key=lambda match: match[0], default=(np.inf, None))
        if nearest and distance < _SAME_POSE_DISTANCE * model.diameter:
            nearest.votes.append(vote)
        elif vote.observation.is_independent:
            positions[len(poses)] = vote.aligned_pose[:3, 3]
            poses.append(_Pose([vote]))
    return poses


def _compute_logit(pose: _Pose, views: Sequence[CameraView]) -> float:
    logits = logit(np.clip([vote.probability for vote in pose.votes], 1e-6, 1 - 1e-6))
    agreeing = {vote.source[0] for vote in pose.votes if vote.observation.presence > 0.5} | {pose.leader.source[0]}
    free_space = [
        view.measure_free_space(pose.leader.observation.model, pose.leader.aligned_pose)
        for index, view in enumerate(views)
        if index not in agreeing
    ]
    raised = min(logits[0] + _AGREEMENT_WEIGHT * np.maximum(logits[1:], 0).sum(), max(logits[0], _MAX_LOGIT))
    return float(raised - np.interp(free_space, *_PENALTY_BY_FREE_SPACE).sum())


def _select_poses(poses: Sequence[_Pose]) -> list[_Pose]:
    selected: list[_Pose] = []
    positions, diameters = np.zeros((len(poses), 3)), np.zeros(len(poses))
    owners: dict[tuple[int, int], _Pose] = {}
    for pose in sorted(poses, key=lambda pose: -pose.logit):
        position, diameter = pose.leader.aligned_pose[:3, 3], pose.leader.observation.model.diameter
        is_near = np.linalg.norm(positions - position, axis=1) < _SAME_POSITION_DISTANCE * diameters.clip(max=diameter)
        rivals = [owners[vote.source] for vote in pose.votes if vote.source in owners]
        rivals += [selected[k] for k in np.flatnonzero(is_near) if not _are_distinct(pose, selected[k])]
        if rivals:
            rivals[0].competitors.append(pose)
        else:
            positions[len(selected)], diameters[len(selected)] = position, diameter
            selected.append(pose)
        for vote in pose.votes:
            owners.setdefault(vote.source, rivals[0] if rivals else pose)
    return selected


def _are_distinct(first: _Pose, second: _Pose) -> bool:
    """Return whether one view reports both, as it does two stacked plates."""
    first_views, second_views = (
        {vote.source[0] for vote in pose.votes if vote.is_reported and vote.observation.is_independent}
        for pose in (first, second)
    )
    return bool(first_views & second_views)


def _create_instance(best: _Pose, views: Sequence[CameraView], large_error: float) -> FusedInstance:
    leader, odds = best.leader.observation, np.exp(best.logit)
    # The leader's own competitors are already in its probability.
    others = [pose for pose in best.competitors if pose.leader.source != best.leader.source]
    total = 1 + odds + sum(np.exp(pose.logit) for pose in others)
    object_poses = [best, *(pose for pose in best.competitors if pose.leader.observation.object == leader.object)]
    confidence = float(odds / total)
    ambiguity = (leader.presence - leader.confidence) / max(1 - leader.confidence, 1e-9)
    presence = confidence + ambiguity * min(1 - confidence, 1 - leader.confidence)
    weights = expit([pose.logit for pose in object_poses])
    # A view that cannot tell the orientation spreads its probability over poses that the leader rules out.
    weights[1:] *= min((1 - confidence) / max(weights[1:].sum(), 1e-9), 1)
    pose, covariance = _average_poses(best, views)
    estimate = replace(
        leader,
        poses=np.stack([pose, *(other.leader.pose for other in object_poses[1:])]),
        weights=weights / weights.sum(),
        confidence=confidence,
        presence=presence,
        covariance=covariance + np.diag([large_error**2] * 3 + [0] * 3),
        visible_fraction=max(vote.observation.visible_fraction for vote in best.votes),
    )
    return FusedInstance(estimate, [*dict.fromkeys(vote.source for pose in object_poses for vote in pose.votes)])


def _average_poses(best: _Pose, views: Sequence[CameraView]) -> tuple[Array, Array]:
    """Return the pose that minimizes the views' Mahalanobis distances, and the covariance of its file's origin."""
    leader, model = best.leader, best.leader.observation.model
    votes = [vote for vote in best.votes if vote.is_reported and vote.observation.presence > _MIN_MEASUREMENT_PRESENCE]
    newest = max((views[vote.source[0]].seconds for vote in votes), default=0)
    votes = [vote for vote in votes if views[vote.source[0]].seconds > newest - _MAX_SKEW] or [leader]
    information, weighted_motion = np.zeros((6, 6)), np.zeros(6)
    for vote in votes:
        pose = model.near_symmetries.find_nearest_equivalent(vote.pose, leader.pose)
        covariance = translate_covariance(vote.observation.covariance, -vote.pose[:3, :3] @ model.center)
        vote_information = np.linalg.inv(covariance + (len(votes) > 1) * np.diag(_CALIBRATION_SIGMAS**2))
        information += vote_information
        weighted_motion += vote_information @ compute_motion(leader.pose, pose)
    covariance = np.linalg.inv(information)
    pose = apply_motion(leader.pose, covariance @ weighted_motion)
    return pose, translate_covariance(covariance, pose[:3, :3] @ model.center)
