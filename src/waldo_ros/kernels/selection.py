"""Greedy selection of the candidates that explain a scene: no pixel belongs to two, and no two collide."""

import math
from typing import Any

import numpy as np
import torch
import warp as wp

from waldo_ros.kernels.block import get_key_index, max_over_block, pack_key, sum_over_block, synchronize_block
from waldo_ros.kernels.footprints import PENETRATION_DEPTH, PENETRATION_SAMPLE_COUNT, Footprint
from waldo_ros.kernels.launch import KernelModule, Work, create_records, to_tensor
from waldo_ros.kernels.projection import get_diameter, transform_point
from waldo_ros.kernels.structs import NO_INSTANCE, Hypothesis, LibraryData, SceneData
from waldo_ros.kernels.tolerances import get_tolerance

KERNELS = KernelModule(__name__, lane_count=256)

COMPETITOR_LOGIT_RANGE = -math.log(0.005)  # below the best hypothesis
_MAX_SHARED_FRACTION = 0.3  # of a candidate's pixels: touching objects do share a seam
_MAX_INSIDE_FRACTION = 0.12  # of a surface
_MAX_COINCIDENT_OFFSET = 0.4  # thicknesses
# The scorer sees each pose alone, so it cannot know that a mug with its handle turned away leaves a handle unexplained.
# A competing hypothesis that explains a strict subset of the best one's pixels loses this much of its logit.
_SUBSET_PENALTY, _MAX_OWN_FRACTION, _MIN_MISSED_FRACTION = 3.0, 0.02, 0.08


@wp.struct
class Assignment:
    selected: int
    best_index: int  # the candidate that leads its instance; its own index if it does
    logit: float


def select_candidates(
    scene: Any,
    library: Any,
    candidates: torch.Tensor,
    footprints: torch.Tensor,
    samples: torch.Tensor,
    accepted: torch.Tensor,
    remaining_counts: torch.Tensor,
    min_logit: float,
    owners: torch.Tensor,
    first_label: int,
) -> torch.Tensor:
    """Return an Assignment for each of `candidates` (N, words), which are in descending order of logit.

    `accepted` are the hypotheses of earlier rounds, whose labels in `owners` (H, W) are below `first_label`. A
    candidate k that starts an instance takes its unassigned pixels as `first_label + k`, and decrements its object's
    `remaining_counts`.
    """
    device, count = candidates.device, len(candidates)
    assignments = create_records(Assignment, (count,), device)
    scratch = torch.empty(2, count + 1, dtype=torch.int32, device=device)
    arguments = (
        scene,
        library,
        candidates,
        footprints,
        samples,
        accepted,
        remaining_counts,
        min_logit,
        owners,
        first_label,
    )
    _select.launch(device, 1, *arguments, scratch[0], scratch[1], assignments)
    return assignments


def keep_labels(owners: torch.Tensor, labels: list[int], label_count: int) -> torch.Tensor:
    """Return `owners` (H, W) with all but the given `labels` replaced by NO_INSTANCE."""
    lookup, result = np.full(label_count + 1, NO_INSTANCE), torch.empty_like(owners)
    lookup[np.array(labels, int) + 1] = labels
    _relabel.launch(
        owners.device, len(owners), owners, to_tensor(lookup, np.int32, owners.device), result, grain_size=1024
    )
    return result


def detect_collision(
    scene: Any, first_library: Any, first: torch.Tensor, second_library: Any, second: torch.Tensor
) -> bool:
    """Return whether two hypotheses (1, words), each of its own library, interpenetrate."""
    result = torch.empty(1, dtype=torch.int32, device=first.device)
    _detect_collision.launch(first.device, 1, scene, first_library, first, second_library, second, result)
    return bool(result)


@wp.func
def _is_within_range(
    first_library: LibraryData, first: Hypothesis, second_library: LibraryData, second: Hypothesis
) -> bool:
    radius = 0.5 * (get_diameter(first_library, first) + get_diameter(second_library, second))
    return wp.length(first.translation - second.translation) < radius


@wp.func
def _count_points_inside(
    inner_library: LibraryData,
    inner: Hypothesis,
    outer_library: LibraryData,
    outer: Hypothesis,
    depth: float,
    lane: int,
) -> int:
    first, end = inner_library.point_offsets[inner.object_index], inner_library.point_offsets[inner.object_index + 1]
    extent, side = outer_library.extents[outer.object_index], float(outer_library.nearest_points.shape[1])
    count = int(0)
    for k in range(first + lane, wp.min(first + PENETRATION_SAMPLE_COUNT, end), wp.block_dim()):
        point = (transform_point(inner, inner_library.points[k]) - outer.translation) * outer.rotation / outer.scale
        voxel = (wp.cw_div(point, extent) + wp.vec3(1.0)) * (0.5 * side)
        if wp.min(voxel) >= 0.0 and wp.max(voxel) < side:
            nearest = int(outer_library.nearest_points[outer.object_index, int(voxel[0]), int(voxel[1]), int(voxel[2])])
            nearest += outer_library.point_offsets[outer.object_index]
            offset = (point - outer_library.points[nearest]) * outer.scale
            # Directly behind the nearest point: next to the rim of an open mesh, or to a thin wall, is not inside.
            behind = -wp.dot(offset, outer_library.normals[nearest])
            count += wp.where(behind > depth and behind * behind > 0.7 * wp.length_sq(offset), 1, 0)
    return sum_over_block(count)


@wp.func
def _collides(
    scene: SceneData,
    first_library: LibraryData,
    first: Hypothesis,
    second_library: LibraryData,
    second: Hypothesis,
    lane: int,
) -> bool:
    if not _is_within_range(first_library, first, second_library, second):
        return False
    # Two poses of one solid may coincide so closely that neither has a point deep inside the other.
    is_copy = get_diameter(first_library, first) == get_diameter(second_library, second)
    max_offset = _MAX_COINCIDENT_OFFSET * first_library.thicknesses[first.object_index]
    if is_copy and wp.length(first.translation - second.translation) < max_offset:
        return True
    tolerance = get_tolerance(scene, first_library, first)
    depth = PENETRATION_DEPTH * wp.max(tolerance, get_tolerance(scene, second_library, second))
    count = _count_points_inside(first_library, first, second_library, second, depth, lane)
    count = wp.max(count, _count_points_inside(second_library, second, first_library, first, depth, lane))
    return float(count) > _MAX_INSIDE_FRACTION * float(PENETRATION_SAMPLE_COUNT)


@wp.func
def _claim_pixels(owners: wp.array2d[int], samples: wp.array[int], footprint: Footprint, label: int, lane: int) -> None:
    for k in range(lane, footprint.sample_count, wp.block_dim()):
        top, left = (samples[k] >> 16) - footprint.stride // 2, (samples[k] & 65535) - footprint.stride // 2
        for y in range(wp.max(top, 0), wp.min(top + footprint.stride, owners.shape[0])):
            for x in range(wp.max(left, 0), wp.min(left + footprint.stride, owners.shape[1])):
                if owners[y, x] == NO_INSTANCE:
                    owners[y, x] = label


@wp.func
def _get_pixel_count(footprint: Footprint) -> float:
    return float(footprint.sample_count * footprint.stride * footprint.stride)


@KERNELS.define
def _select(
    work: Work,
    scene: SceneData,
    library: LibraryData,
    candidates: wp.array[Hypothesis],
    footprints: wp.array[Footprint],
    samples: wp.array2d[int],
    accepted: wp.array[Hypothesis],
    remaining_counts: wp.array[int],
    min_logit: float,
    owners: wp.array2d[int],
    first_label: int,
    shared_counts: wp.array[int],  # of samples: with the accepted instances, then with each candidate's
    leaders: wp.array[int],
    assignments: wp.array[Assignment],
) -> None:
    _block, lane = wp.tid()
    leader_count = int(0)
    for index in range(candidates.shape[0]):
        footprint = footprints[index]
        if footprint.sample_count == 0:
            continue
        candidate = candidates[index]
        synchronize_block()
        for k in range(lane, index + 1, wp.block_dim()):
            shared_counts[k] = 0
        synchronize_block()
        shared_total, best_key = int(0), wp.int64(0)
        for k in range(lane, footprint.sample_count, wp.block_dim()):
            owner = owners[samples[index, k] >> 16, samples[index, k] & 65535]
            if owner != NO_INSTANCE:
                shared_total += 1
                wp.atomic_add(shared_counts, wp.max(owner - first_label + 1, 0), 1)
        synchronize_block()
        shared_total, leader = sum_over_block(shared_total), int(index)
        if float(shared_total) > _MAX_SHARED_FRACTION * float(footprint.sample_count):
            for k in range(lane, index + 1, wp.block_dim()):
                best_key = wp.max(best_key, pack_key(float(shared_counts[k]), k))
            leader = get_key_index(max_over_block(best_key)) - 1
            if leader < 0:
                continue
            if candidate.logit <= candidates[leader].logit - COMPETITOR_LOGIT_RANGE:
                continue
            if not _is_within_range(library, candidate, library, candidates[leader]):
                continue
        elif candidate.logit < min_logit or remaining_counts[candidate.object_index] <= 0:
            continue

        collision_count = int(0)
        for k in range(accepted.shape[0] + leader_count):
            other = Hypothesis()
            if k < accepted.shape[0]:
                other = accepted[k]
            elif leaders[k - accepted.shape[0]] != leader:
                other = candidates[leaders[k - accepted.shape[0]]]
            if other.logit > 0.0:
                collision_count += wp.where(_collides(scene, library, candidate, library, other, lane), 1, 0)
        if collision_count > 0:
            continue

        synchronize_block()
        logit = float(candidate.logit)
        if leader == index:
            _claim_pixels(owners, samples[index], footprint, first_label + index, lane)
            if lane == 0:
                leaders[leader_count] = index
                remaining_counts[candidate.object_index] -= 1
            leader_count += 1
        else:
            shared = float(shared_counts[leader + 1] * footprint.stride * footprint.stride)
            pixel_count, missed = _get_pixel_count(footprint), _get_pixel_count(footprints[leader]) - shared
            if pixel_count - shared < _MAX_OWN_FRACTION * pixel_count and missed > _MIN_MISSED_FRACTION * pixel_count:
                logit -= _SUBSET_PENALTY
        if lane == 0:
            assignments[index] = Assignment(1, leader, logit)


@KERNELS.define
def _relabel(work: Work, owners: wp.array2d[int], lookup: wp.array[int], result: wp.array2d[int]) -> None:
    block, lane = wp.tid()
    for y in range(work.first + block, work.count, work.stride):
        for x in range(lane, owners.shape[1], wp.block_dim()):
            result[y, x] = lookup[owners[y, x] + 1]


@KERNELS.define
def _detect_collision(
    work: Work,
    scene: SceneData,
    first_library: LibraryData,
    first: wp.array[Hypothesis],
    second_library: LibraryData,
    second: wp.array[Hypothesis],
    result: wp.array[int],
) -> None:
    _block, lane = wp.tid()
    result[0] = wp.where(_collides(scene, first_library, first[0], second_library, second[0], lane), 1, 0)
