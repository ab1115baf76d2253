"""Which grasps a gripper can execute, and whether a workspace is empty."""

import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import trimesh
import yaml
from conftest import assert_rejected, run_waldo_in_process, save_frame_files
from table_top import place_on_table

from waldo_ros import Estimator, Gripper, Hypothesis, Tracker, WaldoError, load_config, rank_grasps
from waldo_ros.geometry.transforms import make_local_frames, make_translation
from waldo_ros.picking.workspace import inspect_workspace
from waldo_ros.synthetic.sequences import SequenceRenderer, make_table_camera_pose
from waldo_ros.synthetic.shapes import create_box
from waldo_ros.tracking.stamped_frame import StampedFrame, Workspace

BOX = place_on_table("box", 0, 0, 0)  # 100 x 70 x 50 mm
JAW = {"opening": 0.09, "finger_length": 0.05}
DOWN, X, Y = np.array([0, 0, -1.0]), np.array([1.0, 0, 0]), np.array([0, 1.0, 0])


def make_grasp(position, approach=DOWN, x_axis=X):
    return make_local_frames(np.array(position, float), approach, x_axis)


@pytest.fixture(scope="module")
def estimator(parts):
    return Estimator(parts["box"], load_config("fast"))


def create_renderer():
    renderer = SequenceRenderer(3, roughness=0.3)
    renderer.world_from_camera = make_table_camera_pose((0.03, -0.1, 0.65))
    return renderer


def score_grasps(estimator, world_from_grippers, gripper, obstacles=()):
    """Return the score of each grasp as it is given, among its symmetric copies."""
    renderer = create_renderer()
    frame = renderer.render_frame([BOX, *obstacles])[0]
    detections = estimator.estimate(frame)
    positions = [(renderer.world_from_camera @ detection.camera_from_object)[:3, 3] for detection in detections]
    target = detections[np.linalg.norm(positions, axis=1).argmin()]
    object_from_grippers = np.linalg.inv(BOX[1]) @ world_from_grippers
    ranked = rank_grasps(object_from_grippers, target, frame, estimator.objects, others=detections, gripper=gripper)
    assert [grasp.score for grasp in ranked] == sorted((grasp.score for grasp in ranked), reverse=True)
    poses = renderer.world_from_camera @ [grasp.world_from_gripper for grasp in ranked]
    return [ranked[np.abs(poses - pose).sum(axis=(1, 2)).argmin()].score for pose in world_from_grippers]


def test_with_no_gripper_the_support_blocks_and_a_distant_grasp_misses(estimator):
    grasps = [
        make_grasp((0, 0, 0.03)),
        make_grasp((0, 0, 0.2)),
        make_grasp((0, 0, 0.025), X, Y),
        make_grasp((0, 0, 0.03), -DOWN),
        make_grasp((3, 0, 0.03)),
        make_grasp((0.15, 0, 0.03)),
    ]
    assert score_grasps(estimator, grasps, None) == pytest.approx([1, 1, 1, 0, 0, 0], abs=0.02)


def test_approach_axis_is_configurable(estimator):
    down_along_x = make_grasp((0, 0, 0.03), Y, DOWN)
    assert score_grasps(estimator, [down_along_x], Gripper.create(approach_axis="x"))[0] > 0.9
    assert score_grasps(estimator, [down_along_x], Gripper.create(approach_axis="-x")) == [0]


def test_jaw_must_straddle_the_part_and_clear_the_table(estimator):
    grasps = [
        make_grasp((0, 0, 0.025)),
        make_grasp((0, 0, 0.025), x_axis=Y),  # the box is longer than the opening
        make_grasp((0, 0, -0.006)),
        make_grasp((0, 0, 0.08)),
        make_grasp((0, 0, 0.025), X, DOWN),  # its palm is under the table
    ]
    free, *blocked = score_grasps(estimator, grasps, Gripper.create(**JAW))
    assert free > 0.9 and blocked == [0] * 4


@pytest.mark.parametrize(
    "obstacle",
    [
        (create_box(np.array([0.04, 0.03, 0.06])), make_translation((-0.035, 0.057, 0.03))),
        place_on_table("box", -0.065, 0.078, 0),
        (create_box(np.array([0.01, 0.3, 0.01])), make_translation((-0.055, 0, 0.2))),
    ],
    ids=["unknown thing beside it", "another instance", "bar across the approach"],
)
def test_obstacle_blocks_only_the_grasp_that_meets_it(estimator, obstacle):
    grasps = [make_grasp((-0.035, 0, 0.025)), make_grasp((0.035, 0, 0.025))]
    blocked, free = score_grasps(estimator, grasps, Gripper.create(**JAW), [obstacle])
    assert blocked == 0 and free > 0.9


def test_a_grasp_within_the_margin_ranks_lower_and_one_within_the_clearance_is_blocked(estimator):
    renderer = create_renderer()
    frame = renderer.render_frame([BOX])[0]
    (detection,) = estimator.estimate(frame)
    # A table with no noise, so that a fraction of a millimeter is resolved.
    rays = frame.camera.backproject(np.ones_like(frame.depth)) @ renderer.world_from_camera[2, :3]
    table_depth = (-renderer.world_from_camera[2, 3] / rays).astype(np.float32)
    frame = replace(frame, depth=np.where(frame.depth < table_depth - 0.01, frame.depth, table_depth))
    camera_from_object = np.linalg.inv(renderer.world_from_camera) @ BOX[1]
    detection = replace(
        detection, camera_from_object=camera_from_object, hypotheses=(Hypothesis(camera_from_object, 1),)
    )

    def score_grasp(height, clearance):
        grasps, gripper = [np.linalg.inv(BOX[1]) @ make_grasp((0, 0, height))], {"opening": 0.12, "finger_length": 0.07}
        gripper = Gripper.create(**gripper, clearance=clearance)
        return rank_grasps(grasps, detection, frame, estimator.objects, gripper=gripper)[0].score

    assert score_grasp(0.003, clearance=0) > 0.9
    assert score_grasp(0.0006, clearance=0) == pytest.approx(0.45)
    assert score_grasp(0.003, clearance=0.004) == 0


def test_suction_cup_mesh_must_touch_the_part(estimator, tmp_path):
    trimesh.creation.cylinder(10, 80).apply_translation((0, 0, -40)).export(tmp_path / "cup.stl")
    (tmp_path / "gripper.yaml").write_text("mesh: cup.stl\napproach_distance: 0.05")
    grasps = [make_grasp((0.02, 0, height)) for height in (0.051, 0.07, 0.04)]
    touching, above, inside = score_grasps(estimator, grasps, Gripper.read(tmp_path / "gripper.yaml"))
    assert touching > 0.9 and above == inside == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("opening: 85", "opening is '85'"),
        ("opening: 0.1\nclosing_axis: z", "must differ"),
        ("openning: 0.1", "'opening'"),
    ],
)
def test_invalid_gripper_file_is_named_with_the_cause(tmp_path, text, message):
    (tmp_path / "jaw.yaml").write_text(text)
    with pytest.raises(WaldoError, match=rf"jaw\.yaml.*{message}"):
        Gripper.read(tmp_path / "jaw.yaml")


def test_command_writes_ranked_grasps(parts, tmp_path):
    renderer = create_renderer()
    (tmp_path / "jaw.yaml").write_text(yaml.safe_dump(JAW))
    (path := tmp_path / "grasps.yaml").write_text(yaml.safe_dump({"box": [make_grasp((0, 0, 0)).tolist()]}))
    files = save_frame_files(renderer.render_frame([BOX])[0], tmp_path)
    options = "estimate", "--mesh", parts["box"], *files, "--out", tmp_path, "--grasps", path
    assert run_waldo_in_process(*options, "--gripper", tmp_path / "jaw.yaml").returncode == 0
    (detection,) = json.loads((tmp_path / "poses.json").read_text())
    approaches = [(renderer.world_from_camera @ grasp["camera_from_gripper"])[2, 2] for grasp in detection["grasps"]]
    assert np.round(approaches).tolist() == [-1, -1, 1, 1]
    assert [grasp["score"] > 0.9 for grasp in detection["grasps"]] == [True, True, False, False]
    path.write_text("box: [[1, 2, 3]]")
    assert_rejected(run_waldo_in_process(*options), "grasps.yaml", "4x4")


def inspect_table(estimator, objects, modify_depth=lambda depth: None):
    renderer = create_renderer()
    frame = renderer.render_frame(objects)[0]
    modify_depth(frame.depth)
    workspace = Workspace(
        corners=np.array([(-0.2, -0.15, -0.02), (0.2, 0.15, 0.3)]), box_from_camera=renderer.world_from_camera
    )
    with closing(Tracker(estimator)) as tracker:
        return inspect_workspace(
            tracker.process_frame(StampedFrame(replace(frame), 0, renderer.world_from_camera, workspace))
        )


def test_workspace_is_empty_only_if_nothing_is_in_it(estimator):
    assert inspect_table(estimator, [place_on_table("cylinder", 0.27, 0)]).is_empty
    with_instance = inspect_table(estimator, [BOX])
    assert (with_instance.is_empty, with_instance.instance_count, with_instance.unknown_regions) == (False, 1, [])
    with_stranger = inspect_table(estimator, [place_on_table("cylinder", 0.1, 0.05)])
    ((center, size, has_depth),) = with_stranger.unknown_regions
    assert not with_stranger.is_empty and has_depth
    assert center[:2] == pytest.approx((0.1, 0.05), abs=0.01) and size[:2] == pytest.approx((0.07, 0.07), abs=0.015)


def test_a_part_without_depth_a_lid_or_a_blind_camera_is_not_empty(estimator):
    hole = inspect_table(estimator, [], lambda depth: depth[200:270, 280:350].fill(0))
    assert [region.has_depth for region in hole.unknown_regions] == [False]
    assert not inspect_table(
        estimator, [(create_box(np.array([0.6, 0.5, 0.01])), make_translation((0, 0, 0.4)))]
    ).is_empty
    assert not inspect_table(estimator, [], lambda depth: depth.fill(0)).is_observed
