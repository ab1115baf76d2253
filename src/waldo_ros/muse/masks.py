"""SAM2's masks for a set of prompts, after quality filtering and NMS."""

from typing import NamedTuple

import cv2
import numpy as np
import torch

from waldo_ros.features.pretrained import get_fast_dtype, load_model, normalize_images
from waldo_ros.geometry.arrays import Array
from waldo_ros.muse.prompts import Prompts

_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 2, 16  # prompts; more would not fit a CPU's cache
_MIN_QUALITY, _MIN_STABILITY = 0.7, 0.85  # for point prompts, which carry no objectness score
_MIN_AREA_FRACTION, _MAX_AREA_FRACTION = 0.0005, 0.6  # of the image
_NMS_IOU_THRESHOLD = 0.8


class Masks(NamedTuple):
    logits: Array  # (N, side, side) over the whole image, positive inside
    confidences: Array  # of their prompts

    def compute_mask(self, index: int, shape: tuple[int, ...]) -> Array:
        return np.asarray(cv2.resize(self.logits[index].astype(np.float32), (shape[1], shape[0])) > 0)


class Sam2:
    def __init__(self, name: str, device: torch.device) -> None:
        self._model = load_model("Sam2Model", name, "mask_model", "sam2").to(device)
        self._device, self._side = device, self._model.config.prompt_encoder_config.image_size

    def __call__(self, rgb: Array, prompts: Prompts) -> Masks:
        if not len(prompts.coordinates):
            return Masks(np.zeros((0, 1, 1), np.int8), prompts.confidences)
        is_downscaling = min(rgb.shape[:2]) > self._side
        image = cv2.resize(rgb, (self._side,) * 2, interpolation=cv2.INTER_AREA if is_downscaling else cv2.INTER_LINEAR)
        coordinates = torch.as_tensor(prompts.coordinates * self._side, dtype=torch.float32, device=self._device)
        batch_size = _CPU_BATCH_SIZE if self._device.type == "cpu" else _GPU_BATCH_SIZE
        with torch.autocast(self._device.type, torch.bfloat16, enabled=get_fast_dtype(self._device) == torch.bfloat16):
            embeddings = self._model.get_image_embeddings(
                normalize_images(torch.from_numpy(image[None]).to(self._device))
            )
            batches = torch.arange(len(coordinates), device=self._device).split(batch_size)
            outputs = [self._decode_masks(embeddings, coordinates, batch) for batch in batches]
        logits, qualities, prompt_indices = map(torch.cat, zip(*outputs, strict=True))
        confidences = prompts.confidences[prompt_indices.cpu().numpy()]
        kept = _suppress_duplicate_masks(
            logits > 0, np.argsort(-confidences * qualities.float().cpu().numpy(), kind="stable")
        )
        return Masks(logits[kept].cpu().numpy(), confidences[kept])

    def _decode_masks(
        self, embeddings: list[torch.Tensor], coordinates: torch.Tensor, batch: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the masks as int8 logits, their predicted IoU and their prompt indices. A point yields three masks."""
        is_box_prompt = coordinates.shape[1] == 4
        inputs = (
            {"input_boxes": coordinates[None, batch]}
            if is_box_prompt
            else {"input_points": coordinates[None, batch, None]}
        )
        outputs = self._model(image_embeddings=embeddings, multimask_output=not is_box_prompt, **inputs)
        logits, qualities = outputs.pred_masks[0].flatten(0, 1), outputs.iou_scores[0].flatten()
        inner_area, area, outer_area = ((logits > level).sum(dim=(1, 2)) / logits[0].numel() for level in (1, 0, -1))
        accepted = (area > _MIN_AREA_FRACTION) & (area < _MAX_AREA_FRACTION)
        if not is_box_prompt:
            accepted &= (qualities > _MIN_QUALITY) & (inner_area > _MIN_STABILITY * outer_area)
        prompt_indices = batch.repeat_interleave(len(logits) // len(batch))
        return (
            (8 * logits[accepted]).round().clamp(-127, 127).to(torch.int8),
            qualities[accepted],
            prompt_indices[accepted],
        )


def _suppress_duplicate_masks(masks: torch.Tensor, order: Array) -> list[int]:
    flat_masks = masks[:, ::2, ::2].flatten(1).float()
    intersections = (flat_masks @ flat_masks.T).cpu().numpy()
    ious = intersections / np.maximum(intersections.diagonal() + intersections.diagonal()[:, None] - intersections, 1)
    kept: list[int] = []
    for k in order.tolist():
        if not np.any(ious[k, kept] > _NMS_IOU_THRESHOLD):
            kept.append(k)
    return kept
