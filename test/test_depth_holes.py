"""Objects that give no depth: their search, their covariance and their tracks."""

from contextlib import closing
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from table_top import place_on_table

from waldo_ros import Estimator, Mask, Tracker
from waldo_ros.geometry.transforms import compute_motion, invert_transform
from waldo_ros.hypotheses import get_poses, view_records
from waldo_ros.objects.rendering import render_mesh
from waldo_ros.objects.views import compute_support_functions
from waldo_ros.proposals.silhouettes import propose_from_silhouettes
from waldo_ros.scene.holes import find_holes
from waldo_ros.synthetic.depth_holes import blank_depth
from waldo_ros.synthetic.sequences import SequenceRenderer, add_temporal_noise
from waldo_ros.tracking.results import State

RENDERER = SequenceRenderer(4)
CAMERA_FROM_WORLD = invert_transform(RENDERER.world_from_camera)
CASTING, BOX = place_on_table("casting", -0.08, 0), place_on_table("box", 0.12, 0.03)


@pytest.fixture(scope="module")
def part_estimator(parts, cache):
    return Estimator([parts["casting"], parts["box"]])


def render_mask(posed_mesh):
    return render_mesh(posed_mesh[0], CAMERA_FROM_WORLD @ posed_mesh[1], RENDERER.camera, 480, 640).depth > 0


def render_blanked(blanked, others=(), fraction=1.0):
    frame = RENDERER.render_frame([blanked, *others])[0]
    return blank_depth(frame, render_mask(blanked), fraction, 0.5, np.random.default_rng(0))


def compute_error(model, camera_from_object, true_camera_from_object):
    """In diameters, up to a symmetry."""
    poses = (model.to_centered_frame(pose[None]) for pose in (camera_from_object, true_camera_from_object))
    return model.symmetries.compute_distances(*poses, model.control_points)[0, 0] / model.diameter


@given(st.integers(0, 1 << 30), st.integers(0, 31))
def test_a_roll_shifts_a_support_function_and_a_translation_moves_its_center(seed, shift):
    rng, angle = np.random.default_rng(seed), shift * np.pi / 16
    points, offset = rng.normal(size=(12, 2)), rng.normal(size=2)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    extents, center = compute_support_functions(points)
    moved_extents, moved_center = compute_support_functions(points @ rotation.T + offset)
    assert np.allclose(moved_extents, np.roll(extents, shift))
    assert np.allclose(moved_center, rotation @ center + offset)


def test_a_hole_is_detached_from_a_shadow_and_excluded_by_masks():
    frame, mask = RENDERER.render_frame([BOX])[0], render_mask(BOX)
    row = int(np.argwhere(mask)[:, 0].mean())
    depth = np.where(mask, 0, frame.depth)
    depth[row : row + 8, 200 : np.argwhere(mask)[:, 1].max()] = 0
    frame, expected_area = replace(frame, depth=depth), mask.sum()

    def count_matching_holes(**options):
        detected = find_holes(replace(frame, **options), 0.1, 0.2)
        areas = [cv2.contourArea(hole.hull.astype(np.int32)) for hole in (detected.holes if detected else ())]
        return np.count_nonzero(np.isclose(areas, expected_area, rtol=0.15))

    assert count_matching_holes() >= 1
    assert count_matching_holes(masks=[Mask(mask)]) >= 1
    assert count_matching_holes(masks=[Mask(~mask)]) == count_matching_holes(ignored=mask) == 0


def test_a_silhouette_proposes_the_true_rotation_away_from_the_image_center(part_estimator):
    casting, model = place_on_table("casting", -0.18, 0.12, 70), part_estimator.objects["casting"]
    frame = render_blanked(casting)
    holes, indices = find_holes(frame, model.diameter, model.diameter).holes, torch.zeros(1, dtype=torch.int32)
    batch = propose_from_silhouettes(part_estimator.library, frame.camera, holes, indices, 48)
    records, truth = view_records(batch.flat_records.numpy()), model.to_centered_frame(CAMERA_FROM_WORLD @ casting[1])
    motions = np.array([compute_motion(pose, truth) for pose in get_poses(records[records["valid"] != 0])])
    distances, angles = np.linalg.norm(motions.reshape(-1, 2, 3), axis=-1).T
    assert np.any((distances < 0.4 * model.diameter) & (angles < np.radians(15)))


@pytest.mark.parametrize("fraction", [0.5, 0.8, 1.0])
def test_a_part_with_missing_depth_is_reported_once_beside_a_measured_one(part_estimator, fraction):
    detections = part_estimator.estimate(render_blanked(CASTING, [BOX], fraction))
    casting, box = sorted(detections, key=lambda detection: detection.object, reverse=True)
    assert (casting.object, box.object, box.in_depth_hole) == ("casting", "box", False)
    assert casting.in_depth_hole or fraction < 1
    assert (
        compute_error(part_estimator.objects["casting"], casting.camera_from_object, CAMERA_FROM_WORLD @ CASTING[1])
        < 0.1
    )


def test_the_covariance_of_a_part_with_no_depth_is_wider_and_holds_the_truth(part_estimator):
    (measured,) = part_estimator.estimate(RENDERER.render_frame([CASTING])[0])
    (blanked,) = part_estimator.estimate(render_blanked(CASTING))
    assert np.trace(blanked.covariance[3:, 3:]) > 2 * np.trace(measured.covariance[3:, 3:])
    assert measured.residual > 0 == blanked.residual
    error = compute_motion(blanked.camera_from_object, CAMERA_FROM_WORLD @ CASTING[1])
    assert error @ np.linalg.solve(blanked.covariance, error) < 12.6  # the 95 % quantile for 6 degrees of freedom


def test_textured_objects_with_no_depth_are_found_in_clutter(estimator, scene):
    found_count = 0
    for name, truth in scene.ground_truths.items():
        frame = blank_depth(scene.frame, truth.mask, 1.0, 0.5, np.random.default_rng(0))
        detections = [detection for detection in estimator.estimate(frame) if detection.in_depth_hole]
        for detection in detections:
            assert detection.object == name
            assert compute_error(estimator.objects[name], detection.camera_from_object, truth.camera_from_object) < 0.15
        found_count += len(detections)
    assert found_count >= 2


def test_a_hole_in_the_table_and_an_unknown_part_give_no_pose(part_estimator):
    table = RENDERER.render_frame([])[0]
    for posed_mesh in (CASTING, BOX):
        frame = blank_depth(table, render_mask(posed_mesh), 1.0, 0.5, np.random.default_rng(0))
        assert part_estimator.estimate(frame) == []
    assert part_estimator.estimate(render_blanked(place_on_table("cylinder", 0, 0))) == []


def test_a_part_inside_a_much_larger_hole_gets_no_pose(part_estimator):
    shadow = cv2.dilate(render_mask(CASTING).view(np.uint8), np.ones((141, 141), np.uint8)) != 0
    shadow |= render_mask(BOX)  # an object's hole, so that holes are searched
    frame = RENDERER.render_frame([CASTING, BOX])[0]
    priors = [("casting", CAMERA_FROM_WORLD @ CASTING[1])]
    detections = part_estimator.estimate_with_priors(replace(frame, depth=np.where(shadow, 0, frame.depth)), priors)
    assert all(detection.presence < 0.5 for detection in detections if detection.object == "casting")


def test_a_track_with_no_depth_is_held_while_static_and_withdrawn_when_the_part_moves(part_estimator):
    moved, rng = place_on_table("casting", -0.05, 0.02), np.random.default_rng(0)
    frames = [render_blanked(CASTING)] * 8 + [render_blanked(moved)] * 10 + [RENDERER.render_frame([])[0]] * 2
    with closing(Tracker(part_estimator, 4)) as tracker:
        results = [
            tracker.track(add_temporal_noise(frame, rng), index / 30, RENDERER.world_from_camera)
            for index, frame in enumerate(frames)
        ]
    for index, result in enumerate(results):
        for instance in result.objects:
            truth = (CASTING if index < 8 else moved)[1]
            assert instance.frame_id == "casting_0"
            assert compute_error(part_estimator.objects["casting"], instance.world_from_object, truth) < 0.1
    assert all(result.objects for result in results[:8] + results[16:18])
    assert results[8].objects == results[-1].objects == []
    assert [instance.state for instance in results[-1].lost] == [State.GONE]
