"""Every frame is tracked at once. Searches run in the background, and their results are propagated to the present."""

import logging
import math
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from waldo_ros.detection import Detection
from waldo_ros.errors import InputError, WaldoError
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.frame import Frame, check_depth_scale
from waldo_ros.geometry.transforms import validate_transform
from waldo_ros.kernels.launch import CPU, load_kernels
from waldo_ros.objects.model import ObjectModel
from waldo_ros.tracking import SEARCH_FRAMES
from waldo_ros.tracking.history import FrameHistory
from waldo_ros.tracking.manager import Prior, TrackManager
from waldo_ros.tracking.results import TrackingResult, format_frame_id
from waldo_ros.tracking.search_reuse import SearchReuse
from waldo_ros.tracking.stamped_frame import StampedFrame

if TYPE_CHECKING:
    from waldo_ros.estimator import Estimator
    from waldo_ros.tracking.search_process import RemoteEstimator

MAX_FRAME_INTERVAL = 0.7  # seconds; frames that are farther apart are single shots
_MAX_OUT_OF_ORDER_COUNT = 3  # so many in a row mean that time has jumped back
_MIN_SEARCH_TIMEOUT, _SEARCH_TIMEOUT_FACTOR = 30.0, 5  # seconds; and times the duration of the last search
_RETRY_SECONDS = 1.0
_STATIC_UPDATE_PERIOD = 0.2  # seconds in which every track of an unchanged scene is updated once

log = logging.getLogger(__name__)


class _Search(NamedTuple):
    detections: Future[list[Detection]]
    stamped_frame: StampedFrame
    is_isolated: bool
    priors: list[Prior]
    history: FrameHistory
    models: Mapping[str, ObjectModel]
    started_at: float  # by time.monotonic


class Tracker:
    """`track` gives the same results for the same frames. A live camera calls `submit_frame` and `poll_search`."""

    def __init__(
        self,
        estimator: "Estimator | RemoteEstimator",
        search_frames: int = SEARCH_FRAMES,
        executor: ThreadPoolExecutor | None = None,
    ) -> None:
        """The trackers of one estimator share an `executor` of one thread, which serializes their searches."""
        self._estimator, self._search_frames = estimator, search_frames
        self._checked_models: Mapping[str, ObjectModel] = {}
        self.manager = TrackManager(estimator.scorers, estimator.config.min_confidence)
        self._synchronize_models()
        self._executor = executor or ThreadPoolExecutor(1)
        self._search: _Search | None = None
        self._last_search: _Search | None = None  # that was started
        self._reuse = SearchReuse(estimator.config.min_confidence)
        self._is_static = False  # the newest frame shows what the last searched one did
        self._newest: StampedFrame | None = None
        self._is_isolated, self._is_reported, self._out_of_order_count, self._frames_since_search = True, False, 0, 0
        self._search_error, self._search_seconds = "", math.inf
        self.searched_at = -1
        load_kernels(CPU)

    @property
    def models(self) -> Mapping[str, ObjectModel]:
        return self._estimator.objects

    @property
    def is_searching(self) -> bool:
        return self._search is not None

    def track(self, frame: Frame, seconds: float, world_from_camera: Array | None = None) -> TrackingResult:
        return self.process_frame(create_stamped_frame(frame, seconds, world_from_camera))

    def process_frame(self, stamped: StampedFrame, *, is_isolated: bool = False) -> TrackingResult:
        """A search is applied `search_frames` after it began, however long it takes; a single shot's, at once."""
        self._update_tracks(stamped, is_isolated)
        self._frames_since_search += 1
        if self._is_isolated or self._frames_since_search >= self._search_frames:
            self._finish_search()
        if not (self._search or self._reuse_search(stamped)):
            self._start_search(stamped)
        if self._is_isolated:
            self._finish_search()
        return self._create_result(stamped)

    def submit_frame(self, stamped: StampedFrame, *, is_isolated: bool = False) -> TrackingResult | None:
        """Never waits. The result of a frame that needs a search comes from a later `poll_search`."""
        self._update_tracks(stamped, is_isolated)
        self._is_reported = not self._is_isolated and self.searched_at >= 0
        return self.poll_search(has_changed=self._is_reported)

    def poll_search(self, *, has_changed: bool = False) -> TrackingResult | None:
        """Apply a finished search and start the next. Return the newest frame's result if that has changed."""
        if self._newest is None:
            return None
        if self._search and self._search.detections.done():
            try:
                self._finish_search()
                has_changed |= not self._is_reported or not self._needs_search()
            except WaldoError as error:
                log.error("search failed: %s", error)
        if not self._search and self._needs_search() and not self._reuse_search(self._newest):
            self._start_search(self._newest)
        self._is_reported |= has_changed
        return self._create_result(self._newest) if has_changed else None

    def get_search_error(self) -> str:
        """Return why searches have stopped, or an empty string if they have not."""
        search = self._search
        seconds = time.monotonic() - search.started_at if search and not search.detections.done() else 0
        if not self._search_error and seconds > max(_MIN_SEARCH_TIMEOUT, _SEARCH_TIMEOUT_FACTOR * self._search_seconds):
            return f"the search has been running for {seconds:.0f} s"
        return self._search_error

    def pause(self) -> None:
        """Keep the ids, but return no more results for the frames so far."""
        self._newest = self._search = None

    def add_object(self, name: str, mesh: Path) -> Future[None]:
        def add_to_estimator() -> None:
            _check_frame_ids([*self.models, name])
            self._estimator.add(name, mesh)

        return self._executor.submit(add_to_estimator)

    def remove_object(self, name: str) -> Future[None]:
        return self._executor.submit(self._estimator.remove, name)

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    def _needs_search(self) -> bool:
        search = self._last_search
        if search and self._search_error:
            return time.monotonic() > search.started_at + _RETRY_SECONDS
        return search is None or search.stamped_frame is not self._newest or search.models is not self.models

    def _reuse_search(self, stamped: StampedFrame) -> bool:
        """Count the last search as one of `stamped`, if nothing has changed since."""
        if self._last_search is None or self._search_error:
            return False
        if not self._reuse.is_reusable(stamped, self.models, self.manager.get_tracked_instances()):
            return False
        self.manager.renew_confirmations(stamped.nanoseconds)
        self._last_search, self.searched_at = self._last_search._replace(stamped_frame=stamped), stamped.nanoseconds
        return True

    def _synchronize_models(self) -> None:
        if (models := self.models) is not self._checked_models:
            _check_frame_ids([*models])
            self._checked_models = models
        self.manager.retain_models(models)

    def _update_tracks(self, stamped: StampedFrame, is_isolated: bool = False) -> None:
        interval = stamped.seconds - self._newest.seconds if self._newest else np.inf
        self._out_of_order_count = self._out_of_order_count + 1 if -MAX_FRAME_INTERVAL < interval < 0 else 0
        if 0 < self._out_of_order_count < _MAX_OUT_OF_ORDER_COUNT:
            raise InputError("it is older than the frame before it")
        self._synchronize_models()
        self._newest, self._is_isolated = stamped, is_isolated or not 0 <= interval < MAX_FRAME_INTERVAL
        if self._is_isolated:
            self._reuse.clear()
        # For one track, change detection would cost about what it saves.
        is_at_rest = len(self.manager.instances) > 1 and self.manager.is_at_rest()
        was_static, reference = self._is_static, self._reuse.reference
        self._is_static = is_at_rest and reference is not None and reference.is_unchanged(stamped)
        self.manager.update_tracks(stamped, interval / _STATIC_UPDATE_PERIOD if was_static and self._is_static else 1.0)
        if self._search:
            self._search.history.add_frame(stamped)

    def _start_search(self, stamped: StampedFrame) -> None:
        priors, models = self.manager.get_priors(stamped), self.models
        poses = [(prior.instance.object, prior.instance.model.to_file_frame(prior.pose)) for prior in priors]
        future = self._executor.submit(lambda: self._estimator.estimate_with_priors(stamped.apply_workspace(), poses))
        self._search = _Search(
            future, stamped, self._is_isolated, priors, FrameHistory(stamped), models, time.monotonic()
        )
        self._last_search, self._frames_since_search = self._search, 0

    def _finish_search(self) -> None:
        search, self._search = self._search, None
        if search is None:
            return
        try:
            self._apply_detections(search, search.detections.result())
        except Exception as error:
            self._search_error = f"the search failed: {error}"
            raise
        self._search_error, self._search_seconds = "", time.monotonic() - search.started_at

    def _apply_detections(self, search: _Search, detections: list[Detection]) -> None:
        self._synchronize_models()
        models = {name: model for name, model in search.models.items() if self.models.get(name) is model}
        detections = [
            detection
            for detection in detections
            if detection.object in models
            and search.stamped_frame.is_in_workspace(
                models[detection.object].to_centered_frame(detection.camera_from_object)
            )
        ]
        frames = search.history.get_frames()
        self.manager.associate_detections(detections, search.priors, frames, models, search.is_isolated)
        self._reuse.add_search(frames, search.models, detections, self.manager.get_tracked_instances())
        self.searched_at = search.stamped_frame.nanoseconds

    def _create_result(self, stamped: StampedFrame) -> TrackingResult:
        models = {**self.models, **{instance.object: instance.model for instance in self.manager.instances}}
        return TrackingResult(stamped, *self.manager.create_results(), models, self.searched_at)


def create_stamped_frame(frame: Frame, seconds: float, world_from_camera: Array | None) -> StampedFrame:
    if not math.isfinite(seconds):
        raise InputError(f"seconds must be finite; got {seconds}")
    pose = np.eye(4) if world_from_camera is None else validate_transform(world_from_camera, "world_from_camera")
    check_depth_scale(frame.depth)
    return StampedFrame(frame, round(seconds * 1e9), pose)


def _check_frame_ids(names: list[str]) -> None:
    names_by_id: dict[str, str] = {}
    for name in names:
        if (other := names_by_id.setdefault(format_frame_id(name, 0), name)) != name:
            raise InputError(f"{other!r} and {name!r} would share a TF frame name: rename one")
