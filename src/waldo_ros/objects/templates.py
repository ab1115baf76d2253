"""RGB-D renderings of a mesh from evenly distributed viewpoints."""

from dataclasses import dataclass

import cv2
import numpy as np

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.camera import Camera
from waldo_ros.geometry.mesh import DEFAULT_GRAY_LEVEL, Mesh
from waldo_ros.geometry.transforms import make_look_at_poses, sample_sphere_directions
from waldo_ros.objects.rendering import render_mesh

VIEW_COUNT = 42
TEMPLATE_SIZE = 224
DISTANCE_IN_RADII = 8


@dataclass(frozen=True, eq=False)
class Template:
    camera: Camera
    camera_from_object: Array
    rgb: Array  # lit, on black
    albedo: Array
    depth: Array
    normals: Array


def compute_template_poses(mesh: Mesh) -> Array:
    return make_look_at_poses(sample_sphere_directions(VIEW_COUNT), DISTANCE_IN_RADII * _compute_radius(mesh))


def render_template(mesh: Mesh, camera_from_object: Array, colored: bool) -> Template:
    focal = 0.98 * TEMPLATE_SIZE / 2 * np.sqrt(DISTANCE_IN_RADII**2 - 1)
    camera = Camera(focal, focal, (TEMPLATE_SIZE - 1) / 2, (TEMPLATE_SIZE - 1) / 2)
    # Supersampled 2x against texture aliasing; the even pixels coincide with the template's.
    supersampled = render_mesh(
        mesh,
        camera_from_object,
        Camera(*(2 * value for value in camera.intrinsics)),
        2 * TEMPLATE_SIZE,
        2 * TEMPLATE_SIZE,
    )
    coverage = (supersampled.depth > 0).astype(np.float32)
    albedo = supersampled.albedo if colored else cv2.merge([coverage * DEFAULT_GRAY_LEVEL] * 3)
    shading = (0.6 - 0.4 * supersampled.normals[..., 2]) if colored else (0.3 - 0.7 * supersampled.normals[..., 2])
    rgb = cv2.convertScaleAbs(_downsample(albedo * cv2.merge([shading] * 3)), alpha=255)
    albedo = _downsample(albedo) / cv2.merge([np.maximum(_downsample(coverage), 1e-6)] * 3)
    return Template(
        camera,
        camera_from_object,
        rgb,
        albedo,
        _take_even_pixels(supersampled.depth),
        _take_even_pixels(supersampled.normals),
    )


def _downsample(image: Array) -> Array:
    return _take_even_pixels(cv2.GaussianBlur(image, (3, 3), 0))


def _take_even_pixels(image: Array) -> Array:
    return cv2.resize(image, (TEMPLATE_SIZE, TEMPLATE_SIZE), interpolation=cv2.INTER_NEAREST)


def _compute_radius(mesh: Mesh) -> float:
    return float(np.linalg.norm(mesh.vertices, axis=1).max())
