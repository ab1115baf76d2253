"""The synchronizer that the node and replay share."""

from types import SimpleNamespace

import pytest
from camera_forms import create_header
from hypothesis import given
from hypothesis import strategies as st

from waldo_ros.streams.messages import get_stamp
from waldo_ros.streams.synchronizer import Synchronizer

ROLES = "color", "depth", "camera_info"


def synchronize(events, roles=ROLES, max_stamp_gap=0, depth_frame_id="camera"):
    """`events` are roles and stamps in ms. Return the event's index and the stamps of each frame that comes out."""
    synchronizer, frames = Synchronizer(roles, max_stamp_gap), []
    for index, (role, stamp) in enumerate(events):
        header = create_header(round(stamp * 10**6), depth_frame_id if role.startswith("depth") else "camera")
        for messages in synchronizer.add_message(role, SimpleNamespace(header=header)):
            frames.append((index, *(get_stamp(getattr(messages, name)) / 10**6 for name in roles)))
    return frames


@given(st.sampled_from([6, 15, 30]), st.floats(0, 1))
def test_unsynchronized_streams_pair_at_any_phase(rate, phase):
    period = 1000 / rate
    images = [(role, (k + offset) * period) for k in range(1, 21) for role, offset in (("color", 0), ("depth", phase))]
    frames = synchronize([("camera_info", 0), *images])
    assert len(frames) >= 17
    assert all(abs(color - depth) <= max(0.55 * period, 20) for _, color, depth, _ in frames)


def test_explicit_max_stamp_gap_is_kept():
    images = [(role, 66 * k + offset) for k in range(9) for role, offset in (("color", 0), ("depth", 33))]
    assert synchronize([("camera_info", 0), *images], max_stamp_gap=0.02) == []


def test_dropped_image_is_not_replaced_by_its_neighbor():
    images = [("color", 33), ("depth", 33), ("color", 66), ("depth", 99), ("color", 99)]
    assert [frame[1:3] for frame in synchronize([("camera_info", 0), *images])] == [(33, 33), (99, 99)]


@pytest.mark.parametrize("info_stamp", [0, 100])
def test_camera_info_sent_once_serves_every_frame_and_delays_none_for_long(info_stamp):
    images = [(role, 100 * k) for k in range(1, 6) for role in ("color", "depth")]
    frames = synchronize([("camera_info", info_stamp), *images])
    assert [color for _, color, _, _ in frames] == [100, 200, 300, 400, 500]
    assert [index for index, *_ in frames[2:]] == [6, 8, 10]


def test_frame_waits_for_its_own_camera_info():
    assert synchronize([(role, stamp) for stamp in (10, 5000) for role in ROLES]) == [
        (2, 10, 10, 10),
        (5, 5000, 5000, 5000),
    ]


@pytest.mark.parametrize(("depth_frame_id", "expected_indices"), [("camera", [5, 5]), ("depth", [])])
def test_depth_info_is_required_only_for_unaligned_depth(depth_frame_id, expected_indices):
    synchronizer, indices = Synchronizer([*ROLES, "depth_info"], 0), []
    for index, (role, stamp) in enumerate((role, stamp) for stamp in (1, 10**8) for role in ROLES[::-1]):
        header = create_header(stamp, depth_frame_id if role == "depth" else "camera")
        indices += [index] * len(synchronizer.add_message(role, SimpleNamespace(header=header)))
    assert indices == expected_indices
    assert synchronizer.get_missing_roles() == ["depth_info"] * (not indices)


def test_pairing_continues_after_a_jump_back_with_full_queues():
    unpaired = [("color", 9000 + 33 * k) for k in range(40)]
    assert synchronize([*unpaired, *((role, 5) for role in ROLES)]) == [(42, 5, 5, 5)]
