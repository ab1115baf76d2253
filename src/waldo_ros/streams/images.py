"""The pixels of Image, CompressedImage and PointCloud2 messages, whether rclpy or rosbags made them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cv2
import numpy as np
from rosbags.image import ImageError
from rosbags.image.image import convert_color, to_cvtype

from waldo_ros.errors import InputError, first_line
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.frame import MAX_MASKS, MAX_PIXELS, Mask, check_mask_count
from waldo_ros.io.images import convert_depth_to_meters
from waldo_ros.streams.rvl import decode_rvl

DEPTH_ENCODINGS = ("16UC1", "32FC1", "64FC1", "mono16")
_DEPTH_HEADER_SIZE = 12  # bytes: an enum, and two floats
_POINT_FIELD_TYPES = {7: "f4", 8: "f8"}


def get_encoding(message: Any) -> str:
    return str(message.format.partition(";")[0] if hasattr(message, "format") else message.encoding)


def is_cloud(message: Any) -> bool:
    return hasattr(message, "fields")


def decode_color(message: Any) -> Array:
    """Return (H, W, 3) uint8 RGB, or (H, W) intensity for an encoding that depth also has."""
    if get_encoding(message) in DEPTH_ENCODINGS[:3]:
        with _translate_errors(message):
            return _decode_pixels(message)
    if get_encoding(message) in ("8UC3", "8UC4"):
        raise InputError(
            f"color is encoded as {get_encoding(message)!r}, which does not say whether red or blue is first"
        )
    with _translate_errors(message):
        if not hasattr(message, "format"):
            return convert_color(_view_raw_pixels(message), message.encoding.replace("8UC1", "mono8"), "rgb8")
        if get_encoding(message).startswith("bayer"):
            return convert_color(_decode_pixels(message), get_encoding(message), "rgb8")
        # image_transport hands OpenCV blue first, except that its TIFF publisher does not convert.
        pixels = _decompress_image(_get_bytes(message), cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
        stored_encoding = message.format.partition("compressed")[2].strip()
        if "tiff" in message.format:
            stored_encoding = stored_encoding or get_encoding(message)
        return pixels if stored_encoding.startswith("rgb") else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)


def decode_depth(message: Any, scale: float | None) -> Array:
    """Return (H, W) float32 meters. `scale` is meters per unit."""
    with _translate_errors(message):
        if "compressedDepth" in getattr(message, "format", ""):
            data = _get_bytes(message)
            packed = data[_DEPTH_HEADER_SIZE:]
            depth = decode_rvl(packed) if "rvl" in message.format else _decompress_image(packed, cv2.IMREAD_UNCHANGED)
            if get_encoding(message) == "32FC1":
                a, b = data[4:_DEPTH_HEADER_SIZE].copy().view("<f4")
                depth = np.divide(a, depth - b, out=np.zeros(depth.shape, np.float32), where=(depth > 0) & (depth > b))
        else:
            depth = _decode_pixels(message)
    return convert_depth_to_meters(depth, scale, f"the {get_encoding(message)} depth image")


def decode_cloud(cloud: Any) -> Array:
    """Return (rows, columns, 3) float32 points. An unorganized cloud has one row."""
    fields, order = {field.name: field for field in cloud.fields}, ">" if cloud.is_bigendian else "<"
    try:
        layout = [(order + _POINT_FIELD_TYPES[fields[name].datatype], fields[name].offset) for name in "xyz"]
        shape, strides = (cloud.height, cloud.width), (cloud.row_step, cloud.point_step)
        _check_size(*shape)
        axes = [np.ndarray(shape, kind, _get_bytes(cloud), offset, strides) for kind, offset in layout]
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"cannot read float x, y and z from the point cloud: {first_line(error)}") from error
    return np.stack(axes, axis=-1, dtype=np.float32)


def decode_labels(message: Any) -> Array:
    with _translate_errors(message):
        labels = _decode_pixels(message)
        return labels if labels.ndim == 2 else labels[..., :3].astype(np.int32) @ (1, 1 << 8, 1 << 16)


def decode_masks(message: Any, shape: tuple[int, ...]) -> list[Mask]:
    """Return the instances of a label image, or the boxes of a Detection2DArray, for an image of `shape` (H, W)."""
    if not hasattr(message, "detections"):
        return split_instances(resize_image(decode_labels(message), shape, "the mask"))
    check_mask_count(len(message.detections))
    masks = []
    for box in (detection.bbox for detection in message.detections):
        rectangle = (box.center.position.x, box.center.position.y), (box.size_x, box.size_y)
        corners = cv2.boxPoints((*rectangle, np.degrees(box.center.theta)))
        masks.append(Mask.from_box([*corners.min(axis=0).tolist(), *corners.max(axis=0).tolist()], shape))
    return masks


def resize_image(image: Array, shape: tuple[int, ...], name: str) -> Array:
    """`image` (H, W) shows the color image's view, possibly at another resolution."""
    height, width = image.shape
    if image.shape == shape:
        return image
    if abs(width / shape[1] - height / shape[0]) > 2 / shape[0]:
        raise InputError(f"color is {shape[1]}x{shape[0]} but {name} is {width}x{height}, which is another shape")
    supported = image if image.dtype.kind == "f" else image.astype(np.int32)
    return cv2.resize(supported, shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)


def split_instances(labels: Array) -> list[Mask]:
    """Each value but 0 is one instance."""
    values = np.unique(labels[labels != 0])
    if len(values) > MAX_MASKS:
        raise InputError(f"the mask has {len(values)} values, and the limit is {MAX_MASKS}: give each instance one")
    return [Mask(labels == value) for value in values]


def _decode_pixels(message: Any) -> Array:
    return (
        _decompress_image(_get_bytes(message), cv2.IMREAD_UNCHANGED)
        if hasattr(message, "format")
        else _view_raw_pixels(message)
    )


def _view_raw_pixels(image: Any) -> Array:
    # Unlike rosbags' own reader, this honours padded rows.
    _, _, name, channels = to_cvtype(image.encoding)
    kind = np.dtype(name).newbyteorder(">" if image.is_bigendian else "<")
    _check_size(image.height, image.width)
    if image.step < image.width * channels * kind.itemsize:
        raise ValueError(f"a step of {image.step} bytes is too short for {image.width} pixels")
    shape, strides = (image.height, image.width, channels), (image.step, channels * kind.itemsize, kind.itemsize)
    pixels = np.ndarray(shape, kind, _get_bytes(image), strides=strides).astype(name, copy=False)
    return pixels[..., 0] if channels == 1 else pixels


def _check_size(height: int, width: int) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise ValueError(f"it is {width}x{height}")


def _decompress_image(data: Array, flags: int) -> Array:
    if not len(data) or (pixels := cv2.imdecode(data, flags)) is None:
        raise ValueError("it is not a whole PNG, JPEG or TIFF")
    return pixels


def _get_bytes(message: Any) -> Array:
    if not len(message.data):
        raise ValueError("it is empty")
    return np.frombuffer(message.data, np.uint8)


@contextmanager
def _translate_errors(message: Any) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, ImageError, cv2.error) as error:
        raise InputError(f"cannot decode a {get_encoding(message)!r} image: {first_line(error)}") from error
