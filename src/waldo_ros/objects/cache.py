"""Onboarded objects on disk, as safetensors files named by a hash of their inputs."""

import hashlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import numpy as np
import platformdirs
from safetensors import SafetensorError
from safetensors.numpy import load, save

from waldo_ros.config import Config
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.mesh import Mesh
from waldo_ros.storage import write_atomically

# Increment with any change to what onboarding computes. Older files are then ignored, and rebuilt from the meshes.
FORMAT_VERSION = 7

Record = TypeVar("Record")  # a named tuple of arrays, numbers and such tuples

log = logging.getLogger(__name__)


def get_cache_directory(config: Config) -> Path:
    return Path(config.cache_dir).expanduser() if config.cache_dir else platformdirs.user_cache_path("waldo_ros")


def get_cache_path(config: Config, mesh: Mesh, center: Array, fingerprint: str) -> Path:
    arrays = [mesh.vertices, mesh.faces, mesh.vertex_attributes, mesh.face_textures, center, *mesh.textures]
    arrays += [np.ones(1)] * mesh.has_declared_color + ([] if mesh.unknown_faces is None else [mesh.unknown_faces])
    key = hashlib.sha256(fingerprint.encode() + _hash_arrays(arrays)).hexdigest()[:32]
    return get_cache_directory(config) / f"v{FORMAT_VERSION}-{key}.safetensors"


def read_record(path: Path, record_type: type[Record]) -> Record | None:
    """Return the record at `path`, or None if the file is missing or corrupt."""
    try:
        arrays = load(path.read_bytes())
        checksum = arrays.pop("checksum").tobytes()
    except (OSError, SafetensorError, KeyError):
        return None
    return _unflatten_record(record_type, arrays, "") if checksum == _compute_checksum(arrays) else None


def write_record(path: Path, record: Any) -> None:
    """Write `record` atomically. If `path` is not writable, only log a warning."""
    arrays = dict(_flatten_record(record, ""))
    content = save(arrays | {"checksum": np.frombuffer(_compute_checksum(arrays), np.uint8)})
    try:
        write_atomically(path, content)
    except OSError as error:
        log.warning("cannot write to the cache %s (%s): each start will onboard again", path.parent, error.strerror)


def _hash_arrays(arrays: list[Array]) -> bytes:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.shape}{array.dtype}".encode())
        digest.update(array.tobytes())
    return digest.digest()


def _compute_checksum(arrays: dict[str, Array]) -> bytes:
    return _hash_arrays([arrays[name] for name in sorted(arrays)])


def _flatten_record(record: Any, prefix: str) -> Iterator[tuple[str, Array]]:
    for name, value in record._asdict().items():
        if isinstance(value, tuple):
            yield from _flatten_record(value, f"{prefix}{name}.")
        else:
            yield prefix + name, np.asarray(value, order="C")


def _unflatten_record(record_type: Any, arrays: dict[str, Array], prefix: str) -> Any:
    if prefix.rstrip(".") in arrays:
        array = arrays[prefix.rstrip(".")]
        return array if array.ndim else array.item()
    return record_type(
        *(
            _unflatten_record(field_type, arrays, f"{prefix}{name}.")
            for name, field_type in get_type_hints(record_type).items()
        )
    )
