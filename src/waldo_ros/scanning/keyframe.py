"""One segmented view of the object that is being scanned."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.frame import Frame
from waldo_ros.geometry.transforms import invert_transform, transform_points
from waldo_ros.kernels.launch import to_tensor
from waldo_ros.kernels.preprocessing import compute_normals
from waldo_ros.kernels.tolerances import compute_consumer_noise
from waldo_ros.scene.sensor import measure_noise_scale

_KEYPOINT_COUNT = 3000


class PointCloud(NamedTuple):
    points: Array  # (N, 3) meters
    normals: Array
    colors: Array  # (N, 3) from 0 to 1


class Keypoints(NamedTuple):
    pixels: Array  # (N,) flat indices
    points: Array  # (N, 3) in the camera's frame
    descriptors: Array


@dataclass(frozen=True, eq=False)
class View:
    """A frame, with what is computed from it on first use."""

    frame: Frame

    @cached_property
    def points(self) -> Array:
        return self.frame.camera.backproject(self.frame.depth)

    @cached_property
    def noise_scale(self) -> float:
        return measure_noise_scale(self.frame.depth)

    @cached_property
    def normals(self) -> Array:
        depth = to_tensor(self.frame.depth, np.float32)
        return compute_normals(depth, self.frame.camera.intrinsics, self.noise_scale).numpy()

    @cached_property
    def keypoints(self) -> Keypoints:
        gray = cv2.cvtColor(self.frame.rgb, cv2.COLOR_RGB2GRAY)
        keypoints, descriptors = cv2.SIFT.create(_KEYPOINT_COUNT, contrastThreshold=0.02).detectAndCompute(
            gray, (self.frame.depth > 0).view(np.uint8)
        )
        columns, rows = np.rint(np.reshape([keypoint.pt for keypoint in keypoints], (-1, 2))).astype(int).T
        return Keypoints(rows * gray.shape[1] + columns, self.points[rows, columns], descriptors)

    def get_tolerance(self, distance: float) -> float:
        """Return the depth error in meters that a surface at `distance` may have."""
        return max(self.noise_scale * float(compute_consumer_noise(distance)), 1.5 * distance / self.frame.camera.fx)

    def project_points(self, points: Array) -> tuple[Array, Array]:
        """Return the flat pixel index of each of `points` (N, 3), and whether it is in the image."""
        height, width = self.frame.depth.shape
        columns, rows = np.rint(self.frame.camera.project(np.maximum(points, (-np.inf, -np.inf, 1e-3)))).T
        is_inside = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
        return np.where(is_inside, rows * width + columns, 0).astype(int), is_inside

    def extract_cloud(self, mask: Array) -> PointCloud:
        mask = mask & self.normals.any(axis=2)
        return PointCloud(self.points[mask], self.normals[mask], self.frame.rgb[mask] / 255)


@dataclass(frozen=True, eq=False)
class Keyframe:
    view: View
    mask: Array  # (H, W) of the object; it may include holes in depth
    camera_from_object: Array

    @cached_property
    def cloud(self) -> PointCloud:
        """In the object's frame."""
        points, normals, colors = self.view.extract_cloud(self.mask)
        pose = invert_transform(self.camera_from_object)
        return PointCloud(transform_points(pose, points), normals @ pose[:3, :3].T, colors)

    def permits_points(self, points: Array) -> Array:
        """Return which `points` (N, 3) of the object's frame are in its silhouette here, or out of sight."""
        points = transform_points(self.camera_from_object, points)
        pixels, is_inside = self.view.project_points(points)
        depths = self.view.frame.depth.ravel()[pixels]
        is_hidden = (depths > 0) & (points[:, 2] > depths + 2 * self.view.get_tolerance(self.camera_from_object[2, 3]))
        is_in_silhouette = cv2.dilate(self.mask.view(np.uint8), np.ones((5, 5))).ravel()[pixels] > 0
        return np.asarray(~is_inside | is_hidden | is_in_silhouette)
