"""Meshes as other programs export them. Each of CASTINGS returns its path and `file_from_object` in meters."""

import numpy as np
import trimesh
from scipy.spatial.transform import Rotation
from table_top import MESHES

from waldo_ros.geometry.transforms import make_transform
from waldo_ros.io.mesh_export import write_ply


def create_trimesh(name="casting"):
    return trimesh.Trimesh(MESHES[name].vertices, MESHES[name].faces, process=False)


def write_offset_y_up_glb_with_cad_colors(directory):
    file_from_object, mesh = (
        make_transform(Rotation.from_euler("x", -90, degrees=True).as_matrix(), (2, -30, 0.5)),
        create_trimesh(),
    )
    scene = trimesh.Scene()
    for k, part in enumerate(mesh.submesh(np.array_split(np.arange(len(mesh.faces)), 3))):
        material = trimesh.visual.material.PBRMaterial(baseColorFactor=np.r_[255 * np.eye(3)[k], 255].astype(np.uint8))
        part.visual = trimesh.visual.TextureVisuals(material=material)
        scene.add_geometry(part, transform=file_from_object)
    scene.export(directory / "la pièce n°1.GLB", file_type="glb")
    return directory / "la pièce n°1.GLB", file_from_object


def write_open_obj_with_flipped_faces(directory):
    mesh = create_trimesh()
    mesh.update_faces((np.abs(mesh.face_normals[:, 2]) < 0.9) | (mesh.triangles_center[:, 2] > 0))
    mesh.faces = np.where(np.arange(len(mesh.faces))[:, None] % 3, mesh.faces[:, ::-1], mesh.faces)
    mesh.apply_scale(1000).export(directory / "scan.obj", include_normals=False)
    return directory / "scan.obj", np.eye(4)


def write_million_face_ply(directory):
    mesh = create_trimesh().apply_scale(1000)
    while 4 * len(mesh.faces) < 10**6:
        mesh = mesh.subdivide()
    mesh = mesh.subdivide(np.arange((10**6 - len(mesh.faces)) // 3 + 1))
    mesh.export(directory / "dense.ply")
    return directory / "dense.ply", np.eye(4)


def write_textured_obj(directory, mesh):
    write_ply(directory / "source.ply", mesh)
    trimesh.load(directory / "source.ply").export(directory / "printed.obj")
    return directory / "printed.obj"


CASTINGS = [write_offset_y_up_glb_with_cad_colors, write_open_obj_with_flipped_faces, write_million_face_ply]
