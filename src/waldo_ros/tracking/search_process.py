"""An estimator in a process of its own, with few threads and a low priority, so that it cannot starve tracking."""

import logging
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cv2
import torch
from threadpoolctl import threadpool_limits

from waldo_ros.config import Config
from waldo_ros.detection import Detection
from waldo_ros.errors import WaldoError
from waldo_ros.estimator import Estimator
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.frame import Frame
from waldo_ros.objects.loading import Meshes
from waldo_ros.objects.model import ObjectModel
from waldo_ros.scene.sensor import resize_for_search
from waldo_ros.tracking.background_diagnosis import BackgroundDiagnoser
from waldo_ros.tracking.shared_memory import SharedValue, create_shared_file, read_shared, write_shared
from waldo_ros.verification.scorers import Scorers

_NICENESS = 10

log = logging.getLogger(__name__)
# In the search process.
_estimator: Estimator
_diagnoser: BackgroundDiagnoser


class RemoteEstimator:
    """One call at a time. If the process dies, that call fails and the next starts another.

    The new process gets the models from this one, so the mesh files need not exist any more.
    """

    def __init__(self, meshes: Sequence[Path], config: Config, thread_count: int) -> None:
        self.config, self.scorers, self._thread_count = config, Scorers.read(config.scorer_weights), thread_count
        self.objects: dict[str, ObjectModel] = {}
        self._muse_meshes: Meshes = {}
        self._frame_file, self._is_closed = create_shared_file(), False
        self._process: _SearchProcess | None = _SearchProcess(thread_count)
        try:
            self.objects, self._muse_meshes = self._call(_load_meshes, list(meshes), config)
        except BaseException:
            self.close()
            raise

    def estimate_with_priors(self, frame: Frame, priors: Sequence[tuple[str, Array]]) -> list[Detection]:
        shared_frame = write_shared(
            self._frame_file, resize_for_search(frame, self.objects.values(), self.config.max_pixels)
        )
        detections: list[Detection] = self._call(_search_frame, shared_frame, priors)
        return detections

    def add(self, name: str, mesh: Path) -> ObjectModel:
        model, self._muse_meshes = self._call(_add_object, name, mesh)
        self.objects = self.objects | {name: model}
        return self.objects[name]

    def remove(self, name: str) -> None:
        self._muse_meshes = self._call(_remove_object, name)
        self.objects = {other: model for other, model in self.objects.items() if other != name}

    def close(self) -> None:
        self._is_closed = True
        self._stop_process()

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return (self._process or self._restart_process()).call(function, *arguments)
        except BrokenExecutor as error:
            self._stop_process()
            raise WaldoError("the search process has ended") from error

    def _restart_process(self) -> "_SearchProcess":
        if self._is_closed:
            raise WaldoError("the search process was stopped")
        log.warning("restarting the search process")
        self._process = process = _SearchProcess(self._thread_count)
        try:
            process.call(_load_models, self.objects, self._muse_meshes, self.config, self.scorers)
        except WaldoError:
            self._stop_process()
            raise
        return process

    def _stop_process(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()


class _SearchProcess:
    def __init__(self, thread_count: int) -> None:
        # Neither CUDA nor DDS survives a fork.
        context, existing = multiprocessing.get_context("spawn"), set(multiprocessing.active_children())
        # A queue would have locks, which a killed worker may hold. A pipe just ends.
        receiver, sender = context.Pipe(duplex=False)
        threading.Thread(target=_forward_log_records, args=[receiver], daemon=True).start()
        self._executor = ProcessPoolExecutor(1, context, _initialize_process, (sender, thread_count))
        self._executor.submit(os.getpid)  # starts the worker
        sender.close()
        self._workers = set(multiprocessing.active_children()) - existing

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._executor.submit(_run_guarded, function, *arguments).result()

    def kill(self) -> None:
        for worker in self._workers:
            worker.kill()
        self._executor.shutdown()


def _forward_log_records(pipe: Connection) -> None:
    with pipe, suppress(EOFError, OSError):
        while record := pipe.recv():
            logging.getLogger(record.name).handle(record)


def _initialize_process(log_pipe: Connection, thread_count: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to the whole process group
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    for thread_directory in Path("/proc/self/task").iterdir():  # on Linux, each thread has its own priority
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, int(thread_directory.name), _NICENESS)
    torch.set_num_threads(thread_count)
    cv2.setNumThreads(thread_count)
    threadpool_limits(thread_count)
    logging.getLogger("waldo_ros").addHandler(QueueHandler(SimpleNamespace(put_nowait=log_pipe.send)))
    logging.getLogger("waldo_ros").setLevel(logging.INFO)


def _exit_with_parent() -> None:
    """A pool's worker would otherwise outlive a parent that was killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGKILL)


def _run_guarded(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except WaldoError:
        raise
    except Exception as error:  # a fault in one frame must not stop the node
        raise WaldoError(traceback.format_exc()) from error


def _load_meshes(meshes: list[Path], config: Config) -> tuple[dict[str, ObjectModel], Meshes]:
    global _estimator, _diagnoser
    _estimator = Estimator(meshes, config)
    _diagnoser = BackgroundDiagnoser(_estimator)
    _estimator.warm_up()
    return _estimator.objects, _estimator.muse_meshes


def _load_models(models: dict[str, ObjectModel], muse_meshes: Meshes, config: Config, scorers: Scorers) -> None:
    global _estimator, _diagnoser
    _estimator = Estimator.from_models(models, config.model_copy(update={"scorer_weights": ""}))
    _estimator.muse_meshes = muse_meshes
    _estimator.set_scorers(scorers)
    _diagnoser = BackgroundDiagnoser(_estimator)


def _search_frame(frame: SharedValue, priors: Sequence[tuple[str, Array]]) -> list[Detection]:
    local_frame = read_shared(frame)
    detections = _estimator.estimate_with_priors(local_frame, priors)
    if all(detection.confidence < _estimator.config.min_confidence for detection in detections):
        _diagnoser.submit_frame(local_frame)
    return detections


def _add_object(name: str, mesh: Path) -> tuple[ObjectModel, Meshes]:
    return _estimator.add(name, mesh), _estimator.muse_meshes


def _remove_object(name: str) -> Meshes:
    _estimator.remove(name)
    _diagnoser.forget_object(name)
    return _estimator.muse_meshes
