import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from scipy.stats import chi2

from waldo_ros import Camera, Estimator, Frame, load_config
from waldo_ros.geometry.mesh import Mesh
from waldo_ros.geometry.transforms import (
    compute_motion,
    invert_transform,
    make_local_frames,
    make_transform,
    make_translation,
)
from waldo_ros.hypotheses import HypothesisBatch
from waldo_ros.io.mesh_export import write_ply
from waldo_ros.kernels.launch import CPU, to_tensor
from waldo_ros.kernels.regions import SAMPLE_COUNT, join_segments
from waldo_ros.kernels.texture import score_texture
from waldo_ros.objects.library import ObjectLibrary
from waldo_ros.objects.rendering import render_mesh
from waldo_ros.scene.preprocessing import preprocess_frame
from waldo_ros.synthetic.sensors import simulate_color_camera, simulate_depth_camera
from waldo_ros.synthetic.sequences import SequenceRenderer
from waldo_ros.synthetic.shapes import create_box, revolve_profile, transform_mesh
from waldo_ros.verification.covariance import translate_to_file_origin
from waldo_ros.verification.selection import select_instances

CAMERA = Camera(570, 570, 320, 240)
EYE = np.array([0, -0.62, 0.25])
CAMERA_FROM_TABLE = invert_transform(make_local_frames(EYE, np.array([0, 0, 0.04]) - EYE, np.array([1.0, 0, 0])))


def prepare_scene(estimator, frame, model):
    library = ObjectLibrary({"model": model})
    return preprocess_frame(
        frame, library, [0], estimator.backbone, load_config(max_patches=64, keypoint_seeds=0)
    ), library


def render_on_table(*meshes):
    table = transform_mesh(create_box(np.array([1.2, 0.8, 0.02])), make_translation((0, 0, -0.01)))
    table.vertex_attributes[:, :3] = (0.5, 0.3, 0.15)
    scene, rng = (
        render_mesh(Mesh.concatenate([table, *meshes]), CAMERA_FROM_TABLE, CAMERA, 480, 640),
        np.random.default_rng(0),
    )
    return Frame(simulate_color_camera(scene, CAMERA, rng), simulate_depth_camera(scene, CAMERA, 0.4, rng), CAMERA)


@pytest.fixture(scope="module")
def mug(tmp_path_factory):
    body = revolve_profile(np.array([0.04, 0.04, 0.036, 0.036]), np.array([0, 0.1, 0.1, 0.006]))
    bars = [((0.03, 0.012, 0.008), (0.052, 0, z)) for z in (0.02, 0.065)] + [
        ((0.008, 0.012, 0.053), (0.067, 0, 0.0425))
    ]
    mesh = Mesh.concatenate(
        [body, *(transform_mesh(create_box(np.array(size)), make_translation(position)) for size, position in bars)]
    )
    path = tmp_path_factory.mktemp("mug") / "mug.ply"
    write_ply(path, mesh)
    return mesh, Estimator(path, load_config(min_confidence=0))


def estimate_mug(mug, degrees):
    standing = make_transform(Rotation.from_euler("z", degrees, degrees=True).as_matrix(), 0)
    detection = mug[1].estimate(render_on_table(transform_mesh(mug[0], standing)))[0]
    errors = [
        compute_motion(hypothesis.camera_from_object, CAMERA_FROM_TABLE @ standing)
        for hypothesis in detection.hypotheses
    ]
    return detection, np.degrees(np.linalg.norm(np.array(errors)[:, 3:], axis=1))


def test_visible_handle_gives_a_confident_pose(mug):
    detection, errors = estimate_mug(mug, -20)
    assert mug[1].symmetries["mug"].describe() == "not symmetric"
    assert errors[0] < 6
    assert detection.confidence > load_config().min_confidence


@pytest.mark.parametrize("degrees", [70, 90, 115])
def test_occluded_handle_lowers_confidence_but_not_presence(mug, degrees):
    detection, errors = estimate_mug(mug, degrees)
    # The frame does not show this angle, so a few hypotheses sample its range. 15° moves the handle by 0.12 diameters.
    assert errors.min() < 15
    assert len(detection.hypotheses) > 2
    assert detection.confidence < 0.6 < 0.9 < detection.presence


def test_the_covariance_is_tight_and_holds_the_truth(estimator, scene):
    for detection in estimator.estimate(scene.frame):
        error = compute_motion(detection.camera_from_object, scene.ground_truths[detection.object].camera_from_object)
        assert error @ np.linalg.solve(detection.covariance, error) < chi2.ppf(0.99, 6)
        assert (np.sqrt(np.diag(detection.covariance)) < [0.008] * 3 + [0.15] * 3).all()


def test_rotation_error_moves_a_distant_origin(estimator):
    model = estimator.objects["can"]._replace(center=np.array([0.5, -0.2, 0.1]))
    pose = make_transform(Rotation.from_rotvec([1, 2, 3]).as_matrix(), (0, 0, 1))
    truth = make_transform(Rotation.from_rotvec([1e-4, -2e-4, 3e-4]).as_matrix() @ pose[:3, :3], (1e-4, 0, 1))
    at_center, at_origin = compute_motion(pose, truth), compute_motion(*model.to_file_frame(np.stack([pose, truth])))
    moved = translate_to_file_origin(np.outer(at_center, at_center), pose, model)
    assert np.allclose(moved, np.outer(at_origin, at_origin), atol=1e-10)


def test_a_pose_through_the_table_or_another_object_is_not_selected(estimator):
    carton = estimator.objects["carton"]
    size = np.ptp(carton.simplified_mesh.vertices, axis=0)
    lying = make_translation((0, 0, size[2] / 2))
    scene, library = prepare_scene(
        estimator, render_on_table(transform_mesh(Mesh.from_arrays(*carton.simplified_mesh), lying)), carton
    )

    def count_selected(*poses):
        batch = HypothesisBatch.from_poses(
            CAMERA_FROM_TABLE @ np.array([poses]), 0, CPU, logits=5 - np.arange(len(poses))
        )
        owners = torch.full(scene.depth.shape, -1, dtype=torch.int32)
        return len(select_instances(scene, library, batch, [], owners, np.array([9]), 0).instances)

    assert count_selected(lying) == 1
    assert count_selected(lying, make_translation((size[0], 0, 0)) @ lying) == 2
    assert count_selected(lying, make_translation((0.5 * size[0], 0, 0.4 * size[2])) @ lying) == 1
    assert count_selected(make_transform(Rotation.from_euler("x", 90, degrees=True).as_matrix(), (0.2, 0, 0))) == 0


def test_texture_counts_for_a_pose_only_where_the_mesh_has_it(estimator, scene):
    model, weights = estimator.objects["carton"], to_tensor([estimator.scorers.texture.weights], np.float32)
    pose, colors = model.to_centered_frame(scene.ground_truths["carton"].camera_from_object), model.surface.colors

    def compute_logit(colors):
        prepared, library = prepare_scene(
            estimator, scene.frame, model._replace(surface=model.surface._replace(colors=colors))
        )
        batch = HypothesisBatch.from_poses(pose[None, None], 0, CPU)
        score_texture(prepared.data, library.data, weights, batch.flat_records, -1)
        return batch.logits.item()

    assert compute_logit(colors) > 1
    assert compute_logit(np.full_like(colors, colors.mean())) < -1


def test_fragments_are_joined_across_an_occluder_but_not_across_a_gap(estimator):
    def is_joined(depth_between, diameter=0.3):
        depth, model = np.full((480, 640), 1.0, np.float32), estimator.objects["casting"]
        depth[200:260, 250:390], depth[200:260, 300:340] = 0.7, depth_between
        frame, indices = (
            Frame(np.zeros((480, 640, 3), np.uint8), depth, CAMERA),
            np.arange(depth.size).reshape(depth.shape),
        )
        scene, library = prepare_scene(
            estimator, frame, model._replace(surface=model.surface._replace(diameter=diameter))
        )
        fragments = indices[200:260, 250:300], indices[200:260, 340:390]
        pixels = to_tensor(
            [np.random.default_rng(0).choice(part.ravel(), SAMPLE_COUNT) for part in fragments], np.int32
        )
        sizes, objects = to_tensor([3000, 3000], np.int32), to_tensor([0, 0], np.int32)
        regions, _ = join_segments(scene.data, library.data, pixels, sizes, torch.tensor([2.0, 1.5]), objects, 2)
        return regions.tolist() == [0, 0]

    assert is_joined(0.6)
    assert not is_joined(1.0)
    assert not is_joined(0.6, diameter=0.1)


def test_no_copy_in_a_tray_is_confident_of_an_orientation_that_is_hidden(tmp_path):
    # The recess in each block's underside is out of sight, so a rotation by 180 degrees fits as well.
    boxes = [((0.05, 0.035, 0.016), (0, 0, 0.016)), ((0.034, 0.035, 0.008), (-0.008, 0, 0.004))]
    boxes += [((0.016, 0.004, 0.008), (0.017, y, 0.004)) for y in (-0.0155, 0.0155)]
    boxes.append(((0.003, 0.035, 0.008), (0.0235, 0, 0.004)))
    block = Mesh.concatenate(
        [transform_mesh(create_box(np.array(size)), make_translation(center)) for size, center in boxes]
    )
    write_ply(tmp_path / "block.ply", block)
    renderer = SequenceRenderer(1, bin_spread=0.25, roughness=0)
    objects = [(block, make_translation((0.08 * (k % 5 - 2), 0.065 * (k // 5 - 1.5), 0))) for k in range(20)]
    estimator = Estimator(tmp_path / "block.ply", load_config(min_confidence=0))
    detections = [item for item in estimator.estimate(renderer.render_frame(objects)[0]) if item.presence > 0.9]
    assert len(detections) >= 15
    assert max(item.confidence for item in detections) < 0.9
