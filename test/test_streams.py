"""Camera messages to frames: the code that the node and replay share."""

from dataclasses import replace

import camera_forms
import numpy as np
import pytest
from camera_forms import (
    COLOR_FROM_DEPTH,
    create_compressed_image,
    create_header,
    create_image,
    create_tf_message,
    encode_rvl,
    forms,
)
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from waldo_ros import WaldoError
from waldo_ros.replay.transform_tree import TransformTree
from waldo_ros.streams.frames import decode_frame
from waldo_ros.streams.messages import CameraMessages
from waldo_ros.streams.rvl import decode_rvl
from waldo_ros.streams.settings import StreamSettings, load_stream_config


@pytest.fixture(scope="module")
def messages_by_format():
    return forms(10**9)


def decode_images(messages, **settings):
    tree = TransformTree()
    tree.add_transforms(create_tf_message(0, "camera", "depth", COLOR_FROM_DEPTH).transforms, static=True)
    return decode_frame(messages, StreamSettings(**settings), tree.lookup_transform).frame


def test_every_message_format_yields_the_same_frame(messages_by_format):
    truth, center_window = camera_forms.scene()[0], np.s_[60:240, 80:320]
    for name, messages in messages_by_format.items():
        frame = decode_images(messages)
        assert np.allclose(frame.camera.intrinsics, truth.camera.intrinsics), name
        assert np.abs(frame.rgb[center_window].astype(int) - truth.rgb[center_window]).mean() < 4, name
        errors = (frame.depth - truth.depth)[center_window][truth.depth[center_window] > 0]
        assert np.mean(np.abs(errors) < 0.006) > 0.85, name


def test_mask_labels_become_instances_and_the_ignore_mask_is_resized(messages_by_format):
    labels = np.zeros((300, 400), np.uint16)
    labels[:10], labels[20:25] = 300, 7
    messages = messages_by_format["rgb8 and 16UC1"]._replace(
        mask=create_image(create_header(0), labels, "mono16"),
        ignore_mask=create_image(create_header(0), labels[::2, ::2] > 0, "mono8"),
    )
    frame = decode_images(messages)
    assert [mask.pixels.sum() for mask in frame.masks] == [2000, 4000]
    assert frame.ignored[:10].all() and not frame.ignored[30:].any()


def test_depth_alone_and_float_intensity_are_searched_by_shape(messages_by_format):
    truth, messages = camera_forms.scene()[0], messages_by_format["rgb8 and 16UC1"]
    intensity = create_image(create_header(0), truth.rgb.mean(axis=2, dtype=np.float32) / 7, "32FC1")
    cloud = messages_by_format["an unorganized cloud"].depth
    for variant in (
        messages._replace(color=intensity),
        CameraMessages(messages.depth, messages.depth, depth_info=messages.camera_info),
        CameraMessages(cloud, cloud),
    ):
        frame = decode_images(variant)
        assert frame.shape_only and frame.rgb.std() > 5
        assert frame.camera.intrinsics == pytest.approx(truth.camera.intrinsics, abs=0.02)
        assert np.abs(frame.depth - truth.depth).max() < 0.001


def test_invalid_messages_are_rejected_with_the_cause(messages_by_format):
    messages, header = messages_by_format["rgb8 and 16UC1"], create_header(0)
    invalid_cases = {
        "all zero": messages._replace(camera_info=replace(messages.camera_info, k=np.zeros(9))),
        "calibration is for 640x300": messages._replace(camera_info=replace(messages.camera_info, width=640)),
        "it is empty": messages._replace(color=replace(messages.color, data=np.zeros(0, np.uint8))),
        "too short": messages._replace(color=replace(messages.color, step=10)),
        "which is depth": messages._replace(color=messages.depth),
        "whole PNG": messages._replace(color=create_compressed_image(header, "jpeg", b"\xff\xd8 no picture")),
        "another shape": messages._replace(depth=replace(messages.depth, height=150)),
        "valid points": messages._replace(depth=replace(messages_by_format["a cloud"].depth, height=1)),
        "depth's own camera_info": messages_by_format["unaligned depth"]._replace(depth_info=None),
    }
    for expected_error, invalid_messages in invalid_cases.items():
        with pytest.raises(WaldoError, match=expected_error):
            decode_images(invalid_messages)
    with pytest.raises(WaldoError, match="no transform from 'camera' to 'base'"):
        decode_images(messages, target_frame="base")


@given(arrays(np.uint16, (5, 7), elements=st.sampled_from([0, 0, 1, 900, 907, 65535])))
def test_rvl_round_trip(depth):
    assert np.array_equal(decode_rvl(np.frombuffer(encode_rvl(depth), np.uint8)), depth)


@given(st.sampled_from(["RVL", "PNG depth", "inverse depth", "a cloud", "big-endian depth"]), st.floats(0, 0.99))
def test_truncated_depth_is_rejected(messages_by_format, name, fraction):
    depth = messages_by_format[name].depth
    with pytest.raises(WaldoError):
        decode_images(
            messages_by_format[name]._replace(depth=replace(depth, data=depth.data[: int(fraction * len(depth.data))]))
        )


def test_rectified_depth_is_not_undistorted_with_the_color_calibration(messages_by_format):
    truth, messages = camera_forms.scene()[0], messages_by_format["rectified depth with raw color"]
    errors = [
        np.abs(decode_images(variant).depth - truth.depth)[truth.depth > 0]
        for variant in (messages, messages._replace(depth_info=None))
    ]
    assert np.quantile(errors[0], 0.99) < 0.001 < 0.05 < np.quantile(errors[1], 0.9)


def test_uncalibrated_depth_info_is_ignored_for_aligned_depth(messages_by_format):
    messages = messages_by_format["rgb8 and 16UC1"]
    frame = decode_images(messages._replace(depth_info=replace(messages.camera_info, k=np.zeros(9))))
    assert np.array_equal(frame.depth, decode_images(messages).depth)


@pytest.mark.parametrize("coefficients", [(0.7, 0.1, 0, 0, 0.05, -0.02, 0, 0), (0.7, 0.1, 0.05, -0.02, 0, 0, 0, 0)])
def test_eight_equidistant_coefficients_mean_the_same_as_four(messages_by_format, coefficients):
    messages = messages_by_format["equidistant"]
    actual, expected = (
        decode_images(messages._replace(camera_info=replace(messages.camera_info, d=np.array(values)))).rgb
        for values in (coefficients, (0.7, 0.1, 0.05, -0.02))
    )
    assert np.array_equal(actual, expected)


def test_linear_color_is_converted_to_srgb(messages_by_format):
    linear = np.full((300, 400, 3), (0, 55, 255), np.uint8)
    messages = messages_by_format["rgb8 and 16UC1"]._replace(color=create_image(create_header(0), linear, "rgb8"))
    assert decode_images(messages, linear_color=True).rgb[0, 0].tolist() == [0, 128, 255]


@pytest.mark.parametrize(
    ("overrides", "expected_error"),
    [
        ({"workspace": "0 0 0 1 1"}, "six numbers"),
        ({"min_depth": 2, "max_depth": 1}, "more than"),
        ({"workspce": 1}, "'workspace'"),
    ],
)
def test_invalid_settings_are_rejected(overrides, expected_error):
    with pytest.raises(WaldoError, match=expected_error):
        load_stream_config("default", None, overrides)
