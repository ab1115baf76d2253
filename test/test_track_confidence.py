"""A track's confidence when the object changes unobserved, and when searches disagree with it."""

from contextlib import closing
from dataclasses import replace
from itertools import chain, repeat
from unittest import mock

import numpy as np
import pytest
from conftest import assert_pose_near
from scipy.spatial.transform import Rotation
from table_top import SMALL_IMAGE_SIZE, place_on_table

from waldo_ros import Estimator, Tracker, WaldoError, load_config
from waldo_ros.geometry.transforms import make_transform, make_translation
from waldo_ros.io.mesh_export import write_ply
from waldo_ros.kernels.features import FEATURE_NAMES
from waldo_ros.synthetic.scenarios import generate_sequence
from waldo_ros.synthetic.sequences import SequenceRenderer, add_temporal_noise
from waldo_ros.synthetic.shapes import create_box, generate_can, generate_carton, generate_texture
from waldo_ros.tracking.results import State
from waldo_ros.training.scorers import CONTEXT_FEATURES
from waldo_ros.training.track_confidence import fit_track_confidence, track_sequence
from waldo_ros.verification.cascade import run_cascade

MESHES = {"carton": generate_carton(np.random.default_rng(5)), "can": generate_can(np.random.default_rng(2))}
WALL = create_box(np.array([0.3, 0.02, 0.3]))
RENDERER = SequenceRenderer(9, SMALL_IMAGE_SIZE)


@pytest.fixture(scope="module")
def mesh_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("packages")
    for name, mesh in MESHES.items():
        write_ply(directory / f"{name}.ply", mesh)
    return {name: directory / f"{name}.ply" for name in MESHES}


@pytest.fixture(scope="module")
def package_estimator(mesh_paths):
    return Estimator(mesh_paths, load_config("fast"))


def place_package(name, degrees):
    rotation = Rotation.from_euler("z", degrees, degrees=True).as_matrix()
    return MESHES[name], make_transform(rotation, (0, 0, MESHES[name].vertices[:, 2].max()))


def place_wall(x):
    return WALL, make_translation((x, -0.15, 0.15))


def track_phases(estimator, *phases, search_frames=5):
    """Return the results of each phase, which is a list of posed meshes and a frame count."""
    rng, results, index = np.random.default_rng(0), [], 0
    with closing(Tracker(estimator, search_frames)) as tracker:
        for objects, count in phases:
            frame, indices, index = RENDERER.render_frame(objects)[0], range(index, index + count), index + count
            results.append(
                [tracker.track(add_temporal_noise(frame, rng), k / 30, RENDERER.world_from_camera) for k in indices]
            )
    return results


@pytest.mark.parametrize(
    ("name", "degrees", "hidden_count"), [("carton", 180, 20), ("can", 90, 3), ("can", 180, 0), ("carton", 0, 20)]
)
def test_reappearing_track_has_the_new_orientation_before_any_search(package_estimator, name, degrees, hidden_count):
    before, after = place_package(name, 30), place_package(name, 30 + degrees)
    phases = ([before], 3), ([after, place_wall(0)], hidden_count), ([after], 6)
    first, _, last = track_phases(package_estimator, *phases, search_frames=1000)
    assert first[-1].objects
    for instance in (instance for result in last for instance in result.objects):
        assert_pose_near(instance.world_from_object, after[1], degrees=10)
    assert [instance.id for instance in last[-1].objects + last[-1].unconfirmed] == [0]
    assert last[-1].objects or degrees


@pytest.mark.parametrize("name", MESHES)
def test_half_occluded_object_with_another_texture_is_unconfirmed_but_remains_an_obstacle(package_estimator, name):
    (mesh, pose), wall = place_package(name, 60), place_wall(-0.135)
    replacement = replace(mesh, textures=[generate_texture(np.random.default_rng(1))]), pose
    first, last = track_phases(
        package_estimator, ([(mesh, pose)], 2), ([(mesh, pose), wall], 6), ([replacement, wall], 18)
    )[1:]
    assert 0.3 < first[-1].objects[0].visible_fraction < 0.6
    assert not any(result.objects for result in last)
    (lost,) = last[-1].lost
    assert (lost.state, lost.confidence) == (State.HIDDEN, 0)
    assert_pose_near(lost.world_from_object, pose, degrees=10)


def test_confidence_follows_later_searches_down_and_up(package_estimator):
    (detection,) = package_estimator.estimate(RENDERER.render_frame([carton := place_package("carton", 30)])[0])
    confidences = chain([0.92], [0.63] * 5, repeat(0.99))

    def estimate_with_priors(*_):
        return [replace(detection, confidence=next(confidences))]

    with mock.patch.object(package_estimator, "estimate_with_priors", estimate_with_priors):
        (results,) = track_phases(package_estimator, ([carton], 19), search_frames=2)
    assert results[0].objects[0].confidence == pytest.approx(0.92)
    assert not any(result.objects for result in results[3:13])
    assert results[12].unconfirmed[0].confidence == pytest.approx(0.63, abs=0.03)
    assert [(instance.id, instance.confidence > 0.95) for instance in results[-1].objects] == [(0, True)]


def test_tracking_scorer_gets_zero_for_the_features_that_were_zero_in_its_fit(package_estimator):
    batches = []

    def run_observed_cascade(context, *arguments):
        return run_cascade(replace(context, observer=batches.append), *arguments)

    with mock.patch("waldo_ros.tracking.region_of_interest.run_cascade", run_observed_cascade):
        track_phases(package_estimator, ([place_package("carton", 0)], 2))
    is_zero = ~np.concatenate([batch.features for batch in batches]).any(axis=0)
    assert set(CONTEXT_FEATURES) <= set(np.array(FEATURE_NAMES)[is_zero])
    first_hole_feature = FEATURE_NAMES.index("hole_edge_fraction")
    assert is_zero[first_hole_feature:].all()  # the part has depth
    assert is_zero[:first_hole_feature].mean() < 0.4


def test_tracker_follows_objects_that_are_added_to_or_removed_from_its_estimator(mesh_paths, parts):
    estimator = Estimator(mesh_paths["can"], load_config("fast"))
    frame = RENDERER.render_frame([place_on_table("casting", 0, 0)])[0]
    with closing(Tracker(estimator)) as tracker:
        assert not tracker.track(frame, 0).objects
        estimator.add("casting", parts["casting"])
        assert [instance.frame_id for instance in tracker.track(frame, 1).objects] == ["casting_0"]
        estimator.remove("casting")
        result = tracker.track(frame, 1.03)
        assert result.objects + result.lost == []


@pytest.mark.parametrize(
    ("seconds", "pose"),
    [
        (np.nan, np.eye(4)),
        (0, np.eye(3)),
        (0, np.diag([1, 1, np.inf, 1])),
        (0, np.diag([1000, 1000, 1000, 1])),
        (0, make_translation((1, 0, 0)).T),
    ],
)
def test_invalid_time_or_camera_pose_is_rejected(package_estimator, seconds, pose):
    with closing(Tracker(package_estimator)) as tracker, pytest.raises(WaldoError, match="must be"):
        tracker.track(RENDERER.render_frame([])[0], seconds, pose)


def test_fit_separates_right_from_wrong_poses_of_a_generated_swap(package_estimator):
    samples = [
        track_sequence(package_estimator, generate_sequence(MESHES, "visible swap", seed), "visible swap")
        for seed in (1, 2, 3)
    ]
    features, correct = (
        np.concatenate([getattr(sample, name) for sample in samples]) for name in ("features", "correct")
    )
    assert 0.5 < correct.mean() < 1
    probabilities = fit_track_confidence(samples).compute_probabilities(features)
    assert np.median(probabilities[~correct]) < 0.5 < 0.9 < np.median(probabilities[correct])
