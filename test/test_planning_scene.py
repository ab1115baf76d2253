"""The planning_scene node, against a subscriber that queues and applies messages as MoveIt's monitor does."""

import os
import subprocess
import sys
import time

import pytest

pytest.importorskip("rclpy", reason="needs ROS 2; `make test` sets it up")

import rclpy
from geometry_msgs.msg import Point, Pose
from moveit_msgs.msg import CollisionObject, PlanningScene
from shape_msgs.msg import Mesh, MeshTriangle
from waldo_ros.msg import ObjectLibrary, ObjectPose, ObjectPoseArray, ObjectShape

from waldo_ros.ros.messages import create_header
from waldo_ros.ros.qos import LATCHED


class Monitor:
    """`positions` has the x of each collision object. It receives nothing while it is not spinning."""

    def __init__(self):
        self.node, self.positions = rclpy.create_node("monitor", namespace="cell"), {}
        mesh = Mesh(
            vertices=[Point(x=0.1), Point(y=0.1), Point(z=0.1)], triangles=[MeshTriangle(vertex_indices=[0, 1, 2])]
        )
        library = ObjectLibrary(objects=[ObjectShape(name="nut", mesh=mesh)])
        self.node.create_publisher(ObjectLibrary, "waldo/library", LATCHED).publish(library)
        self.publisher = self.node.create_publisher(ObjectPoseArray, "waldo/objects", 1)
        self.subscribe()

    def subscribe(self):
        self.positions = {}
        self.subscription = self.node.create_subscription(PlanningScene, "planning_scene", self.apply_diff, 10)

    def apply_diff(self, scene):
        assert scene.is_diff and scene.robot_state.is_diff
        for entry in scene.world.collision_objects:
            if entry.operation == CollisionObject.REMOVE:
                self.positions.pop(entry.id, None)
            elif entry.id in self.positions or (entry.operation == CollisionObject.ADD and entry.meshes):
                self.positions[entry.id] = entry.pose.position.x

    def publish_instances(self, positions, states=None):
        instances = [
            ObjectPose(
                name="nut", child_frame_id=name, pose=Pose(position=Point(x=x)), state=(states or {}).get(name, 0)
            )
            for name, x in positions.items()
        ]
        tracked, lost = ([entry for entry in instances if bool(entry.state) == is_lost] for is_lost in (False, True))
        self.publisher.publish(ObjectPoseArray(header=create_header(0, "table"), objects=tracked, lost=lost))

    def wait_for_scene(self, expected, repeat=lambda: None):
        deadline = time.monotonic() + 60
        while self.positions != expected and time.monotonic() < deadline:
            repeat()
            rclpy.spin_once(self.node, timeout_sec=0.1)
        assert self.positions == expected


@pytest.fixture(scope="module")
def monitor():
    os.environ.update(ROS_AUTOMATIC_DISCOVERY_RANGE="LOCALHOST", ROS_DOMAIN_ID=str(60 + os.getpid() % 40))
    command = [sys.executable, "-m", "waldo_ros.ros.planning_scene", "--ros-args", "-r", "__ns:=/cell"]
    rclpy.init(args=[])
    with subprocess.Popen(command) as process:
        yield (monitor := Monitor())
        process.terminate()
    monitor.node.destroy_node()
    rclpy.shutdown()


def test_hundred_instances_and_hidden_ones_arrive_but_not_those_that_are_gone(monitor):
    positions = {f"nut_{k}": 0.01 * k for k in range(100)}
    states = {"nut_3": ObjectPose.HIDDEN, "gone": ObjectPose.GONE}
    monitor.wait_for_scene(positions, lambda: monitor.publish_instances(positions | {"gone": 0.0}, states))


def test_scene_is_complete_after_the_monitor_has_overflowed(monitor):
    for step in range(25):
        monitor.publish_instances(positions := {"static": 5.0, "moving": 0.1 * step})
        time.sleep(0.12)
    monitor.wait_for_scene(positions)


def test_restarted_planner_gets_the_whole_scene(monitor):
    expected = monitor.positions
    monitor.node.destroy_subscription(monitor.subscription)
    monitor.subscribe()
    monitor.wait_for_scene(expected)
    assert len(expected) == 2
