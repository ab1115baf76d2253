"""WALDO's K coarse hypotheses, from triplets of correspondences."""

import torch

from waldo_ros.kernels.rigid_fit import compute_mean_distances, fit_rigid_transforms
from waldo_ros.matching.clouds import apply_poses

_SHARPENING_EXPONENT = 1.5
_SHORTLIST_FRACTION = 0.05
_NMS_DISTANCE = 0.25  # model radii
_CONTROL_POINT_COUNT = 12


def sample_coarse_hypotheses(
    observed: torch.Tensor, model: torch.Tensor, matches: torch.Tensor, uniforms: torch.Tensor, count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return (B, count, 4, 4) `model_from_observed`, best first, and (B, count) whether each is distinct.

    `observed` and `model` are (B, N, 3), `matches` is (B, N, N), and `uniforms` (triplets, 3) are random in 0..1.
    """
    weights = matches.flatten(1)
    cumulative = (weights / weights.amax(dim=1, keepdim=True).clamp_min(1e-30)).pow(_SHARPENING_EXPONENT).cumsum(dim=1)
    drawn = torch.searchsorted(cumulative, uniforms.flatten() * cumulative[:, -1:]).clamp_max(weights.shape[1] - 1)
    source = observed.take_along_dim(drawn[..., None] // model.shape[1], dim=1).unflatten(1, uniforms.shape)
    target = model.take_along_dim(drawn[..., None] % model.shape[1], dim=1).unflatten(1, uniforms.shape)

    # A rigid motion preserves a triangle's sides, and a small triangle determines it badly.
    source_sides, target_sides = ((corners - corners.roll(1, dims=2)).norm(dim=-1) for corners in (source, target))
    shortest = source_sides.amin(dim=-1)
    strain = (source_sides - target_sides).abs().sum(dim=-1) / (shortest + 1e-6) + 1e3 * (shortest == 0)
    shortlist = strain.argsort(dim=1, stable=True)[
        :, : max(int(len(uniforms) * _SHORTLIST_FRACTION), count), None, None
    ]
    source, target = source.take_along_dim(shortlist, dim=1), target.take_along_dim(shortlist, dim=1)
    poses = fit_rigid_transforms(source, target, torch.ones_like(source[..., 0]))
    distances = compute_mean_distances(apply_poses(poses, observed[:, None]), model)
    return select_distinct_poses(poses, -distances, observed, _NMS_DISTANCE, count)


def select_distinct_poses(
    poses: torch.Tensor, scores: torch.Tensor, points: torch.Tensor, distance: float, count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Greedy NMS of `poses` (B, K, 4, 4) by the displacement of the first few `points` (B, N, 3).

    Return (B, count, 4, 4) poses, best first, and (B, count) whether each is distinct and has a finite score.
    """
    positions, selected = apply_poses(poses, points[:, None, :_CONTROL_POINT_COUNT]), []
    for _ in range(count):
        best = scores.max(dim=1, keepdim=True)
        displacements = (positions - positions.take_along_dim(best.indices[..., None, None], dim=1)).norm(dim=-1)
        scores = scores.masked_fill(displacements.amax(dim=-1) <= distance, -torch.inf)
        selected.append(best)
    best_scores, indices = (torch.cat(column, dim=1) for column in zip(*selected, strict=True))
    return poses.take_along_dim(indices[..., None, None], dim=1), best_scores > -torch.inf
