"""Detections drawn over their frame."""

import colorsys
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from waldo_ros.detection import Detection
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.frame import Frame
from waldo_ros.geometry.transforms import transform_points
from waldo_ros.kernels.rasterize import render_depth
from waldo_ros.objects.model import ObjectModel
from waldo_ros.tracking.results import TrackingResult

_MAX_VIDEO_PIXELS = 1280 * 720
_MAX_LABEL_OVERLAP = 0.2  # of its instance's bounding box
AXIS_COLORS = (255, 40, 40), (40, 255, 40), (60, 90, 255)


class OverlayInstance(NamedTuple):
    model: ObjectModel
    camera_from_object: Array
    label: str
    color_index: int


def draw_overlay(frame: Frame, detections: Sequence[Detection], models: Mapping[str, ObjectModel]) -> Array:
    labeled = ((detection, f"{detection.object} {detection.confidence:.2f}") for detection in detections)
    return draw_instances(
        frame,
        [
            OverlayInstance(models[detection.object], detection.camera_from_object, text, k)
            for k, (detection, text) in enumerate(labeled)
        ],
    )


def draw_tracking_result(result: TrackingResult, caption: str = "") -> Array:
    """Draw the tracked instances of `result`. Each keeps its color across frames."""
    stamped = result.stamped_frame
    instances = [
        OverlayInstance(
            result.models[instance.object],
            stamped.camera_from_world @ instance.world_from_object,
            f"{instance.frame_id} {instance.confidence:.2f}",
            zlib.crc32(instance.object.encode()) % 97 + instance.id,
        )
        for instance in result.objects
    ]
    return draw_instances(stamped.frame.downscale(_MAX_VIDEO_PIXELS), instances, caption)


def draw_instances(frame: Frame, instances: Sequence[OverlayInstance], caption: str = "") -> Array:
    """Return `frame`'s image with the amodal contour, the axes and the label of each of `instances`."""
    canvas, labels, occupied = frame.rgb.copy(), [], np.zeros(frame.depth.shape, np.uint8)
    thickness = max(round(canvas.shape[1] / 900), 1)
    for model, camera_from_object, label, color_index in instances:
        pose = model.to_centered_frame(camera_from_object)
        color = tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(color_index * 0.382 % 1, 0.7, 1))
        window, depth = render_depth(*model.simplified_mesh, pose, frame.camera.intrinsics, frame.depth.shape)
        if not depth.any():
            continue
        canvas[window][depth > 0] = 0.8 * canvas[window][depth > 0] + 0.2 * np.array(color)
        offset = window[1].start, window[0].start
        contours, _ = cv2.findContours((depth > 0).view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE, offset=offset)
        cv2.drawContours(canvas, contours, -1, color, thickness, cv2.LINE_AA)
        axes = transform_points(pose, np.vstack([np.zeros(3), 0.25 * model.diameter * np.eye(3)]))
        center, *tips = np.rint(frame.camera.project(axes)).astype(int).tolist()
        for tip, axis_color in zip(tips, AXIS_COLORS, strict=True):
            cv2.line(canvas, center, tip, axis_color, thickness, cv2.LINE_AA)
        occupied[window] |= depth > 0
        labels.append((cv2.boundingRect(np.concatenate(contours)), label, color))
    image = Image.fromarray(canvas)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(size=13 * thickness)
    for box, text, color in [((0, 0, 0, 0), caption, (255, 255, 255))] * bool(caption) + labels:
        _, _, width, height = map(int, draw.textbbox((0, 0), text, font, stroke_width=thickness))
        if position := _reserve_label_position(occupied, box, width, height):
            draw.text(position, text, color, font, stroke_width=thickness, stroke_fill="black")
    return np.array(image)


def _reserve_label_position(occupied: Array, box: Sequence[int], width: int, height: int) -> tuple[int, int] | None:
    """Return the corner of a label next to `box` (x, y, width, height), and mark it in `occupied` (H, W).

    Return None if the label would cover much of the small instances around it.
    """
    x, y, box_width, box_height = box
    corners = [
        (x, y - height),
        (x, y + box_height),
        (x + box_width, y),
        (x - width, y),
        (x + box_width - width, y - height),
    ]
    limits = max(occupied.shape[1] - width, 0), max(occupied.shape[0] - height, 0)
    windows = [np.s_[top : top + height, left : left + width] for left, top in np.clip(corners, 0, limits).tolist()]
    window = min(windows, key=lambda window: np.count_nonzero(occupied[window]))
    if np.count_nonzero(occupied[window]) > _MAX_LABEL_OVERLAP * box_width * box_height > 0:
        return None
    occupied[window] = 1
    return window[1].start, window[0].start
