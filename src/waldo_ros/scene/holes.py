"""The depth holes that may be objects. A glossy, black or clear surface returns no depth."""

from typing import NamedTuple

import cv2
import numpy as np

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.frame import Frame

_MAX_HOLES = 24
_MIN_AREA, _MAX_AREA = 0.03, 1.2  # in square diameters
_MIN_MEASURED_FRACTION = 0.5  # of the pixels around a hole, those outside the image included
# Holes are found at half resolution, and these are in its pixels.
_MIN_CELL_COUNT, _RING_WIDTH = 36, 3
_OPENING_RADII = (0, 2, 4, 7, 12, 20, 32)  # an opening detaches thinner shadows and neighboring holes
_MAX_OPENING_FRACTION = 0.75  # of a hole's inscribed radius; a larger opening leaves nothing of its shape
_MAX_DUPLICATE_FRACTION = 0.9  # of the convex hull's area


class Hole(NamedTuple):
    hull: Array  # (N, 2) x and y of its convex hull, in pixels
    pixel_count: int
    near: float  # low and middle quantiles of the depth around it, in meters
    far: float


class Holes(NamedTuple):
    holes: list[Hole]  # these may overlap
    sizes: Array  # (H, W) the pixel count of the connected hole at each pixel, or 0


def find_holes(frame: Frame, min_diameter: float, max_diameter: float) -> Holes | None:
    """Return the largest holes that an object of `min_diameter` to `max_diameter` meters could leave, if any."""
    missing = frame.depth == 0
    if frame.ignored is not None:
        missing &= ~frame.ignored
    if frame.masks is not None:
        missing &= np.any([np.zeros_like(missing), *(mask.pixels for mask in frame.masks)], axis=0)
    # The median removes thin shadows, and the few measurements that are scattered over a hole.
    missing = cv2.medianBlur(missing.view(np.uint8), 5)
    mask, depth = (np.pad(image[::2, ::2], _RING_WIDTH) for image in (missing, frame.depth))
    distances, holes = cv2.distanceTransform(mask, cv2.DIST_L2, 3), list[Hole]()
    max_radius, pixel_area = _MAX_OPENING_FRACTION * distances.max(), 1 / (frame.camera.fx * frame.camera.fy)
    for radius in (radius for radius in _OPENING_RADII if radius < max_radius):
        opened = cv2.distanceTransform((distances <= radius).view(np.uint8), cv2.DIST_L2, 3) <= radius
        for contour in cv2.findContours(opened.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]:
            # The contour of an island of depth has the opposite sign.
            if -cv2.contourArea(contour, oriented=True) < _MIN_CELL_COUNT:
                continue
            hole = _describe_hole(contour, depth, distances, radius / _MAX_OPENING_FRACTION)
            if (
                hole
                and hole.pixel_count * pixel_area * hole.far**2 > _MIN_AREA * min_diameter**2
                and hole.pixel_count * pixel_area * hole.near**2 < _MAX_AREA * max_diameter**2
                and not any(_is_duplicate(hole.hull, other.hull) for other in holes)
            ):
                holes.append(hole)
    if not holes:
        return None
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(missing)
    sizes = np.r_[0, statistics[1:, cv2.CC_STAT_AREA]].astype(np.float32)
    return Holes(sorted(holes, key=lambda hole: -hole.pixel_count)[:_MAX_HOLES], sizes.take(labels))


def _describe_hole(contour: Array, depth: Array, distances: Array, min_radius: float) -> Hole | None:
    """Return None if the inscribed radius of `contour` is under `min_radius`, or too little around it is measured."""
    left, top, width, height = cv2.boundingRect(contour)
    left, top = max(left - _RING_WIDTH, 0), max(top - _RING_WIDTH, 0)
    window = np.s_[top : top + height + 2 * _RING_WIDTH, left : left + width + 2 * _RING_WIDTH]
    labels = np.zeros(depth[window].shape, np.uint8)
    cv2.drawContours(labels, [contour], 0, 1, 2 * _RING_WIDTH - 1, offset=(-left, -top))
    cv2.drawContours(labels, [contour], 0, 2, cv2.FILLED, offset=(-left, -top))
    ring, inside = np.sort(depth[window][labels == 1]), distances[window][labels == 2]
    measured = ring[ring > 0]
    if inside.max() < min_radius or len(measured) < max(_MIN_MEASURED_FRACTION * len(ring), 1):
        return None
    hull = 2 * (cv2.convexHull(contour)[:, 0] - _RING_WIDTH).astype(np.float32)
    near, far = measured[[len(measured) // 10, len(measured) // 2]].tolist()
    return Hole(hull, 4 * int(np.count_nonzero(inside)), near, far)


def _is_duplicate(hull: Array, other: Array) -> bool:
    return cv2.intersectConvexConvex(hull, other)[0] > _MAX_DUPLICATE_FRACTION * cv2.contourArea(other)
