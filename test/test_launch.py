"""The launch files, on the genuine launch and launch_ros. PyPI has neither, so these need a ROS install."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

pytest.importorskip("launch_ros", reason="needs the launch_ros of a ROS install")

import rclpy
from rcl_interfaces.srv import GetParameters
from rclpy.parameter import parameter_value_to_python
from sensor_msgs.msg import Image

LAUNCH_DIRECTORY = Path(__file__).parents[1] / "launch"
LAUNCHER = """
import sys
from launch import LaunchDescription, LaunchService
from launch.actions import IncludeLaunchDescription
from launch.launch_description_sources import PythonLaunchDescriptionSource
arguments = [tuple(argument.split(":=")) for argument in sys.argv[2:]]
include = IncludeLaunchDescription(PythonLaunchDescriptionSource(sys.argv[1]), launch_arguments=arguments)
service = LaunchService(noninteractive=True)
service.include_launch_description(LaunchDescription([include]))
sys.exit(service.run())
"""


@pytest.fixture
def node(monkeypatch):
    monkeypatch.setenv("ROS_AUTOMATIC_DISCOVERY_RANGE", "LOCALHOST")
    monkeypatch.setenv("ROS_DOMAIN_ID", str(60 + os.getpid() % 40))
    rclpy.init(args=[])
    yield (node := rclpy.create_node("launch_test"))
    node.destroy_node()
    rclpy.shutdown()


@contextmanager
def launch_file(name, directory, **arguments):
    command = [sys.executable, "-c", LAUNCHER, LAUNCH_DIRECTORY / name, *(f"{k}:={v}" for k, v in arguments.items())]
    with (
        (directory / "launch.log").open("wb") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=directory) as process,
    ):
        try:
            yield
        finally:
            process.send_signal(signal.SIGINT)


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return result


def get_parameters(node, names, node_name="waldo"):
    client = node.create_client(GetParameters, f"{node_name}/get_parameters")

    def call_service():
        """A request is lost if it goes to the previous test's node, or if the server has not found this client yet."""
        future = client.call_async(GetParameters.Request(names=[*names]))
        rclpy.spin_until_future_complete(node, future, timeout_sec=2)
        return future.result()

    return dict(zip(names, map(parameter_value_to_python, wait_until(call_service).values), strict=True))


@pytest.mark.parametrize("section", ["/**", "waldo", "/waldo"])
def test_argument_overrides_file_and_file_overrides_default(node, parts, tmp_path, section):
    from_file = {"preset": "fast", "use_sim_time": True, "single_shot": False, "autostart": False}
    from_file["meshes"] = str(parts["box"])
    content = {section: {"ros__parameters": from_file | {"target_frame": "from_file"}}}
    (tmp_path / "parameters.yaml").write_text(yaml.safe_dump(content))
    arguments = {"params_file": "parameters.yaml", "camera": "zivid", "target_frame": "1", "planning_scene": "true"}
    with launch_file("waldo.launch.py", tmp_path, **arguments):
        expected = from_file | {"target_frame": "1", "linear_color": True}
        assert get_parameters(node, expected) == expected
        assert get_parameters(node, ["use_sim_time"], "planning_scene") == {"use_sim_time": True}


def test_each_of_several_cameras_gets_the_presets_topics(node, parts, tmp_path):
    publishers = [node.create_publisher(Image, f"/{name}/camera/depth/image_rect_raw", 1) for name in ("left", "right")]
    arguments = {"cameras": "[/left/camera,/right/camera]", "camera": "realsense", "target_frame": "world"}
    with launch_file("waldo.launch.py", tmp_path, meshes=parts["box"], preset="fast", **arguments):
        wait_until(lambda: all(publisher.get_subscription_count() for publisher in publishers))
        assert not node.count_subscribers("/camera/camera/depth/image_rect_raw")


def test_bag_plays_once_the_node_is_active_and_older_topics_are_found(node, parts, tmp_path, monkeypatch):
    (player := tmp_path / "ros2").write_text('#!/bin/sh\necho "$@" >> played\n')
    player.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    color = node.create_publisher(Image, "/zed/zed_node/rgb/image_rect_color", 1)
    arguments = {"bag": "my bag", "meshes": f"[{parts['box']}]", "camera": "zed", "loop": "true", "preset": "fast"}
    with launch_file("bag.launch.py", tmp_path, **arguments):
        wait_until((tmp_path / "played").exists)
        assert "ready, looking for box" in (tmp_path / "launch.log").read_text()
        assert get_parameters(node, ["use_sim_time"]) == {"use_sim_time": True}
        wait_until(color.get_subscription_count)
    assert (tmp_path / "played").read_text() == "bag play my bag --rate 1.0 --clock --loop\n"
