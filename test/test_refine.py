import numpy as np
import pytest
import torch
from reference_scene import INTRINSICS, OBJECT_NAMES, RECORDED, ReferenceCase
from scipy.spatial import cKDTree

from waldo_ros.geometry.transforms import compute_motion, make_translation, transform_points
from waldo_ros.hypotheses import get_poses, view_records
from waldo_ros.kernels.launch import CPU, set_fields
from waldo_ros.kernels.refine import RefinementStep, refine_poses
from waldo_ros.kernels.structs import SceneData
from waldo_ros.kernels.visibility import update_visibility
from waldo_ros.objects.views import ViewBuffer
from waldo_ros.verification.stages import COARSE_SCHEDULE, FINAL_STEP, FINE_STEP, MEDIUM_SCHEDULE

# The release had no color region term.
RELEASE_FINE_STEP, RELEASE_FINAL_STEP = (step._replace(region_weight=0.0) for step in (FINE_STEP, FINAL_STEP))
SCHEDULES = {
    "coarse": COARSE_SCHEDULE,
    "medium": MEDIUM_SCHEDULE,
    "fine": (RELEASE_FINE_STEP,) * 3 + (RELEASE_FINAL_STEP,) * 4,
}


@pytest.fixture(scope="module", params=OBJECT_NAMES)
def case(request):
    return ReferenceCase(request.param)


def refine_batch(case, batch, schedule, information=None):
    refine_poses(case.scene, case.library, case.views, batch.flat_records, schedule, information)
    return get_poses(view_records(batch.flat_records.numpy()))


@pytest.mark.parametrize("name", SCHEDULES)
def test_refined_poses_match_the_release(case, name):
    poses, points = refine_batch(case, case.create_batch(), SCHEDULES[name]), case.recorded["points"][:12].astype(float)
    expected, initial = (transform_points(case.recorded[key], points) for key in (f"{name}_poses", "initial_poses"))
    assert np.linalg.norm(transform_points(poses, points) - expected, axis=-1).max() < 1e-4
    assert np.linalg.norm(initial - expected, axis=-1).max(axis=1).min() > 1e-3


def test_most_poses_converge_to_the_true_pose(case):
    poses = refine_batch(
        case, case.create_batch(), COARSE_SCHEDULE + MEDIUM_SCHEDULE + (FINE_STEP,) * 3 + (FINAL_STEP,) * 4
    )
    errors = np.array([compute_motion(pose, case.recorded["true_pose"]) for pose in poses]).reshape(-1, 2, 3)
    assert np.mean(np.all(np.linalg.norm(errors, axis=-1) < (0.003, np.radians(4)), axis=1)) > 0.9


@pytest.mark.parametrize("scale", [0.93, 1.07])
def test_a_free_scale_converges_to_the_true_size(case, scale):
    batch = case.create_batch(case.recorded["true_pose"][None], scales=scale)
    refine_batch(case, batch, tuple(step._replace(free_scale=True) for step in MEDIUM_SCHEDULE + (FINE_STEP,) * 7))
    assert batch.scales.item() == pytest.approx(1, abs=0.03)


def test_color_regions_correct_a_lateral_offset(case):
    truth = case.recorded["true_pose"]
    start, step = (make_translation((0.004, 0, 0)) @ truth)[None], RefinementStep(1.5, 10, 160)
    schedules = [(step._replace(point_count=40, region_weight=weight),) * 3 for weight in (0.0, 1000.0)]
    informations = torch.zeros(2, 1, 6, 6)
    for schedule, information in zip(schedules, informations, strict=True):
        (pose,) = refine_batch(case, case.create_batch(start), schedule, information)
    # The region term dominates, and the image alone puts the object within a pixel and a half.
    assert informations[1, 0, 0, 0] > 100 * informations[0, 0, 0, 0]
    assert abs(pose[0, 3] / pose[2, 3] - truth[0, 3] / truth[2, 3]) * INTRINSICS[0] < 1.5


def test_the_information_matrix_matches_the_release(case):
    information, expected = torch.zeros(1, 6, 6), case.recorded["information"]
    refine_batch(case, case.create_batch(case.recorded["true_pose"][None]), (RELEASE_FINAL_STEP,), information)
    scales = np.sqrt(np.outer(np.diag(expected), np.diag(expected)))
    assert np.abs((information[0].numpy() - expected) / scales).max() < 0.005


def test_empty_slots_and_poses_with_no_inliers_do_not_move(case):
    poses = np.stack([case.recorded["initial_poses"][0], make_translation((0, 0, -1)), make_translation((50, 0, 1))])
    assert np.allclose(
        refine_batch(case, case.create_batch(poses, valid=[False, True, True]), SCHEDULES["fine"]), poses, atol=1e-6
    )


def test_pixels_of_another_instance_do_not_move_a_pose():
    case = ReferenceCase("casting")
    set_fields(case.scene, SceneData, owners=torch.full(RECORDED["depth"].shape, 3, dtype=torch.int32))
    owner_poses, other = (
        refine_batch(case, case.create_batch(instance_labels=label), COARSE_SCHEDULE) for label in (3, 4)
    )
    assert np.allclose(owner_poses, case.recorded["coarse_poses"], atol=0.002)
    assert np.allclose(other, case.recorded["initial_poses"], atol=1e-6)


def test_a_rendered_view_matches_the_release(case):
    views, recorded = ViewBuffer(1, 1500, 160, CPU), case.recorded
    batch = case.create_batch(recorded["true_pose"][None])
    update_visibility(case.library, len(recorded["vertices"]), batch.flat_records, views.data, max_degrees=0)
    points, expected = set(views.points[0].tolist()), set(recorded["visible_points"].tolist())
    assert len(points & expected) > 0.99 * len(points | expected)
    distances, nearest = cKDTree(recorded["contour"][:, :3]).query(views.contours[0, :, :3])
    assert np.quantile(distances, 0.9) < 0.02 * recorded["diameter"]
    assert np.median(np.sum(views.contours[0, :, 3:].numpy() * recorded["contour"][nearest, 3:], axis=1)) > 0.97
