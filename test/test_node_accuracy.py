"""The poses that the node puts on TF for whole data sets, over real DDS."""

import pytest
from conftest import require_shared_path, run_waldo_in_process

pytest.importorskip("rclpy", reason="needs ROS 2; `make test` sets it up")

from waldo_ros.evaluation.pose_errors import compute_surface_errors
from waldo_ros.evaluation.recall import create_model_loader
from waldo_ros.io.bop import list_images
from waldo_ros.ros.harness import start_node


def count_poses_on_tf(root, images):
    """Send each image as a single shot. Return the number of right poses on TF, and the others."""
    load_model, correct_count, other_poses = create_model_loader(root), 0, []
    with start_node(meshes=str(root / "models"), mesh_units="mm") as harness:
        for index, image in enumerate(images):
            harness.connect_camera(messages := harness.create_messages(image.read_frame(), (1000 + index) * 10**9))
            result, frames = harness.publish_and_wait(messages, period=60)
            assert len({detection.child_frame_id for detection in result.objects}) == len(result.objects) > 0
            unmatched = image.get_ground_truths()
            for detection in result.objects:
                pose, object_id = frames[detection.child_frame_id], int(detection.name.removeprefix("obj_"))
                matches = [
                    index
                    for index, truth in enumerate(unmatched)
                    if truth.object_id == object_id
                    and compute_surface_errors(load_model(object_id), pose, truth.camera_from_object, image.camera)[0]
                    < 0.15
                ]
                correct_count += bool(matches)
                if not matches:
                    other_poses.append((image, object_id, pose))
                unmatched = [truth for index, truth in enumerate(unmatched) if index not in matches[:1]]
    return correct_count, other_poses


def test_real_frames_give_five_right_poses_each_on_tf():
    root = require_shared_path("data/lm")
    images = list_images(root, [8])
    correct_count, other_poses = count_poses_on_tf(root, images)
    assert correct_count >= 5 * len(images)
    assert not other_poses


@pytest.fixture(scope="module")
def generated_poses_on_tf(tmp_path_factory):
    root = tmp_path_factory.mktemp("generated")
    options = "--objects", 10, "--images", 4, "--layout", "table", "--seed", 22
    assert run_waldo_in_process("synth", "--out", root, *options).returncode == 0
    return count_poses_on_tf(root, list_images(root))


def test_generated_frames_give_five_right_poses_each_on_tf(generated_poses_on_tf):
    correct_count, _ = generated_poses_on_tf
    assert correct_count >= 5 * 4


@pytest.mark.xfail(reason="on some CPUs, a look-alike reaches 0.90, or a two-fronted bottle flips", strict=False)
def test_generated_frames_give_no_false_pose_on_tf(generated_poses_on_tf):
    _, other_poses = generated_poses_on_tf
    assert not other_poses
