"""The cause that is named for a miss, through the library and the command."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from conftest import require_shared_path, run_waldo_in_process, save_frame_files
from PIL import Image

from waldo_ros import Cause, Estimator
from waldo_ros.diagnosis.alignment import Alignment, measure_alignment
from waldo_ros.io.bop import list_images
from waldo_ros.io.mesh_export import write_ply
from waldo_ros.io.mesh_files import read_mesh
from waldo_ros.synthetic.faulty_frames import generate_faulty_frame, generate_mug


@pytest.mark.parametrize(
    ("name", "cause", "seed", "words"),
    [
        ("casting", Cause.NOT_IN_VIEW, 11, "no tested change"),
        ("casting", Cause.WRONG_SCALE, 11, "times its size"),
        ("casting", Cause.WRONG_DEPTH_UNIT, 11, "--depth-scale 0.000"),
        ("casting", Cause.WRONG_RESOLUTION, 12, "another resolution"),
        ("casting", Cause.MISALIGNED_DEPTH, 11, "not aligned"),
        ("carton", Cause.WRONG_TEXTURE, 11, "the shape fits and the texture does not"),
    ],
)
def test_true_cause_is_named(scene, estimator, name, cause, seed, words):
    mesh = read_mesh(next(path for path in scene.meshes if path.stem == name))[0]
    single_estimator = Estimator.from_models({name: estimator.objects[name]}, estimator.config)
    detections, (diagnosis,) = single_estimator.diagnose(generate_faulty_frame(mesh, cause, seed))
    assert (detections, diagnosis.object, diagnosis.cause) == ([], name, cause)
    assert words in str(diagnosis)
    assert ("check the scale" in str(diagnosis)) == (cause == Cause.WRONG_SCALE)


def test_hidden_handle_is_an_ambiguous_rotation(tmp_path):
    write_ply(tmp_path / "mug.ply", mesh := generate_mug(np.random.default_rng(0)))
    (diagnosis,) = Estimator(tmp_path / "mug.ply").diagnose(generate_faulty_frame(mesh, Cause.AMBIGUOUS_ROTATION, 0))[1]
    assert diagnosis.cause == Cause.AMBIGUOUS_ROTATION


def test_pose_under_the_threshold_is_drawn_with_its_evidence(scene, estimator, tmp_path):
    depth, (rows, columns) = scene.frame.depth.copy(), np.nonzero(scene.ground_truths["casting"].mask)
    depth[rows.min() : rows.max(), columns.min() : int(np.quantile(columns, 0.3))] = 0
    options = "estimate", "--mesh", scene.meshes[3], "--out", tmp_path
    files = save_frame_files(replace(scene.frame, depth=depth), tmp_path)
    result = run_waldo_in_process(*options, *files, "--set", "min_confidence=0.999")
    assert json.loads((tmp_path / "poses.json").read_text()) == []
    assert re.search(r"casting: its best pose has a confidence of 0\.\d\d \(.*\d\d% of it has no depth", result.stderr)
    assert "scale" not in result.stderr
    red, green, blue = np.moveaxis(np.array(Image.open(tmp_path / "misses.png"), int)[:, 320:], 2, 0)
    assert np.sum(green > np.maximum(red, blue) + 50) > np.sum(np.minimum(red, green) > blue + 100) > 1000
    run_waldo_in_process(*options, *save_frame_files(scene.frame, tmp_path))
    assert not (tmp_path / "misses.png").exists()


def test_a_stream_logs_each_miss_once_and_advises_nothing_untested(scene, estimator, caplog):
    single_estimator = Estimator.from_models({"casting": estimator.objects["casting"]}, estimator.config)
    frame = generate_faulty_frame(read_mesh(scene.meshes[3])[0], Cause.NOT_IN_VIEW, 11)
    with caplog.at_level("INFO", "waldo_ros"):
        assert [single_estimator.estimate(frame) for _ in range(2)] == [[], []]
    assert caplog.text.count("casting: nothing") == 1
    assert "check the scale" not in caplog.text


def test_poses_from_unaligned_depth_come_with_a_warning(scene, estimator, caplog):
    for shift, is_expected in ((0, False), (16, True)):
        single_estimator = Estimator.from_models({"casting": estimator.objects["casting"]}, estimator.config)
        assert single_estimator.estimate(Alignment(1, (shift, 0), 0, 0).warp_depth(scene.frame))
        assert ("depth is not aligned" in caplog.text) == is_expected


@pytest.mark.parametrize(("zoom", "shift"), [(1, (30, 0)), (0.64, (-15, 4)), (1.1, (0, -20))])
def test_zoom_and_shift_of_unaligned_depth_are_measured(scene, zoom, shift):
    alignment = measure_alignment(Alignment(zoom, shift, 0, 0).warp_depth(scene.frame))
    assert alignment.is_misaligned
    assert alignment.zoom == pytest.approx(1 / zoom, rel=0.03)
    assert alignment.shift == pytest.approx(np.divide(shift, -zoom), abs=5)


@pytest.mark.parametrize(("name", "stride"), [("lm", 4), ("hope", 4), ("mustard", 40)])
def test_aligned_real_frames_are_not_flagged(name, stride):
    images = list_images(require_shared_path(f"data/{name}"))[::stride]
    assert not any(measure_alignment(image.read_frame()).is_misaligned for image in images)
