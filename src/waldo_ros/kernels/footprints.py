"""The pixels that each candidate explains."""

from typing import Any

import torch
import warp as wp

from waldo_ros.kernels.block import get_key_index, max_over_block, pack_key, sum_over_block, synchronize_block
from waldo_ros.kernels.launch import KernelModule, Work, create_records, get_slot_count
from waldo_ros.kernels.projection import backproject, is_inside, project, transform_point
from waldo_ros.kernels.structs import MEASURED, Hypothesis, LibraryData, SceneData
from waldo_ros.kernels.tolerances import get_tolerance
from waldo_ros.kernels.triangles import get_depth, project_vertices, rasterize_faces

KERNELS = KernelModule(__name__, lane_count=256)

PENETRATION_DEPTH = 1.5  # tolerances
PENETRATION_SAMPLE_COUNT = 100
_MAX_BELOW_PLANE = 0.25  # fraction of the surface
_SIDE = 192  # samples; a larger silhouette is sampled with a stride
_MAX_CUDA_BLOCKS = 256

ExtremeKeys: Any = wp.types.vector(4, wp.int64)


@wp.struct
class Footprint:
    sample_count: int  # 0 if the pose explains nothing, or passes through the largest plane
    stride: int  # a sample stands for stride x stride pixels
    visible_fraction: float  # of the whole silhouette: inside the image and not occluded
    centroid: wp.vec3  # of the explained points, in the camera's frame
    extreme_pixels: wp.vec4i  # flat indices of the explained pixels that lie farthest along the image's diagonals


def compute_footprints(
    scene: Any, library: Any, max_vertex_count: int, hypotheses: torch.Tensor, min_logit: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a Footprint for each of `hypotheses` (N, words), and its samples (N, capacity) as `y << 16 | x`."""
    device, count = hypotheses.device, len(hypotheses)
    slot_count = get_slot_count(device, count, _MAX_CUDA_BLOCKS)
    projected = torch.empty(slot_count, max_vertex_count, 3, device=device)
    z_buffers = torch.empty(slot_count, _SIDE * _SIDE, dtype=torch.int64, device=device)
    footprints = create_records(Footprint, (count,), device)
    samples = torch.empty(count, _SIDE * _SIDE, dtype=torch.int32, device=device)
    counters = torch.zeros(count, 16, dtype=torch.int32, device=device)  # one cache line each
    arguments = scene, library, hypotheses, min_logit, projected, z_buffers, counters, footprints, samples
    _compute_footprints.launch(device, count, *arguments, slot_count=slot_count)
    return footprints, samples


@wp.func
def _penetrates_plane(
    scene: SceneData, library: LibraryData, hypothesis: Hypothesis, tolerance: float, lane: int
) -> bool:
    """Return whether the model passes through the largest plane where that plane is observed."""
    first, end = library.point_offsets[hypothesis.object_index], library.point_offsets[hypothesis.object_index + 1]
    plane, counts = scene.plane[0], wp.vec3()  # above, below, and below observed plane
    for k in range(first + lane, wp.min(first + PENETRATION_SAMPLE_COUNT, end), wp.block_dim()):
        point = transform_point(hypothesis, library.points[k])
        uv = project(scene.intrinsics, point)
        if wp.dot(wp.vec3(plane[0], plane[1], plane[2]), point) + plane[3] > -PENETRATION_DEPTH * tolerance:
            counts[0] += 1.0
        else:
            counts[1] += 1.0
            if is_inside(scene, uv):
                counts[2] += float(scene.on_plane[int(uv[1] + 0.5), int(uv[0] + 0.5)])
    counts = sum_over_block(counts)
    # All of the model may lie beyond the plane, which is then a board or a wall in front of it.
    return (
        wp.min(counts[0], counts[1]) > _MAX_BELOW_PLANE * float(PENETRATION_SAMPLE_COUNT)
        and counts[2] > 0.5 * counts[1]
    )


@KERNELS.define
def _compute_footprints(
    work: Work,
    scene: SceneData,
    library: LibraryData,
    hypotheses: wp.array[Hypothesis],
    min_logit: float,
    scratch_vertices: wp.array2d[wp.vec3],
    scratch_z_buffers: wp.array2d[wp.int64],
    counters: wp.array2d[int],
    footprints: wp.array[Footprint],
    samples: wp.array2d[int],
) -> None:
    block, lane = wp.tid()
    slot, camera = work.first + block, scene.intrinsics
    projected, z_buffer = scratch_vertices[slot], scratch_z_buffers[slot]
    image_height, image_width = scene.depth.shape[0], scene.depth.shape[1]
    for item in range(slot, work.count, work.stride):
        hypothesis = hypotheses[item]
        if hypothesis.valid == 0 or hypothesis.logit < min_logit:
            continue
        index, tolerance = (
            hypothesis.object_index,
            get_tolerance(scene, library, hypothesis),
        )
        if _penetrates_plane(scene, library, hypothesis, tolerance, lane):
            continue
        first_vertex, vertex_end = library.vertex_offsets[index], library.vertex_offsets[index + 1]
        bounds = project_vertices(hypothesis, library.vertices, first_vertex, vertex_end, projected, lane)
        bounds = wp.min(wp.max(bounds, wp.vec4(-10.0)), wp.vec4(10.0))
        left, top = int(wp.floor(bounds[0] * camera[0] + camera[2])), int(wp.floor(bounds[1] * camera[1] + camera[3]))
        width = wp.max(int(wp.ceil(bounds[2] * camera[0] + camera[2])) - left, 0)
        height = wp.max(int(wp.ceil(bounds[3] * camera[1] + camera[3])) - top, 0)
        stride = wp.max(width, height) // _SIDE + 1
        width, height = width // stride + 1, height // stride + 1
        intrinsics = (camera - wp.vec4(0.0, 0.0, float(left), float(top))) / float(stride)
        first_face, face_end = library.face_offsets[index], library.face_offsets[index + 1]
        rasterize_faces(projected, library.faces, first_face, face_end, intrinsics, z_buffer, width, height, lane)
        counts, position_sum, extremes = wp.vec3(), wp.vec3(), ExtremeKeys()  # covered, visible, and explained
        for k in range(lane, width * height, wp.block_dim()):
            if z_buffer[k] <= wp.int64(0):
                continue
            counts[0] += 1.0
            x, y = left + k % width * stride, top + k // width * stride
            if x < 0 or y < 0 or x >= image_width or y >= image_height:
                continue
            measured = float(scene.depth[y, x])
            if measured == 0.0 and hypothesis.mode != MEASURED:
                measured = get_depth(z_buffer[k])
            residual = (measured - get_depth(z_buffer[k])) / (1.5 * tolerance)
            counts[1] += wp.where(measured == 0.0 or residual > -1.0, 1.0, 0.0)
            if measured > 0.0 and wp.abs(residual) < 1.0:
                samples[item, wp.atomic_add(counters, item, 0, 1)] = (y << 16) | x
                counts[2] += 1.0
                position_sum += backproject(camera, float(x), float(y), measured)
                for corner in range(4):
                    distance = wp.where(corner < 2, x, image_width - x) + wp.where(corner % 2 == 0, y, image_height - y)
                    extremes[corner] = wp.max(extremes[corner], pack_key(float(distance), y * image_width + x))
        counts, position_sum, extreme_pixels = sum_over_block(counts), sum_over_block(position_sum), wp.vec4i()
        for corner in range(4):
            extreme_pixels[corner] = get_key_index(max_over_block(extremes[corner]))
        if lane == 0 and counts[2] > 0.0:
            footprints[item] = Footprint(
                int(counts[2]), stride, counts[1] / counts[0], position_sum / counts[2], extreme_pixels
            )
        synchronize_block()
