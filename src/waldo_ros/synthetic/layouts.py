"""Scene layouts: objects dropped on a table or into a bin, and a camera pose. World z is up."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.camera import Camera
from waldo_ros.geometry.mesh import Mesh
from waldo_ros.geometry.transforms import (
    invert_transform,
    make_local_frames,
    make_transform,
    make_translation,
    transform_points,
)
from waldo_ros.kernels.rasterize import rasterize
from waldo_ros.synthetic.shapes import (
    create_box,
    create_grid_mesh,
    create_uv_grid,
    generate_texture,
    sample_color,
    transform_mesh,
)

BIN_MARGIN = 0.11  # meters from the farthest object center to the middle of a wall
_CELL_COUNT, _CELL_SIZE, _CAMERA_DISTANCE = 300, 0.004, 100.0  # of the height map; nearly orthographic at this distance


def drop_objects(meshes: Sequence[Mesh], spread: float, piled: bool, rng: np.random.Generator) -> list[Array]:
    """Drop each of `meshes` at the lowest of a few random positions, and return their `world_from_object`."""
    heights, poses = np.zeros((_CELL_COUNT, _CELL_COUNT)), []
    for mesh in meshes:
        candidates = []
        for _ in range(3 if piled else 8):
            rotation = Rotation.from_euler("z", rng.uniform(0, 2 * np.pi)) * _sample_resting_rotation(piled, rng)
            pose = make_transform(rotation.as_matrix(), np.append(rng.uniform(-spread, spread, 2), 0))
            bottom, top = _render_height_maps(mesh, pose)
            z_offset = max(np.max(heights - bottom), -transform_points(pose, mesh.vertices)[:, 2].min())
            candidates.append((z_offset + bottom.min(), z_offset, pose, top))
        _, z_offset, pose, top = min(candidates, key=lambda candidate: round(candidate[0], 2))
        heights = np.maximum(heights, top + z_offset)
        poses.append(make_translation((0, 0, z_offset)) @ pose)
    return poses


def _sample_resting_rotation(piled: bool, rng: np.random.Generator) -> Rotation:
    side = Rotation.from_euler(
        "xy", [(0, 0), (0, 0), (90, 0), (-90, 0), (0, 90), (0, -90), (180, 0)][rng.integers(7)], True
    )
    return Rotation.from_rotvec(rng.normal(0, 0.35 if piled else 0.02, 3)) * side


def _render_height_maps(mesh: Mesh, pose: Array) -> tuple[Array, Array]:
    intrinsics = _CAMERA_DISTANCE / _CELL_SIZE, _CAMERA_DISTANCE / _CELL_SIZE, _CELL_COUNT / 2, _CELL_COUNT / 2
    below, above = (
        rasterize(
            mesh.vertices,
            mesh.faces,
            make_transform(np.diag([1, 1, up]), (0, 0, _CAMERA_DISTANCE)) @ pose,
            intrinsics,
            _CELL_COUNT,
            _CELL_COUNT,
        )[0]
        for up in (1, -1)
    )
    return np.where(below > 0, below - _CAMERA_DISTANCE, np.inf), np.where(above > 0, _CAMERA_DISTANCE - above, -np.inf)


def create_background(spread: float, bin_walls: bool, rng: np.random.Generator) -> Mesh:
    """Create a table, a floor, a wall, surrounding boxes and, if `bin_walls`, a bin."""

    def create_plane(size: float, pose: Array, high_contrast: bool) -> Mesh:
        uv = create_uv_grid(24, 24)
        texture_weight = rng.uniform(0.5, 1) if high_contrast else rng.uniform(0, 0.15)
        colors = texture_weight * generate_texture(rng) + (1 - texture_weight) * 200 * sample_color(rng)
        texture = (colors + rng.uniform(0, 1) * (colors.mean(axis=2, keepdims=True) - colors)).astype(np.uint8)
        return transform_mesh(
            create_grid_mesh(np.dstack([(uv - 0.5) * size, np.zeros((24, 24))]), uv * 2, texture), pose
        )

    table_half_size = spread + rng.uniform(0.15, 0.5)
    parts = [
        create_plane(2 * table_half_size, np.eye(4), rng.random() < 0.5),
        create_plane(8, make_translation((0, 0, -0.7)), rng.random() < 0.5),
        create_plane(
            5,
            make_transform(
                Rotation.from_euler("x", 90, True).as_matrix(), (0, table_half_size + rng.uniform(0, 1.5), 0)
            ),
            True,
        ),
    ]
    for angle in rng.uniform(0, np.pi, rng.integers(0, 7)):
        size, rotation = rng.uniform(0.04, 0.3, 3), Rotation.from_euler("z", rng.uniform(0, np.pi)).as_matrix()
        position = (spread + 0.3) * np.array([np.cos(angle), np.sin(angle), 0]) + (0, 0, size[2] / 2)
        parts.append(transform_mesh(create_box(size, generate_texture(rng)), make_transform(rotation, position)))
    if bin_walls:
        bin_half_size, height, color = spread + BIN_MARGIN, rng.uniform(0.06, 0.15), sample_color(rng)
        wall = transform_mesh(
            create_box(np.array([2 * bin_half_size, 0.008, height])), make_translation((0, bin_half_size, height / 2))
        )
        wall.vertex_attributes[:, :3] = color
        parts += [
            transform_mesh(wall, make_transform(Rotation.from_euler("z", 90 * k, True).as_matrix(), 0))
            for k in range(4)
        ]
    return Mesh.concatenate(parts)


def sample_camera(
    spread: float, steep: bool, width: int, height: int, rng: np.random.Generator
) -> tuple[Camera, Array]:
    """Return a random camera and its `camera_from_world`."""
    focal = width * rng.uniform(0.68, 1.0)
    camera = Camera(focal, focal * rng.uniform(0.99, 1.01), *(rng.uniform(0.48, 0.52, 2) * (width, height)).tolist())
    elevation, azimuth = np.radians(rng.uniform((55 if steep else 15, -140), (85, -40)))
    direction = np.array([np.cos(elevation) * np.cos(azimuth), np.cos(elevation) * np.sin(azimuth), np.sin(elevation)])
    distance = max(0.5, (spread + 0.03) * 2 * focal / height) * rng.uniform(0.85, 1.45)
    right = np.cross((0, 0, 1), direction) + rng.normal(0, 0.05, 3)
    return camera, invert_transform(make_local_frames(direction * distance + (0, 0, 0.04), -direction, right))
