"""The YAML file beside a mesh: its units, the real part's color, and its tolerance."""

import shutil
from dataclasses import replace

import camera_forms
import numpy as np
import pytest
import trimesh
from conftest import assert_pose_near
from hypothesis import given
from hypothesis import strategies as st
from table_top import MESHES, place_on_table

from waldo_ros import Cause, Estimator, WaldoError, load_config
from waldo_ros.geometry.mesh import Mesh
from waldo_ros.geometry.transforms import invert_transform
from waldo_ros.io.mesh_files import read_mesh
from waldo_ros.synthetic.sequences import SequenceRenderer


@pytest.fixture(scope="module")
def box_path(tmp_path_factory):
    trimesh.creation.box((8, 4, 6)).export(path := tmp_path_factory.mktemp("objects") / "box v1.2.stl")
    return path


def write_object_file(mesh_path, text):
    mesh_path.with_name(f"{mesh_path.stem}.waldo.yaml").write_text(text)
    return mesh_path


@given(
    st.tuples(*[st.integers(2, 255)] * 3), st.sampled_from(["[{}, {}, {}]", "'#{:02x}{:02X}{:02x}'", "rgb({},{},{})"])
)
def test_units_and_color_override_the_mesh_and_the_setting(box_path, color, template):
    mesh = read_mesh(write_object_file(box_path, f"units: cm\ncolor: {template.format(*color)}"), "mm")[0]
    assert np.ptp(mesh.vertices) == pytest.approx(0.08)
    assert mesh.is_textured and np.allclose(255 * mesh.vertex_attributes[:, :3], color)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("color: #ff0000", "in quotes"),
        ("color: [1, 0, 0]", "integers up to 255"),
        ("colour: red", "did you mean 'color'"),
        ("units: yards", "units is 'yards'"),
        ("tolerance_mm: -1", "tolerance_mm is '-1'"),
    ],
)
def test_invalid_object_file_is_named_with_the_cause(box_path, text, message):
    with pytest.raises(WaldoError, match=rf"box v1\.2\.waldo\.yaml.*{message}"):
        read_mesh(write_object_file(box_path, text))


def test_color_any_discards_the_texture(scene, tmp_path):
    for path in (scene.meshes[0], scene.meshes[0].with_suffix(".png")):
        shutil.copy(path, tmp_path)
    assert not read_mesh(write_object_file(tmp_path / scene.meshes[0].name, "color: any"))[0].is_textured


def test_parts_that_differ_only_in_color_are_told_apart(parts, tmp_path):
    colors, renderer = {"red": (200, 40, 40), "blue": (40, 70, 200), "gray": (150, 150, 150)}, SequenceRenderer(3)
    casting = MESHES["casting"]
    poses = {name: place_on_table("casting", x, 0, 25)[1] for name, x in zip(colors, (-0.17, 0, 0.17), strict=True)}
    meshes = {name: Mesh.from_arrays(casting.vertices, casting.faces, np.divide(colors[name], 255)) for name in colors}
    frame = renderer.render_frame([(meshes[name], poses[name]) for name in colors])[0]
    paths = [shutil.copy(parts["casting"], tmp_path / f"{name}.ply") for name in ("red", "blue")]
    estimator = Estimator([write_object_file(path, f"color: {list(colors[path.stem])}") for path in paths])
    for expected_names in (["blue", "red"], ["red"]):
        detections = estimator.estimate(frame)
        assert sorted(detection.object for detection in detections) == expected_names
        for detection in detections:
            truth = invert_transform(renderer.world_from_camera) @ poses[detection.object]
            assert_pose_near(detection.camera_from_object, truth)
        estimator.remove(expected_names[0])


@pytest.mark.parametrize(
    ("scale", "text", "is_reported"),
    [
        (1, "tolerance_mm: 1", True),
        (1.05, "", True),
        (1.05, "tolerance_mm: 1", False),
        (1.08, "", False),
        (1.08, "tolerance_mm: 15", True),
    ],
)
def test_tolerance_decides_whether_a_larger_part_counts(parts, tmp_path, scale, text, is_reported):
    path = write_object_file(shutil.copy(parts["casting"], tmp_path / "casting.ply"), text)
    estimator = Estimator(path, load_config())
    for seed in (7, 8):
        frame = SequenceRenderer(seed, roughness=0.2).render_frame([camera_forms.PART])[0]
        report = estimator.diagnose(replace(frame, depth=scale * frame.depth), exhaustive=False)
        assert len(report.detections) == is_reported
        assert all(diagnosis.cause in (Cause.WRONG_SCALE, Cause.DIFFERENT_PART) for diagnosis in report.diagnoses)
