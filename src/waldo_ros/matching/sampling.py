"""WALDO's dynamic non-uniform sampling: spend the dense points where the coarse stage expects correspondences."""

import torch

_NEIGHBOR_COUNT = 3
_MIN_WEIGHT = 0.02  # the coarse stage may be wrong, so no point is ruled out


def sample_dense_points(
    clouds: torch.Tensor, coarse: torch.Tensor, weights: torch.Tensor, count: int, uniforms: torch.Tensor
) -> torch.Tensor:
    """Return (B, count) distinct indices into `clouds` (B, N, 3), favoring `coarse` points of high `weights`."""
    distances, nearest = torch.cdist(clouds, coarse).topk(min(_NEIGHBOR_COUNT, coarse.shape[1]), largest=False)
    proximity = 1 / (distances + 1e-6)
    interpolated = (weights[:, None].take_along_dim(nearest, dim=2) * proximity).sum(dim=2) / proximity.sum(dim=2)
    return sample_without_replacement(interpolated + _MIN_WEIGHT, count, uniforms)


def sample_without_replacement(weights: torch.Tensor, count: int, uniforms: torch.Tensor) -> torch.Tensor:
    """Return (..., count) indices drawn in proportion to `weights` (..., N), by Gumbel top-k.

    `uniforms` are in 0..1.
    """
    return (weights / -uniforms.log()).topk(count).indices
