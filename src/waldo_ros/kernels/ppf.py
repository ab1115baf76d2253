"""Point pair feature (PPF) voting (Drost et al. 2010), with each vote weighted by appearance similarity.

Votes are integers, so the result does not depend on the order of threads.
"""

from typing import Any

import numpy as np
import torch
import warp as wp

from waldo_ros.geometry.arrays import Array
from waldo_ros.kernels.block import (
    add_int,
    get_golden_fraction,
    get_key_index,
    get_key_score,
    load_byte,
    load_int,
    max_over_block,
    maximum,
    pack_key,
    store_int,
    sum_over_block,
    synchronize_block,
)
from waldo_ros.kernels.launch import CPU, KernelModule, Work, create_records, get_slot_count, to_tensor
from waldo_ros.kernels.projection import approximate_atan2, make_local_frame
from waldo_ros.kernels.reference_points import CloudData, get_point_labels
from waldo_ros.kernels.structs import (
    FEATURE_ROW,
    MEASURED,
    NO_INSTANCE,
    PALETTE_ROW,
    SEGMENT,
    SIMILARITY_UNIT,
    Hypothesis,
    LibraryData,
    PpfData,
    SceneData,
)

KERNELS = KernelModule(__name__, lane_count=256)

ANGLE_BINS = 13  # odd, so that the right angles of flat and boxy parts fall in the middle of a bin
MAX_ANCHORS = 900
PARTNER_COUNT = 60  # for each reference point: this many from its own segment, and as many from others
KEY_WEIGHT_UNIT = 64
# A model pair is `first anchor << 18 | roll << 10 | second anchor`. Roll has finer steps than the accumulator has bins,
# because a vote is the difference of two rolls.
_ROLL_BINS, _ROLL_STEPS = 32, 256
_VOTE_UNIT = KEY_WEIGHT_UNIT * SIMILARITY_UNIT**2 / 256
_MAX_CUDA_BLOCKS = 512
_CUDA_WARP_SIZE = 32


def list_model_pairs(points: Array, normals: Array, distance_step: float, max_distance: float) -> tuple[Array, Array]:
    """Return the key and the packed pair for each ordered pair of anchors that can be observed together."""
    keys, pairs = torch.empty(2, len(points), len(points), dtype=torch.int32)
    anchors = to_tensor(points, np.float32), to_tensor(normals, np.float32)
    _list_model_pairs.launch(CPU, len(points), *anchors, float(distance_step), float(max_distance), keys, pairs)
    return keys.numpy()[keys.numpy() >= 0], pairs.numpy()[keys.numpy() >= 0]


def vote_for_poses(
    scene: Any,
    library: Any,
    ppf: Any,
    clouds: Any,
    object_indices: torch.Tensor,
    weights: torch.Tensor,
    references: torch.Tensor,
    partner_count: int = PARTNER_COUNT,
) -> torch.Tensor:
    """Return (G, 2 * references, words) hypotheses whose logits are their vote totals.

    Each reference point gives one pose from the partners in its own segment, and one from all its partners.
    """
    device, (row_count, count) = references.device, references.shape
    slot_count = get_slot_count(device, row_count * count, _MAX_CUDA_BLOCKS)
    accumulators = references.new_empty(slot_count, MAX_ANCHORS * _ROLL_BINS)
    neighbors = references.new_empty(slot_count, weights.shape[1] + 2048)
    partners = references.new_empty(slot_count, 2, 4 * partner_count + 1)
    hypotheses = create_records(Hypothesis, (row_count, 2 * count), device)
    arguments = scene, library, ppf, clouds, object_indices, weights, references, partner_count
    _vote.launch(
        device, row_count * count, *arguments, accumulators, neighbors, partners, hypotheses, slot_count=slot_count
    )
    return hypotheses


@wp.func
def _make_normal_frame(normal: wp.vec3) -> wp.mat33:
    x_hint = wp.vec3()
    x_hint[int(wp.argmin(wp.abs(normal)))] = 1.0
    return make_local_frame(normal, x_hint)


@wp.func
def _get_angle_bin(cosine: float) -> int:
    angle = approximate_atan2(wp.sqrt(maximum(1.0 - cosine * cosine, 0.0)), cosine)
    return wp.min(int(angle * float(2 * ANGLE_BINS)), ANGLE_BINS - 1)


@wp.func
def _describe_pair(frame: wp.mat33, offset: wp.vec3, second_normal: wp.vec3, distance_step: float) -> tuple[int, int]:
    """Return the PPF key, and the roll of `offset` about the first point's normal."""
    distance, local = wp.length(offset), frame * offset
    key = int(distance / distance_step) * ANGLE_BINS + _get_angle_bin(local[2] / distance)
    key = key * ANGLE_BINS + _get_angle_bin(wp.dot(second_normal, offset) / distance)
    key = key * ANGLE_BINS + _get_angle_bin(wp.dot(frame[2], second_normal))
    return key, int(approximate_atan2(local[1], local[0]) * float(_ROLL_STEPS) + 0.5) & (_ROLL_STEPS - 1)


@KERNELS.define
def _list_model_pairs(
    work: Work,
    points: wp.array[wp.vec3],
    normals: wp.array[wp.vec3],
    distance_step: float,
    max_distance: float,
    keys: wp.array2d[int],
    pairs: wp.array2d[int],
) -> None:
    block, lane = wp.tid()
    for i in range(work.first + block, work.count, work.stride):
        frame = _make_normal_frame(normals[i])
        for j in range(lane, work.count, wp.block_dim()):
            offset = points[j] - points[i]
            keys[i, j] = -1
            if (
                wp.dot(normals[i], normals[j]) > -0.7
                and wp.length(offset) > distance_step
                and wp.length(offset) < max_distance
            ):
                key, roll = _describe_pair(frame, offset, normals[j], distance_step)
                keys[i, j] = key
                pairs[i, j] = (i << 18) | (roll << 10) | j


@wp.func
def _find_first_beyond(points: wp.array[wp.vec3], count: int, x: float) -> int:
    low, high = int(0), int(count)
    while low < high:
        middle = (low + high) >> 1
        before = points[middle][0] < x
        low = wp.where(before, middle + 1, low)
        high = wp.where(before, high, middle)
    return low


@wp.func
def _sample_partners(
    scene: SceneData,
    clouds: CloudData,
    cloud: int,
    weights: wp.array[int],
    reference: int,
    distance_range: wp.vec2,
    partner_count: int,
    neighbors: wp.array[int],
    partners: wp.array2d[int],
    lane: int,
) -> None:
    """Fill `partners[0]` from the reference point's segment and `partners[1]` from others.

    Each starts with its length.
    """
    points, origin = clouds.points[cloud], wp.vec3(clouds.points[cloud, reference])
    min_square, max_square = distance_range[0] * distance_range[0], distance_range[1] * distance_range[1]
    first = _find_first_beyond(points, clouds.counts[cloud], origin[0] - distance_range[1])
    end, stop = int(lane), _find_first_beyond(points, clouds.counts[cloud], origin[0] + distance_range[1])
    k = int(first + lane)
    while k < stop:
        square = wp.length_sq(points[k] - origin)
        store_int(neighbors, end, k)  # kept only if `end` advances, which needs no branch
        end += wp.where(square > min_square, 1, 0) * wp.where(square < max_square, 1, 0) * wp.block_dim()
        k += wp.block_dim()
    totals, segment = wp.vec2i(), get_point_labels(scene, clouds, cloud, reference)[SEGMENT]
    k = int(lane)
    while k < end:
        neighbor = load_int(neighbors, k)
        other = wp.where(get_point_labels(scene, clouds, cloud, neighbor)[SEGMENT] == segment, 0, 1)
        totals += wp.vec2i(1 - other, other) * load_int(weights, neighbor)
        store_int(neighbors, k, 2 * neighbor + other)
        k += wp.block_dim()
    if lane == 0:
        partners[0, 0] = 0
        partners[1, 0] = 0
    totals = sum_over_block(totals)
    synchronize_block()
    k = int(lane)
    while k < end:
        neighbor, other = load_int(neighbors, k) >> 1, load_int(neighbors, k) & 1
        uniform = get_golden_fraction(neighbor + 77 * reference)
        if uniform * float(wp.where(other == 0, totals[0], totals[1])) < float(partner_count) * float(
            load_int(weights, neighbor)
        ):
            partners[other, wp.min(wp.atomic_add(partners, other, 0, 1) + 1, partners.shape[1] - 1)] = neighbor
        k += wp.block_dim()


@wp.func
def _find_peak(
    accumulator: wp.array[int],
    anchor_count: int,
    color_row: wp.array[wp.uint8],
    feature_row: wp.array[wp.uint8],
    first_column: int,
    lane: int,
) -> wp.int64:
    """Return the best squared score and its bin. A true roll's votes straddle two bins, so adjacent bins are added."""
    best_key = wp.int64(0)
    for anchor in range(lane, anchor_count, wp.block_dim()):
        first, largest = anchor * _ROLL_BINS, int(0)
        k = int(0)
        while k < _ROLL_BINS:
            largest = wp.max(largest, load_int(accumulator, first + k))
            k += 1
        prior = float(load_byte(color_row, first_column + anchor) * load_byte(feature_row, first_column + anchor))
        # No two bins exceed twice the maximum, which rules out most anchors.
        if largest > 0 and 4.0 * float(largest) * float(largest) * prior >= get_key_score(best_key):
            k = int(0)
            while k < _ROLL_BINS:
                votes = float(
                    load_int(accumulator, first + k) + load_int(accumulator, first + ((k + 1) & (_ROLL_BINS - 1)))
                )
                best_key = wp.max(best_key, pack_key(votes * votes * prior, first + k))
                k += 1
    return max_over_block(best_key)


@KERNELS.define
def _vote(
    work: Work,
    scene: SceneData,
    library: LibraryData,
    ppf: PpfData,
    clouds: CloudData,
    object_indices: wp.array[int],
    weights: wp.array2d[int],
    references: wp.array2d[int],
    partner_count: int,
    scratch_accumulators: wp.array2d[int],
    scratch_neighbors: wp.array2d[int],
    scratch_partners: wp.array3d[int],
    hypotheses: wp.array2d[Hypothesis],
) -> None:
    block, lane = wp.tid()
    slot, team_size = work.first + block, wp.min(wp.block_dim(), _CUDA_WARP_SIZE)  # lanes that share a partner
    accumulator, neighbors, partners = scratch_accumulators[slot], scratch_neighbors[slot], scratch_partners[slot]
    for item in range(slot, work.count, work.stride):
        row, column = item // references.shape[1], item % references.shape[1]
        reference = references[row, column]
        if reference < 0:
            continue
        index = object_indices[row]
        cloud, distance_range = clouds.cloud_indices[index], wp.vec2(ppf.distance_ranges[index])
        first_anchor, first_column = int(library.anchor_offsets[index]), int(scene.first_columns[index])
        anchor_count = library.anchor_offsets[index + 1] - first_anchor
        origin, frame = clouds.points[cloud, reference], _make_normal_frame(clouds.normals[cloud, reference])
        k = int(lane)
        while k < anchor_count * _ROLL_BINS:
            store_int(accumulator, k, 0)
            k += wp.block_dim()
        _sample_partners(
            scene, clouds, cloud, weights[row], reference, distance_range, partner_count, neighbors, partners, lane
        )
        for stage in range(2):
            synchronize_block()
            partner_end = wp.min(partners[stage, 0] + 1, partners.shape[1])
            for k in range(1 + lane // team_size, partner_end, wp.block_dim() // team_size):
                partner = partners[stage, k]
                key, roll = _describe_pair(
                    frame, clouds.points[cloud, partner] - origin, clouds.normals[cloud, partner], distance_range[0]
                )
                entry = ppf.keys[wp.min(ppf.key_offsets[index] + key, ppf.key_offsets[index + 1] - 1)]
                labels = get_point_labels(scene, clouds, cloud, partner)
                color_row, feature_row = scene.similarity[labels[PALETTE_ROW]], scene.similarity[labels[FEATURE_ROW]]
                pair_end, key_weight = int(entry[1]), int(entry[2])
                pair_index = int(entry[0] + lane % team_size)
                while pair_index < pair_end:
                    pair = load_int(ppf.pairs, pair_index)
                    second = first_column + (pair & 1023)
                    vote = (key_weight * load_byte(color_row, second) * load_byte(feature_row, second)) >> 8
                    add_int(
                        accumulator, (pair >> 18) * _ROLL_BINS + (((roll - (pair >> 10)) >> 3) & (_ROLL_BINS - 1)), vote
                    )
                    pair_index += team_size
            synchronize_block()
            labels = get_point_labels(scene, clouds, cloud, reference)
            color_row, feature_row = scene.similarity[labels[PALETTE_ROW]], scene.similarity[labels[FEATURE_ROW]]
            peak = _find_peak(accumulator, anchor_count, color_row, feature_row, first_column, lane)
            if lane == 0 and peak > wp.int64(0):
                anchor, roll_bin = get_key_index(peak) // _ROLL_BINS, get_key_index(peak) % _ROLL_BINS
                following = float(accumulator[anchor * _ROLL_BINS + (roll_bin + 1) % _ROLL_BINS])
                position = float(roll_bin) + 0.44 + following / (following + float(accumulator[get_key_index(peak)]))
                spin = wp.quat_to_matrix(
                    wp.quat_from_axis_angle(wp.vec3(0.0, 0.0, 1.0), position * wp.TAU / float(_ROLL_BINS))
                )
                rotation = wp.transpose(frame) * spin * _make_normal_frame(ppf.anchor_normals[first_anchor + anchor])
                translation = origin - rotation * ppf.anchor_points[first_anchor + anchor]
                votes = wp.sqrt(get_key_score(peak)) / (_VOTE_UNIT * SIMILARITY_UNIT)
                hypotheses[row, 2 * column + stage] = Hypothesis(
                    rotation, translation, 1.0, votes, 1, index, 0, NO_INSTANCE, MEASURED
                )
        synchronize_block()
