"""Bags recorded with an earlier release stay readable."""

import subprocess
import sys

import pytest
from camera_forms import create_header, create_message
from rosbags.rosbag2 import Reader, Writer
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

pytest.importorskip("rclpy", reason="needs ROS 2; `make test` sets it up")

from rclpy.serialization import deserialize_message
from waldo_ros.msg import ObjectPose, ObjectPoseArray

MESSAGES_OF_0_2 = {
    "WeightedPose": "geometry_msgs/Pose pose\nfloat64 weight",
    "ObjectPose": "string name\nuint32 id\nstring child_frame_id\ngeometry_msgs/Pose pose\nfloat64 confidence\n"
    "float64 visible_fraction\nWeightedPose[] hypotheses",
    "ObjectPoseArray": "std_msgs/Header header\nObjectPose[] objects",
}


def test_upgraded_0_2_bag_deserializes_without_data_loss(tmp_path):
    store = get_typestore(Stores.ROS2_HUMBLE)
    for name, text in MESSAGES_OF_0_2.items():
        store.register(get_types_from_msg(text, f"waldo_ros/msg/{name}"))
    weighted_pose_type, object_pose_type, array_type = (
        store.types[f"waldo_ros/msg/{name}"] for name in MESSAGES_OF_0_2
    )
    pose = create_message(
        "geometry_msgs/Pose",
        create_message("geometry_msgs/Point", 1, 2, 3),
        create_message("geometry_msgs/Quaternion", 0, 1, 0, 0),
    )
    old = array_type(
        create_header(7),
        [object_pose_type("mug", k, f"mug_{k}", pose, 0.95, 0.5, [weighted_pose_type(pose, 1.0)]) for k in (0, 1)],
    )
    with Writer(tmp_path / "old", version=8) as writer:
        for topic, message in (("/waldo/objects", old), ("/other", pose)):
            connection = writer.add_connection(topic, message.__msgtype__, typestore=store)
            writer.write(connection, 9, store.serialize_cdr(message, message.__msgtype__))
    subprocess.run([sys.executable, "-m", "waldo_ros.ros.upgrade_bag", tmp_path / "old", tmp_path / "new"], check=True)
    with Reader(tmp_path / "new") as reader:
        stored = {connection.topic: data for connection, _, data in reader.messages()}
    assert stored["/other"] == bytes(store.serialize_cdr(pose, pose.__msgtype__))
    new = deserialize_message(stored["/waldo/objects"], ObjectPoseArray)
    last = new.objects[1]
    assert (new.header.stamp.nanosec, last.child_frame_id, last.state) == (7, "mug_1", ObjectPose.TRACKED)
    assert (last.pose.position.z, last.confidence, last.visible_fraction, last.hypotheses[0].weight) == (
        3,
        0.95,
        0.5,
        1,
    )
