"""Color histograms inside and around a silhouette. They need no color in the mesh, and hardly any depth."""

import warp as wp

from waldo_ros.kernels.block import (
    add_int,
    clamp,
    load_int,
    maximum,
    store_int,
    sum_over_block,
    synchronize_block,
)
from waldo_ros.kernels.color import DARK_LEVEL
from waldo_ros.kernels.features import Features
from waldo_ros.kernels.projection import (
    compare_depth,
    get_diameter,
    is_inside,
    project_contour,
    sample_depth,
    transform_point,
)
from waldo_ros.kernels.structs import Hypothesis, LibraryData, SceneData
from waldo_ros.kernels.tolerances import get_tolerance

_BRIGHTNESS_BINS, _CHROMA_BINS = 10, 7  # the latter is odd, so that gray is in the middle of a bin
_NO_COLOR = _BRIGHTNESS_BINS * _CHROMA_BINS * _CHROMA_BINS
HISTOGRAM_WORDS = 2 * (_NO_COLOR + 1)  # the inside's and the outside's counts, interleaved
_INSIDE, _OUTSIDE = range(2)
_LINE_RADIUS = 6  # samples on each side of a contour point
_UNIFORM_VARIANCE = _LINE_RADIUS * (_LINE_RADIUS + 1) / 3
_OUTLIER_ODDS = 0.15
_RING_COUNT, _RING_SPACING = 3, 0.035  # the latter in diameters
_MAX_INSIDE_SAMPLES = 400


@wp.func
def _get_color_bin(scene: SceneData, uv: wp.vec2) -> int:
    if not is_inside(scene, uv):
        return _NO_COLOR
    rgb = scene.images[0, int(uv[1] + 0.5), int(uv[0] + 0.5)]
    peak = maximum(rgb[0], maximum(rgb[1], rgb[2]))
    scale, middle, last = 0.6 * float(_CHROMA_BINS) / (peak + DARK_LEVEL), 0.5 * float(_CHROMA_BINS), _CHROMA_BINS - 1
    red = int(clamp(middle + (rgb[0] - rgb[1]) * scale, 0.0, float(last)))
    yellow = int(clamp(middle + (0.5 * (rgb[0] + rgb[1]) - rgb[2]) * scale, 0.0, float(last)))
    brightness = wp.min(int(wp.sqrt(peak) * float(_BRIGHTNESS_BINS)), _BRIGHTNESS_BINS - 1)
    return (brightness * _CHROMA_BINS + red) * _CHROMA_BINS + yellow


@wp.func
def clear_counts(counts: wp.array[int], size: int, lane: int) -> None:
    synchronize_block()
    k = int(lane)
    while k < size:
        store_int(counts, k, 0)
        k += wp.block_dim()
    synchronize_block()


@wp.func
def _is_occluded(scene: SceneData, uv: wp.vec2, min_depth: float) -> bool:
    depth = sample_depth(scene, uv)
    return not is_inside(scene, uv) or (depth > 0.0 and depth < min_depth)


@wp.func
def count_contour_colors(
    scene: SceneData,
    hypothesis: Hypothesis,
    contour: wp.array[wp.spatial_vector],
    count: int,
    clearance: float,
    stride: float,
    histograms: wp.array[int],
    lane: int,
) -> None:
    """Fill `histograms` from both sides of the `contour` points that no surface occludes by `clearance` meters."""
    clear_counts(histograms, HISTOGRAM_WORDS, lane)
    for k in range(lane, count, wp.block_dim()):
        point, uv, direction = project_contour(scene, hypothesis, contour[k])
        if not _is_occluded(scene, uv - 2.0 * direction, point[2] - clearance):
            for j in range(1, 4):
                offset = direction * (float(2 * j - k % 2) * stride)
                add_int(histograms, 2 * _get_color_bin(scene, uv - offset) + _INSIDE, 1)
                add_int(histograms, 2 * _get_color_bin(scene, uv + offset) + _OUTSIDE, 1)
    synchronize_block()


@wp.func
def find_region_edge(
    scene: SceneData, uv: wp.vec2, direction: wp.vec2, min_depth: float, stride: float, histograms: wp.array[int]
) -> wp.vec2:
    """Return the offset in pixels at which the inside's colors end along `direction`, and its weight."""
    if _is_occluded(scene, uv - 2.0 * direction, min_depth):
        return wp.vec2()
    moments, likelihood, j = wp.vec3(), float(1.0), int(-_LINE_RADIUS)
    while j <= _LINE_RADIUS:
        moments += wp.vec3(1.0, float(j), float(j * j)) * likelihood
        color_bin = _get_color_bin(scene, uv + direction * ((float(j) + 0.5) * stride))
        inside = float(load_int(histograms, 2 * color_bin + _INSIDE))
        outside = float(load_int(histograms, 2 * color_bin + _OUTSIDE))
        prior = _OUTLIER_ODDS * (inside + outside) + 2.0
        likelihood *= (inside + prior) / (outside + prior)
        j += 1
    mean = moments[1] / moments[0]
    variance = maximum(moments[2] / moments[0] - mean * mean, 0.0)
    # An edge at the line's end is beyond its range, and a uniform distribution is no edge.
    root = maximum(1.0 - (mean * mean + 2.0 * variance) / (2.0 * _UNIFORM_VARIANCE), 0.0)
    return wp.vec2(mean * stride, root * root / (variance * stride * stride + 1.0))


@wp.func
def _get_inside_probability(histograms: wp.array[int], color_bin: int, totals: wp.vec2, own_counts: wp.vec2) -> float:
    """`own_counts` are the sample's own entries in the two histograms, which are left out."""
    inside = (float(load_int(histograms, 2 * color_bin + _INSIDE)) - own_counts[0]) / totals[0]
    outside = (float(load_int(histograms, 2 * color_bin + _OUTSIDE)) - own_counts[1]) / totals[1]
    return wp.where(color_bin == _NO_COLOR, 0.5, (inside + 0.004) / (inside + outside + 0.008))


@wp.func
def add_region_features(
    features: Features,
    scene: SceneData,
    library: LibraryData,
    hypothesis: Hypothesis,
    visible_points: wp.array[int],
    point_count: int,
    contour: wp.array[wp.spatial_vector],
    contour_count: int,
    histograms: wp.array[int],
    color_bins: wp.array[int],
    lane: int,
) -> Features:
    """`color_bins` is scratch memory for the inside's samples, and `_RING_COUNT + 1` for each contour point."""
    diameter, first_point = get_diameter(library, hypothesis), library.point_offsets[hypothesis.object_index]
    tolerance, totals = get_tolerance(scene, library, hypothesis), wp.vec2()
    spacing = maximum(_RING_SPACING * diameter * scene.intrinsics[0] / hypothesis.translation[2], 2.5)
    clear_counts(histograms, HISTOGRAM_WORDS, lane)
    end = int(lane)
    for k in range(lane, wp.min(point_count, _MAX_INSIDE_SAMPLES), wp.block_dim()):
        if visible_points[k] < 0:
            break
        index = first_point + visible_points[k]
        point = transform_point(hypothesis, library.points[index])
        match = compare_depth(scene, point, hypothesis.rotation * library.normals[index])
        if match.x >= 0 and match.facing > 0.3 and (match.depth == 0.0 or match.depth_residual > -2.0 * tolerance):
            color_bin = _get_color_bin(scene, match.uv)
            add_int(histograms, 2 * color_bin + _INSIDE, 1)
            store_int(color_bins, end, color_bin)
            end += wp.block_dim()
            totals[0] += 1.0
    inside_end = int(end)
    for k in range(lane, contour_count, wp.block_dim()):
        point, uv, direction = project_contour(scene, hypothesis, contour[k])
        inner_uv = uv - maximum(0.5 * spacing, 2.0) * direction
        if not _is_occluded(scene, inner_uv, point[2] - tolerance - 0.12 * diameter):
            store_int(color_bins, end, _get_color_bin(scene, inner_uv))
            for ring in range(_RING_COUNT):
                color_bin = _get_color_bin(scene, uv + (float(ring) + 0.8) * spacing * direction)
                add_int(histograms, 2 * color_bin + _OUTSIDE, 1)
                store_int(color_bins, end + (ring + 1) * wp.block_dim(), color_bin)
            end += (_RING_COUNT + 1) * wp.block_dim()
            totals[1] += float(_RING_COUNT)
    synchronize_block()
    totals = sum_over_block(totals) + wp.vec2(1.0)
    inside, background, outside, leaks, steps = float(0.0), float(0.0), float(0.0), float(0.0), float(0.0)
    for k in range(lane, inside_end, wp.block_dim()):
        probability = _get_inside_probability(histograms, load_int(color_bins, k), totals, wp.vec2(1.0, 0.0))
        inside += probability - 0.5
        background += clamp(2.0 - 5.0 * probability, 0.0, 1.0)
    for k in range(inside_end, end, (_RING_COUNT + 1) * wp.block_dim()):
        for ring in range(_RING_COUNT):
            color_bin = load_int(color_bins, k + (ring + 1) * wp.block_dim())
            probability = _get_inside_probability(histograms, color_bin, totals, wp.vec2(0.0, 1.0))
            outside += 0.5 - probability
            if ring == 0:
                leaks += clamp(5.0 * probability - 3.0, 0.0, 1.0)
                steps += _get_inside_probability(histograms, load_int(color_bins, k), totals, wp.vec2()) - probability
    sums = sum_over_block(wp.spatial_vector(inside, background, outside, leaks, steps, 0.0))
    ring_size = totals[1] / float(_RING_COUNT) + 0.04 * float(contour_count)
    result = features
    result.region_separation = sums[0] / totals[0] + sums[2] / totals[1]
    result.region_background_fraction = wp.sqrt(sums[1] / totals[0])
    result.region_leak_fraction = wp.sqrt(sums[3] / ring_size)
    result.region_contour_step = sums[4] / ring_size
    return result
