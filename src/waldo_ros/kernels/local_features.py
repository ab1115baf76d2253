"""The verification features that are local maxima: one missing hole or boss hardly changes a mean."""

import warp as wp

from waldo_ros.kernels.block import (
    add_int,
    clamp,
    hash_integer,
    load_int,
    max_over_block,
    maximum,
    minimum,
    sum_over_block,
    synchronize_block,
)
from waldo_ros.kernels.color_regions import clear_counts
from waldo_ros.kernels.features import Features
from waldo_ros.kernels.inlier_features import Inlier
from waldo_ros.kernels.projection import (
    compare_depth,
    get_diameter,
    is_assigned,
    is_coplanar,
    is_inside,
    project,
    project_contour,
    sample_depth,
    transform_point,
)
from waldo_ros.kernels.structs import SEGMENT, Hypothesis, LibraryData, SceneData
from waldo_ros.kernels.tolerances import get_tolerance

MIN_LOCAL_SAMPLE_COUNT = 1000  # fewer leave too few in a window
_GRID_SIDE, _CELLS_PER_DIAMETER = 20, 16.0  # a window is 2x2 cells
_CELL_COUNT, _SEGMENT_BINS = _GRID_SIDE * _GRID_SIDE, 512
# Offsets of the tables in the scratch memory.
_FREE_SPACE, _OVERLAP, _CONTINUATION, _SEGMENTS = range(0, 4 * _CELL_COUNT, _CELL_COUNT)
LOCAL_WORDS = _SEGMENTS + _SEGMENT_BINS
_MIN_OBSERVED_LENGTH = 0.6  # the feature's range is spent on the difference between most and all
_UNIT = 4096.0  # fixed-point steps in a sample
_MIN_OWN_FRACTION = 0.1  # of the inliers, in a segment that counts as the object's own surface


@wp.func
def _get_segment_bin(scene: SceneData, uv: wp.vec2) -> int:
    segment = scene.labels[int(uv[1] + 0.5), int(uv[0] + 0.5)][SEGMENT]
    return _SEGMENTS + wp.where(segment == 0, 0, wp.max(hash_integer(segment) & (_SEGMENT_BINS - 1), 1))


@wp.func
def _is_own_surface(scene: SceneData, tables: wp.array[int], uv: wp.vec2, inlier_count: float) -> bool:
    segment_bin = _get_segment_bin(scene, uv)
    return segment_bin != _SEGMENTS and float(load_int(tables, segment_bin)) > _MIN_OWN_FRACTION * inlier_count


@wp.func
def _get_cell(offset: wp.vec2, cell_size: float) -> int:
    x = int(clamp(offset[0] / cell_size + 0.5 * float(_GRID_SIDE), 0.0, float(_GRID_SIDE - 1)))
    return x + _GRID_SIDE * int(clamp(offset[1] / cell_size + 0.5 * float(_GRID_SIDE), 0.0, float(_GRID_SIDE - 1)))


@wp.func
def _find_window_maximum(tables: wp.array[int], first: int, lane: int) -> float:
    largest, k = int(0), int(first + lane)
    while k < first + _CELL_COUNT - _GRID_SIDE - 1:
        total = load_int(tables, k) + load_int(tables, k + 1)
        largest = wp.max(largest, total + load_int(tables, k + _GRID_SIDE) + load_int(tables, k + _GRID_SIDE + 1))
        k += wp.block_dim()
    return float(max_over_block(largest)) / _UNIT


@wp.func
def add_local_features(
    features: Features,
    scene: SceneData,
    library: LibraryData,
    hypothesis: Hypothesis,
    visible_points: wp.array[int],
    inliers: wp.array[Inlier],
    end: int,
    contour: wp.array[wp.spatial_vector],
    contour_count: int,
    sample_area: float,
    tables: wp.array[int],
    lane: int,
) -> Features:
    """`sample_area` is the surface in square meters that each of `visible_points` stands for."""
    diameter, first_point = get_diameter(library, hypothesis), library.point_offsets[hypothesis.object_index]
    tolerance, center = get_tolerance(scene, library, hypothesis), project(scene.intrinsics, hypothesis.translation)
    pixels_per_meter, label = scene.intrinsics[0] / hypothesis.translation[2], hypothesis.instance_label
    cell_size = diameter * pixels_per_meter / _CELLS_PER_DIAMETER
    clear_counts(tables, LOCAL_WORDS, lane)
    extent, low, high = library.extents[hypothesis.object_index], float(1e9), float(-1e9)
    axis = int(wp.argmax(extent))
    for k in range(lane, end, wp.block_dim()):
        add_int(tables, _get_segment_bin(scene, inliers[k].uv), 1)
        position = library.points[inliers[k].point_index][axis]
        low = minimum(position, low)
        high = maximum(position, high)
    synchronize_block()
    inlier_count = float(sum_over_block((end - lane) // wp.block_dim()))
    overlap_count, continuation_count, own_contour_count = float(0.0), float(0.0), float(0.0)
    for k in range(lane, wp.min(inliers.shape[0], visible_points.shape[0]), wp.block_dim()):
        if visible_points[k] < 0:
            break
        index = first_point + visible_points[k]
        normal = hypothesis.rotation * library.normals[index]
        match = compare_depth(scene, transform_point(hypothesis, library.points[index]), normal)
        if match.depth == 0.0 or match.facing < 0.3:
            continue
        is_near = maximum(wp.abs(match.plane_residual), 0.5 * wp.abs(match.depth_residual)) < tolerance
        if is_near and wp.dot(normal, scene.normals[match.y, match.x]) >= 0.6:
            continue
        cell, weight = _get_cell(match.uv - center, cell_size), int(match.facing * _UNIT)
        if not is_near and match.depth_residual > 0.0:
            add_int(tables, _FREE_SPACE + cell, weight)
        elif _is_own_surface(scene, tables, match.uv, inlier_count) and not is_assigned(scene, label, match.y, match.x):
            # An occluder would be separated from the inliers by a depth jump or a crease.
            add_int(tables, _OVERLAP + cell, weight)
            overlap_count += 1.0
    radius = maximum(maximum(0.7 * tolerance, 0.02 * diameter) * pixels_per_meter, 3.0)
    for k in range(lane, contour_count, wp.block_dim()):
        _point, uv, direction = project_contour(scene, hypothesis, contour[k])
        inner_uv, outer_uv = uv - minimum(radius, 3.0) * direction, uv + radius * direction
        if sample_depth(scene, inner_uv) > 0.0 and is_inside(scene, outer_uv):
            if _is_own_surface(scene, tables, inner_uv, inlier_count):
                own_contour_count += 1.0
                # Copies that are packed flush continue each other's surface.
                is_neighbor = is_assigned(scene, label, int(outer_uv[1] + 0.5), int(outer_uv[0] + 0.5))
                if not is_neighbor and is_coplanar(scene, inner_uv, outer_uv, 0.6 * tolerance):
                    add_int(tables, _CONTINUATION + _get_cell(uv - center, cell_size), int(_UNIT))
                    continuation_count += 1.0
    synchronize_block()
    sums = sum_over_block(wp.vec3(overlap_count, continuation_count, own_contour_count))
    window_side = 2.0 * diameter / _CELLS_PER_DIAMETER
    window_fraction = sample_area / (window_side * window_side)
    result = features
    result.local_free_space = window_fraction * _find_window_maximum(tables, _FREE_SPACE, lane)
    result.local_overlap = window_fraction * _find_window_maximum(tables, _OVERLAP, lane)
    result.local_continuation = _find_window_maximum(tables, _CONTINUATION, lane) / float(contour_count)
    result.overlap_ratio = wp.sqrt(sums[0] / (sums[0] + inlier_count))
    result.own_continuation_ratio = wp.sqrt(sums[1] / (sums[2] + 0.04 * float(contour_count)))
    result.observed_length = (max_over_block(high) + max_over_block(-low)) / (2.0 * extent[axis])
    result.observed_length = maximum(result.observed_length, _MIN_OBSERVED_LENGTH)
    return result
