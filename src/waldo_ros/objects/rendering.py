"""Depth, albedo and normal images of a mesh."""

from dataclasses import dataclass

import cv2
import numpy as np

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.camera import Camera
from waldo_ros.geometry.mesh import Mesh
from waldo_ros.kernels.rasterize import interpolate_attributes, rasterize


@dataclass(frozen=True, eq=False)
class Rendering:
    depth: Array
    albedo: Array
    normals: Array


def render_mesh(mesh: Mesh, camera_from_object: Array, camera: Camera, height: int, width: int) -> Rendering:
    """Unknown faces hide what is behind them, and are left empty."""
    depth, face_indices = rasterize(mesh.vertices, mesh.faces, camera_from_object, camera.intrinsics, height, width)
    if mesh.unknown_faces is not None:
        is_unknown = mesh.unknown_faces[face_indices]
        depth[is_unknown], face_indices[is_unknown] = 0, -1
    attributes, normals = interpolate_attributes(
        mesh.vertices, mesh.faces, mesh.vertex_attributes, camera_from_object, camera.intrinsics, depth, face_indices
    )
    albedo = np.ascontiguousarray(attributes[..., :3])
    if not mesh.textures:
        return Rendering(depth, albedo, normals)
    texture_indices = np.where(face_indices < 0, -1, mesh.face_textures.take(face_indices))
    # The fractional parts: NumPy's modulo is slower.
    u, v = (coordinates - np.floor(coordinates) for coordinates in (attributes[..., 3], attributes[..., 4]))
    for index, texture in enumerate(mesh.textures):
        x, y = u * texture.shape[1] - 0.5, (1 - v) * texture.shape[0] - 0.5
        texture_colors = cv2.remap(texture, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        cv2.copyTo(texture_colors * np.float32(1 / 255), (texture_indices == index).view(np.uint8), albedo)
    return Rendering(depth, albedo, normals)
