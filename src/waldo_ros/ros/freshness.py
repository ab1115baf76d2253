"""The one rule by which every topic, service and action of the node treats poses as stale."""

import time
from collections.abc import Callable

from waldo_ros.tracking.results import TrackingResult


class LatestResult:
    """A frame's poses are stale from `max_age` seconds after they were first computed, and while searches have stopped.

    Time is the wall clock's: a stamp may be from another clock, and a triggered camera's search takes seconds.
    """

    def __init__(self, max_age: float, get_search_error: Callable[[], str]) -> None:
        self._max_age, self._get_search_error = max_age, get_search_error
        self._latest: tuple[TrackingResult, float] | None = None  # one attribute, since other threads read it

    def set_result(self, result: TrackingResult) -> None:
        latest = self._latest
        # A search that ends after the camera has stopped does not make its last frame any newer.
        computed_at = latest[1] if latest and latest[0].stamped_frame is result.stamped_frame else time.monotonic()
        self._latest = result, computed_at

    def get_result(self) -> tuple[TrackingResult | None, str]:
        """Return the latest result and an empty string or, if it is stale, its expired form and the reason."""
        latest, reason = self._latest, self._get_search_error()
        if latest is None:
            return None, reason or "no frame has been searched yet"
        result, computed_at = latest
        if not reason and (age := time.monotonic() - computed_at) > self._max_age:
            reason = f"the last frame was processed {age:.0f} s ago, and max_pose_age is {self._max_age:g} s"
        return result.expire() if reason else result, reason
