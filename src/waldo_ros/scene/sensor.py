"""The depth camera's noise, measured from one frame, and the resolution at which to search that frame."""

from collections.abc import Iterable

import numpy as np

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.frame import Frame
from waldo_ros.kernels.tolerances import compute_consumer_noise
from waldo_ros.objects.model import ObjectModel

MIN_WORKING_PIXELS, MAX_WORKING_PIXELS = 960 * 540, 2560 * 1600
_WINDOW_COUNT, _MIN_WINDOW_COUNT = 1000, 30
_TOLERANCE_IN_SIGMAS = 10
# Consumer cameras smooth their depth, and have a bias that no window shows. So the noise scale follows the measured
# one only where that is clearly below theirs.
_CONSUMER_SCALES, _NOISE_SCALES = (1 / 16, 0.2, 0.45), (1 / 16, 0.2, 1.0)
# A scanner measures each pixel by itself, in fine steps (meters), so wide windows show little more noise than narrow.
_SCANNER_SCALES, _MAX_SCANNER_STEP = (1 / 16, 0.2, 1.1), 0.0002
_NOISE_RATIOS = (1.25, 1.6)  # of wide to narrow windows: a scanner's highest, and a consumer camera's lowest
# The pixels that an object's diameter and thickness should span. A consumer camera resolves no thin wall or small
# feature at any resolution.
_CONSUMER_SPANS, _PRECISE_SPANS = (56, 0), (96, 5)
MAX_PRECISE_NOISE_SCALE = 0.4
_ROWS, _COLUMNS = np.indices((5, 5)).reshape(2, -1) - 2
_QUADRICS = np.stack([_ROWS**0, _ROWS, _COLUMNS, _ROWS**2, _ROWS * _COLUMNS, _COLUMNS**2], axis=1)
_RESIDUAL_PROJECTION = np.eye(len(_ROWS)) - _QUADRICS @ np.linalg.pinv(_QUADRICS)


def measure_noise_scale(depth: Array) -> float:
    """Return the noise of `depth` (H, W) meters relative to a consumer camera's: 1/16 to 1, in half octaves."""
    # Wide windows show noise that is spatially correlated. Narrow ones still fit where all the surfaces are small.
    (wide, step), (narrow, _) = _measure_relative_noise(depth, 4), _measure_relative_noise(depth, 1)
    scanner, consumer = (
        np.interp(min(wide, 3 * narrow), scales, _NOISE_SCALES) for scales in (_SCANNER_SCALES, _CONSUMER_SCALES)
    )
    is_fine = step < _MAX_SCANNER_STEP and narrow < np.inf
    noise_scale = np.interp(wide, narrow * np.array(_NOISE_RATIOS), (scanner, consumer)) if is_fine else consumer
    return float(2 ** (np.round(2 * np.log2(noise_scale)) / 2))


def resize_for_search(frame: Frame, models: Iterable[ObjectModel], max_pixels: int) -> Frame:
    """Downscale `frame` to `max_pixels` or, if that is 0, as far as the smallest and thinnest of `models` allow."""
    if max_pixels or frame.depth.size <= MIN_WORKING_PIXELS:
        return frame.downscale(max_pixels or MIN_WORKING_PIXELS)
    sample = frame.depth[::8, ::8]
    # Objects are nearer than most of their background.
    pixel_size = float(np.quantile(sample[sample > 0], 0.25)) / frame.camera.fx if sample.any() else 0.0
    spans = _PRECISE_SPANS if measure_noise_scale(frame.depth) < MAX_PRECISE_NOISE_SCALE else _CONSUMER_SPANS
    densities = (max(spans[0] / model.diameter, spans[1] / model.thickness) for model in models)
    pixel_count = frame.depth.size * (pixel_size * max(densities, default=0)) ** 2
    pixel_count = min(max(pixel_count, MIN_WORKING_PIXELS), MAX_WORKING_PIXELS)
    if pixel_count < 1.5 * MIN_WORKING_PIXELS:
        return frame.downscale(MIN_WORKING_PIXELS)
    return frame if 1.3 * pixel_count > frame.depth.size else frame.downscale(int(pixel_count))


def _measure_relative_noise(depth: Array, stride: int) -> tuple[float, float]:
    """Fit quadrics to 5x5 samples, `stride` pixels apart. Return their residuals' lower quartile, and depth's step."""
    rng = np.random.default_rng(0)
    y, x = (rng.integers(2 * stride, size - 2 * stride, (_WINDOW_COUNT, 1)) for size in depth.shape)
    windows = depth[y + stride * _ROWS, x + stride * _COLUMNS].astype(float)
    windows = windows[(windows.min(axis=1) > 0) & (np.ptp(windows, axis=1) > 0)]  # a constant is a fill or a plateau
    if len(windows) < _MIN_WINDOW_COUNT:
        return np.inf, np.inf
    variances = np.square(windows @ _RESIDUAL_PROJECTION).sum(axis=1) / np.trace(_RESIDUAL_PROJECTION)
    step = float(np.median(np.diff(np.unique(windows))))
    sigmas = np.sqrt(np.maximum(variances, step**2 / 12))  # at least that of the quantization
    return float(_TOLERANCE_IN_SIGMAS * np.quantile(sigmas / compute_consumer_noise(windows[:, 12]), 0.25)), step
