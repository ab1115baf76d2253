"""What a gripper must avoid near one instance, as solid intervals along each ray of a frame."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from scipy import ndimage

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.frame import Frame
from waldo_ros.geometry.transforms import transform_points
from waldo_ros.kernels.rasterize import render_depth
from waldo_ros.kernels.tolerances import compute_consumer_noise
from waldo_ros.objects.model import ObjectModel
from waldo_ros.scene.sensor import measure_noise_scale
from waldo_ros.scene.support import fit_support

_FAR = np.float32(1e3)  # meters
_EDGE_RADIUS = 2  # pixels, by which a camera's depth edges may lie outside a silhouette
_MIN_TOLERANCE, _MARGIN = 0.002, 0.001  # meters
_SUPPORT_RADIUS = 1.5  # diameters around an instance, in which its own support is looked for
_MIN_SUPPORT_FRACTION = 0.3
_NO_PLANE = np.array([0, 0, 0, 1.0])


class PlacedObject(NamedTuple):
    model: ObjectModel
    camera_from_centered: Array


class Obstacles(NamedTuple):
    intervals: Array  # (H, W, 3, 2): of everything else; of the instance itself; of everything else with a margin
    plane: Array  # (4,) of its support, lowered by the tolerance
    rests_on_support: bool
    min_depth: float  # of the scene; what the camera does not see may be as near


def find_obstacles(frame: Frame, target: PlacedObject, others: Sequence[PlacedObject], clearance: float) -> Obstacles:
    """A measured surface is solid to infinity, unless a known instance explains it and so gives its far side.

    Everything but `target` is enlarged by `clearance` meters. A gripper may touch `target` itself. The margin adds
    _MARGIN to that, and extends each surface into the depth holes beside it.
    """
    distance, noise_scale = target.camera_from_centered[2, 3], measure_noise_scale(frame.depth)
    tolerance = max(noise_scale * float(compute_consumer_noise(distance)), _MIN_TOLERANCE)
    own_near, own_far = render_intervals(frame, [target])
    other_near, other_far = render_intervals(frame, others)
    is_own = find_explained_pixels(frame.depth, own_near, tolerance)
    is_known = find_explained_pixels(frame.depth, other_near, tolerance)
    is_ignored = np.zeros_like(is_own) if frame.ignored is None else frame.ignored
    is_source = (frame.depth > 0) & ~is_own & ~is_ignored
    # The rim of the target takes the depth of the nearest pixel that shows something else.
    sources = tuple(ndimage.distance_transform_edt(~is_source, return_distances=False, return_indices=True))
    near, far = frame.depth[sources], np.where(is_known, _dilate(other_far, _EDGE_RADIUS), _FAR)[sources]
    interpolated = _interpolate_holes(np.where(frame.depth > 0, near, 0))
    filled = np.where((frame.depth > 0) | (interpolated == _FAR), near, interpolated)
    shows_no_obstacle = ((own_far > 0) & ~is_source) | is_ignored | ~is_source.any()
    far = np.maximum(np.where(shows_no_obstacle, 0, far), other_far)

    def enlarge_obstacles(surface: Array, offset: float) -> tuple[Array, Array]:
        surface = np.minimum(np.where(shows_no_obstacle, _FAR, surface), other_near)
        radius = round(offset * frame.camera.fx / distance)
        return -_dilate(-surface, radius) - offset, _dilate(far, radius) + offset

    layers = [
        enlarge_obstacles(filled, clearance),
        (own_near + _MIN_TOLERANCE, own_far - _MIN_TOLERANCE),
        enlarge_obstacles(np.minimum(near, filled), clearance + _MARGIN),
    ]
    min_depth = float(np.quantile(frame.depth[is_source][::16], 0.005)) if is_source.any() else 0.0
    plane, rests_on_support = _find_support(frame, target, is_source, noise_scale, tolerance)
    return Obstacles(np.stack([np.dstack(layer) for layer in layers], axis=2), plane, rests_on_support, min_depth)


def render_intervals(frame: Frame, instances: Sequence[PlacedObject]) -> tuple[Array, Array]:
    """Return the (H, W) depths of the nearest and the farthest surface of `instances`, or _FAR and 0."""
    shape, intrinsics = frame.depth.shape, frame.camera.intrinsics
    near, far = np.full(shape, _FAR), np.zeros(shape, np.float32)
    for model, pose in instances:
        vertices, faces = transform_points(pose, model.simplified_mesh.vertices), model.simplified_mesh.faces
        if (min_depth := vertices[:, 2].min()) <= 0:
            continue
        window, depth = render_depth(vertices, faces, np.eye(4), intrinsics, shape)
        near[window] = np.minimum(near[window], np.where(depth > 0, depth, _FAR))
        # This projective map keeps rays and planes, and reverses the order of depths.
        reversed_vertices = vertices / (2 * vertices[:, 2:] / min_depth - 1)
        window, depth = render_depth(reversed_vertices, faces, np.eye(4), intrinsics, shape)
        far[window] = np.maximum(far[window], depth / np.where(depth > 0, 2 * depth / min_depth - 1, 1))
    return near, far


def find_explained_pixels(depth: Array, rendered: Array, tolerance: float) -> Array:
    """Return where `depth` (H, W) is within the range of the `rendered` depths next to that pixel."""
    low, high = -_dilate(-rendered, _EDGE_RADIUS), _dilate(np.where(rendered < _FAR, rendered, 0), _EDGE_RADIUS)
    return np.asarray((depth > low - tolerance) & (depth < high + tolerance) & (depth > 0))


def _interpolate_holes(depth: Array) -> Array:
    """Return `depth` (H, W) with each hole interpolated along its shorter axis. It may be a wall at a grazing angle."""
    estimates, gaps = [], []
    for image in (depth, depth.T):
        columns, last = np.arange(image.shape[1]), image.shape[1] - 1
        before = np.maximum.accumulate(np.where(image > 0, columns, 0), axis=1)
        after = np.minimum.accumulate(np.where(image > 0, columns, last)[:, ::-1], axis=1)[:, ::-1]
        first, second = np.take_along_axis(image, before, 1), np.take_along_axis(image, after, 1)
        is_bounded = (first > 0) & (second > 0)
        estimates.append(
            np.where(is_bounded, first + (second - first) * (columns - before) / np.maximum(after - before, 1), _FAR)
        )
        gaps.append(np.where(is_bounded, after - before, np.inf))
    return np.where(gaps[0] < gaps[1].T, estimates[0], estimates[1].T).astype(np.float32)


def _dilate(image: Array, radius: int) -> Array:
    return cv2.dilate(image.astype(np.float32), np.ones((2 * radius + 1,) * 2, np.uint8))


def _find_support(
    frame: Frame, target: PlacedObject, mask: Array, noise_scale: float, tolerance: float
) -> tuple[Array, bool]:
    """Return the plane around `target` or else the frame's largest, if it is under `target`; and whether they touch."""
    model, pose = target
    points = transform_points(pose, model.surface.points[:500])
    distances = np.linalg.norm(frame.camera.backproject(frame.depth) - pose[:3, 3].astype(np.float32), axis=2)
    for region in (mask & (distances < _SUPPORT_RADIUS * model.diameter), mask):
        support = fit_support(frame.depth, frame.camera, noise_scale, region)
        min_height = (points @ support.plane[:3]).min() + support.plane[3]
        if np.sum(support.inliers & region) > _MIN_SUPPORT_FRACTION * region.sum() and min_height > -2 * tolerance:
            return support.plane + tolerance / 2 * _NO_PLANE, bool(min_height < tolerance)
    return _NO_PLANE, False
