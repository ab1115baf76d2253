import numpy as np
import pytest
import torch
from reference_scene import OBJECT_NAMES, RECORDED, ReferenceCase, floats, integers

from waldo_ros.geometry.transforms import invert_transform, transform_points
from waldo_ros.hypotheses import get_poses, view_records
from waldo_ros.kernels.launch import pack_struct
from waldo_ros.kernels.ppf import vote_for_poses
from waldo_ros.kernels.reference_points import CloudData, sample_reference_points
from waldo_ros.kernels.structs import PpfData
from waldo_ros.objects.ppf_table import build_ppf_table


def create_voting_inputs(name):
    case = ReferenceCase(name)
    recorded, (y, x) = case.recorded, np.divmod(case.recorded["cloud_pixels"], RECORDED["depth"].shape[1])
    anchors = recorded["anchor_points"], recorded["anchor_normals"]
    table = build_ppf_table(*anchors, float(recorded["anchor_spacing"]), float(recorded["diameter"]))
    ppf = pack_struct(
        PpfData,
        anchor_points=floats(anchors[0]),
        anchor_normals=floats(anchors[1]),
        distance_ranges=floats([table[2:]]),
        key_offsets=integers([0, len(table.keys)]),
        keys=integers(table.keys),
        pairs=integers(table.pairs),
        random_keys=integers([1]),
    )
    clouds = pack_struct(
        CloudData,
        points=floats([recorded["cloud_points"]]),
        normals=floats([recorded["cloud_normals"]]),
        pixels=integers([np.stack([x, y], axis=1)]),
        counts=integers([len(x)]),
        cloud_indices=integers([0]),
    )
    return recorded, (case.scene, case.library, ppf, clouds)


def run_voting(recorded, inputs, **options):
    weights, references = (
        integers(np.ones((1, len(recorded["cloud_points"])))),
        integers([recorded["reference_points"]]),
    )
    return view_records(vote_for_poses(*inputs, integers([0]), weights, references, **options).numpy()[0])


@pytest.mark.parametrize("name", OBJECT_NAMES)
def test_votes_of_all_partners_match_the_release(name):
    recorded, inputs = create_voting_inputs(name)
    records, expected = run_voting(recorded, inputs, partner_count=10000), recorded["votes"].ravel()
    # A key with too many pairs keeps a random subset of them, so the tables are not identical.
    assert np.corrcoef(records["logit"], expected)[0, 1] > 0.98
    assert records["logit"].mean() == pytest.approx(expected.mean(), rel=0.03)
    # Each pose takes an anchor to its reference point.
    references = recorded["cloud_points"][recorded["reference_points"].repeat(2), None]
    anchors = transform_points(invert_transform(get_poses(records)), references)[:, 0]
    errors = np.linalg.norm(anchors - recorded["anchor_points"][recorded["voted_anchors"].ravel()], axis=1)
    assert np.mean(errors < 1e-3) > 0.6


def test_the_most_voted_poses_include_the_true_one():
    recorded, inputs = create_voting_inputs("casting")
    records, points = run_voting(recorded, inputs), recorded["points"][:12].astype(float)
    best = get_poses(records[np.argsort(-records["logit"])[:10]])
    errors = np.linalg.norm(
        transform_points(best, points) - transform_points(recorded["true_pose"], points), axis=-1
    ).max(axis=1)
    assert errors.min() < 0.15 * recorded["diameter"]


def test_reference_points_are_distinct_available_and_follow_the_squared_weights():
    recorded, inputs = create_voting_inputs("casting")
    saliency = torch.tensor([[1.0, 2.0] * 8 + [1.0] * 16])
    results = [
        sample_reference_points(*inputs, saliency, integers([0, -1]), 20, round_index) for round_index in range(300)
    ]
    weights, draws = results[0][0][0].numpy().astype(float), np.array([references[0] for _, references in results])
    assert (results[0][1][1] == -1).all()
    assert np.mean(draws >= 0) > 0.999
    assert all(len(set(row)) == 20 for row in draws)
    assert np.array_equal(weights == 0, recorded["cloud_pixels"] % RECORDED["depth"].shape[1] % 7 == 0)
    frequencies = np.bincount(draws[draws >= 0], minlength=len(weights)) / len(draws)
    assert not frequencies[weights == 0].any()
    assert np.abs(frequencies - 20 * weights**2 / np.sum(weights**2)).max() < 0.08
