"""Box AP of MUSE for each pooling of its template views, on a data set's color images.

python benchmarks/muse_views.py DATASET MASK_CACHE [--preset paper] [--set NAME=VALUE]...
"""

from functools import partial
from pathlib import Path

import numpy as np
import typer

from waldo_ros.cli.options import Preset, Settings, build_config
from waldo_ros.evaluation.box_detection import compute_visible_boxes, convert_to_coco_boxes, load_or_compute_masks
from waldo_ros.evaluation.box_scores import score_boxes
from waldo_ros.features.pretrained import select_device
from waldo_ros.io.bop import list_images, list_model_files
from waldo_ros.muse.detector import Muse, rank_proposals
from waldo_ros.muse.scores import compute_joint_scores, compute_view_scores, pool_view_scores
from waldo_ros.objects.loading import read_meshes

POOLINGS = {
    "vMF, as shipped": pool_view_scores,
    "vMF, concentration 20": partial(pool_view_scores, concentration=20),
    "best view": lambda scores, _: scores.max(axis=1),
    "mean of the best five": lambda scores, _: np.sort(scores)[:, -5:].mean(axis=1),
}


def main(dataset: Path, mask_cache: Path, preset: Preset = "default", settings: Settings = None) -> None:
    config, images = build_config(preset, None, settings, mesh_units="mm"), list_images(dataset)
    muse = Muse(read_meshes(list_model_files(dataset), config), config, select_device(config.device))
    boxes = {name: [] for name in POOLINGS}
    for image in images:
        rgb = image.read_color()
        regions, embeddings, confidences = muse.embed_masks(rgb, load_or_compute_masks(rgb, muse, config, mask_cache))
        by_object = [
            (compute_view_scores(embeddings, templates), templates.directions)
            for templates in muse.template_embeddings.values()
        ]
        for name, pool_scores in POOLINGS.items():
            scores = compute_joint_scores(
                np.stack([pool_scores(*arguments) for arguments in by_object], axis=1), confidences
            )
            proposals = rank_proposals(regions, scores, list(muse.template_embeddings))
            boxes[name] += convert_to_coco_boxes(compute_visible_boxes(proposals, rgb.shape[1]), image, -1)
    for name, detections in boxes.items():
        print(name, score_boxes(images, detections))


if __name__ == "__main__":
    typer.run(main)
