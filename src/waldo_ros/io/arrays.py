"""NumPy's NPY and NPZ files. Sizes are checked before any data is read, and pickles are never loaded."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from waldo_ros.geometry.arrays import Array

ARRAY_SUFFIXES = (".npy", ".npz")


def read_arrays(path: Path, is_selected: Callable[[tuple[int, ...]], bool], max_size: int) -> dict[str, Array]:
    """Return the numeric arrays whose shape `is_selected`, by name. Raise ValueError if they exceed `max_size`."""
    if path.suffix.lower() == ".npy":
        with path.open("rb") as file:
            return _read_members({path.stem: file}, is_selected, max_size)
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.removesuffix(".npy"): archive.open(name) for name in archive.namelist()}
            return _read_members(members, is_selected, max_size)
    except (zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise ValueError(error) from error


def _read_members(
    files: dict[str, IO[bytes]], is_selected: Callable[[tuple[int, ...]], bool], max_size: int
) -> dict[str, Array]:
    shapes = {name: shape for name, file in files.items() if (shape := _read_shape(file)) and is_selected(shape)}
    if sum(map(math.prod, shapes.values())) > max_size:
        raise ValueError(f"it is over the limit of {max_size / 10**6:g} megapixels")
    return {name: np.asarray(npy_format.read_array(files[name], allow_pickle=False)) for name in shapes}


def _read_shape(file: IO[bytes]) -> tuple[int, ...] | None:
    """Return None unless `file` is a numeric array. ViSP writes members whose type NumPy does not know."""
    try:
        is_version_1 = npy_format.read_magic(file) == (1, 0)
        shape, _, dtype = (npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0)(file)
    except (ValueError, SyntaxError, tokenize.TokenError):
        return None
    file.seek(0)
    return shape if dtype.kind in "biuf" else None
