import numpy as np
import pytest
import torch
from conftest import assert_pose_near

from waldo_ros import Estimator, Frame, Mask, WaldoError, load_config
from waldo_ros.io.mesh_files import read_mesh
from waldo_ros.synthetic.scenes import generate_scene
from waldo_ros.synthetic.shapes import SHAPE_GENERATORS


def test_finds_every_object_with_no_masks(estimator, scene):
    detections = estimator.estimate(scene.frame)
    assert sorted(detection.object for detection in detections) == sorted(scene.ground_truths)
    assert [detection.confidence for detection in detections] == sorted(
        (detection.confidence for detection in detections), reverse=True
    )
    assert min(truth.visible_fraction for truth in scene.ground_truths.values()) < 0.6
    for detection in detections:
        assert_pose_near(detection.camera_from_object, scene.ground_truths[detection.object].camera_from_object)
        assert detection.visible_fraction == pytest.approx(
            scene.ground_truths[detection.object].visible_fraction, abs=0.15
        )
        assert sum(hypothesis.weight for hypothesis in detection.hypotheses) == pytest.approx(1)
        assert np.array_equal(detection.hypotheses[0].camera_from_object, detection.camera_from_object)


def test_fast_preset_detects_half_visible_objects(estimator, scene):
    detections = {
        detection.object: detection
        for detection in Estimator.from_models(estimator.objects, load_config("fast")).estimate(scene.frame)
    }
    assert detections.keys() >= {name for name, truth in scene.ground_truths.items() if truth.visible_fraction > 0.5}
    for name, detection in detections.items():
        assert_pose_near(detection.camera_from_object, scene.ground_truths[name].camera_from_object)


def test_the_same_frame_gives_the_same_poses(estimator, scene):
    first, second = ([detection.camera_from_object for detection in estimator.estimate(scene.frame)] for _ in range(2))
    assert first
    assert np.array_equal(first, second)


@pytest.mark.parametrize("seed", range(4))
def test_absent_objects_get_no_pose_among_others_of_their_kinds(estimator, seed):
    rng = np.random.default_rng([7, seed])
    assert estimator.estimate(generate_scene([], [kind(rng) for kind in SHAPE_GENERATORS * 3], rng).frame) == []


def test_several_instances_get_one_pose_each(estimator, scene):
    mesh, _ = read_mesh(scene.meshes[3])
    copies = generate_scene([mesh] * 8, [], np.random.default_rng(3))
    detections = estimator.estimate(copies.frame)
    centers = np.array([target.camera_from_object[:3, 3] for target in copies.targets])
    nearest = [
        int(np.linalg.norm(centers - detection.camera_from_object[:3, 3], axis=1).argmin()) for detection in detections
    ]
    assert len(set(nearest)) == len(nearest)
    assert set(nearest) >= {k for k, target in enumerate(copies.targets) if target.visible_fraction > 0.7}
    for detection, k in zip(detections, nearest, strict=True):
        assert detection.object == "casting"
        assert_pose_near(detection.camera_from_object, copies.targets[k].camera_from_object)


@pytest.mark.parametrize("size", [0.8, 1.25])
def test_wrong_scale_gives_no_pose_and_the_scale_is_reported(estimator, scene, caplog, size):
    caplog.set_level("INFO")
    assert estimator.estimate(Frame(scene.frame.rgb, scene.frame.depth * size, scene.frame.camera)) == []
    assert f"at about {size} times its size" in caplog.text


def test_masks_confine_the_search(estimator, scene):
    frame = Frame(scene.frame.rgb, scene.frame.depth, scene.frame.camera, [Mask(scene.ground_truths["carton"].mask)])
    (detection,) = estimator.estimate(frame)
    assert_pose_near(detection.camera_from_object, scene.ground_truths["carton"].camera_from_object)
    assert estimator.estimate(Frame(frame.rgb, frame.depth, frame.camera, [])) == []


@pytest.mark.parametrize("hole", [0, np.nan, np.inf, -1])
def test_frame_without_depth_gives_no_poses_and_logs_the_cause(estimator, scene, caplog, hole):
    assert estimator.estimate(Frame(scene.frame.rgb, np.full_like(scene.frame.depth, hole), scene.frame.camera)) == []
    assert "no valid depth" in caplog.text


@pytest.mark.parametrize("kind", ["wall", "noise", "speck", "near", "black"])
def test_degenerate_frames_give_no_poses(estimator, scene, kind):
    rng, rgb, depth = np.random.default_rng(0), scene.frame.rgb, np.ones_like(scene.frame.depth)
    if kind == "noise":
        depth = rng.uniform(0.3, 2, depth.shape)
    elif kind == "speck":
        depth[14:], depth[:, 14:] = 0, 0
    elif kind == "near":
        depth *= 0.031
    elif kind == "black":
        rgb = rgb * 0
    assert estimator.estimate(Frame(rgb, depth, scene.frame.camera)) == []


def test_the_cache_is_keyed_by_content_not_by_name(estimator, scene):
    swapped = Estimator({"can": scene.meshes[0]})
    assert swapped.objects["can"].diameter == estimator.objects["carton"].diameter != estimator.objects["can"].diameter


@pytest.mark.parametrize(
    ("settings", "words"), [({"device": "abacus"}, "device 'abacus'"), ({"backbone": "/no/such/directory"}, "backbone")]
)
def test_invalid_settings_are_named_in_the_error(scene, settings, words):
    with pytest.raises(WaldoError, match=words):
        Estimator(scene.meshes, load_config(**settings))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_agrees_with_the_cpu(scene):
    on_cpu, on_cuda = (
        {
            detection.object: detection.camera_from_object
            for detection in Estimator(scene.meshes, config).estimate(scene.frame)
        }
        for config in (load_config("gpu", device="cpu"), load_config("gpu", device="cuda"))
    )
    assert on_cpu.keys() == on_cuda.keys() == scene.ground_truths.keys()
    for name, pose in on_cpu.items():
        assert_pose_near(on_cuda[name], pose, millimeters=2, degrees=2)
