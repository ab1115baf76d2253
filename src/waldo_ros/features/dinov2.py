"""DINOv2's vision transformer (Oquab et al. 2024), for inference, on checkpoints in the format of transformers.

Importing transformers for its own implementation would take as long as all the other imports together.
"""

import hashlib
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from waldo_ros.errors import ModelError
from waldo_ros.features.pretrained import get_fast_dtype, normalize_images, read_checkpoint

PATCH_SIZE = 14
Affine = tuple[torch.Tensor, torch.Tensor]  # weight and bias


class _Block(NamedTuple):
    attention_norm: Affine
    query_key_value: Affine
    attention_output: Affine  # with its layer scale folded in
    mlp_norm: Affine
    mlp_input: Affine
    mlp_output: Affine  # with its layer scale folded in


class Dinov2:
    """Tokens are (B, `prefix_size` + patches, `width`): the class token, any registers, and the patches row by row."""

    def __init__(self, name: str, device: torch.device, setting: str) -> None:
        """`setting` is the setting to name in error messages."""
        config, weights = read_checkpoint(name, setting, "dinov2")
        self.device, self._dtype = device, get_fast_dtype(device)
        samples = (weights[key].flatten()[:64].float().numpy().tobytes() for key in sorted(weights))
        self.fingerprint = hashlib.sha256(b"".join(samples)).hexdigest()
        try:
            self._load_weights(config, weights)
        except KeyError as error:
            raise ModelError(f"the {setting} {name!r} lacks some of its weights, such as {error.args[0]}") from error
        # Never evicted, because a CUDA graph keeps their addresses.
        self._get_position_embeddings = cache(self._interpolate_position_embeddings)

    def embed_images(self, images: torch.Tensor) -> torch.Tensor:
        """Return the tokens of (B, H, W, 3) uint8 RGB `images`, whose sides are multiples of PATCH_SIZE."""
        patches = functional.conv2d(normalize_images(images).to(self._dtype), *self._projection, stride=PATCH_SIZE)
        tokens = patches.flatten(2).mT + self._get_position_embeddings(*patches.shape[2:])
        return torch.cat([self._prefix.expand(len(images), -1, -1), tokens], dim=1)

    def run_blocks(self, tokens: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yield the tokens after each block."""
        for block in self._blocks:
            projected = functional.linear(self._normalize(tokens, block.attention_norm), *block.query_key_value)
            query, key, value = projected.unflatten(-1, (3, self._head_count, -1)).permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
            tokens = functional.linear(attended, *block.attention_output).add_(tokens)
            hidden = self._activate(functional.linear(self._normalize(tokens, block.mlp_norm), *block.mlp_input))
            tokens = functional.linear(hidden, *block.mlp_output).add_(tokens)
            yield tokens

    def normalize_output(self, tokens: torch.Tensor) -> torch.Tensor:
        """Apply the layer normalization that follows the last block."""
        return self._normalize(tokens, self._output_norm)

    def _load_weights(self, config: dict[str, Any], weights: dict[str, torch.Tensor]) -> None:
        def load_affine(*names: str, scale: str = "") -> Affine:
            weight, bias = (torch.cat([weights[f"{name}.{part}"] for name in names]) for part in ("weight", "bias"))
            if scale:
                weight, bias = weight * weights[scale][:, None], bias * weights[scale]
            return weight.to(self.device, self._dtype), bias.to(self.device, self._dtype)

        self._head_count, self._epsilon = config["num_attention_heads"], config["layer_norm_eps"]
        self._is_gated = config["use_swiglu_ffn"]
        mlp_input, mlp_output = ("weights_in", "weights_out") if self._is_gated else ("fc1", "fc2")
        self._blocks = [
            _Block(
                load_affine(f"{block}.norm1"),
                load_affine(*(f"{block}.attention.attention.{part}" for part in ("query", "key", "value"))),
                load_affine(f"{block}.attention.output.dense", scale=f"{block}.layer_scale1.lambda1"),
                load_affine(f"{block}.norm2"),
                load_affine(f"{block}.mlp.{mlp_input}"),
                load_affine(f"{block}.mlp.{mlp_output}", scale=f"{block}.layer_scale2.lambda1"),
            )
            for block in (f"encoder.layer.{index}" for index in range(config["num_hidden_layers"]))
        ]
        self._projection, self._output_norm = map(load_affine, ("embeddings.patch_embeddings.projection", "layernorm"))
        positions = weights["embeddings.position_embeddings"].float()
        registers = weights.get("embeddings.register_tokens", positions[:, :0])
        prefix = torch.cat([weights["embeddings.cls_token"] + positions[:, :1], registers], dim=1)
        self._prefix = prefix.to(self.device, self._dtype)
        self._position_grid = positions[:, 1:].mT.unflatten(2, (round((positions.shape[1] - 1) ** 0.5), -1))
        self.block_count, (self.prefix_size, self.width) = len(self._blocks), prefix.shape[1:]

    def _interpolate_position_embeddings(self, rows: int, columns: int) -> torch.Tensor:
        # The models with registers were trained with antialiasing, and the others without.
        grid = functional.interpolate(
            self._position_grid, (rows, columns), mode="bicubic", antialias=self.prefix_size > 1
        )
        return grid.flatten(2).mT.contiguous().to(self.device, self._dtype)

    def _normalize(self, tokens: torch.Tensor, parameters: Affine) -> torch.Tensor:
        return functional.layer_norm(tokens, (self.width,), *parameters, self._epsilon)

    def _activate(self, hidden: torch.Tensor) -> torch.Tensor:
        if not self._is_gated:
            return functional.gelu(hidden)
        gate, value = hidden.chunk(2, dim=-1)
        return functional.silu(gate) * value
