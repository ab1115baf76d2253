"""The waldo node. Configuring starts the search process, and activating subscribes to the camera."""

import os
import sys
from functools import partial
from typing import Any

import cv2
import torch
from lifecycle_msgs.srv import ChangeState
from rclpy.lifecycle import LifecycleNode, TransitionCallbackReturn
from threadpoolctl import threadpool_limits

from waldo_ros.errors import WaldoError, first_line
from waldo_ros.picking.gripper import Gripper
from waldo_ros.ros.diagnostics import DiagnosticsPublisher
from waldo_ros.ros.parameters import read_parameters
from waldo_ros.ros.pipeline import Pipeline, Publishers
from waldo_ros.ros.pose_output import PosePublisher
from waldo_ros.ros.requests import RequestServer
from waldo_ros.ros.runner import RosLogHandler, log, run_node
from waldo_ros.ros.visualization_output import VisualizationPublisher
from waldo_ros.tracking.multi_camera import MultiCameraTracker
from waldo_ros.tracking.search_process import RemoteEstimator
from waldo_ros.tracking.tracker import Tracker


class WaldoNode(LifecycleNode):
    def __init__(self) -> None:
        self.pipeline: Pipeline | None = None
        self.tracker: Tracker | MultiCameraTracker | None = None
        self._estimator: RemoteEstimator | None = None
        super().__init__("waldo", automatically_declare_parameters_from_overrides=True)
        log.addHandler(RosLogHandler(self))
        self._settings = read_parameters(self, sys.argv)
        poses = PosePublisher(self)
        self.outputs = Publishers(poses, VisualizationPublisher(self, poses.shapes), DiagnosticsPublisher(self))
        self._request_server = RequestServer(
            self,
            Gripper.read(path) if (path := self._settings.node.gripper) else Gripper.create(),
            self._settings.config,
        )
        for service in self.services:
            if service.srv_type is ChangeState:
                service.callback = partial(_refuse_invalid_transition, service.callback)

    def start(self) -> None:
        if self._settings.node.autostart:
            # Ahead of the transition, which would swallow an error or a Ctrl-C.
            self._load_models()
            self.trigger_configure()
            self.trigger_activate()

    def on_configure(self, _: Any) -> TransitionCallbackReturn:
        try:
            self._load_models()
        except WaldoError as error:
            log.error("%s", error)
            self._unload_models()
            return TransitionCallbackReturn.FAILURE
        return TransitionCallbackReturn.SUCCESS

    def on_activate(self, _: Any) -> TransitionCallbackReturn:
        assert self.tracker
        self.pipeline = Pipeline(self, self._settings, self.tracker, self.outputs)
        log.info("ready, looking for %s", ", ".join(self.tracker.models))
        return TransitionCallbackReturn.SUCCESS

    def on_deactivate(self, _: Any) -> TransitionCallbackReturn:
        pipeline, self.pipeline = self.pipeline, None
        if pipeline and self.tracker:
            pipeline.close()
            self.tracker.pause()
        return TransitionCallbackReturn.SUCCESS

    def on_cleanup(self, state: Any) -> TransitionCallbackReturn:
        self._unload_models()
        return TransitionCallbackReturn.SUCCESS

    on_shutdown = on_error = on_cleanup

    def destroy_node(self) -> None:
        self._unload_models()
        super().destroy_node()

    def _load_models(self) -> None:
        meshes, settings, _, config = self._settings
        if self.tracker is None:
            thread_count = settings.search_threads or max(len(os.sched_getaffinity(0)) - (not settings.single_shot), 1)
            log.info("loading the models; a first start also downloads DINOv2 and compiles the kernels")
            self._estimator = RemoteEstimator(meshes, config, thread_count)
            if len(settings.cameras) > 1 or settings.fused_shots > 1:
                self.tracker = MultiCameraTracker(self._estimator, fused_shots=settings.fused_shots)
            else:
                self.tracker = Tracker(self._estimator)
            self.outputs.poses.publish_library(self.tracker.models)

    def _unload_models(self) -> None:
        self.on_deactivate(None)
        # The estimator first: the tracker would wait for its search.
        if self._estimator:
            self._estimator.close()
        if self.tracker:
            self.tracker.close()
        self._estimator = self.tracker = None


def _refuse_invalid_transition(change_state: Any, request: Any, response: Any) -> Any:
    """rclpy raises out of `spin` if the requested transition is not valid in the current state."""
    try:
        return change_state(request, response)
    except RuntimeError as error:
        log.warning("lifecycle transition %d refused: %s", request.transition.id, first_line(error))
        response.success = False
        return response


def main() -> int:
    # Tracking is many small steps, which thread pools only slow down.
    cv2.setNumThreads(1)
    torch.set_num_threads(1)
    threadpool_limits(1)
    return run_node(WaldoNode, WaldoNode.start)


if __name__ == "__main__":
    sys.exit(main())
