"""The `~/locate` action and the services. They wait without blocking the executor."""

import concurrent.futures
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from geometry_msgs.msg import Vector3
from rclpy.action import ActionServer, CancelResponse
from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.task import Future

from waldo_ros.action import Locate
from waldo_ros.config import Config
from waldo_ros.errors import InputError, WaldoError
from waldo_ros.msg import RankedGrasp, UnknownRegion
from waldo_ros.picking.gripper import Gripper
from waldo_ros.picking.ranking import rank_tracked_grasps
from waldo_ros.picking.workspace import inspect_workspace
from waldo_ros.ros import messages
from waldo_ros.ros.pipeline import INACTIVE_MESSAGE
from waldo_ros.ros.runner import create_wall_timer
from waldo_ros.scanning.scanner import get_scan_paths, scan_object
from waldo_ros.srv import AddObject, InspectWorkspace, RankGrasps, RemoveObject, ScanObject
from waldo_ros.streams.transforms import decode_pose
from waldo_ros.tracking.results import TrackingResult

if TYPE_CHECKING:
    from waldo_ros.ros.node import WaldoNode

_DEFAULT_TIMEOUT, _POLL_PERIOD = 30.0, 0.02  # seconds


class RequestServer:
    def __init__(self, node: "WaldoNode", gripper: Gripper, config: Config) -> None:
        self._config, self._scan_executor = config, concurrent.futures.ThreadPoolExecutor(1)
        self._node, self._gripper, group = node, gripper, ReentrantCallbackGroup()
        self._waiters: list[tuple[Callable[[], bool], Future]] = []
        self._timer = create_wall_timer(node, _POLL_PERIOD, self._poll_waiters)
        self._timer.cancel()
        self._action = ActionServer(
            node,
            Locate,
            "~/locate",
            self._locate_objects,
            callback_group=group,
            cancel_callback=lambda _: CancelResponse.ACCEPT,
            result_timeout=60,
        )
        node.create_service(AddObject, "~/add_object", self._add_object, callback_group=group)
        node.create_service(RemoveObject, "~/remove_object", self._remove_object, callback_group=group)
        node.create_service(ScanObject, "~/scan_object", self._scan_object, callback_group=group)
        node.create_service(RankGrasps, "~/rank_grasps", self._rank_grasps)
        node.create_service(InspectWorkspace, "~/inspect_workspace", self._inspect_workspace)

    async def _locate_objects(self, goal: Any) -> Any:
        node, names, timeout = self._node, set(goal.request.names), goal.request.timeout
        pipeline, deadline = node.pipeline, time.monotonic() + (timeout.sec + timeout.nanosec / 1e9 or _DEFAULT_TIMEOUT)

        def fail_goal(code: int, text: str) -> Any:
            goal.canceled() if code == Locate.Result.CANCELLED else goal.abort()
            return Locate.Result(error_code=code, error_msg=text)

        def is_interrupted() -> bool:
            return bool(goal.is_cancel_requested or node.pipeline is not pipeline or time.monotonic() > deadline)

        if pipeline is None or node.tracker is None:
            return fail_goal(Locate.Result.INACTIVE, INACTIVE_MESSAGE)
        for name in names - node.tracker.models.keys():
            known_names = ", ".join(node.tracker.models)
            return fail_goal(Locate.Result.UNKNOWN_OBJECT, f"no object is named {name!r}; there are {known_names}")
        watch = pipeline.watch_searches(node.get_clock().now().nanoseconds)
        await self._wait_until(lambda: bool(watch.stamps) or is_interrupted())
        if has_image := bool(watch.stamps):
            goal.publish_feedback(Locate.Feedback(has_image=True))
            await self._wait_until(lambda: watch.result is not None or is_interrupted())
        if goal.is_cancel_requested:
            return fail_goal(Locate.Result.CANCELLED, "cancelled")
        if node.pipeline is not pipeline:
            return fail_goal(Locate.Result.INACTIVE, INACTIVE_MESSAGE)
        if not has_image:
            clock_hint = "none is stamped after the goal: is the camera's clock the node's (use_sim_time)?"
            return fail_goal(Locate.Result.NO_IMAGE, f"no fresh image: {pipeline.get_input_error() or clock_hint}")
        if (result := watch.result) is None:
            reason = pipeline.latest.get_result()[1]
            return fail_goal(Locate.Result.TIMEOUT, "the search did not end in time" + f": {reason}" * bool(reason))
        confirmed = [instance for instance in result.objects if instance.verified_at == result.searched_at]
        if not (instances := [instance for instance in confirmed if not names or instance.object in names]):
            return fail_goal(Locate.Result.NOT_FOUND, "a fresh image showed none of them")
        goal.succeed()
        objects = messages.create_object_poses(instances, node.outputs.poses.symmetries)
        return Locate.Result(header=messages.create_world_header(result), objects=objects)

    async def _add_object(self, request: Any, response: Any) -> Any:
        mesh, tracker = Path(request.mesh), self._node.tracker
        return await self._await_job(tracker.add_object(request.name or mesh.stem, mesh) if tracker else None, response)

    async def _remove_object(self, request: Any, response: Any) -> Any:
        tracker = self._node.tracker
        return await self._await_job(tracker.remove_object(request.name) if tracker else None, response)

    async def _scan_object(self, request: Any, response: Any) -> Any:
        job = self._scan_executor.submit(self._save_scan, Path(request.mesh), [*request.pixels])
        if not (await self._await_job(job, response)).success:
            return response
        return await self._add_object(AddObject.Request(mesh=request.mesh), response)

    def _save_scan(self, path: Path, pixels: list[float]) -> None:
        get_scan_paths(path)
        click, box = (pixels, None) if len(pixels) == 2 else (None, pixels or None)
        frame = self._get_fresh_result().stamped_frame.frame
        scan_object([frame], click=click, box=box, config=self._config).write(path)

    async def _await_job(self, job: concurrent.futures.Future[None] | None, response: Any) -> Any:
        if job:
            await self._wait_until(job.done)
        error = "the node is not configured" if job is None or job.cancelled() else job.exception()
        response.success, response.message = error is None, str(error or "")
        return response

    def _rank_grasps(self, request: Any, response: Any) -> Any:
        try:
            result = self._get_fresh_result()
            tracked = {instance.frame_id: instance for instance in result.objects}
            if not (instance := tracked.get(request.id)):
                raise InputError(f"{request.id!r} is not being tracked; these are: {', '.join(tracked) or 'none'}")
            ranked = rank_tracked_grasps(np.array([*map(decode_pose, request.grasps)]), instance, result, self._gripper)
        except WaldoError as error:
            response.message = str(error)
            return response
        poses = messages.create_poses([grasp.world_from_gripper for grasp in ranked])
        response.grasps = [
            RankedGrasp(pose=pose, score=grasp.score, index=grasp.source)
            for grasp, pose in zip(ranked, poses, strict=True)
        ]
        response.success, response.header = True, messages.create_world_header(result)
        return response

    def _inspect_workspace(self, _: Any, response: Any) -> Any:
        try:
            result = self._get_fresh_result()
        except WaldoError as error:
            response.message = str(error)
            return response
        contents = inspect_workspace(result)
        response.unknown_regions = [
            UnknownRegion(
                center=messages.create_points(center[None])[0],
                size=messages.create_points(size[None], Vector3)[0],
                has_depth=has_depth,
            )
            for center, size, has_depth in contents.unknown_regions
        ]
        response.is_empty, response.is_observed = contents.is_empty, contents.is_observed
        response.instance_count = contents.instance_count
        response.success, response.header = True, messages.create_world_header(result)
        return response

    def _get_fresh_result(self) -> TrackingResult:
        pipeline = self._node.pipeline
        result, stale_reason = pipeline.latest.get_result() if pipeline else (None, INACTIVE_MESSAGE)
        if result is None or stale_reason:
            raise InputError(f"the poses are stale: {stale_reason}")
        return result

    def _wait_until(self, condition: Callable[[], bool]) -> Future:
        future: Future = Future(executor=self._node.executor)
        self._waiters.append((condition, future))
        self._timer.reset()
        return future

    def _poll_waiters(self) -> None:
        for condition, future in self._waiters:
            if condition():
                future.set_result(None)
        self._waiters = [(condition, future) for condition, future in self._waiters if not future.done()]
        if not self._waiters:
            self._timer.cancel()
