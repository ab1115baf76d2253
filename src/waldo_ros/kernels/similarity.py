"""A scene's color palette, and the appearance similarity between scene and model anchors."""

import math
from typing import Any

import torch
import warp as wp

from waldo_ros.kernels.block import (
    CHUNK_SIZE,
    Chunk,
    clamp,
    load_byte,
    load_float,
    store_byte,
    store_float,
)
from waldo_ros.kernels.color import DARK_LEVEL, compute_color_distance, to_chroma
from waldo_ros.kernels.launch import KernelModule, Work
from waldo_ros.kernels.preprocessing import count_values
from waldo_ros.kernels.structs import SIMILARITY_UNIT, LibraryData, SceneData

KERNELS = KernelModule(__name__, lane_count=128)

PALETTE_SIZE = 1024
ANCHOR_COLOR_COUNT = 3
_CHROMA_STEP, _CHROMA_BINS, _BRIGHTNESS_STEP, _BRIGHTNESS_BINS = 0.05, 33, 0.3, 9
_BIN_COUNT, _MIN_BRIGHTNESS = _CHROMA_BINS**2 * _BRIGHTNESS_BINS, math.log(DARK_LEVEL)
_MIN_RATIO, _MAX_RATIO = 0.1, 144.0


def quantize_colors(image: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Quantize (H, W, 3) RGB to its PALETTE_SIZE most frequent color bins.

    Return each pixel's bin, each bin's nearest palette entry, each entry's bin, and each entry's relative frequency.
    """
    device, bins = image.device, torch.empty(image.shape[:2], dtype=torch.int32, device=image.device)
    _bin_colors.launch(device, len(image), image, bins)
    counts = count_values(bins, _BIN_COUNT)
    sorted_counts, order = counts.sort(descending=True, stable=True)
    palette, rows = order[:PALETTE_SIZE].int(), torch.zeros_like(counts)
    _assign_palette_rows.launch(device, math.ceil(_BIN_COUNT / 128), order, sorted_counts, rows)
    return bins, rows, palette, sorted_counts[:PALETTE_SIZE] / bins.numel()


def convert_to_chroma(colors: torch.Tensor) -> torch.Tensor:
    """Convert (K, N, 3) RGB to (K, 3, N) chroma and log brightness."""
    chroma = colors.new_empty(len(colors), 3, colors.shape[1])
    _convert_to_chroma.launch(colors.device, len(colors), colors, chroma)
    return chroma


def compute_color_likelihood(
    palette: torch.Tensor, frequencies: torch.Tensor, anchor_chroma: torch.Tensor
) -> torch.Tensor:
    """Return (PALETTE_SIZE, N): how well each entry fits each anchor of (ANCHOR_COLOR_COUNT, 3, N); 1 at best.

    N must be at least CHUNK_SIZE. Rows of unused entries are zero.
    """
    likelihood = anchor_chroma.new_zeros(PALETTE_SIZE, anchor_chroma.shape[-1])
    _compare_colors.launch(
        palette.device, PALETTE_SIZE, palette, frequencies, anchor_chroma.contiguous().view(-1), likelihood
    )
    return likelihood


def quantize_ratios(likelihood: torch.Tensor, means: torch.Tensor, output: torch.Tensor) -> None:
    """Write `likelihood` (rows, N) over `means` (N,) to `output` (rows, N), in the form of `SceneData.similarity`."""
    _quantize_ratios.launch(output.device, len(output), likelihood, means, output)


def compute_saliency(scene: Any, library: Any, object_indices: torch.Tensor, saliency: torch.Tensor) -> None:
    """Write `saliency[object, row]`: how much each row of the similarity table resembles each given object.

    It lies between the mean over the anchors, which misses small distinctive marks, and the maximum, which is noisy.
    """
    _compute_saliency.launch(
        saliency.device, math.ceil(saliency.shape[1] / 4), scene, library, object_indices, saliency
    )


@wp.func
def _get_bin_chroma(index: int) -> wp.vec3:
    a, b = index // (_CHROMA_BINS * _BRIGHTNESS_BINS), index // _BRIGHTNESS_BINS % _CHROMA_BINS
    brightness = _MIN_BRIGHTNESS + (float(index % _BRIGHTNESS_BINS) + 0.5) * _BRIGHTNESS_STEP
    return wp.vec3(float(a - _CHROMA_BINS // 2) * _CHROMA_STEP, float(b - _CHROMA_BINS // 2) * _CHROMA_STEP, brightness)


@KERNELS.define
def _bin_colors(work: Work, image: wp.array2d[wp.vec3], bins: wp.array2d[int]) -> None:
    block, lane = wp.tid()
    for y in range(work.first + block, work.count, work.stride):
        for x in range(lane, image.shape[1], wp.block_dim()):
            chroma = to_chroma(image[y, x])
            a = int(chroma[0] * (1.0 / _CHROMA_STEP) + float(_CHROMA_BINS) / 2.0)
            b = int(chroma[1] * (1.0 / _CHROMA_STEP) + float(_CHROMA_BINS) / 2.0)
            brightness = wp.clamp(
                int((chroma[2] - _MIN_BRIGHTNESS) * (1.0 / _BRIGHTNESS_STEP)), 0, _BRIGHTNESS_BINS - 1
            )
            bins[y, x] = (a * _CHROMA_BINS + b) * _BRIGHTNESS_BINS + brightness


@KERNELS.define
def _assign_palette_rows(
    work: Work, order: wp.array[wp.int64], sorted_counts: wp.array[int], rows: wp.array[int]
) -> None:
    block, lane = wp.tid()
    for item in range(work.first + block, work.count, work.stride):
        for rank in range(item * 128 + lane, wp.min(item * 128 + 128, _BIN_COUNT), wp.block_dim()):
            row, min_distance = wp.min(rank, PALETTE_SIZE - 1), float(1e9)
            if rank >= PALETTE_SIZE and sorted_counts[rank] > 0:
                for k in range(PALETTE_SIZE):
                    distance = compute_color_distance(_get_bin_chroma(int(order[rank])), _get_bin_chroma(int(order[k])))
                    row = wp.where(distance < min_distance, k, row)
                    min_distance = wp.min(distance, min_distance)
            rows[int(order[rank])] = row


@KERNELS.define
def _convert_to_chroma(work: Work, colors: wp.array2d[wp.vec3], chroma: wp.array3d[float]) -> None:
    block, lane = wp.tid()
    for layer in range(work.first + block, work.count, work.stride):
        for k in range(lane, colors.shape[1], wp.block_dim()):
            value = to_chroma(colors[layer, k])
            for channel in range(3):
                chroma[layer, channel, k] = value[channel]


@KERNELS.define
def _compare_colors(
    work: Work,
    palette: wp.array[int],
    frequencies: wp.array[float],
    anchor_chroma: wp.array[float],
    likelihood: wp.array2d[float],
) -> None:
    block, lane = wp.tid()
    count = likelihood.shape[1]
    for row in range(work.first + block, work.count, work.stride):
        if frequencies[row] == 0.0:
            continue
        observed, output = _get_bin_chroma(palette[row]), likelihood[row]
        for start in range(lane * CHUNK_SIZE, count, wp.block_dim() * CHUNK_SIZE):
            first, values = wp.min(start, count - CHUNK_SIZE), Chunk()
            for k in range(CHUNK_SIZE):
                total = 0.0
                for layer in range(ANCHOR_COLOR_COUNT):
                    index = 3 * layer * count + first + k
                    a, b = load_float(anchor_chroma, index), load_float(anchor_chroma, index + count)
                    distance = compute_color_distance(
                        observed, wp.vec3(a, b, load_float(anchor_chroma, index + 2 * count))
                    )
                    spread = (1.0 + distance * 0.125) * (
                        1.0 + distance * 0.125
                    )  # a heavy tail, for gloss and colored light
                    total += 1.0 / (spread * spread * float(ANCHOR_COLOR_COUNT))
                values[k] = total
            for k in range(CHUNK_SIZE):
                store_float(output, first + k, values[k])


@KERNELS.define
def _quantize_ratios(
    work: Work, likelihood: wp.array2d[float], means: wp.array[float], output: wp.array2d[wp.uint8]
) -> None:
    block, lane = wp.tid()
    for row in range(work.first + block, work.count, work.stride):
        source, target, count = likelihood[row], output[row], int(output.shape[1])
        k = int(lane)
        while k < count:
            ratio = clamp(load_float(source, k) / load_float(means, k), _MIN_RATIO, _MAX_RATIO)
            store_byte(target, k, int(wp.sqrt(wp.sqrt(ratio)) * SIMILARITY_UNIT + 0.5))
            k += wp.block_dim()


@KERNELS.define
def _compute_saliency(
    work: Work, scene: SceneData, library: LibraryData, object_indices: wp.array[int], saliency: wp.array2d[float]
) -> None:
    block, lane = wp.tid()
    for item in range(work.first + block, work.count, work.stride):
        for task in range(lane, 4 * object_indices.shape[0], wp.block_dim()):
            row, index = wp.min(4 * item + task % 4, saliency.shape[1] - 1), object_indices[task // 4]
            values, first = scene.similarity[row], scene.first_columns[index]
            count, total, largest = library.anchor_offsets[index + 1] - library.anchor_offsets[index], int(0), int(0)
            k = int(first)
            while k < first + count:
                total += load_byte(values, k) * load_byte(values, k)
                largest = wp.max(largest, load_byte(values, k))
                k += 1
            saliency[index, row] = (
                float(largest) * wp.sqrt(float(total) / float(count)) / (SIMILARITY_UNIT * SIMILARITY_UNIT)
            )
