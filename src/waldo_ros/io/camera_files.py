"""Camera files: the YAML, JSON and XML of common tools, or a 3x3 matrix as text or as a NumPy file."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from waldo_ros.errors import InputError, first_line
from waldo_ros.geometry.calibration import Calibration, parse_camera_info
from waldo_ros.geometry.camera import Camera
from waldo_ros.geometry.transforms import validate_transform
from waldo_ros.io.arrays import ARRAY_SUFFIXES, read_arrays
from waldo_ros.io.tables import parse_float, parse_integer
from waldo_ros.text_files import MAX_YAML_BYTES, parse_yaml, read_text

_FORMAT_HINT = "give YAML, JSON or XML with a camera matrix, or a 3x3 matrix as text"
# Names are compared in lower case, and without punctuation.
_MATRIX_KEYS = "camk", "cameramatrix", "k", "intrinsicmatrix", "intrinsics", "mtx"
# The names of fx, fy, cx and cy, with those of RealSense, ViSP and M3T.
_INTRINSIC_KEYS = ("fx", "px", "fu"), ("fy", "py", "fv"), ("cx", "ppx", "u0"), ("cy", "ppy", "v0")
_MAX_ARRAY_SIZE = 16
_MAX_BASELINE = 2.0  # meters
_DISTORTION_KEYS = "d", "distortioncoefficients", "distortioncoeffs", "distcoeffs", "distortion", "dist", "coeffs"
_COEFFICIENT_KEYS = "k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6"  # in OpenCV's order
_DISTORTION_MODEL_ALIASES = {
    "radtan": "plumb_bob",
    "brown": "plumb_bob",
    "kannala": "equidistant",
    "fisheye": "equidistant",
}

Fields = dict[str, Any]


def read_calibration(path: Path) -> Calibration:
    try:
        if path.suffix.lower() in ARRAY_SUFFIXES:
            return _read_array_calibration(path)
        text = read_text(path, MAX_YAML_BYTES)
        if text.lstrip().startswith("<"):
            return _parse_document(_convert_element(ElementTree.fromstring(text.lstrip())))
        if not (uncommented := re.sub(r"#.*", "", text)).strip():
            raise InputError("it is empty")
        return (
            _parse_document(parse_yaml(text))
            if ":" in uncommented
            else Calibration(Camera.from_matrix(_parse_matrix(uncommented)))
        )
    except (InputError, OSError) as error:
        raise InputError(f"camera file {path}: {first_line(error)}") from error
    except (ValueError, TypeError, KeyError, AttributeError, SyntaxError, RecursionError) as error:
        raise InputError(f"camera file {path} cannot be understood ({first_line(error)}): {_FORMAT_HINT}") from error


def _read_array_calibration(path: Path) -> Calibration:
    arrays = read_arrays(path, lambda shape: math.prod(shape) <= _MAX_ARRAY_SIZE, MAX_YAML_BYTES)
    if len(arrays) == 1:
        return Calibration(Camera.from_matrix(*arrays.values()))
    return _parse_document({name: np.ravel(array).astype(str).tolist() for name, array in arrays.items()})


def _convert_element(element: ElementTree.Element) -> Any:
    """Of ViSP's two `model` elements, the last is kept, which is the one with distortion."""
    if len(element):
        return {child.tag: _convert_element(child) for child in element}
    words = (element.text or "").split()
    return words if len(words) > 1 else " ".join(words) or None


def _parse_matrix(text: str) -> list[float]:
    """Parse a matrix from `text`. If it already has nine tokens, a comma within one is a decimal comma."""
    tokens = [token for token in re.findall(r'[^\s;"\[\]()]+', text.rpartition("=")[2]) if token not in (",", "array")]
    if len(tokens) != 9:
        tokens = [part for token in tokens for part in token.split(",") if part]
    return [parse_float(token.strip(",")) for token in tokens]


def _parse_document(document: Fields) -> Calibration:
    """Return the calibration in `document`. Several, by name or by image as in BOP, must all be equal."""
    calibrations = dict(_find_cameras(document, "", {}))
    if not calibrations:
        raise InputError(f"it holds no camera matrix: {_FORMAT_HINT}")
    (first, calibration), *others = calibrations.items()
    for name in (name for name, other in others if other != calibration):
        raise InputError(f"it lists different cameras, {first} and {name}: give a file with the color camera alone")
    return calibration


def _find_cameras(document: Fields, key: str, inherited_fields: Fields) -> list[tuple[str, Calibration]]:
    fields = {re.sub(r"[\W_]", "", name.lower()): value for name, value in document.items() if value is not None}
    if fields.keys() & _INTRINSIC_KEYS[0] or any(
        _is_numeric_field(fields[name]) for name in _MATRIX_KEYS if name in fields
    ):
        return [(key, _parse_fields(inherited_fields | fields))]
    children = [(name, value) for name, value in document.items() if isinstance(value, dict)]
    return [camera for name, value in children for camera in _find_cameras(value, name, inherited_fields | fields)]


def _is_numeric_field(value: Any) -> bool:
    return not isinstance(value, dict) or "data" in value


def _parse_fields(fields: Fields) -> Calibration:
    roi = fields.get("roi", {})
    x, y, roi_width, roi_height = (parse_integer(roi.get(k, "0")) for k in ("x_offset", "y_offset", "width", "height"))
    matrix = _parse_camera_matrix(fields)
    binning = parse_integer(fields.get("binningx", "0")), parse_integer(fields.get("binningy", "0"))
    projection, region = _get_numbers(fields, "projectionmatrix", "p"), (x, y, roi_width, roi_height)
    size = _parse_size(fields, Camera.from_matrix(matrix))
    return replace(
        parse_camera_info(matrix, size, *_parse_distortion(fields), projection, binning, region),
        depth_scale=_parse_depth_scale(fields),
        color_from_depth=_parse_transform(fields, "colorfromdepth"),
        world_from_camera=_parse_transform(fields, "camera2worldpose"),
    )


def _parse_size(fields: Fields, camera: Camera) -> tuple[int, int]:
    """Return the width and the height, or zeros."""
    if isinstance(fields.get("resolution"), list):
        # Kalibr gives the width first, and MegaPose the height.
        first, second = map(parse_integer, fields["resolution"])
        return min((first, second), (second, first), key=lambda size: math.dist(size, (2 * camera.cx, 2 * camera.cy)))
    width, height = (
        parse_integer(fields.get(f"image{name}") or fields.get(name) or fields.get(name[0], "0"))
        for name in ("width", "height")
    )
    return width, height


def _parse_transform(fields: Fields, name: str) -> list[list[float]] | None:
    if not (numbers := _get_numbers(fields, name)):
        return None
    transform = validate_transform(np.reshape(numbers, (4, 4)), "the camera's pose")
    if name == "colorfromdepth" and np.linalg.norm(transform[:3, 3]) > _MAX_BASELINE:
        raise InputError(f"color_from_depth puts the cameras over {_MAX_BASELINE:g} m apart: give it in meters")
    return [[*row] for row in transform.tolist()]


def _get_numbers(fields: Fields, *names: str) -> list[float]:
    value: Any = next((fields[name] for name in names if name in fields and _is_numeric_field(fields[name])), [])
    return np.array(value["data"] if isinstance(value, dict) else value, float).ravel().tolist()


def _parse_camera_matrix(fields: Fields) -> list[float]:
    if fields.get("cameramodel", "pinhole").lower() in ("omni", "ds", "eucm"):
        raise InputError(f"its camera model is {fields['cameramodel']}, not a pinhole: rectify the images first")
    k = _get_numbers(fields, *_MATRIX_KEYS)
    if not k:
        k = [value for names in _INTRINSIC_KEYS for value in _get_numbers(fields, *names)]
        if len(k) != 4:
            raise InputError("it needs all of fx, fy, cx and cy")
    if len(k) == 4:
        return [k[0], 0, k[2], 0, k[1], k[3], 0, 0, 1]
    is_column_major = "intrinsicmatrix" in fields and len(k) == 9 and not k[2] and not k[5]  # Open3D's order
    return np.reshape(k, (3, 3)).T.ravel().tolist() if is_column_major else k


def _parse_distortion(fields: Fields) -> tuple[list[float], str]:
    model = str(fields.get("distortionmodel", fields.get("model", "") if "coeffs" in fields else ""))
    model = next((ros_name for alias, ros_name in _DISTORTION_MODEL_ALIASES.items() if alias in model.lower()), model)
    coefficient_fields = fields | next(
        (fields[name] for name in _DISTORTION_KEYS if isinstance(fields.get(name), dict)), {}
    )
    coefficients = _get_numbers(fields, *_DISTORTION_KEYS)
    if not coefficients and "k1" in coefficient_fields:
        order = ("k1", "k2", "k3", "k4") if model == "equidistant" else _COEFFICIENT_KEYS
        coefficients = [parse_float(coefficient_fields.get(name, "0")) for name in order]
    if "kud" in fields:  # ViSP's one radial coefficient, from undistorted to distorted
        coefficients = [parse_float(fields["kud"]), 0, 0, 0]
    # Silently ignoring the distortion would bias every pose.
    for name in (name for name in fields if not coefficients and "dist" in name and name not in _DISTORTION_KEYS):
        if isinstance(fields[name], list | dict):
            raise InputError(f"if {name!r} is its distortion, in OpenCV's order, name it distortion_coefficients")
    return coefficients, model


def _parse_depth_scale(fields: Fields) -> float | None:
    """Return the depth scale in meters per unit, inferring the file's convention from its magnitude.

    BOP uses millimeters per unit, RealSense meters per unit, and Open3D units per meter.
    """
    for scale in _get_numbers(fields, "depthscale"):
        return scale if scale < 0.002 else scale / 1000 if scale < 500 else 1 / scale
    return None
