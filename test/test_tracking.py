"""The tracker, on generated video and on a real handover."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from conftest import assert_pose_near, require_shared_path
from table_top import SMALL_IMAGE_SIZE, create_touching_castings, place_on_table

from waldo_ros import Estimator, Frame, Tracker, WaldoError, load_config
from waldo_ros.evaluation.localization import create_dataset_estimator
from waldo_ros.geometry.transforms import compute_motion, make_translation
from waldo_ros.io.bop import list_images
from waldo_ros.synthetic.sequences import SequenceRenderer, add_temporal_noise, make_table_camera_pose
from waldo_ros.synthetic.shapes import create_box
from waldo_ros.tracking.results import State
from waldo_ros.tracking.stamped_frame import StampedFrame, Workspace


@pytest.fixture(scope="module")
def primitive_estimator(parts, cache):
    return Estimator([parts["box"], parts["cylinder"]])


@pytest.fixture(scope="module")
def casting_estimator(parts, cache):
    return Estimator([parts["casting"]], load_config("fast"))


def track_sequence(estimator, renderer, scenes, search_frames=1000):
    """Yield each scene's world-frame tracking result and true visible fractions. None repeats the previous scene."""
    rng = np.random.default_rng(0)
    with closing(Tracker(estimator, search_frames)) as tracker:
        for k, objects in enumerate(scenes):
            if objects is not None:
                frame, visible = renderer.render_frame(objects)
            yield tracker.track(add_temporal_noise(frame, rng), k / 30, renderer.world_from_camera), visible


def test_static_box_and_cylinder_neither_flip_nor_jitter(primitive_estimator):
    scenes = [[place_on_table("box", -0.08, 0), place_on_table("cylinder", 0.08, 0.02)], *[None] * 299]
    results = [result for result, _ in track_sequence(primitive_estimator, SequenceRenderer(1), scenes, 100)]
    for name in ("box", "cylinder"):
        track = [next(instance for instance in result.objects if instance.object == name) for result in results]
        assert {instance.id for instance in track} == {0}
        motions = np.array(
            [compute_motion(track[150].world_from_object, instance.world_from_object) for instance in track]
        )
        deviations = np.linalg.norm((motions - motions.mean(axis=0)).reshape(-1, 2, 3), axis=-1)
        jitter = np.sqrt(np.mean(deviations**2, axis=0))
        assert jitter[0] < 0.001 and np.degrees(jitter[1]) < 0.5
        assert np.degrees(deviations[:, 1].max()) < 2


def test_track_persists_under_partial_occlusion_and_is_lost_under_full_occlusion(casting_estimator):
    part, occluder = place_on_table("casting", 0, 0), create_box(np.array([0.3, 0.02, 0.3]))
    occluder_positions = [*np.linspace(-0.27, -0.03, 25), *np.linspace(-0.03, -0.27, 9)]
    results = list(
        track_sequence(
            casting_estimator,
            SequenceRenderer(2, SMALL_IMAGE_SIZE),
            [[part, (occluder, make_translation((x, -0.13, 0.15)))] for x in occluder_positions],
            12,
        )
    )
    first = results[0][0].objects[0]
    for result, (visible, _) in results[:25]:
        assert len(result.objects) == 1 or visible < 0.15
        for instance in result.objects:
            assert_pose_near(instance.world_from_object, part[1])
            assert abs(instance.visible_fraction - visible) < 0.15
            assert 0.9 <= instance.confidence < first.confidence or visible > 0.3
    assert any(0.1 < visible[0] < 0.25 and result.objects for result, visible in results)
    occluded_result = results[25][0]
    assert not occluded_result.objects
    assert [(instance.id, instance.state) for instance in occluded_result.lost] == [(0, State.HIDDEN)]
    assert [instance.id for instance in results[-1][0].objects] == [0]


def test_identical_parts_that_cross_keep_their_ids(casting_estimator):
    scenes = [
        [place_on_table("casting", x, 0.05), place_on_table("casting", -x, -0.06)] for x in np.linspace(-0.13, 0.13, 27)
    ]
    ids = set()
    for (result, _), objects in zip(
        track_sequence(casting_estimator, SequenceRenderer(3, SMALL_IMAGE_SIZE), scenes, 13), scenes, strict=True
    ):
        near, far = sorted(result.objects, key=lambda instance: instance.world_from_object[1, 3])
        assert_pose_near(far.world_from_object, objects[0][1], 8, 6)
        assert_pose_near(near.world_from_object, objects[1][1], 8, 6)
        ids.add((near.id, far.id))
    assert len(ids) == 1


def test_removed_part_is_marked_gone_and_reidentified_at_a_new_position(casting_estimator):
    scenes = [
        [place_on_table("casting", -0.1, 0)],
        None,
        [],
        None,
        [place_on_table("casting", 0.1, 0.03, 70)],
        *[None] * 5,
    ]
    results = [
        result for result, _ in track_sequence(casting_estimator, SequenceRenderer(4, SMALL_IMAGE_SIZE), scenes, 4)
    ]
    assert (results[2].objects, [instance.state for instance in results[2].lost]) == ([], [State.GONE])
    assert ([instance.id for instance in results[-1].objects], results[-1].lost) == ([0], [])
    assert_pose_near(results[-1].objects[0].world_from_object, scenes[4][0][1])


def test_search_keeps_all_tracks_when_instances_exceed_the_refinement_limit(casting_estimator):
    # The rear copies are 60 % visible, and their confidence is near the default threshold.
    estimator = Estimator.from_models(casting_estimator.objects, load_config("fast", min_confidence=0.6))
    tray = create_touching_castings(18, 6)
    results = [
        result for result, _ in track_sequence(estimator, SequenceRenderer(3, (640, 480)), [tray, *[None] * 12], 1)
    ]
    assert not any(result.lost for result in results)
    assert len(results[-1].objects) == len(tray)


def test_delayed_search_result_is_propagated_to_the_current_frame(casting_estimator):
    scenes = [[], *([place_on_table("casting", 0.01 * k - 0.1, 0, 3 * k)] for k in range(12))]
    results = [
        result for result, _ in track_sequence(casting_estimator, SequenceRenderer(4, SMALL_IMAGE_SIZE), scenes, 10)
    ]
    assert [len(result.objects) for result in results] == [0] * 11 + [1] * 2
    assert_pose_near(results[11].objects[0].world_from_object, scenes[11][0][1])


def test_static_part_keeps_its_world_pose_while_the_camera_moves(casting_estimator):
    renderer, part, poses = SequenceRenderer(5, SMALL_IMAGE_SIZE), place_on_table("casting", 0, 0), []
    with closing(Tracker(casting_estimator, 1000)) as tracker:
        for k in range(12):
            renderer.world_from_camera = make_table_camera_pose((0.05 * k - 0.2, -0.4, 0.45))
            poses += [
                instance.world_from_object
                for instance in tracker.track(
                    renderer.render_frame([part])[0], k / 30, renderer.world_from_camera
                ).objects
            ]
    assert len(poses) == 12
    for pose in poses:
        assert_pose_near(pose, poses[0], 2, 2)


def test_uncovered_instances_rank_first_and_workspace_and_ignore_mask_exclude_parts(primitive_estimator):
    below, (mesh, pose) = place_on_table("box", 0, 0, 35), place_on_table("cylinder", 0.035, 0.03)
    renderer = SequenceRenderer(6, SMALL_IMAGE_SIZE)
    frame = renderer.render_frame(
        [below, (mesh, make_translation((0, 0, 0.05)) @ pose), place_on_table("cylinder", -0.17, 0)]
    )[0]

    def track_frame(frame, workspace=None):
        with closing(Tracker(primitive_estimator)) as tracker:
            return tracker.process_frame(StampedFrame(frame, 0, renderer.world_from_camera, workspace)).objects

    *uncovered, covered = track_frame(frame)
    on_top = max(uncovered, key=lambda instance: instance.world_from_object[2, 3])
    assert [instance.covered_by for instance in uncovered] == [(), ()]
    assert (covered.object, covered.covered_by) == ("box", (on_top.frame_id,))
    left_workspace = Workspace(
        corners=np.array([[-0.3, -0.2, -0.1], [-0.1, 0.2, 0.3]]), box_from_camera=renderer.world_from_camera
    )
    right_ignored = replace(frame, ignored=np.indices(frame.depth.shape)[1] > 150)
    for (only,) in (track_frame(frame, left_workspace), track_frame(right_ignored)):
        assert only.world_from_object[0, 3] == pytest.approx(-0.17, abs=0.01)
    assert track_frame(frame, Workspace(far=0.4)) == []


def test_out_of_order_frame_is_rejected_but_a_clock_reset_is_accepted(casting_estimator):
    frame = SequenceRenderer(4, SMALL_IMAGE_SIZE).render_frame([place_on_table("casting", 0, 0)])[0]
    with closing(Tracker(casting_estimator)) as tracker:
        tracker.track(frame, 100)
        with pytest.raises(WaldoError, match="older"):
            tracker.track(frame, 99.9)
        assert [instance.id for instance in tracker.track(frame, 3).objects] == [0]


def test_real_bottle_is_tracked_lost_in_blank_frames_and_reidentified():
    root = require_shared_path("data/mustard")
    images, tracked_indices = list_images(root)[40:140], []
    with closing(Tracker(create_dataset_estimator(root, None, load_config()), 20)) as tracker:
        for k, image in enumerate(images):
            frame, blank = image.read_frame(), 25 <= k < 40
            result = tracker.track(
                Frame(frame.rgb * (not blank), frame.depth * (not blank), frame.camera), image.seconds
            )
            assert [instance.id for instance in result.objects + result.lost] == [0]
            assert not (blank and result.objects)
            for instance in result.objects:
                assert_pose_near(instance.world_from_object, image.get_ground_truths()[0].camera_from_object, 15, 10)
                tracked_indices.append(k)
    assert set(tracked_indices) >= {*range(25), *range(80, 100)}
