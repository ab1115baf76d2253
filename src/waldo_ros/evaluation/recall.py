"""The recall of each ground-truth instance, as BOP's localization task defines it."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from waldo_ros.evaluation.pose_errors import (
    ERROR_THRESHOLDS,
    EvaluationModel,
    compute_surface_errors,
    compute_vsd_errors,
    read_evaluation_model,
)
from waldo_ros.geometry.arrays import Array
from waldo_ros.io.bop import GroundTruth, Image, Result, get_model_path, read_json

DECILES = range(1, 10)
MAX_CORRECT_MSSD = 0.15  # diameters

ModelLoader = Callable[[int], EvaluationModel]  # by object id


class TargetRecall(NamedTuple):
    """The recalls of one ground-truth instance. VSD is NaN if the image has no depth."""

    scene: int
    image: int
    object_id: int
    decile: int
    vsd: float
    mssd: float
    mspd: float
    has_correct_estimate: bool  # a scored estimate is within MAX_CORRECT_MSSD
    has_correct_candidate: bool  # a candidate is within MAX_CORRECT_MSSD


def create_model_loader(root: Path) -> ModelLoader:
    """Return a function that reads an object's evaluation model on first use, and caches it."""
    directory = root / ("models_eval" if (root / "models_eval").is_dir() else "models")
    infos = read_json(directory / "models_info.json")
    return cache(lambda object_id: read_evaluation_model(get_model_path(directory, object_id), infos[str(object_id)]))


def score_targets(
    images: Sequence[Image], load_model: ModelLoader, results: Sequence[Result], candidates: Sequence[Result] = ()
) -> list[TargetRecall]:
    estimates, candidate_poses = _group_poses(results), _group_poses([*results, *candidates] if candidates else [])

    def score_image(image: Image) -> list[TargetRecall]:
        depth, width, targets = image.read_depth(), image.size[0], []
        for object_id, count in image.counts.items():
            key = image.scene, image.id, object_id
            truths = sorted(
                (truth for truth in image.get_ground_truths() if truth.object_id == object_id),
                key=lambda truth: -truth.visible_fraction,
            )
            targets += _score_object(
                image, load_model(object_id), truths[:count], estimates[key][:count], candidate_poses[key], depth, width
            )
        return targets

    with ThreadPoolExecutor(os.cpu_count()) as executor:
        # The first image runs serially to fill the model cache; otherwise each thread reads the same meshes.
        scored = [*map(score_image, images[:1]), *executor.map(score_image, images[1:])]
    return [target for targets in scored for target in targets]


def _group_poses(results: Sequence[Result]) -> dict[tuple[int, int, int], list[Array]]:
    poses = defaultdict(list)
    for result in sorted(results, key=lambda result: -result.score):
        poses[result.scene, result.image, result.object_id].append(result.camera_from_object)
    return poses


def _score_object(
    image: Image,
    model: EvaluationModel,
    truths: list[GroundTruth],
    estimates: list[Array],
    candidate_poses: list[Array],
    depth: Array | None,
    width: int,
) -> list[TargetRecall]:
    camera, shape = image.camera, (len(estimates), len(truths))
    vsd, mssd, mspd = np.ones((len(ERROR_THRESHOLDS), *shape)), np.empty(shape), np.empty(shape)
    for i, j in np.ndindex(shape):
        estimate, truth = estimates[i], truths[j].camera_from_object
        mssd[i, j], mspd[i, j] = compute_surface_errors(model, estimate, truth, camera)
        if depth is not None and np.linalg.norm(estimate[:3, 3] - truth[:3, 3]) < 2 * model.diameter:
            vsd[:, i, j] = compute_vsd_errors(model, estimate, truth, camera, depth)
    vsd_recall = np.mean([_compute_recall(errors, ERROR_THRESHOLDS) for errors in vsd], axis=0) + (
        np.nan if depth is None else 0
    )
    mssd_recall, mspd_recall = (
        _compute_recall(mssd, ERROR_THRESHOLDS),
        _compute_recall(mspd * 640 / width, ERROR_THRESHOLDS * 100),
    )
    has_correct_estimate = _compute_recall(mssd, np.array([MAX_CORRECT_MSSD]))
    return [
        TargetRecall(
            image.scene,
            image.id,
            truth.object_id,
            int(np.clip(truth.visible_fraction * 10, DECILES[0], DECILES[-1])),
            vsd_recall[j],
            mssd_recall[j],
            mspd_recall[j],
            bool(has_correct_estimate[j]),
            any(
                compute_surface_errors(model, pose, truth.camera_from_object, camera)[0] < MAX_CORRECT_MSSD
                for pose in candidate_poses
            ),
        )
        for j, truth in enumerate(truths)
    ]


def _compute_recall(errors: Array, thresholds: Array) -> Array:
    """Return each ground truth's fraction of `thresholds` at which it is matched.

    `errors` is (estimates, ground truths), with the estimates in descending score.
    """
    matched = np.zeros((len(thresholds), errors.shape[1]), bool)
    for estimate_errors in errors if errors.size else ():
        unmatched_errors = np.where(matched, np.inf, estimate_errors)
        matched[np.arange(len(thresholds)), unmatched_errors.argmin(axis=1)] |= (
            unmatched_errors.min(axis=1) < thresholds
        )
    return matched.mean(axis=0)
