"""Scorers, and format 1 weights and checkpoints, as written by release 0.3.0 (commit 0d6cf94).

The scorers are those that the release shipped. The other files hold one network with random parameters.
`outputs.safetensors` has its inputs and its float32 logits. The checkpoint follows one optimizer step at learning rate
0, with each gradient equal to its parameter.
"""

import json
from pathlib import Path

import pytest
import torch
from conftest import assert_pose_near
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from waldo_ros import Estimator, load_config
from waldo_ros.errors import InputError, ModelError
from waldo_ros.matching.clouds import Points
from waldo_ros.matching.network import Network, Shape
from waldo_ros.matching.weights import read_network, write_network
from waldo_ros.training.checkpoint import read_checkpoint, write_checkpoint
from waldo_ros.training.trainer import create_optimizers

DATA_DIRECTORY = Path(__file__).parent / "data" / "release_0_3"
SHAPE = Shape(backbone_width=16, width=12, principal_axes=12, sparse_points=8)


@pytest.fixture(autouse=True)
def disable_bfloat16(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)


def read_metadata(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def restore_checkpoint(path):
    network = Network(SHAPE)
    optimizers = create_optimizers(network)
    return network, optimizers, read_checkpoint(path, network, optimizers)


@torch.no_grad()
def assert_outputs_match_release(network):
    recorded = load_file(DATA_DIRECTORY / "outputs.safetensors")
    observed, model = map(Points, recorded["positions"], recorded["normals"], map(network.head, recorded["features"]))
    coarse_logits = network.coarse(observed, model)
    dense_logits = network.dense(network.dense.prepare(observed, model, observed, model), torch.eye(4)[None])
    torch.testing.assert_close(torch.stack(coarse_logits), recorded["coarse_logits"], rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(torch.stack(dense_logits), recorded["dense_logits"], rtol=1e-4, atol=1e-3)


def assert_checkpoint_matches_release(path):
    network, optimizers, progress = restore_checkpoint(path)
    assert progress == {"step": 1, "seconds": 2.0, "losses": [], "history": []}
    assert_outputs_match_release(network)
    muon, adam = optimizers
    assert len(muon.state) + len(adam.state) == len(list(network.parameters()))
    for parameter, state in muon.state.items():
        torch.testing.assert_close(state["momentum_buffer"], 0.05 * parameter)
    for parameter, state in adam.state.items():
        assert state["step"] == 1
        torch.testing.assert_close(state["exp_avg"], 0.1 * parameter)
        torch.testing.assert_close(1000 * state["exp_avg_sq"], parameter.square())


def test_format_1_weights_give_the_recorded_outputs():
    assert_outputs_match_release(read_network(DATA_DIRECTORY / "matcher.safetensors", SHAPE.backbone_width))


def test_format_1_checkpoint_restores_network_and_optimizer_state():
    assert_checkpoint_matches_release(DATA_DIRECTORY / "checkpoint.safetensors")


def test_weights_are_rewritten_in_format_2(tmp_path):
    path = tmp_path / "matcher.safetensors"
    write_network(path, read_network(DATA_DIRECTORY / path.name, SHAPE.backbone_width))
    assert json.loads(read_metadata(path)["waldo_matcher"])["format"] == 2
    assert_outputs_match_release(read_network(path, SHAPE.backbone_width))


def test_checkpoint_is_rewritten_in_format_2(tmp_path):
    path = tmp_path / "checkpoint.safetensors"
    write_checkpoint(path, *restore_checkpoint(DATA_DIRECTORY / path.name))
    assert read_metadata(path)["format"] == "2"
    assert_checkpoint_matches_release(path)


def test_unsupported_format_is_rejected(tmp_path):
    path = tmp_path / "future.safetensors"
    save_file({"tensor": torch.zeros(1)}, path, {"format": "3", "waldo_matcher": json.dumps({"format": 3})})
    with pytest.raises(ModelError, match="its format is 3"):
        read_network(path, SHAPE.backbone_width)
    with pytest.raises(InputError, match="its format is 3"):
        restore_checkpoint(path)


def test_released_scorers_load_through_the_setting(estimator, scene, tmp_path):
    def detect_objects(path):
        return Estimator.from_models(estimator.objects, load_config("fast", scorer_weights=str(path))).estimate(
            scene.frame
        )

    detections = detect_objects(DATA_DIRECTORY / "judges.json")
    assert len(detections) >= 3
    for detection in detections:
        assert_pose_near(detection.camera_from_object, scene.ground_truths[detection.object].camera_from_object)
    stored = json.loads((DATA_DIRECTORY / "judges.json").read_text())
    stored["final"]["bias"] -= 100
    (tmp_path / "pessimistic.json").write_text(json.dumps(stored))
    assert detect_objects(tmp_path / "pessimistic.json") == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 3}, "its format is 3"),
        ({"print": {}}, "lacks 'weights'"),
        ({"print": {"weights": [1]}}, "of shape"),
        (None, "cannot read"),
    ],
)
def test_unusable_scorers_are_rejected(tmp_path, change, message):
    stored = json.loads((DATA_DIRECTORY / "judges.json").read_text())
    (tmp_path / "judges.json").write_text(json.dumps(stored | change) if change else "{")
    with pytest.raises(ModelError, match=message):
        Estimator.from_models({}, load_config(scorer_weights=str(tmp_path / "judges.json")))
