"""File writes that lose nothing: atomic, and never over a file of the user's."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

from waldo_ros.errors import ConfigError


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
        temporary_path = Path(temporary_directory) / path.name
        temporary_path.write_bytes(content)
        temporary_path.replace(path)


def check_replaceable(paths: Iterable[Path], is_own_output: bool) -> None:
    """Refuse if any of `paths` exists, unless an earlier run of the same command wrote them."""
    for path in paths:
        if path.exists() and not is_own_output:
            raise ConfigError(f"this would overwrite {path}, which it did not write: give another --out")
