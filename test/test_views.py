"""Several views of one scene, through the library, the command and the node."""

import json
from contextlib import closing

import numpy as np
import pytest
import yaml
from conftest import assert_pose_near, assert_rejected, run_waldo_in_process, save_frame_files
from scipy.spatial.transform import Rotation
from table_top import SMALL_IMAGE_SIZE, create_touching_castings, place_on_table

from waldo_ros import Estimator, MultiCameraTracker, estimate_views, load_config
from waldo_ros.geometry.transforms import (
    apply_motion,
    fit_rigid_transform,
    make_transform,
    make_translation,
    transform_points,
)
from waldo_ros.io.mesh_export import write_ply
from waldo_ros.synthetic.faulty_frames import generate_mug
from waldo_ros.synthetic.sequences import SequenceRenderer, add_temporal_noise, make_table_camera_pose

LEFT, RIGHT = (-0.25, -0.38, 0.45), (0.3, -0.32, 0.45)
SMALL_ERROR = np.array([0.002, -0.001, 0.001, 0.004, 0, -0.003])
PART = place_on_table("casting", 0.02, 0)


@pytest.fixture(scope="module")
def casting_estimator(parts, cache):
    return Estimator([parts["casting"]], load_config("fast"))


def render_view(objects, position, error=(0,) * 6, size=SMALL_IMAGE_SIZE):
    renderer = SequenceRenderer(7, size)
    renderer.world_from_camera = make_table_camera_pose(position)
    return renderer.render_frame(objects)[0], apply_motion(renderer.world_from_camera, np.array(error, float))


def assert_one_pose_each(poses, objects):
    assert len(poses) == len(objects)
    for _, truth in objects:
        assert_pose_near(min(poses, key=lambda pose: np.linalg.norm(pose[:3, 3] - truth[:3, 3])), truth)


@pytest.mark.parametrize("seed", range(5))
def test_rigid_fit_recovers_a_transform_of_planar_points(seed):
    rng = np.random.default_rng(seed)
    expected = make_transform(Rotation.random(random_state=seed).as_matrix(), rng.normal(size=3))
    points = rng.normal(size=(6, 3)) * (1, 1, 0)
    assert np.allclose(fit_rigid_transform(points, transform_points(expected, points)), expected)


def test_one_view_gives_the_estimators_own_result(casting_estimator):
    frame, pose = render_view([PART], LEFT)
    (expected,), (fused,) = casting_estimator.estimate(frame), estimate_views(casting_estimator, [(frame, pose)])
    assert np.allclose(fused.camera_from_object, pose @ expected.camera_from_object, atol=1e-6)
    assert (fused.confidence, fused.presence) == pytest.approx((expected.confidence, expected.presence))
    assert np.trace(fused.covariance) == pytest.approx(np.trace(expected.covariance), rel=1e-3)


def test_view_that_sees_the_handle_settles_the_mug(tmp_path):
    write_ply(tmp_path / "mug.ply", mug := generate_mug(np.random.default_rng(0)))
    estimator, truth = Estimator(tmp_path / "mug.ply"), make_translation((0, 0, -mug.vertices[:, 2].min()))
    front, side = (render_view([(mug, truth)], position) for position in ((0, -0.5, 0.25), (0.45, 0.1, 0.35)))
    assert estimator.estimate(front[0]) == []
    (detection,) = estimate_views(estimator, [front, side])
    assert_pose_near(detection.camera_from_object, truth, 6, 8)
    assert detection.hypotheses[0].weight > 0.9


def test_node_fuses_the_single_shots_of_a_wrist_camera(tmp_path):
    pytest.importorskip("rclpy", reason="needs ROS 2; `make test` sets it up")
    from waldo_ros.ros.harness import start_node
    from waldo_ros.streams.transforms import decode_pose

    write_ply(tmp_path / "mug.ply", mug := generate_mug(np.random.default_rng(0)))
    truth, results = make_translation((0, 0, -mug.vertices[:, 2].min())), []
    front, side = (render_view([(mug, truth)], position) for position in ((0, -0.5, 0.25), (0.45, 0.1, 0.35)))
    parameters = {"single_shot": True, "fused_shots": 2, "target_frame": "world"}
    with start_node(meshes=str(tmp_path / "mug.ply"), **parameters) as harness:
        harness.connect_camera(harness.create_messages(front[0]))
        for name, (_, pose) in {"front": front, "side": side}.items():
            harness.publish_static_transform("world", name, pose)
        for name, (frame, _) in (("side", side), ("front", front), ("front", front)):
            messages = harness.create_messages(frame)
            messages.color.header.frame_id = name  # the three messages share their header
            results.append(harness.publish_and_wait(messages, period=60)[0])
    # The handle is hidden from the front, so the mug is reported for as long as the shot from the side counts.
    assert [[instance.child_frame_id for instance in result.objects] for result in results] == [
        ["mug_0"],
        ["mug_0"],
        [],
    ]
    assert_pose_near(decode_pose(results[1].objects[0].pose), truth, 6, 8)


def test_pose_that_another_view_sees_through_is_not_reported(casting_estimator):
    assert estimate_views(casting_estimator, [render_view([PART], LEFT), render_view([], RIGHT)]) == []


def test_large_calibration_error_is_reported_and_gives_no_duplicates(casting_estimator, caplog):
    objects = [place_on_table("casting", -0.09, 0), place_on_table("casting", 0.09, 0.03, 110)]
    views = [render_view(objects, LEFT), render_view(objects, RIGHT, (0.04, 0, 0, 0, 0, 0))]
    detections = estimate_views(casting_estimator, views)
    assert_one_pose_each([detection.camera_from_object for detection in detections], objects)
    assert "view 2 is 4" in caplog.text or "view 2 is 39" in caplog.text
    assert all(detection.covariance[0, 0] > 0.035**2 for detection in detections)


def test_command_fuses_the_listed_views(parts, tmp_path):
    objects, entries = create_touching_castings(4, 2), []
    for name, position, error in (("left", LEFT, -SMALL_ERROR), ("right", RIGHT, SMALL_ERROR)):
        frame, pose = render_view(objects, position, error)
        (tmp_path / name).mkdir()
        save_frame_files(frame, tmp_path / name)
        files = {"rgb": f"{name}/rgb.png", "depth": f"{name}/depth.png", "camera": f"{name}/camera.yaml"}
        entries.append(files | {"world_from_camera": pose.tolist()})
    (tmp_path / "views.yaml").write_text(yaml.safe_dump(entries))
    arguments = "estimate-views", tmp_path / "views.yaml", "--mesh", parts["casting"], "--out", tmp_path / "out"
    assert "check its pose" not in run_waldo_in_process(*arguments).stderr
    detections = json.loads((tmp_path / "out" / "poses.json").read_text())
    assert_one_pose_each([np.array(detection["camera_from_object"]) for detection in detections], objects)
    assert (tmp_path / "out" / "overlay-2.png").exists()
    del entries[1]["world_from_camera"]
    (tmp_path / "views.yaml").write_text(yaml.safe_dump(entries))
    assert_rejected(run_waldo_in_process(*arguments), "needs world_from_camera")


def test_ids_are_shared_and_outlive_the_camera_that_gave_them(casting_estimator):
    objects, rng = create_touching_castings(4, 2), np.random.default_rng(0)
    phases = [("left", objects), ("left right", objects), ("right", objects), ("right", objects[1:])]
    cameras, results, seconds = {"left": (LEFT, -SMALL_ERROR), "right": (RIGHT, SMALL_ERROR)}, [], 0.0
    with closing(MultiCameraTracker(casting_estimator, 4)) as tracker:
        for names, present in phases:
            views = {name: render_view(present, *cameras[name]) for name in names.split()}
            for _ in range(10):
                seconds += 0.1
                for name, (frame, pose) in views.items():
                    result = tracker.track(name, add_temporal_noise(frame, rng), seconds, pose)
            results.append(result)
        assert "left" in tracker.get_camera_warning()
    first_poses = {instance.id: instance.world_from_object for instance in results[0].objects}
    for result, (_, present) in zip(results, phases, strict=True):
        assert_one_pose_each([instance.world_from_object for instance in result.objects], present)
        for instance in result.objects:
            assert_pose_near(instance.world_from_object, first_poses[instance.id], 12)
    assert [[instance.state.name for instance in result.lost] for result in results] == [[], [], [], ["GONE"]]


def test_node_fuses_two_cameras_and_goes_on_when_one_dies(parts, tmp_path):
    pytest.importorskip("rclpy", reason="needs ROS 2; `make test` sets it up")
    from diagnostic_msgs.msg import DiagnosticArray

    from waldo_ros.ros.client import Client
    from waldo_ros.ros.harness import start_node
    from waldo_ros.streams.transforms import decode_pose

    objects, rng = [PART, place_on_table("box", -0.15, 0.02)], np.random.default_rng(0)
    views = {"left": render_view(objects, LEFT, -SMALL_ERROR), "right": render_view(objects, RIGHT, SMALL_ERROR)}
    parameters = {"preset": "fast", "cameras": [*views], "target_frame": "world"}
    with start_node(meshes=str(parts["casting"]), **parameters) as harness, closing(Client()) as client:
        harness.timeout, publishers, statuses = 70, {}, []
        harness.create_subscription(DiagnosticArray, "/diagnostics", lambda item: statuses.extend(item.status), 10)
        for name, (frame, pose) in views.items():
            harness.publish_static_transform("world", name, pose)
            topics = zip(
                ("color/image", "depth/image", "color/camera_info"), harness.create_messages(frame), strict=False
            )
            publishers[name] = [harness.create_publisher(type(item), f"{name}/{topic}", 2) for topic, item in topics]

        def stream_until(condition, *names):
            def publish_frames():
                for name in names:
                    messages = harness.create_messages(add_temporal_noise(views[name][0], rng))
                    messages.color.header.frame_id = name  # the three messages share their header
                    for publisher, message in zip(publishers[name], messages, strict=False):
                        publisher.publish(message)

            statuses.clear()
            harness.wait_until(condition, publish_frames, 0.15)

        stream_until(lambda: statuses and statuses[-1].level == b"\0" and harness.results[-1].objects, *views)
        stream_until(lambda: statuses and "nothing arrives on /left/" in statuses[-1].message, "right")
        harness.results.clear()
        stream_until(lambda: len(harness.results) > 3, "right")
        (instance,) = harness.results[-1].objects
        assert (instance.child_frame_id, harness.results[-1].header.frame_id) == ("casting_0", "world")
        assert_pose_near(decode_pose(instance.pose), PART[1], 8)
        assert {transform.child_frame_id for transform in harness.transforms} - {*views} == {"casting_0"}
        assert len(client.rank_grasps("casting_0", [np.eye(4)])) == 1

        frame, world_from_camera = views["right"]
        corners = transform_points(np.linalg.inv(world_from_camera) @ objects[1][1], objects[1][0].vertices)
        pixels = frame.camera.project(corners)
        client.scan_object(tmp_path / "block.ply", [*pixels.min(axis=0), *pixels.max(axis=0)])
        stream_until(lambda: "block_0" in [item.child_frame_id for item in harness.results[-1].objects], "right")
        assert "Traceback" not in harness.read_log()
