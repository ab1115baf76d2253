"""Voxel-grid point clouds of a scene."""

import math
from typing import Any, NamedTuple

import torch
import warp as wp

from waldo_ros.kernels.launch import KernelModule, Work
from waldo_ros.kernels.projection import get_point, is_inside
from waldo_ros.kernels.structs import SceneData
from waldo_ros.kernels.tolerances import get_depth_noise

KERNELS = KernelModule(__name__, lane_count=128)

_RUN_LENGTH = 512  # samples in a work item
_MIN_COSINE = 0.6  # a voxel gives a second point for the normals that differ more, as at a crease
_COORDINATE_BITS = 20
_COORDINATE_OFFSET = 2.0 ** (_COORDINATE_BITS - 1)
_RING_SAMPLE_COUNT = 24
_RING_COSINE, _RING_SINE = math.cos(math.tau / _RING_SAMPLE_COUNT), math.sin(math.tau / _RING_SAMPLE_COUNT)
_RING_ROTATION = wp.mat22(_RING_COSINE, -_RING_SINE, _RING_SINE, _RING_COSINE)
_NO_VOXEL = wp.int64(1 << 62)


class VoxelClouds(NamedTuple):
    """One cloud for each voxel size, in ascending order of the voxels' x, so that neighbors lie in one run."""

    points: torch.Tensor  # (clouds, capacity, 3)
    normals: torch.Tensor
    pixels: torch.Tensor  # (clouds, capacity, 2) x and y of a pixel of each point
    counts: torch.Tensor  # (clouds,)


def sample_voxel_clouds(
    scene: Any, shape: tuple[int, int], stride: int, voxel_sizes: torch.Tensor, edge_flags: torch.Tensor
) -> VoxelClouds:
    """Average every `stride`-th pixel of an image of `shape` within voxels of each of `voxel_sizes` meters.

    In a cloud whose entry of `edge_flags` is 1, the samples at a depth edge stand for the side wall that is too thin to
    be measured: their normals point across the edge. So point pairs constrain a flat part's position in its plane.
    """
    device, cloud_count = voxel_sizes.device, len(voxel_sizes)
    height, width = math.ceil(shape[0] / stride), math.ceil(shape[1] / stride)
    keys = torch.empty(cloud_count, height, width, dtype=torch.int64, device=device)
    sample_normals = torch.empty(2, height * width, 3, device=device)
    _compute_voxel_keys.launch(device, height, scene, stride, voxel_sizes, edge_flags, keys, sample_normals)
    keys, order = keys.flatten(1).sort(stable=True)
    means, pixels = torch.empty(2, *keys.shape, 3, device=device), keys.new_empty(*keys.shape, 2, dtype=torch.int32)
    flags, run_count = torch.zeros_like(keys, dtype=torch.int32), math.ceil(keys.shape[1] / _RUN_LENGTH)
    _average_voxels.launch(
        device,
        cloud_count * run_count,
        scene,
        stride,
        width,
        keys,
        order,
        edge_flags,
        sample_normals,
        means[0],
        means[1],
        pixels,
        flags,
    )
    ranks = flags.cumsum(dim=1, dtype=torch.int32)
    clouds = VoxelClouds(*torch.empty_like(means), torch.empty_like(pixels), ranks[:, -1].contiguous())
    _compact_points.launch(device, cloud_count * run_count, flags, ranks, means[0], means[1], pixels, *clouds[:3])
    return clouds


@wp.func
def _is_beyond_edge(scene: SceneData, uv: wp.vec2, origin: wp.vec3, normal: wp.vec3, min_drop: float) -> bool:
    """Return whether the measurement at `uv` is missing, or lies `min_drop` meters under a tangent plane."""
    if not is_inside(scene, uv):
        return False
    point = get_point(scene, int(uv[1] + 0.5), int(uv[0] + 0.5))
    return point[2] == 0.0 or wp.dot(normal, origin - point) > min_drop


@wp.func
def _get_wall_normal(scene: SceneData, uv: wp.vec2, point: wp.vec3, normal: wp.vec3, radius: float) -> wp.vec3:
    """Return the direction across a depth edge well within `radius` pixels of `uv`, or else `normal`."""
    # At the limb of a curved surface, there is no wall.
    if -wp.dot(normal, point) <= 0.6 * wp.length(point):
        return normal
    min_drop = 0.5 * get_depth_noise(scene, point[2]) + 0.15 * radius * point[2] / scene.intrinsics[0]
    count = int(0)
    for k in range(4):
        offset = wp.vec2(float((k - 1) * (1 - k % 2)), float((k - 2) * (k % 2))) * radius
        count += wp.where(_is_beyond_edge(scene, uv + offset, point, normal, min_drop), 1, 0)
    if count == 0:
        return normal
    total, direction, count = wp.vec2(), wp.vec2(1.0, 0.0), int(0)
    for _ in range(_RING_SAMPLE_COUNT):
        if _is_beyond_edge(scene, uv + radius * direction, point, normal, min_drop):
            total += direction
            count += 1
        direction = _RING_ROTATION * direction
    # Holes that are scattered around the pixel have no common direction.
    if count < _RING_SAMPLE_COUNT // 4 or wp.length(total) < 0.55 * float(count):
        return normal
    outward = wp.vec3(total[0], total[1], -(total[0] * point[0] + total[1] * point[1]) / point[2])
    return wp.normalize(outward - normal * wp.dot(normal, outward))


@KERNELS.define
def _compute_voxel_keys(
    work: Work,
    scene: SceneData,
    stride: int,
    voxel_sizes: wp.array[float],
    edge_flags: wp.array[int],
    keys: wp.array3d[wp.int64],
    sample_normals: wp.array2d[wp.vec3],
) -> None:
    block, lane = wp.tid()
    needs_edges = int(0)
    for cloud in range(keys.shape[0]):
        needs_edges += edge_flags[cloud]
    for v in range(work.first + block, work.count, work.stride):
        for u in range(lane, keys.shape[2], wp.block_dim()):
            point, normal = get_point(scene, v * stride, u * stride), scene.normals[v * stride, u * stride]
            known = normal[2] != 0.0
            sample_normals[0, v * keys.shape[2] + u] = normal
            if needs_edges != 0:
                uv, radius = wp.vec2(float(u * stride), float(v * stride)), 1.5 * float(stride) + 1.0
                sample_normals[1, v * keys.shape[2] + u] = _get_wall_normal(scene, uv, point, normal, radius)
            for cloud in range(keys.shape[0]):
                key = wp.int64(0)
                for axis in range(3):
                    coordinate = wp.floor(point[axis] / voxel_sizes[cloud]) + _COORDINATE_OFFSET
                    coordinate = wp.clamp(coordinate, 0.0, 2.0 * _COORDINATE_OFFSET - 1.0)
                    key = (key << wp.int64(_COORDINATE_BITS)) | wp.int64(coordinate)
                keys[cloud, v, u] = wp.where(known, key, _NO_VOXEL)


@KERNELS.define
def _average_voxels(
    work: Work,
    scene: SceneData,
    stride: int,
    width: int,
    keys: wp.array2d[wp.int64],
    order: wp.array2d[wp.int64],
    edge_flags: wp.array[int],
    sample_normals: wp.array2d[wp.vec3],
    points: wp.array2d[wp.vec3],
    normals: wp.array2d[wp.vec3],
    pixels: wp.array2d[wp.vec2i],
    flags: wp.array2d[int],
) -> None:
    """The lane at a voxel's first sample writes that voxel's points."""
    block, lane = wp.tid()
    for item in range(work.first + block, work.count, work.stride):
        cloud, start = item % keys.shape[0], item // keys.shape[0] * _RUN_LENGTH
        for first in range(start + lane, wp.min(start + _RUN_LENGTH, keys.shape[1]), wp.block_dim()):
            key = keys[cloud, first]
            if key == _NO_VOXEL or (first > 0 and keys[cloud, wp.max(first - 1, 0)] == key):
                continue
            end = first + 1
            while end < keys.shape[1] and keys[cloud, wp.min(end, keys.shape[1] - 1)] == key:
                end += 1
            seed, excluded = (first + end) // 2, wp.vec3()
            for cluster in range(wp.min(end - first, 2)):
                sample = int(order[cloud, seed])
                seed_pixel = wp.vec2i(sample % width, sample // width) * stride
                direction = sample_normals[edge_flags[cloud], sample]
                point_sum, normal_sum, count, seed = wp.vec3(), wp.vec3(), int(0), int(-1)
                for k in range(first, end):
                    x, y = int(order[cloud, k]) % width * stride, int(order[cloud, k]) // width * stride
                    normal = sample_normals[edge_flags[cloud], int(order[cloud, k])]
                    if wp.dot(normal, direction) <= _MIN_COSINE:
                        seed = k
                    elif wp.dot(normal, excluded) <= _MIN_COSINE:
                        point_sum += get_point(scene, y, x)
                        normal_sum += normal
                        count += 1
                points[cloud, first + cluster] = point_sum / float(count)
                normals[cloud, first + cluster] = wp.normalize(normal_sum)
                pixels[cloud, first + cluster] = seed_pixel
                flags[cloud, first + cluster] = wp.min(count, 1)
                excluded = direction
                if seed < 0:
                    break


@KERNELS.define
def _compact_points(
    work: Work,
    flags: wp.array2d[int],
    ranks: wp.array2d[int],
    points: wp.array2d[wp.vec3],
    normals: wp.array2d[wp.vec3],
    pixels: wp.array2d[wp.vec2i],
    output_points: wp.array2d[wp.vec3],
    output_normals: wp.array2d[wp.vec3],
    output_pixels: wp.array2d[wp.vec2i],
) -> None:
    block, lane = wp.tid()
    for item in range(work.first + block, work.count, work.stride):
        cloud, start = item % flags.shape[0], item // flags.shape[0] * _RUN_LENGTH
        for k in range(start + lane, wp.min(start + _RUN_LENGTH, flags.shape[1]), wp.block_dim()):
            if flags[cloud, k] != 0:
                output_points[cloud, ranks[cloud, k] - 1] = points[cloud, k]
                output_normals[cloud, ranks[cloud, k] - 1] = normals[cloud, k]
                output_pixels[cloud, ranks[cloud, k] - 1] = pixels[cloud, k]
