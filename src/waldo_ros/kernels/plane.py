"""The largest plane of a scene, by RANSAC and least squares."""

from typing import Any

import torch
import warp as wp

from waldo_ros.kernels.block import (
    get_key_index,
    hash_integer,
    max_over_block,
    pack_key,
    sum_over_block,
    synchronize_block,
)
from waldo_ros.kernels.launch import KernelModule, Work
from waldo_ros.kernels.projection import get_point
from waldo_ros.kernels.structs import SceneData

KERNELS = KernelModule(__name__, lane_count=256)

_SAMPLE_COUNT, _HYPOTHESIS_COUNT, _DRAWS_PER_SAMPLE, _ITERATION_COUNT = 3000, 200, 32, 6


def fit_largest_plane(scene: Any, device: torch.device) -> torch.Tensor:
    """Return (1, 4): the normal and the offset, positive on the camera's side."""
    samples, plane = torch.empty(2, _SAMPLE_COUNT, 3, device=device), torch.empty(1, 4, device=device)
    _fit_plane.launch(device, 1, scene, samples[0], samples[1], plane)
    return plane


@wp.func
def get_plane_tolerance(noise_scale: float, depth: float) -> float:
    return noise_scale * (0.004 + 0.003 * depth)


@KERNELS.define
def _fit_plane(
    work: Work, scene: SceneData, points: wp.array[wp.vec3], normals: wp.array[wp.vec3], plane: wp.array[wp.vec4]
) -> None:
    _block, lane = wp.tid()
    height, width = scene.depth.shape[0], scene.depth.shape[1]
    for k in range(lane, _SAMPLE_COUNT, wp.block_dim()):
        for draw in range(_DRAWS_PER_SAMPLE):
            pixel = hash_integer(k * _DRAWS_PER_SAMPLE + draw) % (height * width)
            points[k] = get_point(scene, pixel // width, pixel % width)
            normals[k] = scene.normals[pixel // width, pixel % width]
            if normals[k][2] != 0.0:
                break
    synchronize_block()
    best_key = wp.int64(0)
    for k in range(lane, _HYPOTHESIS_COUNT, wp.block_dim()):
        count = int(0)
        for i in range(_SAMPLE_COUNT):
            near = wp.abs(wp.dot(points[i] - points[k], normals[k])) < 2.0 * get_plane_tolerance(1.0, points[i][2])
            count += wp.where(near, 1, 0) * wp.where(wp.dot(normals[i], normals[k]) > 0.9, 1, 0)
        best_key = wp.max(best_key, pack_key(float(count), k))
    best = get_key_index(max_over_block(best_key))
    normal, origin = wp.vec3(normals[best]), wp.vec3(points[best])
    for iteration in range(_ITERATION_COUNT):
        # One normal gives too rough a plane for a precise sensor's gate, so the gate narrows by steps.
        gate, total, moments = wp.max(2.0 * wp.pow(0.5, float(iteration)), scene.noise_scale), wp.vec4(), wp.mat33()
        for i in range(lane, _SAMPLE_COUNT, wp.block_dim()):
            offset = points[i] - origin
            if (
                wp.abs(wp.dot(offset, normal)) < get_plane_tolerance(gate, points[i][2])
                and wp.dot(normals[i], normal) > 0.8
            ):
                total += wp.vec4(offset[0], offset[1], offset[2], 1.0)
                moments += wp.outer(offset, offset)
        total, moments = sum_over_block(total), sum_over_block(moments)
        if total[3] < 10.0:
            break
        mean = wp.vec3(total[0], total[1], total[2]) / total[3]
        covariance = moments / total[3] - wp.outer(mean, mean)
        # Inverse iteration converges at once to the least variance's direction, which `normal` is already near.
        inverse = wp.inverse(covariance / (wp.trace(covariance) + 1e-12) + 1e-4 * wp.identity(3, float))
        normal = wp.normalize(inverse * wp.normalize(inverse * normal))
        origin += mean
    if lane == 0:
        plane[0] = wp.vec4(normal[0], normal[1], normal[2], -wp.dot(normal, origin))
