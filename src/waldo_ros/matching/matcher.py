"""WALDO's matching of regions with objects: coarse, K hypotheses, dynamic sampling, dense, N times.

All shapes are fixed and nothing is read by the host, so a batch can run as a CUDA graph.
"""

from typing import NamedTuple

import torch

from waldo_ros.config import Config
from waldo_ros.kernels.rigid_fit import fit_rigid_transforms
from waldo_ros.matching.assignment import Assignment
from waldo_ros.matching.clouds import Points, normalize_clouds
from waldo_ros.matching.hypotheses import sample_coarse_hypotheses, select_distinct_poses
from waldo_ros.matching.network import DenseInput, Network
from waldo_ros.matching.sampling import sample_dense_points

_MERGE_DISTANCE = 0.1  # model radii
_MAX_CLOUD_POINTS = 4096
_MIN_DENSE_HYPOTHESES = 2


class Match(NamedTuple):
    poses: torch.Tensor  # (B, up to K, 4, 4) camera_from_object, best first
    valid: torch.Tensor  # (B, up to K) false for a duplicate
    occlusion: torch.Tensor  # (B, coarse points) the probability that each model point is not visible


class Matcher:
    def __init__(self, network: Network, config: Config) -> None:
        self.network, self.config = network, config
        # Every pair uses the same random numbers, so its result does not depend on the rest of the batch.
        generator, device = torch.Generator().manual_seed(0), network.head.mean.device
        self._triplet_uniforms = torch.rand(config.triplets, 3, generator=generator).to(device)
        self._point_uniforms = torch.rand(2, _MAX_CLOUD_POINTS, generator=generator).to(device)

    @torch.no_grad()
    def match(self, regions: Points, models: Points, initial: tuple[torch.Tensor, torch.Tensor] | None = None) -> Match:
        """Both clouds are in meters, with features from the head. Models are in farthest-point order.

        `initial` is a pose (B, 4, 4) from elsewhere and whether it is given (B,). It replaces the last coarse
        hypothesis.
        """
        config, point_count = self.config, min(regions.positions.shape[1], models.positions.shape[1])
        coarse_count = min(config.coarse_points, point_count)
        clouds = normalize_clouds(regions, models, coarse_count)
        sides = clouds.observed, clouds.model
        coarse = [side.take_first(coarse_count) for side in sides]
        assignment = Assignment(self.network.coarse(*coarse)[-1])
        poses, valid = sample_coarse_hypotheses(
            coarse[0].positions, coarse[1].positions, assignment.matches, self._triplet_uniforms, config.hypotheses
        )
        if config.iterations:
            if initial and config.hypotheses > 1:
                initial_poses = clouds.to_network_poses(initial[0][:, None])[:, 0]
                poses[:, -1], valid[:, -1] = (
                    torch.where(initial[1][:, None, None], initial_poses, poses[:, -1]),
                    valid[:, -1] | initial[1],
                )
            dense, unmatched = [], (assignment.background, assignment.occlusion)
            for side, sample, probability, uniforms in zip(sides, coarse, unmatched, self._point_uniforms, strict=True):
                weights, count = 1 - probability * config.dynamic_sampling, min(config.dense_points, point_count)
                uniforms = uniforms[: side.positions.shape[1]]
                dense.append(
                    side.gather(sample_dense_points(side.positions, sample.positions, weights, count, uniforms))
                )
            poses, valid = self._refine(
                poses, valid, self.network.dense.prepare(dense[0], dense[1], *sides), coarse[0].positions
            )
        return Match(clouds.to_camera_poses(poses), valid, assignment.occlusion)

    def _refine(
        self, poses: torch.Tensor, valid: torch.Tensor, inputs: DenseInput, control_points: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Hypotheses are ranked by how much of the region matches.

        From the second iteration on, the worse half is dropped.
        """
        observed, model = inputs.observed.positions[:, None], inputs.model.positions[:, None]
        for iteration in range(self.config.iterations):
            logits = self.network.dense(inputs, poses.flatten(0, 1), 1)[0]
            matches = Assignment(logits).matches.unflatten(0, poses.shape[:2])
            weights = matches.sum(dim=-1).clamp_min(1e-30)
            poses = fit_rigid_transforms(observed, matches @ model / weights[..., None], weights)
            count = poses.shape[1]
            if 0 < iteration < self.config.iterations - 1:
                count = min(max(count // 2, _MIN_DENSE_HYPOTHESES), count)
            scores = weights.sum(dim=-1).masked_fill(~valid, -torch.inf)
            poses, valid = select_distinct_poses(poses, scores, control_points, _MERGE_DISTANCE, count)
        return poses, valid
