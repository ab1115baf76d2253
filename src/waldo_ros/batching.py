"""Batched execution on a device: CUDA graphs for fixed shapes, and smaller batches when GPU memory runs out."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from waldo_ros.errors import ModelError
from waldo_ros.kernels.launch import get_kernel_device

Tensors = tuple[torch.Tensor, ...]
_MAX_GRAPHS = 4


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensors
    outputs: Tensors


class GraphedFunction:
    """Replays a function of tensors as a CUDA graph, from the second time that it gets the same shapes and options.

    The function must neither read from the device nor upload to it. On other devices it is just called.
    """

    def __init__(self, function: Callable[..., Sequence[torch.Tensor]]) -> None:
        self._function, self._lock = function, threading.Lock()
        self._graphs: OrderedDict[Hashable, _Graph | None] = OrderedDict()

    def __call__(self, *inputs: torch.Tensor, **options: Hashable) -> Tensors:
        if not supports_graphs(inputs[0].device):
            return tuple(self._function(*inputs, **options))
        key = inputs[0].device, *((tensor.shape, tensor.dtype) for tensor in inputs), *options.items()
        with self._lock, torch.cuda.device(inputs[0].device):
            if key not in self._graphs:
                outputs = tuple(self._function(*inputs, **options))
                self._graphs[key] = None
                if len(self._graphs) > _MAX_GRAPHS:
                    self._graphs.popitem(last=False)
                return outputs
            self._graphs[key] = captured = self._graphs[key] or self._capture(inputs, options)
            self._graphs.move_to_end(key)
            for static_input, tensor in zip(captured.inputs, inputs, strict=True):
                static_input.copy_(tensor)
            captured.graph.replay()
            return tuple(output.clone() for output in captured.outputs)

    def clear(self) -> None:
        self._graphs.clear()

    def _capture(self, inputs: Tensors, options: dict[str, Any]) -> _Graph:
        graph, inputs = torch.cuda.CUDAGraph(), tuple(tensor.clone() for tensor in inputs)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            outputs = tuple(self._function(*inputs, **options))
        return _Graph(graph, inputs, outputs)


class BatchedFunction:
    """Applies a function to batches of the rows of its inputs. Running out of GPU memory halves `batch_size` for good.

    With `graphed`, a GPU's batches are padded to `batch_size`, so that one CUDA graph serves them all.
    """

    def __init__(self, function: Callable[..., Sequence[torch.Tensor]], batch_size: int, *, graphed: bool) -> None:
        self.batch_size, self._function = batch_size, function
        self._graphs = GraphedFunction(function) if graphed else None

    def __call__(self, *inputs: torch.Tensor) -> Tensors:
        while True:
            try:
                batches = zip(*(tensor.split(self.batch_size) for tensor in inputs), strict=True)
                outputs = zip(*map(self._apply, batches), strict=True)
                return tuple(torch.cat(parts) if len(parts) > 1 else parts[0] for parts in outputs)
            except torch.cuda.OutOfMemoryError as error:
                if min(self.batch_size, len(inputs[0])) == 1 and (self.batch_size == 1 or not self._graphs):
                    raise ModelError("the GPU is out of memory: lower max_patches, or set device to cpu") from error
            # Outside the handler, the failed call's tensors have been freed.
            self.batch_size = max((self.batch_size if self._graphs else min(self.batch_size, len(inputs[0]))) // 2, 1)
            if self._graphs:
                self._graphs.clear()

    def _apply(self, batch: Tensors) -> Sequence[torch.Tensor]:
        count = len(batch[0])
        if not (self._graphs and supports_graphs(batch[0].device)):
            return self._function(*batch)
        if count < self.batch_size:
            rows = torch.arange(self.batch_size, device=batch[0].device) % count
            batch = tuple(tensor[rows] for tensor in batch)
        return [output[:count] for output in self._graphs(*batch)]


def supports_graphs(device: torch.device) -> bool:
    return device.type == "cuda" and get_kernel_device(device).type == "cuda"


@cache
def get_constant(values: tuple[Any, ...], device: torch.device) -> torch.Tensor:
    """Return `values` as a float32 tensor that is uploaded only once, which a CUDA graph requires."""
    return torch.tensor(values, dtype=torch.float32).to(device)
