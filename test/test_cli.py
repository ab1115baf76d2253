import json

import numpy as np
import pytest
from conftest import assert_pose_near, assert_rejected, run_waldo_in_process
from PIL import Image

from waldo_ros.demo import write_demo_scene


@pytest.fixture
def options(scene, estimator, tmp_path):
    Image.fromarray(scene.frame.rgb).save(tmp_path / "rgb.png")
    Image.fromarray(np.rint(scene.frame.depth * 1000).astype(np.uint16)).save(tmp_path / "depth.png")
    np.savetxt(tmp_path / "camera.yaml", scene.frame.camera.matrix)
    files = {"--rgb": "rgb.png", "--depth": "depth.png", "--camera": "camera.yaml", "--out": "out"}
    return {"--mesh": scene.meshes[0], **{option: tmp_path / name for option, name in files.items()}}


def run_estimate(options, *arguments):
    return run_waldo_in_process("estimate", *(argument for pair in options.items() for argument in pair), *arguments)


def test_estimate_writes_poses_and_an_overlay(scene, options):
    result = run_estimate(options, "--mesh", scene.meshes[3])
    assert result.returncode == 0, result.stderr
    poses = json.loads((options["--out"] / "poses.json").read_text())
    assert sorted(pose["object"] for pose in poses) == ["carton", "casting"]
    assert poses[0]["confidence"] >= poses[1]["confidence"]
    changed = (np.array(Image.open(options["--out"] / "overlay.png")) != scene.frame.rgb).any(axis=2)
    for pose in poses:
        assert_pose_near(pose["camera_from_object"], scene.ground_truths[pose["object"]].camera_from_object)
        assert 0 < pose["visible_fraction"] <= 1
        assert changed[scene.ground_truths[pose["object"]].mask].mean() > 0.9


def test_frame_without_depth_yields_no_poses_and_a_warning(options):
    Image.fromarray(np.zeros((480, 640), np.uint16)).save(options["--depth"])
    result = run_estimate(options)
    assert result.returncode == 0
    assert "no valid depth" in result.stderr
    assert json.loads((options["--out"] / "poses.json").read_text()) == []


@pytest.mark.parametrize("damage", ["missing", "truncated"])
@pytest.mark.parametrize("option", ["--mesh", "--rgb", "--depth", "--camera"])
def test_missing_or_truncated_file_is_named_in_the_error(options, tmp_path, option, damage):
    invalid_path = tmp_path / f"broken{options[option].suffix}"
    if damage == "truncated":
        content = options[option].read_bytes()
        invalid_path.write_bytes(content[: len(content) // 2])
    assert_rejected(run_estimate(options | {option: invalid_path}), invalid_path.name)
    assert not options["--out"].exists()


def test_images_of_different_sizes_are_rejected(options):
    Image.open(options["--rgb"]).resize((320, 240)).save(options["--rgb"])
    assert_rejected(run_estimate(options), "320x240", "640x480")


def test_intrinsics_for_another_image_size_are_rejected(options):
    options["--camera"].write_text("1390 0 960 0 1390 540 0 0 1")
    assert_rejected(run_estimate(options), "another size")


def test_all_zero_intrinsics_are_rejected(options):
    np.savetxt(options["--camera"], np.zeros((3, 3)))
    assert_rejected(run_estimate(options), "all zero")


@pytest.mark.parametrize("name", ["poses.json", "overlay.png"])
def test_estimate_does_not_overwrite_a_user_file(options, name):
    options["--out"].mkdir()
    (path := options["--out"] / name).write_bytes(content := options["--rgb"].read_bytes())
    assert_rejected(run_estimate(options), "would overwrite", name)
    assert path.read_bytes() == content


@pytest.mark.parametrize("name", ["depth.png", "overlay.png", "meshes/can.png", "meshes/bracket.stl"])
def test_demo_writes_beside_user_files_and_reuses_its_own(tmp_path, name):
    (tmp_path / "meshes").mkdir()
    (tmp_path / name).write_text("mine")
    for _ in range(2):
        scene, directory = write_demo_scene(tmp_path)
        assert directory == tmp_path / "demo-1" and all(path.is_file() for path in scene.meshes)
    assert (tmp_path / name).read_text() == "mine"
