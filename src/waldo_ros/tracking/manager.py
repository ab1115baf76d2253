"""The known instances, and how frames and finished searches change them."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from waldo_ros.detection import Detection
from waldo_ros.geometry.arrays import Array
from waldo_ros.kernels.launch import CPU
from waldo_ros.objects.library import ObjectLibrary
from waldo_ros.objects.model import ObjectModel
from waldo_ros.tracking.association import (
    SAME_POSE_DISTANCE,
    PoseSupport,
    compute_pose_support,
    detect_overlap,
    match_positions,
    reidentify_tracks,
)
from waldo_ros.tracking.evidence import SearchEvidence, compute_search_logit
from waldo_ros.tracking.hole_track import HoleTrack
from waldo_ros.tracking.instance import DetectionState, TrackedInstance
from waldo_ros.tracking.occlusion import find_covering_tracks
from waldo_ros.tracking.results import State, TrackedObject
from waldo_ros.tracking.stamped_frame import StampedFrame
from waldo_ros.tracking.track import MIN_JUMP, BlindSpots, Measurement, Track
from waldo_ros.verification.scorers import DeviceScorers, Scorers

MAX_LOST = 200
_MAX_MISS_COUNT = 30  # searches for which an instance that is gone keeps its id
_REFUTATION_LOGIT = -1.0  # of the searches' running mean
_DECISIVE_WEIGHT = 0.98


class Prior(NamedTuple):
    """An instance as it was in the frame that is being searched."""

    instance: TrackedInstance
    pose: Array  # (4, 4) camera_from_centered
    is_tracked: bool
    measurement: Measurement
    blind_spots: BlindSpots
    switch_count: int


class TrackManager:
    def __init__(self, scorers: Scorers, min_confidence: float) -> None:
        self._scorers, self._confidence_model = DeviceScorers(scorers, CPU), scorers.track_confidence
        self._min_confidence = min_confidence
        self._libraries: dict[int, ObjectLibrary] = {}  # of one model each, by its id
        self._id_counts: Counter[str] = Counter()
        self._next_index = 0  # of the next instance to update
        self.instances: list[TrackedInstance] = []

    def get_tracked_instances(self) -> list[TrackedInstance]:
        return [instance for instance in self.instances if instance.track.state == State.TRACKED]

    def retain_models(self, models: Mapping[str, ObjectModel]) -> None:
        """Drop the instances of all other objects."""
        self.instances = [instance for instance in self.instances if models.get(instance.object) is instance.model]
        self._libraries = {id(instance.model): instance.track.library for instance in self.instances}

    def is_at_rest(self) -> bool:
        return not any(instance.track.is_moving for instance in self.get_tracked_instances())

    def update_tracks(self, stamped: StampedFrame, fraction: float = 1.0) -> None:
        """Update a `fraction` of the tracks, in round-robin order. The others keep their poses."""
        count = len(self.instances)
        updated_count = min(math.ceil(fraction * count), count)
        for offset in range(updated_count):
            self.instances[(self._next_index + offset) % count].track.update(stamped)
        self._next_index = (self._next_index + updated_count) % max(count, 1)
        for instance in sorted(self.get_tracked_instances(), key=lambda instance: -instance.track.jump):
            if instance.track.jump >= MIN_JUMP and self._find_overlapping(instance.track, stamped):
                instance.track.revert_update(stamped)

    def get_priors(self, stamped: StampedFrame) -> list[Prior]:
        return [
            Prior(
                instance,
                stamped.camera_from_world @ track.pose,
                track.state == State.TRACKED,
                track.last,
                track.blind_spots,
                track.switch_count,
            )
            for instance in self.instances
            if (track := instance.track).state != State.GONE
        ]

    def associate_detections(
        self,
        detections: Sequence[Detection],
        priors: Sequence[Prior],
        frames: list[StampedFrame],
        models: Mapping[str, ObjectModel],
        is_isolated: bool,
    ) -> None:
        """`frames` lead from the searched frame to the newest. No frames led up to one that `is_isolated`."""
        unmatched = []
        for name, model in models.items():
            tracked = [prior for prior in priors if prior.instance.model is model and prior.is_tracked]
            candidates = [detection for detection in detections if detection.object == name]
            poses = np.reshape([detection.camera_from_object for detection in candidates], (-1, 4, 4))
            prior_poses = np.reshape([prior.pose for prior in tracked], (-1, 4, 4))
            matches = match_positions(prior_poses, model.to_centered_frame(poses), model)
            for index, prior in enumerate(tracked):
                detection = candidates[matches[index]] if index in matches else None
                if detection and detection.confidence >= self._min_confidence:
                    self._confirm_instance(prior, detection, frames, is_isolated)
                else:
                    self._lower_evidence(prior, detection, is_isolated)
            unmatched += [detection for index, detection in enumerate(candidates) if index not in matches.values()]
        confident = [detection for detection in unmatched if detection.confidence >= self._min_confidence]
        self._start_tracks(sorted(confident, key=lambda detection: -detection.confidence), frames, models)
        self._retire_instances()

    def renew_confirmations(self, stamp: int) -> None:
        """The last search, which confirmed every tracked instance, also holds for the newest frame, of this `stamp`."""
        for instance in self.get_tracked_instances():
            instance.detection_state = replace(instance.detection_state, verified_at=stamp)
            instance.track.set_baseline(instance.track.last, instance.track.blind_spots)

    def create_results(self) -> tuple[list[TrackedObject], list[TrackedObject], list[TrackedObject]]:
        """Return the `objects`, `lost` and `unconfirmed` of a TrackingResult."""
        tracked, confirmed, unconfirmed = self.get_tracked_instances(), {}, []
        if tracked:
            features = np.stack([instance.compute_features() for instance in tracked])
            confidences = self._confidence_model.compute_probabilities(features).tolist()
            covering = find_covering_tracks([instance.track for instance in tracked])
            for instance, confidence, indices in zip(tracked, confidences, covering, strict=True):
                covered_by = tuple(tracked[index].frame_id for index in indices)
                result = instance.create_result(instance.track.pose, confidence, covered_by)
                if confidence >= self._min_confidence:
                    confirmed[instance] = instance.last_confirmed = result
                else:
                    unconfirmed.append(result)
        lost = [
            instance.last_confirmed.mark_lost(max(instance.track.state, State.HIDDEN))
            for instance in self.instances
            if instance not in confirmed
        ]
        objects = sorted(confirmed.values(), key=lambda result: (bool(result.covered_by), -result.visible_fraction))
        return objects, lost, unconfirmed

    def _confirm_instance(
        self, prior: Prior, detection: Detection, frames: list[StampedFrame], is_isolated: bool
    ) -> None:
        instance, model, track, stamp = (
            prior.instance,
            prior.instance.model,
            prior.instance.track,
            frames[0].nanoseconds,
        )
        pose = model.symmetries.find_nearest_equivalent(
            model.to_centered_frame(detection.camera_from_object), prior.pose
        )
        is_equivalent, is_nearly_equivalent = (
            symmetries.compute_distances(pose[None], prior.pose[None], model.control_points)[0, 0]
            < SAME_POSE_DISTANCE * model.diameter
            for symmetries in (model.symmetries, model.near_symmetries)
        )
        # A carton with two fronts keeps its orientation, unless the frame is decisive.
        if is_nearly_equivalent and not is_equivalent and detection.hypotheses[0].weight < _DECISIVE_WEIGHT:
            pose, is_equivalent = model.near_symmetries.find_nearest_equivalent(pose, prior.pose), True
        can_continue = track.state == State.TRACKED and not (detection.in_depth_hole or isinstance(track, HoleTrack))
        if (is_isolated and len(frames) == 1) or not (is_equivalent and can_continue):
            state = DetectionState.from_detection(detection, model, pose, stamp)
            instance.restart(self._propagate_pose(model, pose, frames, detection), state, detection.confidence)
            return
        instance.detection_state = DetectionState.from_detection(detection, model, pose, stamp, prior.switch_count)
        if prior.blind_spots.interruption_count > track.baseline_blind_spots.interruption_count:
            # Earlier searches may have seen another object.
            instance.evidence = SearchEvidence(compute_search_logit(detection.confidence), prior.measurement)
        else:
            instance.evidence.add_search(PoseSupport(detection.confidence, detection.presence), prior.measurement)
        track.set_baseline(prior.measurement, prior.blind_spots)

    def _lower_evidence(self, prior: Prior, detection: Detection | None, is_isolated: bool) -> None:
        instance = prior.instance
        support = compute_pose_support(detection, instance.model, prior.pose)
        if is_isolated:
            instance.evidence = SearchEvidence(compute_search_logit(support.probability), prior.measurement)
        else:
            instance.evidence.add_search(support, prior.measurement)
        if instance.evidence.logit < _REFUTATION_LOGIT:
            instance.track.mark_lost(refuted=True)

    def _start_tracks(
        self, detections: list[Detection], frames: list[StampedFrame], models: Mapping[str, ObjectModel]
    ) -> None:
        """Each new track takes the id of the lost instance that it continues, or else a new one."""
        searched, newest, tracks, accepted = frames[0], frames[-1], [], []
        for detection in detections:
            model = models[detection.object]
            track = self._propagate_pose(
                model, model.to_centered_frame(detection.camera_from_object), frames, detection
            )
            overlapping = self._find_overlapping(track, newest)
            is_outranked = any(other.detection_state.verified_at == searched.nanoseconds for other in overlapping)
            if track.state == State.TRACKED and not is_outranked:
                for other in overlapping:
                    other.track.mark_lost(refuted=True)
                tracks.append(track)
                accepted.append(detection)
        lost = [instance for instance in self.instances if instance.track.state != State.TRACKED]
        is_unique = [self._id_counts[instance.object] == 1 for instance in lost]
        matches = reidentify_tracks(tracks, [instance.track for instance in lost], is_unique, newest.seconds)
        for index, (detection, track) in enumerate(zip(accepted, tracks, strict=True)):
            name, model, pose = detection.object, track.model, track.baseline.pose
            if index in matches:
                # Of its symmetric poses, a re-identified instance keeps the nearest to its last.
                last_pose = searched.camera_from_world @ lost[matches[index]].track.pose
                pose = model.symmetries.find_nearest_equivalent(pose, last_pose)
                if not np.allclose(pose, track.baseline.pose):
                    track = self._propagate_pose(model, pose, frames, detection)
            state = DetectionState.from_detection(detection, model, pose, searched.nanoseconds)
            if index in matches:
                lost[matches[index]].restart(track, state, detection.confidence)
            else:
                self.instances.append(TrackedInstance(name, self._id_counts[name], track, state, detection.confidence))
                self._id_counts[name] += 1
        for hidden in (instance.track for instance in lost if instance.track.state == State.HIDDEN):
            if any(detect_overlap(hidden, track, newest.camera_from_world) for track in tracks):
                hidden.mark_lost(empty=True, refuted=True)

    def _retire_instances(self) -> None:
        lost = [instance for instance in self.instances if instance.track.state != State.TRACKED]
        for instance in lost:
            instance.miss_count = instance.miss_count + 1 if instance.track.state == State.GONE else 0
        # A hidden instance is still an obstacle, so those that are gone are dropped first.
        lost.sort(key=lambda instance: (instance.track.state, -instance.detection_state.verified_at))
        retired = {*lost[MAX_LOST:], *(instance for instance in lost if instance.miss_count > _MAX_MISS_COUNT)}
        self.instances = [instance for instance in self.instances if instance not in retired]

    def _propagate_pose(
        self, model: ObjectModel, pose: Array, frames: list[StampedFrame], detection: Detection
    ) -> Track:
        """Return a track that starts at `pose` in the first of `frames`, and has processed the others."""
        library = self._libraries.get(id(model)) or self._libraries.setdefault(id(model), ObjectLibrary({"": model}))
        track_type = HoleTrack if detection.in_depth_hole else Track
        track = track_type(library, self._scorers.select(detection.in_depth_hole), frames[0], pose)
        # The next frame waits for this, and most instances are static.
        if len(frames) <= 2 or not track.skip_frames(frames[1:]):
            for stamped in frames[1:]:
                track.update(stamped)
        return track

    def _find_overlapping(self, track: Track, stamped: StampedFrame) -> list[TrackedInstance]:
        others = (instance for instance in self.get_tracked_instances() if instance.track is not track)
        return [other for other in others if detect_overlap(track, other.track, stamped.camera_from_world)]
