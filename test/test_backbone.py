"""Our DINOv2 against the one of transformers."""

import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from waldo_ros import WaldoError, load_config
from waldo_ros.features.backbone import Backbone
from waldo_ros.features.pretrained import normalize_images

CPU = torch.device("cpu")
IMAGES = torch.randint(255, (2, 42, 70, 3), generator=torch.manual_seed(0)).byte()


@pytest.fixture(autouse=True)
def full_precision(monkeypatch):
    monkeypatch.setattr("waldo_ros.features.dinov2.get_fast_dtype", lambda device: torch.float32)


def save_random_model(model_class, directory, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "num_hidden_layers": 8, "num_attention_heads": 3, "patch_size": 14, "image_size": 98}
    model = model_class(model_class.config_class(**sizes, **options))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(directory)


def assert_same_outputs(name):
    backbone, reference = Backbone(name, CPU), transformers.AutoModel.from_pretrained(name).requires_grad_(False)
    expected = reference(normalize_images(IMAGES), output_hidden_states=True)
    step = reference.config.num_hidden_layers // 4
    layers = torch.stack(expected.hidden_states[step::step], dim=2)[:, -15:]
    features = torch.nn.functional.layer_norm(layers, layers.shape[-1:]).reshape(2, 3, 5, -1)
    tokens = expected.last_hidden_state
    tolerances = {"atol": 2e-3, "rtol": 1e-3}
    torch.testing.assert_close(backbone.compute_patch_features(IMAGES), features, **tolerances)
    torch.testing.assert_close(backbone.compute_last_tokens(IMAGES), (tokens[:, 0], tokens[:, -15:]), **tolerances)


def test_default_backbone_matches_transformers():
    assert_same_outputs(load_config().backbone)


@pytest.mark.parametrize(
    ("class_name", "options"),
    [
        ("Dinov2Model", {"use_swiglu_ffn": True}),
        ("Dinov2WithRegistersModel", {}),
        ("Dinov2ForImageClassification", {}),
    ],
)
def test_other_variants_match_transformers(tmp_path, class_name, options):
    save_random_model(getattr(transformers, class_name), tmp_path, **options)
    assert_same_outputs(str(tmp_path))


def test_an_incomplete_or_foreign_checkpoint_is_rejected(tmp_path):
    save_random_model(transformers.Dinov2Model, tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    save_file({key: value.clone() for key, value in weights.items() if key != "layernorm.bias"}, tmp_path / "partial")
    (tmp_path / "partial").replace(tmp_path / "model.safetensors")
    with pytest.raises(WaldoError, match=r"lacks some of its weights, such as layernorm\.bias"):
        Backbone(str(tmp_path), CPU)
    transformers.ViTConfig().save_pretrained(tmp_path)
    with pytest.raises(WaldoError, match="is a vit, not a dinov2"):
        Backbone(str(tmp_path), CPU)


def test_default_estimator_does_not_import_transformers(estimator, scene):
    code = "import sys, waldo_ros; waldo_ros.Estimator(sys.argv[1]).warm_up(); sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, scene.meshes[0]], check=True)
