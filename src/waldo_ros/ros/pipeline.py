"""The node while it is active: the executor's thread only queues frames, and another tracks and publishes."""

import logging
import threading
import time
import traceback
from functools import partial
from typing import NamedTuple
from weakref import WeakSet

import rclpy
from rclpy.node import Node

from waldo_ros.ros.camera_input import CameraInput
from waldo_ros.ros.diagnostics import DiagnosticsPublisher
from waldo_ros.ros.freshness import LatestResult
from waldo_ros.ros.parameters import Parameters
from waldo_ros.ros.pose_output import PosePublisher
from waldo_ros.ros.queues import DropOldestQueue
from waldo_ros.ros.runner import create_wall_timer
from waldo_ros.ros.transform_input import SINGLE_SHOT_TIMEOUT, STREAM_TIMEOUT, TransformInput
from waldo_ros.ros.visualization_output import VisualizationPublisher
from waldo_ros.streams.messages import CameraMessages, get_frame_id, get_stamp
from waldo_ros.streams.processor import FrameProcessor
from waldo_ros.tracking.multi_camera import MultiCameraTracker
from waldo_ros.tracking.results import TrackingResult
from waldo_ros.tracking.stamped_frame import StampedFrame
from waldo_ros.tracking.tracker import MAX_FRAME_INTERVAL, Tracker

INACTIVE_MESSAGE = "the node is not active"
_SINGLE_SHOT_QUEUE_SIZE = 16
_SUBSCRIPTION_PERIOD, _STATUS_PERIOD, _WARNING_PERIOD = 0.25, 1.0, 10.0  # seconds

log = logging.getLogger(__name__)


class Publishers(NamedTuple):
    poses: PosePublisher
    visualization: VisualizationPublisher
    diagnostics: DiagnosticsPublisher


class SearchWatch:
    """Waits for a search of a frame that both arrived and was stamped after a request: the clocks may differ."""

    def __init__(self, nanoseconds: int) -> None:
        self._min_stamp, self._requested_at = nanoseconds, time.monotonic()
        self.stamps: set[int] = set()
        self.result: TrackingResult | None = None

    def add_frame(self, stamp: int, received_at: float) -> None:
        if stamp > self._min_stamp and received_at > self._requested_at:
            self.stamps.add(stamp)

    def add_result(self, result: TrackingResult) -> None:
        if result.searched_at in self.stamps:
            self.result = result


class Pipeline:
    def __init__(
        self, node: Node, parameters: Parameters, tracker: Tracker | MultiCameraTracker, publishers: Publishers
    ) -> None:
        self._node, self._tracker, self._publishers = node, tracker, publishers
        self._stream, self._single_shot = parameters.stream, parameters.node.single_shot
        self.latest = LatestResult(parameters.node.get_max_pose_age(), tracker.get_search_error)
        self._watches: WeakSet[SearchWatch] = WeakSet()
        self._watch_lock = threading.Lock()
        self._is_expiry_published, self._warned_at, self._processed_at = True, -_WARNING_PERIOD, 0.0
        self._frames: DropOldestQueue[tuple[str, CameraMessages, float]] = DropOldestQueue(
            _SINGLE_SHOT_QUEUE_SIZE if self._single_shot else 1
        )
        self._transforms = TransformInput(node)
        self._always_needs_transforms = bool(self._stream.target_frame or self._stream.workspace_frame)
        if self._always_needs_transforms:
            self._transforms.subscribe()
        names, lookup = parameters.node.cameras or ("",), self._transforms.lookup_transform
        self._processors = {name: FrameProcessor(self._stream, lookup, self._submit_frame) for name in names}
        self._cameras = [CameraInput(node, name, self._stream, partial(self._queue_frame, name)) for name in names]
        self._timers = [
            *(create_wall_timer(node, _SUBSCRIPTION_PERIOD, camera.update_subscriptions) for camera in self._cameras),
            create_wall_timer(node, _STATUS_PERIOD, self._report_status),
        ]
        self._stop_event = threading.Event()
        self._threads = [
            threading.Thread(target=self._run_loop),
            threading.Thread(target=publishers.visualization.run_loop, args=[self._stop_event]),
        ]
        for thread in self._threads:
            thread.start()

    def get_input_error(self) -> str:
        return self._get_camera_error() or self._get_frame_error()

    def watch_searches(self, nanoseconds: int) -> SearchWatch:
        """The watch is updated for as long as the caller holds a reference to it."""
        with self._watch_lock:
            self._watches.add(watch := SearchWatch(nanoseconds))
        return watch

    def close(self) -> None:
        self._stop_event.set()
        for thread in self._threads:
            thread.join()
        if rclpy.ok():
            for timer in self._timers:
                self._node.destroy_timer(timer)
            for camera in self._cameras:
                camera.close()
            self._transforms.close()
            if result := self.latest.get_result()[0]:
                self._publishers.poses.publish_result(result.expire())
                self._publishers.visualization.publish_result(result.expire())
            self._publishers.diagnostics.publish_status(None, "", INACTIVE_MESSAGE, {})

    def _get_watches(self) -> list[SearchWatch]:
        with self._watch_lock:
            return [*self._watches]

    def _get_camera_error(self) -> str:
        return "; ".join(filter(None, (camera.get_error_message() for camera in self._cameras)))

    def _get_frame_error(self) -> str:
        return "; ".join(filter(None, (processor.error_message for processor in self._processors.values())))

    def _queue_frame(self, camera: str, messages: CameraMessages) -> None:
        is_aligned = self._stream.assume_aligned or get_frame_id(messages.depth) == get_frame_id(messages.color)
        if self._always_needs_transforms or not is_aligned:
            self._transforms.subscribe(get_stamp(messages.color), camera)
        self._frames.put((camera, messages, time.monotonic()), camera)

    def _report_status(self) -> None:
        result, stale_reason = self.latest.get_result()
        # A triggered camera sends nothing most of the time.
        camera_error = "" if self._single_shot and not stale_reason else self._get_camera_error()
        if camera_error and not (self._single_shot and result) and time.monotonic() - self._warned_at > _WARNING_PERIOD:
            self._warned_at = time.monotonic()
            log.warning("no frames: %s", camera_error)
        processors, warning = self._processors.values(), camera_error or self._get_frame_error() or stale_reason
        if isinstance(self._tracker, MultiCameraTracker):
            warning = warning or self._tracker.get_camera_warning()
        warning = warning or max(processor.describe_frozen_images() for processor in processors)
        skipped_count = sum(processor.skipped_count for processor in processors)
        frame_counts = {"frames dropped": self._frames.dropped_count, "frames skipped": skipped_count}
        self._publishers.diagnostics.publish_status(result, self._tracker.get_search_error(), warning, frame_counts)

    def _run_loop(self) -> None:
        while not self._stop_event.is_set():
            try:
                self._publishers.poses.publish_library(self._tracker.models)
                self._publish_latest(self._process_next_frame())
            except Exception:  # a fault in one result must not stop the node; the poses then go stale
                if rclpy.ok():
                    log.error("cannot publish poses: %s", traceback.format_exc())

    def _process_next_frame(self) -> TrackingResult | None:
        if self._single_shot and self._tracker.is_searching:
            time.sleep(0.01)
        elif queued := self._frames.get(0.05):
            camera, messages, received_at = queued
            processor = self._processors[camera]
            is_single_shot = self._single_shot or time.monotonic() - self._processed_at > MAX_FRAME_INTERVAL
            self._transforms.timeout = SINGLE_SHOT_TIMEOUT if is_single_shot else STREAM_TIMEOUT
            result, self._processed_at = processor.process_messages(messages), time.monotonic()
            if not processor.error_message:
                for watch in self._get_watches():
                    watch.add_frame(get_stamp(messages.color), received_at)
                return result
            log.error("frame skipped: %s", processor.error_message)
        return self._tracker.poll_search()

    def _submit_frame(self, stamped: StampedFrame) -> TrackingResult | None:
        return self._tracker.submit_frame(stamped, is_isolated=self._single_shot)

    def _publish_latest(self, new_result: TrackingResult | None) -> None:
        """Publish `new_result`, if there is one. When the poses go stale, publish their expiry."""
        if new_result:
            self.latest.set_result(new_result)
        result, stale_reason = self.latest.get_result()
        if result is None or not (new_result or (stale_reason and not self._is_expiry_published)):
            return
        self._is_expiry_published = bool(stale_reason)
        self._publishers.poses.publish_result(result)
        self._publishers.visualization.queue.put(result)
        if not stale_reason:
            self._publishers.diagnostics.record_latency(result)
            # The frames of cameras that were triggered together are searched in turn, and the result needs them all.
            is_partial = self._single_shot and len(self._cameras) > 1 and len(self._frames)
            for watch in () if is_partial else self._get_watches():
                watch.add_result(result)
