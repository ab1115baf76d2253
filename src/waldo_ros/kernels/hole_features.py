"""The verification features of a hypothesis whose object gives no depth: how its silhouette fits a depth hole."""

import warp as wp

from waldo_ros.kernels.block import maximum, minimum, sum_over_block
from waldo_ros.kernels.color import to_chroma
from waldo_ros.kernels.features import Features
from waldo_ros.kernels.inlier_features import Inlier, NormalMoments, compute_shading_covariance
from waldo_ros.kernels.projection import get_diameter, is_hole, project_contour, sample_color, sample_depth
from waldo_ros.kernels.structs import Hypothesis, LibraryData, SceneData

MIN_HOLE_FRACTION = 0.3  # of the silhouette; with less, the measured depth decides
# In diameters.
_EDGE_RADIUS, _CONTACT_DISTANCE = 0.025, 0.12
_MIN_EDGE_RADIUS = 2.5  # pixels
_BRIGHTNESS_NOISE = 0.05
_MIN_EDGE_FRACTION, _MIN_COVERAGE = 0.1, 0.3


@wp.func
def add_hole_features(
    features: Features,
    scene: SceneData,
    library: LibraryData,
    hypothesis: Hypothesis,
    inliers: wp.array[Inlier],
    end: int,
    contour: wp.array[wp.spatial_vector],
    contour_count: int,
    lane: int,
) -> Features:
    diameter = get_diameter(library, hypothesis)
    radius = maximum(_EDGE_RADIUS * diameter * scene.intrinsics[0] / hypothesis.translation[2], _MIN_EDGE_RADIUS)
    counts = wp.vec4()  # in the order of the features
    for k in range(lane, contour_count, wp.block_dim()):
        point, uv, direction = project_contour(scene, hypothesis, contour[k])
        step = radius * direction
        if is_hole(scene, uv + step):
            counts[1] += wp.where(is_hole(scene, uv + 2.5 * step), 1.0, 0.0)
        elif is_hole(scene, uv - step):
            counts[0] += 1.0
        # The first samples beyond the contour may be the object's own rim.
        outer = sample_depth(scene, uv + 2.0 * step)
        if outer > 0.0:
            offset = (outer - point[2]) / (_CONTACT_DISTANCE * diameter)
            counts[2] += maximum(1.0 - offset * offset, 0.0)
            counts[3] += wp.where(offset < -0.5, 1.0, 0.0)
    sums, normal_moments = wp.vec4(), NormalMoments()  # pixels, hole coverage, brightness and its square
    for k in range(lane, end, wp.block_dim()):
        inlier = inliers[k]
        size, brightness = float(0.0), to_chroma(sample_color(scene, 0, inlier.uv))[2]
        if scene.hole_sizes.shape[0] > 0:
            size = float(scene.hole_sizes[int(inlier.uv[1] + 0.5), int(inlier.uv[0] + 0.5)])
        coverage, normal = wp.where(size > 0.0, 1.0 / size, 0.0), library.normals[inlier.point_index]
        sums += wp.vec4(1.0, coverage, brightness, brightness * brightness) * inlier.pixel_count
        normal_moments += wp.outer(
            wp.spatial_vector(normal, wp.vec3(1.0, 0.0, brightness)), inlier.pixel_count * normal
        )
    fractions, sums = sum_over_block(counts) / float(contour_count), sum_over_block(sums)
    mean = sums[2] / sums[0]
    explained = compute_shading_covariance(sum_over_block(normal_moments) / sums[0], 0.0, mean)[1]
    variance = wp.abs(sums[3] / sums[0] - mean * mean) + _BRIGHTNESS_NOISE * _BRIGHTNESS_NOISE
    result = features
    result.hole_edge_fraction = fractions[0]
    result.hole_leak_fraction = wp.sqrt(fractions[1])
    result.contact_fraction = wp.sqrt(fractions[2])
    result.buried_fraction = wp.sqrt(fractions[3])
    result.hole_coverage = minimum(sums[1], 1.0)
    result.shading_correlation = wp.sqrt(maximum(explained, 0.0) / variance)
    return result


@wp.func
def explains_hole(features: Features) -> bool:
    """Return whether the silhouette shares an edge with its hole, or fills much of it.

    A part inside a wall's shadow does neither. Nothing there bounds its ends, and the scorers are not fitted for it.
    """
    return features.hole_edge_fraction >= _MIN_EDGE_FRACTION or features.hole_coverage >= _MIN_COVERAGE
