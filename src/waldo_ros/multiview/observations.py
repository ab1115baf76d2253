"""What one view says of an instance, in the world's frame."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import cv2
import numpy as np

from waldo_ros.detection import Detection
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.frame import Frame
from waldo_ros.geometry.transforms import invert_transform, rotate_covariance, transform_points
from waldo_ros.kernels.tolerances import compute_consumer_noise
from waldo_ros.objects.model import ObjectModel

MAX_SMALL_CALIBRATION_ERROR = 0.015  # meters, at the instances
_PROBE_POINT_COUNT, _PROBE_PIXELS = 200, 320 * 240


@dataclass(frozen=True, eq=False)
class Observation:
    object: str
    model: ObjectModel
    poses: Array  # (N, 4, 4) world_from_centered of its hypotheses, the reported one first
    weights: Array
    confidence: float
    presence: float
    covariance: Array  # (6, 6) of the mesh file's origin, along and about the world's axes
    visible_fraction: float
    is_independent: bool = True  # if not, only another view's pose was tried, with none to compete against it

    @classmethod
    def from_detection(
        cls, detection: Detection, models: Mapping[str, ObjectModel], world_from_camera: Array
    ) -> "Observation":
        model, hypotheses = models[detection.object], detection.hypotheses
        poses = model.to_centered_frame(np.stack([hypothesis.camera_from_object for hypothesis in hypotheses]))
        weights = np.array([hypothesis.weight for hypothesis in hypotheses])
        estimate = detection.confidence, detection.presence, detection.covariance, detection.visible_fraction
        return cls(detection.object, model, poses, weights, *estimate).transform(world_from_camera)

    @property
    def statistics(self) -> dict[str, Any]:
        """The fields that a Detection and a TrackedObject have under the same names."""
        return {name: getattr(self, name) for name in ("confidence", "presence", "covariance", "visible_fraction")}

    def transform(self, motion: Array) -> "Observation":
        return replace(self, poses=motion @ self.poses, covariance=rotate_covariance(self.covariance, motion[:3, :3]))


@dataclass(frozen=True, eq=False)
class CameraView:
    frame: Frame
    world_from_camera: Array
    observations: Sequence[Observation]
    seconds: float = 0.0

    @cached_property
    def _nearest_depths(self) -> Array:
        """At a low resolution, the least depth within a calibration error of each pixel, or 0 next to a hole."""
        stride = max(round(np.sqrt(self.frame.depth.size / _PROBE_PIXELS)), 1)
        depth = self.frame.depth[::stride, ::stride]
        distance = np.median(depth[depth > 0]) if depth.any() else 1
        radius = int(np.ceil(0.5 * MAX_SMALL_CALIBRATION_ERROR * self.frame.camera.fx / stride / distance))
        return cv2.erode(depth, np.ones((2 * radius + 1,) * 2, np.uint8))

    def measure_free_space(self, model: ObjectModel, world_from_centered: Array) -> float:
        """Return the fraction of the object's surface that this camera sees through."""
        frame, depths = self.frame, self._nearest_depths
        pose = invert_transform(self.world_from_camera) @ world_from_centered
        points = transform_points(pose, model.surface.points[:_PROBE_POINT_COUNT])
        points = points[points[:, 2] > 0.01]
        pixels = np.rint(frame.camera.project(points) * depths.shape[1] / frame.depth.shape[1]).astype(int)
        is_inside = np.all((pixels >= 0) & (pixels < depths.shape[::-1]), axis=1)
        (columns, rows), z = pixels[is_inside].T, points[is_inside, 2]
        tolerances = compute_consumer_noise(z) + 0.5 * MAX_SMALL_CALIBRATION_ERROR
        return float(np.sum(depths[rows, columns] > z + tolerances) / _PROBE_POINT_COUNT)
