"""Color, depth and mask files."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image

from waldo_ros.errors import InputError, first_line
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.frame import MAX_PIXELS, check_depth_scale
from waldo_ros.io.arrays import ARRAY_SUFFIXES, read_arrays


def read_color(path: Path) -> Array:
    """Return (H, W, 3) uint8 RGB, or (H, W) intensity if the file has 16-bit or float values."""
    return _read_image(path, "color")


def read_mask(path: Path) -> Array:
    return np.atleast_3d(_read_image(path, "mask")).max(axis=2) > 0


def read_depth(path: Path, scale: float | None = None) -> Array:
    return convert_depth_to_meters(_read_image(path, "depth"), scale, f"depth image {path}")


def convert_depth_to_meters(depth: Array, scale: float | None, source: str) -> Array:
    """Return `depth` as (H, W) float32 meters.

    If `scale` is None, integers are millimeters and floats are meters (REP 118).
    """
    if depth.ndim == 3 and depth.shape[2] == 1:
        depth = depth[..., 0]
    if depth.ndim != 2 or depth.itemsize == 1 or depth.dtype.kind not in "iuf":
        raise InputError(f"{source} is an 8-bit or colorized image of depth; give 16-bit or float depth itself")
    if scale is None:
        scale = 1.0 if depth.dtype.kind == "f" else 0.001
    if not scale > 0:
        raise InputError(f"the depth scale must be positive; got {scale}")
    depth_meters = depth.astype(np.float32) * np.float32(scale)
    if depth.dtype.kind == "u" and depth.itemsize == 2:
        depth_meters[depth == 65535] = 0  # some drivers saturate where they have no reading
    check_depth_scale(depth_meters, source)
    return depth_meters


def _read_image(path: Path, role: str) -> Array:
    try:
        if path.suffix.lower() in ARRAY_SUFFIXES:
            return _read_array_image(path, role)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(path)
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it is over the limit of {MAX_PIXELS // 10**6} megapixels")
            return np.array(image if role == "depth" or image.mode.startswith(("I", "F")) else image.convert("RGB"))
    except (OSError, ValueError, EOFError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read {role} image {path}: {first_line(error)}") from error


def _read_array_image(path: Path, role: str) -> Array:
    """An archive may also hold metadata, and other images if this one has `role` in its name."""
    arrays = read_arrays(path, lambda shape: sum(side > 4 for side in shape) == 2, MAX_PIXELS)
    aliases = ("rgb", "color", "colour") if role == "color" else (role,)
    named = [name for name in arrays if any(alias in name.lower() for alias in aliases)] or [*arrays]
    if len(named) != 1:
        raise ValueError(f"it holds several images ({', '.join(named)})" if named else "it holds no numeric image")
    return arrays[named[0]].squeeze()
