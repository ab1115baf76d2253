"""The processes of one training run: a single one, or those that torchrun started."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import distributed

from waldo_ros.features.pretrained import select_device
from waldo_ros.geometry.arrays import Array

Item = TypeVar("Item")


class ProcessGroup(NamedTuple):
    device: torch.device
    rank: int = 0
    size: int = 1

    def get_local_shard(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.size]

    def all_reduce_sum(self, local_values: ArrayLike) -> Array:
        """Return the sum of `local_values` over all processes. Blocks until all of them have called it."""
        values = torch.tensor(np.asarray(local_values, float), device=self.device)
        if self.size > 1:
            distributed.all_reduce(values)
        return values.cpu().numpy()


@contextmanager
def join_process_group(device_name: str) -> Iterator[ProcessGroup]:
    device = select_device(device_name)
    if not distributed.is_torchelastic_launched():
        yield ProcessGroup(device)
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=2))
    try:
        yield ProcessGroup(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
