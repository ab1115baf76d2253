"""Depth from one camera as another camera, next to it, would have measured it."""

import numpy as np
import torch
import warp as wp

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.camera import Camera
from waldo_ros.kernels.launch import CPU, KernelModule, Work, to_tensor
from waldo_ros.kernels.projection import MIN_DEPTH, project

KERNELS = KernelModule(__name__, lane_count=32)

_SAME_SURFACE = 0.02  # fraction of the depth


def register_depth(points: Array, camera_from_points: Array, camera: Camera, shape: tuple[int, ...]) -> Array:
    """Return `camera`'s depth image of a grid of `points` (rows, columns, 3), whose holes are zero or not finite."""
    projected, depth = torch.empty(points.shape), torch.from_numpy(np.zeros(shape[:2], np.float32))
    view = to_tensor([camera_from_points], np.float32), to_tensor([camera.intrinsics], np.float32)
    _register.launch(CPU, 1, to_tensor(points, np.float32), *view, projected, depth)
    return depth.numpy()


@wp.func
def _measure_half_spacing(projected: wp.array2d[wp.vec3], width: float, height: float) -> wp.vec2:
    """Return half the typical distance in pixels between adjacent points of one surface."""
    total, count = wp.vec3(), float(0.0)
    for j in range(0, projected.shape[0] - 1, 4):
        for i in range(0, projected.shape[1] - 1, 4):
            point = projected[j, i]
            step = wp.max(wp.abs(projected[j, i + 1] - point), wp.abs(projected[j + 1, i] - point))
            if step[2] < _SAME_SURFACE * point[2] and wp.min(point) >= 0.0 and point[0] < width and point[1] < height:
                total += step
                count += 1.0
    mean = total * (0.55 / wp.max(count, 1.0))
    return wp.vec2(wp.clamp(mean[0], 0.5, 8.0), wp.clamp(mean[1], 0.5, 8.0))


@KERNELS.define
def _register(
    work: Work,
    points: wp.array2d[wp.vec3],
    pose: wp.array[wp.mat44],
    intrinsics: wp.array[wp.vec4],
    projected: wp.array2d[wp.vec3],
    depth: wp.array2d[float],
) -> None:
    """Each point covers the pixels up to half way to its neighbors.

    The order of points matters, so one lane runs it.
    """
    _block, lane = wp.tid()
    if lane > 0:
        return
    for j in range(points.shape[0]):
        for i in range(points.shape[1]):
            point, norm = wp.transform_point(pose[0], points[j, i]), wp.length_sq(points[j, i])
            uv = project(intrinsics[0], point)
            projected[j, i] = wp.where(
                norm > 0.0 and norm < 1e30 and point[2] > MIN_DEPTH, wp.vec3(uv[0], uv[1], point[2]), wp.vec3()
            )
    height, width = float(depth.shape[0]), float(depth.shape[1])
    radius = _measure_half_spacing(projected, width, height)
    for j in range(points.shape[0]):
        for i in range(points.shape[1]):
            point = projected[j, i]
            if point[2] == 0.0:
                continue
            left, right = (
                wp.ceil(wp.clamp(point[0] - radius[0], 0.0, width)),
                wp.ceil(wp.clamp(point[0] + radius[0], 0.0, width)),
            )
            top, bottom = (
                wp.ceil(wp.clamp(point[1] - radius[1], 0.0, height)),
                wp.ceil(wp.clamp(point[1] + radius[1], 0.0, height)),
            )
            for y in range(int(top), int(bottom)):
                for x in range(int(left), int(right)):
                    # Always keeping the nearer of two measurements of one surface would bias it.
                    if depth[y, x] == 0.0 or point[2] < (1.0 - _SAME_SURFACE) * depth[y, x]:
                        depth[y, x] = point[2]
