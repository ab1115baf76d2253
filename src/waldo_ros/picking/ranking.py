"""Grasps of one instance, ranked by its pose hypotheses and by whether the gripper can reach them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from waldo_ros.detection import Detection
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.frame import Frame
from waldo_ros.geometry.transforms import invert_transform, transform_points, validate_transform
from waldo_ros.kernels.clearance import classify_clearance
from waldo_ros.objects.model import ObjectModel
from waldo_ros.picking.grasps import RankedGrasp, expand_grasps
from waldo_ros.picking.gripper import Gripper
from waldo_ros.picking.obstacles import PlacedObject, find_obstacles
from waldo_ros.tracking.results import State, TrackedObject, TrackingResult

# Factors of the score, by the class of `classify_clearance`. Little can hide behind an instance on its support.
_FACTORS_IN_PILE, _FACTORS_ON_SUPPORT = np.array([1, 0.5, 0.45, 0.25, 0]), np.array([1, 0.95, 0.45, 0.25, 0])
_CONTACT_MARGIN = 0.005  # meters, within which a suction cup or a magnet holds
# With no gripper, a grasp's origin may be the tool's tip or its flange. Meters along the approach, then across it.
_REACH, _MISS_MARGIN = (-0.05, 0.3), 0.02
_MAX_PIXELS = 1280 * 960
_CONTACT_POINT_COUNT, _BATCH_ELEMENTS = 1000, 1 << 22


def rank_grasps(
    object_from_grippers: Sequence[ArrayLike],
    detection: Detection,
    frame: Frame,
    models: Mapping[str, ObjectModel],
    *,
    others: Sequence[Detection] = (),
    gripper: Gripper | None = None,
) -> list[RankedGrasp]:
    """Return the grasps of `detection` in the camera's frame, by descending score.

    `others` are the frame's detections, which may include `detection`. `models` is `Estimator.objects`.
    """
    model = models[detection.object]
    grasps = np.array([validate_transform(grasp, "a grasp") for grasp in object_from_grippers])
    hypotheses = [(hypothesis.camera_from_object, hypothesis.weight) for hypothesis in detection.hypotheses]
    target, *obstacles = (
        PlacedObject(models[item.object], models[item.object].to_centered_frame(item.camera_from_object))
        for item in (detection, *(other for other in others if other is not detection))
    )
    expanded = expand_grasps(grasps, hypotheses, model.symmetries.translate(model.center))
    return _weigh_by_reachability(expanded, np.eye(4), frame, target, obstacles, gripper or Gripper.create())


def rank_tracked_grasps(
    object_from_grippers: Array, instance: TrackedObject, result: TrackingResult, gripper: Gripper
) -> list[RankedGrasp]:
    """Return the grasps of `instance` in the world's frame. Hidden instances are obstacles at their last poses."""
    result = replace(result, stamped_frame=result.best_frames.get(instance.frame_id, result.stamped_frame))
    model, stamped = result.models[instance.object], result.stamped_frame
    others = [item for item in (*result.objects, *result.lost) if item is not instance and item.state != State.GONE]
    target, *obstacles = place_instances([instance, *others], result)
    expanded = expand_grasps(object_from_grippers, instance.hypotheses, model.symmetries.translate(model.center))
    return _weigh_by_reachability(expanded, stamped.camera_from_world, stamped.frame, target, obstacles, gripper)


def place_instances(instances: Sequence[TrackedObject], result: TrackingResult) -> list[PlacedObject]:
    camera_from_world, models = result.stamped_frame.camera_from_world, result.models
    return [
        PlacedObject(
            models[item.object], models[item.object].to_centered_frame(camera_from_world @ item.world_from_object)
        )
        for item in instances
    ]


def _weigh_by_reachability(
    grasps: list[RankedGrasp],
    camera_from_world: Array,
    frame: Frame,
    target: PlacedObject,
    others: Sequence[PlacedObject],
    gripper: Gripper,
) -> list[RankedGrasp]:
    frame, has_shape = frame.downscale(_MAX_PIXELS), bool(len(gripper.triangles))
    poses = camera_from_world @ np.reshape([grasp.world_from_gripper for grasp in grasps], (-1, 4, 4))
    intervals, plane, rests_on_support, min_depth = find_obstacles(frame, target, others, gripper.settings.clearance)
    if has_shape:
        factors = _FACTORS_ON_SUPPORT if rests_on_support else _FACTORS_IN_PILE
    else:
        # The path of the origin ends inside the part, so only the support can block it.
        factors, intervals = np.array([1, 1, 1, 1, 0]), intervals[..., :1].repeat(2, axis=-1)
    classes = classify_clearance(poses, gripper.swept_points, intervals, frame.camera.intrinsics, plane, min_depth)
    weights = factors[classes]
    gripper_from_target = invert_transform(poses[weights > 0]) @ target.camera_from_centered
    weights[weights > 0] *= (_find_contacts if has_shape else _find_aimed_grasps)(
        gripper_from_target, target.model, gripper
    )
    weighted = (
        grasp._replace(score=grasp.score * weight) for grasp, weight in zip(grasps, weights.tolist(), strict=True)
    )
    return sorted(weighted, key=lambda grasp: -grasp.score)


def _find_contacts(gripper_from_target: Array, model: ObjectModel, gripper: Gripper) -> Array:
    """Return for which poses (N, 4, 4) some of the object's surface is within the gripper's convex hull."""
    points, planes = model.surface.points[:_CONTACT_POINT_COUNT], gripper.hull_planes
    # Half the samples' spacing is added, so that a small cup does not fall between them.
    margin = _CONTACT_MARGIN + 0.5 * np.sqrt(model.surface.area / len(points))
    batch_count = len(gripper_from_target) * len(points) * len(planes) // _BATCH_ELEMENTS + 1
    return np.concatenate(
        [
            (transform_points(poses, points) @ planes[:, :3].T + planes[:, 3] < margin).all(axis=2).any(axis=1)
            for poses in np.array_split(gripper_from_target, batch_count)
        ]
    )


def _find_aimed_grasps(gripper_from_target: Array, model: ObjectModel, gripper: Gripper) -> Array:
    """Return for which poses (N, 4, 4) the line of approach meets the object's bounding sphere within reach."""
    centers, radius = gripper_from_target[:, :3, 3], np.linalg.norm(model.simplified_mesh.vertices, axis=1).max()
    nearest = np.clip(centers @ gripper.approach, *_REACH)[:, None] * gripper.approach
    return np.asarray(np.linalg.norm(centers - nearest, axis=1) < radius + _MISS_MARGIN)
