import json

import cv2
import numpy as np
import pytest
import trimesh
import yaml
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from waldo_ros import Camera, WaldoError, load_config, read_frame
from waldo_ros.geometry.transforms import make_transform
from waldo_ros.io.bop import Result, read_results, write_results
from waldo_ros.io.camera_files import read_calibration
from waldo_ros.io.images import read_depth
from waldo_ros.io.mesh_files import read_mesh
from waldo_ros.objects.rendering import render_mesh

INTRINSICS = st.tuples(*[st.floats(1, 5000)] * 4)


@pytest.fixture(scope="module")
def temporary_file(tmp_path_factory):
    return tmp_path_factory.mktemp("files") / "file"


def generate_camera_files(k):
    flat = k.ravel().tolist()
    rows = ["\t".join(f"{value:.18e}" for value in row) for row in k]
    yield "\n".join(rows)
    yield "\ufeff# intrinsics: color\r\n" + "\r\n".join(row.replace("\t", ", ") for row in rows) + "\r\n\r\n"
    yield json.dumps(k.tolist())
    yield json.dumps({"cam_K": flat}, indent="\t")
    yield json.dumps({"0": {"cam_K": flat}, "7": {"cam_K": flat}})
    yield json.dumps({"fx": k[0, 0], "fy": k[1, 1], "cx": k[0, 2], "cy": k[1, 2]})
    yield yaml.safe_dump({"image_width": 640, "image_height": 480, "camera_matrix": {"rows": 3, "data": flat}})
    yield yaml.safe_dump({"width": 640, "height": 480, "k": flat, "d": [], "binning_x": 0}) + "---\n"


@given(INTRINSICS)
def test_every_camera_file_format_yields_the_same_intrinsics(temporary_file, intrinsics):
    for text in generate_camera_files(Camera(*intrinsics).matrix):
        temporary_file.write_bytes(text.encode())
        assert read_calibration(temporary_file).camera.intrinsics == pytest.approx(intrinsics), text


@given(st.text('0123456789.e-, \n:[]{}kKd"', max_size=60) | st.binary(max_size=40).map(bytes.hex))
def test_malformed_camera_file_raises_a_one_line_error(temporary_file, text):
    temporary_file.write_text(text)
    with pytest.raises(WaldoError, match=r"\Acamera file [^\n]*\Z"):
        read_calibration(temporary_file)


def test_binning_and_roi_adjust_the_intrinsics(temporary_file):
    roi = {"x_offset": 100, "y_offset": 40, "width": 400, "height": 300}
    k = [500, 0, 319.5, 0, 500, 239.5, 0, 0, 1]
    temporary_file.write_text(
        yaml.safe_dump({"width": 640, "height": 480, "k": k, "binning_x": 2, "binning_y": 2, "roi": roi})
    )
    calibration = read_calibration(temporary_file)
    assert (calibration.camera, calibration.size) == (Camera(250, 250, 109.5, 99.5), (200, 150))


def test_distortion_is_removed_unless_the_images_are_rectified(tmp_path):
    k, d, point = Camera(300, 300, 160, 120).matrix, [-0.3, 0.1, 0.0, 0.0, 0.0], np.array([[0.42, 0.3, 1.0]])
    u, v = np.rint(cv2.projectPoints(point, np.zeros(3), np.zeros(3), k, np.array(d))[0].ravel()).astype(int)
    depth = np.zeros((240, 320), np.float32)
    depth[v - 2 : v + 3, u - 2 : u + 3] = 1
    files = tmp_path / "rgb.png", tmp_path / "depth.npy", tmp_path / "camera.yaml"
    Image.new("RGB", (320, 240)).save(files[0])
    np.save(files[1], depth)
    files[2].write_text(yaml.safe_dump({"k": k.ravel().tolist(), "d": d, "distortion_model": "plumb_bob"}))
    frame = read_frame(*files)
    assert np.allclose(frame.camera.backproject(frame.depth)[frame.depth > 0].mean(axis=0), point[0], atol=0.003)
    assert np.array_equal(read_frame(*files, rectified=True).depth, depth)


def test_every_depth_format_yields_the_same_meters(tmp_path):
    meters = np.random.default_rng(0).integers(300, 2000, (40, 50)).astype(np.float32) / 1000
    Image.fromarray(np.rint(meters * 1000).astype(np.uint16)).save(tmp_path / "mm.png")
    Image.fromarray(np.rint(meters * 10000).astype(np.uint16)).save(tmp_path / "tenths.png")
    Image.fromarray(meters).save(tmp_path / "meters.tiff")
    np.save(tmp_path / "meters.npy", meters.astype(float)[..., None])
    for name, scale in [("mm.png", None), ("tenths.png", 1e-4), ("meters.tiff", None), ("meters.npy", None)]:
        assert np.allclose(read_depth(tmp_path / name, scale), meters), name


@pytest.mark.parametrize(
    ("depth", "message"),
    [
        (np.full((9, 9), 80, np.uint8), "8-bit"),
        (np.full((9, 9, 3), 80, np.uint8), "colorized"),
        (np.full((9, 9), 800.0), "depth scale"),
        (np.array([{"pickled": 1}]), "cannot read"),
    ],
)
def test_invalid_depth_is_rejected(tmp_path, depth, message):
    np.save(tmp_path / "depth.npy", depth)
    with pytest.raises(WaldoError, match=message):
        read_depth(tmp_path / "depth.npy")


@pytest.mark.parametrize("scale", [1, 1000])
@pytest.mark.parametrize("suffix", ["obj", "PLY", "glb", "stl", "dae", "off"])
def test_every_mesh_format_yields_the_same_meters(tmp_path, suffix, scale):
    part = trimesh.creation.box((0.1, 0.04, 0.06)).apply_translation((0.5, 0, -0.2)).apply_scale(scale)
    part.export(tmp_path / f"a pièce.{suffix}", file_type=suffix.lower())
    mesh, center = read_mesh(tmp_path / f"a pièce.{suffix}")
    assert np.allclose(np.ptp(mesh.vertices, axis=0), (0.1, 0.04, 0.06), atol=1e-6)
    assert np.allclose(center, (0.5, 0, -0.2), atol=1e-6)
    assert not mesh.is_textured


@pytest.mark.parametrize("suffix", ["obj", "glb"])
def test_texture_is_preserved_across_mesh_formats(scene, tmp_path, suffix):
    trimesh.load(scene.meshes[0]).export(tmp_path / f"carton.{suffix}")
    pose, camera = scene.ground_truths["carton"].camera_from_object, scene.frame.camera
    original, copy = (read_mesh(path)[0] for path in (scene.meshes[0], tmp_path / f"carton.{suffix}"))
    assert copy.is_textured
    assert np.allclose(*(render_mesh(mesh, pose, camera, 480, 640).albedo for mesh in (original, copy)), atol=0.02)


def test_scene_graph_transforms_are_applied(tmp_path):
    parts = trimesh.Scene()
    for x in (0, 0.2):
        parts.add_geometry(trimesh.creation.box((0.05,) * 3), transform=make_transform(np.eye(3), (x, 0, 0)))
    parts.export(tmp_path / "pair.glb")
    assert np.allclose(np.ptp(read_mesh(tmp_path / "pair.glb")[0].vertices, axis=0), (0.25, 0.05, 0.05))


@pytest.mark.parametrize("suffix", ["ply", "obj"])
def test_missing_texture_is_logged_and_the_mesh_still_loads(scene, tmp_path, caplog, suffix):
    path = tmp_path / f"carton.{suffix}"
    if suffix == "obj":
        trimesh.load(scene.meshes[0]).export(path)
        next(tmp_path.glob("*.png")).unlink()
    else:
        path.write_bytes(scene.meshes[0].read_bytes())
    assert not read_mesh(path)[0].is_textured
    assert ".png" in caplog.text


def test_ambiguous_mesh_size_requires_mesh_units(tmp_path):
    trimesh.creation.box((8, 4, 6)).export(tmp_path / "part.stl")
    with pytest.raises(WaldoError, match="--mesh-units"):
        read_mesh(tmp_path / "part.stl")
    assert np.ptp(read_mesh(tmp_path / "part.stl", "cm")[0].vertices) == pytest.approx(0.08)


@given(st.lists(st.floats(-1e3, 1e3), min_size=13, max_size=13))
def test_results_round_trip(temporary_file, values):
    pose = make_transform(np.reshape(values[:9], (3, 3)), values[9:12])
    write_results(temporary_file, [Result(1, 2, 3, values[12], pose, 0.5)])
    (result,) = read_results(temporary_file)
    assert (*result[:4], result.seconds) == (1, 2, 3, values[12], 0.5)
    assert np.allclose(result.camera_from_object, pose)


@pytest.mark.parametrize("separator", ",;\t")
def test_result_columns_are_identified_by_header(temporary_file, separator):
    table = "note|Time|T|R|score|obj_id|im_id|scene_id|\r\nok|0.5|1 2 3|1 0 0 0 1 0 0 0 1|0.9|3|2|1|\r\n"
    temporary_file.write_text(table.replace("|", separator))
    (result,) = read_results(temporary_file)
    assert (*result[:4], result.seconds) == (1, 2, 3, 0.9, 0.5)
    assert np.allclose(result.camera_from_object[:3, 3], (0.001, 0.002, 0.003))


def test_keywords_override_file_and_file_overrides_preset(temporary_file):
    temporary_file.write_text("rounds: 3\npolished: 4\n")
    config = load_config("default", temporary_file, polished=5)
    assert (config.rounds, config.polished) == (3, 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"min_confidense": 0.5}, "did you mean 'min_confidence'"),
        ({"min_confidence": 80}, "min_confidence is 80"),
        ({"preset": "quick"}, "choose from default"),
    ],
)
def test_invalid_setting_is_named_in_the_error(arguments, message):
    with pytest.raises(WaldoError, match=message):
        load_config(arguments.pop("preset", "default"), **arguments)
