"""The thread pool that onboarding runs on."""

import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager

import torch
from threadpoolctl import ThreadpoolController

# Thread limits are process-wide, so two pools at once would restore them out of order. One pool uses every core.
_pool_lock = threading.RLock()


@contextmanager
def create_thread_pool() -> Iterator[Executor]:
    """Yield a pool with as many threads as torch has. Each worker runs torch and the kernels single-threaded."""
    blas = ThreadpoolController().select(internal_api="openblas")
    # NumPy's BLAS threads would spin on the cores that the workers need.
    with _pool_lock, blas.limit(limits=1), ThreadPoolExecutor(thread_count := torch.get_num_threads()) as pool:
        barrier = threading.Barrier(thread_count)
        list(pool.map(_limit_torch_threads, [barrier] * thread_count))
        torch.set_num_threads(thread_count)  # the workers have also changed the default of threads that start later
        yield pool


def _limit_torch_threads(barrier: threading.Barrier) -> None:
    torch.get_num_threads()  # otherwise torch would initialize this thread again on first use
    torch.set_num_threads(1)
    barrier.wait()  # so that each worker runs this once
