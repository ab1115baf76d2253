"""The verification features, and the scorer that maps them to a logit."""

import inspect
from typing import Any

import warp as wp

from waldo_ros.kernels.block import clamp


class VerificationFeatures:
    """Fractions are of the silhouette.

    A ratio is sqrt(x / (x + inliers)), so that hidden surface does not dilute it.
    """

    inlier_fraction: float  # depth and normal agree
    free_space_fraction: float  # the camera sees through the model
    free_space_ratio: float
    shallow_occlusion_ratio: float  # just behind the measurement, where no occluder would fit
    normal_outlier_ratio: float
    unmeasured_fraction: float
    assigned_ratio: float  # on another instance's pixels, or outside the masks
    log_pixel_count: float
    log_area: float  # in square tolerances
    depth_residual: float
    normal_agreement: float
    on_plane_fraction: float
    below_plane_fraction: float
    normal_spread: float
    normal_volume: float
    segment_purity: float
    patch_purity: float
    feature_similarity: float
    capped_feature_similarity: float  # only dissimilar points change it
    contour_visible_fraction: float
    contour_step_fraction: float  # depth increases beyond the contour
    contour_continuation_fraction: float  # the surface continues beyond the contour
    contour_overhang_ratio: float
    contour_edge_strength: float
    contour_edge_gain: float  # over the color edges next to the contour
    textured: float
    color_similarity: float
    color_inlier_score: float
    color_outlier_score: float
    brightness_correlation: float
    chroma_correlation: float
    detail_correlation: float
    model_contrast: float
    observed_contrast: float
    model_detail: float
    observed_detail: float
    log_ambiguous_rotation_count: float  # a shape that fits itself in many ways also fits other objects
    # Scorer files of format 1 lack the rest.
    deep_free_space_ratio: float  # by more than a biased sensor could explain
    plane_distance: float  # of the model's lowest point, from the largest plane
    region_separation: float  # of the colors inside the silhouette from those around it
    region_background_fraction: float  # of the silhouette, in colors that are likelier around it
    region_leak_fraction: float  # of the contour, beyond which the inside's colors continue
    region_contour_step: float
    local_free_space: float  # in the window that has the most
    local_overlap: float  # the inliers' own surface covers the model, as over a hole that is missing
    local_continuation: float  # their surface continues beyond the contour, as on a longer bolt
    overlap_ratio: float
    own_continuation_ratio: float
    log_noise_scale: float
    log_diameter: float  # in tolerances
    log_thickness: float
    log_apparent_diameter: float
    observed_length: float  # the fraction of the longest axis that the inliers span: a hidden end may be longer
    # The rest are 0 unless the object gives no depth. These fractions are of the contour.
    hole_edge_fraction: float  # a hole ends near it
    hole_leak_fraction: float  # a hole continues far beyond it
    contact_fraction: float  # the surface beyond it is at its own depth, as where the object meets its support
    buried_fraction: float  # that surface is nearer
    hole_coverage: float  # the fraction of its holes that the silhouette covers
    shading_correlation: float  # of the image's brightness with the model's normals, under the best directional light


FEATURE_NAMES = tuple(inspect.get_annotations(VerificationFeatures))
FEATURE_COUNT, HIDDEN_UNIT_COUNT = len(FEATURE_NAMES), 40
Features: Any = wp.struct(VerificationFeatures)
FeatureVector: Any = wp.types.vector(FEATURE_COUNT, float)
HiddenVector: Any = wp.types.vector(HIDDEN_UNIT_COUNT, float)


@wp.struct
class ScorerData:
    """A linear term and one hidden layer, over features that are clipped to the fitted range and scaled to -1..1."""

    low: wp.array[float]
    high: wp.array[float]
    linear: wp.array[float]
    hidden: wp.array[HiddenVector]
    hidden_bias: wp.array[HiddenVector]  # (1,)
    output: wp.array[float]
    bias: float
    uses_regions: int  # 0 if the color region features have no weight, so that they need not be computed


@wp.func
def evaluate_scorer(scorer: ScorerData, features: FeatureVector) -> float:
    logit, activations = float(scorer.bias), HiddenVector(scorer.hidden_bias[0])
    for k in range(FEATURE_COUNT):
        low, high = scorer.low[k], scorer.high[k]
        value = (clamp(features[k], low, high) - low) / (high - low) * 2.0 - 1.0
        logit += value * scorer.linear[k]
        activations += value * scorer.hidden[k]
    for k in range(HIDDEN_UNIT_COUNT):
        logit += scorer.output[k] * (1.0 - 2.0 / (wp.exp(2.0 * activations[k]) + 1.0))  # tanh, at a third of its cost
    return logit
