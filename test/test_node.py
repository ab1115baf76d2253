"""The node as its own process, over real DDS."""

import array
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import camera_forms
import numpy as np
import pytest
from camera_forms import COLOR_FROM_DEPTH, STORE
from conftest import assert_pose_near
from table_top import MESHES, SMALL_IMAGE_SIZE, place_on_table

pytest.importorskip("rclpy", reason="needs ROS 2; `make test` sets it up")

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from geometry_msgs.msg import PoseArray
from lifecycle_msgs.msg import Transition
from lifecycle_msgs.srv import ChangeState
from rclpy.qos import ReliabilityPolicy
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import CameraInfo, CompressedImage, Image, PointCloud2
from vision_msgs.msg import BoundingBox2D, Detection2D, Detection2DArray, Detection3DArray, Point2D, Pose2D
from visualization_msgs.msg import MarkerArray
from waldo_ros.msg import ObjectPose

from waldo_ros import WaldoError
from waldo_ros.geometry.transforms import invert_transform
from waldo_ros.objects.rendering import render_mesh
from waldo_ros.ros.client import Client
from waldo_ros.ros.harness import start_node
from waldo_ros.ros.messages import create_header, create_image
from waldo_ros.ros.qos import LATCHED
from waldo_ros.streams.messages import CameraMessages, get_stamp
from waldo_ros.streams.transforms import decode_pose
from waldo_ros.synthetic.depth_holes import blank_depth
from waldo_ros.synthetic.sequences import SequenceRenderer, add_temporal_noise


@pytest.fixture(scope="class")
def mesh_path(parts, tmp_path_factory):
    return Path(shutil.copy(parts["casting"], tmp_path_factory.mktemp("node")))


@pytest.fixture(scope="class")
def harness(mesh_path):
    other_nodes_parameters = {"robot_description": "<robot/>", "gains": {"p": 1.0}, "min_confidense": 0.5}
    with start_node(other_nodes_parameters, meshes=str(mesh_path), preset="fast") as harness:
        harness.timeout = 200
        yield harness


@pytest.fixture
def messages(harness):
    messages = harness.create_messages(camera_forms.scene()[0])
    harness.connect_camera(messages)
    return messages


def assert_part_is_detected(harness, messages):
    frames = harness.publish_and_wait(messages)[1]
    assert [*frames] == ["casting_0"]
    assert_pose_near(frames["casting_0"], camera_forms.scene()[1], 4, 4)


def convert_to_rclpy(message):
    kinds = {f"sensor_msgs/msg/{kind.__name__}": kind for kind in (Image, CompressedImage, CameraInfo, PointCloud2)}
    name = message and message.__msgtype__
    return name and deserialize_message(bytes(STORE.serialize_cdr(message, name)), kinds[name])


def wait_for_log(harness, expected_text, create_messages):
    harness.wait_until(
        lambda: expected_text in harness.read_log(), repeat=lambda: harness.publish_frame(create_messages()), period=0.3
    )


@contextmanager
def subscribe_to_status(harness):
    """Yield a function that returns the latest status on /diagnostics."""
    statuses = [DiagnosticStatus(level=DiagnosticStatus.STALE)]
    subscription = harness.create_subscription(
        DiagnosticArray, "/diagnostics", lambda report: statuses.extend(report.status), 10
    )
    yield lambda: statuses[-1]
    harness.destroy_subscription(subscription)


def stream_until(harness, condition, frame=None, *, noise=True):
    frame, rng = frame or camera_forms.scene()[0], np.random.default_rng(0)

    def publish_frame():
        harness.publish_frame(harness.create_messages(add_temporal_noise(frame, rng) if noise else frame))

    harness.wait_until(condition, publish_frame, period=0.15)


def find_search_process(process):
    paths = Path(f"/proc/{process.pid}/task").glob("*/children")
    child_ids = [child_id for path in paths for child_id in path.read_text().split()]
    (search_id,) = (k for k in child_ids if b"spawn_main" in Path(f"/proc/{k}/cmdline").read_bytes())
    return int(search_id)


class TestOneNode:
    def test_topics_without_messages_are_logged(self, harness):
        harness.wait_until(lambda: "no frames" in harness.read_log())
        assert "nothing arrives on /color/image, /depth/image, /color/camera_info" in harness.read_log()

    def test_shared_parameters_are_ignored_with_a_warning_for_a_likely_misspelling(self, harness):
        assert "'min_confidense' is ignored as another node's; did you mean 'min_confidence'" in harness.read_log()
        assert "robot_description" not in harness.read_log()

    def test_every_output_carries_the_true_pose(self, harness, messages):
        kinds = {"poses": PoseArray, "hypotheses": PoseArray, "detections": Detection3DArray, "markers": MarkerArray}
        kinds |= {"overlay": Image, "visible_points": PointCloud2}
        received, reports = {}, []
        subscriptions = [
            harness.create_subscription(kind, f"waldo/{name}", lambda item, name=name: received.update({name: item}), 1)
            for name, kind in kinds.items()
        ]
        subscriptions.append(harness.create_subscription(DiagnosticArray, "/diagnostics", reports.append, 1))
        harness.wait_until(lambda: reports)
        assert_part_is_detected(harness, messages)
        harness.wait_until(lambda: len(received) == len(kinds) and reports[-1].status[0].hardware_id)
        (item,), truth = harness.results[-1].objects, camera_forms.scene()[1]
        assert all(received[name].header == messages.color.header for name in kinds.keys() - {"markers"})
        assert np.allclose(decode_pose(item.pose), harness.publish_and_wait(messages)[1]["casting_0"])
        assert (received["poses"].poses, received["markers"].markers[1].pose) == ([item.pose], item.pose)
        assert received["hypotheses"].poses == [hypothesis.pose for hypothesis in item.hypotheses]
        assert 0.9 < item.confidence <= item.presence <= 1
        assert 1e-4 < np.sqrt(item.covariance[14]) < 0.01
        (detection,) = received["detections"].detections
        assert (detection.id, detection.results[0].pose.pose) == ("casting_0", item.pose)
        assert detection.bbox.size.x == pytest.approx(np.ptp(MESHES["casting"].vertices[:, 0]), abs=0.002)
        points = np.frombuffer(received["visible_points"].data, np.float32).reshape(-1, 3)
        assert len(points) > 500 and np.linalg.norm(points - truth[:3, 3], axis=1).max() < MESHES["casting"].diameter
        assert 0 < np.mean(np.asarray(received["overlay"].data) != np.asarray(messages.color.data)) < 0.2
        assert {pair.key: pair.value for pair in reports[-1].status[0].values}["tracked"] == "1"
        for subscription in subscriptions:
            harness.destroy_subscription(subscription)

    def test_missing_transform_is_logged(self, harness):
        def create_unaligned_messages():
            return CameraMessages(*map(convert_to_rclpy, camera_forms.forms(time.time_ns())["unaligned depth"]))

        harness.connect_camera(create_unaligned_messages())
        wait_for_log(harness, "no transform from 'depth' to 'camera'", create_unaligned_messages)

    def test_every_form_of_camera_gives_the_same_pose(self, harness):
        harness.publish_static_transform("camera", "depth", COLOR_FROM_DEPTH)
        for k, name in enumerate(camera_forms.forms(0)):
            # Stamps a second apart make each a single shot, which is searched afresh.
            messages = CameraMessages(*map(convert_to_rclpy, camera_forms.forms((1000 + k) * 10**9)[name]))
            harness.connect_camera(messages)
            assert_part_is_detected(harness, messages)

    def test_only_a_detectors_boxes_are_searched(self, harness):
        for second, center_x, expected_count in ((1100, 60.0, 0), (1101, 255.0, 1)):
            messages = harness.create_messages(camera_forms.scene()[0], second * 10**9)
            box = BoundingBox2D(center=Pose2D(position=Point2D(x=center_x, y=145.0)), size_x=120.0, size_y=110.0)
            boxes = Detection2DArray(header=messages.color.header, detections=[Detection2D(bbox=box)])
            harness.connect_camera(messages := messages._replace(mask=boxes))
            assert len(harness.publish_and_wait(messages)[0].objects) == expected_count

    def test_bad_frames_are_explained_and_do_not_stop_it(self, harness, messages):
        faults = {
            "all zero": lambda messages: setattr(messages.camera_info, "k", [0.0] * 9),
            "cannot decode a '16UC1'": lambda messages: setattr(messages.depth, "data", array.array("B", b"short")),
            "'sepia'": lambda messages: setattr(messages.color, "encoding", "sepia"),
            "depth is 400x150": lambda messages: setattr(messages.depth, "height", 150),
            "stamps never match": lambda messages: setattr(messages.depth, "header", create_header(0, "camera")),
        }
        last_stamp = get_stamp(harness.results[-1])
        for expected_text, corrupt in faults.items():
            wait_for_log(
                harness,
                expected_text,
                lambda corrupt=corrupt: corrupt(bad := harness.create_messages(camera_forms.scene()[0])) or bad,
            )
        assert get_stamp(harness.results[-1]) == last_stamp
        messages = harness.create_messages(camera_forms.scene()[0])
        blind = create_image(np.full((300, 400), np.nan, np.float32), "32FC1", messages.color.header)
        result = harness.publish_and_wait(messages._replace(depth=blind))[0]
        assert (result.objects, [item.state for item in result.lost]) == ([], [ObjectPose.HIDDEN])
        harness.wait_until(lambda: "no valid depth" in harness.read_log())
        assert "Traceback" not in harness.read_log()
        assert_part_is_detected(harness, harness.create_messages(camera_forms.scene()[0], 1500 * 10**9))

    def test_burst_leaves_no_backlog(self, harness, messages):
        # Stamps a second apart make each a single shot, whose search is far slower than the burst.
        burst = [harness.create_messages(camera_forms.scene()[0], (1600 + k) * 10**9) for k in range(30)]
        for frame_messages in burst:
            harness.publish_frame(frame_messages)
            time.sleep(0.01)
        assert_part_is_detected(harness, burst[-1])
        headers = [frame_messages.color.header for frame_messages in burst]
        assert sum(result.header in headers for result in harness.results) < 15

    def test_every_output_goes_stale_when_the_camera_stops(self, harness, messages):
        with subscribe_to_status(harness) as get_status, closing(Client()) as client:
            # The previous test's last result may still be fresh.
            stream_until(
                harness, lambda: harness.results and get_stamp(harness.results[-1]) > get_stamp(messages.color)
            )
            stream_until(harness, lambda: get_status().level == DiagnosticStatus.OK and harness.results[-1].objects)
            grasps = client.rank_grasps("casting_0", [np.eye(4), np.diag([1.0, -1, -1, 1])])
            assert [(grasp.source, grasp.score > 0.9) for grasp in grasps] == [(1, True), (0, False)]
            assert grasps.header.frame_id == "camera" and get_stamp(grasps) > get_stamp(messages.color)
            harness.wait_until(lambda: not harness.results[-1].objects and get_status().level == DiagnosticStatus.WARN)
            assert [(lost.state, lost.confidence) for lost in harness.results[-1].lost] == [(ObjectPose.HIDDEN, 0)]
            with pytest.raises(WaldoError, match="stale"):
                client.rank_grasps("casting_0", [np.eye(4)])
            with client.holding("casting_0"):  # there is no planning_scene node
                stream_until(harness, lambda: harness.results[-1].objects)

    def test_frozen_camera_is_a_warning(self, harness, messages):
        with subscribe_to_status(harness) as get_status:
            stream_until(harness, lambda: "repeats the same color and depth" in get_status().message, noise=False)
            assert get_status().level == DiagnosticStatus.WARN
            stream_until(harness, lambda: get_status().level == DiagnosticStatus.OK)

    def test_latched_camera_info_and_a_fallback_color_topic_are_used(self, harness, messages):
        for role in ("color", "camera_info"):
            harness.destroy_publisher(harness.camera_publishers.pop(role))
        latched = harness.create_publisher(CameraInfo, "color/camera_info", LATCHED)
        latched.publish(messages.camera_info)
        decoy = harness.create_publisher(CompressedImage, "color/image/compressedDepth", 2)
        harness.camera_publishers["color"] = color = harness.create_publisher(Image, "color/fallback_image", 2)
        harness.wait_until(color.get_subscription_count)
        for second in (1700, 1701):
            assert_part_is_detected(harness, harness.create_messages(camera_forms.scene()[0], second * 10**9))
        assert not decoy.get_subscription_count()
        for publisher in (latched, decoy):
            harness.destroy_publisher(publisher)

    def test_follows_a_moving_part_between_searches(self, harness, messages):
        renderer, parts = (
            SequenceRenderer(7, SMALL_IMAGE_SIZE),
            [place_on_table("casting", 0.1 - 0.006 * k, 0.03, 25 + 2 * k) for k in range(12)],
        )
        for k, part in enumerate(parts):
            frames = harness.publish_and_wait(
                harness.create_messages(renderer.render_frame([part])[0], 2000 * 10**9 + k * 33_000_000)
            )[1]
            assert_pose_near(frames["casting_0"], invert_transform(renderer.world_from_camera) @ part[1])
        for k, part in enumerate(parts[::-1], start=len(parts)):
            assert [
                *harness.publish_and_wait(
                    harness.create_messages(renderer.render_frame([part])[0], 2000 * 10**9 + k * 33_000_000)
                )[1]
            ] == ["casting_0"]

    def test_survives_time_jumping_back_with_a_full_queue(self, harness, messages):
        for _ in range(15):
            harness.camera_publishers["depth"].publish(harness.create_messages(camera_forms.scene()[0]).depth)
            time.sleep(0.03)
        assert_part_is_detected(harness, harness.create_messages(camera_forms.scene()[0], 5 * 10**9))

    def test_static_transforms_survive_time_jumping_back(self, harness):
        for second in (900, 20):
            messages = CameraMessages(*map(convert_to_rclpy, camera_forms.forms(second * 10**9)["unaligned depth"]))
            harness.connect_camera(messages)
            assert_part_is_detected(harness, messages)

    def test_is_silent_while_inactive_and_keeps_its_ids(self, harness, messages):
        manager = harness.create_client(ChangeState, "waldo/change_state")

        def change_state(transition):
            assert manager.wait_for_service(20)
            reply = manager.call_async(ChangeState.Request(transition=Transition(id=transition)))
            harness.wait_until(reply.done)
            return reply.result().success

        assert not change_state(Transition.TRANSITION_CONFIGURE)
        assert change_state(Transition.TRANSITION_DEACTIVATE)
        harness.wait_until(lambda: not harness.camera_publishers["color"].get_subscription_count())
        assert change_state(Transition.TRANSITION_ACTIVATE)
        harness.connect_camera(messages)
        assert_part_is_detected(harness, messages)

    def test_killed_search_process_is_reported_and_restarted_without_the_mesh_file(self, harness, messages, mesh_path):
        two_parts = SequenceRenderer(7, SMALL_IMAGE_SIZE).render_frame(
            [camera_forms.PART, place_on_table("casting", -0.1, 0)]
        )[0]
        with subscribe_to_status(harness) as get_status:
            stream_until(harness, lambda: get_status().level == DiagnosticStatus.OK and harness.results[-1].objects)
            mesh_path.unlink()
            os.kill(find_search_process(harness.process), signal.SIGKILL)
            stream_until(
                harness, lambda: get_status().level == DiagnosticStatus.ERROR and not harness.results[-1].objects
            )
            assert [lost.state for lost in harness.results[-1].lost] == [ObjectPose.HIDDEN]
            stream_until(
                harness,
                lambda: get_status().level == DiagnosticStatus.OK and len(harness.results[-1].objects) == 2,
                two_parts,
            )

    def test_masks_limit_the_search(self, harness):
        harness.wait_until(lambda: not harness.results[-1].objects)  # so that no earlier frame is being searched

        def find_frame_ids(second, **values):
            messages = harness.create_messages(camera_forms.scene()[0], second * 10**9)
            masks = {part: np.full((300, 400), value, np.uint8) for part, value in values.items()}
            messages = messages._replace(
                **{part: create_image(item, "mono8", messages.color.header) for part, item in masks.items()}
            )
            harness.connect_camera(messages)
            return [*harness.publish_and_wait(messages, period=2)[1]]

        assert find_frame_ids(3000, mask=0) == []
        assert find_frame_ids(3001, mask=1) == ["casting_0"]
        assert find_frame_ids(3002, ignore_mask=1) == []

    def test_follows_a_camera_that_restarts_as_best_effort(self, harness):
        # Small, since best effort drops most large images.
        messages = harness.create_messages(camera_forms.scene()[0].downscale(160 * 120))
        harness.connect_camera(messages, ReliabilityPolicy.BEST_EFFORT)
        assert harness.publish_and_wait(messages)[0].header == messages.color.header
        reports = []
        subscription = harness.create_subscription(DiagnosticArray, "/diagnostics", reports.append, 1)
        harness.wait_until(
            lambda: reports and "Best effort loses large images" in reports[-1].status[0].message,
            repeat=lambda: harness.camera_publishers["camera_info"].publish(messages.camera_info),
            period=0.3,
        )
        harness.destroy_subscription(subscription)

    def test_exits_cleanly_on_sigint(self, harness):
        search_id = find_search_process(harness.process)
        for _ in range(2):
            harness.process.send_signal(signal.SIGINT)
            time.sleep(0.01)
        assert harness.process.wait(30) == 0
        assert "Traceback" not in harness.read_log()
        assert not Path(f"/proc/{search_id}").exists()


@pytest.mark.parametrize(
    ("parameters", "expected_text"),
    [
        (["meshes:=absent.obj"], "absent.obj does not exist"),
        (["meshes:=a.obj", "round:=3"], "did you mean 'rounds'"),
        (["meshes:=a.obj", "fused_shots:=2"], "single_shot"),
    ],
)
def test_invalid_parameters_stop_the_node_with_one_error_line(parameters, expected_text, monkeypatch):
    monkeypatch.setenv("ROS_AUTOMATIC_DISCOVERY_RANGE", "LOCALHOST")
    command = [
        sys.executable,
        "-m",
        "waldo_ros.ros.node",
        "--ros-args",
        *(w for item in parameters for w in ("-p", item)),
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == 1
    assert expected_text in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_a_part_with_no_depth_is_on_tf(parts):
    renderer, casting = SequenceRenderer(4), place_on_table("casting", -0.08, 0)
    frame, pose = renderer.render_frame([casting])[0], invert_transform(renderer.world_from_camera) @ casting[1]
    is_casting = render_mesh(casting[0], pose, frame.camera, *frame.depth.shape).depth > 0
    with start_node(meshes=str(parts["casting"])) as harness:
        messages = harness.create_messages(blank_depth(frame, is_casting, 1.0, 0.5, np.random.default_rng(0)))
        harness.connect_camera(messages)
        assert_pose_near(harness.publish_and_wait(messages)[1]["casting_0"], pose, 10, 8)


def test_depth_alone_and_a_cloud_alone_give_the_pose(parts):
    with start_node(meshes=str(parts["casting"]), preset="fast", depth_only=True) as harness:
        harness.timeout = 200
        for second, name in enumerate(("rgb8 and 16UC1", "an unorganized cloud"), start=1):
            _, depth, info, *_ = map(convert_to_rclpy, camera_forms.forms(second * 10**9)[name])
            messages = CameraMessages(None, depth, depth_info=None if "cloud" in name else info)
            harness.connect_camera(messages)
            assert_part_is_detected(harness, messages._replace(color=depth))
