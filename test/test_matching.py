import numpy as np
import pytest
import torch
from conftest import assert_pose_near
from safetensors.torch import save_file
from scipy.spatial.transform import Rotation

from waldo_ros import Estimator, Frame, Mask, WaldoError, load_config
from waldo_ros.geometry.transforms import make_transform, normalize_vectors, transform_points
from waldo_ros.kernels.crops import find_crop_windows, render_crops, sample_region_points
from waldo_ros.kernels.rigid_fit import sample_farthest_points
from waldo_ros.matching.assignment import Assignment
from waldo_ros.matching.clouds import Points
from waldo_ros.matching.matcher import Matcher
from waldo_ros.matching.network import Network, Shape
from waldo_ros.matching.pair_geometry import compute_consensus, compute_pair_geometry
from waldo_ros.matching.positional_encoding import compute_neighbor_offsets
from waldo_ros.matching.sampling import sample_dense_points
from waldo_ros.matching.weights import DEFAULT_WEIGHTS_PATH, read_network, write_network

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def sample_cloud(rng, count, width=128):
    parts = (
        rng.uniform(-0.6, 0.6, (count, 3)),
        normalize_vectors(rng.normal(size=(count, 3))),
        rng.normal(size=(count, width)),
    )
    return Points(*(torch.tensor(part, dtype=torch.float32) for part in parts))


def test_unmatched_points_are_assigned_to_row_and_column_zero():
    logits = torch.full((4, 5), 4.0)
    logits[1:, 1:] = 10 * torch.eye(5)[[0, 4, 1], :4]
    assignment = Assignment(logits)
    assert (assignment.background > 0.9).tolist() == [False, True, False]
    assert (assignment.occlusion > 0.9).tolist() == [False, False, True, True]
    assert (assignment.matches > 0.9).nonzero().tolist() == [[0, 0], [2, 1]]
    assert torch.allclose(assignment.matches, (logits.softmax(0) * logits.softmax(1))[1:, 1:], atol=1e-6)


def test_an_untrained_network_matches_the_frozen_features():
    rng = np.random.default_rng(0)
    observed, model = (Points.stack([sample_cloud(rng, 60)]) for _ in range(2))
    cosines = torch.cosine_similarity(observed.features[0, :, None], model.features[0], dim=-1)
    for logits in Network(Shape(1536)).coarse(observed, model):
        assert torch.allclose(logits[0, 1:, 1:], cosines / 0.1, atol=1e-4)


def test_coarse_matching_is_rotation_invariant():
    rng, network = np.random.default_rng(0), read_network(DEFAULT_WEIGHTS_PATH, 1536)
    model = Points.stack([sample_cloud(rng, 100)])
    pose = torch.tensor(make_transform(Rotation.from_rotvec([1, -2, 0.5]).as_matrix(), (0.1, 0.2, 0))).float()
    straight, turned = (network.coarse(cloud, model)[-1].detach() for cloud in (model, model.transform(pose)))
    assert (straight - turned).abs().mean() < 0.02 * straight.std()


def test_consensus_favors_true_pairs_over_their_mirror_image():
    cloud = Points.stack([sample_cloud(np.random.default_rng(0), 100)])
    turned, mirrored = (cloud.transform(torch.diag(torch.tensor([x, -1.0, 1, 1]))) for x in (-1, 1))
    model_geometry, half_known = (
        compute_pair_geometry(*cloud[:2])[0],
        torch.diag((torch.arange(100) < 48).float())[None],
    )
    agreement, in_mirror = (
        compute_consensus(compute_pair_geometry(*other[:2])[0], model_geometry, half_known)[0]
        for other in (turned, mirrored)
    )
    assert agreement.argmax(dim=1).tolist() == list(range(100))
    assert agreement.diag().min() > 3.8 > 3.5 > in_mirror.diag().mean()


def test_neighbors_are_within_the_radius_and_an_isolated_point_has_none():
    cloud = torch.cat([torch.rand(1, 300, 3, generator=torch.manual_seed(0)) * 0.4, torch.full((1, 1, 3), 5.0)], dim=1)
    offsets = compute_neighbor_offsets(cloud, cloud)[0]
    assert 0.9 < offsets.norm(dim=-1).max() < 1.001
    assert not offsets[-1].any()
    assert torch.cdist(cloud[0, 0] + 0.2 * offsets[0, 1], cloud[0]).amin(dim=1).max() < 1e-3


def test_dense_sampling_follows_the_coarse_weights():
    cloud = torch.linspace(-1, 1, 2000)[:, None] * torch.ones(3)
    coarse = cloud[::50]
    uniforms = torch.rand(2000, generator=torch.manual_seed(0))
    drawn = sample_dense_points(cloud[None], coarse[None], (coarse[None, :, 0] > 0).float(), 300, uniforms)[0]
    assert len(set(drawn.tolist())) == 300
    assert 0.9 < (cloud[drawn, 0] > 0).float().mean() < 1


@pytest.mark.parametrize("size", [56, 224])
def test_crop_masks_the_background_and_maps_its_pixel_coordinates(size):
    v, u = np.indices((100, 120))
    rgb = np.dstack([2 * u, 2 * v, np.full_like(u, 255)]).astype(np.uint8)
    masks, image = torch.from_numpy((v < 40) & (u > 50))[None], torch.from_numpy(rgb)
    windows = find_crop_windows(masks, image)
    points = sample_region_points(
        masks, windows, torch.ones(100, 120), torch.ones(100, 120, 3), (100, 100, 60, 50), 500
    )
    crop, pixels = render_crops(masks, image, windows, size)[0].numpy(), points.pixels[0].numpy()
    assert masks.view(-1)[pixels].all() and len(set(pixels)) == 500 and points.counts == masks.sum()
    x, y = (points.crop_positions[0].numpy() * size).astype(int).T
    assert np.median(np.abs(crop[y, x].astype(int) - rgb.reshape(-1, 3)[pixels]).max(axis=1)) <= 1
    assert not crop[0].any()


@pytest.mark.parametrize("device", DEVICES)
def test_matcher_finds_a_half_occluded_cloud_among_background(device):
    rng = np.random.default_rng(0)
    points = rng.uniform(-1, 1, (1024, 3)).astype(np.float32) * np.float32([0.05, 0.03, 0.08])
    points = points[sample_farthest_points(torch.from_numpy(points[None]), 1024)[0]]
    features = np.sin(points @ rng.normal(0, 50, (3, 64)) + rng.uniform(0, 7, 64))
    truth = make_transform(Rotation.from_rotvec([1, -2, 0.5]).as_matrix(), (0.1, -0.05, 0.8))
    is_visible = points[:, 2] > 0
    observed = transform_points(truth, np.vstack([points[is_visible], rng.uniform(0.03, 0.09, (150, 3))]))
    observed_features = np.vstack([features[is_visible], np.zeros((150, 64))]) + rng.normal(0, 0.5, (len(observed), 64))
    order = rng.permutation(len(observed))

    def cloud(positions, values):
        parts = positions, np.zeros_like(positions), values
        return Points(*(torch.tensor(array[None], dtype=torch.float32, device=device) for array in parts))

    torch.manual_seed(0)
    matcher = Matcher(Network(Shape(1536, width=64)).to(device), load_config(iterations=8, dense_points=512))
    match = matcher.match(cloud(observed[order], observed_features[order]), cloud(points, features))
    assert_pose_near(match.poses[0, 0].cpu(), truth, millimeters=2, degrees=2)


def test_a_pair_gets_the_same_poses_alone_as_in_a_batch():
    rng, matcher = np.random.default_rng(0), Matcher(read_network(DEFAULT_WEIGHTS_PATH, 1536), load_config())
    models = [sample_cloud(rng, 512) for _ in range(3)]
    poses = torch.tensor(make_transform(Rotation.from_rotvec(rng.normal(size=(3, 3))).as_matrix(), (0, 0, 3))).float()
    regions = [model.transform(pose) for model, pose in zip(models, poses, strict=True)]
    batched = matcher.match(Points.stack(regions), Points.stack(models)).poses[:, 0]
    alone = matcher.match(Points.stack(regions[2:]), Points.stack(models[2:])).poses[0, 0]
    torch.testing.assert_close(batched, poses, atol=0.05, rtol=0)
    torch.testing.assert_close(batched[2], alone, atol=0.005, rtol=0)


def test_the_paper_preset_finds_objects_in_their_masks_with_the_matcher_alone(scene):
    estimator = Estimator(scene.meshes, load_config("paper", min_confidence=0))
    masks = [Mask(scene.ground_truths[name].mask, name) for name in ("carton", "casting")]
    detections = estimator.estimate(Frame(scene.frame.rgb, scene.frame.depth, scene.frame.camera, masks))
    assert sorted(detection.object for detection in detections) == ["carton", "casting"]
    for detection in detections:
        assert_pose_near(
            detection.camera_from_object,
            scene.ground_truths[detection.object].camera_from_object,
            millimeters=10,
            degrees=10,
        )


def test_incompatible_weights_are_named_in_the_error(scene, tmp_path):
    path = tmp_path / "weights.safetensors"
    for words, write in [
        ("cannot read matcher weights", lambda: path.write_bytes(DEFAULT_WEIGHTS_PATH.read_bytes()[:9000])),
        ("does not hold weights", lambda: save_file({"x": torch.zeros(1)}, path)),
        ("another backbone", lambda: write_network(path, Network(Shape(3072, width=16)))),
    ]:
        write()
        with pytest.raises(WaldoError, match=words):
            Estimator(scene.meshes[3], load_config(matcher_weights=str(path)))
