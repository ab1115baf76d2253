"""Passing images to a child process through shared memory, so that only a few hundred bytes cross the pipe."""

import mmap
import os
import pickle
import tempfile
from pathlib import Path
from typing import IO, Any, NamedTuple

from waldo_ros.errors import WaldoError

_DIRECTORY = "/dev/shm"
_ALIGNMENT = 64  # bytes


class SharedValue(NamedTuple):
    """A pickle whose arrays are in the shared file. It is valid until the next `write_shared` to that file."""

    path: Path
    payload: bytes
    spans: list[tuple[int, int]]  # start and end of each array


def create_shared_file() -> IO[bytes]:
    """Return a file in memory. It has no name, so nothing remains of it if a process is killed."""
    return tempfile.TemporaryFile(dir=_DIRECTORY)


def write_shared(file: IO[bytes], value: Any) -> SharedValue:
    buffers: list[pickle.PickleBuffer] = []
    payload, spans, start = pickle.dumps(value, protocol=5, buffer_callback=buffers.append), [], 0
    try:
        for buffer in buffers:
            file.seek(start)
            spans.append((start, start + file.write(buffer.raw())))
            start = -(-spans[-1][1] // _ALIGNMENT) * _ALIGNMENT
        file.flush()
    except OSError as error:
        raise WaldoError(f"cannot write the frame to {_DIRECTORY}: {error.strerror}") from error
    return SharedValue(Path(f"/proc/{os.getpid()}/fd/{file.fileno()}"), payload, spans)


def read_shared(value: SharedValue) -> Any:
    """Return the value, whose arrays are copy-on-write views of the file."""
    with value.path.open("rb") as file:
        memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    return pickle.loads(value.payload, buffers=[memory[start:end] for start, end in value.spans])
