"""Generated frames of physically settled parts of any size, through each type of depth camera."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.camera import Camera
from waldo_ros.geometry.frame import Frame
from waldo_ros.geometry.mesh import Mesh
from waldo_ros.geometry.transforms import (
    invert_transform,
    make_local_frames,
    make_transform,
    normalize_vectors,
    transform_points,
)
from waldo_ros.kernels.rasterize import compute_amodal_box, rasterize
from waldo_ros.objects.rendering import Rendering, render_mesh
from waldo_ros.synthetic.depth_cameras import CameraType, DepthScene, simulate_depth
from waldo_ros.synthetic.layouts import BIN_MARGIN, create_background
from waldo_ros.synthetic.machine_parts import sample_log_uniform
from waldo_ros.synthetic.scenes import (
    GeneratedScene,
    RenderedInstance,
    compute_amodal_area,
    deform_mesh,
    perturb_colors,
)
from waldo_ros.synthetic.sensors import sample_smooth_noise, simulate_color_camera
from waldo_ros.synthetic.shapes import create_grid_mesh, create_uv_grid, sample_color, transform_mesh

IMAGE_SIZE = 512, 384
_REFERENCE_HALF_WIDTH = 0.25  # meters; backgrounds are made for this size, and then scaled
# Distances in meters, then focal lengths in pixels. The image is a crop of the real camera's.
_CONSUMER_RANGES, _SCANNER_RANGES = ((0.25, 1.5), (380, 1400)), ((0.3, 2.0), (900, 4500))
_APPARENT_DIAMETER_RANGE = 42, 230  # pixels


class Arrangement(NamedTuple):
    meshes: list[Mesh]  # the targets come first
    poses: list[Array]  # world_from_object
    material_indices: list[int]  # meshes with the same index have the same color and finish
    target_count: int
    background: Mesh
    in_bin: bool


class Optics(NamedTuple):
    distance: float  # meters
    focal_length: float  # pixels


def sample_optics(diameter: float, camera_type: CameraType, rng: np.random.Generator) -> Optics | None:
    """Return optics that suit a part of `diameter` meters, or None if that type of camera has none."""
    distances, focal_lengths = _SCANNER_RANGES if camera_type == "scanner" else _CONSUMER_RANGES
    for _ in range(50):
        distance = sample_log_uniform(*distances, rng)
        focal_length = sample_log_uniform(*_APPARENT_DIAMETER_RANGE, rng) * distance / diameter
        if focal_lengths[0] < focal_length < focal_lengths[1] and distance > 2.5 * diameter:
            return Optics(distance, focal_length)
    return None


def create_surroundings(half_width: float, in_bin: bool, rng: np.random.Generator) -> Mesh:
    """Create a background whose bin, if any, has inner walls at ±`half_width` meters. Half have a large plain table."""
    parts = [create_background(_REFERENCE_HALF_WIDTH - BIN_MARGIN + 0.004, in_bin, rng)]
    if rng.random() < 0.55:
        uv, saturation = create_uv_grid(32, 32), rng.uniform(0, 1) ** 2
        parts.append(create_grid_mesh(np.dstack([4 * uv - 2, np.full(uv.shape[:2], 1e-4)]), uv))
        parts[1].vertex_attributes[:, :3] = saturation * sample_color(rng) + (1 - saturation) * rng.uniform(0.2, 0.9)
    return transform_mesh(Mesh.concatenate(parts), make_transform(np.eye(3) * half_width / _REFERENCE_HALF_WIDTH, 0))


def render_arrangement(
    arrangement: Arrangement,
    camera_type: CameraType,
    optics: Optics,
    rng: np.random.Generator,
    camera_from_world: Array | None = None,
) -> GeneratedScene:
    """Without `camera_from_world`, the viewpoint is random."""
    camera = Camera(optics.focal_length, optics.focal_length, *(rng.uniform(0.4, 0.6, 2) * IMAGE_SIZE).tolist())
    if camera_from_world is None:
        camera_from_world = _sample_camera_pose(arrangement, optics.distance, rng)
    shape = IMAGE_SIZE[::-1]
    poses = [camera_from_world @ pose for pose in arrangement.poses]
    shape_error = rng.uniform(0, 0.25 if camera_type == "scanner" else 1)
    parts = [
        transform_mesh(deform_mesh(mesh, shape_error, rng), pose)
        for mesh, pose in zip(arrangement.meshes, poses, strict=True)
    ]
    parts.append(transform_mesh(arrangement.background, camera_from_world))
    scene_mesh = Mesh.concatenate(parts)
    textures = list({id(texture): texture for texture in scene_mesh.textures}.values())
    texture_indices = [[*map(id, textures)].index(id(texture)) for texture in scene_mesh.textures]
    face_textures = np.array([*texture_indices, -1])[scene_mesh.face_textures]
    scene_mesh = Mesh(scene_mesh.vertices, scene_mesh.faces, scene_mesh.vertex_attributes, face_textures, textures)
    rendering = render_mesh(scene_mesh, np.eye(4), camera, *shape)
    face_indices = rasterize(scene_mesh.vertices, scene_mesh.faces, np.eye(4), camera.intrinsics, *shape)[1]
    labels = np.repeat(np.arange(len(parts)), [len(part.faces) for part in parts])[face_indices]
    rendering.depth[rendering.depth == 0] = 10 * optics.distance

    gloss, translucency = _apply_materials(rendering.albedo, labels, arrangement, optics, rng)
    exposure = np.float32(np.clip(0.8 / np.quantile(rendering.albedo[::8, ::8], 0.9), 1, 2.5))
    exposed = replace(rendering, albedo=exposure * rendering.albedo)
    rgb = simulate_color_camera(exposed, camera, rng, partial(_cast_shadows, scene_mesh, rendering, camera))
    if camera_type == "scanner" and rng.random() < 0.6:
        rgb = cv2.cvtColor(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    depth = simulate_depth(DepthScene(rendering, camera, rgb, gloss, translucency), camera_type, rng)
    instances = []
    for index, (mesh, pose) in enumerate(zip(arrangement.meshes[: arrangement.target_count], poses, strict=False)):
        mask, area = labels == index, compute_amodal_area(mesh, pose, camera, IMAGE_SIZE)
        box = compute_amodal_box(mesh.vertices, pose, camera.intrinsics)
        instances.append(RenderedInstance(pose, mask, min(np.count_nonzero(mask) / max(area, 1), 1.0), box))
    return GeneratedScene(Frame(rgb, depth, camera), instances)


def _sample_camera_pose(arrangement: Arrangement, distance: float, rng: np.random.Generator) -> Array:
    elevation, azimuth = np.radians(rng.uniform((60 if arrangement.in_bin else 25, -140), (89, -40)))
    direction = np.array([np.cos(elevation) * np.cos(azimuth), np.cos(elevation) * np.sin(azimuth), np.sin(elevation)])
    positions = np.array([pose[:3, 3] for pose in arrangement.poses])
    center = (positions.mean(axis=0) + positions[0]) / 2
    right = np.cross((0, 0, 1), direction) + rng.normal(0, 0.05, 3)
    return invert_transform(make_local_frames(center + distance * direction, -direction, right))


def _apply_materials(
    albedo: Array, labels: Array, arrangement: Arrangement, optics: Optics, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Color the objects in `albedo` (H, W, 3), and return the (H, W) gloss and translucency."""
    gloss, translucency = np.zeros((2, *labels.shape), np.float32)
    materials = np.array([*arrangement.material_indices, -1])[labels]
    for material in sorted(set(arrangement.material_indices)):
        mask, mesh = materials == material, arrangement.meshes[arrangement.material_indices.index(material)]
        if mesh.is_textured:
            albedo[mask] = perturb_colors(albedo[mask], rng)
            continue
        albedo[mask] = _sample_finish_color(rng)
        if rng.random() < 0.25:  # an assembly of parts in different colors
            wavelength = 0.35 * mesh.diameter * optics.focal_length / optics.distance
            albedo[mask & (sample_smooth_noise(mask.shape, wavelength, rng) > 0.6)] = _sample_finish_color(rng)
        gloss[mask] = rng.uniform(0.4, 1) * (rng.random() < 0.3)
        translucency[mask] = rng.uniform(0, min(0.006, 0.05 * mesh.diameter)) * (rng.random() < 0.3)
    albedo *= np.exp(0.25 * gloss * sample_smooth_noise(labels.shape, 7, rng))[..., None]
    return gloss, translucency


def _sample_finish_color(rng: np.random.Generator) -> Array:
    """Return the albedo of a black part, a gray or metal one, or a colored one."""
    options: Sequence[Array] = (
        rng.uniform(0.04, 0.18) * rng.uniform(0.85, 1.15, 3),
        rng.uniform(0.3, 0.9) * rng.uniform(0.93, 1.07, 3),
        sample_color(rng),
    )
    return options[rng.choice(3, p=(0.25, 0.3, 0.45))]


def _cast_shadows(scene_mesh: Mesh, rendering: Rendering, camera: Camera, light_direction: Array) -> Array:
    """Return the (H, W) attenuation of a distant light, by a shadow map of `scene_mesh` in the camera's frame."""
    points, distance = camera.backproject(rendering.depth), float(np.median(rendering.depth))
    height, width = rendering.depth.shape
    light_position = points[height // 2, width // 2] + 2 * distance * light_direction
    right = normalize_vectors(np.cross(light_direction, (0.01, 1, 0.02)))
    light_from_camera = invert_transform(make_local_frames(light_position, -light_direction, right))
    light = Camera(1.5 * camera.fx, 1.5 * camera.fx, width / 2, width / 2)
    shadow_map = rasterize(scene_mesh.vertices, scene_mesh.faces, light_from_camera, light.intrinsics, width, width)[0]
    offset_points = points + np.float32(2 * distance / camera.fx) * rendering.normals
    light_points = transform_points(light_from_camera.astype(np.float32), offset_points)
    light_points[..., 2] = np.maximum(light_points[..., 2], 1e-3)
    occluder_depth = cv2.remap(shadow_map, light.project(light_points).astype(np.float32), None, cv2.INTER_NEAREST)
    is_lit = (occluder_depth == 0) | (occluder_depth >= light_points[..., 2])
    return cv2.GaussianBlur(is_lit.astype(np.float32), (0, 0), 1.5)
