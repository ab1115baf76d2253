"""The plane that things rest on, fitted on the host's request to a part of a frame."""

from typing import NamedTuple

import numpy as np

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.camera import Camera
from waldo_ros.kernels.launch import CPU, pack_struct, to_tensor
from waldo_ros.kernels.plane import fit_largest_plane
from waldo_ros.kernels.preprocessing import compute_normals
from waldo_ros.kernels.structs import SceneData
from waldo_ros.kernels.tolerances import compute_consumer_noise

_TOLERANCE_IN_MEDIANS = 7  # of the plane's absolute residuals


class Support(NamedTuple):
    plane: Array  # (4,) normal and offset, positive on the camera's side
    heights: Array  # (H, W) meters above it, and NaN where there is no depth
    tolerances: Array  # (H, W) meters

    @property
    def inliers(self) -> Array:
        return np.asarray(np.abs(self.heights) < self.tolerances)


def fit_support(depth: Array, camera: Camera, noise_scale: float, mask: Array) -> Support:
    """Fit the largest plane of the pixels of `depth` (H, W) that are in `mask`."""
    masked = to_tensor(depth * mask, np.float32)
    normals = compute_normals(masked, camera.intrinsics, noise_scale)
    scene = pack_struct(SceneData, intrinsics=camera.intrinsics, noise_scale=noise_scale, depth=masked, normals=normals)
    plane = fit_largest_plane(scene, CPU)[0].numpy()
    heights = np.where(depth > 0, camera.backproject(depth) @ plane[:3] + plane[3], np.nan)
    max_tolerances = compute_consumer_noise(depth)
    # A camera also bends a plane, by more than the noise that small windows show.
    ratios = np.abs(heights[mask] / max_tolerances[mask])
    measured_scale = _TOLERANCE_IN_MEDIANS * np.median(ratios[ratios < 1]) if np.any(ratios < 1) else 1
    return Support(plane, heights, np.clip(measured_scale, noise_scale, 1) * max_tolerances)
