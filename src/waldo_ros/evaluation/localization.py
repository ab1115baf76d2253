"""The estimator on BOP's localization task."""

import time
from collections.abc import Sequence
from pathlib import Path

import PIL.Image
from rich.console import Console
from rich.progress import track

from waldo_ros.config import Config
from waldo_ros.estimator import Estimator
from waldo_ros.hypotheses import get_poses, view_records
from waldo_ros.io.bop import Image, Result, get_model_path, list_model_files
from waldo_ros.verification.cascade import ScoredBatch
from waldo_ros.visualization import draw_overlay


def create_dataset_estimator(root: Path, images: Sequence[Image] | None, config: Config) -> Estimator:
    """Create an estimator for the target objects of `images`, or for all objects. Objects are named by their ids."""
    object_ids = sorted({object_id for image in images or () for object_id in image.counts})
    meshes = {
        str(object_id): get_model_path(root / "models", object_id) for object_id in object_ids
    } or list_model_files(root)
    return Estimator(meshes, config.model_copy(update={"mesh_units": "mm"}))


def localize_targets(
    images: Sequence[Image],
    estimator: Estimator,
    *,
    true_masks: bool,
    counted: bool = True,
    overlays: Path | None = None,
    with_candidates: bool = False,
) -> tuple[list[Result], list[Result]]:
    """Return the selected poses and, if `with_candidates`, every pose that was fully refined."""
    estimator.warm_up(masked=true_masks)
    results, candidates = [], []
    for image in track(images, "Estimating", console=Console(stderr=True)):
        frame, counts = image.read_frame(true_masks=true_masks), {str(k): count for k, count in image.counts.items()}
        batches: list[ScoredBatch] = []
        start = time.perf_counter()
        detections = estimator.localize_objects(
            frame, counts if counted else None, batches.append if with_candidates else None
        )
        seconds = time.perf_counter() - start
        for detection in detections:
            results.append(
                Result(
                    image.scene,
                    image.id,
                    int(detection.object),
                    detection.confidence,
                    detection.camera_from_object,
                    seconds,
                )
            )
        for batch in (batch for batch in batches if batch.scorer == "final"):
            records = view_records(batch.hypotheses.flat_records.cpu().numpy())
            records = records[records["valid"] != 0]
            for index, pose in zip(records["object_index"], get_poses(records), strict=True):
                object_id, model = int(estimator.library.names[index]), estimator.library.models[index]
                candidates.append(Result(image.scene, image.id, object_id, 0.0, model.to_file_frame(pose), seconds))
        if overlays:
            overlays.mkdir(parents=True, exist_ok=True)
            overlay = PIL.Image.fromarray(draw_overlay(frame, detections, estimator.objects))
            overlay.save(overlays / f"{image.scene:06d}_{image.id:06d}.jpg", quality=90)
    return results, candidates
