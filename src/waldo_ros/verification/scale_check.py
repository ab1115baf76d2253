"""Whether an instance fits better at another scale: a small box fits into the corner of a large one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from waldo_ros.geometry.frame import Frame
from waldo_ros.hypotheses import HypothesisBatch, view_records
from waldo_ros.verification.cascade import REJECT_LOGIT, CascadeContext, run_cascade
from waldo_ros.verification.selection import Candidate, Instance
from waldo_ros.verification.stages import SCALE_CHECK_STAGES

SCALES = np.array([0.8, 1.0, 1.25])  # from which ICP starts, relative to the fitted scale
# A smaller difference from the mesh is within the errors of scans and cameras: a log ratio, plus pixels of diameter.
_SCALE_TOLERANCE, _EDGE_TOLERANCE = 0.05, 2.0
SKIP_SCALE_CHECK_LOGIT = 12.0
_CONFIDENT_LOGIT = 3.0
_MIN_MARGIN = 0.7  # of the logit; a seventh parameter fits a little better by chance
_CLEAR_MARGIN = 3.0  # of the logit, over both 0 and the mesh's own scale


def check_scales(context: CascadeContext, frame: Frame, instances: Sequence[Instance]) -> list[Instance]:
    """Return `instances`, where a scale that fits better has joined the competing hypotheses.

    Checked are those that could be reported, and the others where that could explain why an object was not.
    """
    confident = {instance.best.object_index for instance in instances if instance.best.logit > _CONFIDENT_LOGIT}
    checked = [
        instance
        for instance in instances
        if (0 if instance.best.object_index in confident else REJECT_LOGIT)
        < instance.best.logit
        < SKIP_SCALE_CHECK_LOGIT
    ]
    if not checked:
        return list(instances)
    batch = run_cascade(
        replace(context, observer=None), _propose_scaled_poses(context, frame, checked), SCALE_CHECK_STAGES
    )
    records = view_records(batch.records.cpu().numpy()).reshape(len(checked), -1)
    results = {}
    for instance, fits in zip(checked, records, strict=True):
        fits, max_log_scale = fits[fits["valid"] != 0], compute_scale_tolerance(context, instance)
        fits = fits[np.abs(np.log(fits["scale"])) > max_log_scale]
        if len(fits):
            best = fits[fits["logit"].argmax()]
            results[instance] = _add_scaled_competitor(instance, float(best["scale"]), float(best["logit"]))
    return [results.get(instance, instance) for instance in instances]


def compute_scale_tolerance(context: CascadeContext, instance: Instance) -> float:
    """Return the logarithm of the largest ratio to its mesh's size at which `instance` is still that object."""
    model, pixel_size = (
        context.library.models[instance.best.object_index],
        instance.best.pose[2, 3] / context.scene.intrinsics[0],
    )
    shape_error = model.tolerance / model.diameter or _SCALE_TOLERANCE
    return float(shape_error + _EDGE_TOLERANCE * pixel_size / model.diameter)


def _propose_scaled_poses(context: CascadeContext, frame: Frame, instances: Sequence[Instance]) -> HypothesisBatch:
    """Return one row for each instance and scale.

    Some visible part is right at either scale, so several pivots are tried.
    """
    pixels = np.concatenate([instance.extreme_pixels for instance in instances])
    extremes = frame.camera.backproject_pixels(pixels, frame.depth).reshape(len(instances), -1, 3)
    pivots = np.concatenate([np.array([instance.centroid for instance in instances])[:, None], extremes], axis=1)
    pivots, scales = (
        pivots.repeat(len(SCALES), axis=0),
        np.outer([instance.fit.scale for instance in instances], SCALES).reshape(-1, 1),
    )
    rows = [instance for instance in instances for _ in SCALES]
    poses = np.array([instance.best.pose for instance in rows])[:, None].repeat(pivots.shape[1], axis=1)
    poses[..., :3, 3] = pivots + scales[..., None] * (poses[..., :3, 3] - pivots)
    object_indices, labels = np.array([(instance.best.object_index, instance.label) for instance in rows]).T[..., None]
    return HypothesisBatch.from_poses(
        poses, object_indices, context.library.device, scales=scales, instance_labels=labels
    )


def _add_scaled_competitor(instance: Instance, scale: float, logit: float) -> Instance:
    best = instance.best
    if logit <= best.logit + _MIN_MARGIN:
        return instance
    candidates = [*instance.candidates, Candidate(best.object_index, best.pose, logit, scale)]
    return replace(
        instance, candidates=candidates, competing_scale=scale if logit > _CLEAR_MARGIN + max(best.logit, 0) else 1.0
    )
