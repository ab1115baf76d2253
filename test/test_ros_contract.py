"""The node's assumptions about tf2_ros and sensor_msgs_py. Runs on the real packages or on their stubs."""

import os
from contextlib import suppress

import numpy as np
import pytest
import tf_cases

pytest.importorskip("rclpy", reason="needs ROS 2; `make test` sets it up")

import rclpy
from geometry_msgs.msg import TransformStamped
from moveit_msgs.msg import CollisionObject, PlanningScene
from rclpy.time import Time
from sensor_msgs_py.point_cloud2 import create_cloud_xyz32
from tf2_msgs.msg import TFMessage
from tf2_ros import Buffer, TransformBroadcaster, TransformException, TransformListener
from vision_msgs.msg import Detection3DArray

from waldo_ros.ros.messages import create_header, create_poses, create_transform
from waldo_ros.ros.qos import LATCHED
from waldo_ros.streams.transforms import decode_transform


@pytest.fixture
def node(monkeypatch):
    monkeypatch.setenv("ROS_AUTOMATIC_DISCOVERY_RANGE", "LOCALHOST")
    monkeypatch.setenv("ROS_DOMAIN_ID", str(60 + os.getpid() % 40))
    rclpy.init(args=[])
    yield rclpy.create_node("contract")
    rclpy.shutdown()


def spin_until(node, predicate):
    for _ in range(500):
        if predicate():
            return
        rclpy.spin_once(node, timeout_sec=0.02)
    pytest.fail("nothing arrived")


@pytest.mark.parametrize("points", [[], np.arange(6, dtype=np.float32).reshape(2, 3)])
def test_cloud_holds_packed_float32_points(points):
    cloud = create_cloud_xyz32(create_header(0, "camera"), points)
    assert (cloud.height, cloud.width, cloud.point_step) == (1, len(points), 12)
    assert np.frombuffer(cloud.data, "<f4").tolist() == np.ravel(points).tolist()


def test_broadcaster_sends_a_list_as_one_message(node):
    received, broadcaster = [], TransformBroadcaster(node)
    node.create_subscription(TFMessage, "/tf", received.append, 9)
    transforms = [TransformStamped(child_frame_id=name) for name in "ab"]
    spin_until(node, lambda: received or broadcaster.sendTransform(transforms))
    assert received[0].transforms == transforms


@pytest.mark.parametrize(("target", "source", "second", "expected"), tf_cases.LOOKUPS)
def test_buffer_gives_the_results_of_tf2(target, source, second, expected):
    buffer = Buffer()
    for parent, child, sample_second, x, degrees in tf_cases.SAMPLES:
        pose = create_poses([tf_cases.make_pose(x, degrees)])[0]
        transform = create_transform(create_header((sample_second or 0) * 10**9, parent), child, pose)
        (buffer.set_transform_static if sample_second is None else buffer.set_transform)(transform, "test")
    if expected is None:
        with pytest.raises(TransformException):
            buffer.lookup_transform(target, source, Time(seconds=second))
    else:
        pose = decode_transform(buffer.lookup_transform(target, source, Time(seconds=second)).transform)
        assert pose[:2, 3] == pytest.approx(expected, abs=1e-6)


def test_each_new_listener_receives_the_static_transforms(node):
    transform = create_transform(create_header(0, "base"), "bin", create_poses([tf_cases.make_pose(7, 0)])[0])
    node.create_publisher(TFMessage, "/tf_static", LATCHED).publish(TFMessage(transforms=[transform]))
    for buffer in (Buffer(), Buffer()):

        def lookup_x(buffer=buffer):
            with suppress(TransformException):
                return buffer.lookup_transform("base", "bin", Time(seconds=5)).transform.translation.x

        listener = TransformListener(buffer, node)
        spin_until(node, lookup_x)
        listener.unregister()
        assert lookup_x() == 7


@pytest.mark.parametrize(
    ("message_type", "digest"),
    [
        (TFMessage, "e369d0f05a23ae52"),
        (Detection3DArray, "793f5eab9595ac1c"),
        (CollisionObject, "74b0acd6d56be032"),
        (PlanningScene, "0f58540ad5eab4b9"),
    ],
)
@pytest.mark.skipif(os.environ.get("ROS_DISTRO") == "humble", reason="Humble has no type hashes")
def test_messages_have_the_published_type_hashes(node, message_type, digest):
    node.create_publisher(message_type, "hashed", 1)
    spin_until(node, lambda: node.get_publishers_info_by_topic("hashed"))
    assert node.get_publishers_info_by_topic("hashed")[0].topic_type_hash.value.hex().startswith(digest)
