"""One last pass over the selected instances, for their identity check, their covariance and their report."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from waldo_ros.geometry.arrays import Array
from waldo_ros.hypotheses import view_records
from waldo_ros.kernels.features import FEATURE_NAMES
from waldo_ros.verification.cascade import CascadeContext, CascadeStage, ScoredBatch, Scoring, run_cascade
from waldo_ros.verification.scale_check import compute_scale_tolerance
from waldo_ros.verification.selection import Fit, Instance, upload_best_hypotheses
from waldo_ros.verification.stages import FINAL_STEP

_STAGES = [
    CascadeStage(render_views=True, scoring=Scoring("final")),
    CascadeStage(render_views=True, schedule=(FINAL_STEP._replace(free_scale=True),) * 5, scoring=Scoring("final")),
]
_HOLE_STAGES = [CascadeStage(render_views=True, schedule=(FINAL_STEP,), scoring=Scoring("final"))]
_LOGIT_MARGIN = 0.5  # where contours are biased, a free scale drifts to a worse fit, and is no measurement
_CONTINUATION_INDEX = FEATURE_NAMES.index("local_continuation")
_LOCAL_INDICES = [FEATURE_NAMES.index(name) for name in ("local_free_space", "local_overlap", "local_continuation")]
_RESCALING_PENALTY = 4.0  # of the logit, since few meshes and cameras are off in scale


def measure_fits(context: CascadeContext, instances: Sequence[Instance]) -> list[Instance]:
    """Return `instances` with their `fit`. Their poses are unchanged.

    One that fits far better at a scale within its tolerance gets that fit's logit, less a penalty.
    """
    if not instances:
        return []
    batches, information = _run_stages(context, instances, _STAGES)
    before, after = (view_records(batch.hypotheses.flat_records.cpu().numpy()) for batch in batches)
    gains = after["logit"] - before["logit"]
    scales = np.where(gains > -_LOGIT_MARGIN, after["scale"], 1).tolist()
    # A larger part continues past the whole contour. The scale has a limit of its own, so that is not counted twice.
    rows, rescaled_rows = (batch.features.cpu().numpy() for batch in batches)
    is_larger = (gains > _LOGIT_MARGIN) & (after["scale"] > 1)
    rows[is_larger, _CONTINUATION_INDEX] = rescaled_rows[is_larger, _CONTINUATION_INDEX]
    tolerances = [compute_scale_tolerance(context, instance) for instance in instances]
    is_rescaled = (gains > _RESCALING_PENALTY) & (np.abs(np.log(scales)) < tolerances)
    # A scale can absorb a twin's local difference, so only a declared tolerance excuses one.
    is_declared = [context.library.models[instance.best.object_index].tolerance > 0 for instance in instances]
    excused = np.ix_(is_rescaled & is_declared, _LOCAL_INDICES)
    rows[excused] = rescaled_rows[excused]
    increments = np.where(is_rescaled, gains - _RESCALING_PENALTY, 0).tolist()
    return _attach_fits(list(map(_raise_logits, instances, increments)), rows, information, scales)


def measure_hole_fits(context: CascadeContext, instances: Sequence[Instance]) -> list[Instance]:
    """Return `instances` with their `fit`. With no depth, an object's scale cannot be told from its distance."""
    if not instances:
        return []
    (batch,), information = _run_stages(context, instances, _HOLE_STAGES)
    return _attach_fits(instances, batch.features.cpu().numpy(), information, [1.0] * len(instances))


def _raise_logits(instance: Instance, increment: float) -> Instance:
    """The competitors were not rescaled, so they are raised too: only the odds against "nothing is here" change."""
    candidates = [candidate._replace(logit=candidate.logit + increment) for candidate in instance.candidates]
    return replace(instance, candidates=candidates)


def _run_stages(
    context: CascadeContext, instances: Sequence[Instance], stages: Sequence[CascadeStage]
) -> tuple[list[ScoredBatch], Array]:
    """Return what each stage scored, and the last information matrices (N, 6, 6)."""
    batches: list[ScoredBatch] = []
    hypotheses = upload_best_hypotheses(instances, context.library.device)
    information = torch.zeros(len(instances), 6, 6, device=hypotheses.device)
    run_cascade(replace(context, observer=batches.append), hypotheses, stages, information)
    return batches, information.cpu().numpy().astype(float)


def _attach_fits(instances: Sequence[Instance], rows: Array, information: Array, scales: list[float]) -> list[Instance]:
    features = (dict(zip(FEATURE_NAMES, row, strict=True)) for row in rows.tolist())
    fits = map(Fit, features, information, scales)
    return [replace(instance, fit=fit) for instance, fit in zip(instances, fits, strict=True)]
