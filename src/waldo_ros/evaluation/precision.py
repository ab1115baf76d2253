"""Metrics for poses reported without instance counts, where a false positive costs more than a false negative."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from waldo_ros.evaluation.average_precision import MAX_DETECTIONS_PER_IMAGE, ImageMatches, compute_precision_and_recall
from waldo_ros.evaluation.pose_errors import ERROR_THRESHOLDS, compute_surface_errors
from waldo_ros.evaluation.recall import MAX_CORRECT_MSSD, ModelLoader
from waldo_ros.geometry.arrays import Array
from waldo_ros.io.bop import Image, Result

HALF_VISIBLE_FRACTION = 0.5
_CALIBRATION_BIN_COUNT = 10


def score_detections(images: Sequence[Image], load_model: ModelLoader, results: Sequence[Result]) -> dict[str, Any]:
    """Match `results` by descending score to the nearest unmatched instance, so that duplicates are incorrect."""
    by_image = defaultdict(list)
    for result in sorted(results, key=lambda result: -result.score):
        by_image[result.scene, result.image].append(result)
    mssd_matches, mspd_matches, scores, matched_fractions = [], [], [], []
    for image in images:
        rows, truths, pixel_scale = by_image[image.scene, image.id], image.get_ground_truths(), 640 / image.size[0]
        for object_id in sorted({row.object_id for row in rows} | {truth.object_id for truth in truths}):
            ranks = np.flatnonzero([row.object_id == object_id for row in rows])
            object_truths = [truth for truth in truths if truth.object_id == object_id]
            errors = np.empty((2, len(ranks), len(object_truths)))
            for i, j in np.ndindex(errors.shape[1:]):
                poses = rows[ranks[i]].camera_from_object, object_truths[j].camera_from_object
                errors[:, i, j] = compute_surface_errors(load_model(object_id), *poses, image.camera)
            object_scores, visible_fractions = (
                np.array([rows[k].score for k in ranks]),
                np.array([instance.visible_fraction for instance in object_truths]),
            )
            within_limit = ranks < MAX_DETECTIONS_PER_IMAGE
            mssd_matches.append(
                ImageMatches(object_id, object_scores[within_limit], errors[0, within_limit], visible_fractions)
            )
            mspd_matches.append(
                ImageMatches(
                    object_id, object_scores[within_limit], errors[1, within_limit] * pixel_scale, visible_fractions
                )
            )
            scores += object_scores.tolist()
            matched_fractions += _match_visible_fractions(errors[0], visible_fractions)
    is_correct = ~np.isnan(matched_fractions)
    half_visible_count = sum(
        np.count_nonzero(matches.visible_fractions >= HALF_VISIBLE_FRACTION) for matches in mssd_matches
    )
    curves = [
        compute_precision_and_recall(mssd_matches, ERROR_THRESHOLDS),
        compute_precision_and_recall(mspd_matches, 100 * ERROR_THRESHOLDS),
    ]
    metrics = {
        "precision": is_correct.mean() if scores else None,
        "half_visible_found": np.count_nonzero(np.array(matched_fractions) >= HALF_VISIBLE_FRACTION)
        / half_visible_count
        if half_visible_count
        else None,
        "detection_ap": np.mean([curve[0] for curve in curves if curve]) if any(curves) else None,
        "calibration_error": compute_calibration_error(np.array(scores), is_correct),
    }
    return {"reported": len(scores)} | {
        name: value if value is None else round(float(value), 5) for name, value in metrics.items()
    }


def _match_visible_fractions(errors: Array, visible_fractions: Array) -> list[float]:
    """Return the visible fraction of each estimate's matched ground truth, or NaN if it has none."""
    unmatched, matches = list(range(len(visible_fractions))), []
    for estimate_errors in errors:
        is_correct = unmatched and estimate_errors[unmatched].min() < MAX_CORRECT_MSSD
        matches.append(visible_fractions[unmatched.pop(estimate_errors[unmatched].argmin())] if is_correct else np.nan)
    return matches


def compute_calibration_error(scores: Array, is_correct: Array) -> float | None:
    """Return the expected calibration error over ten bins, or None unless `scores` are probabilities."""
    if not len(scores) or scores.min() < 0 or scores.max() > 1:
        return None
    bins = np.minimum((scores * _CALIBRATION_BIN_COUNT).astype(int), _CALIBRATION_BIN_COUNT - 1)
    return float(np.abs(np.bincount(bins, scores - is_correct)).sum() / len(scores))
