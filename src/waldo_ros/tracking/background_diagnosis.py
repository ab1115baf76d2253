"""Why a stream shows none of the objects, diagnosed beside its searches."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from waldo_ros.errors import InputError
from waldo_ros.estimator import Estimator
from waldo_ros.geometry.frame import Frame
from waldo_ros.tracking.scene_change import ReferenceFrame

# The first frames may show an empty table, so a changed scene is diagnosed again: at once, and later at intervals.
_IMMEDIATE_COUNT, _INTERVAL = 3, 60.0  # the latter in seconds


class BackgroundDiagnoser:
    def __init__(self, estimator: Estimator) -> None:
        self._estimator, self._executor = estimator, ThreadPoolExecutor(1)
        self._counts: Counter[str] = Counter()
        self._reference: ReferenceFrame | None = None
        self._last_time = 0.0

    def submit_frame(self, frame: Frame) -> None:
        """`frame` has no detection. It is diagnosed only for objects that have never had one."""
        names = self._estimator.miss_log.list_undetected(self._estimator.objects)
        if not (names and frame.depth.any()):
            return
        count = min(self._counts[name] for name in names)
        is_due = count < _IMMEDIATE_COUNT or time.monotonic() > self._last_time + _INTERVAL
        if not count or (is_due and self._reference and self._reference.detect_change(frame)):
            frame = replace(frame)  # a copy: the caller's shared memory is overwritten by the next frame
            self._counts.update(names)
            self._reference, self._last_time = ReferenceFrame(frame, noise_scale=1.0), time.monotonic()
            self._executor.submit(self._log_diagnoses, frame)

    def forget_object(self, name: str) -> None:
        del self._counts[name]

    def _log_diagnoses(self, frame: Frame) -> None:
        """The estimator's lock is released between the diagnosis's short searches, so the stream's own go on."""
        with suppress(InputError):  # an object was removed meanwhile
            self._estimator.miss_log.add_report(self._estimator.diagnose(frame, exhaustive=False))
