"""The pinhole camera. Pixel centers have integer coordinates, as in OpenCV and ROS."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from waldo_ros.errors import InputError
from waldo_ros.geometry.arrays import Array

Intrinsics = tuple[float, float, float, float]  # fx, fy, cx, cy


@dataclass(frozen=True)
class Camera:
    fx: float
    fy: float
    cx: float
    cy: float

    def __post_init__(self) -> None:
        if not any(self.intrinsics):
            raise InputError("the intrinsics are all zero: the camera is not calibrated")
        if not (np.isfinite(self.intrinsics).all() and self.fx > 0 and self.fy > 0):
            raise InputError(f"the intrinsics must be finite, with positive focal lengths; got {self}")

    @classmethod
    def from_matrix(cls, matrix: ArrayLike) -> Camera:
        k = np.asarray(matrix, float).ravel()
        if k.size != 9:
            raise InputError(f"a camera matrix has 9 numbers; got {k.size}")
        camera = cls(*k[[0, 4, 2, 5]].tolist())
        if not np.allclose(k[6:], (0, 0, 1)):
            raise InputError(f"a camera matrix ends in the row 0 0 1; got {k[6:].tolist()} (is it transposed?)")
        return camera

    @property
    def intrinsics(self) -> Intrinsics:
        return float(self.fx), float(self.fy), float(self.cx), float(self.cy)

    @property
    def matrix(self) -> Array:
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1]], float)

    def scaled(self, x: float, y: float) -> Camera:
        """Return the camera of the image resized by the factors `x` and `y`."""
        return Camera(self.fx * x, self.fy * y, (self.cx + 0.5) * x - 0.5, (self.cy + 0.5) * y - 0.5)

    def cropped(self, left: float, top: float) -> Camera:
        return Camera(self.fx, self.fy, self.cx - left, self.cy - top)

    def project(self, points: Array) -> Array:
        return points[..., :2] / points[..., 2:] * (self.fx, self.fy) + (self.cx, self.cy)

    def backproject(self, depth: Array) -> Array:
        """Return the (H, W, 3) camera-frame points of the (H, W) `depth` image."""
        height, width = depth.shape
        x = ((np.arange(width) - self.cx) / self.fx).astype(np.float32)
        y = ((np.arange(height) - self.cy) / self.fy).astype(np.float32)
        return np.stack([depth * x, depth * y[:, None], depth], axis=-1)

    def backproject_pixels(self, pixels: Array, depth: Array) -> Array:
        """Return the (N, 3) camera-frame points at the flat indices `pixels` (N,) of `depth` (H, W)."""
        v, u = np.divmod(pixels, depth.shape[1])
        rays = np.stack([(u - self.cx) / self.fx, (v - self.cy) / self.fy, np.ones(len(u))], axis=1)
        return (rays * depth[v, u, None]).astype(np.float32)
