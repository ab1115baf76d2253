"""Ranking of depth segments by their resemblance to each object, and joining of segments across occluders."""

from typing import Any

import torch
import warp as wp

from waldo_ros.kernels.block import (
    get_key_index,
    hash_integer,
    load_byte,
    max_over_block,
    pack_key,
    sum_over_block,
    synchronize_block,
)
from waldo_ros.kernels.launch import KernelModule, Work
from waldo_ros.kernels.projection import get_point, project, sample_depth
from waldo_ros.kernels.structs import FEATURE_ROW, PALETTE_ROW, SEGMENT, SIMILARITY_UNIT, LibraryData, SceneData
from waldo_ros.kernels.tolerances import get_depth_noise

KERNELS = KernelModule(__name__, lane_count=128)

MIN_REGION_PIXELS = 40
SAMPLE_COUNT = 32
_PATH_STEPS = 16


def count_segment_pixels(scene: Any, usable: torch.Tensor, label_count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each segment label's number of `usable` (H, W) pixels, and the labels with 0 at the other pixels."""
    sizes = torch.zeros(label_count, dtype=torch.int32, device=usable.device)
    labels = torch.empty_like(usable, dtype=torch.int32)
    _count_usable_pixels.launch(usable.device, len(usable), scene, usable, labels, sizes)
    return sizes, labels


def draw_segment_pixels(labels: torch.Tensor, rows: torch.Tensor, row_count: int) -> torch.Tensor:
    """Return (row_count, SAMPLE_COUNT) random flat pixel indices, or -1.

    `rows` maps each label to its row, or to -1.
    """
    keys = torch.zeros(row_count, SAMPLE_COUNT, dtype=torch.int64, device=labels.device)
    _draw_segment_pixels.launch(labels.device, len(labels), labels, rows, keys)
    return keys.int() - 1


def score_regions(
    scene: Any, library: Any, pixels: torch.Tensor, sizes: torch.Tensor, object_indices: torch.Tensor
) -> torch.Tensor:
    """Return (regions, objects): how much each region resembles each object; 0 if it is too large to be that object.

    `pixels` (regions, SAMPLE_COUNT) are flat indices or -1, and `sizes` (regions,) are pixel counts.
    """
    scores = torch.zeros(len(pixels), len(object_indices), device=pixels.device)
    _score_regions.launch(pixels.device, scores.numel(), scene, library, pixels, sizes, object_indices, scores)
    return scores


def join_segments(
    scene: Any,
    library: Any,
    pixels: torch.Tensor,
    sizes: torch.Tensor,
    scores: torch.Tensor,
    object_indices: torch.Tensor,
    region_count: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Form regions from the best segments, each joined with the fragments that seem to be of the same instance.

    `scores` and `object_indices` (segments,) are of each segment's best object. Return each segment's region, or -1,
    and each region's first segment.
    """
    regions, leaders = torch.full_like(sizes, -1), sizes.new_zeros(region_count)
    _join_segments.launch(sizes.device, 1, scene, library, pixels, sizes, scores, object_indices, regions, leaders)
    return regions, leaders


@KERNELS.define_serial
def _count_usable_pixels(
    work: Work, scene: SceneData, usable: wp.array2d[wp.bool], labels: wp.array2d[int], sizes: wp.array[int]
) -> None:
    block, lane = wp.tid()
    for y in range(work.first + block, work.count, work.stride):
        for x in range(lane, usable.shape[1], wp.block_dim()):
            label = wp.where(usable[y, x], scene.labels[y, x][SEGMENT], 0)
            labels[y, x] = label
            if label != 0:
                wp.atomic_add(sizes, label, 1)


@KERNELS.define_serial
def _draw_segment_pixels(work: Work, labels: wp.array2d[int], rows: wp.array[int], keys: wp.array2d[wp.int64]) -> None:
    """Each pixel competes, with a random priority, for one of its segment's samples."""
    block, lane = wp.tid()
    for y in range(work.first + block, work.count, work.stride):
        for x in range(lane, labels.shape[1], wp.block_dim()):
            if rows[labels[y, x]] >= 0:
                pixel = y * labels.shape[1] + x
                random = hash_integer(pixel)
                wp.atomic_max(keys, rows[labels[y, x]], random % SAMPLE_COUNT, pack_key(float(random), pixel + 1))


@wp.func
def _get_pixel_point(scene: SceneData, pixel: int) -> wp.vec3:
    return get_point(scene, pixel // scene.depth.shape[1], pixel % scene.depth.shape[1])


@KERNELS.define
def _score_regions(
    work: Work,
    scene: SceneData,
    library: LibraryData,
    pixels: wp.array2d[int],
    sizes: wp.array[int],
    object_indices: wp.array[int],
    scores: wp.array2d[float],
) -> None:
    block, lane = wp.tid()
    for item in range(work.first + block, work.count, work.stride):
        region, column = item // scores.shape[1], item % scores.shape[1]
        if sizes[region] < MIN_REGION_PIXELS:
            continue
        index = object_indices[column]
        first, anchor_count = (
            scene.first_columns[index],
            library.anchor_offsets[index + 1] - library.anchor_offsets[index],
        )
        ratio_sum, depth_sum, count = int(0), float(0.0), float(0.0)
        for k in range(SAMPLE_COUNT):
            if pixels[region, k] >= 0:
                y, x = pixels[region, k] // scene.depth.shape[1], pixels[region, k] % scene.depth.shape[1]
                color_row, feature_row = (
                    scene.similarity[scene.labels[y, x][PALETTE_ROW]],
                    scene.similarity[scene.labels[y, x][FEATURE_ROW]],
                )
                anchor = int(first + lane)
                while anchor < first + anchor_count:
                    root = (load_byte(color_row, anchor) * load_byte(feature_row, anchor)) >> 4
                    ratio_sum += (root * root) >> 8
                    anchor += wp.block_dim()
                depth_sum += scene.depth[y, x]
                count += 1.0
        mean_ratio = float(sum_over_block(ratio_sum)) / (count * float(anchor_count) * SIMILARITY_UNIT * 4.0)
        area = (
            float(sizes[region])
            * (depth_sum / count)
            * (depth_sum / count)
            / (scene.intrinsics[0] * scene.intrinsics[1])
        )
        if lane == 0 and area < 0.7 * library.areas[index]:
            scores[region, column] = mean_ratio * wp.sqrt(wp.sqrt(area / library.areas[index]))


@wp.func
def _is_split_by_occluder(scene: SceneData, first: wp.array[int], second: wp.array[int], diameter: float) -> bool:
    """Return whether two segments fit within one object, and the shortest path between them is occluded."""
    start, end, min_distance = wp.vec3(), wp.vec3(), float(1e9)
    for i in range(SAMPLE_COUNT):
        for j in range(SAMPLE_COUNT):
            if first[i] >= 0 and second[j] >= 0:
                a, b = _get_pixel_point(scene, first[i]), _get_pixel_point(scene, second[j])
                if wp.length(a - b) > diameter:
                    return False
                if wp.length(a - b) < min_distance:
                    min_distance = wp.length(a - b)
                    start = a
                    end = b
    occluded_count = int(0)
    for step in range(_PATH_STEPS):
        point = wp.lerp(start, end, float(step) / float(_PATH_STEPS - 1))
        measured = sample_depth(scene, project(scene.intrinsics, point))
        clearance = wp.where(measured > 0.0, point[2] - measured, 0.0) / get_depth_noise(scene, start[2])
        if clearance <= -2.0:
            return False
        occluded_count += wp.where(clearance > 1.0, 1, 0)
    return 4 * occluded_count > _PATH_STEPS


@KERNELS.define
def _join_segments(
    work: Work,
    scene: SceneData,
    library: LibraryData,
    pixels: wp.array2d[int],
    sizes: wp.array[int],
    scores: wp.array[float],
    object_indices: wp.array[int],
    regions: wp.array[int],
    leaders: wp.array[int],
) -> None:
    _block, lane = wp.tid()
    for region in range(leaders.shape[0]):
        best_key = wp.int64(0)
        for k in range(lane, sizes.shape[0], wp.block_dim()):
            if regions[k] < 0 and scores[k] > 0.0 and sizes[k] >= 4 * MIN_REGION_PIXELS:
                best_key = wp.max(best_key, pack_key(scores[k], k))
        best_key = max_over_block(best_key)
        if best_key == wp.int64(0):
            break
        leader = get_key_index(best_key)
        for k in range(lane, sizes.shape[0], wp.block_dim()):
            if k == leader:
                regions[k] = region
                leaders[region] = k
            elif regions[k] < 0 and object_indices[k] == object_indices[leader] and scores[k] > 0.5 * scores[leader]:
                if _is_split_by_occluder(scene, pixels[leader], pixels[k], library.diameters[object_indices[k]]):
                    regions[k] = region
        synchronize_block()
