"""Batches of point clouds as the matcher takes them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from waldo_ros.kernels.rigid_fit import sample_farthest_points


class Points(NamedTuple):
    """Each is (B, N, channels). Inside the network, positions are in model radii."""

    positions: torch.Tensor
    normals: torch.Tensor
    features: torch.Tensor

    @classmethod
    def stack(cls, clouds: Sequence[Points]) -> Points:
        return cls(*map(torch.stack, zip(*clouds, strict=True)))

    def take_first(self, count: int) -> Points:
        return Points(*(column[:, :count] for column in self))

    def gather(self, indices: torch.Tensor) -> Points:
        """Take the points `indices` (B, M) of each cloud."""
        clouds = torch.arange(len(indices), device=indices.device)[:, None]
        return Points(*(column[clouds, indices] for column in self))

    def transform(self, poses: torch.Tensor) -> Points:
        return Points(apply_poses(poses, self.positions), self.normals @ poses[..., :3, :3].mT, self.features)


class NormalizedClouds(NamedTuple):
    observed: Points
    model: Points
    centers: torch.Tensor  # (B, 1, 3) of the observed points, in meters in the camera's frame
    radii: torch.Tensor  # (B, 1, 1) of the models, in meters

    def to_network_poses(self, camera_from_model: torch.Tensor) -> torch.Tensor:
        """Convert (B, K, 4, 4) poses in meters to the network's `model_from_observed`."""
        poses = camera_from_model.clone()
        poses[..., :3, 3] = (poses[..., :3, 3] - self.centers) / self.radii
        return invert_poses(poses)

    def to_camera_poses(self, model_from_observed: torch.Tensor) -> torch.Tensor:
        poses = invert_poses(model_from_observed)
        poses[..., :3, 3] = poses[..., :3, 3] * self.radii + self.centers
        return poses


def apply_poses(poses: torch.Tensor, points: torch.Tensor) -> torch.Tensor:
    """Transform `points` (..., N, 3) by `poses` (..., 4, 4)."""
    return points @ poses[..., :3, :3].mT + poses[..., None, :3, 3]


def invert_poses(poses: torch.Tensor) -> torch.Tensor:
    rotations = poses[..., :3, :3].mT
    return torch.cat([torch.cat([rotations, -rotations @ poses[..., :3, 3:]], dim=-1), poses[..., 3:, :]], dim=-2)


def normalize_clouds(regions: Points, models: Points, coarse_count: int) -> NormalizedClouds:
    """Center each region, replace the points too distant to be the object, and lead with its farthest points."""
    radii = models.positions.norm(dim=-1, keepdim=True).amax(dim=1, keepdim=True)
    centers = regions.positions.median(dim=1, keepdim=True).values
    distances = (regions.positions - centers).norm(dim=-1)
    far = distances > torch.maximum(2 * radii[..., 0], distances.median(dim=1, keepdim=True).values)
    ranks = torch.arange(far.shape[1], device=far.device).expand_as(far)
    near = far.int().argsort(dim=1, stable=True).gather(1, ranks % (~far).sum(dim=1, keepdim=True))
    farthest = sample_farthest_points(regions.positions.take_along_dim(near[..., None], dim=1), coarse_count)
    rest = torch.zeros_like(ranks).scatter(1, farthest, 1).argsort(dim=1, stable=True)[:, : far.shape[1] - coarse_count]
    observed = regions.gather(near.gather(1, torch.cat([farthest, rest], dim=1)))
    observed = observed._replace(positions=(observed.positions - centers) / radii)
    return NormalizedClouds(observed, models._replace(positions=models.positions / radii), centers, radii)
