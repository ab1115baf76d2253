"""The properties of point pairs in a cloud that are invariant under rigid motion."""

import torch
from torch.nn import functional

from waldo_ros.batching import get_constant
from waldo_ros.features.pretrained import get_fast_dtype

EMBEDDING_CHANNELS = 16
_FREQUENCIES = (1.25, 2.5, 5.0, 10.0)  # radians in a model radius
_ANGLE_NEIGHBORS = 3
_ANCHOR_COUNT = 48
_TOLERANCES = (0.3, 0.9, 0.9, 0.9, 0.9)  # of the five invariants: pairs that differ by this much do not agree at all
_CONSENSUS_FLOOR = 0.02


def compute_pair_geometry(positions: torch.Tensor, normals: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """From (B, N, 3), return the invariants (B, N, 5, N) and the geometric embedding (B, 1 + N, channels, 1 + N).

    The invariants are distance, the three cosines of a point pair feature, and a handedness that a mirror flips.
    The embedding's first row and column are the token's, which has no position.
    """
    (cloud_count, count), dtype = positions.shape[:2], get_fast_dtype(positions.device)
    invariants = positions.new_empty(cloud_count, count, 5, count)
    embedding = positions.new_zeros(cloud_count, 1 + count, EMBEDDING_CHANNELS, 1 + count, dtype=dtype)
    columns = (
        tensor.split(_get_chunk_size(positions)) for tensor in (positions, normals, invariants, embedding[:, 1:, :, 1:])
    )
    for chunk in zip(*columns, strict=True):
        _write_pair_geometry(*chunk)
    return invariants, embedding


def compute_consensus(observed: torch.Tensor, model: torch.Tensor, matches: torch.Tensor) -> torch.Tensor:
    """Return (B, observed, model): the log of how well each pair agrees, under one rigid motion, with the best matches.

    `observed` and `model` are each side's invariants. The result is 0 for no agreement, and about 4 for full agreement.
    """
    confidences, partners = matches.max(dim=-1)
    confidences, anchors = confidences.topk(min(_ANCHOR_COUNT, confidences.shape[-1]))
    dtype, tolerances = get_fast_dtype(matches.device), get_constant(_TOLERANCES, matches.device)[:, None]
    weights, clouds = (
        functional.normalize(confidences.sqrt(), p=1, dim=-1).to(dtype),
        torch.arange(len(matches), device=matches.device)[:, None],
    )

    def split_terms(invariants: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The square comes in two parts, because half precision would lose what remains after cancellation."""
        values = (invariants / tolerances).to(dtype)
        square = values.float().square().sum(dim=2, keepdim=True) - 0.5
        return values, -torch.cat([square.to(dtype), (square - square.to(dtype)).to(dtype)], dim=2)

    observed_values, observed_squares = split_terms(observed[clouds, anchors])
    model_values, model_squares = split_terms(model[clouds, partners.gather(1, anchors)])
    # 1 - |observed - model|², as one product.
    left = torch.cat([2 * observed_values, observed_squares, torch.ones_like(observed_squares)], dim=2)
    right = torch.cat([model_values, torch.ones_like(model_squares), model_squares], dim=2)
    chunks = zip(*(tensor.split(_get_chunk_size(matches)) for tensor in (weights, left, right)), strict=True)
    votes = [weight[:, None] @ (first.mT @ second).relu_().square_().flatten(2) for weight, first, second in chunks]
    return torch.cat(votes).view_as(matches).float().div_(_CONSENSUS_FLOOR).log1p_()


def _get_chunk_size(batch: torch.Tensor) -> int:
    """One cloud at a time stays in a CPU's cache."""
    return 1 if batch.is_cpu else len(batch)


def _write_pair_geometry(
    points: torch.Tensor, normals: torch.Tensor, invariants: torch.Tensor, embedding: torch.Tensor
) -> None:
    offsets, normal_rows = points.mT.contiguous()[:, None] - points[..., None], normals.mT.contiguous()
    distances = offsets.square().sum(dim=2, keepdim=True).sqrt()
    directions = offsets / (distances + 0.05)  # near points give no reliable direction
    moments = torch.linalg.cross(normals, points)
    invariants[:, :, :1] = distances
    invariants[:, :, 1] = (normals[..., None] * directions).sum(dim=2)
    invariants[:, :, 2] = (normal_rows[:, None] * directions).sum(dim=2)
    invariants[:, :, 3] = normals @ normal_rows
    invariants[:, :, 4] = (normals @ moments.mT + moments @ normal_rows) / (distances[:, :, 0] + 0.05)

    nearest = distances.topk(_ANGLE_NEIGHBORS + 1, largest=False).indices[..., 1:]
    cosines = functional.normalize(offsets.gather(3, nearest.expand(-1, -1, 3, -1)), dim=2).mT @ directions
    phases = distances * get_constant(_FREQUENCIES, points.device)[:, None]
    embedding[:, :, :4], embedding[:, :, 4:8] = phases.sin(), phases.cos()
    embedding[:, :, 8], embedding[:, :, 9] = cosines.amax(dim=2), 2 * cosines.square().mean(dim=2) - 1
    embedding[:, :, 10:14], embedding[:, :, 14:] = invariants[:, :, 1:], invariants[:, :, 1:3].square()
