"""Compilation and launch of Warp kernels on torch tensors.

Every kernel has the same form. One thread block processes one work item at a time, and its lanes stride over that
item's elements. On a CPU a block has one lane, and each worker thread runs one block.
"""

import inspect
import logging
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import warp as wp
from numpy.typing import ArrayLike, DTypeLike
from rich.console import Console
from rich.progress import track

wp.config.log_level = max(wp.config.log_level, wp.LOG_WARNING)
# By default x86 reaches tile memory through one static pointer to a thread's stack, which concurrent launches
# overwrite.
wp.config.enable_tiles_in_stack_memory = None

CPU = torch.device("cpu")
MAX_CUDA_BLOCKS = 1 << 16
_SILENT_LOAD_SECONDS = 4.0

log = logging.getLogger(__name__)
_struct_tensors: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


@wp.struct
class Work:
    """A block's slot is `first + block index`. It processes items `slot`, `slot + stride`, ... below `count`."""

    first: int
    stride: int
    count: int


class KernelModule:
    """The kernels of one Python module, which are compiled together. `lane_count` is their block size on CUDA."""

    instances: list["KernelModule"] = []  # noqa: RUF012
    cpu_lane_count = 1

    def __init__(self, name: str, lane_count: int) -> None:
        self.name, self._lane_count = name, lane_count
        self.kernels: list[Kernel] = []
        self._loaded: set[tuple[torch.device, int]] = set()
        self._lock = threading.Lock()
        options = {"enable_backward": False, "max_unroll": 8, "block_dim": lane_count}
        wp.set_module_options(options, sys.modules[name])
        self.instances.append(self)

    def define(self, function: Callable[..., None]) -> "Kernel":
        return Kernel(self, function, serial_on_cpu=False)

    def define_serial(self, function: Callable[..., None]) -> "Kernel":
        """For a kernel whose work items share atomics: Warp's CPU atomics are not thread-safe."""
        return Kernel(self, function, serial_on_cpu=True)

    def load(self, device: torch.device) -> int:
        """Compile the module, or load it from Warp's cache. Return the block size on `device`."""
        lane_count = self._lane_count if device.type == "cuda" else self.cpu_lane_count
        if (device, lane_count) not in self._loaded:
            with self._lock:
                _initialize_warp()
                try:
                    wp.load_module(self.name, str(device), block_dim=lane_count)
                except Exception:  # Warp reports a damaged cache entry as a plain Exception
                    for directory in Path(wp.config.kernel_cache_dir).glob(f"wp_{self.name}_*"):
                        shutil.rmtree(directory, ignore_errors=True)
                    wp.load_module(self.name, str(device), block_dim=lane_count)
                self._loaded.add((device, lane_count))
        return lane_count

    def compile_for_cuda(self, architecture: int, output_directory: Path) -> None:
        """Compile for a compute capability such as 87. This needs no GPU."""
        _initialize_warp()
        wp.compile_aot_module(self.name, arch=architecture, module_dir=output_directory, use_ptx=False)


class Kernel:
    def __init__(self, module: KernelModule, function: Callable[..., None], serial_on_cpu: bool) -> None:
        self.name, self._module, self._serial_on_cpu = function.__name__, module, serial_on_cpu
        self._kernel, self._thread_commands = wp.kernel(function), threading.local()
        self.parameters = list(inspect.signature(function).parameters.values())[1:]
        module.kernels.append(self)

    def launch(
        self, device: torch.device, item_count: int, *arguments: Any, slot_count: int = 0, grain_size: int = 1
    ) -> None:
        """Run `item_count` work items. `arguments` follow the kernel's `Work` parameter; None is an empty array.

        `slot_count` is the number of rows of the kernel's scratch buffers, from `get_slot_count`.
        `grain_size` is the minimum number of items for each CPU thread.
        """
        if not item_count:
            return
        lane_count = self._module.load(device)
        inputs = [
            _as_array(value, parameter.annotation.dtype) if isinstance(value, torch.Tensor) else value
            for value, parameter in zip(arguments, self.parameters, strict=True)
        ]
        slot_count = slot_count or get_slot_count(device, item_count, MAX_CUDA_BLOCKS)
        if device.type == "cuda":
            stream = _wrap_stream(torch.cuda.current_stream(device))
            self._run(device, (slot_count, lane_count), [_make_work(0, slot_count, item_count), *inputs], stream)
            return
        single_threaded = self._serial_on_cpu or lane_count > 1
        thread_count = 1 if single_threaded else max(min(slot_count, item_count // grain_size), 1)

        def run_block(slot: int) -> None:
            self._run(CPU, (1, lane_count), [_make_work(slot, thread_count, item_count), *inputs], None)

        futures = [_get_thread_pool(os.getpid()).submit(run_block, slot) for slot in range(1, thread_count)]
        try:
            run_block(0)
        finally:
            for future in futures:
                future.result()

    def _run(self, device: torch.device, shape: tuple[int, int], inputs: list[Any], stream: Any) -> None:
        """Warp takes longer to pack arguments than a small kernel runs, so only those that changed are packed again."""
        key, commands = (device, shape[1]), vars(self._thread_commands).setdefault("commands", {})
        if key not in commands:
            command = wp.launch(self._kernel, shape, inputs, device=str(device), block_dim=shape[1], record_cmd=True)
        else:
            command, last_shape, last_inputs = commands.pop(key)
            if shape != last_shape:
                command.set_dim(shape)
            for index, value in enumerate(inputs):
                last = last_inputs[index]
                if value is not last and not (isinstance(value, (int, float)) and value == last):
                    command.set_param_at_index(index, value)
        commands[key] = command, shape, inputs
        command.launch(stream)


def get_slot_count(device: torch.device, item_count: int, max_cuda_blocks: int) -> int:
    """Return the number of blocks that run concurrently, each of which needs its own row of scratch memory."""
    return max(min(item_count, max_cuda_blocks if device.type == "cuda" else torch.get_num_threads()), 1)


def get_scratch(name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return uninitialized memory for one launch. A CPU thread reuses it, so that Warp need not wrap it again."""
    if device.type == "cpu":
        return _allocate_scratch(threading.get_ident(), name, shape, dtype)
    return torch.empty(shape, dtype=dtype, device=device)


@lru_cache(64)
def _allocate_scratch(thread_id: int, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype)


def pack_struct(struct_type: Any, **fields: Any) -> Any:
    """Return a Warp struct that refers to the given tensors and keeps them alive. Omitted arrays are empty."""
    instance = struct_type()
    set_fields(instance, struct_type, **fields)
    return instance


def set_fields(instance: Any, struct_type: Any, **fields: Any) -> None:
    _struct_tensors.setdefault(instance, {}).update(fields)
    for name, value in fields.items():
        field_type = struct_type.vars[name].type
        if isinstance(value, torch.Tensor):
            value = _as_array(value, field_type.dtype)
        setattr(instance, name, field_type(*value) if isinstance(value, tuple) else value)


def get_struct_fields(instance: Any) -> dict[str, Any]:
    """Return the values that `pack_struct` and `set_fields` were given."""
    return _struct_tensors[instance]


def create_records(struct_type: Any, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Return zeroed storage (*shape, words) for an array of structs whose fields are all 32 bits wide."""
    return torch.zeros((*shape, get_record_dtype(struct_type).itemsize // 4), device=device)


@cache
def get_record_dtype(struct_type: Any) -> np.dtype:
    return np.dtype(struct_type.numpy_dtype())


def to_tensor(array: ArrayLike, dtype: DTypeLike, device: torch.device = CPU) -> torch.Tensor:
    """Return a contiguous tensor, without waiting for the device. On a CPU it may share the array's memory."""
    return torch.from_numpy(np.require(array, dtype, ("C", "W"))).to(device, non_blocking=True)


@cache
def get_kernel_device(device: torch.device) -> torch.device:
    """Return the device on which kernels run when the networks run on `device`."""
    _initialize_warp()
    if device.type == "cuda" and wp.is_cuda_available():
        return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
    if device.type != "cpu":
        log.warning(
            "Warp cannot use %s (it needs a CUDA 13 driver): networks run there, and kernels on the CPU", device
        )
    return CPU


def load_kernels(device: torch.device) -> None:
    """Load all imported kernel modules, and show progress if they have to be compiled."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        futures = [pool.submit(module.load, device) for module in KernelModule.instances]
        compiling = bool(wait(futures, _SILENT_LOAD_SECONDS).not_done)
        if compiling:
            log.info("compiling kernels for %s; later runs load them from the cache", device)
        console = Console(stderr=True)
        for future in track(as_completed(futures), "Compiling", len(futures), console=console, disable=not compiling):
            future.result()


@contextmanager
def emulate_lanes(lane_count: int) -> Iterator[None]:
    """Run CPU blocks with `lane_count` cooperative lanes, as a GPU does. This is slow, and meant for tests."""
    wp.config.enable_cpu_blocks, KernelModule.cpu_lane_count = True, lane_count
    try:
        yield
    finally:
        wp.config.enable_cpu_blocks, KernelModule.cpu_lane_count = False, 1


def _as_array(tensor: torch.Tensor, dtype: Any) -> Any:
    return _wrap_memory(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device, dtype)


@lru_cache(8192)
def _wrap_memory(
    address: int,
    shape: torch.Size,
    strides: tuple[int, ...],
    scalar_type: torch.dtype,
    device: torch.device,
    dtype: Any,
) -> Any:
    """Return a Warp array that does not own its memory. Allocators reuse addresses, so most of these are cached."""
    if not shape.numel():
        return None
    # The trailing dimensions that make up one element must be contiguous.
    size, rank = scalar_type.itemsize, len(shape)
    while size < wp.types.type_size_in_bytes(dtype) and rank > 1 and strides[rank - 1] * scalar_type.itemsize == size:
        size, rank = size * shape[rank - 1], rank - 1
    if size != wp.types.type_size_in_bytes(dtype):
        raise ValueError(f"a {scalar_type} tensor of shape {tuple(shape)} and strides {strides} is no array of {dtype}")
    byte_strides = tuple(stride * scalar_type.itemsize for stride in strides[:rank])
    return wp.array(ptr=address, dtype=dtype, shape=tuple(shape[:rank]), strides=byte_strides, device=str(device))


_initialization_lock = threading.Lock()


@cache
def _initialize_warp() -> None:
    with _initialization_lock, _filter_driver_warning():
        try:
            wp.init()
        except OSError as error:
            log.warning("cannot write to the kernel cache (%s): each start will compile again", error.strerror)
            wp.config.kernel_cache_dir = tempfile.mkdtemp(prefix="waldo_kernels_")
            wp.init()


@contextmanager
def _filter_driver_warning() -> Iterator[None]:
    """Warp's native library writes to standard error when there is no NVIDIA driver, which is no fault here."""
    with tempfile.TemporaryFile() as capture:
        original = os.dup(2)
        os.dup2(capture.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
            capture.seek(0)
            os.write(2, b"".join(line for line in capture if b"NVIDIA CUDA driver" not in line))


@lru_cache(4096)
def _make_work(first: int, stride: int, count: int) -> Any:
    return pack_struct(Work, first=first, stride=stride, count=count)


@cache
def _wrap_stream(stream: torch.cuda.Stream) -> Any:
    return wp.stream_from_torch(stream)


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """One pool for each `process_id`, because a forked child does not inherit threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="kernel")
