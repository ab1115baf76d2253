import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from conftest import assert_pose_near, run_waldo_in_process
from PIL import Image

from waldo_ros import Estimator, WaldoError, load_config
from waldo_ros.geometry.transforms import sample_sphere_directions
from waldo_ros.muse.prompts import GroundingDino
from waldo_ros.muse.scores import compute_joint_scores, pool_view_scores

ONLY_MUSE = {"rounds": 1, "pair_references": 0, "keypoint_seeds": 0, "regions": 6}


def test_consistent_views_outscore_one_outlier_view():
    directions = sample_sphere_directions(42)
    outlier, consistent = np.where(np.arange(42) == 20, 0.7, 0.3), np.where(directions @ directions[20] > 0.5, 0.6, 0.3)
    scores = pool_view_scores(np.stack([outlier, consistent]), directions)
    assert 0.3 < scores[0] < scores[1] <= 0.6


def test_joint_score_increases_with_margin_and_box_confidence():
    scores = compute_joint_scores(np.array([[0.6, 0.6], [0.6, 0.2], [0.6, 0.2]]), np.array([1, 1, 0.2]))
    assert scores[:, 0] == pytest.approx([0.58, 0.68, 0.68 * 0.2**0.1])


def test_matcher_estimates_a_pose_from_depth_prompted_masks(estimator, scene):
    (detection,) = Estimator(scene.meshes[0], load_config(prompts="depth", **ONLY_MUSE)).estimate(scene.frame)
    assert_pose_near(detection.camera_from_object, scene.ground_truths["carton"].camera_from_object)


def test_detect_returns_visible_boxes_without_depth(scene, tmp_path):
    v, u = np.nonzero(scene.ground_truths["casting"].mask)
    margin, scene_directory = np.ptp(u) // 5, tmp_path / "test" / "000001"
    top, left = max(v.min() - margin, 0), max(u.min() - margin, 0)
    (scene_directory / "rgb").mkdir(parents=True)
    (tmp_path / "models").mkdir()
    Image.fromarray(scene.frame.rgb[top : v.max() + margin, left : u.max() + margin]).save(
        scene_directory / "rgb/000000.png"
    )
    (tmp_path / "models" / "obj_000003.ply").symlink_to(scene.meshes[3])
    (tmp_path / "test_targets_bop19.json").write_text('[{"scene_id": 1, "im_id": 0, "obj_id": 3, "inst_count": 1}]')
    options = ["--out", tmp_path / "found.json", "--set", "grid_side=3", "--mask-cache", tmp_path / "masks"]
    result = run_waldo_in_process("bop", "detect", tmp_path, *options)
    assert result.returncode == 0, result.stderr
    best = max(json.loads((tmp_path / "found.json").read_text()), key=lambda box: box["score"])
    assert best["category_id"] == 3
    assert best["bbox"] == pytest.approx([u.min() - left, v.min() - top, np.ptp(u), np.ptp(v)], abs=0.15 * np.ptp(v))
    assert len(list((tmp_path / "masks").iterdir())) == 1


def test_grounding_dino_boxes_match_the_reference_post_processing(scene, tmp_path):
    """Use a tiny model with random weights: the pretrained ones are unavailable in the test environment."""
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "items", "."]
    transformers.BertTokenizer(vocab={token: k for k, token in enumerate(vocabulary)}).save_pretrained(tmp_path)
    text_sizes = {"num_attention_heads": 2, "num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}
    config = transformers.GroundingDinoConfig(
        backbone_config=transformers.SwinConfig(
            embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, patch_size=16, out_indices=[2, 3, 4]
        ),
        text_config=transformers.BertConfig(vocab_size=len(vocabulary), **text_sizes),
        d_model=32,
        num_queries=20,
        **{
            f"{side}_{name}": value
            for side in ("encoder", "decoder")
            for name, value in [("layers", 2), ("ffn_dim", 16)]
        },
    )
    torch.manual_seed(0)
    model = transformers.GroundingDinoForObjectDetection(config).eval()
    model.save_pretrained(tmp_path)
    rgb = np.array(Image.fromarray(scene.frame.rgb).resize((1000, 800)))
    processor = transformers.GroundingDinoProcessor(
        transformers.GroundingDinoImageProcessorPil(), transformers.AutoTokenizer.from_pretrained(tmp_path)
    )
    with torch.no_grad():
        inputs = processor(images=rgb, text="items.", return_tensors="pt")
        (expected,) = processor.post_process_grounded_object_detection(
            model(**inputs), inputs.input_ids, threshold=0.15
        )
    boxes, confidences = GroundingDino(str(tmp_path), torch.device("cpu"))(rgb)
    assert len(boxes) == len(expected["boxes"]) > 0
    assert np.allclose(np.sort(boxes, axis=0), np.sort(expected["boxes"].clamp(0, 1), axis=0), atol=1e-3)
    assert np.allclose(confidences[::-1], np.sort(expected["scores"]), atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompts": "grounding", "box_model": "/no/such/directory"}, "box_model"),
        ({"prompts": "grid", "mask_model": "facebook/dinov2-small"}, "mask_model .* is a dinov2, not a sam2"),
    ],
)
def test_unloadable_model_is_named_in_the_error(estimator, scene, settings, message):
    with pytest.raises(WaldoError, match=message):
        Estimator(scene.meshes[0], load_config(**settings)).warm_up()


def test_tokenizer_is_downloaded_when_only_the_config_is_cached(tmp_path):
    program = (
        "import transformers; from waldo_ros.features.pretrained import tokenize_text;"
        "transformers.AutoConfig.from_pretrained(name := 'google-bert/bert-base-uncased');"
        "print(tokenize_text('items.', name, 'box_model').input_ids[0].tolist())"
    )
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True
    )
    assert result.stdout.strip() == "[101, 5167, 1012, 102]"
