"""Output images, which are tagged so that a later run can tell them from the user's own."""

from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from waldo_ros.geometry.arrays import Array

_TAG = "Software", "waldo_ros"


def write_overlay(path: Path, rgb: Array) -> None:
    """`rgb` is (H, W, 3) uint8."""
    info = PngInfo()
    info.add_text(*_TAG)
    Image.fromarray(rgb).save(path, pnginfo=info, compress_level=1)


def is_overlay(path: Path) -> bool:
    try:
        with Image.open(path) as image:
            return bool(image.info.get(_TAG[0]) == _TAG[1])
    except OSError:
        return False
