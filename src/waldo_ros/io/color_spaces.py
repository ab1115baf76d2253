"""The sRGB transfer function (IEC 61966-2-1). Everything inside the package is sRGB."""

import cv2
import numpy as np

from waldo_ros.geometry.arrays import Array


def encode_srgb(linear: Array) -> Array:
    """Values are from 0 to 1."""
    return np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * np.maximum(linear, 0) ** (1 / 2.4) - 0.055)


def decode_srgb(encoded: Array) -> Array:
    """Values are from 0 to 1."""
    return np.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)


def encode_srgb_bytes(linear: Array) -> Array:
    """`linear` is a uint8 image."""
    return cv2.LUT(linear, np.rint(255 * encode_srgb(np.arange(256) / 255)).astype(np.uint8))
