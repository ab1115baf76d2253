"""The parameters of a training run."""

from pathlib import Path
from typing import NamedTuple


class TrainingConfig(NamedTuple):
    mesh_directory: Path
    output_directory: Path
    cache_directory: Path
    initial_weights: Path | None
    step_count: int
    batch_size: int  # over all processes
    learning_rate: float
    width: int
    shard_count: int
    objects_per_shard: int
    augment: bool
    validate_every: int
    seed: int
