"""Meshes for generated scenes: a directory's files, generated shapes, and random variants of both."""

import re
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from waldo_ros.errors import InputError
from waldo_ros.geometry.mesh import Mesh
from waldo_ros.geometry.transforms import make_transform
from waldo_ros.io.mesh_files import MESH_SUFFIXES, read_mesh
from waldo_ros.synthetic.shapes import (
    SHAPE_GENERATORS,
    generate_assembly,
    generate_texture,
    sample_color,
    transform_mesh,
)

_HOLD_OUT_INTERVAL = 7  # one family in this many is held out
_GRASPABLE_DIAMETER_RANGE = (0.04, 0.26)  # meters


def list_mesh_files(directory: Path) -> list[Path]:
    files = sorted(path for path in directory.rglob("*") if path.suffix.lower() in MESH_SUFFIXES)
    if not files:
        raise InputError(f"{directory} holds no mesh files")
    return files


def split_by_family(files: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Return the training and the held-out `files`, split by the first word of their names (a_cups, b_cups).

    If all names have the same first word (obj_000001), each file is a separate family.
    """
    families = [next(iter(re.findall(r"[^\W\d_]{3,}", path.stem.lower())), path.stem) for path in files]
    if len(set(families)) == 1:
        families = [path.stem for path in files]
    if len(set(families)) < 2:
        raise InputError("give at least two meshes: one is held out for validation")
    ranked = sorted(set(families), key=lambda family: zlib.crc32(family.encode(errors="replace")))
    held_out = set(ranked[: max(len(ranked) // _HOLD_OUT_INTERVAL, 1)])
    pairs = list(zip(files, families, strict=True))
    return [path for path, family in pairs if family not in held_out], [
        path for path, family in pairs if family in held_out
    ]


def read_mesh_any_units(path: Path) -> Mesh:
    """Read a mesh that may be resized later, assuming centimeters if its units are ambiguous."""
    try:
        return read_mesh(path)[0]
    except InputError:
        return read_mesh(path, "cm")[0]


def resize_to_graspable(mesh: Mesh, rng: np.random.Generator) -> Mesh:
    return (
        mesh
        if _GRASPABLE_DIAMETER_RANGE[0] < mesh.diameter < _GRASPABLE_DIAMETER_RANGE[1]
        else _resize_randomly(mesh, rng)
    )


def _resize_randomly(mesh: Mesh, rng: np.random.Generator) -> Mesh:
    return transform_mesh(mesh, make_transform(rng.uniform(0.09, 0.24) / mesh.diameter * np.eye(3), 0))


def simulate_plain_scan(mesh: Mesh, rng: np.random.Generator) -> Mesh:
    color_noise = np.sin(mesh.vertices @ rng.normal(0, 12 / mesh.diameter, (3, 8)) + rng.uniform(0, 7, 8)).mean(axis=1)
    colors = sample_color(rng) * (0.85 + 0.4 * color_noise[:, None]) + rng.normal(0, 0.01, mesh.vertices.shape)
    return Mesh.from_arrays(mesh.vertices, mesh.faces, np.clip(colors, 0, 1))


def generate_variant(files: Sequence[Path], rng: np.random.Generator) -> Mesh:
    """Return a new object: a random mesh that is stretched, resized and possibly retextured."""
    if rng.random() < 0.25:
        mesh = (*SHAPE_GENERATORS, generate_assembly, generate_assembly)[rng.integers(len(SHAPE_GENERATORS) + 2)](rng)
    else:
        mesh = read_mesh_any_units(files[int(rng.integers(len(files)))])
    mesh = transform_mesh(mesh, make_transform(np.diag(np.exp(rng.normal(0, 0.18, 3))), 0))
    mesh = _resize_randomly(mesh, rng)
    appearance_draw = rng.random()
    if mesh.is_textured and appearance_draw < 0.6:
        channels = rng.permutation(3)
        textures = [np.ascontiguousarray(texture[..., channels]) for texture in mesh.textures]
        return Mesh(mesh.vertices, mesh.faces, mesh.vertex_attributes, mesh.face_textures, textures)
    appearance_draw = rng.random()
    if appearance_draw < 0.55:
        return Mesh.from_arrays(mesh.vertices, mesh.faces) if appearance_draw < 0.3 else simulate_plain_scan(mesh, rng)
    # A scanned texture has real image statistics, which generated textures lack.
    source_textures = read_mesh_any_units(files[int(rng.integers(len(files)))]).textures
    uv_projection = Rotation.from_quat(rng.normal(size=4)).as_matrix()[:, :2] * rng.uniform(0.5, 1) / mesh.diameter
    texture = source_textures[0] if source_textures else generate_texture(rng)
    return Mesh.from_arrays(mesh.vertices, mesh.faces, uv=mesh.vertices @ uv_projection + 0.5, texture=texture)
