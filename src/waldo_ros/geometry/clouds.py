"""A scanner's unorganized point cloud as an image grid, seen from the origin of its frame."""

import numpy as np
from scipy.spatial import cKDTree

from waldo_ros.errors import InputError
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.camera import Camera
from waldo_ros.geometry.frame import MAX_PIXELS, MIN_SIDE

_MIN_POINT_COUNT, _PATCH_POINT_COUNT = 1000, 20_000
_MAX_TANGENT = np.tan(np.radians(70))  # of a ray's angle to the optical axis
_MAX_OUTSIDE_FRACTION = 0.01
_MIN_PHASE_COHERENCE = 0.9  # of the rays of a pinhole camera's pixels
_IRREGULAR_PITCH_FACTOR = 1.2  # larger pixels, so that few stay empty
_MAX_PIXELS_PER_POINT = 100


def organize_cloud(points: Array) -> tuple[Array, Camera]:
    """Return the (H, W) index of the nearest of `points` (N, 3) in each pixel, or -1, and the camera of that image.

    The camera has one pixel for each ray. Points that are zero or not finite are holes.
    """
    indices = np.flatnonzero(np.isfinite(points).all(axis=1) & points.any(axis=1))
    if len(indices) < _MIN_POINT_COUNT:
        raise InputError(f"the point cloud has {len(indices)} valid points, and needs at least {_MIN_POINT_COUNT}")
    x, y, z = points[indices].astype(float).T
    is_in_view = np.maximum(np.abs(x), np.abs(y)) < _MAX_TANGENT * z
    if is_in_view.mean() < 1 - _MAX_OUTSIDE_FRACTION:
        raise InputError(
            f"{1 - is_in_view.mean():.0%} of the point cloud is behind or beside its origin: "
            "save it in the sensor's optical frame, with z forward"
        )
    indices, z = indices[is_in_view], z[is_in_view]
    rays = np.stack([x[is_in_view], y[is_in_view]], axis=1) / z[:, None]
    pitches, origins = _measure_ray_grid(rays)
    pixels = np.rint((rays - origins) / pitches)
    first = pixels.min(axis=0)
    width, height = np.maximum(pixels.max(axis=0) - first + 1, MIN_SIDE).tolist()
    if not width * height <= min(MAX_PIXELS, _MAX_PIXELS_PER_POINT * len(indices)):
        raise InputError(f"the point cloud is no single scan: its rays would need {width:.0f}x{height:.0f} pixels")
    grid, far_to_near = np.full((int(height), int(width)), -1), np.argsort(-z, kind="stable")
    columns, rows = (pixels - first).astype(int)[far_to_near].T
    grid[rows, columns] = indices[far_to_near]
    return grid, Camera(*(1 / pitches).tolist(), *(-origins / pitches - first).tolist())


def gather_pixels(values: Array, grid: Array) -> Array:
    """Return the (H, W, channels) image of `values` (N, channels), with zeros where `grid` is -1."""
    return np.where(grid[..., None] >= 0, values[grid], 0)


def _measure_ray_grid(rays: Array) -> tuple[Array, Array]:
    """Return the spacing (2,) of the grid that `rays` (N, 2) lie on, and one of its nodes."""
    distances = np.abs(rays - np.median(rays[::16], axis=0)).max(axis=1)
    count = min(_PATCH_POINT_COUNT, len(rays) - 1)
    patch = np.unique(rays[np.argpartition(distances, count)[:count]], axis=0)
    if len(patch) < _MIN_POINT_COUNT // 2:
        raise InputError("the point cloud is no scan: its points lie on a few rays from the origin")
    neighbors = cKDTree(patch).query(patch, k=[2, 3, 4, 5])[1]
    offsets = np.abs(patch[neighbors] - patch[:, None]).reshape(-1, 2)
    spacing = np.median(np.linalg.norm(offsets, axis=1))
    steps = [offsets[offsets[:, axis] > 3 * offsets[:, 1 - axis], axis] for axis in range(2)]
    pitches = np.array([np.median(axis_steps) if len(axis_steps) else spacing for axis_steps in steps])
    phases = np.exp(2j * np.pi * rays[::16] / pitches).mean(axis=0)
    if np.abs(phases).min() < _MIN_PHASE_COHERENCE:
        return _IRREGULAR_PITCH_FACTOR * pitches, np.zeros(2)
    return pitches, np.angle(phases) / (2 * np.pi) * pitches
