"""Depth-to-color registration check: depth discontinuities should coincide with color edges."""

from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.frame import Frame

_WORKING_PIXELS = 320 * 240
_MIN_DEPTH_DISCONTINUITY = 0.03  # fraction of the depth
_MIN_EDGE_PIXELS = 100
_MAX_SHIFT, _ALIGNED_SHIFT = 40, 2  # working pixels
# Depth cameras mostly have a wider field of view than the color camera beside them.
_ZOOMS = 1.025 ** np.arange(-8, 23)
_DIRECTIONS = np.array([(np.cos(angle), np.sin(angle)) for angle in np.arange(4) * np.pi / 4], np.float32)
_MIN_GAIN, _MIN_SCORE = 2.2, 3.0


class Alignment(NamedTuple):
    """The transform of depth that best puts its edges on the color edges."""

    zoom: float  # about the image's center
    shift: tuple[float, float]  # then x and y, in pixels
    score: float  # the edges' summed contrast, over the square root of their count
    unaligned_score: float  # with depth as it is

    @property
    def is_misaligned(self) -> bool:
        return self.score > max(_MIN_GAIN * self.unaligned_score, _MIN_SCORE)

    def describe(self) -> str:
        enlarged = f"enlarged {self.zoom:.2f} times and " * (self.zoom != 1)
        return f"depth's edges lie on color's once depth is {enlarged}moved by {np.hypot(*self.shift):.0f} px"

    def warp_depth(self, frame: Frame) -> Frame:
        size = frame.depth.shape[::-1]
        offset = (1 - self.zoom) * (np.array(size) - 1) / 2 + self.shift
        matrix = np.column_stack([self.zoom * np.eye(2), offset])
        return replace(frame, depth=cv2.warpAffine(frame.depth, matrix, size, flags=cv2.INTER_NEAREST))


def find_depth_edges(depth: Array) -> tuple[Array, Array]:
    """Return the (H, W) mask of the near side of each discontinuity, and `depth` with small holes filled."""
    # A hole next to an edge is a projector shadow on the background.
    filled_depth = np.where(depth > 0, depth, cv2.dilate(depth, np.ones((11, 11))))
    is_nearer = cv2.dilate(filled_depth, np.ones((3, 3))) > (1 + _MIN_DEPTH_DISCONTINUITY) * depth
    return (depth > 0) & is_nearer, filled_depth


def measure_alignment(frame: Frame) -> Alignment | None:
    """Return None if `frame` has too few depth edges."""
    small = frame.downscale(_WORKING_PIXELS)
    edges, filled_depth = find_depth_edges(small.depth)
    if np.count_nonzero(edges) < _MIN_EDGE_PIXELS:
        return None
    normals = _compute_gradients(cv2.GaussianBlur(filled_depth, (0, 0), 1.5))[edges]
    channels, pixels = np.abs(normals @ _DIRECTIONS.T).argmax(axis=1), np.argwhere(edges)
    responses = np.pad(_compute_edge_responses(small.rgb), ((_MAX_SHIFT,) * 2,) * 2 + ((0, 0),))
    scores = np.array([_correlate_edges(responses, pixels, channels, zoom) for zoom in _ZOOMS])
    zoom_index, y, x = np.unravel_index(scores.argmax(), scores.shape)
    near = slice(_MAX_SHIFT - _ALIGNED_SHIFT, _MAX_SHIFT + _ALIGNED_SHIFT + 1)
    shift_x, shift_y = (np.array([x, y]) - _MAX_SHIFT) * frame.depth.shape[1] / small.depth.shape[1]
    unaligned_score = scores[np.abs(_ZOOMS - 1) < 0.01, near, near].max()
    return Alignment(float(_ZOOMS[zoom_index]), (shift_x, shift_y), float(scores.max()), float(unaligned_score))


def _compute_edge_responses(rgb: Array) -> Array:
    """Return (H, W, directions) edge strengths, less their local mean, so that a textured area attracts nothing."""
    gradients = _compute_gradients(cv2.GaussianBlur(np.log(rgb + np.float32(20)), (0, 0), 1))
    strengths = np.abs(gradients @ _DIRECTIONS.T).max(axis=2)
    strengths /= strengths + 0.3
    return np.asarray(strengths - cv2.GaussianBlur(strengths, (0, 0), 6))


def _correlate_edges(responses: Array, pixels: Array, channels: Array, zoom: float) -> Array:
    """Return the score of each shift of the depth edges at `pixels` (N, 2), whose directions are `channels` (N,)."""
    shape = np.array(responses.shape[:2]) - 2 * _MAX_SHIFT
    zoomed = np.rint((pixels - (shape - 1) / 2) * zoom + (shape - 1) / 2).astype(int)
    is_inside, template = np.all((zoomed >= 0) & (zoomed < shape), axis=1), np.zeros((*shape, 4), np.float32)
    template[(*zoomed[is_inside].T, channels[is_inside])] = 1
    return np.asarray(cv2.matchTemplate(responses, template, cv2.TM_CCORR) / np.sqrt(template.sum() + _MIN_EDGE_PIXELS))


def _compute_gradients(image: Array) -> Array:
    return np.stack([cv2.Sobel(image, cv2.CV_32F, 1, 0), cv2.Sobel(image, cv2.CV_32F, 0, 1)], axis=-1)
