"""Device functions for color in a form that changes little with illumination."""

import warp as wp

from waldo_ros.kernels.block import maximum

DARK_LEVEL = 0.08  # below this, sensor noise determines the hue


@wp.func
def to_chroma(rgb: wp.vec3) -> wp.vec3:
    """Return two chroma coordinates, whose norm is the saturation, and the log brightness."""
    scale = 1.0 / (maximum(rgb[0], maximum(rgb[1], rgb[2])) + DARK_LEVEL)
    brightness = wp.log((rgb[0] + rgb[1] + rgb[2]) * (1.0 / 3.0) + DARK_LEVEL)
    return wp.vec3((rgb[0] - rgb[1]) * 0.707 * scale, (rgb[0] + rgb[1] - 2.0 * rgb[2]) * 0.408 * scale, brightness)


@wp.func
def compute_color_distance(observed: wp.vec3, expected: wp.vec3) -> float:
    """Return the squared Mahalanobis distance of two `to_chroma` values. Hue weighs most, and brightness least."""
    a, b, brightness = observed[0] - expected[0], observed[1] - expected[1], observed[2] - expected[2]
    mean_a, mean_b = (observed[0] + expected[0]) * 0.5, (observed[1] + expected[1]) * 0.5
    saturation = wp.sqrt(mean_a * mean_a + mean_b * mean_b) + 1e-6
    radial_sigma = 0.1 + 0.2 * saturation
    radial, tangential = a * mean_a + b * mean_b, (a * mean_b - b * mean_a) * (10.0 * radial_sigma)
    normalizer = saturation * radial_sigma
    chroma_distance = (radial * radial + tangential * tangential) / (normalizer * normalizer)
    return chroma_distance + brightness * brightness * (1.0 / 0.36)
