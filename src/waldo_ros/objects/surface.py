"""An object's outer surface as evenly spaced points, merged from its templates."""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.spatial import cKDTree

from waldo_ros.geometry.arrays import Array, average_groups
from waldo_ros.geometry.transforms import invert_transform, normalize_vectors, transform_points
from waldo_ros.kernels.launch import pack_struct, to_tensor
from waldo_ros.kernels.ppf import MAX_ANCHORS
from waldo_ros.kernels.projection import COLOR_BLUR_SIGMA, POINT_SPACING
from waldo_ros.kernels.rigid_fit import sample_farthest_points
from waldo_ros.kernels.structs import LibraryData
from waldo_ros.kernels.thinning import thin_points
from waldo_ros.objects.templates import Template

ANCHOR_SPACING = 0.045  # diameters
MAX_POINTS = 16000
_THICKNESS_POINT_COUNT, _THICKNESS_PROBE_COUNT = 2000, 64
_MIN_THICKNESS = 0.002  # diameters


class Surface(NamedTuple):
    """Points in farthest-point order: any prefix covers the object evenly."""

    points: Array
    normals: Array
    colors: Array  # (2, N, 3): sharp, and blurred by COLOR_BLUR_SIGMA
    anchor_indices: Array  # the anchor that each point belongs to
    area: float
    diameter: float


class Anchors(NamedTuple):
    """A sparse subset with its neighborhoods' mean normals. Votes and appearance similarity are per anchor."""

    points: Array
    normals: Array
    colors: Array  # (3, N, 3): the neighborhood's mean, and its two most dissimilar colors
    surface_indices: Array
    spacing: float


def pack_surface(surface: Surface, **fields: torch.Tensor) -> Any:
    """Return the LibraryData, on the CPU, of one asymmetric object that is still being onboarded."""
    return pack_struct(
        LibraryData,
        diameters=to_tensor([surface.diameter], np.float32),
        point_offsets=to_tensor([0, len(surface.points)], np.int32),
        points=to_tensor(surface.points, np.float32),
        normals=to_tensor(surface.normals, np.float32),
        symmetry_offsets=to_tensor([0, 1], np.int32),
        symmetries=torch.eye(4)[None],
        axis_counts=to_tensor([0], np.int32),
        pivots=torch.zeros(1, 3),
        **fields,
    )


def sample_surface(templates: list[Template], diameter: float) -> tuple[Surface, Anchors]:
    points, normals, colors = (
        np.concatenate(part) for part in zip(*map(_backproject_template, templates), strict=True)
    )
    shuffled = np.random.default_rng(0).permutation(len(points))
    points, normals, colors = (column.take(shuffled, axis=0) for column in (points, normals, colors))
    kept, group_indices, spacing = _thin_to_limit(points, normals, POINT_SPACING * diameter, 0.0, MAX_POINTS)
    order = sample_farthest_points(to_tensor([points[kept]], np.float32), len(kept))[0].numpy()
    points = points[kept][order]
    normals = normalize_vectors(average_groups(normals, group_indices, len(kept)))[order]
    colors = average_groups(colors, group_indices, len(kept))[order]
    # The surface area per point of a random packing is about 1.55 * spacing**2.
    area = len(points) * 1.55 * spacing**2

    kept, anchor_indices, spacing = _thin_to_limit(points, normals, ANCHOR_SPACING * diameter, 0.6, MAX_ANCHORS)
    anchor_normals = normalize_vectors(average_groups(normals, anchor_indices, len(kept)))
    anchors = Anchors(
        points[kept], anchor_normals, _compute_color_ranges(colors, anchor_indices, len(kept)), kept, spacing
    )
    color_layers = np.stack([colors, _blur_colors(points, normals, colors, COLOR_BLUR_SIGMA * diameter)])
    return Surface(points, normals, color_layers, anchor_indices, area, diameter), anchors


def measure_thickness(surface: Surface) -> float:
    """Return the median distance in meters from a point of `surface` to the opposite side of its material."""
    points, normals = surface.points[:_THICKNESS_POINT_COUNT], surface.normals[:_THICKNESS_POINT_COUNT]
    thicknesses = np.full(_THICKNESS_PROBE_COUNT, surface.diameter)
    # The last points are the least likely to lie on an edge.
    for k, (point, normal) in enumerate(zip(points[::-1], normals[::-1][:_THICKNESS_PROBE_COUNT], strict=False)):
        offsets = point - points[(normals @ normal < -0.5) & ((point - points) @ normal > 0)]
        if len(offsets):
            thicknesses[k] = offsets[np.square(offsets).sum(axis=1).argmin()] @ normal
    return max(float(np.median(thicknesses)), _MIN_THICKNESS * surface.diameter)


def _backproject_template(template: Template) -> tuple[Array, Array, Array]:
    pixels = np.flatnonzero(template.normals[..., 2] < -0.3)
    object_from_camera = invert_transform(template.camera_from_object).astype(np.float32)
    points, normals, colors = (
        image.reshape(-1, 3).take(pixels, axis=0)
        for image in (template.camera.backproject(template.depth), template.normals, template.albedo)
    )
    return transform_points(object_from_camera, points), normals @ object_from_camera[:3, :3].T, colors


def _thin_to_limit(
    points: Array, normals: Array, spacing: float, cosine: float, max_count: int
) -> tuple[Array, Array, float]:
    while True:
        kept, group_indices = thin_points(points, normals, spacing, cosine)
        if len(kept) <= max_count:
            return kept, group_indices, spacing
        spacing *= 1.02 * float(np.sqrt(len(kept) / max_count))


def _compute_color_ranges(colors: Array, anchor_indices: Array, anchor_count: int) -> Array:
    layers = [average_groups(colors, anchor_indices, anchor_count)]
    for _ in range(2):
        by_distance = np.lexsort((np.linalg.norm(colors - layers[-1][anchor_indices], axis=1), anchor_indices))
        layers.append(colors[by_distance[np.bincount(anchor_indices).cumsum() - 1]])
    mean = layers[0]
    return mean + np.float32(0.75) * (np.stack(layers) - mean)


def _blur_colors(points: Array, normals: Array, colors: Array, sigma: float) -> Array:
    distances, neighbors = cKDTree(points).query(points, k=min(32, len(points)))
    weights = np.exp(-0.5 * (distances / sigma) ** 2) * (np.einsum("nkc,nc->nk", normals[neighbors], normals) > -0.2)
    return (np.einsum("nk,nkc->nc", weights, colors[neighbors]) / weights.sum(axis=1, keepdims=True)).astype(np.float32)
