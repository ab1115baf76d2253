"""Frames that a program builds from its own arrays, and the overlay that is drawn on them."""

import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

from waldo_ros import Frame, Mask, WaldoError
from waldo_ros.geometry.transforms import make_translation
from waldo_ros.visualization import OverlayInstance, draw_instances
from waldo_ros.workers import create_thread_pool


def test_frame_owns_its_arrays(scene):
    arrays = scene.frame.rgb.copy(), scene.frame.depth.copy(), np.ones((480, 640), bool), np.ones((480, 640), bool)
    frame = Frame(*arrays[:2], scene.frame.camera, masks := [Mask(arrays[2])], arrays[3])
    masks.clear()
    for array in arrays:
        array[:] = 0
    assert all(array.any() for array in (frame.rgb, frame.depth, frame.masks[0].pixels, frame.ignored))


def test_implausible_depth_and_too_many_masks_are_rejected(estimator, scene):
    for scale in (1000, 0.01):
        with pytest.raises(WaldoError, match="check the depth scale"):
            estimator.estimate(replace(scene.frame, depth=scale * scene.frame.depth))
    with pytest.raises(WaldoError, match="300 masks"):
        replace(scene.frame, masks=[Mask(scene.frame.depth > 0)] * 300)


def test_fortran_ordered_arrays_give_the_same_detections(estimator, scene):
    frame, mask = scene.frame, scene.ground_truths["carton"].mask
    expected, actual = (
        estimator.estimate(Frame(convert(frame.rgb), convert(frame.depth), frame.camera, [Mask(convert(mask))]))
        for convert in (np.ascontiguousarray, np.asfortranarray)
    )
    assert len(expected) == len(actual) == 1
    assert np.array_equal(expected[0].camera_from_object, actual[0].camera_from_object)


def test_labels_do_not_cover_small_instances(estimator, scene):
    poses = [make_translation((0.2 * column, 0.2 * row, 4)) for column in range(3) for row in range(3)]
    unlabeled, labeled = (
        draw_instances(scene.frame, [OverlayInstance(estimator.objects["casting"], pose, label, 0) for pose in poses])
        for label in ("", "casting_0 0.99")
    )
    is_instance, is_label = (unlabeled != scene.frame.rgb).any(axis=2), (labeled != unlabeled).any(axis=2)
    assert is_label.sum() > 1000 and is_label[is_instance].mean() < 0.05


def test_thread_pool_leaves_the_default_thread_count_of_other_threads():
    original_count, counts = torch.get_num_threads(), []
    torch.set_num_threads(3)
    try:
        with create_thread_pool() as pool:
            counts += pool.map(lambda _: torch.get_num_threads(), range(2))
            (thread := threading.Thread(target=lambda: counts.append(torch.get_num_threads()))).start()
            thread.join()
    finally:
        torch.set_num_threads(original_count)
    assert counts == [1, 1, 3]
