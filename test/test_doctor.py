"""`waldo doctor`."""

from dataclasses import replace

import camera_forms
import numpy as np
import pytest
from bags import PERIOD, START, create_bag_entries, write_bag
from conftest import require_shared_path, run_waldo_in_process, save_frame_files
from PIL import Image

from waldo_ros.io.bop import list_images


def get_failed_checks(result):
    lines = [line for line in result.stdout.splitlines() if line.startswith("FIX")]
    assert result.returncode == (3 if lines else 0), result.stderr
    return "\n".join(lines)


def test_valid_mesh_and_frame_pass_every_check(scene, estimator, tmp_path):
    result = run_waldo_in_process(
        "doctor", "--mesh", scene.meshes[3], *save_frame_files(scene.frame, tmp_path), "--out", tmp_path
    )
    assert get_failed_checks(result) == ""
    assert "taking its units as mm" in result.stdout
    assert "casting: 1 found" in result.stdout
    assert np.array(Image.open(tmp_path / "mesh-casting.png")).std() > 20


def test_symmetries_file_is_applied(parts, tmp_path):
    (path := tmp_path / "symmetries.yaml").write_text("casting: [{axis: [1, 0, 0], order: 3}]")
    result = run_waldo_in_process(
        "doctor", "--mesh", parts["casting"], "--out", tmp_path, "--set", f"symmetries={path}"
    )
    assert get_failed_checks(result) == ""
    assert "symmetric in 3 orientations" in result.stdout


def test_missing_model_is_reported(tmp_path):
    assert "backbone" in get_failed_checks(run_waldo_in_process("doctor", "--set", f"backbone={tmp_path}"))


def test_missing_texture_and_empty_mesh_are_reported(scene, tmp_path):
    (tmp_path / "carton.ply").write_bytes(scene.meshes[0].read_bytes())
    (tmp_path / "empty.stl").touch()
    failed_checks = get_failed_checks(run_waldo_in_process("doctor", "--mesh", tmp_path, "--out", tmp_path))
    assert "carton.png is missing" in failed_checks
    assert "empty.stl: it cannot be used" in failed_checks


@pytest.mark.parametrize(("scale", "words"), [(1.25, "about 1.25 times its size"), (4, "steps of 0.25 mm")])
def test_scale_error_is_estimated(parts, tmp_path, scale, words):
    frame = camera_forms.scene()[0]
    files = save_frame_files(replace(frame, depth=frame.depth * scale), tmp_path)
    result = run_waldo_in_process("doctor", "--mesh", parts["casting"], *files, "--out", tmp_path, "--preset", "fast")
    assert words in get_failed_checks(result)


@pytest.mark.parametrize("source", ["generated", "real"])
def test_misaligned_depth_is_reported(scene, tmp_path, source):
    frame = scene.frame if source == "generated" else list_images(require_shared_path("data/lm"))[0].read_frame()
    assert (
        get_failed_checks(run_waldo_in_process("doctor", *save_frame_files(frame, tmp_path), "--out", tmp_path)) == ""
    )
    files = save_frame_files(replace(frame, depth=np.roll(frame.depth, 14, axis=1)), tmp_path)
    assert "alignment" in get_failed_checks(run_waldo_in_process("doctor", *files, "--out", tmp_path))


@pytest.mark.parametrize(("lag", "expected_failure"), [(0, ""), (10**9, "stamps")])
def test_bag_stamps_are_checked(scene, tmp_path, lag, expected_failure):
    entries = []
    for stamp in range(START, START + 3 * PERIOD, PERIOD):
        messages, delayed = (
            camera_forms.create_camera_messages(scene.frame, time_ns) for time_ns in (stamp, stamp + lag)
        )
        entries += create_bag_entries(messages._replace(depth=delayed.depth), stamp)
    result = run_waldo_in_process("doctor", "--bag", write_bag(tmp_path / "bag", entries), "--out", tmp_path)
    assert get_failed_checks(result)[5:11] == expected_failure
    assert "/cam/depth/image_raw" in result.stdout


def test_a_users_image_is_not_replaced_by_a_mesh_preview(parts, tmp_path):
    options, path = ("doctor", "--mesh", parts["box"], "--out", tmp_path), tmp_path / "mesh-box.png"
    assert [run_waldo_in_process(*options).returncode for _ in range(2)] == [0, 0]
    Image.new("RGB", (64, 48)).save(path)
    content = path.read_bytes()
    assert "would overwrite" in run_waldo_in_process(*options).stderr
    assert path.read_bytes() == content
