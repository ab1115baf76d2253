"""AP and AR of 2D boxes, and WALDO's mAPD and mARD, which weight all visibility deciles equally."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from waldo_ros.errors import InputError
from waldo_ros.evaluation.average_precision import MAX_DETECTIONS_PER_IMAGE, ImageMatches, compute_precision_and_recall
from waldo_ros.evaluation.recall import DECILES
from waldo_ros.geometry.arrays import Array
from waldo_ros.io.bop import Image
from waldo_ros.io.coco import Box

_IOU_ERROR_THRESHOLDS = 1 - np.linspace(0.5, 0.95, 10) + 1e-9  # 1 - IoU; an IoU equal to its threshold is a match


def score_boxes(images: Sequence[Image], boxes: Sequence[Box]) -> dict[str, Any]:
    """Score `boxes` against the amodal ground truth. An unmatched box is a false positive in every decile."""
    by_image = defaultdict(list)
    for box in sorted(boxes, key=lambda box: -box.score):
        by_image[box.scene_id, box.image_id].append(box)
    image_matches = []
    for image in images:
        detections, ground_truths = (
            by_image[image.scene, image.id][:MAX_DETECTIONS_PER_IMAGE],
            image.get_ground_truths(),
        )
        ground_truth_boxes = clip_boxes(image.get_ground_truth_boxes(), image.size)
        for object_id in sorted(
            {*(box.category_id for box in detections), *(truth.object_id for truth in ground_truths)}
        ):
            object_detections = [box for box in detections if box.category_id == object_id]
            truth_indices = [k for k, truth in enumerate(ground_truths) if truth.object_id == object_id]
            errors = 1 - _compute_ious(
                np.reshape([box.bbox for box in object_detections], (-1, 4)), ground_truth_boxes[truth_indices]
            )
            visible_fractions = np.array([ground_truths[k].visible_fraction for k in truth_indices])
            image_matches.append(
                ImageMatches(object_id, np.array([box.score for box in object_detections]), errors, visible_fractions)
            )
    overall = compute_precision_and_recall(image_matches, _IOU_ERROR_THRESHOLDS)
    if overall is None:
        raise InputError("the data set lists no targets")
    ranges = [(decile / 10, np.inf if decile == DECILES[-1] else (decile + 1) / 10) for decile in DECILES]
    by_decile = [
        result
        for bounds in ranges
        if (result := compute_precision_and_recall(image_matches, _IOU_ERROR_THRESHOLDS, bounds))
    ]
    metrics = np.round([*overall, *np.mean(by_decile, axis=0)], 5).tolist()
    return dict(zip(("ap", "ar", "mapd", "mard"), metrics, strict=True))


def clip_boxes(boxes: ArrayLike, size: tuple[int, int]) -> Array:
    """Clip (N, 4) `boxes` (left, top, width, height) to an image of `size` (width, height)."""
    starts, sizes = np.split(np.reshape(boxes, (-1, 4)), 2, axis=1)
    top_left, bottom_right = np.clip(starts, 0, size), np.clip(starts + sizes, 0, size)
    return np.hstack([top_left, bottom_right - top_left])


def _compute_ious(first: Array, second: Array) -> Array:
    a, b = first[:, None], second[None]
    sizes = np.minimum(a[..., :2] + a[..., 2:], b[..., :2] + b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    intersection = np.maximum(sizes, 0).prod(axis=-1)
    return np.asarray(
        intersection / np.maximum(a[..., 2:].prod(axis=-1) + b[..., 2:].prod(axis=-1) - intersection, 1e-9)
    )
