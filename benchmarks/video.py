"""How many frames of a one-object video are tracked to within 15 mm and 10 degrees.

python benchmarks/video.py DATASET [--every N] [--search-frames N]
"""

from pathlib import Path

import numpy as np
import typer

from waldo_ros import load_config
from waldo_ros.evaluation.localization import create_dataset_estimator
from waldo_ros.evaluation.sequences import track_scenes
from waldo_ros.geometry.transforms import compute_motion
from waldo_ros.io.bop import list_images
from waldo_ros.tracking import SEARCH_FRAMES


def main(dataset: Path, every: int = 1, search_frames: int = SEARCH_FRAMES) -> None:
    images = list_images(dataset)
    truths = {image.id: image.get_ground_truths()[0].camera_from_object for image in images[::every]}
    results = [*track_scenes(images, create_dataset_estimator(dataset, None, load_config()), search_frames, every)]
    motions = [compute_motion(result.camera_from_object, truths[result.image]) for result in results]
    errors = np.linalg.norm(np.reshape(motions, (-1, 2, 3)), axis=-1) * (1000, 180 / np.pi)
    correct_frames = {result.image for result, error in zip(results, errors, strict=True) if np.all(error < (15, 10))}
    print(f"{len(correct_frames)} of {len(truths)} frames are right; {len(results) - len(correct_frames)} other poses")
    print("median error {:.1f} mm and {:.1f} degrees".format(*np.median(errors, axis=0)))
    print(f"median time {1000 * np.median([result.seconds for result in results]):.1f} ms a frame")


if __name__ == "__main__":
    typer.run(main)
