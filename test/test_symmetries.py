import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from waldo_ros import Estimator, WaldoError, load_config
from waldo_ros.geometry.mesh import Mesh
from waldo_ros.geometry.symmetries import Symmetries
from waldo_ros.geometry.transforms import make_rotation_about, make_transform
from waldo_ros.objects.surface import sample_surface
from waldo_ros.objects.symmetry_file import build_symmetries_from_axes, read_axes
from waldo_ros.objects.symmetry_search import NEAR_TOLERANCES, find_symmetries
from waldo_ros.objects.templates import compute_template_poses, render_template
from waldo_ros.synthetic.shapes import center_mesh, create_box, generate_texture, transform_mesh
from waldo_ros.synthetic.texture_variants import make_texture_symmetric

RANDOM_GENERATORS = st.integers(0, 2**32 - 1).map(np.random.default_rng)
CONTROL_POINTS = np.random.default_rng(0).normal(0, 0.05, (12, 3))


def sample_pose(rng):
    return make_transform(Rotation.from_quat(rng.normal(size=4)).as_matrix(), rng.normal(0, 0.3, 3))


@pytest.mark.parametrize(
    ("shape", "discrete_count", "axis_count"),
    [
        (trimesh.creation.box((0.09, 0.04, 0.06)), 4, 0),
        (trimesh.creation.box((0.05, 0.05, 0.05)), 24, 0),
        (trimesh.creation.box((0.02, 0.02, 0.3)), 8, 0),
        (trimesh.creation.cylinder(0.04, 0.05, sections=5), 10, 0),
        (trimesh.creation.cylinder(0.03, 0.1), 2, 1),
        (trimesh.creation.cone(0.04, 0.1), 1, 1),
        (trimesh.creation.icosphere(3, 0.04), 1, 3),
    ],
    ids=["box", "cube", "bar", "pentagon", "plain can", "cone", "ball"],
)
def test_symmetries_are_detected_in_any_mesh_orientation(shape, discrete_count, axis_count):
    tilt = sample_pose(np.random.default_rng(1))
    mesh = center_mesh(transform_mesh(Mesh.from_arrays(shape.vertices, shape.faces), tilt))
    templates = [render_template(mesh, pose, False) for pose in compute_template_poses(mesh)]
    symmetries = find_symmetries(sample_surface(templates, mesh.diameter)[0])
    assert (len(symmetries.turns), len(symmetries.axes)) == (discrete_count, axis_count)
    assert axis_count != 1 or abs(symmetries.axes[0] @ tilt[:3, 2]) > np.cos(np.radians(1))


def test_texture_breaks_a_symmetry(estimator):
    assert [estimator.symmetries[name].describe() for name in ("can", "carton")] == ["not symmetric"] * 2


@given(RANDOM_GENERATORS, st.sampled_from([0, 1, 3]))
def test_pose_distance_vanishes_only_for_symmetric_rotations(rng, axis_count):
    frame, pose = sample_pose(rng), sample_pose(rng)
    directions, pivot = frame[:3, :3].T, frame[:3, 3] / 10

    def make_rotation(vector):
        return make_rotation_about(Rotation.from_rotvec(vector).as_matrix(), pivot)

    symmetries = Symmetries(np.stack([np.eye(4), make_rotation(np.pi * directions[1])]), directions[:axis_count], pivot)
    equivalent = (
        pose
        @ symmetries.turns[rng.integers(2)]
        @ make_rotation(rng.uniform(-3, 3, axis_count) @ directions[:axis_count])
    )
    assert np.allclose(symmetries.find_nearest_equivalent(equivalent, pose), pose)
    tilted = pose @ make_rotation(0.7 * directions[2])
    assert (symmetries.compute_distances(tilted[None], pose[None], CONTROL_POINTS) > 0.01) == (axis_count < 3)


@pytest.fixture
def parse_symmetries(estimator, tmp_path):
    def read(text):
        (tmp_path / "symmetries.yaml").write_text(text)
        ((name, axes),) = read_axes(tmp_path / "symmetries.yaml", ["can", "007"], strict=True).items()
        return build_symmetries_from_axes(name, axes, estimator.objects["can"])

    return read


@pytest.mark.parametrize(
    ("text", "description"),
    [
        ("007: []", "not symmetric"),
        ("can: [{axis: [0, 0, 2], order: 6}, {axis: [1, 0, 0], order: 2}]", "symmetric in 12 orientations"),
        ("can: [{axis: [0, 0, 1]}, {axis: [0, 1, 0], order: 2}]", "about (0, 0, 1), and under a flip of that axis"),
        ("can: [{axis: [0, 0, 1]}, {axis: [0, 1, 0]}]", "under every rotation"),
    ],
)
def test_configured_axes_generate_the_full_symmetry_group(parse_symmetries, text, description):
    assert description in parse_symmetries(text).describe()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cans: []", "'cans'"),
        ("can: [{axis: [0, 1]}]", "can.0.axis"),
        ("can: [{axis: [0, 0, 1], oder: 2}]", "oder"),
        ("can: [{axis: [0, 0, 0]}]", "direction"),
        ("can: [{axis: [0, 0, 1], order: 5}, {axis: [1, 2, 3], order: 3}]", "check their axes"),
        ("can: [{axis: [0, 0, 1]}, {axis: [0, 1, 0], order: 3}]", "rotation of order 2"),
        ("can: [", "cannot read"),
        ("can: [{axis: [0, 0, 1], order: }]", "can.0.order: .*blank"),
        ("can: [{axis: [0, 0, 1], through: null}]", "blank"),
    ],
)
def test_invalid_symmetry_file_is_rejected(parse_symmetries, text, message):
    with pytest.raises(WaldoError, match=message):
        parse_symmetries(text)


def test_configured_continuous_axis_has_large_rotational_variance(estimator, scene, tmp_path):
    (tmp_path / "symmetries.yaml").write_text("can: [{axis: [0, 0, 1], through: [0, 0, 0]}]")
    axial_estimator = Estimator(scene.meshes[1], load_config(symmetries=str(tmp_path / "symmetries.yaml")))
    (detection,) = axial_estimator.estimate(scene.frame)
    axis = scene.ground_truths["can"].camera_from_object[:3, 2]
    variances, directions = np.linalg.eigh(detection.covariance[3:, 3:])
    assert variances[1] < 0.02 < 3 < variances[2]
    assert abs(directions[:, 2] @ axis) > 0.99


def test_carton_with_identical_front_and_back_is_only_nearly_symmetric():
    mesh = make_texture_symmetric(
        create_box(np.array([0.12, 0.16, 0.012]), generate_texture(np.random.default_rng(0))), None
    )
    templates = [render_template(mesh, pose, True) for pose in compute_template_poses(mesh)]
    surface = sample_surface(templates, mesh.diameter)[0]
    assert [len(find_symmetries(surface, *tolerances).turns) for tolerances in ((), (NEAR_TOLERANCES,))] == [1, 2]
