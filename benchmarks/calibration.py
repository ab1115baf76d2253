"""Whether the confidence and the covariance can be believed, on a data set from `waldo synth`.

    python benchmarks/calibration.py DATASET [--library usual|one|all] [--images N] [--set NAME=VALUE]...

Each image is searched for its own objects and three others; for one object, which is there half the time; or for all.
"""

from pathlib import Path
from typing import Literal

import numpy as np
import typer
from scipy.stats import chi2

from waldo_ros.cli.options import Settings, build_config
from waldo_ros.evaluation.localization import create_dataset_estimator
from waldo_ros.evaluation.precision import compute_calibration_error
from waldo_ros.io.bop import list_images
from waldo_ros.training.calibration import collect_outcomes, compute_squared_distances
from waldo_ros.training.pose_groups import choose_search_objects


def choose_one_object(image, estimator):
    choices = [str(k) for k in image.counts] if image.id % 2 else list(estimator.objects)
    return [str(np.random.default_rng(image.id).choice(choices))]


LIBRARIES = {
    "usual": choose_search_objects,
    "one": choose_one_object,
    "all": lambda _, estimator: list(estimator.objects),
}


def main(
    dataset: Path, library: Literal["usual", "one", "all"] = "usual", images: int = 10000, settings: Settings = None
) -> None:
    config = build_config("default", None, settings)
    estimator = create_dataset_estimator(dataset, None, config)
    outcomes = collect_outcomes(list_images(dataset)[:images], estimator, LIBRARIES[library])
    logits, right, _, errors, sources, symmetry_covariances, _, twins = map(np.array, zip(*outcomes, strict=True))
    calibration = estimator.scorers.calibration
    confidences = calibration.compute_probabilities(logits)[0] * (1 - twins)
    print(
        f"{len(right)} candidates, {right.sum()} right; "
        f"calibration error {compute_calibration_error(confidences, right):.3f}"
    )
    for threshold in sorted({0.5, 0.7, 0.9, config.min_confidence}):
        print(f"from {threshold}: {right[confidences >= threshold].sum()} right of {np.sum(confidences >= threshold)}")
    reported = confidences >= config.min_confidence
    squares = compute_squared_distances(
        errors[reported], np.tensordot(sources[reported], calibration.errors, (1, 0)) + symmetry_covariances[reported]
    )
    translation, rotation = np.median(np.linalg.norm(errors[reported].reshape(-1, 2, 3), axis=2), axis=0)
    print(f"reported: median error {1000 * translation:.2f} mm and {np.degrees(rotation):.2f} degrees")
    print(f"the 95 % ellipsoid holds the truth for {np.mean(right[reported] & (squares < chi2.ppf(0.95, 6))):.1%}")


if __name__ == "__main__":
    typer.run(main)
