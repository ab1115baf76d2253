"""The frames since a search began, through which its detections are propagated."""

from waldo_ros.tracking.stamped_frame import StampedFrame

_MAX_FRAMES, _MAX_PIXELS = 48, 48 * 640 * 480


class FrameHistory:
    """Subsampled evenly as it grows, so that memory is bounded however long a search takes."""

    def __init__(self, searched_frame: StampedFrame) -> None:
        self._frames, self._newest, self._count, self._stride = [searched_frame], searched_frame, 0, 1

    def add_frame(self, stamped: StampedFrame) -> None:
        self._newest, self._count = stamped, self._count + 1
        if self._count % self._stride == 0:
            self._frames.append(stamped)
        if len(self._frames) > max(min(_MAX_FRAMES, _MAX_PIXELS // stamped.frame.depth.size), 8):
            self._frames, self._stride = self._frames[::2], self._stride * 2

    def get_frames(self) -> list[StampedFrame]:
        return self._frames if self._frames[-1] is self._newest else [*self._frames, self._newest]
