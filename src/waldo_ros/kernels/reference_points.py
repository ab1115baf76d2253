"""Sampling of the reference points of PPF voting, weighted by saliency."""

from typing import Any

import torch
import warp as wp

from waldo_ros.kernels.block import (
    hash_integer,
    scan_over_block,
    sum_over_block,
    synchronize_block,
)
from waldo_ros.kernels.launch import KernelModule, Work
from waldo_ros.kernels.projection import is_available
from waldo_ros.kernels.structs import (
    FEATURE_ROW,
    NO_INSTANCE,
    PALETTE_ROW,
    SEGMENT,
    LibraryData,
    PpfData,
    SceneData,
)

KERNELS = KernelModule(__name__, lane_count=256)

_WEIGHT_UNIT, _PROBABILITY_UNIT = 256.0, 1 << 16
_SEGMENT_BINS = 4096


@wp.struct
class CloudData:
    points: wp.array2d[wp.vec3]  # (clouds, capacity), in ascending order of x
    normals: wp.array2d[wp.vec3]
    pixels: wp.array2d[wp.vec2i]
    counts: wp.array[int]
    cloud_indices: wp.array[int]  # of each object


def sample_reference_points(
    scene: Any,
    library: Any,
    ppf: Any,
    clouds: Any,
    saliency: torch.Tensor,
    object_indices: torch.Tensor,
    count: int,
    round_index: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the sampling weights (G, capacity) of each object's cloud, and `count` reference points (G, count).

    Rows whose object index is -1 are skipped. Missing reference points are -1.
    """
    device, row_count = object_indices.device, len(object_indices)
    weights = object_indices.new_empty(row_count, clouds.points.shape[1])
    references, segment_sizes = (
        object_indices.new_full((row_count, count), -1),
        object_indices.new_zeros(row_count, _SEGMENT_BINS),
    )
    arguments = scene, library, ppf, clouds, saliency, object_indices, round_index, segment_sizes, weights, references
    _sample_references.launch(device, row_count, *arguments)
    return weights, references


@wp.func
def get_point_labels(scene: SceneData, clouds: CloudData, cloud: int, point: int) -> wp.vec4i:
    return scene.labels[clouds.pixels[cloud, point][1], clouds.pixels[cloud, point][0]]


@wp.func
def _square(weight: int) -> wp.int64:
    return wp.int64(weight) * wp.int64(weight)


@KERNELS.define
def _sample_references(
    work: Work,
    scene: SceneData,
    library: LibraryData,
    ppf: PpfData,
    clouds: CloudData,
    saliency: wp.array2d[float],
    object_indices: wp.array[int],
    round_index: int,
    segment_sizes: wp.array2d[int],
    weights: wp.array2d[int],
    references: wp.array2d[int],
) -> None:
    """Systematic sampling without replacement, with probabilities proportional to the squared weights up to 1."""
    block, lane = wp.tid()
    for row in range(work.first + block, work.count, work.stride):
        index = object_indices[row]
        if index < 0:
            continue
        cloud = clouds.cloud_indices[index]
        point_count, reference_count = clouds.counts[cloud], references.shape[1]
        for k in range(lane, point_count, wp.block_dim()):
            pixel = clouds.pixels[cloud, k]
            weights[row, k] = wp.where(is_available(scene, index, NO_INSTANCE, pixel[1], pixel[0]), 1, 0)
            segment = scene.labels[pixel[1], pixel[0]][SEGMENT]
            wp.atomic_add(segment_sizes, row, hash_integer(segment) & (_SEGMENT_BINS - 1), weights[row, k])
        synchronize_block()
        anchor_count = float(library.anchor_offsets[index + 1] - library.anchor_offsets[index])
        for k in range(lane, point_count, wp.block_dim()):
            pixel = clouds.pixels[cloud, k]
            labels = scene.labels[pixel[1], pixel[0]]
            # A segment far larger than the object is a table or a wall, unless copies of the object are packed flush.
            relative_size = (
                float(segment_sizes[row, hash_integer(labels[SEGMENT]) & (_SEGMENT_BINS - 1)]) / anchor_count
            )
            weight = (
                saliency[index, labels[PALETTE_ROW]]
                * saliency[index, labels[FEATURE_ROW]]
                / wp.clamp(relative_size, 1.0, 4.0)
            )
            weight *= wp.where(scene.on_plane[pixel[1], pixel[0]] != wp.uint8(0), 0.2, 1.0)
            weights[row, k] = weights[row, k] * (int(weight * _WEIGHT_UNIT) + 1)

        # Points above the threshold are certain, which leaves fewer draws for the rest.
        threshold, total = wp.int64(1) << wp.int64(40), wp.int64(0)
        for iteration in range(5):
            total, certain_count = wp.int64(0), int(0)
            for k in range(lane, point_count, wp.block_dim()):
                total += wp.min(_square(weights[row, k]), threshold)
                certain_count += wp.where(_square(weights[row, k]) >= threshold, 1, 0)
            total, certain_count = sum_over_block(total), sum_over_block(certain_count)
            if iteration < 4 and certain_count < reference_count:
                uncertain_total = total - threshold * wp.int64(certain_count)
                threshold = wp.max(uncertain_total // wp.int64(reference_count - certain_count), wp.int64(1))
        scale = float(_PROBABILITY_UNIT) * float(reference_count) / wp.max(float(total), 1.0)
        position = hash_integer(ppf.random_keys[index] + round_index) & (_PROBABILITY_UNIT - 1)
        for start in range(0, point_count, wp.block_dim()):
            probability = int(0)
            if start + lane < point_count:
                probability = wp.min(
                    int(float(wp.min(_square(weights[row, start + lane]), threshold)) * scale + 0.5), _PROBABILITY_UNIT
                )
            before, increment = scan_over_block(probability)
            draw = (position + before) // _PROBABILITY_UNIT
            if (position + before + probability) // _PROBABILITY_UNIT > draw and draw < reference_count:
                references[row, draw] = start + lane
            position += increment
