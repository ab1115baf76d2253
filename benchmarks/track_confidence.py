"""Precision, calibration and coverage of tracked poses, on generated sequences of a data set's models.

python benchmarks/track_confidence.py DATASET [--sequences N] [--first-seed N] [--set NAME=VALUE]...
"""

from pathlib import Path

import numpy as np
import typer

from waldo_ros.cli.options import Preset, Settings, build_config
from waldo_ros.evaluation.precision import compute_calibration_error
from waldo_ros.synthetic.scenarios import SCENARIOS
from waldo_ros.training.track_confidence import collect_track_samples
from waldo_ros.verification.scorers import Scorers


def print_report(all_samples, scorers, min_confidence):
    for scenario in (*SCENARIOS, "all"):
        samples = [sample for sample in all_samples if scenario in (sample.scenario, "all")]
        if not samples:
            continue
        features, correct, half_visible = (np.concatenate(column) for column in [*zip(*samples, strict=True)][1:4])
        confidences = scorers.track_confidence.compute_probabilities(features)
        is_confirmed, total = confidences >= min_confidence, sum(sample.half_visible_count for sample in samples)
        print(
            f"{scenario:<16} {correct[is_confirmed].sum()} of {is_confirmed.sum()} confirmed poses are right "
            f"({correct[is_confirmed].mean():.2%}), "
            f"and {correct[~is_confirmed].sum()} of {(~is_confirmed).sum()} others; "
            f"calibration error {compute_calibration_error(confidences, correct):.3f}; of {total} half-visible, "
            f"{half_visible.sum() / total:.1%} are followed "
            f"and {half_visible[is_confirmed].sum() / total:.1%} confirmed; "
            f"{sum(sample.detected_count for sample in samples) / total:.1%} are of instances that were ever detected"
        )


def main(
    dataset: Path, sequences: int = 200, first_seed: int = 0, preset: Preset = "default", settings: Settings = None
) -> None:
    config = build_config(preset, None, settings)
    scorers = Scorers.read(config.scorer_weights)
    samples = list(collect_track_samples([dataset], config, scorers, range(first_seed, first_seed + sequences)))
    print_report(samples, scorers, config.min_confidence)


if __name__ == "__main__":
    typer.run(main)
