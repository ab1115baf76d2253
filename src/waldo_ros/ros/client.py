"""A small blocking client of the waldo and planning_scene nodes, for pick programs."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import rclpy
from rclpy.action import ActionClient
from rclpy.duration import Duration
from rclpy.executors import SingleThreadedExecutor

from waldo_ros.action import Locate
from waldo_ros.errors import WaldoError
from waldo_ros.geometry.arrays import Array
from waldo_ros.picking.grasps import RankedGrasp
from waldo_ros.ros import messages
from waldo_ros.srv import AddObject, InspectWorkspace, NameInstance, RankGrasps, RemoveObject, ScanObject
from waldo_ros.streams.transforms import decode_pose

# In seconds.
_TIMEOUT, _ONBOARDING_TIMEOUT = 30.0, 600.0
_DISCOVERY_TIMEOUT = 3.0  # from the client's creation, after which a node that is not known is not running

Item = TypeVar("Item")


class StampedList(list[Item]):
    """`header` has the frame of the poses, and the stamp of the image that they are from."""

    def __init__(self, items: Iterable[Item], header: Any) -> None:
        super().__init__(items)
        self.header = header


class LocateError(WaldoError):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code  # one of Locate.Result's


class Client:
    """Call `rclpy.init()` first. It spins a node of its own, so it may be used from any one thread."""

    def __init__(self, waldo: str = "waldo", planning_scene: str = "planning_scene") -> None:
        self._node = rclpy.create_node(f"waldo_client_{id(self):x}", use_global_arguments=False)
        self._executor = SingleThreadedExecutor()
        self._executor.add_node(self._node)
        self._waldo, self._created_at = waldo, time.monotonic()
        self._locate: ActionClient = ActionClient(self._node, Locate, f"{waldo}/locate")
        service_types = {"add_object": AddObject, "remove_object": RemoveObject, "rank_grasps": RankGrasps}
        service_types |= {"inspect_workspace": InspectWorkspace, "scan_object": ScanObject}
        self._services: dict[str, Any] = {
            name: self._node.create_client(service_type, f"{waldo}/{name}")
            for name, service_type in service_types.items()
        }
        for name in ("hold", "release"):
            self._services[name] = self._node.create_client(NameInstance, f"{planning_scene}/{name}")

    def locate(self, *names: str, timeout: float = 30.0) -> StampedList[Any]:
        """ObjectPose messages from a fresh image, in the order to pick them. With no names, of every object."""
        if not self._locate.wait_for_server(_TIMEOUT):
            raise WaldoError(f"nothing serves {self._waldo}/locate")
        request = Locate.Goal(names=list(names), timeout=Duration(seconds=timeout).to_msg())
        goal = self._wait_for_result(self._locate.send_goal_async(request), _TIMEOUT)
        result = self._wait_for_result(goal.get_result_async(), timeout + _TIMEOUT).result
        if result.error_code not in (Locate.Result.NONE, Locate.Result.NOT_FOUND):
            raise LocateError(result.error_code, result.error_msg)
        return StampedList(result.objects, result.header)

    def rank_grasps(self, instance: str, object_from_grippers: Sequence[Array]) -> StampedList[RankedGrasp]:
        """`instance` is a child_frame_id, and poses are 4x4."""
        grasps = messages.create_poses(np.reshape(object_from_grippers, (-1, 4, 4)))
        response = self._call_service("rank_grasps", RankGrasps.Request(id=instance, grasps=grasps))
        ranked = (RankedGrasp(decode_pose(grasp.pose), grasp.score, grasp.index) for grasp in response.grasps)
        return StampedList(ranked, response.header)

    def inspect_workspace(self) -> Any:
        """The InspectWorkspace response for the latest image. After `locate`, that is a fresh one."""
        return self._call_service("inspect_workspace", InspectWorkspace.Request())

    def add_object(self, mesh: str | Path, name: str = "") -> None:
        self._call_service(
            "add_object",
            AddObject.Request(mesh=str(Path(mesh).expanduser().absolute()), name=name),
            _ONBOARDING_TIMEOUT,
        )

    def scan_object(self, mesh: str | Path, pixels: Sequence[float] = ()) -> None:
        """Scan the object at a click or in a box of the latest image, save it as `mesh`, and add it."""
        request = ScanObject.Request(mesh=str(Path(mesh).expanduser().absolute()), pixels=[*map(float, pixels)])
        self._call_service("scan_object", request, _ONBOARDING_TIMEOUT)

    def remove_object(self, name: str) -> None:
        self._call_service("remove_object", RemoveObject.Request(name=name), _ONBOARDING_TIMEOUT)

    @contextmanager
    def holding(self, instance: str) -> Iterator[None]:
        """Meanwhile, the planning_scene node, if there is one, publishes nothing for this collision object."""
        service = self._services["hold"]
        if not service.wait_for_service(max(self._created_at + _DISCOVERY_TIMEOUT - time.monotonic(), 0)):
            self._node.get_logger().warning(
                f"nothing serves {service.srv_name}, so there is nothing to hold", once=True
            )
            yield
            return
        # That node receives an instance through a topic, which may be slower than the result of `locate`.
        self._call_service("hold", NameInstance.Request(id=instance), attempt_count=20)
        try:
            yield
        finally:
            self._call_service("release", NameInstance.Request(id=instance))

    def close(self) -> None:
        self._executor.shutdown()
        self._locate.destroy()
        self._node.destroy_node()

    def _call_service(self, name: str, request: Any, seconds: float = _TIMEOUT, attempt_count: int = 1) -> Any:
        service = self._services[name]
        if not service.wait_for_service(_TIMEOUT):
            raise WaldoError(f"nothing serves {service.srv_name}")
        while not (response := self._wait_for_result(service.call_async(request), seconds)).success:
            if not (attempt_count := attempt_count - 1):
                raise WaldoError(response.message)
            time.sleep(0.1)
        return response

    def _wait_for_result(self, future: Any, seconds: float) -> Any:
        self._executor.spin_until_future_complete(future, seconds)
        if not future.done():
            raise WaldoError(f"no response arrived in {seconds:g} s")
        return future.result()
