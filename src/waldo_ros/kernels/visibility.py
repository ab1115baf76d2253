"""What a pose shows of an object: its visible surface points and its contour.

Refinement and verification project these samples, where a renderer would fill pixels.
"""

import math
from typing import Any

import torch
import warp as wp

from waldo_ros.kernels.block import get_golden_fraction, get_key_index, load_key, scan_over_block, synchronize_block
from waldo_ros.kernels.launch import KernelModule, Work, get_slot_count
from waldo_ros.kernels.projection import backproject, get_diameter, get_view_direction, project, transform_point
from waldo_ros.kernels.structs import Hypothesis, LibraryData, ViewData
from waldo_ros.kernels.triangles import get_depth, project_vertices, rasterize_faces

KERNELS = KernelModule(__name__, lane_count=256)

_SIDE, _MARGIN = 144, 4  # pixels of the rendering
_MAX_CONTOUR_PIXELS = _SIDE * _SIDE // 2
_MAX_CUDA_BLOCKS = 512


def update_visibility(
    library: Any, max_vertex_count: int, hypotheses: torch.Tensor, views: Any, max_degrees: float
) -> None:
    """Render the view of each valid hypothesis (N, words) again, unless it is within `max_degrees` of the last."""
    device = hypotheses.device
    slot_count = get_slot_count(device, len(hypotheses), _MAX_CUDA_BLOCKS)
    projected = torch.empty(slot_count, max_vertex_count, 3, device=device)
    z_buffers = torch.empty(slot_count, _SIDE * _SIDE, dtype=torch.int64, device=device)
    contour_pixels = torch.empty(slot_count, _MAX_CONTOUR_PIXELS, dtype=torch.int32, device=device)
    arguments = library, hypotheses, views, math.cos(math.radians(max_degrees)), projected, z_buffers, contour_pixels
    _update_visibility.launch(device, len(hypotheses), *arguments, slot_count=slot_count)


@wp.func
def _sample_points(
    library: LibraryData,
    hypothesis: Hypothesis,
    intrinsics: wp.vec4,
    z_buffer: wp.array[wp.int64],
    width: int,
    height: int,
    samples: wp.array[int],
    lane: int,
) -> None:
    first = library.point_offsets[hypothesis.object_index]
    point_count, count = library.point_offsets[hypothesis.object_index + 1] - first, int(0)
    tolerance = 0.008 * get_diameter(library, hypothesis)
    for start in range(0, point_count, wp.block_dim()):
        index = wp.min(start + lane, point_count - 1)
        point, visible = transform_point(hypothesis, library.points[first + index]), int(0)
        facing = -wp.dot(hypothesis.rotation * library.normals[first + index], point) / wp.length(point)
        uv = project(intrinsics, point)
        if facing > 0.1 and uv[0] >= 0.0 and uv[1] >= 0.0 and uv[0] < float(width - 1) and uv[1] < float(height - 1):
            front = get_depth(z_buffer[int(uv[1] + 0.5) * width + int(uv[0] + 0.5)])
            visible = wp.where(front > 0.0 and (point[2] - front) * facing < tolerance and index == start + lane, 1, 0)
        rank, total = scan_over_block(visible)
        if visible != 0 and count + rank < samples.shape[0]:
            samples[count + rank] = index
        count += total
        if count >= samples.shape[0]:
            break
    for k in range(count + lane, samples.shape[0], wp.block_dim()):
        samples[k] = -1


@wp.func
def _is_contour_pixel(z_buffer: wp.array[wp.int64], pixel: int, width: int, known_face_count: int) -> bool:
    key = load_key(z_buffer, pixel)
    if key <= wp.int64(0) or get_key_index(key) >= known_face_count:
        return False
    horizontal = wp.min(load_key(z_buffer, pixel - 1), load_key(z_buffer, pixel + 1))
    return wp.min(horizontal, wp.min(load_key(z_buffer, pixel - width), load_key(z_buffer, pixel + width))) <= wp.int64(
        0
    )


@wp.func
def _sample_contour(
    library: LibraryData,
    hypothesis: Hypothesis,
    intrinsics: wp.vec4,
    z_buffer: wp.array[wp.int64],
    width: int,
    height: int,
    pixels: wp.array[int],
    samples: wp.array[wp.spatial_vector],
    lane: int,
) -> None:
    count, end = int(0), (height - 3) * width - 3
    start, known_face_count = int(3 * width + 3), library.known_face_counts[hypothesis.object_index]
    while start < end:
        on_contour = wp.where(
            _is_contour_pixel(z_buffer, wp.min(start + lane, end - 1), width, known_face_count) and start + lane < end,
            1,
            0,
        )
        rank, total = scan_over_block(on_contour)
        if on_contour != 0 and count + rank < pixels.shape[0]:
            pixels[count + rank] = start + lane
        count += total
        start += wp.block_dim()
    count = wp.min(count, pixels.shape[0])
    synchronize_block()
    for k in range(lane, samples.shape[0], wp.block_dim()):
        if count == 0:
            samples[k] = wp.spatial_vector()
            continue
        # The golden ratio spreads any prefix of the samples over both sides of every row.
        pixel = pixels[wp.min(int(get_golden_fraction(k) * float(count)), count - 1)]
        outward = wp.vec3()
        for dv in range(-3, 4):
            for du in range(-3, 4):
                if wp.static(du * du + dv * dv <= 10):
                    empty = wp.where(load_key(z_buffer, pixel + dv * width + du) <= wp.int64(0), 1.0, 0.0)
                    outward += wp.vec3(float(du), float(dv), 0.0) * empty
        outward = wp.normalize(outward)
        # On average, the true edge lies just under half a pixel beyond the last covered pixel.
        u, v = float(pixel % width) + 0.45 * outward[0], float(pixel // width) + 0.45 * outward[1]
        offset = backproject(intrinsics, u, v, get_depth(load_key(z_buffer, pixel))) - hypothesis.translation
        samples[k] = wp.spatial_vector(offset * hypothesis.rotation / hypothesis.scale, outward * hypothesis.rotation)


@KERNELS.define
def _update_visibility(
    work: Work,
    library: LibraryData,
    hypotheses: wp.array[Hypothesis],
    views: ViewData,
    min_cosine: float,
    scratch_vertices: wp.array2d[wp.vec3],
    scratch_z_buffers: wp.array2d[wp.int64],
    scratch_pixels: wp.array2d[int],
) -> None:
    block, lane = wp.tid()
    slot = work.first + block
    projected, z_buffer = scratch_vertices[slot], scratch_z_buffers[slot]
    for item in range(slot, work.count, work.stride):
        hypothesis = hypotheses[item]
        if hypothesis.valid == 0:
            continue
        view, direction, index = hypothesis.view_index, get_view_direction(hypothesis), hypothesis.object_index
        if wp.dot(direction, views.directions[view]) > min_cosine:
            continue
        first_vertex, vertex_end = library.vertex_offsets[index], library.vertex_offsets[index + 1]
        bounds = project_vertices(hypothesis, library.vertices, first_vertex, vertex_end, projected, lane)
        extent = wp.max(wp.vec2(bounds[2] - bounds[0], bounds[3] - bounds[1]), wp.vec2(1e-6))
        focal = float(_SIDE - 2 * _MARGIN - 1) / wp.max(extent)
        intrinsics = wp.vec4(focal, focal, float(_MARGIN) - bounds[0] * focal, float(_MARGIN) - bounds[1] * focal)
        width = wp.clamp(int(extent[0] * focal) + 2 * _MARGIN + 2, 2 * _MARGIN, _SIDE)
        height = wp.clamp(int(extent[1] * focal) + 2 * _MARGIN + 2, 2 * _MARGIN, _SIDE)
        first_face, face_end = library.face_offsets[index], library.face_offsets[index + 1]
        rasterize_faces(projected, library.faces, first_face, face_end, intrinsics, z_buffer, width, height, lane)
        _sample_points(library, hypothesis, intrinsics, z_buffer, width, height, views.points[view], lane)
        _sample_contour(
            library, hypothesis, intrinsics, z_buffer, width, height, scratch_pixels[slot], views.contours[view], lane
        )
        if lane == 0:
            views.directions[view] = direction
        synchronize_block()
