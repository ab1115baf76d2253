"""Generated objects: textured cartons and cans, solids of revolution, and block assemblies. Sizes are in meters."""

import string

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.mesh import Mesh
from waldo_ros.geometry.transforms import make_transform, transform_points


def generate_texture(rng: np.random.Generator, side: int = 512) -> Array:
    """Return a (side, side, 3) packaging texture: rectangles, ellipses and text in a few colors."""
    palette = [sample_color(rng) * 255 for _ in range(3)] + [np.full(3, 240), np.full(3, 25)]
    texture = np.full((side, side, 3), palette[0], np.uint8)
    for _ in range(int(np.exp(rng.uniform(4, 6.2)))):
        color, shape_draw = palette[rng.integers(len(palette))].tolist(), rng.random()
        x, y = rng.integers(0, side, 2).tolist()
        width, height = (side * np.exp(rng.uniform(-4.8, -2.2, 2))).astype(int).tolist()
        if shape_draw < 0.2:
            cv2.rectangle(texture, (x - width, y - height), (x + width, y + height), color, -1)
        elif shape_draw < 0.45:
            cv2.ellipse(texture, (x, y), (width, height), rng.uniform(0, 180), 0, 360, color, -1, cv2.LINE_AA)
        else:
            word, size = "".join(rng.choice(list(string.ascii_letters), rng.integers(3, 9))), rng.uniform(0.4, 1.3)
            cv2.putText(
                texture, word, (x - 50, y), cv2.FONT_HERSHEY_DUPLEX, size, color, 1 + int(size * 1.5), cv2.LINE_AA
            )
    return texture


def sample_color(rng: np.random.Generator) -> Array:
    hsv = np.array([[[rng.uniform(0, 360), rng.uniform(0, 1) ** 0.7, rng.uniform(0.25, 0.95)]]], np.float32)
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)[0, 0]


def create_grid_mesh(points: Array, uv: Array, texture: Array | None = None) -> Mesh:
    """Triangulate the (rows, columns, 3) grid `points`."""
    index = np.arange(points.shape[0] * points.shape[1]).reshape(points.shape[:2])
    a, b, c, d = index[:-1, :-1], index[:-1, 1:], index[1:, 1:], index[1:, :-1]
    faces = np.stack([a, b, c, a, c, d], axis=-1).reshape(-1, 3)
    return Mesh.from_arrays(points.reshape(-1, 3), faces, uv=uv.reshape(-1, 2), texture=texture)


def create_uv_grid(rows: int, columns: int) -> Array:
    return np.stack(np.meshgrid(np.linspace(0, 1, columns), np.linspace(0, 1, rows)), axis=-1)


def create_box(size: Array, texture: Array | None = None) -> Mesh:
    sides, uv_grid = [], create_uv_grid(4, 4)
    for side in range(6):
        points = np.roll(np.dstack([uv_grid - 0.5, np.full((4, 4), side % 2 - 0.5)]), side // 2, axis=-1)
        spans = np.roll(size, -(side // 2))[:2] / size.max()
        sides.append(create_grid_mesh(points * size, (0.01 + 0.98 * uv_grid * spans + (side % 3, side // 3)) / (3, 2)))
    joined = Mesh.concatenate(sides)
    return Mesh.from_arrays(joined.vertices, joined.faces, uv=joined.vertex_attributes[:, 3:], texture=texture)


def revolve_profile(radii: Array, heights: Array, texture: Array | None = None) -> Mesh:
    """Revolve the profile of `radii` and `heights` about z, closed at both ends."""
    radii, heights = np.r_[0, radii, 0], np.r_[heights[0], heights, heights[-1]]
    uv = create_uv_grid(len(radii), 41)
    arc_length = np.r_[0, np.hypot(np.diff(radii), np.diff(heights)).cumsum()]
    angle, uv[..., 1] = uv[..., 0] * 2 * np.pi, (arc_length / arc_length[-1])[:, None]
    points = np.dstack([radii[:, None] * np.cos(angle), radii[:, None] * np.sin(angle), heights[:, None] + 0 * angle])
    return create_grid_mesh(points, 0.999 * uv, texture)


def transform_mesh(mesh: Mesh, pose: Array) -> Mesh:
    vertices = transform_points(pose, mesh.vertices).astype(np.float32)
    return Mesh(vertices, mesh.faces, mesh.vertex_attributes, mesh.face_textures, mesh.textures)


def center_mesh(mesh: Mesh) -> Mesh:
    return transform_mesh(mesh, make_transform(np.eye(3), -(mesh.vertices.min(axis=0) + mesh.vertices.max(axis=0)) / 2))


def generate_carton(rng: np.random.Generator) -> Mesh:
    return create_box(rng.uniform((0.05, 0.08, 0.025), (0.12, 0.18, 0.07)), generate_texture(rng, 768))


def generate_can(rng: np.random.Generator) -> Mesh:
    return center_mesh(
        revolve_profile(
            np.full(2, rng.uniform(0.028, 0.045)), np.array([0, rng.uniform(0.05, 0.13)]), generate_texture(rng)
        )
    )


def generate_bottle(rng: np.random.Generator) -> Mesh:
    radii = rng.uniform(0.028, 0.04) * np.array([0.9, 1, rng.uniform(0.85, 1.1), 0.9, 0.45, 0.45])
    heights = rng.uniform(0.12, 0.19) * np.array([0, 0.05, 0.35, rng.uniform(0.5, 0.7), 0.82, 1])
    flattened = make_transform(np.diag([1, rng.uniform(0.55, 1), 1]), 0)
    return center_mesh(transform_mesh(revolve_profile(radii, heights, generate_texture(rng)), flattened))


def generate_turned_part(rng: np.random.Generator) -> Mesh:
    radii = np.repeat(rng.uniform(0.012, 0.04, 3), 2)
    return center_mesh(revolve_profile(radii, np.repeat(np.r_[0, rng.uniform(0.012, 0.04, 3).cumsum()], 2)[1:-1]))


def generate_assembly(rng: np.random.Generator) -> Mesh:
    """Return an uncolored block with bosses and ribs, like a casting."""
    size = rng.uniform((0.05, 0.035, 0.02), (0.12, 0.07, 0.045))
    parts = [create_box(size)]
    for _ in range(rng.integers(3, 6)):
        boss = revolve_profile(np.full(2, rng.uniform(0.009, 0.02)), np.array([-1, 1]) * rng.uniform(0.015, 0.035))
        part = boss if rng.random() < 0.5 else create_box(rng.uniform(0.015, 0.06, 3))
        rotation = Rotation.from_euler("xy", rng.integers(0, 2, 2) * 90, degrees=True).as_matrix()
        parts.append(
            transform_mesh(part, make_transform(rotation, rng.choice([-1, 1], 3) * rng.uniform(0.2, 0.55, 3) * size))
        )
    return center_mesh(Mesh.concatenate(parts))


SHAPE_GENERATORS = (generate_carton, generate_can, generate_assembly, generate_bottle, generate_turned_part)
