"""Camera messages to frames' worth of them, by one rule for the node and for replay."""

from collections import deque
from collections.abc import Collection, Iterable
from itertools import pairwise
from typing import Any

from waldo_ros.streams.messages import CameraMessages, get_frame_id, get_stamp

PAIRED_ROLES = "color", "depth", "mask"  # matched by their stamps; a message of any other role holds until the next
_INFO_ROLES = "camera_info", "depth_info"
_QUEUE_SIZE, _QUEUE_SIZE_WITH_MASKS = 10, 60  # a mask is as late as its network is slow
_MIN_STAMP_GAP, _MAX_STAMP_GAP = 0.02, 0.11  # seconds
_STAMP_GAP_IN_PERIODS = 0.55  # unsynchronized streams are at most half a period apart


class Synchronizer:
    """`roles` are the CameraMessages fields that have a topic. A `max_stamp_gap` of 0 follows the frame rate."""

    def __init__(
        self, roles: Collection[str], max_stamp_gap: float, latched_messages: dict[str, Any] | None = None
    ) -> None:
        self._roles, self._max_stamp_gap = roles, max_stamp_gap
        size = _QUEUE_SIZE_WITH_MASKS if "mask" in roles else _QUEUE_SIZE
        # A full queue drops the first to arrive, so a stamp that jumps back needs no reset.
        self._queues = {role: deque[Any](maxlen=size) for role in PAIRED_ROLES if role in roles}
        self._stamps = {role: deque[int](maxlen=_QUEUE_SIZE) for role in self._queues}
        self._infos = {role: deque[Any](maxlen=size) for role in _INFO_ROLES if role in roles}
        self.latched_messages = {role: message for role, message in (latched_messages or {}).items() if role in roles}
        self._pending: dict[str, Any] = {}  # paired images that wait for a latched message
        self._previous: dict[str, Any] = {}

    def add_message(self, role: str, message: Any) -> list[CameraMessages]:
        """Return the frames that `message` completes, oldest first."""
        frames = []
        if role not in self._queues:
            self.latched_messages[role] = message
            if role in self._infos:
                self._infos[role].append(message)
        elif images := self._pair_images(role, message):
            frames, self._pending = self.flush(), images
        return frames if any(map(self._is_info_expected, self._infos)) else frames + self.flush()

    def flush(self) -> list[CameraMessages]:
        """Return the pending frame, if any, without waiting any longer for a camera_info with its stamp."""
        if not self._pending or self.get_missing_roles():
            return []
        images, self._pending, self._previous = self._pending, {}, self._pending
        infos = {role: info for role in self._infos if (info := self._find_info(role, images))}
        return [CameraMessages(**(self.latched_messages | infos | images))]

    def get_missing_roles(self) -> list[str]:
        """Return the roles that the pending frame needs, and of which no message has arrived."""
        if not self._pending:
            return []
        is_aligned = get_frame_id(self._pending["color"]) == get_frame_id(self._pending["depth"])
        is_image = not hasattr(self._pending["depth"], "fields")
        needs_depth_info = is_image and not (is_aligned and "color" in self._roles)
        required = "camera_info", "ignore_mask", *["depth_info"] * needs_depth_info
        return [role for role in required if role in self._roles and role not in self.latched_messages]

    def describe_mismatch(self) -> str:
        """Return why no images are paired."""
        latest = [stamps[-1] / 1e9 for stamps in self._stamps.values() if stamps]
        return (
            f"the stamps never match: the latest are {max(latest, default=0) - min(latest, default=0):.3f} s apart, "
            f"and max_stamp_gap is {self._get_max_stamp_gap():.3g} s"
        )

    def _pair_images(self, role: str, message: Any) -> dict[str, Any]:
        stamp = get_stamp(message)
        self._queues[role].append(message)
        self._stamps[role].append(stamp)
        if not all(self._queues.values()):
            return {}
        nearest = {name: _find_nearest(queue, stamp) for name, queue in self._queues.items()}
        stamps = [get_stamp(image) for image in nearest.values()]
        if max(stamps) - min(stamps) >= self._get_max_stamp_gap() * 1e9:
            return {}
        for name, queue in self._queues.items():
            while queue.popleft() is not nearest[name]:
                pass
        return {"color": nearest["depth"]} | nearest

    def _get_max_stamp_gap(self) -> float:
        if self._max_stamp_gap:
            return self._max_stamp_gap
        stamps = (series for role, series in self._stamps.items() if role != "mask")
        intervals = [after - before for series in stamps for before, after in pairwise(series) if after > before]
        stamp_gap = _STAMP_GAP_IN_PERIODS * min(intervals, default=0) / 1e9
        return min(max(stamp_gap, _MIN_STAMP_GAP), _MAX_STAMP_GAP)

    def _is_info_expected(self, role: str) -> bool:
        """A camera that sent a calibration with its last frame may send another with this one, after its images."""
        had_own_info = not self._previous or self._find_info(role, self._previous)
        return bool(self._pending and had_own_info and not self._find_info(role, self._pending))

    def _find_info(self, role: str, images: dict[str, Any]) -> Any:
        stamp = get_stamp(images["color" if role == "camera_info" else "depth"])
        return next((info for info in reversed(self._infos[role]) if get_stamp(info) == stamp), None)


def _find_nearest(messages: Iterable[Any], stamp: int) -> Any:
    """Of messages with equal stamps, return the last to arrive."""
    return min(reversed([*messages]), key=lambda message: abs(get_stamp(message) - stamp))
