"""The matcher's loss on a batch of pairs: two-way cross-entropy on every block, and on the occluded points."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import nn
from torch.nn import functional

from waldo_ros.geometry.transforms import make_transform
from waldo_ros.matching.assignment import Assignment
from waldo_ros.matching.clouds import NormalizedClouds, Points, apply_poses, invert_poses, normalize_clouds
from waldo_ros.matching.hypotheses import sample_coarse_hypotheses
from waldo_ros.matching.network import Network
from waldo_ros.matching.sampling import sample_without_replacement
from waldo_ros.training.pairs import (
    REGION_POINTS,
    TrainingPair,
    compute_observed_clouds,
    dequantize_features,
    stack_model_clouds,
)

# Lengths in model radii.
LABEL_RADIUS = 0.15
_DENSE_CONVERGENCE_RADIUS = 0.45
_COARSE_START_FRACTION = 0.35  # of the dense stage's initial poses, which are the coarse stage's own hypotheses
_TRIPLET_COUNT = 300


class MatcherLoss(nn.Module):
    def __init__(self, network: Network, coarse_points: int, dense_points: int) -> None:
        super().__init__()
        self.network = network
        self._coarse_count, self._dense_count = coarse_points, min(dense_points, REGION_POINTS)

    def forward(self, pairs: Sequence[TrainingPair], rng: np.random.Generator) -> torch.Tensor:
        """Return the coarse loss and the dense loss. The dense stage learns faster, so it gets half of the pairs."""
        head, half = self.network.head, (len(pairs) + 1) // 2
        regions, models = compute_observed_clouds(pairs, head), stack_model_clouds(pairs, head.mean.device)
        clouds = normalize_clouds(regions, models, self._coarse_count)
        true_poses = [_compute_true_poses(pair, clouds, index) for index, pair in enumerate(pairs)]

        def project_features(cloud: Points) -> Points:
            return cloud._replace(features=head(dequantize_features(cloud.features)))

        def compute_loss(
            blocks: list[torch.Tensor], observed: Points, model: Points, poses: torch.Tensor
        ) -> torch.Tensor:
            rows = zip(model.positions, poses, true_poses, clouds.model.positions, pairs, strict=False)
            occluded = torch.stack([_label_occluded_points(*row) for row in rows])
            matching_loss = compute_matching_loss(blocks, *compute_labels(observed.transform(poses), model))
            return matching_loss + compute_occlusion_loss(blocks[-1], occluded)

        observed = clouds.observed.take_first(self._coarse_count)
        model = project_features(clouds.model.take_first(self._coarse_count))
        coarse_logits = self.network.coarse(observed, model)
        matches = Assignment(coarse_logits[-1].detach()).matches
        rows = list(zip(observed.positions, model.positions, matches, true_poses, strict=True))
        coarse_loss = compute_loss(
            coarse_logits, observed, model, torch.stack([_select_label_pose(*row) for row in rows])
        )

        initial_poses, label_poses = map(
            torch.stack, zip(*(_sample_dense_start(*row, rng) for row in rows[:half]), strict=True)
        )
        full_observed, full_model = (
            Points(*(column[:half] for column in side)) for side in (clouds.observed, clouds.model)
        )
        subset = torch.from_numpy(rng.permutation(REGION_POINTS)[: self._dense_count]).to(matches.device)
        weights = np.array([np.where(pair.occluded.numpy(), rng.uniform(0.15, 1) ** 2, 1) for pair in pairs[:half]])
        drawn = sample_without_replacement(
            torch.from_numpy(weights), self._dense_count, torch.from_numpy(rng.random(weights.shape))
        )
        observed, model = (
            full_observed.gather(subset.expand(half, -1)),
            project_features(full_model.gather(drawn.to(matches.device))),
        )
        dense_logits = self.network.dense(
            self.network.dense.prepare(observed, model, full_observed, full_model), initial_poses
        )
        return torch.stack([coarse_loss, compute_loss(dense_logits, observed, model, label_poses)])


def compute_labels(observed: Points, model: Points) -> tuple[torch.Tensor, torch.Tensor]:
    """For aligned clouds, return each point's column and each model point's row: 0, the token, unless a counterpart is
    near.

    The far side of a thin wall is near, but is no counterpart.
    """
    distances = torch.cdist(observed.positions, model.positions) + (observed.normals @ model.normals.mT < -0.3)
    columns, rows = (
        torch.where(values < LABEL_RADIUS, indices + 1, 0) for values, indices in (distances.min(2), distances.min(1))
    )
    return columns, rows


def compute_matching_loss(blocks: list[torch.Tensor], columns: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    losses = [
        functional.cross_entropy(logits[:, 1:].flatten(0, 1), columns.flatten())
        + functional.cross_entropy(logits[:, :, 1:], rows)
        for logits in blocks
    ]
    return torch.stack(losses).mean() / 2


def compute_occlusion_loss(logits: torch.Tensor, occluded: torch.Tensor) -> torch.Tensor:
    """The matching labels treat a band of occluded points around the visible part as visible. This loss does not."""
    occlusion_logits = logits[:, 0, 1:] - logits[:, 1:, 1:].logsumexp(dim=1)
    return functional.binary_cross_entropy_with_logits(occlusion_logits, occluded.to(occlusion_logits))


def _compute_true_poses(pair: TrainingPair, clouds: NormalizedClouds, index: int) -> torch.Tensor:
    """Return `model_from_observed` in model radii, once for each of the object's symmetries."""
    camera_from_model = (pair.camera_from_object @ invert_poses(pair.symmetries)).to(clouds.centers)
    return clouds._replace(centers=clouds.centers[index], radii=clouds.radii[index]).to_network_poses(camera_from_model)


def _label_occluded_points(
    points: torch.Tensor, pose: torch.Tensor, true_poses: torch.Tensor, model_points: torch.Tensor, pair: TrainingPair
) -> torch.Tensor:
    """Labels follow `pose` if a symmetry makes it equivalent to the true one.

    Under any other pose, every point is occluded.
    """
    distances, nearest = torch.cdist(apply_poses(true_poses[0] @ invert_poses(pose), points), model_points).min(dim=1)
    return pair.occluded.to(points.device)[nearest] | (distances > LABEL_RADIUS)


def _select_label_pose(
    observed: torch.Tensor, model: torch.Tensor, matches: torch.Tensor, true_poses: torch.Tensor
) -> torch.Tensor:
    """Among equivalent true poses, return the one that agrees best with the network's matches."""
    confidences, partners = matches.max(dim=1)
    distances = (apply_poses(true_poses, observed) - model[partners]).norm(dim=-1)
    return true_poses[(confidences / (1 + (distances / LABEL_RADIUS) ** 2)).sum(dim=1).argmax()]


def _sample_dense_start(
    observed: torch.Tensor,
    model: torch.Tensor,
    matches: torch.Tensor,
    true_poses: torch.Tensor,
    rng: np.random.Generator,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return an initial pose, and the pose that gives the labels."""
    if rng.random() > _COARSE_START_FRACTION:
        scale = rng.uniform(0.05, 1)
        noise = make_transform(
            Rotation.from_rotvec(rng.normal(0, 0.3 * scale, 3)).as_matrix(), rng.normal(0, 0.1 * scale, 3)
        )
        return true_poses[0] @ torch.from_numpy(noise).to(true_poses), true_poses[0]
    uniforms = torch.from_numpy(rng.random((_TRIPLET_COUNT, 3))).to(matches)
    hypotheses, valid = sample_coarse_hypotheses(observed[None], model[None], matches[None], uniforms, 2)
    initial = hypotheses[0, rng.integers(max(int(valid.sum()), 1))]
    errors = (apply_poses(true_poses, observed) - apply_poses(initial, observed)).norm(dim=-1).mean(dim=1)
    # Under a clearly wrong hypothesis nothing matches, which is how the best of K is later identified.
    distant = initial + functional.pad(initial.new_full((3, 1), 99), (3, 0, 0, 1))
    return initial, true_poses[errors.argmin()] if errors.min() < _DENSE_CONVERGENCE_RADIUS else distant
