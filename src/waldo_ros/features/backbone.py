"""Frozen DINOv2: patch features from four evenly spaced blocks (3, 6, 9 and 12 of twelve), concatenated."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from waldo_ros.batching import BatchedFunction, get_constant
from waldo_ros.features.dinov2 import PATCH_SIZE, Dinov2

LAYER_COUNT = 4
_MAX_BATCH_SIZE = 64
# Not cuDNN's, which plans for 50 ms in each new thread and for each new shape.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_attention_lock = threading.Lock()


class Backbone:
    """Images are (B, H, W, 3) uint8 RGB, with sides that are multiples of PATCH_SIZE."""

    def __init__(self, name: str, device: torch.device, setting: str = "backbone") -> None:
        self._model = Dinov2(name, device, setting)
        self.fingerprint, self.device, self.width = self._model.fingerprint, device, LAYER_COUNT * self._model.width
        self._batched_patches = BatchedFunction(lambda images: [self.forward(images)], _MAX_BATCH_SIZE, graphed=False)
        self._batched_tokens = BatchedFunction(self._compute_last_tokens, _MAX_BATCH_SIZE, graphed=False)
        self._graphed_patches = BatchedFunction(lambda images: [self.forward(images)], 1, graphed=True)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Return (B, H / PATCH_SIZE, W / PATCH_SIZE, width) in one batch. `images` must be on the device."""
        step = self._model.block_count // LAYER_COUNT
        with _select_attention_backends(self.device):
            states = list(islice(self._model.run_blocks(self._model.embed_images(images)), step - 1, None, step))
        layers = torch.stack([state[:, self._model.prefix_size :] for state in states], dim=2).float()
        rows, columns = images.shape[1] // PATCH_SIZE, images.shape[2] // PATCH_SIZE
        return functional.layer_norm(layers, layers.shape[-1:]).reshape(len(images), rows, columns, -1)

    def compute_patch_features(self, images: torch.Tensor) -> torch.Tensor:
        """Return `forward` of `images`, in batches that fit the device's memory."""
        return self._batched_patches(images.to(self.device))[0]

    def compute_frame_features(self, image: torch.Tensor) -> torch.Tensor:
        """Return `forward` of one (H, W, 3) image of a stream whose size seldom changes."""
        return self._graphed_patches(image[None].to(self.device, non_blocking=True))[0][0]

    def compute_last_tokens(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return the last block's class token, and its patches row by row."""
        return self._batched_tokens(images.to(self.device))

    def _compute_last_tokens(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        with _select_attention_backends(self.device):
            (tokens,) = deque(self._model.run_blocks(self._model.embed_images(images)), maxlen=1)
        tokens = self._model.normalize_output(tokens).float()
        return tokens[:, 0], tokens[:, self._model.prefix_size :]


@contextmanager
def _select_attention_backends(device: torch.device) -> Iterator[None]:
    """The flags are process-wide, so without a lock, threads would restore them out of order."""
    if device.type != "cuda":
        yield
        return
    with _attention_lock, sdpa_kernel(_ATTENTION_BACKENDS):
        yield


def sample_features(grids: torch.Tensor, positions: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
    """Return (B, N, channels): the bilinear lookup in patch `grids` (B, rows, columns, channels), times `weights` (B,
    N).

    `positions` (B, N, 2) are x and y, from 0 to 1 between the image's outer edges.
    """
    # On a CPU, grid_sample processes each channel separately, and takes twice as long as summing four rows.
    count, rows, columns = grids.shape[:3]
    last = get_constant((columns - 1, rows - 1), grids.device)
    coordinates = torch.minimum((positions * (last + 1) - 0.5).clamp_min(0), last)[:, :, None]
    corners = coordinates.floor() + get_constant(((0, 0), (0, 1), (1, 0), (1, 1)), grids.device)
    x_weights, y_weights = (1 - (coordinates - corners).abs()).unbind(dim=-1)
    corner_weights = x_weights * y_weights * (1 if weights is None else weights[..., None])
    x, y = torch.minimum(corners, last).long().unbind(dim=-1)
    indices = (torch.arange(count, device=grids.device)[:, None, None] * rows + y) * columns + x
    sums = functional.embedding_bag(
        indices.flatten(0, 1), grids.flatten(0, 2), mode="sum", per_sample_weights=corner_weights.flatten(0, 1)
    )
    return sums.unflatten(0, positions.shape[:2])
