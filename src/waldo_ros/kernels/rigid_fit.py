"""Batched least-squares rigid fits, and distances between point clouds.

Unlike torch's SVD, none waits for the device.
"""

import torch
import warp as wp

from waldo_ros.kernels.block import (
    get_key_index,
    load_float,
    load_int,
    max_over_block,
    pack_key,
    store_int,
    sum_over_block,
)
from waldo_ros.kernels.launch import KernelModule, Work, get_kernel_device

KERNELS = KernelModule(__name__, lane_count=128)

_RUN_LENGTH = 128  # fits in a work item


def fit_rigid_transforms(source: torch.Tensor, target: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Return `target_from_source` (..., 4, 4) for corresponding float32 points (..., N, 3) with weights (..., N)."""
    weights = (weights / weights.sum(dim=-1, keepdim=True).clamp_min(1e-30))[..., None]
    source_mean, target_mean = ((weights * points).sum(dim=-2, keepdim=True) for points in (source, target))
    covariance = (weights * (target - target_mean)).mT @ (source - source_mean)
    device = get_kernel_device(source.device)
    inputs = (
        part.to(device).reshape(-1, *shape).contiguous()
        for part, shape in ((covariance, (3, 3)), (source_mean, (3,)), (target_mean, (3,)))
    )
    transforms = torch.empty(*covariance.shape[:-2], 4, 4, device=device)
    flat = transforms.view(-1, 4, 4)
    _fit_transforms.launch(device, -(-len(flat) // _RUN_LENGTH), *inputs, flat, grain_size=8)
    return transforms.to(source.device)


def compute_mean_distances(points: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return (B, K): the mean distance from each cloud of `points` (B, K, N, 3) to its nearest `targets` (B, M, 3)."""
    device = get_kernel_device(points.device)
    distances = torch.empty(points.shape[:2], device=device)
    columns = targets.to(device).mT.contiguous().flatten(1)
    _compute_mean_distances.launch(device, distances.numel(), points.to(device).contiguous(), columns, distances)
    return distances.to(points.device)


def sample_farthest_points(points: torch.Tensor, count: int) -> torch.Tensor:
    """Return (B, count) indices into `points` (B, N, 3), such that every prefix covers its cloud evenly."""
    device = get_kernel_device(points.device)
    columns = points.to(device).mT.contiguous().flatten(1)
    distances = torch.full(points.shape[:2], torch.inf, device=device)
    order = torch.zeros(len(points), count, dtype=torch.int64, device=device)
    _sample_farthest_points.launch(device, len(points), columns, distances.view(torch.int32), order)
    return order.to(points.device)


@wp.func
def fit_rotation(covariance: wp.mat33) -> wp.mat33:
    """Return the rotation that maximizes trace(rotation^T covariance). Both factors of Warp's SVD are rotations."""
    normalized = covariance / (wp.sqrt(wp.ddot(covariance, covariance)) + 1e-30)
    left, _singular_values, right = wp.svd3(normalized)
    rotation = wp.normalize(wp.quat_from_matrix(left * wp.transpose(right)))
    # That SVD is off by degrees for one triangle in a hundred. Newton steps correct it.
    for _iteration in range(3):
        local = wp.transpose(wp.quat_to_matrix(rotation)) * normalized
        skew, symmetric = local - wp.transpose(local), 0.5 * (local + wp.transpose(local))
        hessian = (wp.trace(local) + 1e-5) * wp.identity(3, float) - symmetric
        step = wp.inverse(hessian) * wp.vec3(skew[2, 1], skew[0, 2], skew[1, 0])
        rotation = wp.normalize(rotation * wp.quat(0.5 * step, 1.0))
    return wp.quat_to_matrix(rotation)


@wp.func
def _load_point(columns: wp.array[float], count: int, index: int) -> wp.vec3:
    return wp.vec3(
        load_float(columns, index), load_float(columns, count + index), load_float(columns, 2 * count + index)
    )


@KERNELS.define
def _fit_transforms(
    work: Work,
    covariances: wp.array[wp.mat33],
    source_means: wp.array[wp.vec3],
    target_means: wp.array[wp.vec3],
    transforms: wp.array[wp.mat44],
) -> None:
    block, lane = wp.tid()
    for item in range(work.first + block, work.count, work.stride):
        for k in range(
            item * _RUN_LENGTH + lane, wp.min((item + 1) * _RUN_LENGTH, transforms.shape[0]), wp.block_dim()
        ):
            rotation, transform = fit_rotation(covariances[k]), wp.identity(4, float)
            translation = target_means[k] - rotation * source_means[k]
            for i in range(3):
                transform[i] = wp.vec4(rotation[i, 0], rotation[i, 1], rotation[i, 2], translation[i])
            transforms[k] = transform


# Non-negative floats sort as their bit patterns do, and a CPU compiler vectorizes only integer minima and maxima.


@KERNELS.define
def _compute_mean_distances(
    work: Work, points: wp.array3d[wp.vec3], targets: wp.array2d[float], distances: wp.array2d[float]
) -> None:
    block, lane = wp.tid()
    target_count = targets.shape[1] // 3
    for item in range(work.first + block, work.count, work.stride):
        batch, cloud, total = item // points.shape[1], item % points.shape[1], float(0.0)
        columns = targets[batch]
        for i in range(lane, points.shape[2], wp.block_dim()):
            point, nearest = wp.vec3(points[batch, cloud, i]), int(0x7F000000)
            j = int(0)
            while j < target_count:
                nearest = wp.min(
                    nearest, wp.cast(wp.length_sq(_load_point(columns, target_count, j) - point), wp.int32)
                )
                j += 1
            total += wp.sqrt(wp.cast(nearest, wp.float32))
        total = sum_over_block(total)
        if lane == 0:
            distances[batch, cloud] = total / float(points.shape[2])


@KERNELS.define
def _sample_farthest_points(
    work: Work, points: wp.array2d[float], squared_distances: wp.array2d[int], order: wp.array2d[wp.int64]
) -> None:
    block, lane = wp.tid()
    count = squared_distances.shape[1]
    for cloud in range(work.first + block, work.count, work.stride):
        columns, nearest, last = points[cloud], squared_distances[cloud], int(0)
        for rank in range(1, order.shape[1]):
            point, largest, index = _load_point(columns, count, last), int(0), int(count)
            k = int(lane)
            while k < count:
                value = wp.min(
                    load_int(nearest, k), wp.cast(wp.length_sq(_load_point(columns, count, k) - point), wp.int32)
                )
                store_int(nearest, k, value)
                largest = wp.max(largest, value)
                k += wp.block_dim()
            k = int(lane)
            while k < count:
                index = wp.min(index, wp.where(load_int(nearest, k) == largest, k, count))
                k += wp.block_dim()
            last = count - get_key_index(max_over_block(pack_key(wp.cast(largest, wp.float32), count - index)))
            if lane == 0:
                order[cloud, rank] = wp.int64(last)
