import numpy as np
import pytest
import torch
from reference_scene import OBJECT_NAMES, ReferenceCase

from waldo_ros.geometry.transforms import make_translation
from waldo_ros.kernels.features import FEATURE_COUNT, FEATURE_NAMES
from waldo_ros.kernels.launch import CPU, get_struct_fields
from waldo_ros.kernels.texture import score_texture
from waldo_ros.kernels.verify import verify_poses
from waldo_ros.training.networks import compute_logits
from waldo_ros.verification.scorers import Scorers

SCORER = Scorers.read().final


@pytest.fixture(scope="module", params=OBJECT_NAMES)
def case(request):
    return ReferenceCase(request.param)


def verify_batch(case, batch):
    features = torch.zeros(batch.capacity, FEATURE_COUNT)
    verify_poses(case.scene, case.library, case.views, SCORER.upload(CPU), batch.flat_records, 1500, 160, features)
    return features.numpy()


def test_features_match_the_release(case):
    expected = case.recorded["features"]
    features = verify_batch(case, case.create_batch())[:, : expected.shape[1]]
    errors = dict(zip(FEATURE_NAMES, np.abs(features - expected).max(axis=0), strict=False))
    # Labels now share a hash table, where two of them occasionally collide.
    assert max(errors.pop("segment_purity"), errors.pop("patch_purity")) < 0.02
    assert errors.pop("normal_volume") < 0.005  # a cube root near zero
    del errors["brightness_correlation"]  # it now discounts shading, which the next test checks
    assert max(errors.values()) < 0.001


def test_shading_hardly_changes_the_brightness_correlation():
    case, correlations = ReferenceCase("carton"), []
    maps = get_struct_fields(case.scene)
    original, column = maps["images"].clone(), FEATURE_NAMES.index("brightness_correlation")
    for strength in (0, 1):
        maps["images"].copy_(
            original * torch.exp(strength * (maps["normals"] @ torch.tensor([0.6, 0.8, 0])))[..., None]
        )
        correlations.append(verify_batch(case, case.create_batch(case.recorded["true_pose"][None]))[0, column])
    assert correlations[0] > 0.6
    assert correlations[1] == pytest.approx(correlations[0], abs=0.05)


def test_the_kernel_and_the_fit_compute_the_same_logits(case):
    batch = case.create_batch()
    expected = compute_logits(SCORER, verify_batch(case, batch))
    assert expected.std() > 0.5
    torch.testing.assert_close(batch.logits[0], expected, atol=1e-3, rtol=0)


def test_displacement_lowers_the_logit_and_a_pose_with_no_inliers_is_invalid(case):
    offsets = (0, 0, 0), (0.015, 0, 0), (0, 0, -0.3), (0, 0, -5), (np.nan, 0, 0)
    batch = case.create_batch(np.stack([make_translation(offset) @ case.recorded["true_pose"] for offset in offsets]))
    verify_batch(case, batch)
    assert batch.valid[0].tolist() == [1, 1, 0, 0, 0]
    assert batch.logits[0, 0] > batch.logits[0, 1] + 2


def test_texture_features_match_the_release():
    case, features, weights = ReferenceCase("carton"), torch.zeros(24, 4), torch.tensor([[1.0, -0.5, 0.25, -2]])
    batch = case.create_batch(logits=[-8] + [1] * 23)
    score_texture(case.scene, case.library, weights, batch.flat_records, -7, features)
    assert np.abs(features[1:].numpy() - case.recorded["texture_features"][1:]).max() < 0.005
    torch.testing.assert_close(batch.logits[0, 1:], 1 + features[1:] @ weights[0])
    assert batch.logits[0, 0] == -8
