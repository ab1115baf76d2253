"""The verification features that count against a pose, in words."""

import math

from waldo_ros.verification.selection import Fit, Instance

_MAX_STATEMENTS = 3


def describe_contrary_evidence(instance: Instance) -> str:
    """Return the few measurements that are furthest from those of a clear fit, or an empty string if none is."""
    measurements = _list_measurements(instance.fit, instance.visible_fraction)
    ranked = sorted((ratio, text) for ratio, text in measurements if ratio > 1)[::-1]
    return "; ".join(text for _, text in ranked[:_MAX_STATEMENTS])


def _list_measurements(fit: Fit, visible_fraction: float) -> list[tuple[float, str]]:
    """Return each measurement's ratio to the value from which it is worth stating, and its statement."""

    def state_fraction(fraction: float, limit: float, template: str) -> tuple[float, str]:
        return fraction / limit, template.format(f"{fraction:.0%}")

    features = fit.features
    pixel_count = math.exp(features["log_pixel_count"])
    return [
        state_fraction(1 - visible_fraction, 0.3, "{} of it is hidden"),
        state_fraction(features["free_space_fraction"], 0.04, "the camera sees through {} of it"),
        state_fraction(features["unmeasured_fraction"], 0.15, "{} of it has no depth"),
        state_fraction(features["contour_continuation_fraction"], 0.2, "depth continues past {} of its contour"),
        state_fraction(features["region_leak_fraction"] ** 2, 0.2, "its colors continue past {} of its contour"),
        state_fraction(features["color_outlier_score"], 0.35, "{} of it has another color than the mesh"),
        state_fraction(features["on_plane_fraction"], 0.4, "{} of it lies in the plane of its support"),
        state_fraction(features["below_plane_fraction"] ** 2, 0.1, "{} of it lies under its support"),
        (abs(math.log(fit.scale)) / 0.05, f"it measures {fit.scale:.2f} times the mesh's size"),
        (features["local_free_space"] / 0.3, "part of the mesh is missing from it"),
        (features["local_overlap"] / 0.45, "it has surface where the mesh has none"),
        (features["depth_residual"] / 0.3, "its depth fits the mesh loosely"),
        (2 - features["contour_edge_gain"] / 0.1, "the image has few edges along its contour"),
        (math.sqrt(1000 / pixel_count), f"only {pixel_count:.0f} pixels support it"),
        (features["log_ambiguous_rotation_count"] / 3.1, "so plain a shape also fits other objects"),
    ]
