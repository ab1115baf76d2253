import json
import subprocess
import sys

import numpy as np
import pytest
import trimesh
from conftest import assert_rejected, require_shared_path, run_waldo_in_process
from PIL import Image
from scipy.spatial.transform import Rotation

from waldo_ros import load_config
from waldo_ros.evaluation.box_detection import convert_to_coco_boxes
from waldo_ros.evaluation.box_scores import clip_boxes, score_boxes
from waldo_ros.evaluation.precision import score_detections
from waldo_ros.evaluation.recall import create_model_loader
from waldo_ros.geometry.transforms import compute_motion, make_transform, make_translation
from waldo_ros.io.bop import Result, list_images, read_results, write_results
from waldo_ros.kernels.features import FEATURE_NAMES
from waldo_ros.training.networks import compute_logits
from waldo_ros.verification.scorers import SHIPPED_SCORERS, Scorers


def score(*arguments):
    result = run_waldo_in_process("bop", "score", *arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def write_ground_truths(root, path, change):
    images = list_images(root)
    rows = [
        Result(image.scene, image.id, truth.object_id, truth.visible_fraction, change(truth), 1.0)
        for image in images
        for truth in image.get_ground_truths()
    ]
    write_results(path, rows)
    return path


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    root = tmp_path_factory.mktemp("generated")
    assert run_waldo_in_process("synth", "--out", root, "--objects", 4, "--images", 4).returncode == 0
    return root


def test_true_poses_score_one_and_far_ones_zero(generated, tmp_path):
    exact = score(generated, write_ground_truths(generated, tmp_path / "a.csv", lambda truth: truth.camera_from_object))
    assert exact["ar"] == exact["uar"] == exact["ar_vsd"] == 1
    far = write_ground_truths(
        generated, tmp_path / "b.csv", lambda truth: make_translation((0, 5, 0)) @ truth.camera_from_object
    )
    assert score(generated, far)["ar"] == 0


def test_a_duplicate_costs_precision_and_a_miss_costs_recall(generated, tmp_path):
    rows = read_results(write_ground_truths(generated, tmp_path / "a.csv", lambda truth: truth.camera_from_object))
    in_view = [row for row in rows if row.score >= 0.5]
    write_results(tmp_path / "b.csv", [*in_view[1:], in_view[1]])
    figures = score(generated, tmp_path / "b.csv")
    assert figures["reported"] == len(in_view)
    assert figures["precision"] == figures["half_visible_found"] == pytest.approx(1 - 1 / len(in_view), abs=1e-4)


def test_detection_ap_falls_with_false_poses_only_if_they_outrank_right_ones(generated, tmp_path):
    rows = read_results(write_ground_truths(generated, tmp_path / "a.csv", lambda truth: truth.camera_from_object))
    images, models = list_images(generated), create_model_loader(generated)

    def add_false_poses(score):
        ghosts = [
            row._replace(score=score, camera_from_object=make_translation((0, 5, 1)))
            for row in rows
            if row.score >= 0.1
        ]
        return score_detections(images, models, rows + ghosts)["detection_ap"]

    assert add_false_poses(0.01) == 1
    assert add_false_poses(2) == pytest.approx(0.5)


def test_boxes_are_scored_by_overlap_and_by_decile(generated):
    images = list_images(generated)

    def score_shifted_boxes(width, keep=lambda truth: True):
        coco_boxes = []
        for image in images:
            boxes = clip_boxes(image.get_ground_truth_boxes(), image.size) * (1, 1, width, 1)
            shown = [
                (str(t.object_id), 1, box)
                for t, box in zip(image.get_ground_truths(), boxes.tolist(), strict=True)
                if keep(t)
            ]
            coco_boxes += convert_to_coco_boxes(shown, image, 1)
        return score_boxes(images, coco_boxes)

    assert score_shifted_boxes(1) == {"ap": 1, "ar": 1, "mapd": 1, "mard": 1}
    assert score_shifted_boxes(0.72)["ar"] == 0.5
    deciles = {min(int(10 * truth.visible_fraction), 9) for image in images for truth in image.get_ground_truths()} - {
        0
    }
    only_clear = score_shifted_boxes(1, lambda truth: truth.visible_fraction >= 0.9)
    assert only_clear["mard"] == pytest.approx(1 / len(deciles), abs=1e-4)
    assert only_clear["ar"] > only_clear["mard"]


def test_detect_gives_whole_boxes_from_the_poses(generated, tmp_path):
    result = run_waldo_in_process("bop", "detect", generated, "--out", tmp_path / "detections.json", "--preset", "fast")
    assert result.returncode == 0, result.stderr
    first = json.loads((tmp_path / "detections.json").read_text())[0]
    assert first.keys() == {"scene_id", "image_id", "category_id", "score", "bbox", "time"}
    assert score(generated, tmp_path / "detections.json")["ap"] > 0.5
    (tmp_path / "detections.json").write_text(json.dumps([first | {"bbox": [1, 2]}]))
    assert_rejected(run_waldo_in_process("bop", "score", generated, tmp_path / "detections.json"), "bbox")


def test_without_counts_only_confident_poses_are_reported(generated, tmp_path):
    assert (
        run_waldo_in_process(
            "bop", "run", generated, "--out", tmp_path / "results.csv", "--no-counts", "--preset=fast"
        ).returncode
        == 0
    )
    assert min(row.score for row in read_results(tmp_path / "results.csv")) >= load_config().min_confidence
    assert score(generated, tmp_path / "results.csv")["precision"] > 0.8


def test_track_needs_no_first_pose(tmp_path):
    root = require_shared_path("data/mustard")
    result = run_waldo_in_process(
        "bop", "track", root, "--out", tmp_path / "results.csv", "--every", 5, "--search-frames", 100
    )
    assert result.returncode == 0, result.stderr
    truths = {image.id: image.get_ground_truths()[0].camera_from_object for image in list_images(root)[::5]}
    rows = read_results(tmp_path / "results.csv")
    errors = np.array([compute_motion(row.camera_from_object, truths[row.image]) for row in rows]).reshape(-1, 2, 3)
    assert np.all(np.linalg.norm(errors, axis=-1) < (0.015, np.radians(10)), axis=1).sum() >= 0.9 * len(truths)


def test_listed_symmetries_follow_a_mesh_whose_origin_is_off_center(tmp_path):
    (tmp_path / "in").mkdir()
    trimesh.creation.box((90, 40, 60)).apply_translation((30, 0, 5)).export(tmp_path / "in" / "obj_000007.ply")
    rotation = make_transform(np.diag([-1, -1, 1]), (60, 0, 0))
    (tmp_path / "in" / "models_info.json").write_text(
        json.dumps({7: {"symmetries_discrete": [rotation.ravel().tolist()]}})
    )
    root = tmp_path / "out"
    made = run_waldo_in_process(
        "synth", "--meshes", tmp_path / "in", "--no-mixed", "--layout", "bin", "--images", 1, "--out", root
    )
    assert made.returncode == 0, made.stderr
    for flip, recall in [((-1, -1, 1, 1), 1), ((1, -1, -1, 1), 0)]:
        results = write_ground_truths(
            root, tmp_path / "a.csv", lambda truth, flip=flip: truth.camera_from_object * flip
        )
        assert score(root, results)["ar_mssd"] == recall


def test_uar_weighs_deciles_not_instances(generated, tmp_path):
    def get_visible_pose(truth):
        return make_translation((0, 0 if truth.visible_fraction >= 0.9 else 5, 0)) @ truth.camera_from_object

    results, plot = write_ground_truths(generated, tmp_path / "results.csv", get_visible_pose), tmp_path / "recall.png"
    figures = score(generated, results, "--risk-weights", "0,0,0,0,0,0,0,0,1", "--plot", plot)
    assert figures["uar"] == pytest.approx(1 / len(figures["by_decile"]), abs=1e-4)
    in_full_view = sum(
        truth.visible_fraction >= 0.9 for image in list_images(generated) for truth in image.get_ground_truths()
    )
    assert figures["ar"] == pytest.approx(in_full_view / figures["instances"], abs=1e-4)
    assert figures["uar"] != figures["ar"] < figures["risk_weighted_uar"] == 1
    assert np.ptp(np.array(Image.open(plot))) > 0


@pytest.mark.parametrize("masks", [[], ["--true-masks"]])
def test_run_then_score(generated, tmp_path, masks):
    results, pool = tmp_path / "results.csv", tmp_path / "candidates.csv"
    run = run_waldo_in_process(
        "bop", "run", generated, "--out", results, "--candidates", pool, "--scenes", 1, 1, *masks
    )
    assert run.returncode == 0, run.stderr
    figures = score(generated, results, "--candidates", pool)
    assert figures["ar"] > 0.6
    assert all(row["targets"] >= row["offered"] >= row["chosen"] for row in figures["right_poses"].values())
    assert len(read_results(pool)) > len(read_results(results))


def test_fitted_scorers_prefer_poses_that_agree_with_depth(generated, parts, tmp_path):
    options = (
        "--meshes",
        parts["box"].parent,
        "--images",
        8,
        "--sequences",
        1,
        "--cache",
        tmp_path,
        "--set=hypotheses=0",
    )
    assert run_waldo_in_process("fit-judges", generated, "--out", tmp_path / "judges.json", *options).returncode == 0
    assert [len(list_images(tmp_path / name)) for name in ("settled-4-0", "scans-3-0", "shapes-1-0")] == [4, 3, 1]
    scorers = Scorers.read(tmp_path / "judges.json")
    assert not np.allclose(scorers.track_confidence.drift, Scorers.read().track_confidence.drift)
    scorer = scorers.screening
    favorable, unfavorable = np.tile((scorer.low + scorer.high) / 2, (2, 1))
    for name, sign in [
        ("inlier_fraction", 1),
        ("free_space_ratio", -1),
        ("depth_residual", -1),
        ("chroma_correlation", 1),
    ]:
        favorable[FEATURE_NAMES.index(name)], unfavorable[FEATURE_NAMES.index(name)] = 9 + 90 * sign, 9 - 90 * sign
    unfavorable[FEATURE_NAMES.index("inlier_fraction")] = 0.1
    favorable_logit, unfavorable_logit = compute_logits(scorer, np.stack([favorable, unfavorable]))
    assert favorable_logit > unfavorable_logit + 2
    assert_rejected(run_waldo_in_process("fit-judges", "--out", tmp_path / "judges.json"), "--meshes")


def test_scorers_for_depth_holes_are_fitted_without_changing_the_others(parts, tmp_path):
    command = "fit-judges", "--out", tmp_path / "judges.json", "--images", 0, "--hole-images"
    assert_rejected(run_waldo_in_process(*command, 12), "--meshes")
    options = "--meshes", parts["box"].parent, "--set=hypotheses=0", "--set=pair_references=0", "--set=max_patches=200"
    assert_rejected(run_waldo_in_process(*command, 3, *options), "at least 8")
    assert run_waldo_in_process(*command, 12, *options).returncode == 0
    fitted, shipped = Scorers.read(tmp_path / "judges.json"), Scorers.read()
    assert np.array_equal(fitted.final.hidden, shipped.final.hidden)
    assert not np.allclose(fitted.holes.final.hidden, shipped.holes.final.hidden)
    scorer, column = fitted.holes.screening, FEATURE_NAMES.index("hole_edge_fraction")
    features = np.tile((scorer.low + scorer.high) / 2, (2, 1))
    features[:, column] = 1, 0
    aligned_logit, misaligned_logit = compute_logits(scorer, features)
    assert aligned_logit > misaligned_logit


def test_the_shipped_scorers_were_fitted_on_the_current_features():
    assert json.loads(SHIPPED_SCORERS.read_text())["evidence"] == list(FEATURE_NAMES)


def test_invalid_input_is_rejected(generated, tmp_path):
    (tmp_path / "results.csv").write_text("scene_id,im_id,obj_id,score,R,t,time\n1,0,1,0.5,1 0 0,0 0 1,-1\n")
    assert_rejected(run_waldo_in_process("bop", "score", generated, tmp_path / "results.csv"), "line 2")
    assert_rejected(
        run_waldo_in_process("bop", "run", tmp_path, "--out", tmp_path / "out.csv"), "test_targets_bop19.json"
    )
    assert_rejected(
        run_waldo_in_process("bop", "run", generated, "--out", tmp_path / "out.csv", "--scenes", 9), "no scene 9"
    )
    assert_rejected(run_waldo_in_process("synth", "--out", generated), "not empty")


def test_megaposes_published_scores_are_reproduced():
    root = require_shared_path("data/lmo_scoring")
    figures = score(root, root / "megapose_lmo-test.csv")
    assert (figures["instances"], figures["ar_mssd"], figures["ar_mspd"]) == (1445, 0.49412, 0.60671)
    assert figures["ar"] is figures["ar_vsd"] is None


def test_agrees_with_the_independent_scorer(tmp_path):
    root, scorer, rng = require_shared_path("data/lm"), require_shared_path("tools/score.py"), np.random.default_rng(0)

    def perturb_pose(truth):
        size = rng.exponential(1)
        rotation = Rotation.from_rotvec(rng.normal(0, 0.1 * size, 3)) * Rotation.from_rotvec(
            [0, 0, np.pi * (size < 0.2)]
        )
        return truth.camera_from_object @ make_transform(rotation.as_matrix(), rng.normal(0, 0.006 * size, 3))

    results = write_ground_truths(root, tmp_path / "results.csv", perturb_pose)
    ours, theirs = score(root, results), json.loads(subprocess.check_output([sys.executable, scorer, root, results]))
    assert 0.3 < theirs["ar"] < 0.9
    for figure in ("instances", "ar", "ar_untouched", "uar", "ar_vsd", "ar_mssd", "ar_mspd"):
        assert ours[figure] == pytest.approx(theirs[figure], abs=0.005), figure
