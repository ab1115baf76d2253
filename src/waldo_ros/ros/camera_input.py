"""Subscriptions to the camera's topics, in whichever form they are published."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import CameraInfo, CompressedImage, Image, PointCloud2
from vision_msgs.msg import Detection2DArray

from waldo_ros.streams.messages import CameraMessages
from waldo_ros.streams.settings import StreamSettings
from waldo_ros.streams.synchronizer import PAIRED_ROLES, Synchronizer

_TIMEOUT, _INFO_TIMEOUT = 3.0, 0.2  # seconds without a frame; and that a frame waits for its own camera_info
_MESSAGE_TYPES = {
    "vision_msgs/msg/Detection2DArray": Detection2DArray,
    **{f"sensor_msgs/msg/{kind.__name__}": kind for kind in (Image, CompressedImage, PointCloud2, CameraInfo)},
}
_BEST_EFFORT_HINT = ". Best effort loses large images: publish reliably, or start the driver with config/fastdds.xml"


class _Role(NamedTuple):
    topics: tuple[str, ...]  # in order of preference
    # image_transport advertises every plug-in on every topic, so only those that can carry this role are listed.
    suffixes: tuple[str, ...]
    message_types: tuple[type, ...]
    is_required: bool = False


_ROLES = {
    "color": _Role(("color/image", "color/fallback_image"), ("", "/compressed"), (Image, CompressedImage), True),
    "depth": _Role(
        ("depth/image", "points"), ("", "/compressedDepth", "/compressed"), (Image, CompressedImage, PointCloud2), True
    ),
    "camera_info": _Role(("color/camera_info", "color/fallback_camera_info"), ("",), (CameraInfo,), True),
    "mask": _Role(("mask", "boxes"), ("", "/compressed"), (Image, CompressedImage, Detection2DArray)),
    "depth_info": _Role(("depth/camera_info",), ("",), (CameraInfo,)),
    "ignore_mask": _Role(("ignore_mask",), ("", "/compressed"), (Image, CompressedImage)),
}


class _Source(NamedTuple):
    topic: str
    message_type: Any
    is_reliable: bool = True
    is_latched: bool = False

    def create_qos(self) -> QoSProfile:
        reliability = ReliabilityPolicy.RELIABLE if self.is_reliable else ReliabilityPolicy.BEST_EFFORT
        durability = DurabilityPolicy.TRANSIENT_LOCAL if self.is_latched else DurabilityPolicy.VOLATILE
        return QoSProfile(depth=2, reliability=reliability, durability=durability)


class CameraInput:
    """All methods run on the executor's thread. `update_subscriptions` must be called a few times a second."""

    def __init__(
        self, node: Node, namespace: str, settings: StreamSettings, on_frame: Callable[[CameraMessages], None]
    ) -> None:
        self._prefix = namespace and namespace.rstrip("/") + "/"
        self._node, self._max_stamp_gap, self._on_frame = node, settings.max_stamp_gap, on_frame
        self._roles = [role for role in _ROLES if not (settings.depth_only and role in ("color", "camera_info"))]
        self._image_role, self._info_role = ("depth", "depth_info") if settings.depth_only else ("color", "camera_info")
        self._sources: dict[str, _Source] = {}
        self._subscriptions: dict[str, Any] = {}
        self._received_at: dict[str, float] = {}
        self._synchronizer, self._last_frame_at = Synchronizer((), self._max_stamp_gap), time.monotonic()
        self.update_subscriptions()

    def update_subscriptions(self) -> None:
        sources = {role: source for role in self._roles if (source := self._find_source(role))}
        for role in _ROLES:
            if sources.get(role) != self._sources.get(role):
                if role in self._subscriptions:
                    self._node.destroy_subscription(self._subscriptions.pop(role))
                if source := sources.get(role):
                    arguments = source.message_type, source.topic, partial(self._receive_message, role)
                    self._subscriptions[role] = self._node.create_subscription(*arguments, source.create_qos())
        if sources.keys() != self._sources.keys():
            self._synchronizer = Synchronizer([*sources], self._max_stamp_gap, self._synchronizer.latched_messages)
        self._sources = sources
        if time.monotonic() - self._received_at.get(self._image_role, 0) > _INFO_TIMEOUT:
            self._deliver_frames(self._synchronizer.flush())

    def close(self) -> None:
        for subscription in self._subscriptions.values():
            self._node.destroy_subscription(subscription)

    def get_error_message(self) -> str:
        """Return why no frame has arrived for some seconds, or an empty string if one has."""
        cutoff = time.monotonic() - _TIMEOUT
        if self._last_frame_at > cutoff:
            return ""
        is_recent = {role: self._received_at.get(role, cutoff) > cutoff for role in self._sources}
        timed_out = [role for role in PAIRED_ROLES if not is_recent.get(role, True)]
        never_received = {"camera_info"} & (self._sources.keys() - self._received_at.keys())
        missing = {*timed_out, *self._synchronizer.get_missing_roles(), *never_received}
        if not missing:
            return self._synchronizer.describe_mismatch()
        is_lossy = is_recent.get(self._info_role, False) and any(
            not self._sources[role].is_reliable for role in timed_out
        )
        topics = (source.topic for role, source in self._sources.items() if role in missing)
        return f"nothing arrives on {', '.join(topics)}" + _BEST_EFFORT_HINT * is_lossy

    def _find_source(self, role: str) -> _Source | None:
        names, suffixes, message_types, is_required = _ROLES[role]
        topics = [self._node.resolve_topic_name(self._prefix + name) + suffix for name in names for suffix in suffixes]
        for topic in topics:
            publishers = self._node.get_publishers_info_by_topic(topic)
            if offers := [offer for offer in publishers if _MESSAGE_TYPES.get(offer.topic_type) in message_types]:
                # Best effort loses most large images, so it is used only where a publisher offers nothing better.
                is_reliable = all(offer.qos_profile.reliability != ReliabilityPolicy.BEST_EFFORT for offer in offers)
                is_latched = all(offer.qos_profile.durability == DurabilityPolicy.TRANSIENT_LOCAL for offer in offers)
                return _Source(
                    topic, _MESSAGE_TYPES[offers[0].topic_type], is_reliable, is_latched and role not in PAIRED_ROLES
                )
        if role == "mask":
            return None
        # A latched message stays in force: a mask of the robot's body must not lapse because its publisher has ended.
        is_required |= role == self._info_role
        return self._sources.get(role) or (_Source(topics[0], message_types[0]) if is_required else None)

    def _receive_message(self, role: str, message: Any) -> None:
        self._received_at[role] = time.monotonic()
        if role in self._sources:  # the executor may have taken it before the subscription was destroyed
            self._deliver_frames(self._synchronizer.add_message(role, message))

    def _deliver_frames(self, frames: list[CameraMessages]) -> None:
        for messages in frames:
            self._last_frame_at = time.monotonic()
            self._on_frame(messages)
