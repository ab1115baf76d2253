"""The track of an instance that gives no depth."""

from waldo_ros.geometry.arrays import Array
from waldo_ros.kernels.structs import IN_HOLE
from waldo_ros.tracking.results import State
from waldo_ros.tracking.stamped_frame import StampedFrame
from waldo_ros.tracking.track import Measurement, Track

_MAX_LOGIT_DROP = 4.0  # from the baseline


class HoleTrack(Track):
    """It holds a search's pose for as long as each frame supports it, and never moves.

    A silhouette alone gives the distance only to a few percent, so a pose that followed it would drift along the ray.
    """

    mode = IN_HOLE

    def skip_frames(self, frames: list[StampedFrame]) -> bool:
        return False

    def _refine_pose(self, stamped: StampedFrame, previous: Array, predicted: Array, extra_logit: float) -> bool:
        return False

    def _recover_pose(self, stamped: StampedFrame, previous: Array, predicted: Array) -> bool:
        return self.state != State.GONE and self._hold_pose(stamped, previous)

    def _needs_check(self) -> bool:
        return False

    def _is_acceptable(self, measurement: Measurement, extra_logit: float, min_consistent: float) -> bool:
        is_unchanged = measurement.logit > self.baseline.logit - _MAX_LOGIT_DROP
        return is_unchanged and super()._is_acceptable(measurement, extra_logit, min_consistent)
