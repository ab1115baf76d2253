"""Greedy non-maximum suppression (NMS) of poses up to symmetry, and the expansion of poses by model rotations."""

import math
from typing import Any, NamedTuple

import torch
import warp as wp

from waldo_ros.kernels.block import max_over_block, synchronize_block
from waldo_ros.kernels.launch import KernelModule, Work, create_records
from waldo_ros.kernels.projection import get_diameter
from waldo_ros.kernels.structs import CONTROL_POINT_COUNT, Hypothesis, LibraryData

KERNELS = KernelModule(__name__, lane_count=256)

_LOCATION_RADIUS = 0.25  # diameters
_SEGMENT_SIZE = 1024
_UNLIMITED = 1 << 30


class Suppression(NamedTuple):
    distance: float  # in diameters: a pose is a duplicate if no control point moves farther
    max_count: int | None = None  # of each row; None keeps every distinct pose
    min_logit: float = -math.inf
    min_count: int = 0  # are kept even below `min_logit`
    max_per_location: int = _UNLIMITED  # so that the variants of one instance do not displace the next instance


@wp.struct
class CanonicalPose:
    rotation: wp.mat33  # times the scale
    translation: wp.vec3


def suppress_duplicate_poses(
    library: Any, hypotheses: torch.Tensor, order: torch.Tensor, rule: Suppression
) -> torch.Tensor:
    """Return the surviving `hypotheses` (G, C, words) of each row, which are visited in `order` (G, C).

    Greedy suppression is serial in the number of survivors. So with no `max_count`, each run of _SEGMENT_SIZE
    hypotheses is processed independently, and duplicates in different runs survive.
    """
    (row_count, capacity), device = order.shape, order.device
    segment_size = min(capacity, _SEGMENT_SIZE) if rule.max_count is None else capacity
    max_count = segment_size if rule.max_count is None else rule.max_count
    segment_count = math.ceil(capacity / segment_size)
    survivors = create_records(Hypothesis, (row_count, segment_count * max_count), device)
    canonical = torch.empty(row_count, segment_count * max_count, 12, device=device)
    limits = rule.distance, max_count, rule.min_logit, rule.min_count, rule.max_per_location
    _suppress.launch(
        device, row_count * segment_count, library, hypotheses, order, segment_size, *limits, canonical, survivors
    )
    return survivors


def expand_poses(
    hypotheses: torch.Tensor, offsets: torch.Tensor, transforms: torch.Tensor, capacity: int
) -> torch.Tensor:
    """Return (G, capacity, words): each of `hypotheses` (G, C, words) composed with each transform of its object."""
    variants = create_records(Hypothesis, (len(hypotheses), capacity), hypotheses.device)
    _expand.launch(hypotheses.device, len(hypotheses), hypotheses, offsets, transforms, variants, grain_size=64)
    return variants


@wp.func
def _compose(hypothesis: Hypothesis, transform: wp.mat44) -> Hypothesis:
    rotation = wp.mat33()
    for i in range(3):
        rotation[i] = wp.vec3(transform[i, 0], transform[i, 1], transform[i, 2])
    result = hypothesis
    result.translation += (
        hypothesis.rotation * wp.vec3(transform[0, 3], transform[1, 3], transform[2, 3]) * hypothesis.scale
    )
    result.rotation = hypothesis.rotation * rotation
    return result


@wp.func
def _canonicalize(library: LibraryData, hypothesis: Hypothesis) -> CanonicalPose:
    """Return the equivalent pose whose rotation is nearest to the identity."""
    index, best, best_trace = hypothesis.object_index, CanonicalPose(), float(-9.0)
    for k in range(library.symmetry_offsets[index], library.symmetry_offsets[index + 1]):
        option = _compose(hypothesis, library.symmetries[k])
        rotation = wp.mat33(option.rotation)
        if library.axis_counts[index] == 1:
            axis, skew = library.axes[index], rotation - wp.transpose(rotation)
            sine = wp.dot(wp.vec3(skew[1, 2], skew[2, 0], skew[0, 1]), axis)
            angle = wp.atan2(sine, wp.trace(rotation) - wp.dot(axis, rotation * axis))
            rotation = rotation * wp.quat_to_matrix(wp.quat_from_axis_angle(axis, angle))
        elif library.axis_counts[index] > 1:
            rotation = wp.identity(3, float)
        if wp.trace(rotation) > best_trace:
            best_trace = wp.trace(rotation)
            best.rotation = rotation * hypothesis.scale
            best.translation = (
                option.translation + (option.rotation - rotation) * library.pivots[index] * hypothesis.scale
            )
    return best


@wp.func
def _is_duplicate(
    library: LibraryData, first_point: int, a: CanonicalPose, b: CanonicalPose, squared_distance: float
) -> bool:
    rotation, translation = a.rotation - b.rotation, a.translation - b.translation
    for k in range(CONTROL_POINT_COUNT):
        if wp.length_sq(rotation * library.points[first_point + k] + translation) > squared_distance:
            return False
    return True


@KERNELS.define
def _suppress(
    work: Work,
    library: LibraryData,
    hypotheses: wp.array2d[Hypothesis],
    order: wp.array2d[wp.int64],
    segment_size: int,
    distance: float,
    max_count: int,
    min_logit: float,
    min_count: int,
    max_per_location: int,
    scratch_poses: wp.array2d[CanonicalPose],
    survivors: wp.array2d[Hypothesis],
) -> None:
    """Each lane holds one hypothesis. The first lane still alive is kept, and the others are compared with it."""
    block, lane = wp.tid()
    segment_count = survivors.shape[1] // max_count
    for item in range(work.first + block, work.count, work.stride):
        row, segment, count = item // segment_count, item % segment_count, int(0)
        kept, first = scratch_poses[row], segment * max_count
        end = wp.min((segment + 1) * segment_size, order.shape[1])
        for start in range(segment * segment_size, end, wp.block_dim()):
            hypothesis = hypotheses[row, int(order[row, wp.min(start + lane, end - 1)])]
            alive, pose = wp.where(start + lane < end, hypothesis.valid, 0), CanonicalPose()
            first_point, diameter, compared, neighbor_count = int(0), float(0.0), int(0), int(0)
            if alive != 0:
                pose = _canonicalize(library, hypothesis)
                first_point = int(library.point_offsets[hypothesis.object_index])
                diameter = get_diameter(library, hypothesis)
            squared_distance, squared_radius = distance * distance * diameter * diameter, _LOCATION_RADIUS * diameter
            squared_radius *= squared_radius
            while count < max_count:
                if count >= min_count and not hypothesis.logit > min_logit:
                    alive = 0
                while alive != 0 and compared < count:
                    if wp.length_sq(kept[first + compared].translation - pose.translation) < squared_radius:
                        neighbor_count += 1
                        duplicate = _is_duplicate(library, first_point, kept[first + compared], pose, squared_distance)
                        alive = wp.where(duplicate or neighbor_count >= max_per_location, 0, 1)
                    compared += 1
                winner = wp.block_dim() - max_over_block(alive * (wp.block_dim() - lane))
                if winner == wp.block_dim():
                    break
                if lane == winner:
                    kept[first + count] = pose
                    survivors[row, first + count] = hypothesis
                    alive = 0
                count += 1
                synchronize_block()
            if count == max_count:
                break


@KERNELS.define
def _expand(
    work: Work,
    hypotheses: wp.array2d[Hypothesis],
    offsets: wp.array[int],
    transforms: wp.array[wp.mat44],
    variants: wp.array2d[Hypothesis],
) -> None:
    block, lane = wp.tid()
    for row in range(work.first + block, work.count, work.stride):
        if hypotheses[row, 0].valid == 0:
            continue
        index = hypotheses[row, 0].object_index
        count = offsets[index + 1] - offsets[index]
        for k in range(lane, wp.min(variants.shape[1], count * hypotheses.shape[1]), wp.block_dim()):
            variants[row, k] = _compose(hypotheses[row, k // count], transforms[offsets[index] + k % count])
