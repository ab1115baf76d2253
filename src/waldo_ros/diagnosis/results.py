"""The results of a diagnosis."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from waldo_ros.detection import Detection
from waldo_ros.geometry.frame import Frame
from waldo_ros.verification.selection import Instance


class Cause(Enum):
    LOW_CONFIDENCE = "low_confidence"
    AMBIGUOUS_ROTATION = "ambiguous_rotation"
    DIFFERENT_PART = "different_part"
    WRONG_TEXTURE = "wrong_texture"
    WRONG_SCALE = "wrong_scale"
    WRONG_DEPTH_UNIT = "wrong_depth_unit"
    WRONG_RESOLUTION = "wrong_resolution"
    MISALIGNED_DEPTH = "misaligned_depth"
    NOT_IN_VIEW = "not_in_view"


class SearchedPose(NamedTuple):
    """An instance of any confidence, with the frame in which it was found."""

    detection: Detection
    instance: Instance
    frame: Frame


@dataclass(frozen=True, eq=False)
class Diagnosis:
    object: str
    cause: Cause
    message: str  # what was measured
    suggested_fix: str
    best_pose: SearchedPose | None  # in the corrected frame, if a correction is the cause

    def __str__(self) -> str:
        return f"{self.object}: {self.message}. {self.suggested_fix}"


class FrameReport(NamedTuple):
    detections: list[Detection]  # at or over `min_confidence`
    diagnoses: list[Diagnosis]  # one for each object that has no detection
