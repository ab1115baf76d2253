"""How well a matcher does on pairs of meshes that it was not trained on."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.spatial import cKDTree
from scipy.spatial.distance import pdist
from scipy.stats import mannwhitneyu

from waldo_ros.evaluation.pose_errors import ERROR_THRESHOLDS
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.transforms import transform_points
from waldo_ros.matching.assignment import Assignment
from waldo_ros.matching.clouds import Points, normalize_clouds
from waldo_ros.matching.matcher import Matcher
from waldo_ros.matching.network import Network
from waldo_ros.training.pairs import TrainingPair, compute_observed_clouds, dequantize_features, stack_model_clouds


@torch.no_grad()
def evaluate_pairs(matcher: Matcher, pairs: Sequence[TrainingPair]) -> Array:
    """Return (pairs, 4): the MSSD recall of the first hypothesis and of the best, and each occlusion token's AUROC."""
    head, rows = matcher.network.head, []
    for pair in pairs:
        model, region = stack_model_clouds([pair], head.mean.device), compute_observed_clouds([pair], head)
        model = model._replace(features=head(dequantize_features(model.features)))
        match = matcher.match(region, model)
        poses, count = match.poses[match.valid].cpu().numpy(), match.occlusion.shape[1]
        points, symmetries = pair.model[:, :3].numpy(), pair.symmetries.numpy()
        control_points, true_poses = points[:64], pair.camera_from_object.numpy() @ symmetries
        displacements = transform_points(poses[:, None], control_points) - transform_points(true_poses, control_points)
        errors = np.linalg.norm(displacements, axis=-1).max(axis=-1)
        recalls = np.mean(errors.min(axis=1)[:, None] < ERROR_THRESHOLDS * pdist(control_points).max(), axis=1)
        # Which points are occluded is only known up to the object's symmetry.
        equivalents = cKDTree(points).query(transform_points(symmetries[errors[0].argmin()], points[:count]))[1]
        predictions = (
            match.occlusion,
            _predict_dense_occlusion(matcher.network, region, model, match.poses[:, :1], count),
        )
        aurocs = (compute_auroc(scores[0].cpu().numpy(), pair.occluded.numpy()[equivalents]) for scores in predictions)
        rows.append((recalls[0], recalls.max(), *aurocs))
    return np.reshape(rows, (-1, 4))


def compute_auroc(scores: Array, labels: Array) -> float:
    if labels.all() or not labels.any():
        return np.nan
    return float(
        mannwhitneyu(scores[labels], scores[~labels], method="asymptotic").statistic / labels.sum() / (~labels).sum()
    )


def _predict_dense_occlusion(
    network: Network, region: Points, model: Points, pose: torch.Tensor, count: int
) -> torch.Tensor:
    """Return the dense stage's occlusion token under `pose`, on the same `count` model points as the coarse stage's."""
    clouds = normalize_clouds(region, model, count)
    inputs = network.dense.prepare(
        clouds.observed.take_first(count), clouds.model.take_first(count), clouds.observed, clouds.model
    )
    return Assignment(network.dense(inputs, clouds.to_network_poses(pose)[0], 1)[0]).occlusion
