"""Data association: detections with tracks, and new tracks with lost instances."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from waldo_ros.detection import Detection
from waldo_ros.geometry.arrays import Array
from waldo_ros.hypotheses import HypothesisBatch
from waldo_ros.kernels.launch import CPU, pack_struct
from waldo_ros.kernels.selection import detect_collision
from waldo_ros.kernels.structs import SceneData
from waldo_ros.objects.model import ObjectModel
from waldo_ros.tracking.results import State
from waldo_ros.tracking.track import Track

# In diameters.
SAME_POSE_DISTANCE, _SAME_INSTANCE_DISTANCE, _MOVED_INSTANCE_DISTANCE = 0.1, 0.25, 0.75


class PoseSupport(NamedTuple):
    probability: float  # that a search gives to a track's pose
    compatibility: float  # the same, but not lowered by other orientations that are only as likely


def match_positions(first: Array, second: Array, model: ObjectModel) -> dict[int, int]:
    """Return the index in `second` (M, 4, 4) for each pose of `first` (N, 4, 4) that has one at the same position."""
    distances = np.linalg.norm(first[:, None, :3, 3] - second[:, :3, 3], axis=-1) / model.diameter
    pairs = zip(*linear_sum_assignment(np.minimum(distances, _SAME_INSTANCE_DISTANCE)), strict=True)
    return {int(row): int(column) for row, column in pairs if distances[row, column] < _SAME_INSTANCE_DISTANCE}


def compute_pose_support(detection: Detection | None, model: ObjectModel, camera_from_centered: Array) -> PoseSupport:
    """`detection` is the one at the position of this pose, if there is one."""
    if detection is None:
        return PoseSupport(0.0, 0.0)
    poses = model.to_centered_frame(np.stack([hypothesis.camera_from_object for hypothesis in detection.hypotheses]))
    distances = model.near_symmetries.compute_distances(poses, camera_from_centered[None], model.control_points)[:, 0]
    agrees = distances < SAME_POSE_DISTANCE * model.diameter
    if agrees[0]:
        return PoseSupport(detection.confidence, detection.presence)
    weights = np.array([hypothesis.weight for hypothesis in detection.hypotheses])
    probability = detection.presence * float(weights @ agrees)
    return PoseSupport(probability, min(probability / weights.max(), detection.presence))


def detect_overlap(first: Track, second: Track, camera_from_world: Array) -> bool:
    """Return whether two tracks occupy the same space."""
    distance = np.linalg.norm(first.pose[:3, 3] - second.pose[:3, 3])
    if distance > (first.model.diameter + second.model.diameter) / 2:
        return False
    if first.model is second.model and distance < SAME_POSE_DISTANCE * first.model.diameter:
        return True
    records = HypothesisBatch.from_poses(
        (camera_from_world @ np.stack([first.pose, second.pose]))[:, None], 0, CPU
    ).records
    sensor = pack_struct(SceneData, intrinsics=first.intrinsics, noise_scale=max(first.noise_scale, second.noise_scale))
    return detect_collision(sensor, first.library.data, records[0], second.library.data, records[1])


def reidentify_tracks(
    new: Sequence[Track], lost: Sequence[Track], is_unique: Sequence[bool], seconds: float
) -> dict[int, int]:
    """Return the index in `lost` for each of the `new` tracks that continues one.

    `is_unique` is whether each lost track is the only instance of its object that was ever seen.
    """
    costs = (
        (_compute_reidentification_cost(lost_track, track, is_unique[column], seconds), row, column)
        for row, track in enumerate(new)
        for column, lost_track in enumerate(lost)
        if lost_track.model is track.model
    )
    matches: dict[int, int] = {}
    for cost, row, column in sorted(costs):
        if cost < np.inf and row not in matches and column not in matches.values():
            matches[row] = column
    return matches


def _compute_reidentification_cost(lost: Track, track: Track, is_unique: bool, seconds: float) -> float:
    model, poses = lost.model, np.stack([lost.pose, lost.predict_pose(seconds)])
    distance = float(np.linalg.norm(poses[:, :3, 3] - track.pose[:3, 3], axis=1).min()) / model.diameter
    if lost.state == State.GONE and not lost.is_moving:
        # In a bin, the copy that lay under a picked part is at nearly the same position.
        pose_distance = model.symmetries.compute_distances(poses, track.pose[None], model.control_points).min()
        is_near = pose_distance < SAME_POSE_DISTANCE * model.diameter
    else:
        is_near = distance < (_MOVED_INSTANCE_DISTANCE if lost.is_moving else _SAME_INSTANCE_DISTANCE)
    may_have_moved = lost.state == State.GONE or lost.is_moving or distance < _MOVED_INSTANCE_DISTANCE
    return distance if is_near or (is_unique and may_have_moved) else np.inf
