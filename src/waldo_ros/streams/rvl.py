"""The RVL depth code (Wilson 2017), as compressed_depth_image_transport frames it."""

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.frame import MAX_PIXELS
from waldo_ros.kernels.rvl import decode_rvl_words


def decode_rvl(data: Array) -> Array:
    """`data` is bytes: the width, the height, and then 32-bit words of nibbles, highest first."""
    words = data[: len(data) // 4 * 4].copy().view("<u4")
    width, height = words[:2].tolist()
    if not 0 < width * height <= MAX_PIXELS:
        raise ValueError(f"it claims to be {width}x{height}")
    if (depth := decode_rvl_words(words[2:], width * height)) is None:
        raise ValueError("its data is cut short or damaged")
    return depth.reshape(height, width)
