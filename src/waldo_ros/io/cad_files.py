"""The exchange formats of CAD programs, STEP and 3MF. Both declare their unit."""

import io
import zipfile
from pathlib import Path
from typing import Any

import trimesh

from waldo_ros.errors import InputError

STEP_SUFFIXES = (".step", ".stp")
MAX_CAD_BYTES = 300 * 10**6  # of text, which takes over ten times that in memory
METERS_PER_3MF_UNIT = {
    "micron": 1e-6,
    "millimeter": 0.001,
    "centimeter": 0.01,
    "inch": 0.0254,
    "foot": 0.3048,
    "meter": 1.0,
}
_LINEAR_DEFLECTION, _ANGULAR_DEFLECTION = 0.05, 0.25  # millimeters and radians, of the tessellation


def check_cad_size(path: Path) -> None:
    size = path.stat().st_size * (path.suffix.lower() in STEP_SUFFIXES)
    if path.suffix.lower() == ".3mf":
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
    if size > MAX_CAD_BYTES:
        raise InputError(f"mesh {path} is over {MAX_CAD_BYTES // 10**6} MB of text: export the part alone, or as PLY")


def load_step_scene(path: Path) -> Any:
    """Return the tessellated trimesh scene, in meters."""
    try:
        import cascadio
    except ModuleNotFoundError as error:
        raise InputError(f"reading {path} needs cascadio: install waldo_ros[step], or export it as STL") from error
    content = cascadio.load(path.read_bytes(), tol_linear=_LINEAR_DEFLECTION, tol_angular=_ANGULAR_DEFLECTION)
    if not content:
        raise InputError(f"cannot read mesh {path}: it is no STEP file, or holds no shape")
    return trimesh.load_scene(io.BytesIO(content), "glb", process=False)
