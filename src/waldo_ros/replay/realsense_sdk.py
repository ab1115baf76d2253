"""Recordings of the RealSense SDK, such as its viewer's.

They are ROS 1 bags, but all their images share one frame_id although depth is not aligned to color. Each stream's
extrinsics, and the depth unit, are on topics of their own.
"""

import re
from typing import Any, NamedTuple

import numpy as np
from rosbags.highlevel import AnyReader

from waldo_ros.errors import InputError
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.transforms import invert_transform
from waldo_ros.streams.transforms import decode_transform

_STREAM_PATTERN = re.compile(r"/device_\d+/sensor_\d+/(\w+_\d+)/(image/data|info/camera_info|tf/\d+)")
_DEPTH_UNIT_PATTERN = re.compile(r"/device_\d+/sensor_\d+/option/Depth[ _]Units/value")


class SdkRecording(NamedTuple):
    stream_from_reference: dict[str, Array]  # by stream name, such as Color_0
    depth_unit: float  # meters

    def convert_message(self, topic: str, message: Any) -> None:
        """Make `message` follow ROS's conventions, with its stream's name as its frame_id."""
        if not (match := _STREAM_PATTERN.fullmatch(topic)):
            return
        message.header.frame_id = match[1]
        if hasattr(message, "distortion_model"):
            # The SDK's ROS wrapper also publishes its modified and inverse Brown-Conrady models as plumb_bob.
            message.distortion_model = "equidistant" if message.distortion_model.startswith("Kannala") else "plumb_bob"
        elif match[1].startswith("Depth") and message.encoding in ("mono16", "16UC1"):
            meters = message.data.view("<u2") * np.float32(self.depth_unit)
            message.encoding, message.step, message.data = "32FC1", 2 * message.step, meters.view(np.uint8)

    def lookup_transform(self, target: str, source: str) -> Array:
        for name in {target, source} - self.stream_from_reference.keys():
            raise InputError(f"the RealSense recording has no extrinsics for {name!r}")
        return self.stream_from_reference[target] @ invert_transform(self.stream_from_reference[source])


def read_sdk_recording(reader: AnyReader) -> SdkRecording | None:
    """Return None for any other bag."""
    if not any(_STREAM_PATTERN.fullmatch(connection.topic) for connection in reader.connections):
        return None
    transforms, depth_unit = {}, 0.001
    for connection in reader.connections:
        stream = _STREAM_PATTERN.fullmatch(connection.topic)
        if (stream and stream[2].startswith("tf")) or _DEPTH_UNIT_PATTERN.fullmatch(connection.topic):
            message: Any = reader.deserialize(next(reader.messages([connection]))[2], connection.msgtype)
            if stream:
                transforms[stream[1]] = decode_transform(message)
            else:
                depth_unit = message.data
    return SdkRecording(transforms, depth_unit)
