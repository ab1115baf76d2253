"""The pose of the surface scanned so far in a new frame."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.transforms import fit_rigid_transform, normalize_vectors, transform_points
from waldo_ros.scanning.keyframe import Keyframe, Keypoints, PointCloud, View

_VOXELS_PER_DIAMETER, _ICP_GATES = 60, (0.12, 0.05, 0.03)  # gates are in diameters
_MIN_POINT_COUNT, _MIN_MATCH_COUNT = 50, 10
_MIN_INLIER_FRACTION, _MIN_OVERLAP = 0.6, 0.25  # of the model's visible points, and of all that face the camera
_MAX_FREE_SPACE_FRACTION, _MAX_COLOR_ERROR = 0.08, 0.2
_MIN_SCORE_GAIN = 0.1  # ICP slides on a small, plain object, so a pose that already fits is kept
_MAX_MATCH_RATIO = 0.85


class Registration(NamedTuple):
    camera_from_object: Array
    score: float  # higher is better


class PartialModel:
    """The merged points of some keyframes, in the object's frame."""

    def __init__(self, keyframes: Sequence[Keyframe]) -> None:
        merged = PointCloud(*map(np.concatenate, zip(*(keyframe.cloud for keyframe in keyframes), strict=True)))
        self.diameter = float(np.linalg.norm(np.ptp(np.quantile(merged.points, (0.005, 0.995), axis=0), axis=0)))
        self._cloud = self._downsample(merged)
        self.points, self._normals = np.asarray(self._cloud.points), np.asarray(self._cloud.normals)
        self.center = self.points.mean(axis=0)

    def refine_pose(self, view: View, camera_from_object: Array, *, is_measured: bool) -> Registration | None:
        """Run colored ICP from `camera_from_object`, which `is_measured` in this frame or else is an earlier one's.

        Return None unless the result agrees with `view`.
        """
        from open3d.pipelines import registration  # an extra

        pose, center = camera_from_object, transform_points(camera_from_object, self.center[None])[0]
        target = self._downsample(view.extract_cloud(np.linalg.norm(view.points - center, axis=2) < self.diameter))
        for gate in _ICP_GATES:
            source = self._cloud.select_by_index(np.flatnonzero(self._compute_facing(pose) > 0.2))
            if min(len(source.points), len(target.points)) < _MIN_POINT_COUNT:
                return None
            max_distance = max(gate * self.diameter, view.get_tolerance(center[2]))
            # Colors are from 0 to 1 and distances in meters, so color's weight grows with the object's size.
            method = registration.TransformationEstimationForColoredICP(1 / (1 + (0.1 * self.diameter) ** 2))
            criteria = registration.ICPConvergenceCriteria(1e-4, 1e-5, 15)
            try:
                result = registration.registration_colored_icp(source, target, max_distance, pose, method, criteria)
            except RuntimeError:  # there are no correspondences
                return None
            pose = np.array(result.transformation)
        initial, refined = self._verify_pose(view, camera_from_object), self._verify_pose(view, pose)
        is_initial_kept = is_measured and initial and not (refined and refined.score > initial.score + _MIN_SCORE_GAIN)
        return initial if is_initial_kept else refined

    def _compute_facing(self, pose: Array) -> Array:
        rays = normalize_vectors(transform_points(pose, self.points))
        return np.asarray(-np.sum(self._normals @ pose[:3, :3].T * rays, axis=1))

    def _verify_pose(self, view: View, pose: Array) -> Registration | None:
        points = transform_points(pose, self.points)
        pixels, is_inside = view.project_points(points)
        depth, tolerance = view.frame.depth, max(view.get_tolerance(points[:, 2].mean()), 0.02 * self.diameter)
        nearest_depth = cv2.erode(depth, np.ones((5, 5))).ravel()[pixels]
        is_measured = is_inside & (depth.ravel()[pixels] > 0) & (self._compute_facing(pose) > 0.3)
        is_inlier = is_measured & (np.abs(depth.ravel()[pixels] - points[:, 2]) < 1.5 * tolerance)
        is_visible = is_measured & (depth.ravel()[pixels] > points[:, 2] - 4 * tolerance)
        min_count = max(_MIN_INLIER_FRACTION * is_visible.sum(), _MIN_OVERLAP * is_measured.sum(), _MIN_POINT_COUNT)
        if is_inlier.sum() < min_count:
            return None
        free_space = np.mean(is_inside & (nearest_depth > points[:, 2] + 2 * tolerance))
        errors = view.frame.rgb.reshape(-1, 3)[pixels[is_inlier]] / 255 - np.asarray(self._cloud.colors)[is_inlier]
        color_error = np.abs(errors).mean()
        if free_space > _MAX_FREE_SPACE_FRACTION or color_error > _MAX_COLOR_ERROR:
            return None
        return Registration(pose, float(is_inlier.sum() / is_measured.sum() - 3 * free_space - 2 * color_error))

    def _downsample(self, cloud: PointCloud) -> Any:
        import open3d

        result = open3d.geometry.PointCloud()
        result.points, result.normals, result.colors = (
            open3d.utility.Vector3dVector(column.astype(float)) for column in cloud
        )
        return result.voxel_down_sample(self.diameter / _VOXELS_PER_DIAMETER).normalize_normals()


def propose_poses(view: View, keyframes: Sequence[Keyframe]) -> Iterator[Array]:
    """Yield `camera_from_object` by keypoints: if the object has moved with the scene, and if it has moved alone."""
    for is_object_alone in (False, True):
        best_count, best_pose = _MIN_MATCH_COUNT - 1, None
        for keyframe in keyframes:
            keypoints = keyframe.view.keypoints
            kept = keyframe.mask.ravel()[keypoints.pixels] | (not is_object_alone)
            if min(kept.sum(), len(view.keypoints.pixels)) >= _MIN_MATCH_COUNT:
                count, motion = _estimate_motion(Keypoints(*(column[kept] for column in keypoints)), view)
                if count > best_count:
                    best_count, best_pose = count, motion @ keyframe.camera_from_object
        if best_pose is not None:
            yield best_pose


def _estimate_motion(source: Keypoints, view: View) -> tuple[int, Array]:
    """Return the inlier count and the (4, 4) rigid motion from `source` to the keypoints of `view`."""
    import open3d
    from open3d.pipelines import registration

    target = view.keypoints
    neighbors = cv2.BFMatcher().knnMatch(source.descriptors, target.descriptors, k=2)
    pairs = [(a.queryIdx, a.trainIdx) for a, b in neighbors if a.distance < _MAX_MATCH_RATIO * b.distance]
    if len(pairs) < _MIN_MATCH_COUNT:
        return 0, np.eye(4)
    first, second = np.transpose(pairs)
    clouds = (
        open3d.geometry.PointCloud(open3d.utility.Vector3dVector(points.astype(float)))
        for points in (source.points[first], target.points[second])
    )
    max_distance = 2 * view.get_tolerance(float(np.median(target.points[second, 2])))
    open3d.utility.random.seed(0)
    motion = registration.registration_ransac_based_on_correspondence(
        *clouds,
        open3d.utility.Vector2iVector(np.arange(len(pairs)).repeat(2).reshape(-1, 2)),
        max_distance,
        checkers=[
            registration.CorrespondenceCheckerBasedOnEdgeLength(0.9),
            registration.CorrespondenceCheckerBasedOnDistance(max_distance),
        ],
        criteria=registration.RANSACConvergenceCriteria(50_000, 0.9999),
    ).transformation
    errors = np.linalg.norm(transform_points(motion, source.points[first]) - target.points[second], axis=1)
    first, second = first[errors < max_distance], second[errors < max_distance]
    if len(np.unique(second)) < _MIN_MATCH_COUNT:
        return 0, np.eye(4)
    return len(np.unique(second)), fit_rigid_transform(source.points[first], target.points[second])
