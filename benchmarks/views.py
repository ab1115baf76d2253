"""One view against several. Camera poses have 2 mm and 0.3 degrees of error.

    python benchmarks/views.py recall DATASET SCENE REFERENCE_OBJECT
    python benchmarks/views.py bin MESH [--parts N] [--seeds N]

`recall` gives UAR, with counts, on a scene whose objects stand still. Each image is fused with the two that come a
third and two thirds of the scene later, and is scored through its own camera pose, which comes from the reference
object's. `bin` tracks a generated bin through two scanners, and counts the parts that get two ids.
"""

import time
from contextlib import closing
from functools import cache
from pathlib import Path

import numpy as np
import typer

from waldo_ros import Estimator, MultiCameraTracker, estimate_views, load_config
from waldo_ros.evaluation.localization import create_dataset_estimator
from waldo_ros.evaluation.recall import create_model_loader, score_targets
from waldo_ros.evaluation.report import summarize_recall
from waldo_ros.geometry.transforms import apply_motion, invert_transform, make_local_frames, normalize_vectors
from waldo_ros.io.bop import Result, list_images
from waldo_ros.io.mesh_files import read_mesh
from waldo_ros.synthetic.bins import Bin

app = typer.Typer()


def add_calibration_error(world_from_camera, rng):
    error = normalize_vectors(rng.standard_normal((2, 3))) * [[0.002], [np.radians(0.3)]]
    return apply_motion(world_from_camera, error.ravel())


@app.command("bin")
def count_duplicates(mesh: Path, parts: int = 20, seeds: int = 3):
    estimator = Estimator(mesh)
    model = estimator.objects[mesh.stem]
    for seed in range(seeds):
        pile, rng = Bin(read_mesh(mesh)[0], parts, seed), np.random.default_rng(seed)
        with closing(MultiCameraTracker(estimator)) as tracker:
            for name, x in (("left", -0.25), ("right", 0.25)):
                position = np.array([x, 0, 1]) * pile.world_from_camera[2, 3]
                pile.world_from_camera = make_local_frames(position, -position, np.array([1.0, 0, 0]))
                view = name, pile.render_frame(), 0, add_calibration_error(pile.world_from_camera, rng)
                result = tracker.track(*view)
                poses = model.to_centered_frame(np.array([item.world_from_object for item in result.objects]))
                distances = model.symmetries.compute_distances(poses, np.array(pile.poses), model.control_points)
                print(
                    f"seed {seed}, with {name}: {len(poses)} ids on {len({*distances.argmin(axis=1)})} parts, and "
                    f"{len(result.lost)} lost; the largest error is {1000 * distances.min(axis=1).max():.1f} mm"
                )
            start = time.perf_counter()
            tracker.track(*view[:2], 0.03, view[3])
            print(f"the next frame takes {1000 * (time.perf_counter() - start):.0f} ms", flush=True)


@app.command("recall")
def measure_recall(dataset: Path, scene: int, reference_object: int):
    images, rng = [image for image in list_images(dataset) if image.scene == scene], np.random.default_rng(0)
    estimator, views = create_dataset_estimator(dataset, images, load_config()), []
    for image in images:
        truth = next(truth for truth in image.get_ground_truths() if truth.object_id == reference_object)
        views.append((image.read_frame(), add_calibration_error(invert_transform(truth.camera_from_object), rng)))
    counts, localize_objects = {str(k): count for k, count in images[0].counts.items()}, estimator.localize_objects
    search_once = cache(lambda frame: localize_objects(frame, counts))  # each frame is in several sets of views
    estimator.localize_objects = lambda frame, _: [*search_once(frame)]
    for view_count in (1, 3):
        results = []
        for index, image in enumerate(images):
            chosen = [views[(index + k * len(views) // 3) % len(views)] for k in range(view_count)]
            for item in estimate_views(estimator, chosen, counts):
                pose = invert_transform(views[index][1]) @ item.camera_from_object
                results.append(Result(scene, image.id, int(item.object), item.confidence, pose, -1))
        summary = summarize_recall(score_targets(images, create_model_loader(dataset), results), results)
        confident_count = sum(result.score >= estimator.config.min_confidence for result in results)
        print(
            f"{view_count} views: UAR {summary['uar']:.3f}, AR {summary['ar']:.3f}; {confident_count} confident poses"
        )


if __name__ == "__main__":
    app()
