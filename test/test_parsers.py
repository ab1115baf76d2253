"""YAML, tables and camera files, in the formats that editors and other tools write."""

import csv
import io
import json

import cv2
import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from waldo_ros import WaldoError, load_config
from waldo_ros.io.bop import read_results
from waldo_ros.io.camera_files import read_calibration
from waldo_ros.io.tables import parse_integer, read_rows
from waldo_ros.replay.table import read_table
from waldo_ros.text_files import parse_yaml

ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
LINE_ENDS = st.sampled_from(["\n", "\r\n", "\r"])
TOKENS = st.text('abé019.,;:"-# ', min_size=1, max_size=8).map(str.strip).filter(bool)
NOISE = st.text('0123456789.e-,; \t\n:[]{}"&*!|>xyzRt', max_size=80)


@pytest.fixture(scope="module")
def temporary_file(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers") / "file"


@given(st.dictionaries(TOKENS, st.recursive(TOKENS, lambda inner: st.lists(inner) | st.dictionaries(TOKENS, inner))))
def test_yaml_and_json_round_trip_as_strings(document):
    assert parse_yaml(yaml.safe_dump(document)) == parse_yaml(json.dumps(document, indent="\t")) == document


@given(st.floats(0, 1), st.integers(1, 64), ENCODINGS, LINE_ENDS, st.sampled_from(["", '"', "'"]))
def test_settings_are_independent_of_encoding_and_quoting(
    temporary_file, confidence, rounds, encoding, line_end, quote
):
    lines = ["---", "# für uns", f"min_confidence: {quote}{confidence}{quote}", "", f"rounds:\t{rounds}  ", "device:"]
    temporary_file.write_bytes(line_end.join(lines).encode(encoding))
    assert load_config("default", temporary_file) == load_config(min_confidence=confidence, rounds=rounds)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rounds: 2\nrounds: 3", "line 2: 'rounds' is given twice"),
        ("rounds: 2\n---\npolished: 3", "several YAML documents"),
        ("rounds = 2", "name: value"),
        ("min_confidence: 0,8", "min_confidence is '0,8'"),
        ("Min-Confidence: 0.8", "did you mean 'min_confidence'"),
        ("waldo:\n  ros__parameters:\n    rounds: 2", "ROS parameter file"),
    ],
)
def test_ambiguous_settings_are_rejected_with_the_cause(temporary_file, text, message):
    temporary_file.write_text(text)
    with pytest.raises(WaldoError, match=message):
        load_config("default", temporary_file)


@given(st.lists(st.tuples(TOKENS, TOKENS), max_size=5), st.sampled_from(",;\t"), ENCODINGS, LINE_ENDS, st.booleans())
def test_table_is_independent_of_delimiter_encoding_and_title(
    temporary_file, rows, delimiter, encoding, line_end, title
):
    table = [["Run 3"], []] * title + [["Note", " Second ", "FIRST"], *(["", b, a] for a, b in rows), ["", "", ""]]
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator=line_end).writerows(table)
    temporary_file.write_bytes(text.getvalue().encode(encoding))
    assert [(cells["first"], cells["second"]) for _, cells in read_rows(temporary_file, ["first", "second"])] == rows


@given(st.integers(0, 10**6), st.sampled_from(["{}", " {} ", "{}.0", "{},00", "+{}", "00{}"]))
def test_spreadsheet_integer_formats_are_parsed(value, template):
    assert parse_integer(template.format(value)) == value
    with pytest.raises(ValueError, match="whole number"):
        parse_integer(f"{value},000")


@pytest.mark.parametrize(
    ("read", "start"),
    [
        (lambda path: load_config("default", path), "rounds: x"),
        (read_results, "scene_id,im_id,obj_id,score,R,t,time\nx"),
        (read_table, "frame,object,x,y,z,qx,qy,qz,qw\nx"),
    ],
)
@given(noise=NOISE)
def test_malformed_file_raises_a_one_line_error(temporary_file, read, start, noise):
    temporary_file.write_text(start + noise)
    with pytest.raises(WaldoError, match=r"\A[^\n]*\Z"):
        read(temporary_file)


def generate_calibration_files(fx, fy, cx, cy, d):
    k, size = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]), {"width": 640, "height": 480}
    storage = cv2.FileStorage(".yaml", cv2.FILE_STORAGE_WRITE | cv2.FILE_STORAGE_MEMORY)
    storage.write("camera_matrix", k)
    storage.write("distortion_coefficients", np.array([d]))
    yield storage.releaseAndGetString()
    kalibr = {"intrinsics": [fx, fy, cx, cy], "distortion_model": "radtan", "distortion_coeffs": d}
    yield yaml.safe_dump({"cam0": {"camera_model": "pinhole", "resolution": [640, 480], **kalibr}})
    yield json.dumps({**size, "intrinsic_matrix": k.T.ravel().tolist(), "dist_coeffs": d})
    yield json.dumps({**size, "fx": fx, "fy": fy, "ppx": cx, "ppy": cy, "model": "Brown Conrady", "coeffs": d})
    yield yaml.safe_dump(dict(zip(["fx", "fy", "cx", "cy", "k1", "k2", "p1", "p2"], [fx, fy, cx, cy, *d], strict=True)))


@given(st.tuples(*[st.floats(300, 600)] * 4), st.lists(st.floats(0.001, 0.2), min_size=4, max_size=4), ENCODINGS)
def test_distortion_is_read_from_third_party_camera_files(temporary_file, intrinsics, d, encoding):
    for text in generate_calibration_files(*intrinsics, d):
        temporary_file.write_bytes(text.encode(encoding))
        calibration = read_calibration(temporary_file)
        assert calibration.camera.intrinsics == pytest.approx(intrinsics), text
        assert np.trim_zeros(list(calibration.distortion), "b") == pytest.approx(d), text


@pytest.mark.parametrize("stored_scale", [0.0001, 0.1, 10000])
def test_depth_scale_conventions_are_normalized(temporary_file, stored_scale):
    temporary_file.write_text(json.dumps({"fx": 500, "fy": 500, "cx": 320, "cy": 240, "depth_scale": stored_scale}))
    assert read_calibration(temporary_file).depth_scale == pytest.approx(1e-4)


def test_file_with_two_cameras_is_rejected(temporary_file):
    temporary_file.write_text("color: {intrinsics: [600, 600, 320, 240]}\ndepth: {intrinsics: [380, 380, 320, 240]}")
    with pytest.raises(WaldoError, match="different cameras, color and depth"):
        read_calibration(temporary_file)
