"""The causes of misses in a stream of frames, each logged once."""

import logging
from collections.abc import Iterable

from waldo_ros.diagnosis.alignment import measure_alignment
from waldo_ros.diagnosis.results import Cause, FrameReport
from waldo_ros.geometry.frame import Frame

log = logging.getLogger(__name__)


class MissLog:
    def __init__(self) -> None:
        self._logged: set[tuple[str, Cause, str]] = set()
        self._detected_names: set[str] = set()
        self._has_checked_frame = False

    def add_report(self, report: FrameReport) -> None:
        """That an object is out of view or uncertain is no news once it has been detected."""
        self._detected_names.update(detection.object for detection in report.detections)
        for diagnosis in report.diagnoses:
            is_expected = diagnosis.cause in (Cause.NOT_IN_VIEW, Cause.LOW_CONFIDENCE)
            if is_expected and diagnosis.object in self._detected_names:
                continue
            # Each scale is logged. A depth unit's message also has the scene's distance, which varies.
            details = {Cause.WRONG_SCALE: diagnosis.message, Cause.WRONG_DEPTH_UNIT: diagnosis.suggested_fix}
            detail = details.get(diagnosis.cause, "")
            if (key := (diagnosis.object, diagnosis.cause, detail)) not in self._logged:
                self._logged.add(key)
                log.info("%s", diagnosis)

    def check_alignment(self, frame: Frame) -> None:
        """Check the first frame that has a detection: unaligned depth may give poses, which are offset by as much."""
        if not self._has_checked_frame and (alignment := measure_alignment(frame)) and alignment.is_misaligned:
            log.warning("depth is not aligned to color, so poses may be offset: %s", alignment.describe())
        self._has_checked_frame = True

    def list_undetected(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in self._detected_names]

    def forget_object(self, name: str) -> None:
        self._logged = {key for key in self._logged if key[0] != name}
        self._detected_names.discard(name)
