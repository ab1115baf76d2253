"""Square crops of masked regions with the background blanked, and samples of their surface points."""

from typing import NamedTuple

import torch
import warp as wp

from waldo_ros.kernels.block import get_golden_fraction, load_byte, max_over_block, sum_over_block, synchronize_block
from waldo_ros.kernels.launch import KernelModule, Work
from waldo_ros.kernels.projection import backproject

KERNELS = KernelModule(__name__, lane_count=256)

_TEMPLATE_BRIGHTNESS, _MAX_GAIN = 200.0, 3.0  # an object in shadow is brightened to the level of its templates


class RegionPoints(NamedTuple):
    positions: torch.Tensor  # (regions, N, 3) meters, in the camera's frame; a small region repeats its points
    normals: torch.Tensor
    crop_positions: torch.Tensor  # (regions, N, 2) x and y in the crop, from 0 to 1
    pixels: torch.Tensor  # (regions, N) flat indices; -1 for an empty region
    counts: torch.Tensor  # (regions,) pixels that have a normal


@wp.struct
class CropWindow:
    low: wp.vec2i  # the mask's bounding box, inclusive
    high: wp.vec2i
    origin: wp.vec2i
    side: int
    gain: float


def find_crop_windows(masks: torch.Tensor, rgb: torch.Tensor) -> torch.Tensor:
    """Return a CropWindow for each of `masks` (regions, H, W) bool, over `rgb` (H, W, 3) uint8."""
    windows = torch.empty(len(masks), 8, device=masks.device)
    histograms = torch.zeros(len(masks), 256, dtype=torch.int32, device=masks.device)
    _find_windows.launch(masks.device, len(masks), masks.view(torch.uint8), rgb, histograms, windows)
    return windows


def render_crops(masks: torch.Tensor, rgb: torch.Tensor, windows: torch.Tensor, size: int) -> torch.Tensor:
    """Return (regions, size, size, 3) uint8."""
    crops = rgb.new_empty(len(masks), size, size, 3)
    _render_crops.launch(masks.device, len(masks) * size, masks.view(torch.uint8), rgb, windows, crops, grain_size=256)
    return crops


def sample_region_points(
    masks: torch.Tensor,
    windows: torch.Tensor,
    depth: torch.Tensor,
    normals: torch.Tensor,
    intrinsics: tuple[float, ...],
    count: int,
) -> RegionPoints:
    """Return `count` points of each region. Any prefix of them covers the region evenly."""
    shape, device = (len(masks), count), masks.device
    pixels = torch.full(shape, -1, dtype=torch.int32, device=device)
    points = RegionPoints(
        *(torch.zeros(*shape, width, device=device) for width in (3, 3, 2)), pixels, pixels.new_empty(len(masks))
    )
    row_ends = pixels.new_zeros(masks.shape[:2])
    _sample_points.launch(
        device, len(masks), masks.view(torch.uint8), windows, depth, normals, *intrinsics, row_ends, *points
    )
    return points


@KERNELS.define
def _find_windows(
    work: Work,
    masks: wp.array3d[wp.uint8],
    rgb: wp.array3d[wp.uint8],
    histograms: wp.array2d[int],
    windows: wp.array[CropWindow],
) -> None:
    block, lane = wp.tid()
    height, width = masks.shape[1], masks.shape[2]
    for region in range(work.first + block, work.count, work.stride):
        low, high, count = wp.vec2i(width, height), wp.vec2i(-1, -1), int(0)
        for y in range(height):
            row = masks[region, y]
            for x in range(lane, width, wp.block_dim()):
                if load_byte(row, x) != 0:
                    low = wp.min(low, wp.vec2i(x, y))
                    high = wp.max(high, wp.vec2i(x, y))
                    count += 1
                    wp.atomic_add(histograms, region, int(wp.max(rgb[y, x, 0], wp.max(rgb[y, x, 1], rgb[y, x, 2]))), 1)
        low = wp.vec2i(-max_over_block(-low[0]), -max_over_block(-low[1]))
        high = wp.vec2i(max_over_block(high[0]), max_over_block(high[1]))
        count = sum_over_block(count)
        synchronize_block()
        if lane == 0:
            level, brighter_count = int(255), int(histograms[region, 255])  # finds the 0.9 quantile
            while level > 0 and 10 * brighter_count < count:
                level -= 1
                brighter_count += histograms[region, level]
            side = int(1.15 * float(wp.max(wp.max(high - low), 0))) + 2
            origin = wp.vec2i((low[0] + high[0] - side + 1) >> 1, (low[1] + high[1] - side + 1) >> 1)
            windows[region] = CropWindow(
                low, high, origin, side, wp.clamp(_TEMPLATE_BRIGHTNESS / float(level + 1), 1.0, _MAX_GAIN)
            )


@KERNELS.define
def _render_crops(
    work: Work,
    masks: wp.array3d[wp.uint8],
    rgb: wp.array3d[wp.uint8],
    windows: wp.array[CropWindow],
    crops: wp.array4d[wp.uint8],
) -> None:
    """A box filter of at least one source pixel: area averaging when shrinking, and bilinear when enlarging."""
    block, lane = wp.tid()
    size = crops.shape[1]
    for item in range(work.first + block, work.count, work.stride):
        region, v = item // size, item % size
        window = windows[region]
        step = float(window.side) / float(size)
        extent = wp.max(step, 1.0)
        top = float(window.origin[1]) + (float(v) + 0.5) * step - 0.5 * extent
        for u in range(lane, size, wp.block_dim()):
            left, total = float(window.origin[0]) + (float(u) + 0.5) * step - 0.5 * extent, wp.vec3()
            for y in range(wp.max(int(top), window.low[1]), wp.min(int(wp.floor(top + extent)), window.high[1]) + 1):
                for x in range(
                    wp.max(int(left), window.low[0]), wp.min(int(wp.floor(left + extent)), window.high[0]) + 1
                ):
                    if masks[region, y, x] != wp.uint8(0):
                        weight = wp.min(float(y + 1), top + extent) - wp.max(float(y), top)
                        weight *= wp.min(float(x + 1), left + extent) - wp.max(float(x), left)
                        color = wp.vec3(float(rgb[y, x, 0]), float(rgb[y, x, 1]), float(rgb[y, x, 2]))
                        total += wp.min(color * window.gain, wp.vec3(255.0)) * weight
            for channel in range(3):
                crops[region, v, u, channel] = wp.uint8(wp.min(total[channel] / (extent * extent) + 0.5, 255.0))


@KERNELS.define
def _sample_points(
    work: Work,
    masks: wp.array3d[wp.uint8],
    windows: wp.array[CropWindow],
    depth: wp.array2d[float],
    normals: wp.array2d[wp.vec3],
    fx: float,
    fy: float,
    cx: float,
    cy: float,
    row_ends: wp.array2d[int],
    output_positions: wp.array2d[wp.vec3],
    output_normals: wp.array2d[wp.vec3],
    output_crop_positions: wp.array2d[wp.vec2],
    output_pixels: wp.array2d[int],
    output_counts: wp.array[int],
) -> None:
    """Sample k is the usable pixel whose raster-order rank is k times the golden ratio, modulo 1, of their number."""
    block, lane = wp.tid()
    for region in range(work.first + block, work.count, work.stride):
        window = windows[region]
        for y in range(window.low[1] + lane, window.high[1] + 1, wp.block_dim()):
            count = int(0)
            for x in range(window.low[0], window.high[0] + 1):
                count += wp.where(masks[region, y, x] != wp.uint8(0) and normals[y, x][2] != 0.0, 1, 0)
            row_ends[region, y] = count
        synchronize_block()
        if lane == 0:
            total = int(0)
            for y in range(window.low[1], window.high[1] + 1):
                total += row_ends[region, y]
                row_ends[region, y] = total
            output_counts[region] = total
        synchronize_block()
        total = int(output_counts[region])
        for k in range(lane, wp.where(total > 0, output_pixels.shape[1], 0), wp.block_dim()):
            rank = wp.min(int(get_golden_fraction(k) * float(total)), total - 1)
            y, x = int(window.low[1]), window.high[0] + 1
            while row_ends[region, y] <= rank:
                y += 1
            remaining = row_ends[region, y] - rank
            while remaining > 0:
                x -= 1
                remaining -= wp.where(masks[region, y, x] != wp.uint8(0) and normals[y, x][2] != 0.0, 1, 0)
            output_positions[region, k] = backproject(wp.vec4(fx, fy, cx, cy), float(x), float(y), depth[y, x])
            output_normals[region, k] = normals[y, x]
            offset = wp.vec2(float(x - window.origin[0]) + 0.5, float(y - window.origin[1]) + 0.5)
            output_crop_positions[region, k] = offset / float(window.side)
            output_pixels[region, k] = y * depth.shape[1] + x
