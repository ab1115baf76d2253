"""What the node and replay do with each frame's messages: decode them, track, and survive a bad frame."""

import traceback
from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

from waldo_ros.errors import InputError, WaldoError
from waldo_ros.geometry.arrays import Array
from waldo_ros.streams.frames import TransformLookup, decode_frame
from waldo_ros.streams.messages import CameraMessages
from waldo_ros.streams.settings import StreamSettings
from waldo_ros.tracking.stamped_frame import StampedFrame

_MAX_REPEAT_COUNT = 10  # a driver may repeat a few images to hold its rate


Result = TypeVar("Result")


class FrameProcessor(Generic[Result]):
    def __init__(
        self, settings: StreamSettings, lookup: TransformLookup, track: Callable[[StampedFrame], Result | None]
    ) -> None:
        self._settings, self._lookup, self._track = settings, lookup, track
        self.skipped_count = 0
        self.error_message = ""  # why the last frame was skipped, if it was
        self._last_images: dict[str, Array] = {}
        self._repeat_counts = {"color": 0, "depth": 0}

    def process_messages(self, messages: CameraMessages) -> Result | None:
        try:
            stamped = decode_frame(messages, self._settings, self._lookup)
            self._count_repeats({"color": stamped.frame.rgb, "depth": stamped.frame.depth})
            result = self._track(stamped)
        except Exception as error:  # a fault in one frame must not stop the stream
            if isinstance(error, WaldoError) and not isinstance(error, InputError):
                raise
            self.skipped_count += 1
            self.error_message = str(error) if isinstance(error, InputError) else traceback.format_exc()
            return None
        self.error_message = ""
        return result

    def describe_frozen_images(self) -> str:
        """Return a warning if an image has stopped changing, which a real sensor's noise rules out."""
        roles = [role for role, count in self._repeat_counts.items() if count >= _MAX_REPEAT_COUNT]
        return f"the camera repeats the same {' and '.join(roles)} image: it is frozen, or simulated" * bool(roles)

    def _count_repeats(self, images: dict[str, Array]) -> None:
        for role, image in images.items():
            is_repeated = role in self._last_images and np.array_equal(image[::16], self._last_images[role][::16])
            self._repeat_counts[role] = self._repeat_counts[role] + 1 if is_repeated else 0
        self._last_images = images
