"""The viewing ray of each pixel."""

from functools import lru_cache

import cv2
import numpy as np

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.camera import Camera


@lru_cache(2)
def compute_pixel_rays(camera: Camera, distortion: tuple[float, ...], fisheye: bool, shape: tuple[int, int]) -> Array:
    """Return the (H, W, 3) point at depth 1 of each pixel of a distorted image of `shape` (H, W)."""
    rays = camera.backproject(np.ones(shape, np.float32))
    if any(distortion):
        pixels = np.indices(shape, np.float32)[::-1].reshape(2, -1).T[:, None].copy()
        undistort = cv2.fisheye.undistortPoints if fisheye else cv2.undistortPoints
        rays[..., :2] = undistort(pixels, camera.matrix, np.array(distortion)).reshape(*shape, 2)
    return rays
