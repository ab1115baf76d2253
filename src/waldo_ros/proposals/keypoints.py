"""Hypotheses from texture: each keypoint correspondence is a pose, refitted to those that agree with it."""

import torch

from waldo_ros.hypotheses import HypothesisBatch
from waldo_ros.kernels.correspondences import fit_correspondence_poses
from waldo_ros.kernels.nms import Suppression
from waldo_ros.objects.library import ObjectLibrary
from waldo_ros.scene.scene import Scene
from waldo_ros.scene.similarity import AppearanceSimilarity
from waldo_ros.verification.cascade import suppress

_NMS_DISTANCE = 0.1  # diameters


def propose_from_keypoints(
    scene: Scene, library: ObjectLibrary, similarity: AppearanceSimilarity, object_indices: torch.Tensor, count: int
) -> HypothesisBatch:
    """Return up to `count` hypotheses for each of `object_indices`, and none where that is -1."""
    if not (count and len(scene.keypoint_sizes)):
        return HypothesisBatch.create_empty(len(object_indices), 0, scene.device)
    keypoints = scene.keypoints.frames, scene.keypoints.pixels, library.keypoints.frames
    records = fit_correspondence_poses(
        scene.data, library.data, object_indices, similarity.keypoint_matches, *keypoints
    )
    return suppress(library, HypothesisBatch(records), Suppression(_NMS_DISTANCE, count))
