"""`waldo replay`, on each bag format."""

import csv
import shutil
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import camera_forms
import cv2
import numpy as np
import pytest
import tf_cases
from bags import PERIOD, START, TOPICS, create_bag_entries, write_bag
from camera_forms import COLOR_FROM_DEPTH, create_camera_messages, create_tf_message, forms
from conftest import assert_pose_near, assert_rejected, require_shared_path, run_waldo_in_process
from hypothesis import given
from hypothesis import strategies as st
from rosbags.convert import convert
from rosbags.highlevel import AnyReader
from rosbags.rosbag2 import StoragePlugin
from table_top import SMALL_IMAGE_SIZE, place_on_table

from waldo_ros import WaldoError
from waldo_ros.diagnosis.alignment import measure_alignment
from waldo_ros.replay.bag import Bag
from waldo_ros.replay.realsense_sdk import SdkRecording
from waldo_ros.replay.table import read_table
from waldo_ros.replay.topics import Topics
from waldo_ros.replay.transform_tree import TransformTree
from waldo_ros.streams.frames import decode_frame
from waldo_ros.streams.images import decode_depth
from waldo_ros.streams.settings import StreamSettings
from waldo_ros.streams.transforms import decode_transform
from waldo_ros.synthetic.sequences import SequenceRenderer, make_table_camera_pose

PARTS = [place_on_table("casting", 0.005 * k, 0, 2 * k) for k in range(8)]


@pytest.fixture(scope="module")
def bag(tmp_path_factory):
    """A bag in which a part and the camera both move. Frame 5 is corrupt."""
    renderer, entries = SequenceRenderer(4, SMALL_IMAGE_SIZE), []
    for k, part in enumerate(PARTS):
        stamp, renderer.world_from_camera = START + k * PERIOD, make_table_camera_pose((0.01 * k, -0.45, 0.45))
        camera_messages = create_camera_messages(renderer.render_frame([part])[0], stamp)
        entries += create_bag_entries(
            camera_messages._replace(depth=replace(camera_messages.depth, step=1)) if k == 5 else camera_messages, stamp
        )
        entries.append(
            ("/tf", stamp + PERIOD // 2, create_tf_message(stamp, "table", "camera", renderer.world_from_camera))
        )
    return write_bag(tmp_path_factory.mktemp("bags") / "slide", entries)


def run_replay(bag, parts, output_directory, *arguments):
    options = "--target-frame", "table", "--search-frames", 4, "--preset", "fast"
    return run_waldo_in_process(
        "replay", bag, "--mesh", parts["casting"], "--out", output_directory, *options, *arguments
    )


@pytest.fixture(scope="module")
def replay_directory(bag, parts, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("replayed")
    result = run_replay(bag, parts, output_directory)
    assert result.returncode == 0, result.stderr
    assert "frame 5 skipped" in result.stderr
    assert "casting was tracked in 7 frames" in result.stdout
    return output_directory


def test_table_bag_and_video_match_the_ground_truth(replay_directory):
    table = read_table(replay_directory / "poses.csv")
    assert sorted(table) == [0, 1, 2, 3, 4, 6, 7]
    with AnyReader([replay_directory / "poses_bag"]) as reader:
        messages = [
            reader.deserialize(data, connection.msgtype)
            for connection, _, data in reader.messages()
            if connection.topic == "/tf"
        ]
    for (frame, (row,)), message in zip(table.items(), messages, strict=True):
        assert_pose_near(row.pose, PARTS[frame][1])
        (stamped,) = message.transforms
        assert (stamped.header.frame_id, stamped.child_frame_id) == ("table", "casting_0")
        assert np.allclose(decode_transform(stamped.transform), row.pose, atol=1e-5)
    video = cv2.VideoCapture(str(replay_directory / "overlay.mp4"))
    assert (video.get(cv2.CAP_PROP_FRAME_COUNT), video.read()[1].shape) == (7, (300, 400, 3))


def test_ros1_bag_yields_an_identical_table_and_passes_expect(bag, parts, replay_directory, tmp_path):
    convert([bag], tmp_path / "old.bag", "sqlite3", 8, None, "file", None, None, (), (), (), ())
    tolerances = "--tolerance-mm", 0.01, "--tolerance-deg", 0.01
    result = run_replay(tmp_path / "old.bag", parts, tmp_path, "--expect", replay_directory / "poses.csv", *tolerances)
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "passed: 7 of 7 frames are as expected")
    assert (tmp_path / "poses.csv").read_bytes() == (replay_directory / "poses.csv").read_bytes()


def test_unmet_spreadsheet_expectation_exits_with_status_3(bag, parts, replay_directory, tmp_path):
    with (replay_directory / "poses.csv").open() as file:
        rows = list(csv.DictReader(file))
    rows[1]["x"], rows[2]["object"] = str(float(rows[1]["x"]) + 0.02), ""
    lines = [rows[0].keys(), *(row.values() for row in rows)]
    text = "".join(";".join(line).replace(".", ",") + "\r\n" for line in lines)
    (tmp_path / "expected.csv").write_text(text, encoding="utf-8-sig")
    result = run_replay(bag, parts, tmp_path, "--expect", tmp_path / "expected.csv")
    assert result.returncode == 3
    assert "frame 1: casting is 20.0 mm" in result.stdout
    assert "frame 2: 1 of casting, where 0 were expected" in result.stdout
    assert "5 of 7" in result.stdout


@pytest.mark.parametrize("storage", StoragePlugin)
@pytest.mark.parametrize("form", ["RVL", "JPEG", "an unaligned cloud", "unaligned depth"])
def test_topics_are_detected_in_a_directory_or_a_single_file(form, storage, tmp_path):
    camera_messages, truth = forms(START)[form], camera_forms.scene()[0]
    infrared = camera_forms.create_image(camera_messages.color.header, truth.rgb[..., 0], "mono8")
    extra_entries = [
        ("/tf_static", START, create_tf_message(0, "camera", "depth", COLOR_FROM_DEPTH)),
        ("/cam/ir", START, infrared),
    ]
    bag_directory = write_bag(tmp_path / "bag", extra_entries + create_bag_entries(camera_messages), storage)
    for path in (bag_directory, next(bag_directory.glob("bag*"))):
        source = Bag(path, Topics())
        (frame,) = (
            decode_frame(messages, StreamSettings(), source.lookup_transform).frame
            for messages in source.read_frames(0)
        )
        assert np.median(np.abs(frame.depth - truth.depth)) < 0.003


def test_two_cameras_are_listed_and_one_can_be_selected(parts, tmp_path):
    entries = create_bag_entries(create_camera_messages(camera_forms.scene()[0], START))
    path = write_bag(tmp_path / "bag", entries + [(topic.replace("cam/", "wrist/"), *rest) for topic, *rest in entries])
    assert_rejected(run_replay(path, parts, tmp_path), "--color", "/cam/color/image_raw, /wrist/color/image_raw")
    topics = Bag(path, Topics(color="wrist/color/image_raw")).topics
    assert topics[:3] == tuple(topic.replace("cam/", "wrist/") for topic in TOPICS[:3])


def test_invalid_requests_are_rejected_and_preserve_existing_output(bag, parts, replay_directory, tmp_path):
    (tmp_path / "cut.mcap").write_bytes(next(bag.glob("*.mcap")).read_bytes()[:5000])
    assert_rejected(run_replay(tmp_path / "cut.mcap", parts, replay_directory), "cannot read the bag")
    assert_rejected(
        run_replay(bag, parts, replay_directory, "--expect", replay_directory / "poses.csv"), "would overwrite"
    )
    assert len(read_table(replay_directory / "poses.csv")) == 7
    (tmp_path / "empty.csv").write_text("frame,object,x,y,z,qx,qy,qz,qw\n")
    with pytest.raises(WaldoError, match="could never fail"):
        read_table(tmp_path / "empty.csv")


def test_second_replay_replaces_only_its_own_files(bag, parts, replay_directory, tmp_path):
    output_directory = shutil.copytree(replay_directory, tmp_path / "out")
    (user_file := output_directory / "poses_bag" / "README").write_text("mine")
    assert run_replay(bag, parts, output_directory).returncode == 0
    assert user_file.read_text() == "mine"
    assert (output_directory / "poses.csv").read_bytes() == (replay_directory / "poses.csv").read_bytes()


@pytest.mark.parametrize("name", ["poses.csv", "overlay.mp4", "poses_bag/metadata.yaml"])
def test_user_file_with_an_output_name_is_not_overwritten(bag, parts, tmp_path, name):
    (tmp_path / "poses_bag").mkdir()
    (tmp_path / name).write_text("mine")
    assert_rejected(run_replay(bag, parts, tmp_path), "would overwrite", name)
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize(("target", "source", "second", "expected"), tf_cases.LOOKUPS)
def test_transform_tree_gives_the_results_of_tf2(target, source, second, expected):
    tree = TransformTree()
    for parent, child, sample_second, x, degrees in tf_cases.SAMPLES:
        message = create_tf_message((sample_second or 0) * 10**9, parent, child, tf_cases.make_pose(x, degrees))
        tree.add_transforms(message.transforms, static=sample_second is None)
    if expected is None:
        with pytest.raises(WaldoError, match="no transform"):
            tree.lookup_transform(target, source, round(second * 10**9))
    else:
        assert tree.lookup_transform(target, source, round(second * 10**9))[:2, 3] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("storage", StoragePlugin)
def test_peak_memory_is_independent_of_bag_length(storage, tmp_path):
    def measure_peak_memory(frame_count):
        sequence = (create_camera_messages(camera_forms.scene()[0], START + k * PERIOD) for k in range(frame_count))
        entries = (
            entry
            for k, camera_messages in enumerate(sequence)
            for entry in create_bag_entries(camera_messages, START + k * PERIOD)
        )
        source = Bag(write_bag(tmp_path / str(frame_count), entries, storage), Topics())
        tracemalloc.start()
        try:
            assert sum(1 for _ in source.read_frames(0)) == frame_count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_memory(150) < 1.5 * measure_peak_memory(15)


def test_replay_does_not_import_rclpy():
    program = "import sys, waldo_ros.replay.run, waldo_ros.replay.recording; sys.exit('rclpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_bag_of_depth_alone_is_searched_by_shape(parts, tmp_path):
    frame, truth, _ = camera_forms.scene()
    _, depth, info, *_ = camera_forms.create_camera_messages(frame, START)
    bag = write_bag(tmp_path / "bag", create_bag_entries((None, depth, None, None, info, None)))
    result = run_waldo_in_process("replay", bag, "--mesh", parts["casting"], "--out", tmp_path)
    assert "casting was tracked in 1 frames" in result.stdout, result.stderr
    with (tmp_path / "poses.csv").open() as table:
        (row,) = csv.DictReader(table)
    assert [float(row[axis]) for axis in "xyz"] == pytest.approx(truth[:3, 3], abs=0.004)


def test_realsense_sdk_recording_is_registered():
    bag = Bag(require_shared_path("data/user_files/realsense_sdk_bag/single_depth_color_640x480.bag"), Topics())
    (messages,) = bag.read_frames(max_stamp_gap=0.15)
    alignment = measure_alignment(decode_frame(messages, StreamSettings(), bag.lookup_transform).frame)
    assert alignment.zoom == 1 and np.hypot(*alignment.shift) < 4
    assert alignment.score > 3


@given(st.integers(0, 999), st.sampled_from([0.001, 0.00025, 0.0001]))
def test_realsense_sdk_depth_is_decoded_in_the_recorded_unit(seed, depth_unit):
    steps = np.random.default_rng(seed).integers(1000, 9000, (40, 48), np.uint16)
    message = camera_forms.create_image(camera_forms.create_header(START, "0"), steps, "mono16")
    SdkRecording({}, depth_unit).convert_message("/device_0/sensor_0/Depth_0/image/data", message)
    assert message.header.frame_id == "Depth_0"
    assert np.allclose(decode_depth(message, None), steps * depth_unit)
