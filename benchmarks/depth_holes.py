"""Each object in plain view is searched for with its depth blanked, in the untouched frames of a BOP data set.

    python benchmarks/depth_holes.py DATASET [--fraction 1] [--roughness 0] [--stride 1] [--absent] [--verbose]

The whole library is searched, with no masks and no counts. At `--roughness 0` a hole has the true mask's exact edge,
which no camera gives; at 1 it is ragged, and too wide or too narrow. `--stride` takes every so many instances.
With `--absent`, the blanked object is left out of the search, so that any pose in its hole is wrong.
"""

from collections import Counter
from pathlib import Path

import numpy as np
import typer

from waldo_ros.cli.options import Settings, build_config
from waldo_ros.evaluation.localization import create_dataset_estimator
from waldo_ros.evaluation.pose_errors import compute_surface_errors
from waldo_ros.evaluation.recall import MAX_CORRECT_MSSD, create_model_loader
from waldo_ros.evaluation.report import FIRST_PASTED_SCENE
from waldo_ros.io.bop import list_images
from waldo_ros.synthetic.depth_holes import blank_depth
from waldo_ros.verification.report import create_detections

MIN_VISIBLE_FRACTION = 0.9


def main(
    dataset: Path,
    fraction: float = 1.0,
    roughness: float = 0.0,
    stride: int = 1,
    absent: bool = False,
    verbose: bool = False,
    settings: Settings = None,
) -> None:
    images = [image for image in list_images(dataset) if image.scene < FIRST_PASTED_SCENE]
    estimator = create_dataset_estimator(dataset, images, build_config("default", None, settings))
    load_model, counts = create_model_loader(dataset), Counter()
    targets = [
        (image, index, truth)
        for image in images
        for index, truth in enumerate(image.get_ground_truths())
        if truth.visible_fraction >= MIN_VISIBLE_FRACTION and truth.object_id in image.counts
    ]

    def compute_error(detection, truth, image):
        if detection.object != str(truth.object_id):
            return np.inf
        poses = detection.camera_from_object, truth.camera_from_object
        return compute_surface_errors(load_model(truth.object_id), *poses, image.camera)[0]

    for seed, (image, index, truth) in list(enumerate(targets))[::stride]:
        mask, rng = image.read_true_mask(index), np.random.default_rng(seed)
        names = [name for name in estimator.objects if not (absent and name == str(truth.object_id))]
        result = estimator.search(blank_depth(image.read_frame(), mask, fraction, roughness, rng), names)
        detections = create_detections(result.context, result.instances)
        reported = [detection for detection in detections if detection.confidence >= estimator.config.min_confidence]
        counts["blanked"] += 1
        counts["found"] += any(compute_error(detection, truth, image) < MAX_CORRECT_MSSD for detection in reported)
        for detection in reported:
            error = min(compute_error(detection, other, image) for other in image.get_ground_truths())
            kind = "in holes" if detection.in_depth_hole else "with depth"
            counts[f"{'right' if error < MAX_CORRECT_MSSD else 'wrong'} {kind}"] += 1
        if verbose:
            rows = [
                f"{detection.object} at {detection.confidence:.2f}, error {compute_error(detection, truth, image):.2f}"
                for detection in detections
                if detection.in_depth_hole
            ]
            print(f"scene {image.scene}, image {image.id}, object {truth.object_id}: {'; '.join(rows[:3])}", flush=True)
    print(dict(sorted(counts.items())))


if __name__ == "__main__":
    typer.run(main)
