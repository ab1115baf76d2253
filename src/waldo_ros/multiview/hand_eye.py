"""The error of a camera's pose, measured from the instances that it shares with another camera."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.transforms import fit_rigid_transform, transform_points
from waldo_ros.multiview.observations import MAX_SMALL_CALIBRATION_ERROR, CameraView, Observation

_MIN_CONFIDENCE = 0.7
_MAX_OFFSET, _MAX_ANGLE = 0.15, np.radians(15)  # meters and radians, between two views of one instance
_MAX_PAIR_COUNT = 1500
_MIN_LARGE_ERROR_PAIRS = 2
_MAX_RESIDUAL, _MAX_SHEAR = 0.15, 0.05  # of the offsets of two pairs: in diameters, plus per meter between them
_MIN_CONTRADICTION = 0.3  # of an instance's surface in another view's free space


class CalibrationError(NamedTuple):
    correction: Array  # (4, 4) takes this view's poses to those of the earlier views
    distance: float  # the median length of that correction at the shared instances, in meters

    @property
    def is_large(self) -> bool:
        return self.distance > MAX_SMALL_CALIBRATION_ERROR


NO_ERROR = CalibrationError(np.eye(4), 0.0)


def measure_calibration_errors(views: Sequence[CameraView]) -> list[CalibrationError]:
    """Return each view's error against the views before it. One that shares no instance with them has none."""
    errors: list[CalibrationError] = []
    known: list[tuple[Observation, CameraView]] = []
    for view in views:
        confident = [item for item in view.observations if item.is_independent and item.confidence > _MIN_CONFIDENCE]
        errors.append(_measure_error(view, confident, known))
        known += [(item.transform(errors[-1].correction), view) for item in confident]
    return errors


def _measure_error(
    view: CameraView, observations: Sequence[Observation], known: Sequence[tuple[Observation, CameraView]]
) -> CalibrationError:
    pairs = _list_pairs(observations, [item for item, _ in known])
    if not pairs:
        return NO_ERROR
    starts, ends = (np.array(side) for side in zip(*((a.poses[0, :3, 3], b[:3, 3]) for a, b in pairs), strict=True))
    offsets, diameters = ends - starts, np.array([observation.model.diameter for observation, _ in pairs])
    limits = _MAX_RESIDUAL * diameters + _MAX_SHEAR * np.linalg.norm(starts[:, None] - starts, axis=2)
    agrees = np.linalg.norm(offsets[:, None] - offsets, axis=2) < limits
    # Pairs are sorted by their offset, so of two shifts that fit a regular tray equally well, the smaller wins.
    counts = agrees.sum(axis=1)
    inliers = np.flatnonzero(agrees[np.argmax(counts >= 0.7 * counts.max())])
    distance = float(np.median(np.linalg.norm(offsets[inliers], axis=1)))
    if distance > MAX_SMALL_CALIBRATION_ERROR and len(inliers) < _MIN_LARGE_ERROR_PAIRS:
        # One pair may be two instances, unless a camera sees through the other's pose.
        observation, pose = pairs[inliers[0]]
        free_space = [view.measure_free_space(observation.model, pose)]
        free_space += [other.measure_free_space(observation.model, observation.poses[0]) for _, other in known]
        if max(free_space) < _MIN_CONTRADICTION and distance > _MAX_RESIDUAL * observation.model.diameter:
            return NO_ERROR
    source, target = (
        np.concatenate([transform_points(poses[k], pairs[k][0].model.control_points) for k in inliers])
        for poses in ([observation.poses[0] for observation, _ in pairs], [pose for _, pose in pairs])
    )
    return CalibrationError(fit_rigid_transform(source, target), distance)


def _list_pairs(observations: Sequence[Observation], known: Sequence[Observation]) -> list[tuple[Observation, Array]]:
    """Return each of `observations` with each `known` pose that may be the same instance's, nearest first."""
    pairs = []
    for observation in observations:
        pose = observation.poses[0]
        others = np.reshape([item.poses[0] for item in known if item.object == observation.object], (-1, 4, 4))
        others = others[np.linalg.norm(others[:, :3, 3] - pose[:3, 3], axis=1) < _MAX_OFFSET]
        if len(others):
            others = observation.model.near_symmetries.find_nearest_equivalent(others, pose)
            is_parallel = np.sum(others[:, :3, :3] * pose[:3, :3], axis=(1, 2)) > 1 + 2 * np.cos(_MAX_ANGLE)
            pairs += [(observation, other) for other in others[is_parallel]]
    pairs.sort(key=lambda pair: float(np.linalg.norm(pair[0].poses[0, :3, 3] - pair[1][:3, 3])))
    return pairs[:_MAX_PAIR_COUNT]
