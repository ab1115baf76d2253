"""One registered RGB-D image, validated and in meters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import cv2
import numpy as np

from waldo_ros.errors import InputError
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.camera import Camera
from waldo_ros.geometry.gray_images import normalize_intensity, render_relief

MIN_SIDE = 32
MAX_PIXELS = 50_000_000
MAX_MASKS = 256
MIN_MEDIAN_DEPTH, MAX_MEDIAN_DEPTH = 0.03, 30.0  # meters


@dataclass(frozen=True, eq=False)
class Mask:
    """The visible pixels of one instance. If `object` is None, the mask is searched for every object."""

    pixels: Array
    object: str | None = None
    is_box: bool = False  # it also holds background, so it only bounds the search

    @classmethod
    def from_box(cls, box: Sequence[float], shape: Sequence[int], object: str | None = None) -> Mask:
        """`box` is left, top, right and bottom, in pixels of an image of `shape` (H, W)."""
        if len(box) != 4 or not (box[0] < box[2] and box[1] < box[3]):
            raise InputError(f"a box is left, top, right and bottom; got {', '.join(f'{value:g}' for value in box)}")
        left, top, right, bottom = np.clip(np.rint(box), 0, [shape[1], shape[0]] * 2).astype(int)
        if left == right or top == bottom or max(box) <= 1:
            raise InputError(f"the box {list(box)} is not in pixels of a {_format_size(shape[:2])} image")
        pixels = np.zeros(shape[:2], bool)
        pixels[top : bottom + 1, left : right + 1] = True
        return cls(pixels, object, is_box=True)


@dataclass(frozen=True, eq=False)
class Frame:
    """`rgb` is (H, W, 3) uint8. `depth` is (H, W) float meters along the optical axis; 0, NaN and inf are invalid.

    An (H, W) intensity image of any type and range may take the place of `rgb`, which sets `shape_only`.
    The images and masks are copied, so the caller may reuse its buffers.
    """

    rgb: Array
    depth: Array
    camera: Camera
    masks: Sequence[Mask] | None = None
    ignored: Array | None = None  # (H, W) pixels to exclude from the search, such as those of the robot
    shape_only: bool = False  # the meshes' colors are not compared with the image

    @classmethod
    def from_depth(
        cls, depth: Array, camera: Camera, masks: Sequence[Mask] | None = None, ignored: Array | None = None
    ) -> Frame:
        """Create a frame for depth that has no image."""
        _check_depth_type(depth)
        return cls(render_relief(depth, camera.fx), depth, camera, masks, ignored)

    def __post_init__(self) -> None:
        _check_depth_type(self.depth)
        if self.rgb.ndim == 2 and self.rgb.size:
            object.__setattr__(self, "rgb", normalize_intensity(self.rgb))
            object.__setattr__(self, "shape_only", True)
        if self.rgb.dtype != np.uint8 or self.rgb.ndim != 3 or self.rgb.shape[2] != 3:
            raise InputError(f"color must be (H, W, 3) uint8; got {self.rgb.shape} {self.rgb.dtype}")
        check_mask_count(len(self.masks or ()))
        masks = (("a mask", mask.pixels) for mask in self.masks or ())
        for name, image in [("depth", self.depth), ("the ignore mask", self.ignored), *masks]:
            if image is not None and image.shape != self.rgb.shape[:2]:
                raise InputError(
                    f"color is {_format_size(self.rgb.shape[:2])} but {name} "
                    f"is {_format_size(image.shape)}: align it to color"
                    + ", or give its calibration as --depth-camera"
                    * (name == "depth")
                )
        height, width = self.depth.shape
        if min(height, width) < MIN_SIDE or height * width > MAX_PIXELS:
            raise InputError(f"a {width}x{height} image is outside the limits ({MIN_SIDE} px a side to 50 megapixels)")
        depth = self.depth.astype(np.float32, order="C")
        depth[~((depth > 0) & (depth < np.inf))] = 0
        object.__setattr__(self, "depth", depth)
        object.__setattr__(self, "rgb", self.rgb.copy(order="C"))
        if self.ignored is not None:
            object.__setattr__(self, "ignored", self.ignored.astype(bool, order="C"))
        if self.masks is not None:
            copies = [replace(mask, pixels=mask.pixels.astype(bool, order="C")) for mask in self.masks]
            object.__setattr__(self, "masks", copies)

    def downscale(self, max_pixels: int) -> Frame:
        height, width = self.depth.shape
        factor = np.sqrt(max_pixels / (height * width))
        if factor >= 1:
            return self
        size = round(width * factor), round(height * factor)
        camera = self.camera.scaled(size[0] / width, size[1] / height)
        nearest = cv2.resize(self.depth, size, interpolation=cv2.INTER_NEAREST_EXACT)
        mean = cv2.resize(self.depth, size, interpolation=cv2.INTER_AREA)
        # The mean is centered on the new pixel, but is invalid across a depth edge or a hole.
        depth = np.where(np.abs(mean - nearest) < 0.005 * nearest, mean, nearest)
        rgb = cv2.resize(self.rgb, size, interpolation=cv2.INTER_AREA)
        return self._resample(
            rgb, depth, camera, lambda mask: cv2.resize(mask, size, interpolation=cv2.INTER_NEAREST_EXACT)
        )

    def undistort(self, coefficients: Sequence[float], *, fisheye: bool = False) -> Frame:
        """Return the frame of a pinhole camera with the same matrix. `coefficients` are in OpenCV's order."""
        if not np.any(coefficients):
            return self
        x, y = _compute_undistortion_maps(self.camera, tuple(coefficients), fisheye, self.depth.shape)
        rgb, depth = cv2.remap(self.rgb, x, y, cv2.INTER_LINEAR), cv2.remap(self.depth, x, y, cv2.INTER_NEAREST)
        return self._resample(rgb, depth, self.camera, lambda mask: cv2.remap(mask, x, y, cv2.INTER_NEAREST))

    def _resample(self, rgb: Array, depth: Array, camera: Camera, resample_mask: Callable[[Array], Array]) -> Frame:
        masks = [replace(mask, pixels=resample_mask(mask.pixels.view(np.uint8))) for mask in self.masks or ()]
        ignored = None if self.ignored is None else resample_mask(self.ignored.view(np.uint8))
        return Frame(rgb, depth, camera, None if self.masks is None else masks, ignored, self.shape_only)


def check_mask_count(count: int) -> None:
    if count > MAX_MASKS:
        raise InputError(f"there are {count} masks, and the limit is {MAX_MASKS}")


def check_depth_scale(depth: Array, source: str = "depth, which must be in meters,") -> None:
    """Reject an (H, W) `depth` image in meters whose median is implausible. `source` names it in the error message."""
    sample = depth[::8, ::8]
    valid = sample[(sample > 0) & (sample < np.inf)]
    # Every tracked frame is checked, and a count is several times faster than a median.
    if 2 * np.count_nonzero((valid > MIN_MEDIAN_DEPTH) & (valid < MAX_MEDIAN_DEPTH)) > len(valid):
        return
    if len(valid) and not MIN_MEDIAN_DEPTH < (median := np.median(valid)) < MAX_MEDIAN_DEPTH:
        raise InputError(f"{source} puts the scene {median:.3g} m away: check the depth scale")


@lru_cache(2)
def _compute_undistortion_maps(
    camera: Camera, coefficients: tuple[float, ...], fisheye: bool, shape: tuple[int, int]
) -> Sequence[Array]:
    make_maps = cv2.fisheye.initUndistortRectifyMap if fisheye else cv2.initUndistortRectifyMap
    return make_maps(camera.matrix, np.array(coefficients, float), np.eye(3), camera.matrix, shape[::-1], cv2.CV_32FC1)


def _check_depth_type(depth: Array) -> None:
    if depth.dtype.kind != "f" or depth.ndim != 2 or not depth.size:
        raise InputError(f"depth must be (H, W) float meters; got {depth.shape} {depth.dtype}")


def _format_size(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape[::-1]))
