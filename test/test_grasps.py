import numpy as np
from scipy.spatial.transform import Rotation

from waldo_ros.geometry.symmetries import Symmetries
from waldo_ros.geometry.transforms import make_transform, make_translation
from waldo_ros.picking.grasps import AXIS_SAMPLE_COUNT, expand_grasps

WORLD_FROM_OBJECT = make_transform(Rotation.from_rotvec([1, 2, 3]).as_matrix(), (0.1, 0.2, 0.7))
ROTATION_Z_180 = np.diag([-1.0, -1, 1, 1])


def test_grasp_valid_under_every_hypothesis_has_the_full_score():
    handle, rim = make_translation((0.06, 0, 0)), make_translation((0, 0.04, 0.05))
    asymmetric = Symmetries(np.eye(4)[None], np.zeros((0, 3)), np.zeros(3))
    ranked = expand_grasps(
        np.stack([handle, rim, ROTATION_Z_180 @ rim]),
        [(WORLD_FROM_OBJECT, 0.6), (WORLD_FROM_OBJECT @ ROTATION_Z_180, 0.4)],
        asymmetric,
    )
    assert [(grasp.source, grasp.score) for grasp in ranked] == [(0, 0.6), (1, 1), (2, 1)]
    assert np.allclose(ranked[0].world_from_gripper, WORLD_FROM_OBJECT @ handle)


def test_continuous_symmetry_yields_a_ring_of_grasps_about_its_pivot():
    symmetries = Symmetries(np.eye(4)[None], np.array([[0, 0, 1.0]]), np.array([0.01, 0, 0]))
    ranked = expand_grasps(make_translation((0.05, 0, 0)), [(np.eye(4), 1.0)], symmetries)
    positions = np.array([grasp.world_from_gripper[:3, 3] for grasp in ranked])
    assert [grasp.score for grasp in ranked] == [1] * AXIS_SAMPLE_COUNT
    assert np.allclose(np.linalg.norm(positions - symmetries.pivot, axis=1), 0.04)
    assert np.allclose(positions.mean(axis=0), symmetries.pivot)
