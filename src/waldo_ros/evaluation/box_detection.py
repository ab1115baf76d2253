"""The estimator on BOP's 2D detection task: every image is searched for every object."""

import hashlib
import time
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from rich.console import Console
from rich.progress import track

from waldo_ros.config import Config
from waldo_ros.estimator import Estimator
from waldo_ros.evaluation.box_scores import clip_boxes
from waldo_ros.features.pretrained import select_device
from waldo_ros.geometry.arrays import Array
from waldo_ros.io.bop import Image, list_model_files
from waldo_ros.io.coco import Box
from waldo_ros.kernels.rasterize import compute_amodal_box
from waldo_ros.muse.detector import Muse, Proposal
from waldo_ros.muse.masks import Masks
from waldo_ros.objects.cache import read_record, write_record
from waldo_ros.objects.loading import read_meshes

_NMS_IOU_THRESHOLD = 0.25  # between boxes of one object

BoxDetections = list[tuple[str, float, tuple[float, float, float, float]]]  # object, score and box


def detect_boxes(root: Path, images: Sequence[Image], config: Config, mask_cache: Path | None) -> list[Box]:
    """Return amodal boxes from the poses for images with depth, and MUSE's visible boxes for those without."""
    files, config = list_model_files(root), config.model_copy(update={"mesh_units": "mm", "min_confidence": 0})

    @cache
    def get_detector(has_depth: bool) -> Callable[[Image], BoxDetections]:
        if has_depth:
            estimator = Estimator(files, config)
            estimator.warm_up()
            return lambda image: _detect_from_poses(image, estimator)
        muse = Muse(read_meshes(files, config), config, select_device(config.device))

        def detect_from_color(image: Image) -> BoxDetections:
            rgb = image.read_color()
            return compute_visible_boxes(
                muse.propose_regions(rgb, load_or_compute_masks(rgb, muse, config, mask_cache), [*files]), rgb.shape[1]
            )

        return detect_from_color

    boxes = []
    detectors = [get_detector(image.has_depth) for image in images]
    for image, detect in track([*zip(images, detectors, strict=True)], "Detecting", console=Console(stderr=True)):
        start = time.perf_counter()
        detections = detect(image)
        boxes += convert_to_coco_boxes(detections, image, time.perf_counter() - start)
    return boxes


def convert_to_coco_boxes(detections: BoxDetections, image: Image, seconds: float) -> list[Box]:
    return [
        Box(scene_id=image.scene, image_id=image.id, category_id=int(name), score=score, bbox=box, time=seconds)
        for name, score, box in detections
    ]


def compute_visible_boxes(proposals: Sequence[Proposal], width: int) -> BoxDetections:
    detections: BoxDetections = []
    for pixels, scores in proposals:
        v, u = np.divmod(pixels, width)
        detections.append(
            (*next(iter(scores.items())), np.array([u.min(), v.min(), np.ptp(u) + 1, np.ptp(v) + 1]).tolist())
        )
    boxes, box_scores, object_ids = (
        [detection[2] for detection in detections],
        [detection[1] for detection in detections],
        [int(detection[0]) for detection in detections],
    )
    return [detections[k] for k in cv2.dnn.NMSBoxesBatched(boxes, box_scores, object_ids, 0, _NMS_IOU_THRESHOLD)]


def load_or_compute_masks(rgb: Array, muse: Muse, config: Config, cache_directory: Path | None) -> Masks:
    if cache_directory is None:
        return muse.segment_image(rgb, None)
    cache_key = rgb.shape, config.prompts, config.grid_side, config.box_model, config.mask_model
    path = cache_directory / f"{hashlib.sha256(repr(cache_key).encode() + rgb.tobytes()).hexdigest()[:32]}.safetensors"
    if (masks := read_record(path, Masks)) is None:
        write_record(path, masks := muse.segment_image(rgb, None))
    return masks


def _detect_from_poses(image: Image, estimator: Estimator) -> BoxDetections:
    frame, detections = image.read_frame(), []
    for detection in estimator.estimate(frame):
        model = estimator.objects[detection.object]
        box = compute_amodal_box(
            model.simplified_mesh.vertices,
            model.to_centered_frame(detection.camera_from_object),
            frame.camera.intrinsics,
        )
        detections.append((detection.object, detection.presence, clip_boxes(box, image.size)[0].round(2).tolist()))
    return detections
