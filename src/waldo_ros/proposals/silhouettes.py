"""Hypotheses from a depth hole: the precomputed views whose silhouettes have its convex hull, at some roll.

A convex hull is described by its support function, which is its extent in each direction. A roll shifts that function,
and a translation adds a first harmonic to it.
"""

import math
from collections.abc import Sequence

import cv2
import numpy as np
import torch

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.camera import Camera
from waldo_ros.hypotheses import HypothesisBatch
from waldo_ros.kernels.launch import to_tensor
from waldo_ros.objects.library import ObjectLibrary
from waldo_ros.objects.views import SUPPORT_DIRECTIONS, compute_support_functions
from waldo_ros.scene.holes import Hole

_MAX_ERROR = 0.08  # the root mean square difference of two support functions, relative to the hole's mean extent
_NEAR_MARGIN, _FAR_MARGIN = 0.6, 0.3  # diameters, by which an object's center may be outside the depths around its hole
_MAX_DEPTH_RANGE = 1.0  # diameters; what lies farther beyond the nearest surface is background
_MIN_AREA_RATIO = 0.65  # of a hole to a silhouette
_ROLLS = np.array([[[x, -y, 0], [y, x, 0], [0, 0, 1]] for x, y in SUPPORT_DIRECTIONS])
_SHIFTED_INDICES = np.add.outer(range(len(_ROLLS)), range(len(_ROLLS))) % len(_ROLLS)


def propose_from_silhouettes(
    library: ObjectLibrary, camera: Camera, holes: Sequence[Hole], object_indices: torch.Tensor, count: int
) -> HypothesisBatch:
    """Return up to `count` hypotheses for each hole and each of `object_indices`. The logits are negative errors."""
    device, silhouettes = library.device, library.silhouettes
    rotations, profiles, ranges, solid_angles = (
        to_tensor(np.stack(column), np.float32, device)
        for column in zip(*(_describe_hole(hole, camera) for hole in holes), strict=True)
    )
    rows, roll_count = object_indices.long(), len(SUPPORT_DIRECTIONS)
    extents, diameters = silhouettes.extents[rows], silhouettes.diameters[rows, None, None]
    # Dimensions are objects, holes, views and rolls.
    hole_means = profiles[:, 0].mean(dim=-1)[:, None]
    near, far = ranges[:, :1], torch.minimum(ranges[:, 1:], ranges[:, :1] + _MAX_DEPTH_RANGE * diameters)
    distances = extents.mean(dim=-1)[:, None] / hole_means
    distances = distances.clamp(near - _NEAR_MARGIN * diameters, far + _FAR_MARGIN * diameters)
    is_too_sparse = solid_angles[:, None] * distances**2 < _MIN_AREA_RATIO * silhouettes.areas[rows, None]
    products = torch.einsum("ovd,hrd->ohvr", extents, profiles)
    squares = extents.square().sum(dim=-1)[:, None] / distances**2 + profiles[:, 0].square().sum(dim=-1)[:, None]
    squares, gains = squares.masked_fill(is_too_sparse, torch.inf), 2 / distances
    # The best hypotheses are among the views whose best rolls are best.
    views = (squares - gains * products.amax(dim=-1)).topk(min(count, extents.shape[1]), largest=False).indices
    products = products.take_along_dim(views[..., None], dim=2)
    errors = squares.gather(2, views)[..., None] - gains.gather(2, views)[..., None] * products
    errors, indices = errors.flatten(2).topk(count, largest=False)
    errors = (errors.clamp_min(0) / roll_count).sqrt() / hole_means
    views, rolls = views.gather(2, indices // roll_count), indices % roll_count
    camera_from_view = rotations[torch.arange(len(holes), device=device)[:, None], rolls]
    positions = torch.cat([-silhouettes.centers[rows[:, None, None], views], distances.gather(2, views)[..., None]], -1)
    batch = HypothesisBatch.from_tensors(
        (camera_from_view @ silhouettes.rotations[rows[:, None, None], views]).flatten(1, 2),
        (camera_from_view @ positions[..., None]).flatten(1, 2)[..., 0],
        object_indices,
        errors.flatten(1) < _MAX_ERROR,
    )
    batch.logits.copy_(-errors.flatten(1))
    return batch


def _describe_hole(hole: Hole, camera: Camera) -> tuple[Array, Array, Array, Array]:
    """Describe `hole` in a virtual camera that faces its center.

    Return that camera's rotation at each roll (rolls, 3, 3), the hull's support function in each (rolls, directions),
    the range of distances (2,) around the hole, and its solid angle.
    """
    fx, fy, cx, cy = camera.intrinsics
    rays = np.column_stack([(hole.hull - (cx, cy)) / (fx, fy), np.ones(len(hole.hull))])
    axis = rays.mean(axis=0)
    for _ in range(2):
        local = rays @ (rotation := _face_direction(axis))
        extents, center = compute_support_functions(local[:, :2] / local[:, 2:])
        axis = rotation @ (*center, 1)
    profiles = extents[_SHIFTED_INDICES] + 0.7 / fx  # the hull is of inner pixels
    cosine = axis[2] / np.linalg.norm(axis)
    return (
        _face_direction(axis) @ _ROLLS,
        profiles,
        np.array([hole.near, hole.far]) / cosine,
        hole.pixel_count * cosine**3 / (fx * fy),
    )


def _face_direction(direction: Array) -> Array:
    """Return the smallest rotation (3, 3) that takes the z axis to `direction`."""
    x, y, z = direction.tolist()
    radius = max(math.hypot(x, y), 1e-12)
    return np.asarray(cv2.Rodrigues(np.array([-y, x, 0]) * math.atan2(radius, z) / radius)[0])
