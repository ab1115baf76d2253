"""Mesh decimation."""

from typing import NamedTuple

import fast_simplification
import numpy as np
from scipy.spatial import cKDTree

from waldo_ros.geometry.arrays import Array, average_groups
from waldo_ros.geometry.mesh import Mesh
from waldo_ros.geometry.transforms import make_look_at_poses, sample_sphere_directions
from waldo_ros.kernels.rasterize import rasterize

SIMPLIFIED_FACE_COUNT = 4000
_COLLISION_FACE_COUNT = 500
_MAX_EXCESS = 2  # times the requested face count
_MIN_IOU, _IMAGE_SIDE, _VIEW_COUNT = 0.9, 128, 6
_FIRST_CELL_SIZE = 0.015  # diameters


class SimplifiedMesh(NamedTuple):
    """A decimated mesh, without color."""

    vertices: Array
    faces: Array


def simplify_mesh(
    vertices: Array, faces: Array, diameter: float, max_faces: int = SIMPLIFIED_FACE_COUNT
) -> SimplifiedMesh:
    # Files split vertices at texture seams, or at every face; simplifying would open those seams.
    vertices, merged_indices = np.unique(vertices, axis=0, return_inverse=True)
    faces = merged_indices.ravel()[faces]
    if len(faces) > max_faces:
        # The simplifier's error bounds are absolute, so it is given a mesh of unit size.
        original = vertices / diameter, faces
        result = fast_simplification.simplify(*original, target_count=max_faces, agg=5)
        # On slivers, degenerate faces and open seams, it may stall, or destroy part of the shape.
        if len(result[1]) > _MAX_EXCESS * max_faces or _compute_silhouette_iou(original, result) < _MIN_IOU:
            result = _cluster_to_limit(*original, _MAX_EXCESS * max_faces)
        vertices, faces = result[0] * diameter, result[1]
    return SimplifiedMesh(np.ascontiguousarray(vertices, np.float32), np.ascontiguousarray(faces, np.int32))


def sort_known_faces_first(simplified: SimplifiedMesh, mesh: Mesh) -> tuple[SimplifiedMesh, int]:
    """Return `simplified` with the faces that lie on unknown faces of `mesh` last, and the count of the others."""
    if mesh.unknown_faces is None:
        return simplified, len(simplified.faces)
    centroids = simplified.vertices[simplified.faces].mean(axis=1)
    is_unknown = mesh.unknown_faces[cKDTree(mesh.vertices[mesh.faces].mean(axis=1)).query(centroids)[1]]
    return simplified._replace(faces=simplified.faces[np.argsort(is_unknown, kind="stable")]), int(np.sum(~is_unknown))


def create_collision_mesh(mesh: SimplifiedMesh, diameter: float) -> SimplifiedMesh:
    """Decimate `mesh` further, for a planner's collision checks and for markers."""
    return simplify_mesh(*mesh, diameter, _COLLISION_FACE_COUNT)


def _compute_silhouette_iou(first: tuple[Array, Array], second: tuple[Array, Array]) -> float:
    """Return the least IoU over a few views of two centered meshes, each as vertices in diameters and faces."""
    intrinsics, ious = (3.0 * _IMAGE_SIDE, 3.0 * _IMAGE_SIDE, _IMAGE_SIDE / 2, _IMAGE_SIDE / 2), []
    for pose in make_look_at_poses(sample_sphere_directions(_VIEW_COUNT), 4):
        a, b = (rasterize(*mesh, pose, intrinsics, _IMAGE_SIDE, _IMAGE_SIDE)[0] > 0 for mesh in (first, second))
        ious.append((np.sum(a & b) + _IMAGE_SIDE / 4) / (np.sum(a | b) + _IMAGE_SIDE / 4))  # an edge-on view is noisy
    return float(min(ious))


def _cluster_to_limit(vertices: Array, faces: Array, max_faces: int) -> tuple[Array, Array]:
    """`vertices` are in diameters. The result's error is at most one cell."""
    result, cell_size = (vertices, faces), _FIRST_CELL_SIZE
    while len(result[1]) > max_faces:
        result, cell_size = _cluster_vertices(vertices, faces, cell_size), 1.4 * cell_size
    return result


def _cluster_vertices(vertices: Array, faces: Array, cell_size: float) -> tuple[Array, Array]:
    """Merge the vertices of each grid cell into their mean, and drop the faces that collapse or repeat."""
    labels = np.unique(np.floor(vertices / cell_size), axis=0, return_inverse=True)[1].ravel()
    means = average_groups(vertices, labels, labels.max() + 1)
    faces = labels[faces]
    corners, first_indices = np.unique(np.sort(faces, axis=1), axis=0, return_index=True)
    return means, faces[first_indices[np.all(np.diff(corners, axis=1) > 0, axis=1)]]
