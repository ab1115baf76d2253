"""The dense stage's positional encoding: set abstraction at two scales, in the model's frame."""

import torch
from torch import nn
from torch.nn import functional

from waldo_ros.batching import get_constant
from waldo_ros.matching.blocks import create_zero_initialized_linear

_RADII = (0.1, 0.2)  # model radii
_NEIGHBOR_COUNT = 6
_SOURCE_POINTS = 512  # neighbors come from this many points, so that the encoding is independent of density
_CHANNELS = 32
_FREQUENCIES = (1.5, 3.0, 6.0, 12.0)


def compute_neighbor_offsets(positions: torch.Tensor, cloud: torch.Tensor) -> torch.Tensor:
    """Return (B, N, scales, neighbors, 3) ball-query offsets from `positions` to `cloud`, divided by the radius."""
    source = cloud[:, :_SOURCE_POINTS]
    distances, offsets = torch.cdist(positions, source), []
    neighbor_ranks = torch.arange(1, _NEIGHBOR_COUNT + 1, device=source.device, dtype=torch.int16).repeat(
        *positions.shape[:2], 1
    )
    for radius in _RADII:
        indices = torch.searchsorted((distances < radius).cumsum(dim=-1, dtype=torch.int16), neighbor_ranks)
        neighbors = source.take_along_dim(indices.clamp_max(source.shape[1] - 1).flatten(1)[..., None], dim=1)
        offset = (neighbors.unflatten(1, indices.shape[1:]) - positions[:, :, None]) / radius
        offsets.append(offset * (indices < source.shape[1])[..., None])
    return torch.stack(offsets, dim=2)


class SetAbstraction(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale_encoders = nn.ModuleList(nn.Linear(3, _CHANNELS) for _ in _RADII)
        self.projection = nn.Linear(len(_RADII) * _CHANNELS + 6 * len(_FREQUENCIES) + 3, width)
        self.output_projection = create_zero_initialized_linear(width, width)

    def forward(self, positions: torch.Tensor, normals: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        pooled = [layer(offsets[:, :, k]).amax(dim=2).relu() for k, layer in enumerate(self.scale_encoders)]
        phases = (positions[..., None] * get_constant(_FREQUENCIES, positions.device)).flatten(2)
        return self.output_projection(
            functional.relu(self.projection(torch.cat([*pooled, phases.sin(), phases.cos(), normals], dim=-1)))
        )
