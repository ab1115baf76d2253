"""Pose verification: the features that a scene gives for and against each hypothesis, and their logit.

Hidden surface counts neither for nor against a pose. What counts is how well the visible part agrees in depth, color
and DINOv2 features, whether free space is violated, and whether that part ends where the scene's surfaces end.
"""

from typing import Any

import torch
import warp as wp

from waldo_ros.kernels.block import (
    max_over_block,
    maximum,
    minimum,
    sum_over_block,
    synchronize_block,
)
from waldo_ros.kernels.color_regions import HISTOGRAM_WORDS, add_region_features
from waldo_ros.kernels.features import Features, FeatureVector, ScorerData, evaluate_scorer
from waldo_ros.kernels.hole_features import MIN_HOLE_FRACTION, add_hole_features, explains_hole
from waldo_ros.kernels.inlier_features import (
    LABEL_BINS,
    PROBE_POINT_COUNT,
    Inlier,
    add_color_features,
    add_context_features,
)
from waldo_ros.kernels.launch import KernelModule, Work, get_scratch, get_slot_count
from waldo_ros.kernels.local_features import LOCAL_WORDS, MIN_LOCAL_SAMPLE_COUNT, add_local_features
from waldo_ros.kernels.projection import (
    compare_normal,
    compare_surface,
    find_view,
    get_diameter,
    has_colors,
    is_available,
    is_coplanar,
    measure_squared_edge,
    project_contour,
    sample_depth,
    sample_surface_depth,
    transform_point,
)
from waldo_ros.kernels.structs import (
    MEASURED,
    Hypothesis,
    LibraryData,
    SceneData,
    ViewData,
)
from waldo_ros.kernels.tolerances import get_tolerance

KERNELS = KernelModule(__name__, lane_count=32)

_MIN_CLEARANCE = 0.02  # meters between the camera and the model
_MAX_CUDA_BLOCKS = 2048


def verify_poses(
    scene: Any,
    library: Any,
    views: Any,
    scorer: Any,
    hypotheses: torch.Tensor,
    point_count: int,
    contour_count: int,
    features: torch.Tensor | None = None,
) -> None:
    """Set the logits of `hypotheses` (N, words), and invalidate those with no inlier or too near to the camera.

    At most `point_count` and `contour_count` samples of each view are used. `features` (N, FEATURE_COUNT) is an output.
    """
    device = hypotheses.device
    slot_count = get_slot_count(device, len(hypotheses), _MAX_CUDA_BLOCKS)
    inliers = get_scratch("inliers", (slot_count, point_count, 4), torch.float32, device)
    coverage = get_scratch("coverage", (slot_count, 2, LABEL_BINS), torch.int32, device).zero_()
    tables = get_scratch("tables", (slot_count, 2, max(HISTOGRAM_WORDS, LOCAL_WORDS)), torch.int32, device)
    arguments = scene, library, views, scorer, hypotheses, contour_count, inliers, coverage, tables, features
    _verify.launch(device, len(hypotheses), *arguments, slot_count=slot_count)


@wp.func
def _get_ratio(part: float, rest: float) -> float:
    return wp.sqrt(part / (part + rest))


@wp.func
def _get_sample_area(library: LibraryData, hypothesis: Hypothesis, visible_points: wp.array[int], count: int) -> float:
    """The samples are the visible points among a prefix of the surface, so each stands for 1 / prefix of its area."""
    object_index, prefix_size = hypothesis.object_index, visible_points[count - 1] + 1
    if prefix_size == 0:
        prefix_size = library.point_offsets[object_index + 1] - library.point_offsets[object_index]
    return library.areas[object_index] * hypothesis.scale * hypothesis.scale / float(prefix_size)


@wp.func
def _add_depth_features(
    scene: SceneData,
    library: LibraryData,
    visible_points: wp.array[int],
    hypothesis: Hypothesis,
    inliers: wp.array[Inlier],
    lane: int,
) -> tuple[Features, int, float]:
    """Fill `inliers[lane : end : lanes]`. Return the features, that `end`, and the inliers' area in pixels."""
    object_index, first_point = hypothesis.object_index, library.point_offsets[hypothesis.object_index]
    tolerance = get_tolerance(scene, library, hypothesis)
    count = wp.min(inliers.shape[0], visible_points.shape[0])
    sample_area = _get_sample_area(library, hypothesis, visible_points, count)
    pixel_scale, inverse_tolerance = sample_area * scene.intrinsics[0] * scene.intrinsics[1], 1.0 / tolerance
    total, free_space, shallow, unmeasured = float(0.0), float(0.0), float(0.0), float(0.0)
    inlier, assigned, normal_outlier, pixel_count = float(0.0), float(0.0), float(0.0), float(0.0)
    residuals, alignment, normal_moments, end = float(0.0), float(0.0), wp.mat33(), int(lane)
    on_plane, deep_free_space = float(0.0), float(0.0)
    for k in range(lane, count, wp.block_dim()):
        if visible_points[k] < 0:
            break
        index = first_point + visible_points[k]
        point, normal = transform_point(hypothesis, library.points[index]), hypothesis.rotation * library.normals[index]
        match = compare_surface(scene, hypothesis, point, normal)
        facing = match.facing
        if facing < 0.1:
            continue
        total += facing
        unmeasured += wp.where(match.is_filled != 0, facing, 0.0)
        if match.depth == 0.0:
            unmeasured += wp.where(match.x < 0, 0.0, facing)
            continue
        residual = maximum(wp.abs(match.plane_residual), 0.5 * wp.abs(match.depth_residual)) * inverse_tolerance
        if residual >= 1.0:
            # Grazing surface is at the contour, where depth and color disagree by a pixel or two.
            free_space += wp.where(match.depth_residual > 0.0, facing * minimum(2.0 * facing, 1.0), 0.0)
            deep_free_space += wp.where(match.depth_residual > 0.0 and residual > 2.0, facing * facing, 0.0)
            shallow += wp.where(match.depth_residual <= 0.0 and residual < 3.0, facing, 0.0)
            continue
        cosine = compare_normal(scene, match, normal)
        if not is_available(scene, object_index, hypothesis.instance_label, match.y, match.x):
            assigned += facing
        elif cosine < 0.6:
            normal_outlier += facing
        else:
            covered = facing * pixel_scale / (point[2] * point[2])
            inliers[end] = Inlier(index, match.uv, covered)
            end += wp.block_dim()
            inlier += facing
            pixel_count += covered
            residuals += facing * residual
            alignment += facing * cosine
            normal_moments += wp.outer(covered * normal, normal)
            if scene.on_plane.shape[0] > 0:
                on_plane += facing * float(scene.on_plane[match.y, match.x])
    outliers = sum_over_block(wp.spatial_vector(total, free_space, shallow, unmeasured, assigned, normal_outlier))
    sums = sum_over_block(wp.spatial_vector(inlier, pixel_count, residuals, alignment, on_plane, deep_free_space))
    total, free_space, inlier, pixel_count = outliers[0], outliers[1], sums[0], sums[1]
    features = Features()
    if inlier == 0.0:
        return features, end, 0.0
    features.inlier_fraction = wp.sqrt(inlier / total)
    features.free_space_fraction = free_space / total
    features.free_space_ratio = _get_ratio(free_space, inlier)
    features.deep_free_space_ratio = _get_ratio(sums[5], inlier)
    features.shallow_occlusion_ratio = _get_ratio(outliers[2], inlier)
    features.unmeasured_fraction = outliers[3] / total
    features.assigned_ratio = _get_ratio(outliers[4], inlier)
    features.normal_outlier_ratio = _get_ratio(outliers[5], inlier)
    features.log_pixel_count = wp.log(wp.min(pixel_count + 20.0, 5000.0))
    features.log_area = wp.log(inlier * sample_area / (tolerance * tolerance))
    features.depth_residual = sums[2] / inlier
    features.normal_agreement = sums[3] / inlier
    features.on_plane_fraction = sums[4] / inlier
    diameter = get_diameter(library, hypothesis)
    features.log_noise_scale = wp.log(scene.noise_scale)
    features.log_diameter = wp.log(diameter * inverse_tolerance)
    features.log_thickness = wp.log(minimum(library.thicknesses[object_index] * inverse_tolerance + 0.2, 4.0))
    features.log_apparent_diameter = wp.log(minimum(diameter * scene.intrinsics[0] / hypothesis.translation[2], 150.0))
    # Whether the inliers have enough shape to constrain a pose: the second and third invariants of their normals.
    moments = sum_over_block(normal_moments) / pixel_count
    trace = wp.trace(moments)
    features.normal_spread = wp.sqrt(wp.max(0.5 * (trace * trace - wp.ddot(moments, moments)), 0.0))
    features.normal_volume = wp.cbrt(wp.max(wp.determinant(moments), 0.0))
    return features, end, pixel_count


@wp.func
def _measure_edge(scene: SceneData, uv: wp.vec2, direction: wp.vec2) -> float:
    strength = wp.sqrt(measure_squared_edge(scene, uv, direction))
    return strength / (strength + 0.08)


@wp.func
def _add_contour_features(
    features: Features,
    scene: SceneData,
    library: LibraryData,
    hypothesis: Hypothesis,
    contour: wp.array[wp.spatial_vector],
    count: int,
    lane: int,
) -> Features:
    tolerance, diameter = get_tolerance(scene, library, hypothesis), get_diameter(library, hypothesis)
    radius = wp.max(wp.max(0.7 * tolerance, 0.01 * diameter) * scene.intrinsics[0] / hypothesis.translation[2], 2.5)
    visible, steps, continuations, overhangs = float(0.0), float(0.0), float(0.0), float(0.0)
    edge, nearby_edge = float(0.0), float(0.0)
    for k in range(lane, count, wp.block_dim()):
        point, uv, direction = project_contour(scene, hypothesis, contour[k])
        inner_uv, outer_uv = uv - radius * direction, uv + radius * direction
        inner, outer = sample_surface_depth(scene, hypothesis, inner_uv, point[2]), sample_depth(scene, outer_uv)
        occluded = outer > 0.0 and outer < inner - 1.5 * tolerance
        if inner > point[2] + 1.5 * tolerance:
            overhangs += 1.0
        elif inner > maximum(point[2] - tolerance - 0.12 * diameter, 0.0) and not occluded:
            visible += 1.0
            steps += wp.where(outer > point[2] + tolerance or outer == 0.0, 1.0, 0.0)
            if outer > 0.0:
                continuations += wp.where(is_coplanar(scene, inner_uv, outer_uv, 0.4 * tolerance), 1.0, 0.0)
            edge += _measure_edge(scene, uv, direction)
            nearby_edge += _measure_edge(scene, wp.where(k % 2 == 0, inner_uv, outer_uv), direction)
    sums = sum_over_block(wp.spatial_vector(visible, steps, continuations, overhangs, edge, nearby_edge))
    normalizer = sums[0] + 0.04 * float(count)
    result = features
    result.contour_visible_fraction = sums[0] / float(count)
    result.contour_step_fraction = sums[1] / normalizer
    result.contour_continuation_fraction = sums[2] / normalizer
    result.contour_overhang_ratio = _get_ratio(sums[3], normalizer)
    result.contour_edge_strength = sums[4] / normalizer
    result.contour_edge_gain = (sums[4] - sums[5]) / normalizer
    return result


@wp.func
def _is_in_front(library: LibraryData, hypothesis: Hypothesis, lane: int) -> bool:
    if hypothesis.translation[2] > get_diameter(library, hypothesis) + _MIN_CLEARANCE:
        return True
    first, end = library.point_offsets[hypothesis.object_index], library.point_offsets[hypothesis.object_index + 1]
    too_near = int(0)
    for k in range(first + lane, wp.min(first + PROBE_POINT_COUNT, end), wp.block_dim()):
        too_near += wp.where(transform_point(hypothesis, library.points[k])[2] > _MIN_CLEARANCE, 0, 1)
    return max_over_block(too_near) == 0


@KERNELS.define
def _verify(
    work: Work,
    scene: SceneData,
    library: LibraryData,
    views: ViewData,
    scorer: ScorerData,
    hypotheses: wp.array[Hypothesis],
    contour_count: int,
    scratch_inliers: wp.array2d[Inlier],
    scratch_coverage: wp.array3d[int],
    scratch_tables: wp.array3d[int],
    output_features: wp.array[FeatureVector],
) -> None:
    block, lane = wp.tid()
    slot = work.first + block
    inliers, coverage, tables = scratch_inliers[slot], scratch_coverage[slot], scratch_tables[slot]
    for item in range(slot, work.count, work.stride):
        hypothesis = hypotheses[item]
        if hypothesis.valid == 0:
            continue
        object_index, view = hypothesis.object_index, find_view(views, hypothesis)
        features, end, pixel_count = _add_depth_features(scene, library, views.points[view], hypothesis, inliers, lane)
        hypothesis.valid = wp.where(_is_in_front(library, hypothesis, lane) and pixel_count > 0.0, 1, 0)
        if hypothesis.mode != MEASURED and features.unmeasured_fraction < MIN_HOLE_FRACTION:
            hypothesis.valid = 0
        if hypothesis.valid != 0:
            points, point_count = views.points[view], wp.min(inliers.shape[0], views.points.shape[1])
            contour, count = views.contours[view], wp.min(contour_count, views.contours.shape[1])
            features = _add_contour_features(features, scene, library, hypothesis, contour, count, lane)
            if scorer.uses_regions != 0 or output_features.shape[0] > 0:
                features = add_region_features(
                    features,
                    scene,
                    library,
                    hypothesis,
                    points,
                    point_count,
                    contour,
                    count,
                    tables[0],
                    tables[1],
                    lane,
                )
            if hypothesis.mode != MEASURED:
                features = add_hole_features(features, scene, library, hypothesis, inliers, end, contour, count, lane)
                hypothesis.valid = wp.where(explains_hole(features) or scene.hole_sizes.shape[0] == 0, 1, 0)
            if has_colors(scene, library, object_index):
                features = add_color_features(features, scene, library, hypothesis, inliers, end, pixel_count, lane)
            if scene.labels.shape[0] > 0:
                features = add_context_features(
                    features, scene, library, hypothesis, inliers, end, pixel_count, coverage, lane
                )
                if point_count >= MIN_LOCAL_SAMPLE_COUNT and hypothesis.mode == MEASURED:
                    area = _get_sample_area(library, hypothesis, points, point_count)
                    features = add_local_features(
                        features,
                        scene,
                        library,
                        hypothesis,
                        points,
                        inliers,
                        end,
                        contour,
                        count,
                        area,
                        tables[0],
                        lane,
                    )
            offsets = library.ambiguous_rotation_offsets
            features.log_ambiguous_rotation_count = wp.log(float(1 + offsets[object_index + 1] - offsets[object_index]))
        synchronize_block()
        if lane == 0:
            if hypothesis.valid != 0:
                vector = wp.cast(features, FeatureVector)
                hypothesis.logit = evaluate_scorer(scorer, vector)
                if output_features.shape[0] > 0:
                    output_features[item] = vector
            hypotheses[item] = hypothesis
