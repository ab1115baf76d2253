"""Meshes as binary PLY, with any texture in a PNG beside it, as BOP stores its models."""

from pathlib import Path

import numpy as np
from PIL import Image

from waldo_ros.errors import InputError
from waldo_ros.geometry.mesh import Mesh


def write_ply(path: Path, mesh: Mesh) -> None:
    """Write `mesh` to `path`, in millimeters."""
    if len(mesh.textures) > 1:
        raise InputError(f"{path.name} would need {len(mesh.textures)} textures, and a PLY file holds one")
    header = ["ply", "format binary_little_endian 1.0"]
    if mesh.textures:
        Image.fromarray(mesh.textures[0]).save(path.with_suffix(".png"))
        header.append(f"comment TextureFile {path.with_suffix('.png').name}")
        property_type, names, attributes = (
            "float",
            ["texture_u", "texture_v"],
            mesh.vertex_attributes[:, 3:].astype("<f4"),
        )
    else:
        property_type, names, attributes = (
            "uchar",
            ["red", "green", "blue"],
            np.rint(mesh.vertex_attributes[:, :3] * 255).astype("u1"),
        )
    header += [f"element vertex {len(mesh.vertices)}", *(f"property float {axis}" for axis in "xyz")]
    header += [f"property {property_type} {name}" for name in names]
    header += [f"element face {len(mesh.faces)}", "property list uchar int vertex_indices", "end_header\n"]
    vertices = np.hstack([(mesh.vertices * 1000).astype("<f4").view("u1"), attributes.view("u1")])
    faces = np.hstack([np.full((len(mesh.faces), 1), 3, "u1"), mesh.faces.astype("<i4").view("u1")])
    path.write_bytes("\n".join(header).encode() + vertices.tobytes() + faces.tobytes())
