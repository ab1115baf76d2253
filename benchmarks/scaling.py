"""How time and memory scale with the workload, through the library and the command.

    python benchmarks/scaling.py MESHES [CASE]...

MESHES is a directory of at least 50 meshes. Each case runs in a separate process.
"""

import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean
from unittest import mock

import numpy as np
import trimesh
import typer
from PIL import Image

from waldo_ros import Estimator, Tracker, load_config
from waldo_ros.geometry.transforms import make_translation
from waldo_ros.io.mesh_export import write_ply
from waldo_ros.io.mesh_files import expand_mesh_directories, read_mesh
from waldo_ros.synthetic.layouts import drop_objects
from waldo_ros.synthetic.scenes import generate_scene
from waldo_ros.synthetic.sequences import SequenceRenderer, add_temporal_noise
from waldo_ros.synthetic.shapes import generate_assembly


def measure_seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return round(time.perf_counter() - start, 4)


def measure_frame_time(estimator, frames):
    estimator.warm_up()
    return round(fmean([measure_seconds(estimator.estimate, frame) for frame in frames]), 2)


def generate_frames(files, size=(640, 480)):
    meshes = [read_mesh(path)[0] for path in files]
    return [generate_scene(meshes, [], np.random.default_rng(k), size=size).frame for k in range(2)]


def time_library(files, directory):
    return {count: measure_frame_time(Estimator(files[:count]), generate_frames(files[:5])) for count in (5, 50)}


def time_copies(files, directory):
    mesh, renderer, times = generate_assembly(np.random.default_rng(0)), SequenceRenderer(0, bin_spread=0.17), {}
    write_ply(directory / "part.ply", mesh)
    estimator = Estimator(directory / "part.ply")
    for count in (3, 30):
        frame = renderer.render_frame(
            [(mesh, pose) for pose in drop_objects([mesh] * count, 0.17, True, np.random.default_rng(0))]
        )[0]
        times[f"{len(estimator.estimate(frame))} found of {count}"] = measure_frame_time(estimator, [frame])
    return times


def time_frame_size(files, directory):
    estimator = Estimator(files[:5])
    return {
        size: measure_frame_time(estimator, generate_frames(files[:5], size)[:1]) for size in ((640, 480), (3840, 2160))
    }


def time_onboarding(files, directory):
    estimator = Estimator(files[0], load_config(cache_dir=str(directory)))
    return {"an object": round(fmean([measure_seconds(estimator.add, path.stem, path) for path in files[1:4]]), 2)}


def time_large_mesh(files, directory):
    sphere = trimesh.creation.icosphere(8, 0.05)
    sphere.vertices *= 1 + 0.2 * np.sin(60 * sphere.vertices[:, ::-1] + 1)
    sphere.export(directory / "large.ply")
    faces, sphere = len(sphere.faces), None
    estimator = Estimator(files[0], load_config(cache_dir=str(directory)))
    return {f"{faces} faces": measure_seconds(estimator.add, "large", directory / "large.ply")}


def time_tracking(files, directory):
    meshes, renderer, rng = [read_mesh(path)[0] for path in files[:5]], SequenceRenderer(0), np.random.default_rng(0)
    poses, tracker = drop_objects(meshes, 0.2, False, rng), Tracker(Estimator(files[:5]), 1000)
    moving_objects = (
        [(mesh, make_translation((0.003 * k, 0, 0)) @ pose) for mesh, pose in zip(meshes, poses, strict=True)]
        for k in range(40)
    )
    frames = [add_temporal_noise(renderer.render_frame(objects)[0], rng) for objects in moving_objects]
    count = len(tracker.track(frames[0], 0).objects)
    tracker.track(frames[1], 1 / 30)
    time.sleep(5)  # let the background search finish
    durations = [measure_seconds(tracker.track, frame, k / 30) for k, frame in enumerate(frames[2:], start=2)]
    return {f"each of {count} objects": round(fmean(durations) / count, 4)}


def time_static_scene(files, directory):
    """Return the mean time of a frame, searches included, in 20 s of a scene that does not change."""
    frame, rng, estimator = generate_frames(files[:5])[0], np.random.default_rng(0), Estimator(files[:5])
    frames, tracker = [add_temporal_noise(frame, rng) for _ in range(30)], Tracker(estimator)
    search_seconds = measure_frame_time(estimator, frames[:1])
    with mock.patch.object(estimator, "estimate_with_priors", wraps=estimator.estimate_with_priors) as search:
        durations = [measure_seconds(tracker.track, frames[k % 30], k / 30) for k in range(20 * 30)]
    return {
        "a search": search_seconds,
        f"a frame's mean, with {search.call_count} searches": round(fmean(durations), 4),
        "its median": np.median(durations).item(),
    }


def time_commands(files, directory):
    def run_waldo(*arguments):
        subprocess.run([Path(sys.executable).with_name("waldo"), *map(str, arguments)], check=True, capture_output=True)

    frame = generate_frames(files[:5])[0]
    Estimator(files[:5])
    Image.fromarray(frame.rgb).save(directory / "rgb.png")
    np.save(directory / "depth.npy", frame.depth)
    np.savetxt(directory / "camera.txt", frame.camera.matrix)
    file_names = {"--rgb": "rgb.png", "--depth": "depth.npy", "--camera": "camera.txt", "--out": "out"}
    options = [
        *(f"--mesh={path}" for path in files[:5]),
        *(f"{key}={directory / name}" for key, name in file_names.items()),
    ]
    return {
        "--help": measure_seconds(run_waldo, "--help"),
        "estimate": measure_seconds(run_waldo, "estimate", *options),
    }


CASES = {
    case.__name__.removeprefix("time_"): case
    for case in (
        time_library,
        time_copies,
        time_frame_size,
        time_onboarding,
        time_large_mesh,
        time_tracking,
        time_static_scene,
        time_commands,
    )
}


def run_case(name, files):
    with tempfile.TemporaryDirectory() as directory:
        times = CASES[name](files, Path(directory))
    return f"{name}: seconds {times}; peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB"


def main(meshes: Path, cases: list[str] = typer.Argument(None)) -> None:  # noqa: B008
    for name in cases or CASES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(process.submit(run_case, name, expand_mesh_directories([meshes])).result(), flush=True)


if __name__ == "__main__":
    typer.run(main)
