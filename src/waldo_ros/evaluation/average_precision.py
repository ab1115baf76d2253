"""COCO's average precision and recall, over any measure of error."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from waldo_ros.geometry.arrays import Array

MAX_DETECTIONS_PER_IMAGE = 100
MIN_VISIBLE_FRACTION = 0.1
_RECALL_LEVELS = np.linspace(0, 1, 101)


class ImageMatches(NamedTuple):
    """The estimates and ground truths of one object in one image."""

    object_id: int
    scores: Array  # descending
    errors: Array  # (estimates, ground truths)
    visible_fractions: Array


def compute_precision_and_recall(
    image_matches: Iterable[ImageMatches],
    thresholds: Array,
    visibility_range: tuple[float, float] = (MIN_VISIBLE_FRACTION, np.inf),
) -> tuple[float, float] | None:
    """Return AP and AR, averaged over `thresholds` and objects, or None if there is no ground truth.

    Ground truths outside `visibility_range`, and the estimates matched to them, are ignored.
    """
    by_object = defaultdict(list)
    for matches in image_matches:
        is_evaluated = (matches.visible_fractions >= visibility_range[0]) & (
            matches.visible_fractions < visibility_range[1]
        )
        by_object[matches.object_id].append(
            (matches.scores, _match_estimates(matches.errors, is_evaluated, thresholds), is_evaluated)
        )
    metrics = []
    for rows in by_object.values():
        scores, outcomes, is_evaluated = map(np.concatenate, zip(*rows, strict=True))
        if is_evaluated.any():
            ranked = outcomes[np.argsort(-scores, kind="stable")]
            metrics += [
                _integrate_precision_recall(column[~np.isnan(column)], is_evaluated.sum()) for column in ranked.T
            ]
    if not metrics:
        return None
    precision, recall = np.mean(metrics, axis=0).tolist()
    return precision, recall


def _match_estimates(errors: Array, is_evaluated: Array, thresholds: Array) -> Array:
    """Match greedily. Return (estimates, thresholds): 1 for a true positive, 0 for a false one, NaN if ignored."""
    outcomes, matched = np.zeros((len(errors), len(thresholds))), np.zeros((len(thresholds), len(is_evaluated)), bool)
    for estimate_index, estimate_errors in enumerate(errors if len(is_evaluated) else ()):
        order = np.lexsort((estimate_errors, ~is_evaluated))
        eligible = ((estimate_errors < thresholds[:, None]) & ~matched)[:, order]
        has_match, best = eligible.any(axis=1), order[eligible.argmax(axis=1)]
        matched[has_match, best[has_match]] = True
        outcomes[estimate_index, has_match] = np.where(is_evaluated[best[has_match]], 1, np.nan)
    return outcomes


def _integrate_precision_recall(outcomes: Array, ground_truth_count: int) -> tuple[float, float]:
    true_positives = outcomes.cumsum()
    envelope = np.maximum.accumulate((true_positives / np.arange(1, len(true_positives) + 1))[::-1])[::-1]
    return np.append(envelope, 0)[
        np.searchsorted(true_positives / ground_truth_count, _RECALL_LEVELS)
    ].mean(), outcomes.sum() / ground_truth_count
