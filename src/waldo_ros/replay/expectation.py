"""A replay as a regression test: each listed frame must have the listed poses, and no others."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.transforms import compute_motion
from waldo_ros.objects.model import ObjectModel
from waldo_ros.replay.table import read_table
from waldo_ros.tracking.results import TrackingResult

_MAX_LISTED_MISMATCHES = 10


class Expectation:
    def __init__(self, path: Path, millimeters: float, degrees: float, min_fraction: float) -> None:
        self._unchecked_rows, self._tolerances = read_table(path), np.array([millimeters, degrees])
        self._frame_count, self._failed_count, self._min_fraction = len(self._unchecked_rows), 0, min_fraction
        self._mismatches: list[str] = []

    def check_frame(self, frame_index: int, result: TrackingResult) -> None:
        if (rows := self._unchecked_rows.pop(frame_index, None)) is None:
            return
        # A table's cells lose the spaces around them.
        mismatches, names = [], {name.strip(): name for name in result.models}
        rows = [row._replace(object=names.get(row.object, row.object)) for row in rows]
        for name in sorted({*(row.object for row in rows), *(instance.object for instance in result.objects)}):
            expected = [row.pose for row in rows if row.object == name]
            actual = [instance.world_from_object for instance in result.objects if instance.object == name]
            if len(actual) != len(expected):
                mismatches.append(f"{len(actual)} of {name}, where {len(expected)} were expected")
            else:
                mismatches += (f"{name} {text}" for text in self._compare_poses(actual, expected, result.models[name]))
        self._failed_count += bool(mismatches)
        self._mismatches += [f"frame {frame_index}: {text}" for text in mismatches]
        del self._mismatches[_MAX_LISTED_MISMATCHES:]

    def summarize_checks(self) -> tuple[bool, str]:
        """Return whether the replay passed, and a report."""
        missing = [f"frame {index}: it was not replayed" for index in sorted(self._unchecked_rows)]
        matched_count = self._frame_count - self._failed_count - len(missing)
        passed = matched_count >= self._min_fraction * self._frame_count
        summary = f"{'passed' if passed else 'FAILED'}: {matched_count} of {self._frame_count} frames are as expected"
        return passed, "\n".join([*(self._mismatches + missing)[:_MAX_LISTED_MISMATCHES], summary])

    def _compare_poses(self, actual: Sequence[Array], expected: Sequence[Array], model: ObjectModel) -> Iterator[str]:
        """Errors are at the object's center, and up to its symmetries."""
        errors = np.zeros((len(actual), len(expected), 2))
        for i, j in np.ndindex(errors.shape[:2]):
            pose, reference = model.to_centered_frame(actual[i]), model.to_centered_frame(expected[j])
            motion = compute_motion(model.symmetries.find_nearest_equivalent(pose, reference), reference)
            errors[i, j] = 1000 * np.linalg.norm(motion[:3]), np.degrees(np.linalg.norm(motion[3:]))
        is_too_far = np.any(errors > self._tolerances, axis=-1)
        for i, j in zip(*linear_sum_assignment(1e9 * is_too_far + errors[..., 0]), strict=True):
            if is_too_far[i, j]:
                yield f"is {errors[i, j, 0]:.1f} mm and {errors[i, j, 1]:.1f} deg off"
