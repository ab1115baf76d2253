"""Keypoint correspondences, and the pose that each gives together with the correspondences that agree with it."""

import math
from typing import Any

import torch
import warp as wp

from waldo_ros.kernels.block import get_key_index, load_float, pack_key, scan_over_block
from waldo_ros.kernels.launch import KernelModule, Work, create_records
from waldo_ros.kernels.projection import is_available
from waldo_ros.kernels.rigid_fit import fit_rotation
from waldo_ros.kernels.structs import MEASURED, NO_INSTANCE, Hypothesis, LibraryData, SceneData

KERNELS = KernelModule(__name__, lane_count=128)

MAX_CORRESPONDENCES = 400
MAX_SIZE_RATIO = 1.5  # depth gives a keypoint's metric size, which a true correspondence preserves
_MIN_SIMILARITY = 0.8  # cosine of the descriptors
_MIN_TRACE = 1 + 2 * math.cos(math.radians(35))  # of the rotation between two poses that agree
_RUN_LENGTH = 100  # correspondences in a work item


@wp.struct
class Correspondence:
    rotation: wp.mat33  # camera_from_object
    model_point: wp.vec3
    observed_point: wp.vec3
    axis_moments: wp.mat33  # the outer products of the keypoints' x and z axes, observed by model


def update_best_matches(
    similarities: torch.Tensor,
    observed_sizes: torch.Tensor,
    model_sizes: torch.Tensor,
    model_objects: torch.Tensor,
    model_indices: torch.Tensor,
    best_matches: torch.Tensor,
) -> None:
    """Merge `similarities` (observed, model) into `best_matches` (observed, objects): packed cosines and indices."""
    arguments = similarities, observed_sizes, model_sizes, model_objects, model_indices, best_matches
    _update_best_matches.launch(similarities.device, len(similarities), *arguments, grain_size=64)


def fit_correspondence_poses(
    scene: Any,
    library: Any,
    object_indices: torch.Tensor,
    sorted_matches: tuple[torch.Tensor, torch.Tensor],
    observed_frames: torch.Tensor,
    observed_pixels: torch.Tensor,
    model_frames: torch.Tensor,
) -> torch.Tensor:
    """Return (G, MAX_CORRESPONDENCES, words) hypotheses whose logits grow with the number of agreeing correspondences.

    `sorted_matches` are (objects, observed) best matches in descending order, and their observed keypoints' indices.
    """
    device, shape = object_indices.device, (len(object_indices), MAX_CORRESPONDENCES)
    correspondences, counts = torch.empty(*shape, 24, device=device), torch.zeros_like(object_indices)
    keypoints = observed_frames, observed_pixels, model_frames
    _collect_correspondences.launch(
        device, shape[0], scene, object_indices, *sorted_matches, *keypoints, correspondences, counts
    )
    hypotheses = create_records(Hypothesis, shape, device)
    _fit_poses.launch(
        device, shape[0] * shape[1] // _RUN_LENGTH, library, object_indices, correspondences, counts, hypotheses
    )
    return hypotheses


@KERNELS.define
def _update_best_matches(
    work: Work,
    similarities: wp.array2d[float],
    observed_sizes: wp.array[float],
    model_sizes: wp.array[float],
    model_objects: wp.array[int],
    model_indices: wp.array[int],
    best_matches: wp.array2d[wp.int64],
) -> None:
    block, lane = wp.tid()
    for row in range(work.first + block, work.count, work.stride):
        values, size = similarities[row], float(observed_sizes[row])
        k = int(lane)
        while k < similarities.shape[1]:
            if load_float(values, k) > _MIN_SIMILARITY:
                if model_sizes[k] < size * MAX_SIZE_RATIO and size < model_sizes[k] * MAX_SIZE_RATIO:
                    wp.atomic_max(
                        best_matches, row, model_objects[k], pack_key(load_float(values, k), model_indices[k])
                    )
            k += wp.block_dim()


@wp.func
def _get_column(frame: wp.mat44, column: int) -> wp.vec3:
    return wp.vec3(frame[0, column], frame[1, column], frame[2, column])


@KERNELS.define
def _collect_correspondences(
    work: Work,
    scene: SceneData,
    object_indices: wp.array[int],
    matches: wp.array2d[wp.int64],
    observed_indices: wp.array2d[wp.int64],
    observed_frames: wp.array[wp.mat44],
    observed_pixels: wp.array[wp.vec2i],
    model_frames: wp.array[wp.mat44],
    correspondences: wp.array2d[Correspondence],
    counts: wp.array[int],
) -> None:
    """Take each object's best matches among the available pixels."""
    block, lane = wp.tid()
    for row in range(work.first + block, work.count, work.stride):
        index, count = int(object_indices[row]), int(0)
        for start in range(0, wp.where(index < 0, 0, matches.shape[1]), wp.block_dim()):
            rank = wp.min(start + lane, matches.shape[1] - 1)
            match, keypoint = matches[index, rank], int(observed_indices[index, rank])
            available = is_available(
                scene, index, NO_INSTANCE, observed_pixels[keypoint][1], observed_pixels[keypoint][0]
            )
            usable = wp.where(available and match > wp.int64(0) and rank == start + lane, 1, 0)
            before, total = scan_over_block(usable)
            if usable != 0 and count + before < MAX_CORRESPONDENCES:
                observed, model = observed_frames[keypoint], model_frames[get_key_index(match)]
                moments = wp.outer(_get_column(observed, 0), _get_column(model, 0)) + wp.outer(
                    _get_column(observed, 2), _get_column(model, 2)
                )
                rotation = moments + wp.outer(_get_column(observed, 1), _get_column(model, 1))
                correspondences[row, count + before] = Correspondence(
                    rotation, _get_column(model, 3), _get_column(observed, 3), moments
                )
            count += total
            if count >= MAX_CORRESPONDENCES:
                break
        if lane == 0:
            counts[row] = wp.min(count, MAX_CORRESPONDENCES)


@KERNELS.define
def _fit_poses(
    work: Work,
    library: LibraryData,
    object_indices: wp.array[int],
    correspondences: wp.array2d[Correspondence],
    counts: wp.array[int],
    hypotheses: wp.array2d[Hypothesis],
) -> None:
    block, lane = wp.tid()
    for item in range(work.first + block, work.count, work.stride):
        row, start = (
            item // (MAX_CORRESPONDENCES // _RUN_LENGTH),
            item % (MAX_CORRESPONDENCES // _RUN_LENGTH) * _RUN_LENGTH,
        )
        for i in range(start + lane, wp.min(start + _RUN_LENGTH, counts[row]), wp.block_dim()):
            seed = correspondences[row, i]
            diameter = library.diameters[object_indices[row]]
            count, model_sum, observed_sum, moments = float(0.0), wp.vec3(), wp.vec3(), wp.mat33()
            for j in range(counts[row]):
                if wp.ddot(seed.rotation, correspondences[row, j].rotation) > _MIN_TRACE or j == i:
                    other = correspondences[row, j]
                    model, observed = other.model_point - seed.model_point, other.observed_point - seed.observed_point
                    if wp.length(seed.rotation * model - observed) < 0.03 * diameter + 0.25 * wp.length(observed):
                        count += 1.0
                        model_sum += model
                        observed_sum += observed
                        # The keypoints' axes count as short levers, so that even one correspondence fixes a pose.
                        moments += wp.outer(observed, model) + other.axis_moments * (0.0008 * diameter * diameter)
            rotation = fit_rotation(moments - wp.outer(observed_sum, model_sum) / count)
            translation = seed.observed_point + observed_sum / count - rotation * (seed.model_point + model_sum / count)
            score = count - 1.5 * float(i) / float(counts[row])
            hypotheses[row, i] = Hypothesis(
                rotation, translation, 1.0, score, 1, object_indices[row], 0, NO_INSTANCE, MEASURED
            )
