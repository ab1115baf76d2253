"""Keyframes fused into a closed mesh, by a truncated signed distance field (TSDF).

Space that no keyframe sees counts as solid within the convex hull of the seen surface and its footprint on the
support. So the mesh is safe to plan around, and its unseen sides are marked by their color.
"""

from collections.abc import Sequence

import numpy as np
import trimesh
from scipy import ndimage

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.mesh import Mesh
from waldo_ros.geometry.transforms import normalize_vectors, sample_sphere_directions, transform_points
from waldo_ros.scanning.keyframe import Keyframe

UNKNOWN_COLOR = (255, 0, 255)
_VOXELS_PER_DIAMETER, _TRUNCATION = 110, 4  # the latter is in voxels
_HULL_DIRECTION_COUNT = 300
_HULL_WEIGHT, _HOLE_WEIGHT, _BACKGROUND_WEIGHT = 0.02, 0.05, 0.3  # relative to a surface that faces the camera
_MIN_FACING = 0.15
_MIN_COMPONENT_FRACTION = 0.02  # of the faces


def fuse_keyframes(keyframes: Sequence[Keyframe], support_height: float | None) -> Mesh:
    """Return the mesh in the object's frame, whose support, if it has one, is the plane z = `support_height`."""
    import open3d  # an extra

    points = np.concatenate([keyframe.cloud.points for keyframe in keyframes])
    if support_height is not None:
        points = np.concatenate([points, points * (1, 1, 0) + (0, 0, support_height)])
    voxel_size = float(np.linalg.norm(np.ptp(points, axis=0))) / _VOXELS_PER_DIAMETER
    origin = points.min(axis=0) - _TRUNCATION * voxel_size
    shape = np.ceil(np.ptp(points, axis=0) / voxel_size).astype(int) + 2 * _TRUNCATION + 1
    voxels = (origin + voxel_size * np.indices(shape).reshape(3, -1).T).astype(np.float32)
    distances = _compute_hull_distances(points[:: len(points) // 20_000 + 1], voxels) - voxel_size
    field = np.clip(distances / (_TRUNCATION * voxel_size), -1, 1)
    is_near = field < 1
    field[is_near] = np.maximum(field[is_near], _integrate_depth(keyframes, voxels[is_near], voxel_size))
    volume = ndimage.gaussian_filter(field.reshape(shape), 0.6).astype(np.float32)
    # Open3D takes the volume's last axis for x.
    surface = open3d.t.geometry.TriangleMesh.create_isosurfaces(open3d.core.Tensor.from_numpy(volume.T.copy()), [0.0])
    mesh = trimesh.Trimesh(surface.vertex.positions.numpy(), surface.triangle.indices.numpy())
    labels = trimesh.graph.connected_component_labels(mesh.face_adjacency, len(mesh.faces))
    mesh.update_faces(np.bincount(labels)[labels] > _MIN_COMPONENT_FRACTION * len(labels))
    mesh.remove_unreferenced_vertices()
    gradients = np.stack([ndimage.map_coordinates(axis, mesh.vertices.T, order=1) for axis in np.gradient(volume)], 1)
    vertices = origin + voxel_size * mesh.vertices
    colors = _blend_colors(keyframes, vertices, normalize_vectors(gradients), voxel_size)
    return Mesh.from_arrays(vertices, mesh.faces, colors)


def _compute_hull_distances(points: Array, voxels: Array) -> Array:
    """Return about the signed distance of `voxels` (N, 3) from the convex hull of `points`."""
    directions = np.vstack([sample_sphere_directions(_HULL_DIRECTION_COUNT), np.eye(3), -np.eye(3)]).astype(np.float32)
    offsets = (points @ directions.T).max(axis=0).astype(np.float32)
    batches = np.array_split(voxels, len(voxels) // 4096 + 1)
    return np.concatenate([(batch @ directions.T - offsets).max(axis=1) for batch in batches])


def _integrate_depth(keyframes: Sequence[Keyframe], voxels: Array, voxel_size: float) -> Array:
    """Return the field at `voxels` (N, 3): -1 inside, to 1 in free space."""
    sums, weight_sums = np.full(len(voxels), -_HULL_WEIGHT), np.full(len(voxels), _HULL_WEIGHT)
    for keyframe in keyframes:
        view, points = keyframe.view, transform_points(keyframe.camera_from_object, voxels)
        pixels, is_inside = view.project_points(points)
        depths, is_object = view.frame.depth.ravel()[pixels], keyframe.mask.ravel()[pixels]
        truncation = max(_TRUNCATION * voxel_size, view.get_tolerance(float(points[:, 2].mean())))
        values = (depths - points[:, 2]) / truncation
        facing = np.abs(np.sum(view.normals * normalize_vectors(view.points), axis=2)).ravel()[pixels]
        # Outside the mask, a hole is the object's shadow, and a surface hides only what is well behind it.
        weights = np.select(
            [~is_inside | (is_object & (depths == 0)), depths == 0, values < -1, is_object],
            [0, _HOLE_WEIGHT, 0, facing],
            _BACKGROUND_WEIGHT,
        )
        sums += weights * np.where(is_object, np.minimum(values, 1), 1)
        weight_sums += weights
    return sums / weight_sums


def _blend_colors(keyframes: Sequence[Keyframe], vertices: Array, normals: Array, voxel_size: float) -> Array:
    """Return (V, 3) colors from 0 to 1. A vertex that no keyframe measures gets UNKNOWN_COLOR."""
    sums, weight_sums = np.zeros_like(vertices), np.zeros(len(vertices))
    for keyframe in keyframes:
        view, pose = keyframe.view, keyframe.camera_from_object
        points = transform_points(pose, vertices)
        pixels, is_inside = view.project_points(points)
        facing = -np.sum(normals @ pose[:3, :3].T * normalize_vectors(points), axis=1)
        tolerance = max(2 * voxel_size, view.get_tolerance(float(points[:, 2].mean())))
        is_seen = is_inside & (facing > _MIN_FACING)
        is_seen &= np.abs(view.frame.depth.ravel()[pixels] - points[:, 2]) < 1.5 * tolerance
        # The mask's border has the background's color mixed in, so it takes that of the nearest inner pixel.
        is_inner = ndimage.binary_erosion(keyframe.mask)
        border_distances, sources = ndimage.distance_transform_edt(~is_inner, return_indices=True)
        weights = (is_seen & (border_distances.ravel()[pixels] < 2)) * facing**6
        sums += weights[:, None] * view.frame.rgb[tuple(sources)].reshape(-1, 3)[pixels]
        weight_sums += weights
    colors = np.minimum(sums / np.maximum(weight_sums, 1e-12)[:, None], 254)  # so that none is UNKNOWN_COLOR
    return np.asarray(np.where(weight_sums[:, None] > 0, colors, UNKNOWN_COLOR) / 255)
