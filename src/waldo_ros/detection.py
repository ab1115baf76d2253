"""The estimator's results. Poses are (4, 4), in meters, and refer to the mesh file's coordinate frame."""

from dataclasses import dataclass

from waldo_ros.geometry.arrays import Array


@dataclass(frozen=True, eq=False)
class Hypothesis:
    camera_from_object: Array
    weight: float


@dataclass(frozen=True, eq=False)
class Detection:
    object: str
    camera_from_object: Array
    confidence: float  # the probability that this pose is correct, up to the object's symmetries
    visible_fraction: float
    hypotheses: tuple[Hypothesis, ...]  # this pose first, then the competing ones; weights sum to 1
    presence: float  # the probability that the object is at this position, in any orientation
    covariance: Array  # (6, 6), given a correct pose: x, y, z, then rotations about the camera's axes, as in ROS
    residual: float = 0.0  # the mean distance in meters from the mesh to the depth measurements that support it
    scale: float = 1.0  # the measured size, relative to the mesh's
    in_depth_hole: bool = False  # the object gave little or no depth, so the image and its support give the pose
