"""Gray images for a frame that has no color: a scanner's intensity, or its depth as a relief."""

import cv2
import numpy as np

from waldo_ros.geometry.arrays import Array

_RELIEF_RADIUS, _RELIEF_HEIGHT = 12, 12.0  # pixels; and pixel footprints, at which the brightness saturates


def normalize_intensity(intensity: Array) -> Array:
    """Return (H, W, 3) uint8 for an (H, W) image of any type and range."""
    if intensity.dtype != np.uint8:
        finite = np.nan_to_num(intensity.astype(np.float32), nan=0, posinf=0, neginf=0).clip(min=0)
        intensity = cv2.convertScaleAbs(finite, alpha=255 / (float(np.quantile(finite[::4, ::4], 0.995)) or 1))
    return cv2.cvtColor(np.ascontiguousarray(intensity), cv2.COLOR_GRAY2RGB)


def render_relief(depth: Array, focal_length: float) -> Array:
    """Return (H, W) uint8, bright where `depth` (H, W) is nearer than its surroundings, and black in its holes.

    So the image has an edge at each depth discontinuity, as the scorers expect of an object's contour.
    """
    is_valid = np.isfinite(depth) & (depth > 0)
    depth, window = np.where(is_valid, depth, 0).astype(np.float32), (2 * _RELIEF_RADIUS + 1,) * 2
    mean = cv2.blur(depth, window) / (cv2.blur(is_valid.astype(np.float32), window) + 1e-9)
    heights = (mean - depth) * np.float32(focal_length / _RELIEF_HEIGHT) / (depth + 1e-9)
    return cv2.convertScaleAbs(cv2.GaussianBlur(is_valid * (1 + 0.9 * np.tanh(heights)), (0, 0), 0.7), alpha=127)
