"""From searches to the cause of each miss."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from scipy.special import logit

from waldo_ros.diagnosis.corrections import (
    Correction,
    create_texture_correction,
    describe_scale,
    iterate_camera_corrections,
    iterate_scale_corrections,
)
from waldo_ros.diagnosis.evidence import describe_contrary_evidence
from waldo_ros.diagnosis.results import Cause, Diagnosis, SearchedPose
from waldo_ros.geometry.frame import Frame
from waldo_ros.objects.model import ObjectModel

Search = Callable[[Frame, Sequence[str]], list[SearchedPose]]

_MIN_LIKELY_PRESENCE, _MIN_SHOWN_PRESENCE = 0.5, 0.1
# A corrected search must be this sure, and this much surer in logits than the original one.
_MIN_CORRECTED_PRESENCE, _MIN_LOGIT_GAIN = 0.8, 1.5
_MIN_SCALED_PRESENCE = 0.9  # each of the many scales is one more chance of a false pose
_CONCLUSIVE_PRESENCE = 0.98
_UNTESTED_FIX = "If it is in view, waldo doctor tests for a wrong texture, scale or calibration."
_TESTED_FIX = "Check that it is in view, and shows in depth."


def explain_misses(names: Iterable[str], poses: Sequence[SearchedPose], min_confidence: float) -> list[Diagnosis]:
    """Return what one search, whose instances are `poses`, shows about each object of `names` that it missed."""
    reported = {pose.detection.object for pose in poses if pose.detection.confidence >= min_confidence}
    return [_explain_miss(name, poses, min_confidence) for name in names if name not in reported]


def apply_corrections(
    diagnoses: Sequence[Diagnosis], frame: Frame, models: Mapping[str, ObjectModel], search: Search
) -> list[Diagnosis]:
    """Return `diagnoses`, each replaced by any correction under which `search` gives its object the highest logit."""
    results = {diagnosis.object: diagnosis for diagnosis in diagnoses}
    min_logits = {name: _get_presence_logit(result.best_pose) + _MIN_LOGIT_GAIN for name, result in results.items()}
    is_frame_right = len(results) < len(models)

    def list_open_names(*causes: Cause) -> list[str]:
        return [
            name for name in results if results[name].cause in causes and min_logits[name] < logit(_CONCLUSIVE_PRESENCE)
        ]

    def try_correction(correction: Correction, names: list[str], min_presence: float) -> None:
        for pose in search(correction.frame, names) if names else ():
            name, presence_logit = pose.detection.object, _get_presence_logit(pose)
            if presence_logit > max(min_logits[name], logit(min_presence)):
                results[name] = Diagnosis(name, correction.cause, correction.message, correction.suggested_fix, pose)
                min_logits[name] = presence_logit

    unexplained = Cause.NOT_IN_VIEW, Cause.LOW_CONFIDENCE
    # A wrong calibration distorts an object, so it may also look like another part or another size.
    for correction in () if is_frame_right else iterate_camera_corrections(frame):
        names = [name for name in results if results[name].cause != Cause.AMBIGUOUS_ROTATION]
        try_correction(correction, names, _MIN_CORRECTED_PRESENCE)
    if not frame.shape_only:
        names = [name for name in list_open_names(*unexplained) if models[name].textured]
        try_correction(create_texture_correction(frame), names, _MIN_CORRECTED_PRESENCE)
    names = list_open_names(*unexplained)
    for correction in iterate_scale_corrections(frame, [models[name] for name in names], is_frame_right):
        open_names = list_open_names(*unexplained, Cause.WRONG_SCALE, Cause.WRONG_DEPTH_UNIT)
        try_correction(correction, [name for name in names if name in open_names], _MIN_SCALED_PRESENCE)
    return [_mark_tested(result) for result in results.values()]


def _mark_tested(diagnosis: Diagnosis) -> Diagnosis:
    if diagnosis.cause != Cause.NOT_IN_VIEW:
        return diagnosis
    message = f"{diagnosis.message}, and no tested change of texture, scale or calibration finds it"
    return Diagnosis(diagnosis.object, diagnosis.cause, message, _TESTED_FIX, diagnosis.best_pose)


def _get_presence_logit(pose: SearchedPose | None) -> float:
    return float(logit(np.clip(pose.detection.presence, 1e-4, 1 - 1e-4))) if pose else -np.inf


def _get_shape_presence(pose: SearchedPose) -> float:
    """Return the presence of the object or of a near twin."""
    return pose.detection.presence / (1 - pose.instance.twin_probability)


def _explain_miss(name: str, poses: Sequence[SearchedPose], min_confidence: float) -> Diagnosis:
    poses = sorted((pose for pose in poses if pose.detection.object == name), key=_get_shape_presence, reverse=True)
    best = poses[0] if poses and _get_shape_presence(poses[0]) > _MIN_SHOWN_PRESENCE else None
    if best and best.detection.presence >= min_confidence:
        pose_count = len(best.detection.hypotheses)
        message = "it is there, but its rotation is ambiguous" + f": {pose_count} poses fit" * (pose_count > 1)
        suggested_fix = "If the rotation does not matter, set symmetries; or else show the side that tells."
        return Diagnosis(name, Cause.AMBIGUOUS_ROTATION, message, suggested_fix, best)
    for pose in (pose for pose in poses if pose.instance.competing_scale != 1):
        return Diagnosis(name, Cause.WRONG_SCALE, *describe_scale(round(20 * pose.detection.scale) / 20), pose)
    if best is None:
        return Diagnosis(name, Cause.NOT_IN_VIEW, "nothing like it was found", _UNTESTED_FIX, None)
    evidence = describe_contrary_evidence(best.instance)
    summary = f"its best pose has a confidence of {best.detection.confidence:.2f}" + f" ({evidence})" * bool(evidence)
    if _get_shape_presence(best) >= min_confidence:
        message = f"something fits most of the mesh, but has a visible difference: {summary}"
        suggested_fix = "If it is the right part, update the mesh, or raise tolerance_mm in its object file."
        return Diagnosis(name, Cause.DIFFERENT_PART, message, suggested_fix, best)
    if best.detection.presence < _MIN_LIKELY_PRESENCE:
        return Diagnosis(name, Cause.NOT_IN_VIEW, f"nothing fits it well: {summary}", _UNTESTED_FIX, best)
    suggested_fix = f"If that pose is right, improve the view, or lower min_confidence from {min_confidence:g}."
    return Diagnosis(name, Cause.LOW_CONFIDENCE, summary, suggested_fix, best)
