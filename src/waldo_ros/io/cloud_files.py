"""A scanner's point cloud, as PLY or PCD."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from waldo_ros.errors import InputError, first_line
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.frame import MAX_MEDIAN_DEPTH

CLOUD_SUFFIXES = (".pcd", ".ply")
MAX_POINTS, MAX_FILE_BYTES = 25_000_000, 2 * 10**9


class Cloud(NamedTuple):
    points: Array  # (N, 3) float32 meters
    colors: Array | None  # (N, 3) uint8


def read_cloud(path: Path, scale: float | None) -> Cloud:
    """`scale` is meters per unit. If it is None, the median distance tells meters from millimeters."""
    try:
        _check_size(path)
        points, colors = _read_pcd(path) if path.suffix.lower() == ".pcd" else _read_ply(path)
    except ModuleNotFoundError as error:
        raise InputError(f"reading {path} needs {error.name}: install waldo_ros[pcd], or save it as PLY") from error
    except Exception as error:  # the parsers raise arbitrary exception types on corrupt files
        raise InputError(f"cannot read point cloud {path}: {first_line(error)}") from error
    if scale is None:
        depths = np.abs(points[::16, 2])
        scale = 0.001 if np.count_nonzero(depths > MAX_MEDIAN_DEPTH) > np.count_nonzero(depths > 0) / 2 else 1.0
    if not scale > 0:
        raise InputError(f"the depth scale must be positive; got {scale}")
    has_image = colors is not None and len(colors) == len(points) and np.ptp(colors, axis=0).any()
    return Cloud((points * scale).astype(np.float32), colors if has_image else None)


def _check_size(path: Path) -> None:
    with path.open("rb") as file:
        match = re.search(rb"(?m)^(?:element vertex|POINTS)\s+(\d+)", file.read(2**16))
    if not match:
        raise ValueError("its header gives no point count")
    if int(match[1]) > MAX_POINTS or path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"it is over the limit of {MAX_POINTS:,} points or {MAX_FILE_BYTES // 10**9} GB")


def _read_ply(path: Path) -> tuple[Array, Array | None]:
    from trimesh.exchange.ply import load_ply

    with path.open("rb") as file:
        fields = load_ply(file, skip_materials=True, fix_texture=False)
    colors = fields.get("vertex_colors")
    if colors is not None and colors.dtype.kind == "f":
        colors = 255 * colors / max(colors.max(initial=0), 1)
    return fields["vertices"], None if colors is None else colors[:, :3].astype(np.uint8)


def _read_pcd(path: Path) -> tuple[Array, Array | None]:
    import open3d

    with open3d.utility.VerbosityContextManager(open3d.utility.VerbosityLevel.Error):
        cloud = open3d.io.read_point_cloud(path, format="pcd")
    if cloud.is_empty():
        raise ValueError("it is damaged or empty")
    colors = np.rint(255 * np.asarray(cloud.colors)).astype(np.uint8) if cloud.has_colors() else None
    return np.asarray(cloud.points), colors
