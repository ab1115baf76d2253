"""Baseline estimators from PyPI, behind one interface. Both need ground-truth masks, and finish with Open3D's ICP.

They need open3d and opencv-contrib-python-headless, and work in millimeters.
"""

import cv2
import numpy as np
import open3d
from open3d.geometry import KDTreeSearchParamHybrid
from open3d.pipelines import registration

from waldo_ros.geometry.transforms import invert_transform

open3d.utility.random.seed(0)


class Peer:
    def __init__(self, mesh, diameter):
        self.voxel_size = diameter / 30
        self.surface = open3d.io.read_triangle_mesh(str(mesh)).compute_vertex_normals().sample_points_uniformly(8000)
        self.downsampled = self.surface.voxel_down_sample(self.voxel_size).normalize_normals()

    def estimate_pose(self, frame, mask):
        """Return `camera_from_object` in meters and the ICP fitness, or None if `mask` has too few points."""
        points = 1000.0 * frame.camera.backproject_pixels(np.flatnonzero((mask != 0) & (frame.depth > 0)), frame.depth)
        cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(points.astype(float)))
        cloud = cloud.voxel_down_sample(self.voxel_size)
        if len(cloud.points) < 15:
            return None
        cloud.estimate_normals(KDTreeSearchParamHybrid(2.5 * self.voxel_size, 30))
        cloud.orient_normals_towards_camera_location()
        best, point_to_plane = None, registration.TransformationEstimationPointToPlane()
        for initial_pose in self.generate_hypotheses(cloud):
            fit = registration.registration_icp(cloud, self.surface, self.voxel_size, initial_pose, point_to_plane)
            if best is None or fit.fitness > best[1]:
                best = invert_transform(fit.transformation), fit.fitness
                best[0][:3, 3] /= 1000
        return best


class PpfEstimator(Peer):
    def __init__(self, mesh, diameter):
        super().__init__(mesh, diameter)
        self.detector = cv2.ppf_match_3d_PPF3DDetector(0.08, 0.08)
        self.detector.trainModel(self._to_array(self.downsampled))

    def generate_hypotheses(self, cloud):
        return [np.linalg.inv(match.pose) for match in self.detector.match(self._to_array(cloud), 0.2, 0.05)[:5]]

    @staticmethod
    def _to_array(cloud):
        return np.concatenate([cloud.points, cloud.normals], axis=1, dtype=np.float32)


class FpfhEstimator(Peer):
    def __init__(self, mesh, diameter):
        super().__init__(mesh, diameter)
        self.features = self._compute_features(self.downsampled)

    def generate_hypotheses(self, cloud):
        max_distance = 1.5 * self.voxel_size
        result = registration.registration_ransac_based_on_feature_matching(
            cloud,
            self.downsampled,
            self._compute_features(cloud),
            self.features,
            mutual_filter=False,
            max_correspondence_distance=max_distance,
            checkers=[
                registration.CorrespondenceCheckerBasedOnEdgeLength(0.9),
                registration.CorrespondenceCheckerBasedOnDistance(max_distance),
            ],
        )
        return [result.transformation]

    def _compute_features(self, cloud):
        return registration.compute_fpfh_feature(cloud, KDTreeSearchParamHybrid(5 * self.voxel_size, 100))
