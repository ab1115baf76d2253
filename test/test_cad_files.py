"""STEP and 3MF files, and the meshes that other projects publish."""

import camera_forms
import numpy as np
import pytest
import trimesh
from cad_forms import write_3mf, write_step
from conftest import assert_pose_near, require_shared_path
from hypothesis import given, settings
from hypothesis import strategies as st
from mesh_forms import create_trimesh

from waldo_ros import Estimator, WaldoError
from waldo_ros.io.mesh_files import METERS_PER_UNIT, read_mesh

SIZES, CENTERS = st.tuples(*[st.floats(0.01, 0.4)] * 3), st.tuples(*[st.floats(-0.5, 0.5)] * 3)
UNITS_3MF = {None: 0.001, "micron": 1e-6, "centimeter": 0.01, "inch": 0.0254, "foot": 0.3048, "meter": 1}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("pièces")


def assert_is_box(mesh_and_center, size, center):
    assert np.ptp(mesh_and_center[0].vertices, axis=0) == pytest.approx(size, abs=1e-6)
    assert mesh_and_center[1] == pytest.approx(center, abs=1e-6)


@settings(max_examples=12)
@given(SIZES, CENTERS, st.sampled_from([*METERS_PER_UNIT]), st.sampled_from(["auto", "mm"]))
def test_step_has_its_declared_size_and_its_own_frame(directory, size, center, unit, mesh_units):
    box = trimesh.creation.box(size).apply_translation(center)
    path = write_step(directory / "box.STP", box.vertices / METERS_PER_UNIT[unit], box.faces, unit)
    assert_is_box(read_mesh(path, mesh_units), size, center)


@given(SIZES, CENTERS, st.sampled_from([*UNITS_3MF]))
def test_3mf_has_its_declared_size_and_its_own_frame(directory, size, center, unit):
    box = trimesh.creation.box(size).apply_translation(center)
    assert_is_box(
        read_mesh(write_3mf(directory / "box.3mf", box.vertices / UNITS_3MF[unit], box.faces, unit)), size, center
    )


@pytest.mark.parametrize(("suffix", "write", "unit"), [("step", write_step, "mm"), ("3mf", write_3mf, None)])
@pytest.mark.parametrize("fraction", [0, 0.1, 0.5])
def test_truncated_file_is_named_in_a_one_line_error(tmp_path, suffix, write, unit, fraction):
    box = trimesh.creation.box((40, 50, 60))
    path = write(tmp_path / f"box.{suffix}", box.vertices, box.faces, unit)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(WaldoError, match=rf"\A[^\n]*box\.{suffix}[^\n]*\Z"):
        read_mesh(path)


def test_step_part_gives_the_pose_of_its_mesh(tmp_path):
    mesh, (frame, truth, _) = create_trimesh(), camera_forms.scene()
    path = write_step(tmp_path / "casting.step", 1000 * mesh.vertices, mesh.faces[mesh.area_faces > 1e-12], "mm")
    (detection,) = Estimator(path).estimate(frame)
    assert_pose_near(detection.camera_from_object, truth, 4, 4)


@pytest.mark.parametrize(
    ("name", "length", "is_textured"),
    [
        ("3mf/box.3mf", 0.03, False),
        ("gazebo/coke_can/meshes/coke_can.dae", 0.124, True),
        ("gazebo/cordless_drill/meshes/cordless_drill.dae", 0.255, True),
        ("gazebo/hammer/meshes/hammer.dae", 0.335, False),
        ("gazebo/monkey_wrench/meshes/monkey_wrench.dae", 0.391, False),
    ],
)
def test_published_mesh_has_its_true_size_and_texture(name, length, is_textured):
    mesh = read_mesh(require_shared_path(f"data/user_files/{name}"))[0]
    assert np.ptp(mesh.vertices, axis=0).max() == pytest.approx(length, abs=0.001)
    assert mesh.is_textured == is_textured
