"""How much each part of a scene looks like each part of the searched objects."""

import math
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch

from waldo_ros.kernels.block import CHUNK_SIZE
from waldo_ros.kernels.correspondences import MAX_SIZE_RATIO, update_best_matches
from waldo_ros.kernels.launch import to_tensor
from waldo_ros.kernels.sift import DESCRIPTOR_UNIT
from waldo_ros.kernels.similarity import PALETTE_SIZE, compute_color_likelihood, compute_saliency, quantize_ratios
from waldo_ros.kernels.structs import SIMILARITY_UNIT
from waldo_ros.objects.library import ObjectLibrary
from waldo_ros.scene.scene import Scene

TEMPERATURE = 0.08
_COLOR_FLOOR = 0.003  # added to the frame's mean color likelihood


class AppearanceSimilarity(NamedTuple):
    """Rows are the library's objects. The table of likelihood ratios itself is bound to the scene."""

    saliency: torch.Tensor  # (objects, palette entries + feature patches)
    keypoint_matches: tuple[torch.Tensor, torch.Tensor]  # (objects, keypoints) in descending order, and their indices


def compute_similarity(scene: Scene, library: ObjectLibrary, object_indices: Sequence[int]) -> AppearanceSimilarity:
    """Compare by likelihood ratios against the whole frame: 1 is uninformative, and rare appearances weigh most."""
    # Textured objects come first, so that their anchors are the leading columns.
    ordered, offsets = (
        sorted(object_indices, key=lambda index: not library.models[index].textured),
        library.anchor_offsets,
    )
    anchor_rows = [np.arange(offsets[index], offsets[index + 1]) for index in ordered]
    first_columns = np.zeros(len(library.models), np.int32)
    first_columns[ordered] = np.cumsum([0, *map(len, anchor_rows[:-1])])
    textured_count = sum(
        len(rows) * library.models[index].textured for index, rows in zip(ordered, anchor_rows, strict=True)
    )
    shape = PALETTE_SIZE + len(scene.features.patches), sum(map(len, anchor_rows))
    table = torch.full(shape, int(SIMILARITY_UNIT), dtype=torch.uint8, device=scene.device)
    _compare_features(scene, [library.anchor_features[index] for index in ordered], table[PALETTE_SIZE:])
    if textured_count >= CHUNK_SIZE and not scene.frame.shape_only:
        anchors = to_tensor(np.concatenate(anchor_rows)[:textured_count], np.int64, scene.device)
        _compare_colors(scene, library, anchors, table[:PALETTE_SIZE, :textured_count])
    scene.bind(similarity=table, first_columns=to_tensor(first_columns, np.int32, scene.device))
    saliency = torch.empty(len(library.models), len(table), device=scene.device)
    compute_saliency(scene.data, library.data, to_tensor(ordered, np.int32, scene.device), saliency)
    return AppearanceSimilarity(saliency, _match_keypoints(scene, library, object_indices))


def _get_chunk_size(device: torch.device) -> int:
    """Return the number of columns to compare at once. A CPU's products should stay in its cache."""
    return 16384 if device.type == "cuda" else 1024


def _compare_features(scene: Scene, anchor_features: Sequence[torch.Tensor], table: torch.Tensor) -> None:
    """Write `table` (patches, anchors), from each object's `anchor_features`."""
    (whitening, patches), start = scene.features, 0
    chunk_indices = np.cumsum([*map(len, anchor_features)]) // _get_chunk_size(scene.device)
    for _, chunk in groupby(zip(chunk_indices, anchor_features, strict=True), key=itemgetter(0)):
        features = whitening.project(torch.cat([part for _, part in chunk]))
        likelihood = (patches @ (features / TEMPERATURE).T).exp_().to(scene.device)
        quantize_ratios(likelihood, likelihood.mean(dim=0), table[:, start : start + len(features)])
        start += len(features)


def _compare_colors(scene: Scene, library: ObjectLibrary, anchors: torch.Tensor, table: torch.Tensor) -> None:
    """Write `table` (palette entries, anchors), for the library's `anchors`."""
    chunk_count = math.ceil(len(anchors) / _get_chunk_size(scene.device))
    for rows, output in zip(anchors.tensor_split(chunk_count), table.tensor_split(chunk_count, dim=1), strict=True):
        likelihood = compute_color_likelihood(*scene.palette, library.anchor_chroma[..., rows])
        quantize_ratios(likelihood, scene.palette.frequencies @ likelihood + _COLOR_FLOOR, output)


def _match_keypoints(
    scene: Scene, library: ObjectLibrary, object_indices: Sequence[int]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Both sides are sorted by size, so each chunk of the library meets only one run of the scene's keypoints."""
    best = torch.zeros(len(scene.keypoint_sizes), len(library.models), dtype=torch.int64, device=scene.device)
    if len(best):
        model, chunk_size = library.keypoints, _get_chunk_size(scene.device)
        host_indices = np.flatnonzero(np.isin(model.host_object_indices, object_indices, kind="table"))
        indices = to_tensor(host_indices, np.int32, scene.device)
        sizes, objects = model.sizes[indices], model.object_indices[indices]
        observed = scene.keypoints.descriptors / DESCRIPTOR_UNIT**2
        for start in range(0, len(indices), chunk_size):
            chunk = slice(start, start + chunk_size)
            largest, smallest = model.host_sizes[host_indices[chunk][[0, -1]]]
            rows = slice(
                *np.searchsorted(-scene.keypoint_sizes, [-largest * MAX_SIZE_RATIO, -smallest / MAX_SIZE_RATIO])
            )
            cosines = observed[rows] @ model.descriptors.index_select(0, indices[chunk]).float().T
            update_best_matches(
                cosines, scene.keypoints.sizes[rows], sizes[chunk], objects[chunk], indices[chunk], best[rows]
            )
    matches, order = best.T.contiguous().sort(descending=True, stable=True)
    return matches, order
