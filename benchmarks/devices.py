"""Checks and times the search on a GPU, against the CPU with the same settings.

    python benchmarks/devices.py DATASET... [--device cuda] [--cpu-frames 6] [--preset NAME] [--set NAME=VALUE]...

Data sets are in BOP layout. Each frame is searched as the node does it: for the set's objects, with no masks and no
counts. The exit status is 1 if either device is confident of a pose that the other does not find.
"""

import time
from pathlib import Path

import numpy as np
import torch
import typer
from stages import time_stages

from waldo_ros import Estimator
from waldo_ros.cli.options import Preset, Settings, build_config
from waldo_ros.evaluation.localization import create_dataset_estimator, localize_targets
from waldo_ros.evaluation.precision import score_detections
from waldo_ros.evaluation.recall import create_model_loader, score_targets
from waldo_ros.evaluation.report import summarize_recall
from waldo_ros.io.bop import list_images

MIN_CONFIDENCE, MAX_DISTANCE = 0.97, 0.05  # the distance is in diameters


def time_frames(estimator, frames):
    for frame in frames[:3]:  # CUDA graphs are captured on a shape's second use
        estimator.estimate(frame)
    seconds = []
    for frame in frames:
        start = time.perf_counter()
        estimator.estimate(frame)
        seconds.append(time.perf_counter() - start)
    mean, median, maximum = (1000 * statistic(seconds) for statistic in (np.mean, np.median, np.max))
    print(f"  ms a frame: mean {mean:.1f}, median {median:.1f}, max {maximum:.1f}")
    with time_stages() as stages:
        for frame in frames:
            estimator.estimate(frame)
    print(
        "  ms in each stage, waiting for the device after each:",
        {name: round(1000 * total / len(frames), 1) for name, total in stages.items()},
    )


def score_accuracy(estimator, root, images):
    load_model = create_model_loader(root)
    results = localize_targets(images, estimator, true_masks=False)[0]
    recall = summarize_recall(score_targets(images, load_model, results), results, None, with_candidates=False)
    print(
        f"  counts given: UAR {recall['uar']:.3f}, untouched AR {recall['ar_untouched']:.3f}, "
        f"{1000 * recall['seconds_per_image']:.1f} ms a frame"
    )
    print(
        "  no counts:",
        score_detections(images, load_model, localize_targets(images, estimator, true_masks=False, counted=False)[0]),
    )


def compute_distances(detections, others, models):
    """Return the distance in diameters from each confident detection to the nearest of `others`."""
    distances = []
    for detection in (detection for detection in detections if detection.confidence > MIN_CONFIDENCE):
        model, poses = (
            models[detection.object],
            [other.camera_from_object for other in others if other.object == detection.object],
        )
        pair = (model.to_centered_frame(np.reshape(part, (-1, 4, 4))) for part in (detection.camera_from_object, poses))
        distances.append(
            model.near_symmetries.compute_distances(*pair, model.control_points).min(initial=np.inf) / model.diameter
        )
    return distances


def compare_with_cpu(estimator, frames):
    """Return the number of confident poses of either device that the other does not have."""
    settings = estimator.config.model_copy(update={"device": "cpu"})
    cpu_estimator, distances = Estimator.from_models(estimator.objects, settings), []
    for frame in frames:
        first, second = (candidate.estimate_with_priors(frame, ()) for candidate in (estimator, cpu_estimator))
        distances += compute_distances(first, second, estimator.objects) + compute_distances(
            second, first, estimator.objects
        )
    unmatched_count = int(np.sum(np.array(distances) > MAX_DISTANCE))
    print(
        f"  against the CPU: {unmatched_count} of {len(distances)} confident poses unmatched; "
        f"median distance {np.median(distances):.4f} diameters"
    )
    return unmatched_count if distances else 1


def main(
    datasets: list[Path],
    device: str = "cuda",
    cpu_frames: int = 6,
    preset: Preset = "default",
    settings: Settings = None,
) -> None:
    fault_count = 0
    for root in datasets:
        images = list_images(root)
        estimator = create_dataset_estimator(root, images, build_config(preset, None, settings, device=device))
        frames = [image.read_frame() for image in images]
        print(f"{root.name}: {len(estimator.objects)} objects on {device}")
        time_frames(estimator, frames)
        score_accuracy(estimator, root, images)
        if torch.cuda.is_initialized():
            free, total = torch.cuda.mem_get_info()
            print(
                f"  GPU memory in use, with the CUDA context: {(total - free) / 2**30:.2f} GB; "
                f"torch's peak {torch.cuda.max_memory_reserved() / 2**30:.2f} GB"
            )
        if cpu_frames:
            fault_count += compare_with_cpu(estimator, frames[:: max(len(frames) // cpu_frames, 1)][:cpu_frames])
    raise typer.Exit(int(fault_count > 0))


if __name__ == "__main__":
    typer.run(main)
