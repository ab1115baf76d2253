"""An instance with an id: its track, and what searches have detected of it."""

from dataclasses import dataclass

import numpy as np

from waldo_ros.detection import Detection
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.transforms import invert_transform, rotate_covariance, translate_covariance
from waldo_ros.objects.model import ObjectModel
from waldo_ros.tracking.evidence import SearchEvidence, compute_search_logit, compute_track_features
from waldo_ros.tracking.results import State, TrackedObject, WeightedPose, format_frame_id
from waldo_ros.tracking.track import Track


@dataclass(frozen=True, eq=False)
class DetectionState:
    """The last confident detection, in the object's frame, so that it moves with the track."""

    ambiguity: float  # the fraction of the pose's error probability that is due to its orientation
    rotations: Array  # (N, 4, 4) from the pose to each hypothesis, in the mesh file's frame
    weights: tuple[float, ...]
    covariance: Array  # (6, 6) along and about the object's axes
    verified_at: int  # the stamp of its frame, in nanoseconds
    switch_count: int  # of the track in that frame

    @classmethod
    def from_detection(
        cls, detection: Detection, model: ObjectModel, camera_from_centered: Array, stamp: int, switch_count: int = 0
    ) -> "DetectionState":
        """`camera_from_centered` is the track's pose. The hypothesis that is equivalent to it comes first."""
        poses = np.stack([hypothesis.camera_from_object for hypothesis in detection.hypotheses])
        nearest = model.symmetries.compute_distances(
            model.to_centered_frame(poses), camera_from_centered[None], model.control_points
        ).argmin()
        order, camera_from_object = np.roll(np.arange(len(poses)), -nearest), model.to_file_frame(camera_from_centered)
        # The covariance is that of the mesh file's origin, which a symmetry may move.
        offset = detection.camera_from_object[:3, 3] - camera_from_object[:3, 3]
        return cls(
            (detection.presence - detection.confidence) / max(1 - detection.confidence, 1e-9),
            invert_transform(camera_from_object) @ poses[order],
            tuple(detection.hypotheses[index].weight for index in order),
            rotate_covariance(translate_covariance(detection.covariance, offset), camera_from_object[:3, :3].T),
            stamp,
            switch_count,
        )


class TrackedInstance:
    def __init__(self, name: str, instance_id: int, track: Track, state: DetectionState, confidence: float) -> None:
        self.object, self.id, self.model = name, instance_id, track.model
        self.frame_id = format_frame_id(name, instance_id)
        self.restart(track, state, confidence)

    def restart(self, track: Track, state: DetectionState, confidence: float) -> None:
        """Continue with a new `track`, from a detection with this `state` and `confidence`."""
        self.track, self.detection_state = track, state
        self.evidence = SearchEvidence(compute_search_logit(confidence), track.baseline)
        self.miss_count = 0  # searches since it was marked as gone
        self.last_confirmed = self.create_result(track.initial_pose, confidence)

    def compute_features(self) -> Array:
        return compute_track_features(self.track, self.evidence, self._has_switched())

    def create_result(
        self, world_from_centered: Array, confidence: float, covered_by: tuple[str, ...] = ()
    ) -> TrackedObject:
        state, pose, consistency = (
            self.detection_state,
            self.model.to_file_frame(world_from_centered),
            self.track.last.consistency,
        )
        # The detection's competing hypotheses do not apply to another orientation.
        weights = (1.0,) if self._has_switched() else state.weights
        return TrackedObject(
            object=self.object,
            id=self.id,
            state=State.TRACKED,
            world_from_object=pose,
            confidence=confidence,
            presence=confidence + state.ambiguity * (1 - confidence),
            visible_fraction=consistency.visible,
            covariance=rotate_covariance(state.covariance, pose[:3, :3])
            / max(self.track.compute_relative_visibility(consistency), 0.1),
            hypotheses=tuple(map(WeightedPose, [pose, *(pose @ state.rotations[1:])], weights)),
            covered_by=covered_by,
            verified_at=state.verified_at,
        )

    def _has_switched(self) -> bool:
        return self.track.switch_count != self.detection_state.switch_count
