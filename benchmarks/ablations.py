"""WALDO's ablations, with true masks, as a Markdown table of UAR with bootstrap intervals.

    python benchmarks/ablations.py MESH_DIRECTORY DATASET... --out DIR

Existing results in DIR are reused, so an interrupted run resumes. Other options need a new DIR.
"""

import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

from waldo_ros import load_config
from waldo_ros.evaluation.localization import create_dataset_estimator, localize_targets
from waldo_ros.evaluation.recall import create_model_loader, score_targets
from waldo_ros.io.bop import list_images, read_results, write_results

RESAMPLE_COUNT = 2000
STEPS_PER_SHARD = 150


class Variant(NamedTuple):
    preset: str
    settings: dict[str, Any]
    baseline: str | None
    training: str | None = None  # the training run whose weights it uses; None for the shipped weights


VARIANTS = {
    "paper": Variant("paper", {}, None),
    "untrained": Variant("paper", {}, "paper", "untrained"),
    "ransac": Variant("paper", {"iterations": 0}, "paper", "untrained"),
    **{f"k{k}": Variant("paper", {"hypotheses": k}, "paper") for k in (1, 32)},
    **{f"n{n}": Variant("paper", {"iterations": n}, "paper") for n in (0, 1, 2, 32)},
    "uniform": Variant("paper", {"dynamic_sampling": False}, "paper"),
    "augmented": Variant("paper", {}, None, "augmented"),
    "unaugmented": Variant("paper", {}, "augmented", "unaugmented"),
    "default": Variant("default", {}, None),
    "no-matcher": Variant("default", {"hypotheses": 0}, "default"),
}


def train_weights(run_name: str, meshes: Path, output_directory: Path, steps: int) -> Path:
    shards = 1 if run_name == "untrained" else -(-steps // STEPS_PER_SHARD)
    options = ["--steps", 0 if run_name == "untrained" else steps, "--shards", shards]
    # So short a run has no checkpoints to select among, so validation is minimized.
    options += ["--set", "iterations=0", "--set", "triplets=200"] + ["--no-augment"] * (run_name == "unaugmented")
    command = [
        Path(sys.executable).with_name("waldo"),
        "train",
        meshes,
        "--out",
        output_directory / run_name,
        "--cache",
        output_directory / "pairs",
    ]
    subprocess.run(list(map(str, [*command, *options])), check=True)
    return output_directory / run_name / "matcher.safetensors"


def bootstrap_uar(dataset: Path, results_path: Path) -> np.ndarray:
    """Return the UAR, followed by its bootstrap resamples within each decile. All variants use the same resamples."""
    targets = score_targets(list_images(dataset), create_model_loader(dataset), read_results(results_path))
    rng = np.random.default_rng(0)
    by_decile = []
    for decile in sorted({target.decile for target in targets}):
        recalls = np.array(
            [(target.vsd + target.mssd + target.mspd) / 3 for target in targets if target.decile == decile]
        )
        by_decile.append([recalls.mean(), *rng.choice(recalls, (RESAMPLE_COUNT, len(recalls))).mean(axis=1)])
    return np.mean(by_decile, axis=0)


def format_interval(values: np.ndarray, sign: str = "") -> str:
    low, high = np.quantile(values[1:], [0.025, 0.975])
    return f"{values[0]:{sign}.3f} ({low:{sign}.3f} to {high:{sign}.3f})"


def main(
    meshes: Path,
    datasets: list[Path],
    out: Annotated[Path, typer.Option()],
    only: Annotated[str, typer.Option(help="Variants to run, with commas.")] = ",".join(VARIANTS),
    dense_points: Annotated[int, typer.Option(help="For the paper preset; fewer are much quicker.")] = 2048,
    steps: Annotated[int, typer.Option(help="Of the two runs that compare augmentation.")] = 1000,
) -> None:
    if unknown := set(only.split(",")) - VARIANTS.keys():
        raise typer.BadParameter(f"no variant {unknown.pop()!r}; choose from {', '.join(VARIANTS)}")
    out.mkdir(parents=True, exist_ok=True)
    lines = [["Variant", *(f"{dataset.name}: {part}" for dataset in datasets for part in ("UAR", "change"))]]
    lines.append(["---"] * len(lines[0]))
    uar_samples = {}
    for name, (preset, settings, baseline, training) in VARIANTS.items():
        if name not in only.split(","):
            continue
        if preset == "paper":
            settings = settings | {"dense_points": dense_points}
        tables = {dataset: out / f"{dataset.name}-{name}.csv" for dataset in datasets}
        if training and not all(table.exists() for table in tables.values()):
            settings = settings | {"matcher_weights": str(train_weights(training, meshes, out, steps))}
        lines.append([name])
        for dataset, table in tables.items():
            if not table.exists():
                images = list_images(dataset)
                estimator = create_dataset_estimator(dataset, images, load_config(preset, **settings))
                write_results(table, localize_targets(images, estimator, true_masks=True)[0])
            uar_samples[name, dataset] = uar = bootstrap_uar(dataset, table)
            baseline_uar = uar_samples.get((baseline, dataset))
            lines[-1] += [
                format_interval(uar),
                "" if baseline_uar is None else format_interval(uar - baseline_uar, "+"),
            ]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines))


if __name__ == "__main__":
    typer.run(main)
