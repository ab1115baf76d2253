"""A training run's whole state, in one safetensors file."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from waldo_ros.errors import InputError, first_line
from waldo_ros.matching.weights import FORMAT_VERSION, migrate_tensor_keys
from waldo_ros.storage import write_atomically


def write_checkpoint(
    path: Path, network: torch.nn.Module, optimizers: Sequence[torch.optim.Optimizer], progress: dict[str, Any]
) -> None:
    tensors = dict(network.state_dict())
    for optimizer_index, optimizer in enumerate(optimizers):
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"{optimizer_index}/{index}/{name}": value for name, value in state.items()}
    metadata = {"run": json.dumps(progress), "format": str(FORMAT_VERSION)}
    write_atomically(path, save({name: value.contiguous() for name, value in tensors.items()}, metadata))


def read_checkpoint(
    path: Path, network: torch.nn.Module, optimizers: Sequence[torch.optim.Optimizer]
) -> dict[str, Any]:
    """Restore `network` and `optimizers` from `path`, and return the progress."""
    states = [optimizer.state_dict() for optimizer in optimizers]
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        # Format 1 checkpoints have no "format" entry.
        tensors = migrate_tensor_keys(tensors, int(metadata.get("format", 1)))
        network.load_state_dict({key: tensor for key, tensor in tensors.items() if "/" not in key})
        # Optimizer state is keyed by parameter index, so the network's parameter order is part of the format.
        for key in tensors.keys() - network.state_dict().keys():
            optimizer_index, index, name = key.split("/")
            states[int(optimizer_index)]["state"].setdefault(int(index), {})[name] = tensors[key].clone()
        progress: dict[str, Any] = json.loads(metadata["run"])
    except (SafetensorError, RuntimeError) as error:
        raise InputError(f"cannot resume from {path} ({first_line(error)}): is it of another width?") from error
    except ValueError as error:
        raise InputError(f"cannot resume from {path}: {first_line(error)}") from error
    for optimizer, state in zip(optimizers, states, strict=True):
        optimizer.load_state_dict(state)
    return progress
