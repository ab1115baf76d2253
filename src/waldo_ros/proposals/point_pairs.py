"""Hypotheses from shape: point pair feature (PPF) voting."""

import torch

from waldo_ros.hypotheses import HypothesisBatch
from waldo_ros.kernels.ppf import vote_for_poses
from waldo_ros.kernels.reference_points import sample_reference_points
from waldo_ros.objects.library import ObjectLibrary
from waldo_ros.scene.scene import Scene
from waldo_ros.scene.similarity import AppearanceSimilarity


def propose_from_point_pairs(
    scene: Scene,
    library: ObjectLibrary,
    similarity: AppearanceSimilarity,
    object_indices: torch.Tensor,
    reference_count: int,
    round_index: int,
) -> HypothesisBatch:
    """Return up to two hypotheses for each reference point of each of `object_indices`, and none where that is -1."""
    if not reference_count:
        return HypothesisBatch.create_empty(len(object_indices), 0, scene.device)
    inputs = scene.data, library.data, library.ppf, scene.clouds
    weights, references = sample_reference_points(
        *inputs, similarity.saliency, object_indices, reference_count, round_index
    )
    return HypothesisBatch(vote_for_poses(*inputs, object_indices, weights, references)).sort()
