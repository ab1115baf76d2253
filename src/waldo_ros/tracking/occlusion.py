"""Which instances lie on which: one occludes part of the other, and is close in front of it there."""

from collections.abc import Sequence

import numpy as np

from waldo_ros.kernels.consistency import CONSISTENT, OCCLUDED, count_covered_points
from waldo_ros.tracking.track import Track

_MIN_COVERED_FRACTION = 0.02  # of the lower instance's points


def find_covering_tracks(tracks: Sequence[Track]) -> list[list[int]]:
    """Return, for each of `tracks`, the indices of those that lie on it."""
    covering: list[list[int]] = [[] for _ in tracks]
    if len(tracks) < 2:
        return covering
    centers = np.reshape([track.pose[:3, 3] for track in tracks], (-1, 3))
    diameters = np.array([track.model.diameter for track in tracks])
    is_near = np.linalg.norm(centers[:, None] - centers, axis=-1) < (diameters[:, None] + diameters) / 2
    occluded, visible = (
        [track.last.consistency.projections[track.last.consistency.states == state] for track in tracks]
        for state in (OCCLUDED, CONSISTENT)
    )
    for lower, upper in np.argwhere(is_near & ~np.eye(len(tracks), dtype=bool)).tolist():
        count = count_covered_points(occluded[lower], visible[upper], diameters[upper])
        if count > _MIN_COVERED_FRACTION * len(tracks[lower].last.consistency.states):
            covering[lower].append(upper)
    return covering
