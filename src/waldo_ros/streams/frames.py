"""One frame's messages as a registered frame with a camera pose."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from waldo_ros.errors import InputError
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.calibration import Calibration, parse_camera_info
from waldo_ros.geometry.clouds import gather_pixels, organize_cloud
from waldo_ros.geometry.frame import Frame, Mask
from waldo_ros.io.color_spaces import encode_srgb_bytes
from waldo_ros.io.images import convert_depth_to_meters
from waldo_ros.kernels.registration import register_depth
from waldo_ros.streams.images import (
    decode_cloud,
    decode_color,
    decode_depth,
    decode_labels,
    decode_masks,
    is_cloud,
    resize_image,
)
from waldo_ros.streams.messages import CameraMessages, get_frame_id, get_stamp
from waldo_ros.streams.settings import StreamSettings
from waldo_ros.tracking.stamped_frame import StampedFrame, Workspace

# Returns `target_from_source` at a stamp in nanoseconds, or raises an InputError.
TransformLookup = Callable[[str, str, int], Array]


def decode_frame(messages: CameraMessages, settings: StreamSettings, lookup: TransformLookup) -> StampedFrame:
    camera_frame_id, stamp = get_frame_id(messages.color), get_stamp(messages.color)

    def find_transform(target: str, source: str = camera_frame_id) -> Array:
        return np.eye(4) if target == source else lookup(target, source, stamp)

    world_frame_id, workspace = settings.target_frame.lstrip("/") or camera_frame_id, None
    if settings.workspace or settings.min_depth or settings.max_depth:
        workspace = Workspace(settings.min_depth, settings.max_depth or np.inf)
        if settings.workspace:
            box_from_camera = find_transform(settings.workspace_frame.lstrip("/") or world_frame_id)
            workspace = Workspace(*workspace[:2], np.reshape(settings.workspace, (2, 3)), box_from_camera)
    if messages.camera_info is None:
        frame = _decode_depth_alone(messages, settings)
    else:
        depth_frame_id = get_frame_id(messages.depth)
        frame = _register_images(messages, settings, lambda: find_transform(camera_frame_id, depth_frame_id))
    return StampedFrame(frame, stamp, find_transform(world_frame_id), workspace, camera_frame_id, world_frame_id)


def _register_images(
    messages: CameraMessages, settings: StreamSettings, get_color_from_depth: Callable[[], Array]
) -> Frame:
    rgb, calibration = decode_color(messages.color), _parse_calibration(messages.camera_info)
    if rgb.ndim == 2 and np.array_equal(messages.color.data, messages.depth.data):
        raise InputError("color is the same image as the one which is depth: with no color image, set depth_only")
    rgb, shape = encode_srgb_bytes(rgb) if settings.linear_color and rgb.ndim == 3 else rgb, rgb.shape[:2]
    masks, ignored = _decode_masks(messages, shape)
    is_aligned = settings.assume_aligned or get_frame_id(messages.depth) == get_frame_id(messages.color)
    if is_cloud(messages.depth):
        points = decode_cloud(messages.depth) * np.float32(settings.depth_scale or 1)
        points = points if len(points) > 1 else gather_pixels(points[0], organize_cloud(points[0])[0])
    else:
        depth = decode_depth(messages.depth, settings.depth_scale or None)
        if is_aligned and not _has_own_calibration(messages, depth.shape, calibration, settings.rectified):
            return calibration.create_frame(
                rgb, resize_image(depth, shape, "depth"), masks, settings.rectified, ignored
            )
        if messages.depth_info is None:
            raise InputError(
                f"depth is in frame {get_frame_id(messages.depth)!r} and color in {get_frame_id(messages.color)!r}: "
                "give depth's own camera_info, have the driver align depth to color, or set assume_aligned if it is"
            )
        points = _parse_calibration(messages.depth_info).backproject(depth, settings.rectified)
    frame = calibration.create_frame(rgb, np.zeros(shape, np.float32), masks, settings.rectified, ignored)
    depth = register_depth(points, np.eye(4) if is_aligned else get_color_from_depth(), frame.camera, shape)
    return replace(
        frame, depth=convert_depth_to_meters(depth, None, "the point cloud") if is_cloud(messages.depth) else depth
    )


def _decode_depth_alone(messages: CameraMessages, settings: StreamSettings) -> Frame:
    if is_cloud(messages.depth):
        if messages.mask or messages.ignore_mask:
            raise InputError("masks are pixels of an image, so they cannot apply to a point cloud alone")
        points = decode_cloud(messages.depth).reshape(-1, 3) * np.float32(settings.depth_scale or 1)
        grid, camera = organize_cloud(points)
        depth = convert_depth_to_meters(gather_pixels(points[:, 2:], grid), None, "the point cloud")
        return Frame.from_depth(depth, camera)
    depth = decode_depth(messages.depth, settings.depth_scale or None)
    masks, ignored = _decode_masks(messages, depth.shape)
    return _parse_calibration(messages.depth_info).create_frame(None, depth, masks, settings.rectified, ignored)


def _decode_masks(messages: CameraMessages, shape: tuple[int, ...]) -> tuple[list[Mask] | None, Array | None]:
    ignored = messages.ignore_mask and resize_image(decode_labels(messages.ignore_mask), shape, "the ignore mask")
    return messages.mask and decode_masks(messages.mask, shape), ignored


def _has_own_calibration(messages: CameraMessages, shape: tuple[int, ...], color: Calibration, rectified: bool) -> bool:
    """Return whether aligned depth of `shape` has a camera_info that differs from color's, as rectified depth does."""
    info = messages.depth_info
    # A driver that aligns depth may still publish the depth sensor's calibration, or an empty one.
    if info is None or get_frame_id(info) != get_frame_id(messages.color) or not any(_get_matrix(info, "k")):
        return False
    calibration = _parse_calibration(info)
    return calibration.size == shape[::-1] and not calibration.has_same_projection(color, rectified)


def _parse_calibration(info: Any) -> Calibration:
    k, d, p = (_get_matrix(info, name) for name in "kdp")
    roi = info.roi.x_offset, info.roi.y_offset, info.roi.width, info.roi.height
    return parse_camera_info(
        k, (info.width, info.height), d, info.distortion_model, p, (info.binning_x, info.binning_y), roi
    )


def _get_matrix(info: Any, name: str) -> list[float]:
    return list(getattr(info, name if hasattr(info, "k") else name.upper()))  # ROS 1 spells them in capitals
