"""Change detection between two frames of one camera."""

from functools import cached_property

import cv2
import numpy as np

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.frame import Frame
from waldo_ros.kernels.tolerances import compute_consumer_noise
from waldo_ros.tracking.stamped_frame import StampedFrame

_MIN_CELL_SIDE, _MAX_COLUMN_COUNT = 4, 320  # pixels, and cells
_MAX_COLOR_DIFFERENCE = 10  # of a cell's mean, in 8-bit levels
_WINDOW, _MIN_CHANGED_CELLS = (5, 5), 4  # a change is so many cells within one window
_MAX_POSE_DIFFERENCE = 2e-4  # meters and radians


class ReferenceFrame:
    """A frame at low resolution, to which later frames are compared. `noise_scale` is that of its depth."""

    def __init__(self, frame: Frame, noise_scale: float) -> None:
        self._frame, self._cell_side = frame, max(_MIN_CELL_SIDE, frame.depth.shape[1] // _MAX_COLUMN_COUNT)
        self._colors, depth, self._ignored = self._downsample(frame)
        # Depth flickers between the two sides of an edge, so it may take any value of its neighborhood. That is taken
        # at full resolution, because a thin part or a narrow gap shows in the cells of only some frames.
        neighborhood, centers = np.ones((3 * self._cell_side + 1,) * 2, np.uint8), self._get_cell_centers(frame)
        near = cv2.erode(np.where(frame.depth > 0, frame.depth, np.float32(np.inf)), neighborhood)[centers]
        far = cv2.dilate(frame.depth, neighborhood)[centers]
        tolerance = (noise_scale * compute_consumer_noise(depth)).astype(np.float32)
        self._near, self._far = np.where(depth > 0, near - tolerance, 0), np.where(depth > 0, far + tolerance, np.inf)

    def detect_change(self, frame: Frame) -> bool:
        """Return whether `frame` differs by more than noise. Depth holes flicker, so only their color is compared."""
        reference = self._frame
        if frame.camera != reference.camera or frame.depth.shape != reference.depth.shape:
            return True
        colors, depth, ignored = self._downsample(frame)
        is_changed = cv2.inRange(cv2.absdiff(colors, self._colors), (0,) * 3, (_MAX_COLOR_DIFFERENCE,) * 3) == 0
        is_changed |= ((depth > 0) & (depth < self._near)) | (depth > self._far) | (ignored != self._ignored)
        counts = cv2.boxFilter(is_changed.view(np.uint8), -1, _WINDOW, normalize=False)
        return bool(counts.max() >= _MIN_CHANGED_CELLS)

    def _downsample(self, frame: Frame) -> tuple[Array, Array, Array]:
        """Return each cell's mean color, its median-filtered depth, and whether it is ignored."""
        centers = self._get_cell_centers(frame)
        rows, columns = frame.depth[centers].shape
        colors = cv2.resize(
            frame.rgb[: centers[0].stop, : centers[1].stop], (columns, rows), interpolation=cv2.INTER_AREA
        )
        ignored = np.zeros((rows, columns), bool) if frame.ignored is None else frame.ignored[centers]
        return colors, cv2.medianBlur(np.ascontiguousarray(frame.depth[centers]), 3), ignored

    def _get_cell_centers(self, frame: Frame) -> tuple[slice, ...]:
        side = self._cell_side
        return tuple(slice(side // 2, size // side * side, side) for size in frame.depth.shape)


class ReferenceView:
    """A frame with its camera pose and workspace, to which later ones are compared."""

    def __init__(self, stamped: StampedFrame) -> None:
        self._stamped_frame = stamped
        self._last_comparison: tuple[StampedFrame | None, bool] = None, False

    def is_unchanged(self, stamped: StampedFrame) -> bool:
        """Return whether `stamped` shows the same from the same camera pose. The last result is cached."""
        if self._last_comparison[0] is not stamped:
            has_same_view = _have_same_view(self._stamped_frame, stamped)
            self._last_comparison = stamped, has_same_view and not self._reference_frame.detect_change(stamped.frame)
        return self._last_comparison[1]

    @cached_property
    def _reference_frame(self) -> ReferenceFrame:
        return ReferenceFrame(self._stamped_frame.frame, self._stamped_frame.noise_scale)


def _have_same_view(first: StampedFrame, second: StampedFrame) -> bool:
    """Return whether the camera pose and the workspace agree. Masks are not compared, so they count as a change."""
    if first.frame.masks is not None or second.frame.masks is not None:
        return False
    if np.abs(first.world_from_camera - second.world_from_camera).max() > _MAX_POSE_DIFFERENCE:
        return False
    old, new = first.workspace, second.workspace
    return all(np.all(a == b) for a, b in zip(old, new, strict=True)) if old and new else old is new
