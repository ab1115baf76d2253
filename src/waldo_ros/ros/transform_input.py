"""TF lookups. The node subscribes to TF only if it needs to: a robot's TF traffic costs much of a core."""

import time

from rclpy.node import Node
from rclpy.time import Time
from tf2_ros import Buffer, TransformException, TransformListener

from waldo_ros.errors import InputError, first_line
from waldo_ros.geometry.arrays import Array
from waldo_ros.streams.transforms import decode_transform

STREAM_TIMEOUT, SINGLE_SHOT_TIMEOUT = 0.15, 2.0  # seconds that a frame waits for its transform
_MIN_TIME_JUMP = 10**9  # nanoseconds


class TransformInput:
    def __init__(self, node: Node) -> None:
        self._node, self._buffer = node, Buffer()
        self._listener: TransformListener | None = None
        self._last_stamps: dict[str, int] = {}
        self.timeout = SINGLE_SHOT_TIMEOUT

    def subscribe(self, stamp: int = 0, camera: str = "") -> None:
        """Call it on the executor's thread, with the `stamp` of each frame that needs a transform."""
        if self._listener and stamp < self._last_stamps.get(camera, 0) - _MIN_TIME_JUMP:
            # A buffer refuses old stamps, and `clear` may drop static transforms, which only a new listener gets again.
            self._listener.unregister()
            self._buffer, self._listener, self._last_stamps = Buffer(), None, {}
        self._listener, self._last_stamps[camera] = self._listener or TransformListener(self._buffer, self._node), stamp

    def lookup_transform(self, target: str, source: str, stamp: int) -> Array:
        """Call it on any other thread."""
        # The buffer's own timeout uses a clock that may be simulated, and stopped.
        deadline = time.monotonic() + self.timeout
        while True:
            try:
                return decode_transform(
                    self._buffer.lookup_transform(target, source, Time(nanoseconds=stamp)).transform
                )
            except TransformException as error:
                if time.monotonic() > deadline:
                    raise InputError(f"no transform from {source!r} to {target!r}: {first_line(error)}") from error
                time.sleep(0.002)

    def close(self) -> None:
        if self._listener:
            self._listener.unregister()
