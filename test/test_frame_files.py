"""Frames as users save them: other tools' camera files, NumPy archives, unaligned depth and point clouds."""

import json
import zipfile

import camera_forms
import cv2
import numpy as np
import pytest
import trimesh
import yaml
from conftest import assert_pose_near, require_shared_path, run_waldo_in_process, save_frame_files
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation

from waldo_ros import Camera, Frame, WaldoError, read_frame
from waldo_ros.io.camera_files import read_calibration
from waldo_ros.io.images import read_depth

INTRINSICS = st.tuples(st.floats(300, 900), st.floats(300, 900), st.floats(300, 340), st.floats(220, 260))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("frames")


def write_camera_files(directory, fx, fy, cx, cy):
    """Yield each file, and whether it states the image's size."""
    k, visp = Camera(fx, fy, cx, cy).matrix, {"px": fx, "py": fy, "u0": cx, "v0": cy}
    model = "".join(f"<{name}>{value}</{name}>" for name, value in visp.items())
    texts = {
        "megapose.json": json.dumps({"K": k.tolist(), "resolution": [480, 640]}),
        "kalibr.yaml": yaml.safe_dump({"cam0": {"intrinsics": [fx, fy, cx, cy], "resolution": [640, 480]}}),
        "visp.json": json.dumps({"w": 640, "h": 480, "model": "perspectiveProjWithoutDistortion", **visp}),
        "visp.xml": '<?xml version="1.0"?><root><camera><image_width>640</image_width>'
        f"<image_height>480</image_height><model>{model}</model></camera></root>",
        "m3t.yaml": "%YAML:1.2\n"
        + yaml.safe_dump({"intrinsics": {"f_u": fx, "f_v": fy, "pp_x": cx, "pp_y": cy, "width": 640, "height": 480}}),
    }
    for name, text in texts.items():
        (directory / name).write_text(text)
        yield directory / name, True
    storage = cv2.FileStorage(str(directory / "opencv.xml"), cv2.FILE_STORAGE_WRITE)
    storage.write("camera_matrix", k)
    storage.release()
    np.save(directory / "k.npy", k)
    np.savez(directory / "calibration.npz", mtx=k, dist=np.zeros((1, 5)), rvecs=np.zeros((20, 3, 1)))
    yield from ((directory / name, False) for name in ("opencv.xml", "k.npy", "calibration.npz"))


@given(INTRINSICS)
def test_camera_files_of_other_tools_yield_the_same_calibration(directory, intrinsics):
    for path, has_size in write_camera_files(directory, *intrinsics):
        calibration = read_calibration(path)
        assert calibration.camera.intrinsics == pytest.approx(intrinsics), path
        assert calibration.size == ((640, 480) if has_size else None), path


def test_distortion_is_read_from_visp_and_from_an_archive(directory):
    (directory / "visp.json").write_text(json.dumps({"px": 600, "py": 600, "u0": 320, "v0": 240, "kud": -0.2}))
    np.savez(directory / "calibration.npz", mtx=Camera(600, 600, 320, 240).matrix, dist=[[-0.2, 0, 0, 0]])
    for name in ("visp.json", "calibration.npz"):
        assert read_calibration(directory / name).distortion == (-0.2, 0, 0, 0)


def test_intrinsics_of_a_wider_mode_are_refused(tmp_path):
    save_frame_files(Frame(np.zeros((480, 640, 3), np.uint8), np.ones((480, 640)), Camera(1, 1, 1, 1)), tmp_path)
    np.save(tmp_path / "k.npy", Camera(610, 610, 426, 238).matrix)
    with pytest.raises(WaldoError, match="another size, 848x480"):
        read_frame(tmp_path / "rgb.png", tmp_path / "depth.png", tmp_path / "k.npy")


@given(st.integers(0, 99), st.sampled_from([np.savez, np.savez_compressed]), st.booleans())
def test_depth_is_found_among_an_archives_other_members(directory, seed, save, has_other_image):
    millimeters = np.random.default_rng(seed).integers(300, 2000, (40, 50), np.uint16)
    images = {"Depth": millimeters[None], "amplitude": np.ones((40, 50))} if has_other_image else {"data": millimeters}
    save(directory / "frame.npz", width=[50], name="left", k=np.eye(3), **images)
    with zipfile.ZipFile(directory / "frame.npz", "a") as archive:
        archive.writestr("stamp.npy", b"\x93NUMPY\x01\x00\x10\x00{'descr': '<?24'")
    assert np.allclose(read_depth(directory / "frame.npz"), millimeters / 1000)


@given(st.sampled_from(["npy", "npz"]), st.floats(0, 0.99))
def test_truncated_array_raises_a_one_line_error(directory, suffix, fraction):
    (np.save if suffix == "npy" else np.savez_compressed)(path := directory / f"cut.{suffix}", np.ones((40, 50)))
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(WaldoError, match=r"\Acannot read depth image [^\n]*\Z"):
        read_depth(path)


def test_archive_with_two_unnamed_images_is_refused(directory):
    np.savez(directory / "two.npz", left=np.ones((40, 50)), right=np.ones((40, 50)))
    with pytest.raises(WaldoError, match=r"several images \(left, right"):
        read_depth(directory / "two.npz")


def write_pcd(path, points, colors=None):
    header = f"FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nCOUNT 1 1 1\nWIDTH {len(points)}\nHEIGHT 1\nPOINTS {len(points)}"
    path.write_bytes(f"VERSION 0.7\n{header}\nDATA binary\n".encode() + points.astype("<f4").tobytes())
    return path


def write_ply(path, points, colors=None):
    trimesh.PointCloud(points, colors).export(path)
    return path


@pytest.mark.parametrize(("name", "write"), [("scan.ply", write_ply), ("scan.pcd", write_pcd)])
@settings(max_examples=15)
@given(INTRINSICS, st.integers(0, 99), st.sampled_from([1, 1000]))
def test_shuffled_cloud_is_restored_to_its_rays(directory, name, write, intrinsics, seed, scale):
    rng = np.random.default_rng(seed)
    camera = Camera(intrinsics[0], intrinsics[0] * intrinsics[2] / 320, intrinsics[2] / 4, intrinsics[3] / 4)
    depth = rng.uniform(0.5, 1, (120, 160)).astype(np.float32)
    points = rng.permutation(camera.backproject(depth)[rng.random(depth.shape) > 0.1])
    frame = read_frame(None, write(directory / name, scale * points))
    restored = frame.camera.backproject(frame.depth)[frame.depth > 0]
    assert frame.shape_only and len(restored) == len(points)
    assert cKDTree(points).query(restored)[0].max() < 5e-5


def test_cloud_with_irregular_rays_keeps_its_surface(directory):
    rays = Camera(500, 500, 100, 75).backproject(np.ones((150, 200), np.float32)).reshape(-1, 3)
    rays = Rotation.from_rotvec([0.1, 0.05, 0.03]).apply(rays)
    frame = read_frame(None, write_ply(directory / "scan.ply", 0.7 * rays / rays[:, 2:]))
    assert np.mean(np.abs(frame.depth[20:-20, 20:-20] - 0.7) < 1e-6) > 0.99


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda points: points * (1, -1, -1), "z forward"),
        (lambda points: points[:500], "at least 1000"),
        (lambda points: points * (0, 0, 1), "a few rays"),
    ],
)
def test_cloud_that_is_no_scan_is_refused_with_the_cause(directory, transform, message):
    frame = camera_forms.scene()[0]
    points = transform(frame.camera.backproject(frame.depth)[frame.depth > 0])
    with pytest.raises(WaldoError, match=message):
        read_frame(None, write_ply(directory / "scan.ply", points))


@pytest.mark.parametrize(("name", "write"), [("scan.ply", write_ply), ("scan.pcd", write_pcd)])
def test_truncated_cloud_raises_a_one_line_error(directory, name, write):
    path = write(directory / name, np.random.default_rng(0).random((2000, 3)))
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(WaldoError, match=r"\Acannot read point cloud [^\n]*\Z"):
        read_frame(None, path)


def save_unaligned_depth(frame, directory, form):
    depth_frame, pose = camera_forms.scene()[2], camera_forms.COLOR_FROM_DEPTH.tolist()
    np.save(directory / "raw.npy", depth_frame.depth)
    (directory / "depth.json").write_text(json.dumps({"K": depth_frame.camera.matrix.tolist(), form: pose}))
    files = save_frame_files(frame, directory)
    return *files, "--depth", directory / "raw.npy", "--depth-camera", directory / "depth.json"


def save_intensity(frame, directory):
    Image.fromarray(frame.rgb.mean(axis=2, dtype=np.float32) * 7.3).save(directory / "intensity.tiff")
    return *save_frame_files(frame, directory), "--rgb", directory / "intensity.tiff"


def save_cloud(frame, path, write, has_colors=False):
    is_valid = frame.depth > 0
    return "--depth", write(
        path, 1000 * frame.camera.backproject(frame.depth)[is_valid], frame.rgb[is_valid] if has_colors else None
    )


FORMS = {
    "unaligned depth": lambda frame, directory: save_unaligned_depth(frame, directory, "color_from_depth"),
    "M3T's unaligned depth": lambda frame, directory: save_unaligned_depth(frame, directory, "camera2world_pose"),
    "float intensity": save_intensity,
    "depth alone": lambda frame, directory: save_frame_files(frame, directory)[2:],
    "PCD": lambda frame, directory: save_cloud(frame, directory / "scan.pcd", write_pcd),
    "colored PLY": lambda frame, directory: save_cloud(frame, directory / "scan.PLY", write_ply, True),
    "PLY and an image": lambda frame, directory: (
        *save_frame_files(frame, directory),
        *save_cloud(frame, directory / "scan.ply", write_ply),
    ),
    "a box": lambda frame, directory: (*save_frame_files(frame, directory), "--box", "190,90,320,200"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_frame_yields_the_same_pose(parts, tmp_path, form):
    frame, truth, _ = camera_forms.scene()
    result = run_waldo_in_process(
        "estimate", "--mesh", parts["casting"], *FORMS[form](frame, tmp_path), "--out", tmp_path
    )
    assert result.returncode == 0, result.stderr
    (detection,) = json.loads((tmp_path / "poses.json").read_text())
    assert_pose_near(detection["camera_from_object"], truth, 4, 4)
    assert 0.0001 < detection["residual"] < 0.003
    assert detection["scale"] == pytest.approx(1, abs=0.04)


def test_a_box_elsewhere_yields_no_pose(parts, tmp_path):
    files = save_frame_files(camera_forms.scene()[0], tmp_path)
    run_waldo_in_process("estimate", "--mesh", parts["casting"], *files, "--box", "0,0,120,299", "--out", tmp_path)
    assert json.loads((tmp_path / "poses.json").read_text()) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"boxes": [(200, 100, 80, 60)]}, "left, top, right and bottom"),
        ({"boxes": [(0.1, 0.1, 0.6, 0.7)]}, "not in pixels"),
        ({"depth_camera": "camera.yaml"}, "add color_from_depth"),
        ({"rgb": "depth.png"}, "both color and depth"),
        ({"camera": None}, "give a camera file"),
    ],
)
def test_inconsistent_files_are_refused_with_the_cause(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    save_frame_files(camera_forms.scene()[0], tmp_path)
    with pytest.raises(WaldoError, match=message):
        read_frame(**{"rgb": "rgb.png", "depth": "depth.png", "camera": "camera.yaml"} | options)


def test_published_captures_are_read_as_they_were_saved(monkeypatch):
    monkeypatch.chdir(require_shared_path("data/captures"))
    saved = read_frame("visp_00/rgb.png", "visp_00/depth.npz", "visp_00/camera.json")
    converted = read_frame("visp_00/rgb.png", "visp_00/depth_converted.png", "visp_00/camera_converted.json")
    assert saved.camera == converted.camera and np.array_equal(saved.depth, converted.depth)
    files = [f"m3t_bottle/{name}" for name in ("rgb.png", "depth.png", "camera.yaml")]
    with pytest.raises(WaldoError, match="--depth-camera"):
        read_frame(*files)
    registered = read_frame(*files, depth_camera="m3t_bottle/depth_camera.yaml").depth
    expected = read_frame(files[0], "m3t_bottle/depth_converted.png", files[2]).depth
    assert np.median(np.abs(registered - expected)[expected > 0]) < 0.001
    with pytest.raises(WaldoError, match="another size, 1280x720"):
        read_frame("hub/rgb.png", "hub/depth.png", "hub/camera.npy")
