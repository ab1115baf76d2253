"""The search of several views of one static scene."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from numpy.typing import ArrayLike

from waldo_ros.detection import Detection, Hypothesis
from waldo_ros.errors import InputError
from waldo_ros.estimator import Estimator
from waldo_ros.geometry.frame import Frame
from waldo_ros.geometry.transforms import invert_transform, validate_transform
from waldo_ros.multiview.fusion import fuse_views
from waldo_ros.multiview.hand_eye import measure_calibration_errors
from waldo_ros.multiview.observations import CameraView, Observation

MAX_VIEWS = 32
_MIN_SHARED_PRESENCE = 0.05

log = logging.getLogger(__name__)


def estimate_views(
    estimator: Estimator, views: Sequence[tuple[Frame, ArrayLike]], counts: Mapping[str, int] | None = None
) -> list[Detection]:
    """Return the instances of all `views`, each a frame and its `world_from_camera`, best first.

    `camera_from_object` and `covariance` are in the world's frame. `counts` is as in `Estimator.localize_objects`.
    """
    check_view_count(len(views))
    models, searched, detections = estimator.objects, [], []
    for frame, transform in views:
        pose = validate_transform(transform, "world_from_camera")
        view_detections = (
            estimator.localize_objects(frame, counts) if counts else estimator.estimate_with_priors(frame, ())
        )
        detections.append(view_detections)
        searched.append(
            CameraView(frame, pose, [Observation.from_detection(item, models, pose) for item in view_detections])
        )
    errors = measure_calibration_errors(searched)
    for index, error in enumerate(errors):
        if error.is_large:
            log.warning("view %d is %.0f mm from the earlier ones: check its pose", index + 1, 1000 * error.distance)
    # Each view refines and scores what only the others have found.
    instances = [item for item in fuse_views(searched, errors) if item.estimate.presence > _MIN_SHARED_PRESENCE]
    for index, (view, error) in enumerate(zip(searched, errors, strict=True)):
        camera_from_world = invert_transform(error.correction @ view.world_from_camera)
        priors = [
            (estimate.object, estimate.model.to_file_frame(camera_from_world @ estimate.poses[0]))
            for estimate, sources in instances
            if all(source[0] != index for source in sources)
        ]
        verified = estimator.verify_poses(view.frame, priors)
        detections[index] += verified
        added = [Observation.from_detection(item, models, view.world_from_camera) for item in verified]
        searched[index] = replace(
            view, observations=[*view.observations, *(replace(item, is_independent=False) for item in added)]
        )
    results, ranks = [], Counter[str]()
    for estimate, ((view_index, index), *_) in fuse_views(searched, errors):
        ranks[estimate.object] += 1
        is_kept = ranks[estimate.object] <= counts[estimate.object] if counts else None
        if is_kept or (is_kept is None and estimate.confidence >= estimator.config.min_confidence):
            results.append(_update_detection(detections[view_index][index], estimate))
    return results


def check_view_count(count: int) -> None:
    if not 0 < count <= MAX_VIEWS:
        raise InputError(f"give 1 to {MAX_VIEWS} views; got {count}")


def _update_detection(detection: Detection, estimate: Observation) -> Detection:
    poses = estimate.model.to_file_frame(estimate.poses)
    return replace(
        detection,
        camera_from_object=poses[0],
        hypotheses=tuple(map(Hypothesis, poses, estimate.weights.tolist())),
        **estimate.statistics,
    )
