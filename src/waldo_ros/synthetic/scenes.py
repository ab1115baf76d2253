"""Generated RGB-D frames of cluttered, occluded objects, with ground-truth poses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.camera import Camera
from waldo_ros.geometry.frame import Frame
from waldo_ros.geometry.mesh import Mesh
from waldo_ros.geometry.transforms import make_transform
from waldo_ros.kernels.rasterize import compute_amodal_box, compute_pixel_window, rasterize, render_depth
from waldo_ros.objects.rendering import Rendering, render_mesh
from waldo_ros.synthetic.layouts import create_background, drop_objects, sample_camera
from waldo_ros.synthetic.sensors import simulate_color_camera, simulate_depth_camera
from waldo_ros.synthetic.shapes import SHAPE_GENERATORS, sample_color

Layout = Literal["any", "table", "pile", "bin"]
VIEWS_PER_ARRANGEMENT = 3  # of settled parts, because settling takes longer than rendering


class RenderedInstance(NamedTuple):
    camera_from_object: Array
    mask: Array
    visible_fraction: float
    box: list[float]  # amodal: left, top, width and height in pixels


@dataclass(frozen=True, eq=False)
class GeneratedScene:
    frame: Frame
    targets: list[RenderedInstance]  # in the order of the input meshes


def generate_scene(
    targets: Sequence[Mesh],
    clutter: Sequence[Mesh],
    rng: np.random.Generator,
    *,
    size: tuple[int, int] = (640, 480),
    layout: Layout = "any",
    occluders: int = 0,
    roughness: float = 0.5,
) -> GeneratedScene:
    """Generate a frame of `targets` among `clutter`, with `occluders` objects between the camera and a target.

    Occluders leave a random fraction of their target visible, as a gripper would. They are sampled from `clutter` or,
    if that is empty, generated.
    """
    meshes = [*targets, *clutter]
    layout_name = rng.choice(["table", "table", "pile", "bin"]) if layout == "any" else layout
    piled, in_bin = layout_name != "table", layout_name == "bin"
    spread = np.sqrt(sum(mesh.diameter**2 for mesh in meshes)) * (
        rng.uniform(0.2, 0.3) if piled else rng.uniform(0.3, 0.45)
    )
    order = rng.permutation(len(meshes))
    world_poses = drop_objects([meshes[k] for k in order], spread, piled, rng)
    camera, camera_from_world = sample_camera(spread, in_bin, *size, rng)
    shape = size[::-1]
    scene = render_mesh(create_background(spread, in_bin, rng), camera_from_world, camera, *shape)
    scene.depth[scene.depth == 0] = np.inf
    instance_labels = np.full(shape, -1)
    flat_colors = {id(mesh): sample_color(rng) for mesh in meshes}

    def render_instance(mesh: Mesh, pose: Array, label: int) -> None:
        deformed = deform_mesh(mesh, roughness, rng)
        window = rows, columns = compute_pixel_window(deformed.vertices, pose, camera.intrinsics, shape)
        if not instance_labels[window].size:
            return
        rendering = render_mesh(
            deformed, pose, camera.cropped(columns.start, rows.start), *instance_labels[window].shape
        )
        in_front = (rendering.depth > 0) & (rendering.depth < scene.depth[window])
        instance_labels[window][in_front], scene.depth[window][in_front] = label, rendering.depth[in_front]
        scene.normals[window][in_front] = rendering.normals[in_front]
        albedo = (
            perturb_colors(rendering.albedo[in_front], rng)
            if mesh.is_textured
            else flat_colors.get(id(mesh), sample_color(rng))
        )
        scene.albedo[window][in_front] = albedo

    poses = [camera_from_world @ world_poses[k] for k in np.argsort(order)]
    for index, (mesh, pose) in enumerate(zip(meshes, poses, strict=True)):
        render_instance(mesh, pose, index)
    amodal_areas = [compute_amodal_area(mesh, pose, camera, size) for mesh, pose in zip(targets, poses, strict=False)]

    def compute_visible_fraction(k: int) -> float:
        return min(np.count_nonzero(instance_labels == k) / max(amodal_areas[k], 1), 1.0)

    for _ in range(occluders if targets else 0):
        k = max(range(len(targets)), key=lambda k: compute_visible_fraction(k) + rng.uniform(0, 0.1))
        mesh = (
            clutter[int(rng.integers(len(clutter)))]
            if clutter
            else SHAPE_GENERATORS[rng.integers(len(SHAPE_GENERATORS))](rng)
        )
        remaining_fraction = rng.uniform(0.1, 0.8) / max(compute_visible_fraction(k), 0.1)
        render_instance(
            mesh,
            _sample_occluder_pose(
                mesh, targets[k].diameter, poses[k], instance_labels == k, remaining_fraction, camera, rng
            ),
            -1,
        )
    scene = Rendering(np.where(np.isinf(scene.depth), np.float32(0), scene.depth), scene.albedo, scene.normals)

    boxes = [
        compute_amodal_box(mesh.vertices, pose, camera.intrinsics) for mesh, pose in zip(targets, poses, strict=False)
    ]
    instances = [
        RenderedInstance(poses[k], instance_labels == k, compute_visible_fraction(k), boxes[k])
        for k in range(len(targets))
    ]
    frame = Frame(
        simulate_color_camera(scene, camera, rng), simulate_depth_camera(scene, camera, roughness, rng), camera
    )
    return GeneratedScene(frame, instances)


def _sample_occluder_pose(
    mesh: Mesh,
    diameter: float,
    target_pose: Array,
    mask: Array,
    remaining_fraction: float,
    camera: Camera,
    rng: np.random.Generator,
) -> Array:
    """Return a pose in front of `target_pose` that leaves about `remaining_fraction` of `mask` visible."""
    center = target_pose[:3, 3]
    distance_ratio = max(1 - (mesh.diameter + diameter) * rng.uniform(0.4, 0.7) / np.linalg.norm(center), 0.55)
    pose = make_transform(Rotation.from_quat(rng.normal(size=4)).as_matrix(), center * distance_ratio)
    covered = rasterize(mesh.vertices, mesh.faces, pose, camera.intrinsics, *mask.shape)[0] > 0
    angle = rng.uniform(0, 2 * np.pi)
    offsets = np.outer(np.linspace(0, (mesh.diameter + diameter) / 2, 40), (np.cos(angle), np.sin(angle)))
    pixels = np.argwhere(mask)[::8, None] - (offsets * camera.fx / pose[2, 3])[:, ::-1].astype(int)
    v, u = np.clip(pixels, 0, np.array(mask.shape) - 1).T
    pose[:2, 3] += offsets[np.abs(np.sum(~covered[v, u], axis=1) - remaining_fraction * len(pixels)).argmin()]
    return pose


def deform_mesh(mesh: Mesh, roughness: float, rng: np.random.Generator) -> Mesh:
    """Deform `mesh` smoothly, to model the difference between a real object and its mesh."""
    waves = np.sin(mesh.vertices @ rng.normal(0, 4 / mesh.diameter, (3, 3)) + rng.uniform(0, 7, 3))
    vertices = mesh.vertices + roughness * 0.008 * mesh.diameter * waves
    return Mesh(vertices.astype(np.float32), mesh.faces, mesh.vertex_attributes, mesh.face_textures, mesh.textures)


def perturb_colors(albedo: Array, rng: np.random.Generator) -> Array:
    """Perturb `albedo` (N, 3), to model a different camera and illumination from those of the scan."""
    if len(albedo) and albedo.std(axis=0).max() < 0.12:
        # Most color variation in the scan of a plain object is baked-in shadow.
        albedo = albedo + rng.uniform(0.3, 1) * (albedo.mean(axis=0) - albedo)
    gray = albedo.mean(axis=1, keepdims=True)
    mixed = (gray + (albedo - gray) * np.exp(rng.normal(0, 0.22))) @ (np.eye(3) + rng.normal(0, 0.03, (3, 3)))
    return np.clip(mixed, 0.01, 1) ** np.exp(rng.normal(0, 0.2)) * np.exp(rng.normal(0, 0.15))


def compute_amodal_area(mesh: Mesh, pose: Array, camera: Camera, size: tuple[int, int]) -> int:
    """Return the silhouette's area in pixels, including the part outside the image."""
    padded_camera = camera.cropped(-size[0] / 2, -size[1] / 2)
    return int(
        np.count_nonzero(
            render_depth(mesh.vertices, mesh.faces, pose, padded_camera.intrinsics, (2 * size[1], 2 * size[0]))[1]
        )
    )
