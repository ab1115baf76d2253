"""Surface normals, Gaussian blur and histograms."""

from functools import cache
from itertools import pairwise

import cv2
import numpy as np
import torch
import warp as wp
from torch.nn import functional

from waldo_ros.geometry.arrays import Array
from waldo_ros.kernels.block import CHUNK_SIZE, Chunk, load_float, store_float, synchronize_block
from waldo_ros.kernels.launch import KernelModule, Work, get_slot_count, to_tensor
from waldo_ros.kernels.projection import BLUR_SIGMAS

KERNELS = KernelModule(__name__, lane_count=64)

_NORMAL_RADIUS = 0.006  # meters on each side of a pixel, at a depth of 1 m and a noise scale of 1
_MIN_VALUES_PER_THREAD = 1 << 16
_MAX_CUDA_BLOCKS = 2048
BLUR_INCREMENTS = tuple((high**2 - low**2) ** 0.5 for low, high in pairwise((0.0, *BLUR_SIGMAS)))


def compute_normals(
    depth: torch.Tensor, intrinsics: tuple[float, float, float, float], noise_scale: float = 1.0
) -> torch.Tensor:
    """Return (H, W, 3) unit normals that face the camera, and zeros where unknown.

    Each is a plane fit to 5x5 samples of `depth` (H, W) that excludes the samples of other surfaces.
    """
    (height, width), step = depth.shape, max(int(_NORMAL_RADIUS * noise_scale * intrinsics[0] / 2 + 0.5), 1)
    padded = functional.pad(depth[None], (2 * step,) * 4, "replicate")
    normals = depth.new_empty(height, width, 3)
    arguments = padded.view(-1), padded.shape[-1], step, noise_scale, *intrinsics, width, normals.view(-1)
    _fit_normals.launch(depth.device, height, *arguments, grain_size=_MIN_VALUES_PER_THREAD // width + 1)
    return normals


def blur_image(image: torch.Tensor, sigma: float, output: torch.Tensor) -> None:
    """Write the Gaussian blur of a contiguous (H, W) or (H, W, channels) image to `output`. Borders are replicated."""
    device, weights = image.device, _upload_gaussian(sigma, image.device)
    height, channel_count = len(image), image.shape[2] if image.ndim == 3 else 1
    row_size, slot_count = image.shape[1] * channel_count, get_slot_count(device, height, _MAX_CUDA_BLOCKS)
    if row_size < CHUNK_SIZE:
        raise ValueError(f"an image row needs at least {CHUNK_SIZE} values; got {row_size}")
    rows = image.new_empty(slot_count, row_size + len(weights) * channel_count)
    arguments = image.view(-1), row_size, channel_count, weights, rows, output.view(-1)
    _blur.launch(
        device, height, *arguments, slot_count=slot_count, grain_size=3 * _MIN_VALUES_PER_THREAD // row_size + 1
    )


def build_blur_levels(image: torch.Tensor, level_count: int) -> torch.Tensor:
    """Return (level_count, H, W, 3): a float image at the first BLUR_SIGMAS. Each level is blurred from the last."""
    levels = image.new_empty(level_count, *image.shape)
    for level, sigma in zip(levels, BLUR_INCREMENTS, strict=False):
        blur_image(image, sigma, level)
        image = level
    return levels


@cache
def get_gaussian_weights(sigma: float) -> Array:
    return cv2.getGaussianKernel(2 * max(round(2.7 * sigma), 1) + 1, sigma, cv2.CV_32F).ravel()


def count_values(values: torch.Tensor, bin_count: int) -> torch.Tensor:
    """Return the int32 histogram of (H, W) int32 `values`.

    Unlike `torch.bincount`, this does not wait for the device.
    """
    counts = torch.zeros(bin_count, dtype=torch.int32, device=values.device)
    _count_values.launch(values.device, len(values), values, counts)
    return counts


@cache
def _upload_gaussian(sigma: float, device: torch.device) -> torch.Tensor:
    return to_tensor(get_gaussian_weights(sigma), np.float32, device)


@wp.func
def _compare_sample(depth: wp.array[float], index: int, center_depth: float, gate: float) -> tuple[float, float]:
    """Return 1 and the depth difference for a sample of the same surface, and otherwise zeros."""
    difference = load_float(depth, index) - center_depth
    return wp.where(wp.abs(difference) < gate, 1.0, 0.0), wp.where(wp.abs(difference) < gate, difference, 0.0)


@KERNELS.define
def _fit_normals(
    work: Work,
    padded_depth: wp.array[float],
    row_size: int,
    step: int,
    noise_scale: float,
    fx: float,
    fy: float,
    cx: float,
    cy: float,
    width: int,
    normals: wp.array[float],
) -> None:
    block, lane = wp.tid()
    max_slope = 5.0 * float(step) / fx
    for v in range(work.first + block, work.count, work.stride):
        for first in range(lane * CHUNK_SIZE, width, wp.block_dim() * CHUNK_SIZE):
            normal_x, normal_y, normal_z = Chunk(), Chunk(), Chunk()
            k, count = int(0), wp.min(width - first, CHUNK_SIZE)
            while k < count:
                corner = v * row_size + first + k
                z = load_float(padded_depth, corner + 2 * step * (row_size + 1))
                gate = 0.002 * noise_scale + max_slope * z
                n, x, y, xx, xy, yy, d, xd, yd = 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
                for j in range(-2, 3):
                    first_sample = corner + (j + 2) * row_size * step
                    w0, d0 = _compare_sample(padded_depth, first_sample, z, gate)
                    w1, d1 = _compare_sample(padded_depth, first_sample + step, z, gate)
                    w2, d2 = _compare_sample(padded_depth, first_sample + 2 * step, z, gate)
                    w3, d3 = _compare_sample(padded_depth, first_sample + 3 * step, z, gate)
                    w4, d4 = _compare_sample(padded_depth, first_sample + 4 * step, z, gate)
                    row_n, row_x = w2 + (w1 + w3) + (w0 + w4), w3 - w1 + 2.0 * (w4 - w0)
                    row_d = d0 + d1 + d2 + d3 + d4
                    n, x, xx = n + row_n, x + row_x, xx + (w1 + w3) + 4.0 * (w0 + w4)
                    d, xd = d + row_d, xd + d3 - d1 + 2.0 * (d4 - d0)
                    if wp.static(j != 0):
                        y, xy, yd = y + float(j) * row_n, xy + float(j) * row_x, yd + float(j) * row_d
                        yy += float(j * j) * row_n
                xx, xy, yy, xd, yd = n * xx - x * x, n * xy - x * y, n * yy - y * y, n * xd - x * d, n * yd - y * d
                determinant = (xx * yy - xy * xy) * float(step)
                u_slope, v_slope = yy * xd - xy * yd, xx * yd - xy * xd  # times the determinant
                a, b = u_slope * fx, v_slope * fy
                c = -(z * determinant + u_slope * (float(first + k) - cx) + v_slope * (float(v) - cy))
                known = (
                    wp.where(z > 0.0, 1.0, 0.0) * wp.where(n >= 8.0, 1.0, 0.0) * wp.where(determinant > 0.0, 1.0, 0.0)
                )
                scale = known / wp.sqrt(a * a + b * b + c * c + 1e-20)
                normal_x[k] = a * scale
                normal_y[k] = b * scale
                normal_z[k] = c * scale
                k += 1
            for k in range(count):
                store_float(normals, 3 * (v * width + first + k), normal_x[k])
                store_float(normals, 3 * (v * width + first + k) + 1, normal_y[k])
                store_float(normals, 3 * (v * width + first + k) + 2, normal_z[k])


@wp.func
def _add_weighted_chunk(total: Chunk, values: wp.array[float], first: int, weight: float) -> Chunk:
    result = Chunk()
    for k in range(CHUNK_SIZE):
        result[k] = total[k] + weight * load_float(values, first + k)
    return result


@wp.func
def _store_chunk(values: wp.array[float], first: int, chunk: Chunk) -> None:
    for k in range(CHUNK_SIZE):
        store_float(values, first + k, chunk[k])


@KERNELS.define
def _blur(
    work: Work,
    image: wp.array[float],
    row_size: int,
    channel_count: int,
    weights: wp.array[float],
    scratch_rows: wp.array2d[float],
    output: wp.array[float],
) -> None:
    """The vertical pass fills a padded row, which the horizontal pass reads.

    A row's last chunk overlaps the one before.
    """
    block, lane = wp.tid()
    row, radius = scratch_rows[work.first + block], weights.shape[0] // 2
    padding = radius * channel_count
    for y in range(work.first + block, work.count, work.stride):
        for start in range(lane * CHUNK_SIZE, row_size, wp.block_dim() * CHUNK_SIZE):
            first, total = wp.min(start, row_size - CHUNK_SIZE), Chunk()
            tap = int(0)
            while tap < weights.shape[0]:
                source = wp.clamp(y + tap - radius, 0, work.count - 1) * row_size + first
                total = _add_weighted_chunk(total, image, source, load_float(weights, tap))
                tap += 1
            _store_chunk(row, padding + first, total)
        synchronize_block()
        for k in range(lane, padding, wp.block_dim()):
            row[k] = row[padding + k % channel_count]
            row[padding + row_size + k] = row[padding + row_size - channel_count + k % channel_count]
        synchronize_block()
        for start in range(lane * CHUNK_SIZE, row_size, wp.block_dim() * CHUNK_SIZE):
            first, total = wp.min(start, row_size - CHUNK_SIZE), Chunk()
            tap = int(0)
            while tap < weights.shape[0]:
                total = _add_weighted_chunk(total, row, first + tap * channel_count, load_float(weights, tap))
                tap += 1
            _store_chunk(output, y * row_size + first, total)
        synchronize_block()


@KERNELS.define_serial
def _count_values(work: Work, values: wp.array2d[int], counts: wp.array[int]) -> None:
    block, lane = wp.tid()
    for y in range(work.first + block, work.count, work.stride):
        for x in range(lane, values.shape[1], wp.block_dim()):
            wp.atomic_add(counts, values[y, x], 1)
