"""Several cameras in one world frame: each has a tracker of its own, and their results are fused."""

import logging
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from waldo_ros.errors import InputError
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.frame import Frame
from waldo_ros.multiview.fusion import FusedInstance, fuse_views
from waldo_ros.multiview.hand_eye import NO_ERROR, CalibrationError, measure_calibration_errors
from waldo_ros.multiview.observations import CameraView, Observation
from waldo_ros.objects.model import ObjectModel
from waldo_ros.tracking import SEARCH_FRAMES
from waldo_ros.tracking.instance_ids import InstanceIds
from waldo_ros.tracking.results import TrackedObject, TrackingResult, WeightedPose
from waldo_ros.tracking.stamped_frame import StampedFrame
from waldo_ros.tracking.tracker import MAX_FRAME_INTERVAL, Tracker, create_stamped_frame

if TYPE_CHECKING:
    from waldo_ros.estimator import Estimator
    from waldo_ros.tracking.search_process import RemoteEstimator

MAX_CAMERAS = 16
_MAX_SINGLE_SHOT_SKEW = 5.0  # seconds, between the triggers of cameras that would disturb each other
_MAX_FUSED_SHOT_AGE = 60.0  # seconds
_MIN_ABSENT_FREE_SPACE = 0.5

log = logging.getLogger(__name__)


class MultiCameraTracker:
    """It has `Tracker`'s methods. A camera whose last frame is older than the others' is left out until it returns."""

    def __init__(
        self, estimator: "Estimator | RemoteEstimator", search_frames: int = SEARCH_FRAMES, fused_shots: int = 1
    ) -> None:
        """With `fused_shots` above 1, so many successive shots of one moving camera take the place of cameras."""
        if not 1 <= fused_shots <= MAX_CAMERAS:
            raise InputError(f"fused_shots must be 1 to {MAX_CAMERAS}; got {fused_shots}")
        self._shot_names = cycle(f"shot {index + 1}" for index in range(fused_shots)) if fused_shots > 1 else None
        self._estimator, self._search_frames, self._executor = estimator, search_frames, ThreadPoolExecutor(1)
        self._library_tracker = Tracker(estimator, search_frames, self._executor)  # adds and removes objects
        self._trackers: dict[str, Tracker] = {}
        self._results: dict[str, TrackingResult] = {}
        self._paused: set[str] = set()  # the cameras whose last results no longer count
        self._errors: dict[str, CalibrationError] = {}
        self._calibrated_at: dict[str, int] = {}
        self._ids, self._max_skew, self._last_stamp = InstanceIds(), MAX_FRAME_INTERVAL, 0

    @property
    def models(self) -> Mapping[str, ObjectModel]:
        return self._estimator.objects

    @property
    def is_searching(self) -> bool:
        return any(tracker.is_searching for tracker in self._trackers.values())

    def track(self, camera: str, frame: Frame, seconds: float, world_from_camera: Array) -> TrackingResult:
        """Return the instances of all cameras, after a new frame of the one named `camera`."""
        stamped = replace(create_stamped_frame(frame, seconds, world_from_camera), camera_frame_id=camera)
        name = self._name_view(stamped)
        self._store_result(name, self._get_tracker(name).process_frame(stamped, is_isolated=bool(self._shot_names)))
        return self._fuse_results()

    def submit_frame(self, stamped: StampedFrame, *, is_isolated: bool = False) -> TrackingResult | None:
        self._max_skew = _MAX_SINGLE_SHOT_SKEW if is_isolated else MAX_FRAME_INTERVAL
        camera = self._name_view(stamped)
        return self._add_result(camera, self._get_tracker(camera).submit_frame(stamped, is_isolated=is_isolated))

    def poll_search(self) -> TrackingResult | None:
        results = [self._add_result(camera, tracker.poll_search()) for camera, tracker in self._trackers.items()]
        return next(filter(None, reversed(results)), None)

    def get_search_error(self) -> str:
        return next(filter(None, (tracker.get_search_error() for tracker in [*self._trackers.values()])), "")

    def get_camera_warning(self) -> str:
        """Return which camera is left out for its stamps, or disagrees with the others."""
        late = (
            "" if self._shot_names else ", ".join(sorted(self._results.copy().keys() - self._get_live_results().keys()))
        )
        return f"the stamps of {late} lag behind the other cameras'" * bool(late) or self._describe_large_errors()

    def _describe_large_errors(self) -> str:
        return "; ".join(
            f"the poses from {camera} are {1000 * error.distance:.0f} mm from the other cameras': check its calibration"
            for camera, error in self._errors.items()
            if error.is_large
        )

    def pause(self) -> None:
        for tracker in self._trackers.values():
            tracker.pause()
        self._paused = {*self._results}

    def add_object(self, name: str, mesh: Path) -> Future[None]:
        return self._library_tracker.add_object(name, mesh)

    def remove_object(self, name: str) -> Future[None]:
        return self._library_tracker.remove_object(name)

    def close(self) -> None:
        self._library_tracker.close()

    def _name_view(self, stamped: StampedFrame) -> str:
        return next(self._shot_names) if self._shot_names else stamped.camera_frame_id

    def _get_tracker(self, camera: str) -> Tracker:
        if camera not in self._trackers:
            if len(self._trackers) == MAX_CAMERAS:
                raise InputError(f"{camera!r} is one more than the limit of {MAX_CAMERAS} cameras")
            self._trackers[camera] = Tracker(self._estimator, self._search_frames, self._executor)
        return self._trackers[camera]

    def _store_result(self, camera: str, result: TrackingResult) -> None:
        previous, self._results[camera] = self._results.get(camera), result
        if previous and result.stamped_frame.nanoseconds < previous.stamped_frame.nanoseconds:  # time has jumped back
            self._paused, self._last_stamp = {*self._results}, 0
        self._paused.discard(camera)

    def _add_result(self, camera: str, result: TrackingResult | None) -> TrackingResult | None:
        """Return the fused result if `result` has the newest stamp so far, or a new search."""
        if result is None:
            return None
        previous = self._results.get(camera)
        self._store_result(camera, result)
        has_news = result.stamped_frame.nanoseconds > self._last_stamp
        has_news |= previous is None or previous.searched_at != result.searched_at
        return self._fuse_results() if has_news and camera in self._get_live_results() else None

    def _get_live_results(self) -> dict[str, TrackingResult]:
        """Return the results that are about as recent as the newest, in the order of their cameras' names."""
        results = {name: result for name, result in sorted(self._results.items()) if name not in self._paused}
        newest = max((result.stamped_frame.seconds for result in results.values()), default=0)
        oldest = newest - (_MAX_FUSED_SHOT_AGE if self._shot_names else self._max_skew)
        return {name: item for name, item in results.items() if item.stamped_frame.seconds > oldest}

    def _fuse_results(self) -> TrackingResult:
        live, models = self._get_live_results(), self.models
        tracks = [
            [item for item in (*result.objects, *result.unconfirmed) if item.object in models]
            for result in live.values()
        ]
        views = [
            CameraView(
                stamped.frame, stamped.world_from_camera, [_observe(item, models) for item in items], stamped.seconds
            )
            for stamped, items in zip((result.stamped_frame for result in live.values()), tracks, strict=True)
        ]
        if self._shot_names:  # the scene is static, so the shots count as simultaneous
            views = [replace(view, seconds=0.0) for view in views]
        self._update_calibration(live, views)
        cameras, searched_at = [*live], min(result.searched_at for result in live.values())
        confirmed, best_frames = [], []
        for fused in fuse_views(views, [self._errors.get(name, NO_ERROR) for name in live]):
            sources = [(cameras[view], tracks[view][index]) for view, index in fused.sources]
            is_verified = any(item.verified_at == live[name].searched_at for name, item in sources)
            instance = _update_instance(sources[0][1], fused, searched_at if is_verified else searched_at - 1)
            if instance.confidence >= self._estimator.config.min_confidence:
                confirmed.append((instance, [(name, item.frame_id) for name, item in sources]))
                best_frames.append(live[max(sources, key=lambda source: source[1].visible_fraction)[0]].stamped_frame)
        states = {
            (name, item.frame_id): item.state
            for name, result in self._results.items()
            for item in (*result.objects, *result.lost)
        }

        def is_absent(instance: TrackedObject) -> bool:
            model = models[instance.object]
            pose = model.to_centered_frame(instance.world_from_object)
            return any(view.measure_free_space(model, pose) > _MIN_ABSENT_FREE_SPACE for view in views)

        objects, lost = self._ids.assign_ids(confirmed, states, models, is_absent)
        frame_ids = {key: item.frame_id for item, (_, keys) in zip(objects, confirmed, strict=True) for key in keys}
        # A track's `covered_by` has the ids of its own camera's tracker.
        objects = [
            replace(
                item, covered_by=tuple(filter(None, (frame_ids.get((keys[0][0], name)) for name in item.covered_by)))
            )
            for item, (_, keys) in zip(objects, confirmed, strict=True)
        ]
        stamped = max((result.stamped_frame for result in live.values()), key=lambda frame: frame.nanoseconds)
        self._last_stamp = stamped.nanoseconds
        return TrackingResult(
            stamped,
            sorted(objects, key=lambda item: (bool(item.covered_by), -item.visible_fraction)),
            lost,
            [],
            models,
            searched_at,
            {item.frame_id: frame for item, frame in zip(objects, best_frames, strict=True)},
        )

    def _update_calibration(self, live: Mapping[str, TrackingResult], views: list[CameraView]) -> None:
        """Measure the errors again after each search. A camera that now shares no instance keeps its last error."""
        if (searched_at := {name: result.searched_at for name, result in live.items()}) == self._calibrated_at:
            return
        had_warning, self._calibrated_at = bool(self._describe_large_errors()), searched_at
        measured = dict(zip(live, measure_calibration_errors(views), strict=True))
        self._errors = self._errors | {name: error for name, error in measured.items() if error is not NO_ERROR}
        if not had_warning and (warning := self._describe_large_errors()):
            log.warning("%s", warning)


def _observe(instance: TrackedObject, models: Mapping[str, ObjectModel]) -> Observation:
    model, (poses, weights) = models[instance.object], zip(*instance.hypotheses, strict=True)
    estimate = instance.confidence, instance.presence, instance.covariance, instance.visible_fraction
    return Observation(instance.object, model, model.to_centered_frame(np.stack(poses)), np.array(weights), *estimate)


def _update_instance(instance: TrackedObject, fused: FusedInstance, verified_at: int) -> TrackedObject:
    estimate = fused.estimate
    poses = estimate.model.to_file_frame(estimate.poses)
    return replace(
        instance,
        world_from_object=poses[0],
        hypotheses=tuple(map(WeightedPose, poses, estimate.weights.tolist())),
        **estimate.statistics,
        verified_at=verified_at,
    )
