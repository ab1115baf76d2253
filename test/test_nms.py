import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from waldo_ros.geometry.symmetries import Symmetries
from waldo_ros.geometry.transforms import make_rotation_about, make_transform, make_translation, transform_points
from waldo_ros.hypotheses import HypothesisBatch, get_poses, view_records
from waldo_ros.kernels.launch import CPU
from waldo_ros.kernels.nms import Suppression
from waldo_ros.objects.library import ObjectLibrary
from waldo_ros.verification.cascade import suppress


@pytest.fixture(scope="module")
def model(estimator):
    return estimator.objects["casting"]._replace(symmetries=Symmetries(np.eye(4)[None], np.zeros((0, 3)), np.zeros(3)))


def list_survivors(model, poses, rule, **fields):
    """Return indices into `poses`, whose logits descend from 0."""
    batch = HypothesisBatch.from_poses(np.array([poses]), 0, CPU, logits=-np.arange(len(poses)), **fields)
    records = view_records(suppress(ObjectLibrary({"model": model}), batch, rule).flat_records.numpy())
    records = records[records["valid"] != 0]
    indices = (-records["logit"]).astype(int).tolist()
    assert np.allclose(get_poses(records), np.array(poses)[indices], atol=1e-5)
    return indices


def test_the_first_of_each_cluster_survives(model):
    poses = [make_translation((x * model.diameter, 0, 0)) for x in (0, 0.01, 1, 1.02, 0.5)]
    assert list_survivors(model, poses, Suppression(0.1, 9)) == [0, 2, 4]
    assert list_survivors(model, poses, Suppression(0.1, 9), valid=[False, True, True, True, False]) == [1, 2]
    assert list_survivors(model, poses, Suppression(0.1, 2)) == [0, 2]
    assert list_survivors(model, poses, Suppression(0.1, 9, min_logit=-3)) == [0, 2]
    assert list_survivors(model, poses, Suppression(0.1, 9, min_logit=5, min_count=1)) == [0]
    assert list_survivors(model, poses, Suppression(0.001, 9, max_per_location=1)) == [0, 2, 4]


@pytest.mark.parametrize("seed", range(5))
def test_suppression_is_greedy(model, seed):
    rng = np.random.default_rng(seed)
    poses = make_transform(
        Rotation.from_rotvec(rng.normal(0, 0.1, (300, 3))).as_matrix(), rng.normal(0, 0.005, (300, 3))
    )
    points, expected = transform_points(poses, model.control_points), []
    for index in range(len(poses)):
        if (np.linalg.norm(points[expected] - points[index], axis=-1).max(axis=1) > 0.08 * model.diameter).all():
            expected.append(index)
    assert 20 < len(expected) < 250
    assert list_survivors(model, poses, Suppression(0.08)) == expected


def test_poses_that_a_symmetry_maps_to_each_other_are_duplicates(model):
    pose, pivot = (
        make_transform(Rotation.from_rotvec([0.3, -1, 0.5]).as_matrix(), (0.1, 0, 0.7)),
        np.array([0.01, 0.02, 0]),
    )
    rotations = make_rotation_about(
        Rotation.from_rotvec(np.radians([(0, 0, 0), (0, 0, 180), (0, 0, 70), (90, 0, 0)])).as_matrix(), pivot
    )
    for symmetries, expected in [
        (Symmetries(rotations[:1], np.zeros((0, 3)), pivot), [0, 1, 2, 3]),
        (Symmetries(rotations[:2], np.zeros((0, 3)), pivot), [0, 2, 3]),
        (Symmetries(rotations[:1], np.eye(3)[2:], pivot), [0, 3]),
        (Symmetries(rotations[:1], np.eye(3), pivot), [0]),
    ]:
        assert list_survivors(model._replace(symmetries=symmetries), pose @ rotations, Suppression(0.02, 9)) == expected
