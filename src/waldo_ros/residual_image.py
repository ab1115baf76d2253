"""The best pose of each missed object, drawn with its depth residuals."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from waldo_ros.diagnosis.results import Diagnosis, SearchedPose
from waldo_ros.geometry.arrays import Array
from waldo_ros.io.overlays import write_overlay
from waldo_ros.kernels.rasterize import render_depth
from waldo_ros.objects.model import ObjectModel

_TILE_SIDE, _LINE_HEIGHT, _MAX_ROWS = 320, 20, 12  # pixels, and objects
_CLASS_COLORS = {
    "fits": (40, 220, 40),
    "seen through": (255, 40, 40),
    "hidden": (70, 110, 255),
    "no depth": (255, 220, 0),
}


def write_residual_image(path: Path, diagnoses: Sequence[Diagnosis], models: Mapping[str, ObjectModel]) -> bool:
    """Write a row for each best pose: its contour on the image, then its residuals. Return whether there was any.

    With none, an earlier run's image at `path` is deleted.
    """
    rows = [(diagnosis, diagnosis.best_pose) for diagnosis in diagnoses if diagnosis.best_pose]
    rows = sorted(rows, key=lambda row: -row[1].detection.presence)[:_MAX_ROWS]
    if not rows:
        path.unlink(missing_ok=True)
        return False
    image = Image.new("RGB", (2 * _TILE_SIDE, _LINE_HEIGHT + len(rows) * (_TILE_SIDE + _LINE_HEIGHT)))
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(size=14)
    for column, (label, color) in enumerate(_CLASS_COLORS.items()):
        draw.text((4 + column * _TILE_SIDE // 2, 2), label, color, font)
    for index, (diagnosis, pose) in enumerate(rows):
        top = _LINE_HEIGHT + index * (_TILE_SIDE + _LINE_HEIGHT)
        caption = f"{diagnosis.object}: {diagnosis.cause.value}, confidence {pose.detection.confidence:.2f}"
        draw.text((4, top + 2), caption, "white", font)
        image.paste(Image.fromarray(_draw_tiles(pose, models[diagnosis.object])), (0, top + _LINE_HEIGHT))
    write_overlay(path, np.array(image))
    return True


def _draw_tiles(pose: SearchedPose, model: ObjectModel) -> Array:
    """Return (side, 2 * side, 3) for a square window around the silhouette."""
    frame, tolerance = pose.frame, model.diameter / math.exp(pose.instance.fit.features["log_diameter"])
    window, window_depth = render_depth(
        *model.simplified_mesh, pose.instance.best.pose, frame.camera.intrinsics, frame.depth.shape
    )
    rendered = np.zeros_like(frame.depth)
    rendered[window] = window_depth
    left, top, width, height = cv2.boundingRect((rendered > 0).view(np.uint8))
    zoom = _TILE_SIDE / (1.4 * max(width, height, 1))
    matrix = np.column_stack([zoom * np.eye(2), _TILE_SIDE / 2 - zoom * np.array([left + width / 2, top + height / 2])])
    rgb, depth, rendered = (
        cv2.warpAffine(image, matrix, (_TILE_SIDE,) * 2, flags=cv2.INTER_NEAREST)
        for image in (frame.rgb, frame.depth, rendered)
    )
    classes = np.select([depth == 0, depth < rendered - tolerance, depth > rendered + tolerance], [3, 2, 1], 0)
    colors = np.array([*_CLASS_COLORS.values()], np.uint8)[classes]
    residuals = np.where(rendered[..., None] > 0, cv2.addWeighted(rgb, 0.4, colors, 0.6, 0), rgb)
    contours, _ = cv2.findContours((rendered > 0).view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
    return np.hstack([cv2.drawContours(rgb, contours, -1, (255, 0, 255)), residuals])
