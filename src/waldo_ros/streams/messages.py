"""The messages of one camera frame, whether rclpy or rosbags made them."""

from typing import Any, NamedTuple


class CameraMessages(NamedTuple):
    """The field names are the roles of the topics."""

    color: Any  # if there is no image, the depth message itself, and `camera_info` is None
    depth: Any  # an image, or a cloud
    camera_info: Any = None
    mask: Any = None  # an image of instance labels, or a Detection2DArray
    depth_info: Any = None
    ignore_mask: Any = None


def get_stamp(message: Any) -> int:
    """Return the header's stamp in nanoseconds."""
    return int(message.header.stamp.sec * 10**9 + message.header.stamp.nanosec)


def get_frame_id(message: Any) -> str:
    # ROS 1 allowed a leading slash, and tf2 does not.
    return str(message.header.frame_id).lstrip("/")
