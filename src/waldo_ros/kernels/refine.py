"""Pose refinement: Gauss-Newton ICP with projective data association, on depth, texture and contours."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import warp as wp

from waldo_ros.kernels.block import clamp, max_over_block, maximum, minimum, sum_over_block, synchronize_block
from waldo_ros.kernels.color_regions import HISTOGRAM_WORDS, count_contour_colors, find_region_edge
from waldo_ros.kernels.edge_search import (
    SEARCH_RADIUS,
    compute_tukey_weight,
    find_color_edge,
    find_depth_edge,
    find_hole_edge,
)
from waldo_ros.kernels.launch import KernelModule, Work, get_record_dtype, get_scratch, get_slot_count, to_tensor
from waldo_ros.kernels.projection import (
    COLOR_BLUR_SIGMA,
    POINT_SPACING,
    compare_normal,
    compare_surface,
    find_view,
    get_blur_level,
    get_diameter,
    has_colors,
    is_assigned,
    project_contour,
    sample_color_gradient,
    sample_surface_depth,
)
from waldo_ros.kernels.structs import MEASURED, RESTING_IN_HOLE, Hypothesis, LibraryData, SceneData, ViewData
from waldo_ros.kernels.tolerances import get_tolerance, get_wide_tolerance

KERNELS = KernelModule(__name__, lane_count=64)

_MIN_INLIERS, _MIN_TEXTURE_INLIERS = 4, 12
_MAX_SCRATCH_SAMPLES = 1 << 19
_SUPPORT_POINT_COUNT, _CONTACT_HEIGHT = 300, 0.03  # the latter in diameters, above the model's lowest point
_SUPPORT_WEIGHT = 0.3  # relative to the depth term of a surface that is measured in full

# Rows are the rotation about the object's center, the translation and the log scale. Column 7 is the right-hand side.
NormalEquations: Any = wp.types.matrix((7, 8), float)
Row: Any = wp.types.vector(8, float)
ColorMoments: Any = wp.types.matrix((6, 3), float)


class RefinementStep(NamedTuple):
    """One Gauss-Newton iteration. Weights are relative to the depth term."""

    gate: float  # in tolerances: a larger residual is an outlier
    point_count: int
    contour_count: int
    depth_edge_weight: float = 0.0
    color_edge_weight: float = 0.0
    texture_weight: float = 0.0
    blurred: bool = True  # blurred texture has the wider basin of convergence, and sharp texture is more exact
    region_weight: float = 0.0
    wide: bool = False  # the gate is in wide tolerances, for a pose that may still be far off
    free_scale: bool = False


@wp.struct
class StepData:
    gate: float
    point_count: int
    contour_count: int
    depth_edge_weight: float
    color_edge_weight: float
    texture_weight: float
    blurred: int
    region_weight: float
    wide: int
    free_scale: int


@wp.struct
class TextureSample:
    weight: float
    lever: wp.vec3  # from the object's center, along the camera's axes
    model_color: wp.vec3
    observed_color: wp.vec3
    u_gradient: wp.vec3
    v_gradient: wp.vec3


def refine_poses(
    scene: Any,
    library: Any,
    views: Any,
    hypotheses: torch.Tensor,
    schedule: tuple[RefinementStep, ...],
    information: torch.Tensor | None = None,
) -> None:
    """Refine the valid `hypotheses` (N, words) in place.

    `information` (N, 6, 6) receives the last iteration's information matrix: translation first, then rotation.
    """
    device, sample_count = hypotheses.device, max(step.point_count for step in schedule)
    slot_count = get_slot_count(device, len(hypotheses), _MAX_SCRATCH_SAMPLES // sample_count)
    shape = slot_count, sample_count, get_record_dtype(TextureSample).itemsize // 4
    samples = get_scratch("samples", shape, torch.float32, device)
    histograms = get_scratch("histograms", (slot_count, HISTOGRAM_WORDS), torch.int32, device)
    arguments = scene, library, views, _upload_schedule(schedule, device), hypotheses, samples, histograms, information
    _refine.launch(device, len(hypotheses), *arguments, slot_count=slot_count)


@cache
def _upload_schedule(schedule: tuple[RefinementStep, ...], device: torch.device) -> torch.Tensor:
    steps = np.array([tuple(step) for step in schedule], get_record_dtype(StepData))
    return to_tensor(steps.view(np.float32).reshape(len(schedule), -1), np.float32, device)


@wp.func
def _make_row(lever: wp.vec3, gradient: wp.vec3, residual: float) -> Row:
    """Return the Jacobian of a residual that grows by `gradient` as the point at `lever` moves."""
    moment = wp.cross(lever, gradient)
    return Row(
        moment[0], moment[1], moment[2], gradient[0], gradient[1], gradient[2], wp.dot(lever, gradient), -residual
    )


@wp.func
def _add_outer_product(system: NormalEquations, left: Row, right: Row) -> NormalEquations:
    result = NormalEquations(system)
    for i in range(7):
        result[i] = system[i] + left[i] * right
    return result


@wp.func
def _backproject_gradient(intrinsics: wp.vec4, point: wp.vec3, gradient: wp.vec2) -> wp.vec3:
    """Convert a gradient over the image to a gradient over the position of `point`."""
    inverse_depth = 1.0 / point[2]
    x, y = gradient[0] * intrinsics[0] * inverse_depth, gradient[1] * intrinsics[1] * inverse_depth
    return wp.vec3(x, y, -(x * point[0] + y * point[1]) * inverse_depth)


@wp.func
def _add_texture_residuals(
    system: NormalEquations,
    intrinsics: wp.vec4,
    center: wp.vec3,
    samples: wp.array[TextureSample],
    lane: int,
    end: int,
    weight: float,
) -> NormalEquations:
    """Each channel is matched up to a gain and an offset, and is weighted by how well it correlates."""
    moments = ColorMoments()
    for k in range(lane, end, wp.block_dim()):
        sample = samples[k]
        model, observed = sample.weight * sample.model_color, sample.weight * sample.observed_color
        moments[0] += wp.vec3(sample.weight)
        moments[1] += model
        moments[2] += observed
        moments[3] += wp.cw_mul(model, sample.model_color)
        moments[4] += wp.cw_mul(model, sample.observed_color)
        moments[5] += wp.cw_mul(observed, sample.observed_color)
    moments = sum_over_block(moments)
    moments = moments / moments[0, 0]
    model_mean, observed_mean = moments[1], moments[2]
    covariance = wp.max(moments[4] - wp.cw_mul(model_mean, observed_mean), wp.vec3())
    gain = wp.cw_div(covariance, moments[3] - wp.cw_mul(model_mean, model_mean) + wp.vec3(1e-3))
    observed_variance = moments[5] - wp.cw_mul(observed_mean, observed_mean) + wp.vec3(2e-4)
    explained_variance = wp.cw_mul(gain, covariance)
    channel_weights = wp.cw_div(explained_variance, observed_variance) * (weight / 3.0)
    result = NormalEquations(system)
    for k in range(lane, end, wp.block_dim()):
        sample = samples[k]
        errors = sample.observed_color - observed_mean - wp.cw_mul(gain, sample.model_color - model_mean)
        spread = observed_variance - explained_variance + wp.cw_mul(errors, errors) * (1.0 / 3.0)
        weights = wp.cw_div(channel_weights, spread) * sample.weight
        # The three channels share two image directions, so they reduce to two outer products.
        weighted_u, weighted_v = wp.cw_mul(weights, sample.u_gradient), wp.cw_mul(weights, sample.v_gradient)
        uu, uv = wp.dot(weighted_u, sample.u_gradient), wp.dot(weighted_u, sample.v_gradient)
        vv, point = wp.dot(weighted_v, sample.v_gradient), sample.lever + center
        along_u = _backproject_gradient(intrinsics, point, wp.vec2(1.0, 0.0))
        along_v = _backproject_gradient(intrinsics, point, wp.vec2(0.0, 1.0))
        u_row = _make_row(sample.lever, uu * along_u + uv * along_v, wp.dot(weighted_u, errors))
        v_row = _make_row(sample.lever, uv * along_u + vv * along_v, wp.dot(weighted_v, errors))
        result = _add_outer_product(result, _make_row(sample.lever, along_u, 0.0), u_row)
        result = _add_outer_product(result, _make_row(sample.lever, along_v, 0.0), v_row)
    return result


@wp.func
def _add_contour_residuals(
    system: NormalEquations,
    scene: SceneData,
    hypothesis: Hypothesis,
    contour: wp.array[wp.spatial_vector],
    step: StepData,
    gate: float,
    diameter: float,
    histograms: wp.array[int],
    lane: int,
) -> NormalEquations:
    count = wp.min(step.contour_count, contour.shape[0])
    stride = gate * scene.intrinsics[0] / hypothesis.translation[2] / float(SEARCH_RADIUS)
    result, clearance, region_stride = NormalEquations(system), gate + 0.1 * diameter, maximum(stride, 1.0)
    if step.region_weight > 0.0:
        count_contour_colors(scene, hypothesis, contour, count, clearance, region_stride, histograms, lane)
    for k in range(lane, count, wp.block_dim()):
        point, uv, direction = project_contour(scene, hypothesis, contour[k])
        surface_range = wp.vec2(point[2] - clearance, point[2] + gate)
        edge = find_depth_edge(scene, uv, direction, point[2], surface_range, maximum(stride, 0.7))
        if hypothesis.mode != MEASURED and edge[1] == 0.0:
            edge = find_hole_edge(scene, uv, direction, surface_range[0], maximum(stride, 0.7))
        weight = edge[1] * step.depth_edge_weight / scene.noise_scale
        weighted_offset = edge[0] * weight
        if step.color_edge_weight > 0.0:
            inner = sample_surface_depth(scene, hypothesis, uv - 3.0 * direction, point[2])
            edge = find_color_edge(scene, uv, direction, inner, gate, surface_range, maximum(0.8 * stride, 0.5))
            weight += edge[1] * step.color_edge_weight
            weighted_offset += edge[0] * edge[1] * step.color_edge_weight
        if step.region_weight > 0.0:
            edge = find_region_edge(scene, uv, direction, surface_range[0], region_stride, histograms)
            weight += edge[1] * step.region_weight
            weighted_offset += edge[0] * edge[1] * step.region_weight
        if weight > 0.0:
            gradient = _backproject_gradient(scene.intrinsics, point, direction)
            row = _make_row(point - hypothesis.translation, gradient, -weighted_offset / weight)
            result = _add_outer_product(result, row * (weight / float(count)), row)
    return result


@wp.func
def _add_support_residuals(
    system: NormalEquations, plane: wp.vec4, library: LibraryData, hypothesis: Hypothesis, weight: float, lane: int
) -> NormalEquations:
    """Pull the model's lowest points onto `plane`."""
    first = library.point_offsets[hypothesis.object_index]
    end = wp.min(first + _SUPPORT_POINT_COUNT, library.point_offsets[hypothesis.object_index + 1])
    normal, scaled_rotation = wp.vec3(plane[0], plane[1], plane[2]), hypothesis.rotation * hypothesis.scale
    down, max_extent = -(normal * scaled_rotation), float(-1e9)
    for k in range(first + lane, end, wp.block_dim()):
        max_extent = maximum(wp.dot(down, library.points[k]), max_extent)
    max_extent, center_height = max_over_block(max_extent), wp.dot(normal, hypothesis.translation) + plane[3]
    contacts, total, contact_height = NormalEquations(), float(0.0), _CONTACT_HEIGHT * get_diameter(library, hypothesis)
    for k in range(first + lane, end, wp.block_dim()):
        extent = wp.dot(down, library.points[k])
        contact_weight = compute_tukey_weight((max_extent - extent) / contact_height)
        if contact_weight > 0.0:
            row = _make_row(scaled_rotation * library.points[k], normal, center_height - extent)
            contacts = _add_outer_product(contacts, row * contact_weight, row)
            total += contact_weight
    return system + contacts * (weight / sum_over_block(total))


@wp.func
def _build_normal_equations(
    scene: SceneData,
    library: LibraryData,
    views: ViewData,
    view: int,
    hypothesis: Hypothesis,
    step: StepData,
    samples: wp.array[TextureSample],
    histograms: wp.array[int],
    lane: int,
) -> tuple[NormalEquations, float]:
    """Return the normal equations and their damping, which is 0 if there are too few inliers."""
    diameter, center = get_diameter(library, hypothesis), hypothesis.translation
    tolerance = wp.where(
        step.wide != 0, get_wide_tolerance(scene, library, hypothesis), get_tolerance(scene, library, hypothesis)
    )
    first_point = library.point_offsets[hypothesis.object_index]
    gate, point_count = tolerance * step.gate, wp.min(step.point_count, views.points.shape[1])
    use_texture = step.texture_weight > 0.0 and has_colors(scene, library, hypothesis.object_index)
    blur = wp.where(step.blurred != 0, COLOR_BLUR_SIGMA, POINT_SPACING / 2.0) * diameter
    level = get_blur_level(scene, blur * scene.intrinsics[0] / center[2])
    depth_weight, inverse_gate = 9.0 / (tolerance * tolerance * float(point_count)), 1.0 / gate
    system, end, scaled_rotation = NormalEquations(), int(lane), hypothesis.rotation * hypothesis.scale
    for k in range(lane, point_count, wp.block_dim()):
        index = views.points[view, k]
        if index < 0:
            break
        lever = scaled_rotation * library.points[first_point + index]
        normal = hypothesis.rotation * library.normals[first_point + index]
        match = compare_surface(scene, hypothesis, lever + center, normal)
        if match.depth == 0.0 or match.facing < 0.15 or wp.abs(match.depth_residual) > 2.0 * gate:
            continue
        alignment = clamp(2.5 * (compare_normal(scene, match, normal) - 0.45), 0.0, 1.0)
        weight = (
            compute_tukey_weight(match.plane_residual * inverse_gate) * minimum(2.0 * match.facing, 1.0) * alignment
        )
        if weight > 0.0 and not is_assigned(scene, hypothesis.instance_label, match.y, match.x):
            if match.is_filled == 0:
                row = _make_row(lever, normal, match.plane_residual)
                system = _add_outer_product(system, row * (weight * depth_weight), row)
            if use_texture:
                color, u_gradient, v_gradient = sample_color_gradient(scene, level, match.uv)
                weight *= clamp(3.0 * match.facing - 0.6, 0.01, 1.0)
                model_color = library.colors[first_point + index, step.blurred]
                samples[end] = TextureSample(weight, lever, model_color, color, u_gradient, v_gradient)
            end += wp.block_dim()
    inlier_count = sum_over_block((end - lane) // wp.block_dim())
    if inlier_count < _MIN_INLIERS:
        return NormalEquations(), 0.0
    if use_texture and inlier_count >= _MIN_TEXTURE_INLIERS:
        texture_weight = step.texture_weight / float(point_count)
        system = _add_texture_residuals(system, scene.intrinsics, center, samples, lane, end, texture_weight)
    system = _add_contour_residuals(
        system, scene, hypothesis, views.contours[view], step, gate, diameter, histograms, lane
    )
    if hypothesis.mode == RESTING_IN_HOLE:
        support_weight = _SUPPORT_WEIGHT * depth_weight * float(point_count)
        system = _add_support_residuals(system, scene.plane[0], library, hypothesis, support_weight, lane)
    # Damping fixes what the image does not constrain, such as the spin of a plain cylinder.
    return sum_over_block(system), 3e-3 * float(inlier_count) * depth_weight


@wp.func
def _solve_and_update_pose(
    hypothesis: Hypothesis, system: NormalEquations, damping: float, diameter: float, free_scale: int
) -> Hypothesis:
    reduced = NormalEquations(system)
    for i in range(7):
        reduced[i, i] += damping * wp.where(i < 3 or i == 6, diameter * diameter / 16.0, 1.0)
    if free_scale == 0:
        reduced[6] = Row(0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0, 0.0)
    for i in range(7):  # Gauss-Jordan elimination; the pivots are positive
        pivot_row = reduced[i] * (1.0 / reduced[i, i])
        for j in range(7):
            reduced[j] = reduced[j] - reduced[j, i] * pivot_row
        reduced[i] = pivot_row
    increment = wp.normalize(wp.quat(0.5 * reduced[0, 7], 0.5 * reduced[1, 7], 0.5 * reduced[2, 7], 1.0))
    result = hypothesis
    result.rotation = wp.quat_to_matrix(increment) * hypothesis.rotation
    result.translation = hypothesis.translation + wp.vec3(reduced[3, 7], reduced[4, 7], reduced[5, 7])
    result.scale = hypothesis.scale * (1.0 + clamp(reduced[6, 7], -0.1, 0.1))
    return result


@KERNELS.define
def _refine(
    work: Work,
    scene: SceneData,
    library: LibraryData,
    views: ViewData,
    schedule: wp.array[StepData],
    hypotheses: wp.array[Hypothesis],
    scratch_samples: wp.array2d[TextureSample],
    scratch_histograms: wp.array2d[int],
    information: wp.array3d[float],
) -> None:
    block, lane = wp.tid()
    slot = work.first + block
    for item in range(slot, work.count, work.stride):
        hypothesis = hypotheses[item]
        if hypothesis.valid == 0:
            continue
        view, diameter = find_view(views, hypothesis), get_diameter(library, hypothesis)
        for iteration in range(schedule.shape[0]):
            step = schedule[iteration]
            system, damping = _build_normal_equations(
                scene, library, views, view, hypothesis, step, scratch_samples[slot], scratch_histograms[slot], lane
            )
            if information.shape[0] > 0 and lane == 0:
                for i in range(6):
                    for j in range(6):
                        information[item, (i + 3) % 6, (j + 3) % 6] = system[i, j]
            if damping == 0.0:
                break
            hypothesis = _solve_and_update_pose(hypothesis, system, damping, diameter, step.free_scale)
        synchronize_block()
        if lane == 0:
            hypotheses[item] = hypothesis
