"""Which of a bag's topics are the camera's."""

from collections.abc import Callable, Iterable, Mapping
from itertools import takewhile
from typing import Any, NamedTuple

from waldo_ros.errors import InputError
from waldo_ros.streams.images import DEPTH_ENCODINGS, get_encoding, is_cloud
from waldo_ros.streams.messages import get_frame_id

CAMERA_TYPES = tuple(f"sensor_msgs/msg/{name}" for name in ("Image", "CompressedImage", "PointCloud2", "CameraInfo"))


class Topics(NamedTuple):
    color: str | None = None
    depth: str | None = None
    camera_info: str | None = None
    depth_info: str | None = None
    mask: str | None = None
    ignore_mask: str | None = None

    def __str__(self) -> str:
        return ", ".join(f"{role}: {topic}" for role, topic in self._asdict().items() if topic)


def find_topics(first_messages: Mapping[str, Any], requested: Topics, depth_only: bool = False) -> Topics:
    """`first_messages` has the first message of each camera topic. Where several would do, the user must choose.

    A bag with no image besides depth is taken as `depth_only`.
    """
    named = {
        role: topic if topic in first_messages else f"/{topic}" for role, topic in requested._asdict().items() if topic
    }
    infos = [topic for topic, first in first_messages.items() if hasattr(first, "distortion_model")]
    for role, topic in named.items():
        is_valid = topic in first_messages and (topic in infos) == role.endswith("info")
        if not is_valid or (is_cloud(first_messages[topic]) and role != "depth"):
            raise InputError(
                f"{getattr(requested, role)} is no {role} topic of the bag; it has {_format_topics(first_messages)}"
            )
    unassigned = [topic for topic in first_messages if topic not in infos and topic not in named.values()]
    clouds = [topic for topic in unassigned if is_cloud(first_messages[topic])]
    # A compressed copy lies under its original.
    images = [topic for topic in unassigned if topic not in clouds and topic.rpartition("/")[0] not in unassigned]
    depths = [topic for topic in images if get_encoding(first_messages[topic]) in DEPTH_ENCODINGS]

    def choose_topic(role: str, topics: list[str], *preferences: Callable[[str], Any]) -> str:
        if role in named:
            return str(named[role])
        for preference in preferences:
            topics = [topic for topic in topics if preference(topic) == max(map(preference, topics))]
        if len(topics) > 1:
            raise InputError(
                f"several topics could be {role}: choose --{role.replace('_', '-')} from {_format_topics(topics)}"
            )
        if not topics:
            raise InputError(f"the bag has no {role} topic; its camera topics are {_format_topics(first_messages)}")
        return topics[0]

    def get_affinities(image: str) -> tuple[Callable[[str], Any], ...]:
        return (
            lambda topic: get_frame_id(first_messages[topic]) == get_frame_id(first_messages[image]),
            lambda topic: _count_shared_levels(topic, image),
        )

    def is_not_gray(topic: str) -> bool:
        """Infrared images come as mono8 or mono16, but so do a few drivers' color and depth."""
        return topic in clouds or not get_encoding(first_messages[topic]).startswith(("mono", "8UC1"))

    colors = [topic for topic in images if topic not in depths and not topic.endswith("/compressedDepth")]
    depths = depths or [topic for topic in clouds if first_messages[topic].height > 1] or clouds
    if depth_only or not (colors or "color" in named):
        depth = choose_topic("depth", depths, is_not_gray)
        info = None if is_cloud(first_messages[depth]) else choose_topic("depth_info", infos, *get_affinities(depth))
        return Topics(None, depth, None, info, named.get("mask"), named.get("ignore_mask"))
    color = choose_topic("color", colors, is_not_gray)
    depth = choose_topic("depth", depths, is_not_gray, *get_affinities(color))
    camera_info = choose_topic("camera_info", infos, *get_affinities(color))
    depth_infos = [
        topic
        for topic in infos
        if get_frame_id(first_messages[topic]) == get_frame_id(first_messages[depth]) and topic != camera_info
    ]
    if get_frame_id(first_messages[depth]) == get_frame_id(first_messages[color]):
        # Other calibrations in this frame, such as that of a rectified copy of color, do not describe depth.
        depth_infos = [topic for topic in depth_infos if depth.startswith(topic.rpartition("/")[0] + "/")]
        depth_infos = sorted(depth_infos, key=get_affinities(depth)[1])[-1:]
    has_depth_info = not is_cloud(first_messages[depth]) and (depth_infos or "depth_info" in named)
    depth_info = choose_topic("depth_info", depth_infos, *get_affinities(depth)) if has_depth_info else None
    return Topics(color, depth, camera_info, depth_info, named.get("mask"), named.get("ignore_mask"))


def _count_shared_levels(first: str, second: str) -> int:
    return len([*takewhile(lambda pair: pair[0] == pair[1], zip(first.split("/"), second.split("/"), strict=False))])


def _format_topics(topics: Iterable[str]) -> str:
    return ", ".join(sorted(topics)) or "none"
