"""Several frames as files: a directory of images, or a YAML list of views."""

import re
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from waldo_ros.config import validate_settings
from waldo_ros.errors import ConfigError, InputError
from waldo_ros.text_files import read_yaml

_COLOR_DIRECTORIES, _IMAGE_SUFFIXES = ("rgb", "color"), (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".npy", ".npz")


class ViewFiles(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    rgb: Path | None = None
    depth: Path
    camera: Path | None = None
    depth_camera: Path | None = None
    world_from_camera: list[list[float]] | None = None


def read_views(path: Path) -> list[ViewFiles]:
    """Read a YAML list of views, whose paths are relative to it."""
    entries = read_yaml(path)
    if not (isinstance(entries, list) and entries and all(isinstance(entry, dict) for entry in entries)):
        raise InputError(f"{path} must be a list of views, each with {', '.join(ViewFiles.model_fields)}")
    try:
        views = [validate_settings(ViewFiles, entry) for entry in entries]
    except ConfigError as error:
        raise InputError(f"{path}: {error}") from error
    return [
        view.model_copy(
            update={key: path.parent / value.expanduser() for key, value in view if isinstance(value, Path)}
        )
        for view in views
    ]


def is_frame_directory(path: Path) -> bool:
    return (path / "depth").is_dir()


def list_frame_files(directory: Path, camera: Path | None) -> list[ViewFiles]:
    """Pair the images of `depth/` with those of `rgb/` or `color/`, in the order of the numbers in their names."""
    depths = _list_images(directory / "depth")
    colors = next(filter(None, (_list_images(directory / name) for name in _COLOR_DIRECTORIES)), [])
    if not depths or len(colors) != len(depths):
        raise InputError(f"{directory} has {len(depths)} images in depth/, but {len(colors)} in rgb/ or color/")
    return [ViewFiles(rgb=rgb, depth=depth, camera=camera) for rgb, depth in zip(colors, depths, strict=True)]


def _list_images(directory: Path) -> list[Path]:
    paths = (path for path in directory.glob("[!.]*") if path.suffix.lower() in _IMAGE_SUFFIXES)
    return sorted(paths, key=lambda path: ([*map(int, re.findall(r"\d+", path.stem))], path.name))
