"""TF, and the topics that carry poses."""

from collections.abc import Mapping

import numpy as np
from geometry_msgs.msg import PoseArray, PoseWithCovariance, Vector3
from rclpy.node import Node
from std_msgs.msg import Header
from tf2_ros import TransformBroadcaster
from vision_msgs.msg import BoundingBox3D, Detection3D, Detection3DArray, ObjectHypothesis, ObjectHypothesisWithPose

from waldo_ros.msg import ObjectLibrary, ObjectPose, ObjectPoseArray, ObjectShape, Symmetry
from waldo_ros.objects.model import ObjectModel
from waldo_ros.ros import messages
from waldo_ros.ros.qos import LATCHED
from waldo_ros.tracking.results import TrackingResult


class PosePublisher:
    def __init__(self, node: Node) -> None:
        self._broadcaster = TransformBroadcaster(node)
        self._objects = node.create_publisher(ObjectPoseArray, "~/objects", 1)
        self._poses = node.create_publisher(PoseArray, "~/poses", 1)
        self._hypotheses = node.create_publisher(PoseArray, "~/hypotheses", 1)
        self._detections = node.create_publisher(Detection3DArray, "~/detections", 1)
        self._library = node.create_publisher(ObjectLibrary, "~/library", LATCHED)
        self._models: dict[str, ObjectModel] = {}
        self._box_sizes: dict[str, Vector3] = {}
        self.shapes: dict[str, ObjectShape] = {}
        self.symmetries: dict[str, Symmetry] = {}

    def publish_library(self, models: Mapping[str, ObjectModel]) -> None:
        """Publish the shapes of `models`, if they have changed."""
        new_models = {name: model for name, model in models.items() if self._models.get(name) is not model}
        for name, model in new_models.items():
            self.shapes[name], self.symmetries[name] = (
                messages.create_shape(name, model),
                messages.create_symmetry(model),
            )
            (self._box_sizes[name],) = messages.create_points(
                np.ptp(model.simplified_mesh.vertices, axis=0)[None], Vector3
            )
        if new_models or len(models) != len(self._models):
            self._models = dict(models)
            self._library.publish(ObjectLibrary(objects=[self.shapes[name] for name in models]))

    def publish_result(self, result: TrackingResult) -> None:
        self.publish_library(result.models)
        header = messages.create_world_header(result)
        instances = messages.create_object_poses(result.objects + result.lost, self.symmetries)
        objects, lost = instances[: len(result.objects)], instances[len(result.objects) :]
        if objects:
            self._broadcaster.sendTransform(
                [messages.create_transform(header, instance.child_frame_id, instance.pose) for instance in objects]
            )
        self._objects.publish(ObjectPoseArray(header=header, objects=objects, lost=lost))
        self._poses.publish(PoseArray(header=header, poses=[instance.pose for instance in objects]))
        hypotheses = [hypothesis.pose for instance in objects for hypothesis in instance.hypotheses]
        self._hypotheses.publish(PoseArray(header=header, poses=hypotheses))
        if self._detections.get_subscription_count():
            self._detections.publish(self._create_detections(header, result, objects))

    def _create_detections(self, header: Header, result: TrackingResult, objects: list[ObjectPose]) -> Detection3DArray:
        centers = [
            result.models[tracked.object].to_centered_frame(tracked.world_from_object) for tracked in result.objects
        ]
        detections = []
        for instance, center in zip(objects, messages.create_poses(centers), strict=True):
            hypothesis = ObjectHypothesisWithPose(
                hypothesis=ObjectHypothesis(class_id=instance.name, score=instance.confidence),
                pose=PoseWithCovariance(pose=instance.pose, covariance=instance.covariance),
            )
            box = BoundingBox3D(center=center, size=self._box_sizes[instance.name])
            detections.append(Detection3D(header=header, results=[hypothesis], bbox=box, id=instance.child_frame_id))
        return Detection3DArray(header=header, detections=detections)
