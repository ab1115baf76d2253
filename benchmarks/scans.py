"""Objects scanned from real frames, then searched for or tracked with the scan alone.

    python benchmarks/scans.py search DATASET [--camera-poses] [--out DIRECTORY]
    python benchmarks/scans.py track DATASET [--frames 50]

`search` scans each object of the first scene from its even frames, and searches the odd ones. `track` scans the
first frames of a one-object video, and tracks the rest. The scan is given the true box in its first frame.
"""

import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import typer

from waldo_ros import Estimator, Tracker, scan_object
from waldo_ros.evaluation.pose_errors import compute_surface_errors
from waldo_ros.evaluation.recall import create_model_loader
from waldo_ros.geometry.transforms import invert_transform, transform_points
from waldo_ros.io.bop import list_images
from waldo_ros.io.overlays import write_overlay

app = typer.Typer()


def get_truth(image, object_id):
    return next(truth for truth in image.get_ground_truths() if truth.object_id == object_id)


def scan_to_file(images, object_id, model, path, camera_poses=False):
    """Return `scan_from_object`, by the first frame's true pose."""
    poses, start = [get_truth(image, object_id).camera_from_object for image in images], time.perf_counter()
    pixels = images[0].camera.project(transform_points(poses[0], model.vertices))
    frames = (image.read_frame() for image in images)
    scan = scan_object(
        zip(frames, map(invert_transform, poses), strict=True) if camera_poses else frames,
        box=[*pixels.min(axis=0), *pixels.max(axis=0)],
    )
    scan.write(path)
    write_overlay(path.with_suffix(".keyframes.png"), scan.draw_keyframes())
    scan_from_object = invert_transform(scan.camera_from_object[0]) @ poses[0]
    errors = [
        compute_surface_errors(model, pose @ scan_from_object, truth, images[0].camera)[0]
        for pose, truth in zip(scan.camera_from_object, poses, strict=True)
        if pose is not None
    ]
    print(
        f"object {object_id}: {len(errors)} of {len(images)} frames registered, within {max(errors):.2f} diameters; "
        f"{len(scan.keyframes)} keyframes, {scan.seen_fraction:.0%} seen, {time.perf_counter() - start:.0f} s",
        flush=True,
    )
    return scan_from_object


@app.command("search")
def search_with_scans(dataset: Path, camera_poses: bool = False, out: Path | None = None):
    images, load_model = list_images(dataset), create_model_loader(dataset)
    images = [image for image in images if image.scene == images[0].scene]
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, transforms = out or Path(temporary_directory), {}
        for object_id in images[0].counts:
            # A user starts with a frame that shows the object well.
            scanned = sorted(images[::2], key=lambda image: -round(get_truth(image, object_id).visible_fraction, 1))
            path = directory / f"{object_id}.ply"
            transforms[object_id] = scan_to_file(scanned, object_id, load_model(object_id), path, camera_poses)
        estimator = Estimator(directory)
    errors = []
    for image in images[1::2]:
        for detection in estimator.estimate(image.read_frame()):
            object_id = int(detection.object)
            pose, truth = detection.camera_from_object @ transforms[object_id], get_truth(image, object_id)
            errors.append(
                compute_surface_errors(load_model(object_id), pose, truth.camera_from_object, image.camera)[0]
            )
    right_count, target_count = np.sum(np.array(errors) < 0.15), len(transforms) * len(images[1::2])
    print(f"{right_count} of {target_count} reported and right; {len(errors) - right_count} wrong")


@app.command("track")
def track_with_scan(dataset: Path, frames: int = 50, out: Path | None = None):
    images, errors = list_images(dataset), []
    (object_id,) = images[0].counts
    model = create_model_loader(dataset)(object_id)
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = (out or Path(temporary_directory)) / "scan.ply"
        scan_from_object, estimator = scan_to_file(images[:frames], object_id, model, path), Estimator(path)
    with closing(Tracker(estimator)) as tracker:
        for image in images[frames:]:
            for instance in tracker.track(image.read_frame(), image.seconds).objects:
                pose, truth = instance.world_from_object @ scan_from_object, get_truth(image, object_id)
                errors.append(compute_surface_errors(model, pose, truth.camera_from_object, image.camera)[0])
    right_count = np.sum(np.array(errors) < 0.15)
    print(f"{right_count} of {len(images) - frames} frames are right; {len(errors) - right_count} other poses")


if __name__ == "__main__":
    app()
