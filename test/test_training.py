import csv
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import assert_rejected, run_waldo
from hypothesis import given
from hypothesis import strategies as st

from waldo_ros import load_config
from waldo_ros.geometry.transforms import invert_transform, transform_points
from waldo_ros.matching.clouds import Points
from waldo_ros.matching.matcher import Matcher
from waldo_ros.matching.weights import DEFAULT_WEIGHTS_PATH, read_network
from waldo_ros.synthetic.mesh_sets import split_by_family
from waldo_ros.training import augmentation
from waldo_ros.training.loss import compute_labels, compute_matching_loss
from waldo_ros.training.pairs import read_shard
from waldo_ros.training.validation import evaluate_pairs

pytestmark = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="training needs torch 2.9")
generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)
WALDO = Path(sys.executable).with_name("waldo")


def read_curves(run):
    with (run / "curves.csv").open() as file:
        return [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]


@pytest.fixture(scope="module")
def arguments(scene, tmp_path_factory):
    small = ["--shards", 1, "--objects", 2, "--width", 32, "--batch", 2, "--steps", 60, "--validate-every", 30]
    settings = ["--set", "coarse_points=64", "--set", "dense_points=64", "--set", "device=cpu"]
    return list(
        map(str, ["train", scene.meshes[0].parent, *small, *settings, "--cache", tmp_path_factory.mktemp("pairs")])
    )


@pytest.fixture(scope="module")
def run(arguments, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    result = run_waldo(*arguments, "--out", out)
    assert result.returncode == 0, result.stderr
    return out


@pytest.fixture(scope="module")
def pairs(arguments, run):
    return [pair for path in sorted(Path(arguments[-1]).iterdir()) for pair in read_shard(path)]


def test_training_lowers_the_loss_and_writes_weights_and_curves(run):
    _, early, late = read_curves(run)
    assert late["coarse_loss"] < early["coarse_loss"] - 0.2
    assert read_network(run / "matcher.safetensors", 1536).shape.width == 32
    assert (run / "curves.png").stat().st_size > 5000


def test_a_killed_run_resumes_to_the_same_result(arguments, run, tmp_path):
    with subprocess.Popen([WALDO, *arguments, "--out", tmp_path], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (tmp_path / "checkpoint.safetensors").exists():
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert "resuming at step" in run_waldo(*arguments, "--out", tmp_path).stderr
    assert read_curves(tmp_path)[-1] | {"seconds": 0} == read_curves(run)[-1] | {"seconds": 0}


def test_two_processes_continue_from_trained_weights(arguments, run, tmp_path):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    command = [*torchrun, "--no-python", WALDO, *arguments, "--out", tmp_path, "--weights", run / "matcher.safetensors"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr
    start, _, late = read_curves(tmp_path)
    assert start["recall"] == pytest.approx(max(row["recall"] for row in read_curves(run)), abs=0.15)
    assert late["coarse_loss"] < read_curves(run)[1]["coarse_loss"]


def test_invalid_training_arguments_are_rejected(arguments, tmp_path):
    assert_rejected(run_waldo("train", tmp_path, "--out", tmp_path / "run"), "no mesh files")
    assert_rejected(run_waldo(*arguments, "--out", tmp_path, "--width", 30), "multiple of 4")


def test_pair_pose_aligns_the_model_with_its_region(pairs):
    gaps, facing = [], []
    for pair in pairs:
        region = transform_points(invert_transform(pair.camera_from_object.numpy()), pair.region[:, :3].numpy())
        gaps.append(torch.cdist(torch.tensor(region).float(), pair.model[~pair.occluded, :3]).amin(dim=1).median())
        depths = transform_points(pair.camera_from_object.numpy(), pair.model[:, :3].numpy())[:, 2]
        facing.append(depths[~pair.occluded].mean() < depths[pair.occluded].mean())
    assert np.median(gaps) < 0.008
    assert np.mean(facing) > 0.8


def test_shipped_matcher_localizes_most_generated_objects_and_predicts_occlusion(pairs):
    recall, _, *aurocs = np.nanmean(
        evaluate_pairs(Matcher(read_network(DEFAULT_WEIGHTS_PATH, 1536), load_config()), pairs), axis=0
    )
    assert recall > 0.6
    assert min(aurocs) > 0.75


def test_labels_send_points_without_a_counterpart_to_the_tokens():
    def cloud(*rows):
        table = torch.tensor([rows])
        return Points(table[..., :3], table[..., 3:], table)

    observed = cloud((1, 0, 0, 0, 0, 1.0), (5, 0, 0, 0, 0, 1.0))
    model = cloud((0, 0, 0, 0, 0, 1.0), (1, 0, 0.01, 0, 0, -1.0), (1.1, 0, 0, 0, 0, 1.0))
    columns, rows = compute_labels(observed, model)
    assert (columns.tolist(), rows.tolist()) == ([[3, 0]], [[0, 0, 1]])
    perfect = 30 * torch.tensor([[[0, 1, 1, 0], [0, 0, 0, 1], [1, 0, 0, 0.0]]])
    assert compute_matching_loss([perfect], columns, rows) < 1e-6 < 1 < compute_matching_loss([-perfect], columns, rows)


@given(generators)
def test_coordinates_follow_their_pixels_through_a_warp(rng):
    v, u = np.indices((56, 56))
    crop, places = np.dstack([4 * u, 4 * v, 0 * u]).astype(np.uint8), rng.integers(8, 48, (30, 2))
    warped, moved = augmentation.warp_crop(crop, (places + 0.5) / 56, rng)
    x, y = (moved * 56).astype(int).T
    assert np.abs(warped[y, x, :2] - 4 * places).max() <= 5


@given(generators)
def test_each_augmentation_changes_its_image_as_specified(rng):
    v, u = np.indices((60, 60))
    mask = (np.hypot(u - 30, v - 30) < 20).astype(np.uint8)
    depth = np.where(mask, 0.8, 1).astype(np.float32)
    for fault in augmentation.MASK_AUGMENTATIONS:
        change = fault(mask, rng).astype(int) - mask
        assert set(change.ravel()) == {
            0,
            1 if fault in (augmentation.dilate_mask, augmentation.fill_bounding_box) else -1,
        }
    for fault in augmentation.DEPTH_AUGMENTATIONS:
        spoilt = fault(depth, mask, rng)
        assert spoilt.dtype == np.float32 and (spoilt != depth).any()
        assert (spoilt == 0).any() == (fault in (augmentation.drop_depth_pixels, augmentation.add_depth_holes))


def test_near_duplicates_stay_on_one_side_of_the_split():
    files = [Path(f"{prefix}_{family}.ply") for family in ("cups", "lego", "marbles") for prefix in "abc"]
    kept, held_out = split_by_family(files)
    assert (len(kept), len({path.stem[2:] for path in held_out}), len(held_out)) == (6, 1, 3)
