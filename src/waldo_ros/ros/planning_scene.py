"""The planning_scene node: the waldo node's instances as MoveIt collision objects."""

import sys
import time
from typing import Any, NamedTuple

import numpy as np
from geometry_msgs.msg import Pose
from moveit_msgs.msg import CollisionObject, PlanningScene
from rclpy.node import Node
from std_msgs.msg import Header

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.transforms import transform_points
from waldo_ros.msg import ObjectLibrary, ObjectPose, ObjectPoseArray
from waldo_ros.ros.qos import LATCHED
from waldo_ros.ros.runner import create_wall_timer, run_node
from waldo_ros.srv import NameInstance
from waldo_ros.streams.transforms import decode_pose

_MIN_DISPLACEMENT = 0.002  # meters, of any vertex
_PERIOD = 0.1  # seconds
# MoveIt's monitor keeps the last 10 messages while it is busy, so one in every 10 has the whole scene.
_MONITOR_QUEUE_SIZE = 10
_REMOVAL_SECONDS = 60.0  # for which a removal is part of the whole scene; MoveIt warns of each repeat


class _Shape(NamedTuple):
    mesh: Any
    vertices: Array  # (V, 3)


class _Obstacle(NamedTuple):
    header: Header
    instance: ObjectPose
    shape: _Shape


class PlanningSceneNode(Node):
    def __init__(self) -> None:
        super().__init__("planning_scene")
        self._shapes: dict[str, _Shape] = {}
        self._latest = ObjectPoseArray()
        self._published: dict[str, _Obstacle] = {}  # as the planner has them
        self._removed_at: dict[str, float] = {}
        self._held_ids: set[str] = set()
        self._released_ids: set[str] = set()  # that have not been tracked since
        self._subscriber_ids: set[bytes] = set()
        self._message_count = 0
        self._publisher = self.create_publisher(PlanningScene, "planning_scene", _MONITOR_QUEUE_SIZE)
        self.create_subscription(ObjectLibrary, "waldo/library", self._receive_library, LATCHED)
        self.create_subscription(ObjectPoseArray, "waldo/objects", self._receive_objects, 10)
        self.create_service(NameInstance, "~/hold", self._hold_instance)
        self.create_service(NameInstance, "~/release", self._release_instance)
        create_wall_timer(self, _PERIOD, self._publish_diff)

    def _receive_library(self, library: ObjectLibrary) -> None:
        for shape in library.objects:
            if shape.name not in self._shapes or self._shapes[shape.name].mesh != shape.mesh:
                vertices = np.array([[vertex.x, vertex.y, vertex.z] for vertex in shape.mesh.vertices])
                self._shapes[shape.name] = _Shape(shape.mesh, vertices)

    def _receive_objects(self, message: ObjectPoseArray) -> None:
        self._latest = message
        self._released_ids &= {instance.child_frame_id for instance in message.lost}

    def _publish_diff(self) -> None:
        obstacles, header = self._get_obstacles(), self._latest.header
        operations = {
            instance_id: self._choose_operation(instance_id, obstacles[instance_id]) for instance_id in obstacles
        }
        removed_ids = [*self._published.keys() - obstacles.keys()]
        has_new_subscriber = self._detect_new_subscriber()
        if not (has_new_subscriber or removed_ids or any(operations.values())):
            return
        self._message_count, now = self._message_count + 1, time.monotonic()
        self._removed_at = {name: at for name, at in self._removed_at.items() if at > now - _REMOVAL_SECONDS}
        self._removed_at |= dict.fromkeys(removed_ids, now)
        repeated_ids = set[str]()
        if has_new_subscriber or self._message_count % _MONITOR_QUEUE_SIZE == 0:
            operations = dict.fromkeys(obstacles, CollisionObject.ADD)
            repeated_ids = self._removed_at.keys() - obstacles.keys() - self._held_ids - self._released_ids
        scene = PlanningScene(is_diff=True)
        scene.robot_state.is_diff = True
        scene.world.collision_objects = [
            *(
                CollisionObject(header=header, id=name, operation=CollisionObject.REMOVE)
                for name in {*removed_ids, *repeated_ids}
            ),
            *(
                _create_collision_object(obstacles[name], operation)
                for name, operation in operations.items()
                if operation
            ),
        ]
        self._published = {name: obstacles[name] if operations[name] else self._published[name] for name in obstacles}
        if scene.world.collision_objects:
            self._publisher.publish(scene)

    def _get_obstacles(self) -> dict[str, _Obstacle]:
        """An instance that is hidden, unconfirmed or stale is an obstacle at its last confirmed pose."""
        obstacles, header = {}, self._latest.header
        for instance in (*self._latest.objects, *self._latest.lost):
            name = instance.child_frame_id
            is_excluded = instance.state == ObjectPose.GONE or name in self._held_ids or name in self._released_ids
            if not is_excluded and instance.name in self._shapes:
                obstacles[name] = _Obstacle(header, instance, self._shapes[instance.name])
        return obstacles

    def _choose_operation(self, instance_id: str, obstacle: _Obstacle) -> bytes | None:
        published = self._published.get(instance_id)
        if (
            not published
            or published.shape is not obstacle.shape
            or published.header.frame_id != obstacle.header.frame_id
        ):
            return CollisionObject.ADD
        if published.instance.pose == obstacle.instance.pose:
            return None
        difference = decode_pose(obstacle.instance.pose) - decode_pose(published.instance.pose)
        displacement = np.linalg.norm(transform_points(difference, obstacle.shape.vertices), axis=1).max()
        return CollisionObject.MOVE if displacement > _MIN_DISPLACEMENT else None

    def _detect_new_subscriber(self) -> bool:
        """A planner that starts late, or again, has missed the earlier messages."""
        infos = self.get_subscriptions_info_by_topic(self._publisher.topic_name)
        subscriber_ids = {bytes(info.endpoint_gid) for info in infos}
        if self._publisher.get_subscription_count() < len(subscriber_ids):  # discovered, but not matched yet
            return False
        new_ids, self._subscriber_ids = subscriber_ids - self._subscriber_ids, subscriber_ids
        return bool(new_ids)

    def _hold_instance(self, request: Any, response: Any) -> Any:
        response.success = request.id in self._published or request.id in self._held_ids
        if response.success:
            self._held_ids.add(request.id)
            # The application owns it from here on: once released, it is wherever the gripper left it.
            self._published.pop(request.id, None)
        else:
            response.message = f"{request.id!r} is not in the scene; these are: {', '.join(self._published) or 'none'}"
        return response

    def _release_instance(self, request: Any, response: Any) -> Any:
        response.success = request.id in self._held_ids
        response.message = "" if response.success else f"{request.id!r} is not held"
        if response.success:
            self._held_ids.remove(request.id)
            self._released_ids.add(request.id)
        return response


def _create_collision_object(obstacle: _Obstacle, operation: bytes) -> CollisionObject:
    header, instance, shape = obstacle
    message = CollisionObject(header=header, id=instance.child_frame_id, pose=instance.pose, operation=operation)
    if operation == CollisionObject.ADD:
        message.meshes, message.mesh_poses, message.type.key = [shape.mesh], [Pose()], instance.name
    return message


if __name__ == "__main__":
    sys.exit(run_node(PlanningSceneNode))
