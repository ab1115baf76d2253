"""Whether a gripper's points stay out of the solid intervals that a depth image gives along each ray."""

import numpy as np
import torch
import warp as wp

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.camera import Intrinsics
from waldo_ros.kernels.block import max_over_block
from waldo_ros.kernels.launch import CPU, KernelModule, Work, to_tensor
from waldo_ros.kernels.projection import project

KERNELS = KernelModule(__name__, lane_count=64)

# In ascending order of risk: space that is seen to be empty; behind a known object; within an obstacle's margin;
# outside the image; a collision.
FREE, HIDDEN, MARGINAL, UNSEEN, BLOCKED = range(5)


def classify_clearance(
    poses: Array, points: Array, intervals: Array, intrinsics: Intrinsics, plane: Array, min_depth: float
) -> Array:
    """Return the worst class (N,) of `points` (M, 3) under each of the camera-frame `poses` (N, 4, 4).

    `intervals` (H, W, layers, 2) are the depths between which each ray is solid. Space behind an interval is hidden,
    or solid if it is under `plane` (4,). What is solid in the last layer alone is marginal. Space outside the image is
    unseen from `min_depth` on.
    """
    classes = torch.empty(len(poses), dtype=torch.int32)
    inputs = (to_tensor(array, np.float32) for array in (poses, points, intervals, np.array([intrinsics, plane])))
    _classify_clearance.launch(CPU, len(poses), *inputs, min_depth, classes, grain_size=16)
    return classes.numpy()


@KERNELS.define
def _classify_clearance(
    work: Work,
    poses: wp.array[wp.mat44],
    points: wp.array[wp.vec3],
    intervals: wp.array3d[wp.vec2],
    intrinsics_and_plane: wp.array[wp.vec4],
    min_depth: float,
    classes: wp.array[int],
) -> None:
    block, lane = wp.tid()
    intrinsics, plane = intrinsics_and_plane[0], intrinsics_and_plane[1]
    height, width = float(intervals.shape[0]), float(intervals.shape[1])
    for item in range(work.first + block, work.count, work.stride):
        worst, k = int(FREE), int(lane)
        while k < points.shape[0] and worst != BLOCKED:
            point = wp.transform_point(poses[item], points[k])
            uv = project(intrinsics, point) + wp.vec2(0.5)
            is_under_plane = wp.dot(wp.vec4(point[0], point[1], point[2], 1.0), plane) < 0.0
            if uv[0] >= 0.0 and uv[1] >= 0.0 and uv[0] < width and uv[1] < height:
                for layer in range(intervals.shape[2]):
                    interval = intervals[int(uv[1]), int(uv[0]), layer]
                    if point[2] > interval[0]:
                        solid = wp.where(layer == intervals.shape[2] - 1, MARGINAL, BLOCKED)
                        worst = wp.max(worst, wp.where(point[2] < interval[1] or is_under_plane, solid, HIDDEN))
            elif is_under_plane:
                worst = BLOCKED
            elif point[2] > min_depth:
                worst = UNSEEN
            k += wp.block_dim()
        worst = max_over_block(worst)
        if lane == 0:
            classes[item] = worst
