"""Objects scanned from generated frames, then found with the scan alone."""

import shutil

import camera_forms
import numpy as np
import pytest
import trimesh
from bags import PERIOD, START, create_bag_entries, write_bag
from conftest import assert_pose_near, assert_rejected, run_waldo_in_process, save_frame_files
from table_top import SMALL_IMAGE_SIZE, place_on_table

from waldo_ros import Estimator, Frame, WaldoError, scan_object
from waldo_ros.geometry.transforms import invert_transform, make_translation, transform_points
from waldo_ros.io.frame_lists import list_frame_files
from waldo_ros.io.mesh_files import read_mesh
from waldo_ros.synthetic.sequences import SequenceRenderer, make_table_camera_pose
from waldo_ros.synthetic.shapes import generate_carton

pytest.importorskip("open3d", reason="needs the scan extra; `make test` installs it")

MESH = generate_carton(np.random.default_rng(5))
CARTON = MESH, make_translation((0, 0, MESH.vertices[:, 2].max()))


def render_view(degrees, objects=(CARTON,)):
    """Return the frame and the carton's pose, from a camera on a circle around the table."""
    renderer, angle = SequenceRenderer(7, SMALL_IMAGE_SIZE), np.radians(degrees)
    renderer.world_from_camera = make_table_camera_pose((0.45 * np.sin(angle), -0.45 * np.cos(angle), 0.45))
    return renderer.render_frame(objects)[0], invert_transform(renderer.world_from_camera) @ CARTON[1]


def test_scan_of_several_views_is_accurate_and_is_found_from_a_new_view(tmp_path):
    frames, truths = zip(*(render_view(degrees) for degrees in (10, 14, 40)), strict=True)
    unrelated = Frame(frames[0].rgb[::-1], np.ones_like(frames[0].depth), frames[0].camera)
    scan = scan_object([frames[0], unrelated, *frames[1:]])
    first, missing, *later = scan.camera_from_object
    scan_from_object = invert_transform(first) @ truths[0]
    assert missing is None and len(scan.keyframes) == 2
    for pose, truth in zip(later, truths[1:], strict=True):
        assert_pose_near(pose @ scan_from_object, truth, 4, 3)
    scan.write(tmp_path / "carton.ply")
    mesh, center = read_mesh(tmp_path / "carton.ply")
    vertices = transform_points(invert_transform(scan_from_object), mesh.vertices + center)
    distances = np.abs((np.abs(vertices) - MESH.vertices.max(axis=0)).max(axis=1))
    assert np.quantile(distances[mesh.faces[~mesh.unknown_faces]], 0.95) < 0.005
    # The unseen sides close the solid, at about the carton's volume.
    solid = trimesh.Trimesh(mesh.vertices, mesh.faces)
    assert 0.3 < mesh.unknown_faces.mean() < 0.7
    assert abs(solid.volume) == pytest.approx(np.ptp(MESH.vertices, axis=0).prod(), rel=0.3)
    estimator = Estimator(tmp_path / "carton.ply")
    frame, truth = render_view(-20, [CARTON, place_on_table("box", 0.17, 0.05)])
    (detection,) = estimator.estimate(frame)
    assert_pose_near(detection.camera_from_object @ scan_from_object, truth)
    assert estimator.estimate(render_view(0, [place_on_table("box", 0, 0)])[0]) == []
    model = estimator.objects["carton"]
    assert (model.surface.normals[:, 2] < -0.9).mean() < 0.01  # no point lies on the unseen bottom
    with pytest.raises(WaldoError, match="would overwrite"):
        scan.write(tmp_path / "carton.ply")


@pytest.mark.parametrize("source", ["bag", "directory"])
def test_command_scans_the_object_that_is_pointed_at(tmp_path, source):
    frame, truth = render_view(20, [CARTON, place_on_table("box", 0.2, 0.05)])
    pixels = frame.camera.project(transform_points(truth, MESH.vertices))
    if source == "bag":
        stamps = START, START + PERIOD
        entries = (create_bag_entries(camera_forms.create_camera_messages(frame, stamp), stamp) for stamp in stamps)
        write_bag(tmp_path / source, (entry for group in entries for entry in group))
        options = ["--box", ",".join(map(str, [*pixels.min(axis=0), *pixels.max(axis=0)]))]
    else:
        save_frame_files(frame, tmp_path)
        for kind in ("rgb", "depth"):
            (tmp_path / source / kind).mkdir(parents=True)
            for index in (9, 10):
                shutil.copy(tmp_path / f"{kind}.png", tmp_path / source / kind / f"{index}.png")
        options = ["--camera", tmp_path / "camera.yaml", "--click", ",".join(map(str, pixels.mean(axis=0)))]
    arguments = "scan", tmp_path / source, "--out", tmp_path / "part.ply"
    result = run_waldo_in_process(*arguments, *options)
    assert "2 of 2 frames registered" in result.stdout, result.stderr
    assert read_mesh(tmp_path / "part.ply")[0].diameter == pytest.approx(MESH.diameter, rel=0.1)
    assert (tmp_path / "part.keyframes.png").exists()
    assert_rejected(run_waldo_in_process(*arguments, *options), "would overwrite")


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [({}, "2 things stand"), ({"click": (900, 10)}, "not a pixel"), ({"box": (5, 5, 2, 9)}, "left, top")],
)
def test_unclear_prompt_is_refused(options, expected_text):
    frame = render_view(0, [place_on_table("box", -0.1, 0), place_on_table("cylinder", 0.1, 0)])[0]
    with pytest.raises(WaldoError, match=expected_text):
        scan_object([frame], **options)


def test_directory_images_are_paired_in_numeric_order(tmp_path):
    for kind, pattern in (("color", "image_{}.JPG"), ("depth", "{:03d}.png")):
        (tmp_path / kind).mkdir()
        for index in (10, 2, 1):
            (tmp_path / kind / pattern.format(index)).touch()
    pairs = [(files.rgb.stem, files.depth.stem) for files in list_frame_files(tmp_path, None)]
    assert pairs == [("image_1", "001"), ("image_2", "002"), ("image_10", "010")]
    (tmp_path / "depth" / "002.png").unlink()
    with pytest.raises(WaldoError, match="2 images in depth/, but 3"):
        list_frame_files(tmp_path, None)
