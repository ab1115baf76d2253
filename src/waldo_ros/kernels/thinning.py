"""Poisson-disk thinning of a model's points. It is sequential, so one lane runs it."""

import numpy as np
import torch
import warp as wp

from waldo_ros.geometry.arrays import Array
from waldo_ros.kernels.launch import CPU, KernelModule, Work, to_tensor

KERNELS = KernelModule(__name__, lane_count=32)

_BUCKET_COUNT = 1 << 17


def thin_points(points: Array, normals: Array, spacing: float, min_cosine: float) -> tuple[Array, Array]:
    """Keep (N, 3) `points` at least `spacing` apart, or nearer where their normals differ, as on the two sides of a
    sheet.

    Return the kept indices, and for every point the position among them of the one that represents it.
    """
    buckets = torch.full((_BUCKET_COUNT,), -1, dtype=torch.int32)
    links, representatives = torch.empty(2, len(points), dtype=torch.int32)
    cloud = to_tensor(points, np.float32), to_tensor(normals, np.float32)
    _thin.launch(CPU, 1, *cloud, float(spacing), float(min_cosine), buckets, links, representatives)
    is_kept = representatives.numpy() == np.arange(len(points))
    return np.flatnonzero(is_kept), (np.cumsum(is_kept) - 1)[representatives.numpy()]


@wp.func
def _get_bucket(cell: wp.vec3) -> int:
    x, y, z = wp.int64(wp.floor(cell[0])), wp.int64(wp.floor(cell[1])), wp.int64(wp.floor(cell[2]))
    return int(
        ((x * wp.int64(73856093)) ^ (y * wp.int64(19349663)) ^ (z * wp.int64(83492791))) & wp.int64(_BUCKET_COUNT - 1)
    )


@KERNELS.define
def _thin(
    work: Work,
    points: wp.array[wp.vec3],
    normals: wp.array[wp.vec3],
    spacing: float,
    min_cosine: float,
    buckets: wp.array[int],
    links: wp.array[int],
    representatives: wp.array[int],
) -> None:
    _block, lane = wp.tid()
    for i in range(wp.where(lane == 0, points.shape[0], 0)):
        # Cells are two spacings wide, so all neighbors lie in the 8 cells around the nearest corner.
        cell, min_square, nearest = points[i] / (2.0 * spacing), spacing * spacing, int(i)
        for corner in range(8):
            j = int(
                buckets[
                    _get_bucket(
                        cell + wp.vec3(float(corner & 1), float((corner >> 1) & 1), float(corner >> 2)) - wp.vec3(0.5)
                    )
                ]
            )
            while j >= 0:
                square = wp.length_sq(points[i] - points[j])
                if square < min_square and wp.dot(normals[i], normals[j]) > min_cosine:
                    min_square = square
                    nearest = j
                j = int(links[j])
        representatives[i] = nearest
        if nearest == i:
            links[i] = buckets[_get_bucket(cell)]
            buckets[_get_bucket(cell)] = i
