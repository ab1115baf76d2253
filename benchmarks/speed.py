"""The presets beside the peers, one after another, each in a process of its own.

    pip install open3d && pip install --no-deps --target contrib opencv-contrib-python-headless
    python benchmarks/speed.py DATASET... --contrib contrib [--only NAME]... [--out speed]

All are given the object list and counts; the peers are also given the true masks. Reading files is not timed.
"""

import json
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import typer

PRESETS, PEERS = ("fast", "default"), {"OpenCV": "PpfEstimator", "Open3D": "FpfhEstimator"}


def run_preset(name, root, images):
    from stages import time_stages

    from waldo_ros import load_config
    from waldo_ros.evaluation.localization import create_dataset_estimator
    from waldo_ros.io.bop import Result

    estimator, results, total = create_dataset_estimator(root, images, load_config(name)), [], 0
    estimator.warm_up()
    with time_stages() as stages:
        for image in images:
            frame, start = image.read_frame(), time.perf_counter()
            detections = estimator.localize_objects(frame, {str(k): count for k, count in image.counts.items()})
            total += (seconds := time.perf_counter() - start)
            results += [
                Result(
                    image.scene,
                    image.id,
                    int(detection.object),
                    detection.confidence,
                    detection.camera_from_object,
                    seconds,
                )
                for detection in detections
            ]
    return results, total, {"stages": {stage: round(elapsed / len(images), 3) for stage, elapsed in stages.items()}}


def run_peer(name, root, images):
    import peers

    from waldo_ros.io.bop import Result, get_model_path, read_json

    infos, start = read_json(root / "models" / "models_info.json"), time.perf_counter()
    estimators = {
        k: getattr(peers, PEERS[name])(get_model_path(root / "models", k), infos[str(k)]["diameter"])
        for k in dict.fromkeys(truth.object_id for image in images for truth in image.get_ground_truths())
    }
    results, total, onboarding = [], 0, (time.perf_counter() - start) / len(estimators)
    for image in images:
        frame, start = image.read_frame(true_masks=True), time.perf_counter()
        fits = [
            (int(mask.object), estimators[int(mask.object)].estimate_pose(frame, mask.pixels)) for mask in frame.masks
        ]
        total += (seconds := time.perf_counter() - start)
        results += [Result(image.scene, image.id, k, fit[1], fit[0], seconds) for k, fit in fits if fit]
    return results, total, {"onboarding": round(onboarding, 2)}


def measure_estimator(name, root, contrib, out):
    sys.path[:0] = [str(contrib)] * (name in PEERS)
    from waldo_ros.evaluation.recall import create_model_loader, score_targets
    from waldo_ros.evaluation.report import summarize_recall
    from waldo_ros.io.bop import list_images, write_results

    images = list_images(root)
    results, total, details = (run_peer if name in PEERS else run_preset)(name, root, images)
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    write_results(out / f"{root.name}_{name}.csv", results)
    scores = summarize_recall(
        score_targets(images, create_model_loader(root), results), results, None, with_candidates=False
    )
    accuracy = {key: scores[key] for key in ("uar", "ar_untouched")}
    return {"seconds": round(total / len(images), 3), "gigabytes": round(gigabytes, 2), **accuracy, **details}


def plot_figures(figures, path):
    from matplotlib.figure import Figure

    figure = Figure((3.6 * len(figures), 3.2), layout="constrained")
    for axes, (dataset, rows) in zip(figure.subplots(1, len(figures), squeeze=False)[0], figures.items(), strict=True):
        for name, row in rows.items():
            axes.plot(row["seconds"], row["uar"], "sC7" if name in PEERS else "oC0")
            label = f"{name}{', true masks' * (name in PEERS)}\n{row['gigabytes']:.1f} GB"
            axes.annotate(
                label,
                (row["seconds"], row["uar"]),
                (0, 7 if name in PEERS else -22),
                textcoords="offset points",
                ha="center",
                size=8,
            )
        slowest = max(row["seconds"] for row in rows.values())
        axes.set(title=dataset, xlabel="seconds a frame", ylabel="UAR", xlim=(0, 1.25 * slowest), ylim=(0, 1))
    figure.savefig(path, dpi=110)


def main(
    datasets: list[Path], contrib: Path = Path("contrib"), only: list[str] | None = None, out: Path = Path("speed")
) -> None:
    out.mkdir(parents=True, exist_ok=True)
    figures = {root.name: {} for root in datasets}
    for root in datasets:
        for name in only or (*PRESETS, *PEERS):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                figures[root.name][name] = process.submit(measure_estimator, name, root, contrib, out).result()
            print(root.name, name, figures[root.name][name], flush=True)
    (out / "speed.json").write_text(json.dumps(figures, indent=1))
    plot_figures(figures, out / "speed.png")


if __name__ == "__main__":
    typer.run(main)
