"""WALDO's transformer blocks. Each is initialized to the identity, so an untrained network matches frozen features.

A batch holds the observed clouds, then their model clouds. Point 0 of each cloud is its dustbin token.
"""

import torch
from torch import nn
from torch.nn import functional

from waldo_ros.matching.pair_geometry import EMBEDDING_CHANNELS

HEAD_COUNT = 4


def create_zero_initialized_linear(in_features: int, out_features: int) -> nn.Linear:
    layer = nn.Linear(in_features, out_features)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _apply_layer_norm(x: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(x, x.shape[-1:])


def _split_heads(x: torch.Tensor) -> torch.Tensor:
    return x.unflatten(-1, (HEAD_COUNT, -1)).transpose(1, 2)


def _compute_attention_scores(query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    """Return the scaled dot products. With so few keys, fused attention trains several times slower on a CPU."""
    return _split_heads(query * (query.shape[-1] / HEAD_COUNT) ** -0.5) @ _split_heads(key).mT


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.input_projection, self.output_projection = (
            nn.Linear(width, 2 * width),
            create_zero_initialized_linear(2 * width, width),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.output_projection(self.input_projection(_apply_layer_norm(x)).relu())


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key_value = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.output_projection = create_zero_initialized_linear(width, width)

    def forward(self, x: torch.Tensor, source: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        query, (key, value) = (
            self.query(_apply_layer_norm(x)),
            self.key_value(_apply_layer_norm(source)).chunk(2, dim=-1),
        )
        scores = _compute_attention_scores(query, key)
        attention_output = (scores if bias is None else scores + bias[:, None].to(scores)).softmax(
            dim=-1
        ) @ _split_heads(value)
        return x + self.output_projection(attention_output.transpose(1, 2).flatten(2))


class GeometricSelfAttention(nn.Module):
    """Self-attention biased by the pairwise embedding, whose attention-weighted sum is appended to the values."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.input_projection = nn.Linear(width, 3 * width + HEAD_COUNT * EMBEDDING_CHANNELS)
        self.output_projection = create_zero_initialized_linear(width + HEAD_COUNT * EMBEDDING_CHANNELS, width)

    def forward(self, x: torch.Tensor, embedding: torch.Tensor) -> torch.Tensor:
        width = x.shape[-1]
        query, key, value, geometry_query = self.input_projection(_apply_layer_norm(x)).split(
            [width] * 3 + [HEAD_COUNT * EMBEDDING_CHANNELS], dim=-1
        )
        geometry_scores = geometry_query.unflatten(-1, (HEAD_COUNT, -1)) @ embedding
        attention = (_compute_attention_scores(query, key) + geometry_scores.transpose(1, 2)).softmax(dim=-1)
        attention_output, geometry_output = (
            (attention @ _split_heads(value)).transpose(1, 2),
            attention.transpose(1, 2) @ embedding.mT,
        )
        return x + self.output_projection(torch.cat([attention_output.flatten(2), geometry_output.flatten(2)], dim=-1))


class GeometricTransformer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.self_attention, self.cross_attention, self.feed_forward = (
            GeometricSelfAttention(width),
            Attention(width),
            FeedForward(width),
        )

    def forward(self, x: torch.Tensor, embedding: torch.Tensor, affinity: torch.Tensor) -> torch.Tensor:
        """`affinity`, (pairs, observed, model) without the tokens, biases the attention across the clouds."""
        x = self.self_attention(x, embedding)
        bias = functional.pad(torch.cat([affinity, affinity.mT]), (1, 0, 1, 0))
        return self.feed_forward(self.cross_attention(x, x.roll(len(affinity), dims=0), bias))


class SparseToDensePointTransformer(nn.Module):
    """Runs the geometric transformer on a sparse prefix of the points; the remaining points attend to that prefix."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.sparse_transformer, self.sparse_to_dense_attention, self.feed_forward = (
            GeometricTransformer(width),
            Attention(width),
            FeedForward(width),
        )

    def forward(self, x: torch.Tensor, embedding: torch.Tensor, affinity: torch.Tensor) -> torch.Tensor:
        sparse = self.sparse_transformer(x[:, : embedding.shape[1]], embedding, affinity)
        return torch.cat(
            [sparse, self.feed_forward(self.sparse_to_dense_attention(x[:, embedding.shape[1] :], sparse))], dim=1
        )
