"""Selected instances as the user gets them."""

import math
from collections.abc import Sequence

import numpy as np

from waldo_ros.detection import Detection, Hypothesis
from waldo_ros.verification.cascade import CascadeContext
from waldo_ros.verification.confidence import compute_pose_distribution
from waldo_ros.verification.covariance import (
    compute_error_sources,
    compute_symmetry_covariance,
    translate_to_file_origin,
)
from waldo_ros.verification.selection import Instance

_MIN_MEASURED_FRACTION = 0.02  # of the silhouette


def create_detections(context: CascadeContext, instances: Sequence[Instance]) -> list[Detection]:
    detections = []
    for instance, error_sources in zip(instances, compute_error_sources(context, instances), strict=True):
        calibration = context.scorers.select(instance.in_depth_hole).calibration
        covariance = np.tensordot(calibration.errors, error_sources, 1)
        index, pose = instance.best.object_index, instance.best.pose
        model = context.library.models[index]
        distribution = compute_pose_distribution(instance, model)
        probabilities = np.array(calibration.compute_probabilities(distribution.logits))
        confidence, presence = (probabilities * (1 - instance.twin_probability)).tolist()
        poses = model.to_file_frame(distribution.poses)
        detections.append(
            Detection(
                object=context.library.names[index],
                camera_from_object=poses[0],
                confidence=confidence,
                visible_fraction=instance.visible_fraction,
                hypotheses=tuple(map(Hypothesis, poses, distribution.weights.tolist())),
                presence=presence,
                covariance=translate_to_file_origin(covariance + compute_symmetry_covariance(pose, model), pose, model),
                residual=_compute_residual(instance, model.diameter),
                scale=instance.fit.scale if instance.competing_scale == 1 else instance.competing_scale,
                in_depth_hole=instance.in_depth_hole,
            )
        )
    return detections


def _compute_residual(instance: Instance, diameter: float) -> float:
    """Return the mean distance in meters of the inliers that have depth, or 0 if next to none has."""
    features = instance.fit.features
    residual = features["depth_residual"] * diameter / math.exp(features["log_diameter"])
    if not instance.in_depth_hole:
        return residual
    # The pixels of a hole are inliers with a residual of 0.
    inlier_fraction = features["inlier_fraction"] ** 2
    measured_fraction = inlier_fraction - features["unmeasured_fraction"]
    return residual * inlier_fraction / measured_fraction if measured_fraction > _MIN_MEASURED_FRACTION else 0.0
