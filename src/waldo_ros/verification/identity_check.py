"""Whether an instance is the mesh's part, or a near twin of it with one hole, boss, length or color that differs.

A twin fits almost everywhere, and twins are too rare for a fitted scorer to let one feature outweigh that. So a local
difference that right poses seldom show lowers the confidence by a factor of its own.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from waldo_ros.geometry.arrays import Array
from waldo_ros.scene.sensor import MAX_PRECISE_NOISE_SCALE
from waldo_ros.verification.cascade import CascadeContext
from waldo_ros.verification.scale_check import compute_scale_tolerance
from waldo_ros.verification.selection import Instance

# One to three percent of the right poses in generated scenes exceed each of these.
_MAX_FREE_SPACE, _MAX_OVERLAP, _MAX_CONTINUATION = 0.28, 0.45, 0.035
_MAX_LOG_SCALE, _MAX_NOISY_OVERLAP = 0.06, 0.55  # fewer than one percent exceed these
_PROBABILITY_BY_EXCESS = (0.9, 1.2), (0.0, 0.9)  # of a twin, by a feature's ratio to its limit
# A consumer camera resolves a difference only on a large silhouette whose depth fits well. It also merges
# occluders with the object's surface, so nearly all of the object must be in view.
_MIN_APPARENT_DIAMETER, _MAX_DEPTH_RESIDUAL, _MIN_INLIER_FRACTION = 110, 0.14, 0.85
_MIN_SEGMENT_PURITY = 0.5  # a segment that is mostly other objects says nothing about this one's surface
_MAX_COLOR_OUTLIER_SCORE = 0.5  # of a declared color
_MIN_THICKNESS = 1.7  # tolerances; a thinner part's surface seems to continue on whatever it lies on
# Where some copies are plainly twins, one that is partly hidden may well be another. A shorter
# continuation then counts too, since right poses have next to none.
_PROBABILITY_BY_TWIN_FRACTION = (0.1, 0.25), (0.0, 0.5)
_HIDDEN_BY_VISIBILITY = (0.8, 0.92), (1.0, 0.0)


class _Ratios(NamedTuple):
    """Each feature over its limit: of one instance, or as (N,) arrays."""

    continuation: Any
    free_space: Any
    overlap: Any
    color: Any
    scale: Any


def check_identities(context: CascadeContext, instances: Sequence[Instance]) -> list[Instance]:
    """Return `instances` with their `twin_probability`."""
    if not instances:
        return []
    ratios = _Ratios(*np.transpose([_measure_differences(context, instance) for instance in instances]))
    probabilities = _convert_to_probability(np.max(ratios, axis=0))
    object_indices = np.array([instance.best.object_index for instance in instances])
    fits_well = np.array([instance.best.logit > 0 for instance in instances])
    hidden = np.interp([instance.visible_fraction for instance in instances], *_HIDDEN_BY_VISIBILITY)
    # With one end hidden, a pose that has slid along its axis also measures another scale.
    is_twin = _convert_to_probability(np.max(ratios._replace(scale=ratios.scale * (1 - hidden)), axis=0)) > 0.3
    for index in np.unique(object_indices[fits_well]):
        is_copy = object_indices == index
        # One twin may be a false alarm.
        twin_fraction = (np.sum(is_twin & is_copy & fits_well) - 1) / np.sum(is_copy & fits_well)
        prior = np.interp(twin_fraction, *_PROBABILITY_BY_TWIN_FRACTION)
        continuation = _convert_to_probability(ratios.continuation[is_copy] / (1 - prior))
        probabilities[is_copy] = np.max([probabilities[is_copy], continuation, prior * hidden[is_copy]], axis=0)
    pairs = zip(instances, probabilities.tolist(), strict=True)
    return [replace(instance, twin_probability=probability) for instance, probability in pairs]


def _convert_to_probability(ratios: Array) -> Array:
    return np.asarray(np.interp(ratios, *_PROBABILITY_BY_EXCESS))


def _measure_differences(context: CascadeContext, instance: Instance) -> _Ratios:
    features, model = instance.fit.features, context.library.models[instance.best.object_index]
    is_precise = context.scene.noise_scale < MAX_PRECISE_NOISE_SCALE
    is_large = features["log_apparent_diameter"] > np.log(_MIN_APPARENT_DIAMETER)
    is_in_view = features["inlier_fraction"] > _MIN_INLIER_FRACTION
    is_resolved = is_precise or (is_large and is_in_view and features["depth_residual"] < _MAX_DEPTH_RESIDUAL)
    has_own_segment = is_precise or (is_large and is_in_view and features["segment_purity"] > _MIN_SEGMENT_PURITY)
    max_overlap = _MAX_OVERLAP if is_resolved else _MAX_NOISY_OVERLAP
    has_sharp_contour = is_precise and features["log_thickness"] > np.log(_MIN_THICKNESS)
    max_log_scale = compute_scale_tolerance(context, instance) if model.tolerance else _MAX_LOG_SCALE
    return _Ratios(
        continuation=has_sharp_contour * features["local_continuation"] / _MAX_CONTINUATION,
        free_space=is_resolved * features["local_free_space"] / _MAX_FREE_SPACE,
        overlap=has_own_segment * features["local_overlap"] / max_overlap,
        color=model.has_declared_color * features["color_outlier_score"] / _MAX_COLOR_OUTLIER_SCORE,
        scale=(is_precise or is_in_view) * abs(np.log(instance.fit.scale)) / max_log_scale,
    )
