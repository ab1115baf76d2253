"""WALDO's matching network: the feature head, the two tokens, and the coarse and dense stages.

A stage takes a batch of cloud pairs of one size, and gives an Assignment's logits after each of its blocks.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from waldo_ros.features.pretrained import get_fast_dtype
from waldo_ros.matching.assignment import Assignment
from waldo_ros.matching.blocks import (
    GeometricTransformer,
    SparseToDensePointTransformer,
    create_zero_initialized_linear,
)
from waldo_ros.matching.clouds import Points
from waldo_ros.matching.pair_geometry import compute_consensus, compute_pair_geometry
from waldo_ros.matching.positional_encoding import SetAbstraction, compute_neighbor_offsets

BLOCK_COUNT = 3
TEMPERATURE = 0.1
_REFERENCE_POINT_COUNT = 256
_INITIAL_MATCH_RADIUS = 0.12  # model radii: before training, how far apart a dense match may be
_GAIN_SCALE = 10  # a gain is stored divided by this, so that it can move far in few steps


class Shape(NamedTuple):
    backbone_width: int
    width: int = 128
    principal_axes: int = 512
    sparse_points: int = 48


class FeatureHead(nn.Module):
    """One linear layer, learned within the principal axes of the features, where it starts as their whitening."""

    mean: torch.Tensor
    axes: torch.Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape.backbone_width))
        self.register_buffer("axes", torch.eye(shape.backbone_width, shape.principal_axes))
        self.projection = nn.Parameter(torch.eye(shape.principal_axes, shape.width))

    def whiten(self, features: torch.Tensor) -> None:
        variances, axes = torch.linalg.eigh(torch.cov(features.T.double()))
        variances, axes = variances.flip(0)[: len(self.projection)], axes.flip(1)[:, : len(self.projection)]
        self.mean.copy_(features.mean(dim=0))
        self.axes.copy_(axes / (variances + variances[self.projection.shape[1] - 1]).sqrt())

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        dtype = get_fast_dtype(self.mean.device)
        centered = features.to(self.mean.device, dtype) - self.mean.to(dtype)
        return (centered @ (self.axes.to(dtype) @ self.projection.to(dtype))).float()


class CoarseStage(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.randn(2, shape.width))  # background, then occlusion
        self.blocks = nn.ModuleList(GeometricTransformer(shape.width) for _ in range(BLOCK_COUNT))
        self.consensus_projections = nn.ModuleList(
            create_zero_initialized_linear(4, shape.width) for _ in range(BLOCK_COUNT)
        )
        self.consensus_gain = nn.Parameter(torch.zeros(BLOCK_COUNT))

    def forward(self, observed: Points, model: Points) -> list[torch.Tensor]:
        """Each cloud is in its own frame."""
        both, pairs = _concatenate_clouds(observed, model), len(observed.positions)
        invariants, embedding = compute_pair_geometry(both.positions, both.normals)
        x = _prepend_tokens(both.features, self.tokens)
        outputs = [_compute_similarity(x.detach())]
        for block, consensus_projection, gain in zip(
            self.blocks, self.consensus_projections, self.consensus_gain, strict=True
        ):
            agreement = compute_consensus(
                invariants[:pairs], invariants[pairs:], Assignment(outputs[-1].detach()).matches
            )
            best = torch.cat([agreement.amax(dim=2), agreement.amax(dim=1)])
            statistics = [best, best.mean(dim=1, keepdim=True), best.amax(dim=1, keepdim=True)]
            side = (torch.arange(2 * pairs, device=x.device) >= pairs).to(best)[:, None]
            x = x + functional.pad(
                consensus_projection(torch.stack(torch.broadcast_tensors(*statistics, side), dim=-1)), (0, 0, 1, 0)
            )
            with _create_autocast(x):
                x = block(x, embedding, 2 * agreement - 2)
            outputs.append(_compute_similarity(x) + functional.pad(_GAIN_SCALE * gain * (agreement - 1), (1, 0, 1, 0)))
        return outputs[1:]


class DenseInput(NamedTuple):
    """What the dense stage needs that no hypothesis changes."""

    observed: Points
    model: Points
    offsets: torch.Tensor
    embedding: torch.Tensor


class DenseStage(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.sparse_points = shape.sparse_points
        self.tokens = nn.Parameter(torch.randn(2, shape.width))
        self.positional_encoding = SetAbstraction(shape.width)
        self.blocks = nn.ModuleList(SparseToDensePointTransformer(shape.width) for _ in range(BLOCK_COUNT))
        self.gains = nn.Parameter(torch.zeros(BLOCK_COUNT, 2))  # of proximity, and of agreeing normals

    def prepare(self, observed: Points, model: Points, whole_observed: Points, whole_model: Points) -> DenseInput:
        """Take the dense samples, and the clouds that they were drawn from."""
        sides = (observed, whole_observed), (model, whole_model)
        offsets = torch.cat([compute_neighbor_offsets(drawn.positions, whole.positions) for drawn, whole in sides])
        sparse = _concatenate_clouds(observed, model).take_first(self.sparse_points)
        return DenseInput(observed, model, offsets, compute_pair_geometry(sparse.positions, sparse.normals)[1])

    def forward(
        self, inputs: DenseInput, model_from_observed: torch.Tensor, last: int = BLOCK_COUNT
    ) -> list[torch.Tensor]:
        """Return the logits of the `last` blocks. Each pair of clouds has equally many consecutive poses."""
        return list(self._iterate_logits(inputs, model_from_observed, last))

    def _iterate_logits(self, inputs: DenseInput, pose: torch.Tensor, last: int) -> Iterator[torch.Tensor]:
        pairs, copies = len(pose), len(pose) // len(inputs.model.positions)
        observed, model = (Points(*(_repeat_rows(column, copies) for column in side)) for side in inputs[:2])
        observed = observed.transform(pose)
        offsets, embedding = (_repeat_rows(part, copies) for part in inputs[2:])
        rotated_offsets = (offsets[:pairs].flatten(1, 3) @ pose[:, :3, :3].mT).view_as(offsets[:pairs])
        both, sparse_rows = _concatenate_clouds(observed, model), slice(embedding.shape[1] - 1)
        affinity = 2 - torch.cdist(observed.positions[:, sparse_rows], model.positions[:, sparse_rows]).square() / 0.1
        with _create_autocast(pose):
            code = self.positional_encoding(both.positions, both.normals, torch.cat([rotated_offsets, offsets[pairs:]]))
        x = _prepend_tokens(both.features + code, self.tokens)
        for k, (block, gains) in enumerate(zip(self.blocks, self.gains, strict=True)):
            with _create_autocast(x):
                x = block(x, embedding, affinity)
            if k >= BLOCK_COUNT - last:
                yield _compute_similarity(x, _compute_proximity_features(observed, model, _GAIN_SCALE * gains))


class Network(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.head, self.coarse, self.dense = FeatureHead(shape), CoarseStage(shape), DenseStage(shape)


def _create_autocast(reference: torch.Tensor) -> torch.autocast:
    """The weight cache is off, because a CUDA graph allows none."""
    enabled = get_fast_dtype(reference.device) == torch.bfloat16
    return torch.autocast(reference.device.type, torch.bfloat16, enabled, cache_enabled=False)


def _repeat_rows(tensor: torch.Tensor, count: int) -> torch.Tensor:
    return tensor[:, None].expand(-1, count, *tensor.shape[1:]).flatten(0, 1)


def _concatenate_clouds(observed: Points, model: Points) -> Points:
    return Points(*map(torch.cat, zip(observed, model, strict=True)))


def _prepend_tokens(features: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return torch.cat([_repeat_rows(tokens, len(features) // 2)[:, None], features], dim=1)


def _compute_proximity_features(observed: Points, model: Points, gains: torch.Tensor) -> torch.Tensor:
    """Vectors whose products across the clouds are a log Gaussian of distance, plus a reward for agreeing normals.

    The last term keeps the tokens' fraction of a softmax the same however many points there are.
    """
    a, b = (side.positions * gains[0].exp() / _INITIAL_MATCH_RADIUS for side in (observed, model))
    ones, log_density = torch.ones_like(a[..., :1]), math.log(a.shape[1] / _REFERENCE_POINT_COUNT)
    left = [a, gains[1] * observed.normals, -a.square().sum(dim=-1, keepdim=True) / 2, ones]
    right = [b, model.normals, ones, -b.square().sum(dim=-1, keepdim=True) / 2 - log_density]
    return functional.pad(torch.cat([torch.cat(left, dim=-1), torch.cat(right, dim=-1)]), (0, 0, 1, 0))


def _compute_similarity(x: torch.Tensor, extra: torch.Tensor | None = None) -> torch.Tensor:
    vectors = functional.normalize(x.float(), dim=-1) * TEMPERATURE**-0.5
    observed, model = (vectors if extra is None else torch.cat([vectors, extra], dim=-1)).chunk(2)
    return observed @ model.mT
