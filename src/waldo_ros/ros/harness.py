"""For the demo and the tests: the node as its own process, with a simulated camera and subscriptions to its poses."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import rclpy
import yaml
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import CameraInfo, PointCloud2
from tf2_msgs.msg import TFMessage

from waldo_ros.errors import WaldoError
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.frame import Frame
from waldo_ros.msg import ObjectPoseArray
from waldo_ros.ros.messages import create_header, create_image, create_poses, create_transform
from waldo_ros.ros.qos import LATCHED
from waldo_ros.streams.messages import CameraMessages, get_stamp
from waldo_ros.streams.transforms import decode_transform

_TIMEOUT = 600.0  # seconds; a first start downloads the backbone and compiles the kernels
_TOPICS = CameraMessages("color/image", "depth/image", "color/camera_info", "mask", "depth/camera_info", "ignore_mask")


class NodeHarness(Node):
    def __init__(self, process: subprocess.Popen[bytes], log_path: Path) -> None:
        super().__init__("waldo_harness")
        self.process, self._log_path, self.timeout = process, log_path, _TIMEOUT
        self.results: deque[ObjectPoseArray] = deque(maxlen=1000)
        self.transforms: deque[Any] = deque(maxlen=1000)
        self.camera_publishers: dict[str, Any] = {}
        self.pose_subscriptions = [
            self.create_subscription(
                ObjectPoseArray, "waldo/objects", lambda message: self.results.append(message), 100
            ),
            self.create_subscription(TFMessage, "/tf", lambda message: self.transforms.extend(message.transforms), 100),
        ]

    def read_log(self) -> str:
        return self._log_path.read_text(errors="replace")

    def connect_camera(
        self, example: CameraMessages, reliability: ReliabilityPolicy = ReliabilityPolicy.RELIABLE
    ) -> None:
        """Replace the camera with one that publishes messages of the same types as `example`."""
        for publisher in self.camera_publishers.values():
            self.destroy_publisher(publisher)
        self.camera_publishers, qos = {}, QoSProfile(depth=2, reliability=reliability)
        for role, topic, message in zip(CameraMessages._fields, _TOPICS, example, strict=True):
            if message is not None:
                transport = "/compressed" + "Depth" * ("Depth" in message.format) if hasattr(message, "format") else ""
                topic = "points" if isinstance(message, PointCloud2) else topic + transport
                topic = "boxes" if hasattr(message, "detections") else topic
                self.camera_publishers[role] = self.create_publisher(type(message), topic, qos)
        self.wait_until(
            lambda: all(publisher.get_subscription_count() for publisher in self.camera_publishers.values())
        )

    def publish_static_transform(self, parent: str, child: str, pose: Array) -> None:
        transform = create_transform(create_header(0, parent), child, create_poses([pose])[0])
        self.create_publisher(TFMessage, "/tf_static", LATCHED).publish(TFMessage(transforms=[transform]))

    def create_messages(self, frame: Frame, nanoseconds: int | None = None) -> CameraMessages:
        header = create_header(self.get_clock().now().nanoseconds if nanoseconds is None else nanoseconds, "camera")
        height, width = frame.depth.shape
        info = CameraInfo(header=header, width=width, height=height, k=frame.camera.matrix.ravel().tolist())
        millimeters = np.rint(frame.depth * 1000).astype(np.uint16)
        return CameraMessages(create_image(frame.rgb, "rgb8", header), create_image(millimeters, "16UC1", header), info)

    def publish_frame(self, messages: CameraMessages) -> None:
        for role, publisher in self.camera_publishers.items():
            publisher.publish(getattr(messages, role))

    def publish_and_wait(
        self, messages: CameraMessages, period: float = 15
    ) -> tuple[ObjectPoseArray, dict[str, Array]]:
        """Publish one frame every `period` seconds. Return the node's first result for it, and the poses on TF."""

        def filter_by_stamp(received: Iterable[Any]) -> list[Any]:
            return [message for message in received if get_stamp(message) == get_stamp(messages.color)]

        def has_result() -> bool:
            results = filter_by_stamp(self.results)
            return bool(results) and len(filter_by_stamp(self.transforms)) >= len(results[0].objects)

        self.wait_until(has_result, repeat=lambda: self.publish_frame(messages), period=period)
        result = filter_by_stamp(self.results)[0]
        transforms = filter_by_stamp(self.transforms)[: len(result.objects)]
        return result, {stamped.child_frame_id: decode_transform(stamped.transform) for stamped in transforms}

    def wait_until(
        self, condition: Callable[[], Any], repeat: Callable[[], None] = lambda: None, period: float = 5
    ) -> None:
        """Spin until `condition` holds, and call `repeat` every `period` seconds meanwhile."""
        start, repeat_count = time.monotonic(), 0
        while not condition():
            elapsed = time.monotonic() - start
            if self.process.poll() is not None or elapsed > self.timeout:
                raise WaldoError(f"the node gave no result. Its log:\n{self.read_log()}")
            if elapsed >= repeat_count * period:
                repeat()
                repeat_count = int(elapsed / period) + 1
            rclpy.spin_once(self, timeout_sec=min(0.02, max(start + repeat_count * period - time.monotonic(), 0)))


@contextmanager
def start_node(shared_parameters: dict[str, Any] | None = None, **parameters: Any) -> Iterator[NodeHarness]:
    """`shared_parameters` are for all nodes. No traffic leaves the machine, and a robot's ROS domain is not used."""
    os.environ.update(ROS_AUTOMATIC_DISCOVERY_RANGE="LOCALHOST", ROS_DOMAIN_ID=str(60 + os.getpid() % 40))
    if os.environ.get("ROS_DISTRO") == "humble":
        os.environ["ROS_LOCALHOST_ONLY"] = "1"
    with tempfile.TemporaryDirectory() as directory:
        parameter_path, log_path = Path(directory) / "parameters.yaml", Path(directory) / "node.log"
        sections = {"/**": shared_parameters, "waldo": parameters}
        parameter_path.write_text(
            yaml.safe_dump({name: {"ros__parameters": values} for name, values in sections.items() if values})
        )
        command = [sys.executable, "-m", "waldo_ros.ros.node", "--ros-args", "--params-file", str(parameter_path)]
        with log_path.open("wb") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
            try:
                rclpy.init(args=[])
                harness = NodeHarness(process, log_path)
                try:
                    yield harness
                finally:
                    harness.destroy_node()  # on Jazzy, its publishers would outlive the shutdown
            finally:
                rclpy.try_shutdown()
                process.send_signal(signal.SIGINT)
                try:
                    process.wait(30)
                finally:
                    process.kill()
