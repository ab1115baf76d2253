"""Rendering of one mesh for host code: templates, generated scenes, metrics and drawing."""

from typing import Any

import numpy as np
import torch
import warp as wp

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.camera import Intrinsics
from waldo_ros.kernels.block import get_key_index
from waldo_ros.kernels.launch import CPU, KernelModule, Work, get_record_dtype, to_tensor
from waldo_ros.kernels.projection import MIN_DEPTH, backproject, transform_point
from waldo_ros.kernels.structs import Hypothesis
from waldo_ros.kernels.triangles import get_depth, project_vertices, rasterize_faces

KERNELS = KernelModule(__name__, lane_count=256)


def rasterize(
    vertices: Array, faces: Array, pose: Array, intrinsics: Intrinsics, height: int, width: int
) -> tuple[Array, Array]:
    """Return (H, W) depth, 0 where empty, and face indices, -1 where empty."""
    depth, face_indices = torch.empty(height, width), torch.empty(height, width, dtype=torch.int32)
    scratch = torch.empty(len(vertices), 3), torch.empty(height * width, dtype=torch.int64)
    _rasterize.launch(CPU, 1, *_pack_view(vertices, faces, pose, intrinsics), *scratch, depth, face_indices)
    return depth.numpy(), face_indices.numpy()


def interpolate_attributes(
    vertices: Array,
    faces: Array,
    attributes: Array,
    pose: Array,
    intrinsics: Intrinsics,
    depth: Array,
    face_indices: Array,
) -> tuple[Array, Array]:
    """Return (H, W, K) images of (V, K) `attributes`, and (H, W, 3) normals in the camera's frame that face it."""
    values, normals = (np.zeros((*depth.shape, count), np.float32) for count in (attributes.shape[1], 3))
    inputs = to_tensor(attributes, np.float32), to_tensor(depth, np.float32), to_tensor(face_indices, np.int32)
    outputs = torch.from_numpy(values), torch.from_numpy(normals)
    _interpolate.launch(
        CPU, len(depth), *_pack_view(vertices, faces, pose, intrinsics), *inputs, *outputs, slot_count=1
    )
    return values, normals


def compute_pixel_bounds(vertices: Array, pose: Array, intrinsics: Intrinsics) -> tuple[float, float, float, float]:
    """Return the left, top, right and bottom of the projected vertices.

    One behind the camera is far outside the image.
    """
    points = pose[:3, :3] @ vertices.T + pose[:3, 3:]
    pixels = points[:2] / np.maximum(points[2], MIN_DEPTH) * np.array(intrinsics[:2])[:, None]
    (left, top), (right, bottom) = pixels.min(axis=1) + intrinsics[2:], pixels.max(axis=1) + intrinsics[2:]
    return left, top, right, bottom


def compute_pixel_window(
    vertices: Array, pose: Array, intrinsics: Intrinsics, shape: tuple[int, ...]
) -> tuple[slice, slice]:
    """Return the rows and columns of an image that a mesh may cover."""
    left, top, right, bottom = compute_pixel_bounds(vertices, pose, intrinsics)
    u0, u1 = (int(min(max(u, 0), shape[1])) for u in (left - 1, right + 3))
    v0, v1 = (int(min(max(v, 0), shape[0])) for v in (top - 1, bottom + 3))
    return slice(v0, v1), slice(u0, u1)


def render_depth(
    vertices: Array, faces: Array, pose: Array, intrinsics: Intrinsics, shape: tuple[int, ...]
) -> tuple[tuple[slice, slice], Array]:
    """Return the window of an image that a mesh may cover, and its depth there."""
    rows, columns = compute_pixel_window(vertices, pose, intrinsics, shape)
    cropped = intrinsics[0], intrinsics[1], intrinsics[2] - columns.start, intrinsics[3] - rows.start
    depth, _ = rasterize(vertices, faces, pose, cropped, rows.stop - rows.start, columns.stop - columns.start)
    return (rows, columns), depth


def compute_amodal_box(vertices: Array, pose: Array, intrinsics: Intrinsics) -> list[float]:
    """Return the whole silhouette's left, top, width and height as in COCO, whose pixel centers are half-integers."""
    left, top, right, bottom = compute_pixel_bounds(vertices, pose, intrinsics)
    return [left + 0.5, top + 0.5, right - left, bottom - top]


def _pack_view(vertices: Array, faces: Array, pose: Array, intrinsics: Intrinsics) -> tuple[Any, ...]:
    record = np.zeros(1, get_record_dtype(Hypothesis))
    record["rotation"], record["translation"], record["scale"] = pose[:3, :3], pose[:3, 3], 1
    mesh = to_tensor(vertices, np.float32), to_tensor(faces, np.int32)
    return *mesh, torch.from_numpy(record.view(np.float32)[None]), to_tensor([intrinsics], np.float32)


@KERNELS.define
def _rasterize(
    work: Work,
    vertices: wp.array[wp.vec3],
    faces: wp.array[wp.vec3i],
    pose: wp.array[Hypothesis],
    intrinsics: wp.array[wp.vec4],
    projected: wp.array[wp.vec3],
    z_buffer: wp.array[wp.int64],
    depth: wp.array2d[float],
    face_indices: wp.array2d[int],
) -> None:
    _block, lane = wp.tid()
    height, width = depth.shape[0], depth.shape[1]
    project_vertices(pose[0], vertices, 0, vertices.shape[0], projected, lane)
    rasterize_faces(projected, faces, 0, faces.shape[0], intrinsics[0], z_buffer, width, height, lane)
    for v in range(height):
        for u in range(lane, width, wp.block_dim()):
            entry = z_buffer[v * width + u]
            depth[v, u] = get_depth(entry)
            face_indices[v, u] = wp.where(entry > wp.int64(0), get_key_index(entry), -1)


@KERNELS.define
def _interpolate(
    work: Work,
    vertices: wp.array[wp.vec3],
    faces: wp.array[wp.vec3i],
    pose: wp.array[Hypothesis],
    intrinsics: wp.array[wp.vec4],
    attributes: wp.array2d[float],
    depth: wp.array2d[float],
    face_indices: wp.array2d[int],
    values: wp.array3d[float],
    normals: wp.array2d[wp.vec3],
) -> None:
    block, lane = wp.tid()
    hypothesis = pose[0]
    camera = intrinsics[0]
    for v in range(work.first + block, work.count, work.stride):
        for u in range(lane, depth.shape[1], wp.block_dim()):
            if face_indices[v, u] < 0:
                continue
            face = faces[face_indices[v, u]]
            point = backproject(camera, float(u), float(v), depth[v, u])
            offset = point - transform_point(hypothesis, vertices[face[0]])
            ab = hypothesis.rotation * (vertices[face[1]] - vertices[face[0]])
            ac = hypothesis.rotation * (vertices[face[2]] - vertices[face[0]])
            normal = wp.cross(ab, ac)
            inverse_square = 1.0 / (wp.length_sq(normal) + 1e-36)
            b_weight = wp.clamp(wp.dot(wp.cross(offset, ac), normal) * inverse_square, 0.0, 1.0)
            c_weight = wp.clamp(wp.dot(wp.cross(ab, offset), normal) * inverse_square, 0.0, 1.0 - b_weight)
            for k in range(attributes.shape[1]):
                value = (1.0 - b_weight - c_weight) * attributes[face[0], k] + b_weight * attributes[face[1], k]
                values[v, u, k] = value + c_weight * attributes[face[2], k]
            normals[v, u] = normal * (wp.sqrt(inverse_square) * wp.where(wp.dot(normal, point) > 0.0, -1.0, 1.0))
