"""Mesh file loading, with conversion to meters."""

import logging
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import trimesh

from waldo_ros.config import Units
from waldo_ros.errors import InputError, first_line
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.mesh import Mesh
from waldo_ros.geometry.transforms import transform_points
from waldo_ros.io.cad_files import METERS_PER_3MF_UNIT, STEP_SUFFIXES, check_cad_size, load_step_scene
from waldo_ros.io.color_spaces import decode_srgb, encode_srgb
from waldo_ros.io.object_files import ObjectProperties, read_object_properties

MESH_SUFFIXES = (".3mf", ".dae", ".glb", ".gltf", ".obj", ".off", ".ply", ".step", ".stl", ".stp")
METERS_PER_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001, "inch": 0.0254}
MAX_FACES = 10_000_000
MAX_FILE_BYTES = 3 * 10**9
MAX_TEXTURE_SIDE = 1024
MIN_MESH_EXTENT, MAX_MESH_EXTENT = 0.005, 5.0

log = logging.getLogger(__name__)
# trimesh prints a traceback for a missing texture; we name the file instead.
logging.getLogger("trimesh").setLevel(logging.ERROR)


class MeshFile(NamedTuple):
    mesh: Mesh  # centered on its bounding box
    center: Array  # in the file's frame, in meters
    units: str
    missing: list[str]  # materials and textures
    tolerance: float  # meters by which the real part may differ, or 0 if its object file states none


class _AssetResolver(trimesh.resolvers.FilePathResolver):
    """Resolves a mesh's material and texture files, and records the missing ones."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self.missing: list[str] = []

    def get(self, name: str) -> bytes:
        relative_path = Path(name.strip().replace("\\", "/"))
        try:
            # trimesh refuses a symbolic link that leads elsewhere, as those of `colcon build --symlink-install` do.
            # It also refuses Gazebo's ../materials/textures.
            is_inside = not relative_path.is_absolute() and ".." not in relative_path.parts[1:]
            if is_inside and (path := Path(self.parent) / relative_path).is_file():
                return path.read_bytes()
            return super().get(str(relative_path))
        except (OSError, ValueError):
            self.missing += [name] * (name not in self.missing)
            raise


def expand_mesh_directories(paths: Iterable[Path]) -> list[Path]:
    files = []
    for path in (path.expanduser() for path in paths):
        mesh_paths = sorted(entry for entry in path.glob("[!.]*") if entry.suffix.lower() in MESH_SUFFIXES)
        if path.is_dir() and not mesh_paths:
            raise InputError(f"the directory {path} holds no mesh ({', '.join(MESH_SUFFIXES)})")
        files += mesh_paths or [path]
    return files


def read_mesh(path: Path, units: Units = "auto") -> tuple[Mesh, Array]:
    """Return the mesh centered on its bounding box, and that center (3,) in the file's frame, both in meters."""
    return read_mesh_file(path, units)[:2]


def read_mesh_file(path: Path, units: Units) -> MeshFile:
    """The object file beside `path`, if there is one, takes precedence over `units` and over the mesh's colors."""
    if path.suffix.lower() not in MESH_SUFFIXES:
        raise InputError(f"{path} is not a mesh file; use one of {', '.join(MESH_SUFFIXES)}")
    if not path.is_file():
        raise InputError(f"mesh file {path} does not exist")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"mesh {path} is over {MAX_FILE_BYTES // 10**9} GB: simplify it")
    _check_face_count(path, _count_declared_faces(path))
    properties, is_step = read_object_properties(path), path.suffix.lower() in STEP_SUFFIXES
    # A STEP file is converted to meters as it is read, so no other unit can apply.
    units, resolver = (
        "m" if is_step else units if properties.units == "auto" else properties.units,
        _AssetResolver(path),
    )
    try:
        check_cad_size(path)
        scene = load_step_scene(path) if is_step else trimesh.load_scene(path, resolver=resolver, process=False)
        nodes = [scene.graph[node] for node in scene.graph.nodes_geometry]
        parts = [
            (pose, scene.geometry[name]) for pose, name in nodes if len(getattr(scene.geometry[name], "faces", ()))
        ]
        _check_face_count(path, sum(len(part.faces) for _, part in parts))
        part_vertices = [transform_points(pose, part.vertices[part.referenced_vertices]) for pose, part in parts]
    except InputError:
        raise
    except Exception as error:  # trimesh's parsers raise arbitrary exception types on corrupt files
        raise InputError(f"cannot read mesh {path}: {first_line(error)}") from error
    if not parts:
        raise InputError(f"mesh {path} has no faces")
    points = np.concatenate(part_vertices)
    if not np.isfinite(points).all() or len(points) < 4:
        raise InputError(f"mesh {path} needs at least 4 vertices, all finite")
    center = (points.min(axis=0) + points.max(axis=0)) / 2
    length, is_gltf = float(np.ptp(points, axis=0).max()), path.suffix.lower() in (".glb", ".gltf")
    resolved_units, scale = _resolve_units(path, length, units, 1.0 if is_gltf else _get_declared_unit(parts[0][1]))
    try:
        meshes = [
            _convert_part(part, (vertices - center) * scale, is_gltf)
            for (_, part), vertices in zip(parts, part_vertices, strict=True)
        ]
    except OSError as error:
        raise InputError(f"cannot read a texture of mesh {path}: {first_line(error)}") from error
    mesh, missing = Mesh.concatenate(meshes), resolver.missing * (properties.color == "mesh")
    unknown_faces, mesh = _find_unknown_faces(path, mesh, properties), _apply_color(mesh, properties)
    for name in missing:
        log.warning("%s names %s, which was not found: that part has no color", path.name, name)
    if is_step and properties.color == "mesh":  # its colors are the CAD program's, however many there are
        mesh = Mesh.from_arrays(mesh.vertices, mesh.faces)
    mesh = replace(mesh, unknown_faces=unknown_faces)
    return MeshFile(mesh, center * scale, resolved_units, missing, properties.tolerance_mm / 1000)


def _find_unknown_faces(path: Path, mesh: Mesh, properties: ObjectProperties) -> Array | None:
    if properties.unknown_color is None:
        return None
    unknown_faces = mesh.find_vertices_of_color(properties.unknown_color)[mesh.faces].any(axis=1)
    if unknown_faces.all():
        raise InputError(f"all of mesh {path} has the unknown_color of its object file")
    return np.asarray(unknown_faces)


def _apply_color(mesh: Mesh, properties: ObjectProperties) -> Mesh:
    if isinstance(properties.color, tuple):
        colored = Mesh.from_arrays(mesh.vertices, mesh.faces, np.divide(properties.color, 255))
        return replace(colored, has_declared_color=True)
    return mesh if properties.color == "mesh" else Mesh.from_arrays(mesh.vertices, mesh.faces)


def _count_declared_faces(path: Path) -> int:
    """Return the face count, or 0 if unknown, without parsing: that takes minutes and many times the file's size."""
    with path.open("rb") as file:
        header, suffix = file.read(4096), path.suffix.lower()
        if suffix in (".ply", ".off"):
            match = re.search(rb"element face\s+(\d+)|\A\w*OFF\s+\d+\s+(\d+)", header)
            return int(match[1] or match[2]) if match else 0
        if suffix == ".stl" and 84 + 50 * (count := int.from_bytes(header[80:84], "little")) == path.stat().st_size:
            return count
        marker = {".obj": b"\nf ", ".stl": b"endfacet"}.get(suffix)
        return sum(block.count(marker) for block in iter(lambda: file.read(2**22), b"")) if marker else 0


def _check_face_count(path: Path, count: int) -> None:
    if count > MAX_FACES:
        raise InputError(f"mesh {path} has over {MAX_FACES:,} faces: simplify it")


def _get_declared_unit(part: Any) -> float | None:
    """Return the meters per unit of a 3MF file, or of a COLLADA file, which trimesh formats as "0.01 * meters"."""
    match = re.fullmatch(r"(?:([^ ]+) [*] )?meters", part.units or "")
    return float(match[1] or 1) if match else METERS_PER_3MF_UNIT.get((part.units or "").removesuffix("s"))


def _resolve_units(path: Path, length: float, units: Units, declared_scale: float | None) -> tuple[str, float]:
    """Return the name of the units, and meters per unit."""
    # Many exporters write millimeters into a format of meters, so a declaration counts only if it is plausible.
    if units == "auto" and declared_scale and MIN_MESH_EXTENT <= length * declared_scale <= MAX_MESH_EXTENT:
        names = (name for name, scale in METERS_PER_UNIT.items() if np.isclose(scale, declared_scale))
        return next(names, f"{declared_scale:g} m"), declared_scale
    if units == "auto" and 2 < length < 20:
        raise InputError(
            f"mesh {path} is {length:.3g} units long, which could be mm, cm, inches or m: "
            "say which with --mesh-units (the mesh_units setting)"
        )
    resolved_units = units if units != "auto" else "m" if length <= 2 else "mm"
    scale = METERS_PER_UNIT[resolved_units]
    if not MIN_MESH_EXTENT <= length * scale <= MAX_MESH_EXTENT:
        raise InputError(
            f"mesh {path} would be {length * scale:.3g} m long, outside {MIN_MESH_EXTENT} to {MAX_MESH_EXTENT} m: "
            "check --mesh-units (the mesh_units setting)"
        )
    return resolved_units, scale


def _convert_part(part: Any, vertices: Array, is_gltf: bool) -> Mesh:
    """In glTF, vertex colors are linear, and so is `baseColorFactor`, which multiplies them and the texture."""
    used, visual = part.referenced_vertices, part.visual
    faces = (np.cumsum(used) - 1)[part.faces]

    def create_colored_mesh(colors: Array) -> Mesh:
        return Mesh.from_arrays(vertices, faces, encode_srgb(colors) if is_gltf else colors)

    if visual.kind in ("vertex", "face"):
        return create_colored_mesh(visual.vertex_colors[used, :3] / 255)
    if visual.kind is None:
        return Mesh.from_arrays(vertices, faces)
    factor = getattr(visual.material, "baseColorFactor", None) if is_gltf else None
    # trimesh exports its default gray with every texture, though it draws the texture without it.
    factor = np.ones(3) if factor is None or np.array_equal(factor, trimesh.visual.DEFAULT_COLOR) else factor[:3] / 255
    image = getattr(visual.material, "baseColorTexture", None) or getattr(visual.material, "image", None)
    if image is not None and visual.uv is not None:
        image = image.convert("RGB")
        image.thumbnail((MAX_TEXTURE_SIDE, MAX_TEXTURE_SIDE))
        levels = 255 * encode_srgb(np.outer(factor, decode_srgb(np.arange(256) / 255)))
        texture = np.array(image.point(np.rint(levels).astype(int).ravel().tolist()))
        mesh = Mesh.from_arrays(vertices, faces, uv=np.nan_to_num(visual.uv[used, :2]), texture=texture)
        # trimesh substitutes a 2x2 image for a missing texture.
        return mesh if min(image.size) > 2 else replace(mesh, face_textures=mesh.face_textures - 1, textures=[])
    if "color" in visual.vertex_attributes:  # glTF: vertex colors in addition to a material
        colors = visual.vertex_attributes["color"][used, :3]
        return create_colored_mesh(factor * colors / (np.iinfo(colors.dtype).max if colors.dtype.kind == "u" else 1))
    return create_colored_mesh(visual.material.main_color[:3] / 255)
