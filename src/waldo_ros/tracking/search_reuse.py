"""When a search's result also holds for later frames, so that they need no search of their own."""

import math
from collections.abc import Mapping, Sequence

from waldo_ros.detection import Detection
from waldo_ros.objects.model import ObjectModel
from waldo_ros.tracking.instance import TrackedInstance
from waldo_ros.tracking.scene_change import ReferenceView
from waldo_ros.tracking.stamped_frame import StampedFrame

MAX_REUSE_SECONDS = 10.0  # bounds how long a change that is too slight to detect goes unsearched
# Sensor noise keeps some confidences from converging. After this many repeated searches, another would add little.
MAX_REPEAT_COUNT = 3
_MIN_UNDECIDED_CONFIDENCE = 0.5  # a pose from here up to `min_confidence` may pass in another frame
_MAX_CONVERGED_STEP = 0.01  # of a track's confidence, which is a running mean over searches


class SearchReuse:
    """A search is reused if it confirmed the one before it, and for as long as neither scene nor tracks change."""

    def __init__(self, min_confidence: float) -> None:
        self._min_confidence = min_confidence
        self.reference: ReferenceView | None = None  # of the last search
        self._models: Mapping[str, ObjectModel] = {}
        self._track_states: list[tuple[object, ...]] = []
        self._repeat_count = 0  # consecutive searches that had the scene of the one before, and confirmed every track
        self._reusable_from = math.inf  # seconds

    def add_search(
        self,
        frames: Sequence[StampedFrame],
        models: Mapping[str, ObjectModel],
        detections: Sequence[Detection],
        tracked: Sequence[TrackedInstance],
    ) -> None:
        """`frames` lead from the searched frame to the newest. `tracked` already takes `detections` into account."""
        searched = frames[0]
        is_confirmed = all(instance.detection_state.verified_at == searched.nanoseconds for instance in tracked)
        is_repeated = is_confirmed and self._is_same_scene(searched, models, tracked)
        self._repeat_count = self._repeat_count + 1 if is_repeated else 0
        min_repeat_count = 1 if self._has_converged(detections, tracked) else MAX_REPEAT_COUNT
        self._reusable_from = frames[-1].seconds if self._repeat_count >= min_repeat_count else math.inf
        self.reference, self._models, self._track_states = ReferenceView(searched), models, _get_track_states(tracked)

    def is_reusable(
        self, stamped: StampedFrame, models: Mapping[str, ObjectModel], tracked: Sequence[TrackedInstance]
    ) -> bool:
        """Return whether the last search holds for `stamped`."""
        is_recent = 0 <= stamped.seconds - self._reusable_from < MAX_REUSE_SECONDS
        return is_recent and self._is_same_scene(stamped, models, tracked)

    def clear(self) -> None:
        self.reference = None

    def _has_converged(self, detections: Sequence[Detection], tracked: Sequence[TrackedInstance]) -> bool:
        if any(_MIN_UNDECIDED_CONFIDENCE < detection.confidence < self._min_confidence for detection in detections):
            return False
        return all(abs(instance.evidence.last_step) < _MAX_CONVERGED_STEP for instance in tracked)

    def _is_same_scene(
        self, stamped: StampedFrame, models: Mapping[str, ObjectModel], tracked: Sequence[TrackedInstance]
    ) -> bool:
        has_same_tracks = self._models is models and self._track_states == _get_track_states(tracked)
        return has_same_tracks and self.reference is not None and self.reference.is_unchanged(stamped)


def _get_track_states(tracked: Sequence[TrackedInstance]) -> list[tuple[object, ...]]:
    """Return values that change whenever a track starts, ends, or may have missed a change of its instance."""
    return [
        (track, track.switch_count, track.blind_spots.interruption_count, track.blind_spots.discontinuity_count)
        for track in (instance.track for instance in tracked)
    ]
