"""The verification features that are computed from a hypothesis's depth inliers: color, similarity and purity."""

from typing import Any

import warp as wp

from waldo_ros.kernels.block import (
    hash_integer,
    max_over_block,
    minimum,
    sum_over_block,
    synchronize_block,
)
from waldo_ros.kernels.color import compute_color_distance, to_chroma
from waldo_ros.kernels.features import Features
from waldo_ros.kernels.projection import (
    COLOR_BLUR_SIGMA,
    POINT_SPACING,
    get_blur_level,
    get_diameter,
    has_colors,
    sample_color,
    transform_point,
)
from waldo_ros.kernels.structs import (
    FEATURE_ROW,
    PALETTE_ROW,
    SIMILARITY_UNIT,
    Hypothesis,
    LibraryData,
    SceneData,
)
from waldo_ros.kernels.tolerances import get_tolerance

PROBE_POINT_COUNT = 64
LABEL_BINS = 1024  # a pose covers few labels, so their coverage is counted in a hash table
_COVERAGE_UNIT = 16.0  # fixed-point steps in a pixel

_SHADING_RIDGE = 0.02  # added to the normals' variance, so that a flat face has no shading to fit

ColorMoments: Any = wp.types.matrix((5, 4), float)  # columns: two chromas, brightness and detail
# Rows: the normal times each of its components, times 1, and times the model's and the observed brightness.
NormalMoments: Any = wp.types.matrix((6, 3), float)


@wp.struct
class Inlier:
    point_index: int
    uv: wp.vec2
    pixel_count: float  # that the sample stands for


@wp.func
def _get_labels(scene: SceneData, inlier: Inlier) -> wp.vec4i:
    return scene.labels[int(inlier.uv[1] + 0.5), int(inlier.uv[0] + 0.5)]


@wp.func
def _get_log_similarity(scene: SceneData, row: int, column: int) -> float:
    """Return half the log likelihood ratio."""
    return 2.0 * wp.log(float(scene.similarity[row, column]) * (1.0 / SIMILARITY_UNIT))


@wp.func
def add_context_features(
    features: Features,
    scene: SceneData,
    library: LibraryData,
    hypothesis: Hypothesis,
    inliers: wp.array[Inlier],
    end: int,
    pixel_count: float,
    coverage: wp.array2d[int],
    lane: int,
) -> Features:
    """Add the features that need the whole frame's plane, segments and appearance similarity."""
    object_index, plane = hypothesis.object_index, scene.plane[0]
    first_point, textured = library.point_offsets[object_index], has_colors(scene, library, object_index)
    tolerance = get_tolerance(scene, library, hypothesis)
    below_plane, min_height = float(0.0), float(1e9)
    for k in range(
        lane, wp.min(PROBE_POINT_COUNT, library.point_offsets[object_index + 1] - first_point), wp.block_dim()
    ):
        point = transform_point(hypothesis, library.points[first_point + k])
        height = wp.dot(wp.vec3(plane[0], plane[1], plane[2]), point) + plane[3]
        below_plane += wp.where(height < -1.5 * tolerance, 1.0 / float(PROBE_POINT_COUNT), 0.0)
        min_height = minimum(min_height, height)
    similarity, purity = wp.vec3(), wp.vec2()
    for k in range(lane, end, wp.block_dim()):
        inlier = inliers[k]
        labels, column = (
            _get_labels(scene, inlier),
            scene.first_columns[object_index] + library.anchor_indices[inlier.point_index],
        )
        by_feature, by_color = _get_log_similarity(scene, labels[FEATURE_ROW], column), float(0.0)
        if textured:
            by_color = _get_log_similarity(scene, labels[PALETTE_ROW], column)
        similarity += wp.vec3(by_feature, minimum(by_feature, 0.5), by_color) * inlier.pixel_count
        for level in range(2):
            steps = int(inlier.pixel_count * _COVERAGE_UNIT + 0.5)
            wp.atomic_add(coverage, level, hash_integer(labels[level]) & (LABEL_BINS - 1), steps)
    synchronize_block()
    for k in range(lane, end, wp.block_dim()):
        labels = _get_labels(scene, inliers[k])
        for level in range(2):
            covered = float(coverage[level, hash_integer(labels[level]) & (LABEL_BINS - 1)]) / _COVERAGE_UNIT
            filled = minimum(covered / float(scene.label_sizes[level, labels[level]]), 1.0)
            purity[level] += inliers[k].pixel_count * wp.where(labels[level] == 0, 0.5, filled)
    synchronize_block()
    for k in range(lane, end, wp.block_dim()):
        labels = _get_labels(scene, inliers[k])
        for level in range(2):
            coverage[level, hash_integer(labels[level]) & (LABEL_BINS - 1)] = 0
    sums = sum_over_block(wp.spatial_vector(similarity, wp.vec3(purity[0], purity[1], below_plane)))
    result = features
    result.feature_similarity = sums[0] / pixel_count
    result.capped_feature_similarity = sums[1] / pixel_count
    result.color_similarity = sums[2] / pixel_count
    result.segment_purity = sums[3] / pixel_count
    result.patch_purity = sums[4] / pixel_count
    result.below_plane_fraction = wp.sqrt(sums[5])
    result.plane_distance = minimum(wp.abs(max_over_block(-min_height)) / get_diameter(library, hypothesis), 0.15)
    return result


@wp.func
def _correlate(model_variance: float, observed_variance: float, covariance: float, noise: float) -> float:
    return covariance / wp.sqrt((model_variance + noise * noise) * (observed_variance + noise * noise))


@wp.func
def compute_shading_covariance(normal_moments: NormalMoments, model_mean: float, observed_mean: float) -> wp.vec3:
    """Return the parts of the two brightness variances, and of their covariance, that are linear in the normal."""
    mean = normal_moments[3]
    covariance = wp.matrix_from_rows(normal_moments[0], normal_moments[1], normal_moments[2]) - wp.outer(mean, mean)
    inverse = wp.inverse(covariance + _SHADING_RIDGE * wp.identity(3, float))
    model, observed = normal_moments[4] - model_mean * mean, normal_moments[5] - observed_mean * mean
    return wp.vec3(
        wp.dot(model, inverse * model), wp.dot(observed, inverse * observed), wp.dot(model, inverse * observed)
    )


@wp.func
def add_color_features(
    features: Features,
    scene: SceneData,
    library: LibraryData,
    hypothesis: Hypothesis,
    inliers: wp.array[Inlier],
    end: int,
    pixel_count: float,
    lane: int,
) -> Features:
    apparent_diameter = get_diameter(library, hypothesis) * scene.intrinsics[0] / hypothesis.translation[2]
    sharp_level = get_blur_level(scene, POINT_SPACING / 2.0 * apparent_diameter)
    blurred_level = wp.max(get_blur_level(scene, COLOR_BLUR_SIGMA * apparent_diameter), sharp_level + 1)
    blurred_level = wp.min(blurred_level, scene.images.shape[0] - 1)
    moments, scores, normal_moments = ColorMoments(), wp.vec3(), NormalMoments()
    for k in range(lane, end, wp.block_dim()):
        inlier = inliers[k]
        weight = inlier.pixel_count / pixel_count
        sharp_model, model = (
            to_chroma(library.colors[inlier.point_index, 0]),
            to_chroma(library.colors[inlier.point_index, 1]),
        )
        sharp_observed = to_chroma(sample_color(scene, sharp_level, inlier.uv))
        observed = to_chroma(sample_color(scene, blurred_level, inlier.uv))
        distance = minimum(compute_color_distance(observed, model), compute_color_distance(sharp_observed, sharp_model))
        scores += wp.vec3(
            weight / (1.0 + 0.5 * distance), weight * distance * distance / (distance * distance + 64.0), 1.0
        )
        x = wp.vec4(model[0], model[1], model[2], sharp_model[2] - model[2])
        y = wp.vec4(observed[0], observed[1], observed[2], sharp_observed[2] - observed[2])
        moments[0] += weight * x
        moments[1] += weight * y
        moments[2] += wp.cw_mul(weight * x, x)
        moments[3] += wp.cw_mul(weight * y, y)
        moments[4] += wp.cw_mul(weight * x, y)
        normal = library.normals[inlier.point_index]
        normal_moments += wp.outer(wp.spatial_vector(normal, wp.vec3(1.0, model[2], observed[2])), weight * normal)
    moments, scores = sum_over_block(moments), sum_over_block(scores)
    xx = wp.abs(moments[2] - wp.cw_mul(moments[0], moments[0]))
    yy = wp.abs(moments[3] - wp.cw_mul(moments[1], moments[1]))
    xy = moments[4] - wp.cw_mul(moments[0], moments[1])
    # A directional light, or one that is baked into a scan, can outweigh the texture's own brightness.
    shading = compute_shading_covariance(sum_over_block(normal_moments), moments[0, 2], moments[1, 2])
    # Few points correlate by chance.
    shrinkage = scores[2] / (scores[2] + 15.0) * pixel_count / (pixel_count + 60.0)
    result = features
    result.textured = 1.0
    result.color_inlier_score = scores[0]
    result.color_outlier_score = scores[1]
    result.brightness_correlation = shrinkage * _correlate(
        xx[2] - shading[0], yy[2] - shading[1], xy[2] - shading[2], 0.05
    )
    result.chroma_correlation = shrinkage * _correlate(xx[0] + xx[1], yy[0] + yy[1], xy[0] + xy[1], 0.025)
    result.detail_correlation = shrinkage * _correlate(xx[3], yy[3], xy[3], 0.015)
    result.model_contrast = wp.sqrt(wp.sqrt(xx[2] / 4.0 + xx[0] + xx[1]))
    result.observed_contrast = wp.sqrt(wp.sqrt(yy[2] / 4.0 + yy[0] + yy[1]))
    result.model_detail = wp.sqrt(wp.sqrt(xx[3]))
    result.observed_detail = wp.sqrt(wp.sqrt(yy[3]))
    return result
