"""Box and point prompts for SAM2."""

from typing import NamedTuple

import cv2
import numpy as np
import torch
from scipy.ndimage import find_objects

from waldo_ros.features.pretrained import load_model, normalize_images, tokenize_text
from waldo_ros.geometry.arrays import Array

_TEXT, _MIN_CONFIDENCE = "items.", 0.15
_SHORT_SIDE, _LONG_SIDE = 800, 1333
_MAX_BOXES = 64
_MIN_SEGMENT_FRACTION, _MAX_SEGMENT_FRACTION = 0.0005, 0.2  # of the image area


class Prompts(NamedTuple):
    coordinates: Array  # from 0 to 1 across the image: (N, 4) boxes by their corners, or (N, 2) points
    confidences: Array


class GroundingDino:
    def __init__(self, name: str, device: torch.device) -> None:
        # Runs in float32: bfloat16 would quantize box coordinates to several pixels.
        self._model = load_model("GroundingDinoForObjectDetection", name, "box_model", "grounding-dino").to(device)
        self._text = tokenize_text(_TEXT, name, "box_model").to(device)

    def __call__(self, rgb: Array) -> Prompts:
        scale = min(_SHORT_SIDE / min(rgb.shape[:2]), _LONG_SIDE / max(rgb.shape[:2]))
        image = cv2.resize(
            rgb, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
        )
        outputs = self._model(
            pixel_values=normalize_images(torch.from_numpy(image[None]).to(self._model.device)), **self._text
        )
        confidences, order = outputs.logits[0].amax(dim=-1).sigmoid().sort(descending=True)
        count = min(int((confidences > _MIN_CONFIDENCE).sum()), _MAX_BOXES)
        centers, sizes = outputs.pred_boxes[0, order[:count]].chunk(2, dim=1)
        corners = torch.cat([centers - sizes / 2, centers + sizes / 2], dim=1).clamp(0, 1)
        return Prompts(corners.cpu().numpy(), confidences[:count].cpu().numpy())


def create_box_prompts(segments: Array) -> Prompts:
    """Return the boxes of the largest `segments` (H, W) of a plausible size. Label 0 is no segment."""
    (height, width), fractions, windows = (
        segments.shape,
        np.bincount(segments.ravel())[1:] / segments.size,
        find_objects(segments),
    )
    plausible = np.flatnonzero((fractions >= _MIN_SEGMENT_FRACTION) & (fractions < _MAX_SEGMENT_FRACTION))
    spans = (windows[index] for index in plausible[np.argsort(-fractions[plausible])][:_MAX_BOXES])
    boxes = [
        (columns.start / width, rows.start / height, columns.stop / width, rows.stop / height)
        for rows, columns in spans
    ]
    return Prompts(np.reshape(boxes, (-1, 4)), np.ones(len(boxes)))


def create_grid_prompts(side: int) -> Prompts:
    return Prompts((np.indices((side, side)).reshape(2, -1).T + 0.5) / side, np.ones(side * side))
