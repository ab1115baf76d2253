"""The sensor model, the working resolution, and the simulated depth cameras."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from conftest import assert_rejected, run_waldo_in_process

from waldo_ros import Camera, Frame, WaldoError, load_config
from waldo_ros.geometry.transforms import transform_points
from waldo_ros.io.bop import get_model_path, list_images
from waldo_ros.io.mesh_files import read_mesh
from waldo_ros.kernels.rasterize import rasterize
from waldo_ros.scene.sensor import MIN_WORKING_PIXELS, measure_noise_scale, resize_for_search
from waldo_ros.synthetic.physics import settle_objects
from waldo_ros.synthetic.shapes import create_box


def create_depth(sigma, shape=(480, 640), slope=0.05):
    return (1 + np.linspace(0, slope, shape[1]) + np.random.default_rng(0).normal(0, sigma, shape)).astype(np.float32)


@pytest.mark.parametrize(("sigma", "expected"), [(0, 1 / 16), (0.0001, 1 / 8), (0.001, 1), (0.02, 1)])
def test_noise_scale_follows_the_noise(sigma, expected):
    assert measure_noise_scale(create_depth(sigma)) == pytest.approx(expected, rel=0.3)


def test_a_noisy_scanner_is_told_from_a_camera_that_smooths_or_quantizes():
    noise = create_depth(0.0004, slope=0) - 1
    smoothed = cv2.GaussianBlur(noise, (0, 0), 0.9)
    assert measure_noise_scale(1 + noise) < 0.6
    ripple = cv2.GaussianBlur(noise, (0, 0), 2.5)
    assert measure_noise_scale(1 + noise + 0.8 * ripple * noise.std() / ripple.std()) < 0.6
    assert measure_noise_scale(1 + smoothed * noise.std() / smoothed.std()) == 1
    assert measure_noise_scale(np.round(1 + noise, 3)) == 1


def test_plateaus_holes_and_upsampling_do_not_pass_for_precision():
    assert measure_noise_scale(np.round(create_depth(0, slope=0.02), 3)) > 0.5
    assert measure_noise_scale(np.zeros((480, 640), np.float32)) == 1
    assert measure_noise_scale(create_depth(0.001, (160, 214)).repeat(3, axis=0).repeat(3, axis=1)) == 1
    filled = create_depth(0.001)
    filled[:300] = 4
    assert measure_noise_scale(filled) == 1


@pytest.mark.parametrize(
    ("sigma", "diameter", "thickness", "is_enlarged"),
    [(0.0001, 0.2, 0.05, False), (0.0001, 0.015, 0.005, True), (0.0001, 0.2, 0.002, True), (0.002, 0.2, 0.002, False)],
)
def test_small_and_thin_objects_get_more_pixels_if_the_sensor_resolves_them(sigma, diameter, thickness, is_enlarged):
    frame = Frame(np.zeros((1500, 2000, 3), np.uint8), create_depth(sigma, (1500, 2000)), Camera(3400, 3400, 1000, 750))
    models = [SimpleNamespace(diameter=diameter, thickness=thickness)]
    resized = resize_for_search(frame, models, 0)
    assert (resized.depth.size > 2 * MIN_WORKING_PIXELS) == is_enlarged
    assert resize_for_search(resized, models, 0).depth.size == pytest.approx(resized.depth.size, rel=0.01)
    assert resize_for_search(frame, models, 300_000).depth.size == pytest.approx(300_000, rel=0.01)


def test_a_tiny_max_pixels_is_rejected():
    with pytest.raises(WaldoError, match="max_pixels is 100"):
        load_config(max_pixels=100)


def test_settled_plates_rest_inside_the_walls():
    plate = create_box(np.array([0.05, 0.03, 0.004]))
    points = transform_points(np.array(settle_objects([plate] * 10, 0.045, np.random.default_rng(0))), plate.vertices)
    assert np.abs(points[..., :2]).max() < 0.046
    assert points[..., 2].min() == pytest.approx(0, abs=0.001)
    assert points[..., 2].max() < 0.07


@pytest.mark.parametrize(
    ("camera_type", "max_error"),
    [("stereo", 0.012), ("time_of_flight", 0.02), ("dot_projector", 0.012), ("scanner", 0.001)],
)
def test_each_simulated_camera_measures_the_true_poses(tmp_path, camera_type, max_error):
    options = "--objects", 3, "--images", 3, "--camera", camera_type
    assert run_waldo_in_process("synth", "--out", tmp_path, *options).returncode == 0
    errors = []
    for image in list_images(tmp_path):
        frame = image.read_frame()
        assert (measure_noise_scale(frame.depth) == 1) or camera_type != "stereo"
        for truth in (truth for truth in image.get_ground_truths() if truth.visible_fraction > 0.7):
            mesh = read_mesh(get_model_path(tmp_path / "models", truth.object_id), "mm")[0]
            view = truth.camera_from_object, frame.camera.intrinsics, *frame.depth.shape
            depth = rasterize(mesh.vertices, mesh.faces, *view)[0]
            errors += np.abs(frame.depth - depth)[(depth > 0) & (frame.depth > 0)].tolist()
    assert 0 < np.median(errors) < max_error


def test_an_unknown_camera_type_is_rejected(tmp_path):
    assert_rejected(run_waldo_in_process("synth", "--out", tmp_path, "--camera", "sonar"), "sonar", "time_of_flight")
