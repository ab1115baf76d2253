"""`waldo synth`, `waldo train` and `waldo fit-judges`."""

import tempfile
from pathlib import Path
from typing import Annotated, Literal

import typer

from waldo_ros.cli.options import Settings, build_config
from waldo_ros.errors import ConfigError

_MIN_IMAGE_COUNT = 8


def generate_dataset(
    out: Annotated[Path, typer.Option(help="A new directory.")],
    meshes: Annotated[Path | None, typer.Option(help="Directory of meshes; without it, generated shapes.")] = None,
    objects: Annotated[int, typer.Option(min=2)] = 20,
    images: Annotated[int, typer.Option(min=1)] = 100,
    layout: Literal["any", "table", "pile", "bin"] = "any",
    mixed: Annotated[bool, typer.Option(help="Add generated shapes, and resize and paint the meshes.")] = True,
    held_out: Annotated[bool, typer.Option("--held-out", help="Only meshes that waldo train holds out.")] = False,
    camera: Annotated[
        list[str] | None,
        typer.Option(
            help="stereo, time_of_flight, dot_projector or scanner: settled parts through this type. Repeatable."
        ),
    ] = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Generate cluttered, occluded RGB-D scenes in BOP layout."""
    from waldo_ros.synthetic.datasets import DatasetConfig, write_dataset
    from waldo_ros.synthetic.depth_cameras import parse_camera_type

    if camera and (layout != "any" or not mixed):
        raise ConfigError("--camera generates its own parts and layouts: omit --layout and --no-mixed")
    camera_types = tuple(map(parse_camera_type, camera or ()))
    write_dataset(out, DatasetConfig(meshes, objects, images, seed, layout, mixed, held_out, camera_types))


def run_training(
    meshes: Annotated[
        Path, typer.Argument(help="Directory of meshes. One family in seven is held out for validation.")
    ],
    out: Annotated[Path, typer.Option(help="Directory for the best weights and the curves. A run there is resumed.")],
    steps: Annotated[int, typer.Option(min=0, help="In all. 0 gives the untrained network.")] = 4000,
    weights: Annotated[Path | None, typer.Option(help="Weights to go on from.")] = None,
    batch: Annotated[int, typer.Option(min=1, help="Pairs in a step, over all processes.")] = 16,
    learning_rate: Annotated[float, typer.Option(min=0)] = 0.003,
    width: Annotated[int, typer.Option(min=16, max=512, help="Channels of a new network; a multiple of 4.")] = 128,
    shards: Annotated[int, typer.Option(min=1, help="Batches of objects to generate and cache.")] = 24,
    objects: Annotated[int, typer.Option(min=2, help="In a shard; each gives about 60 pairs and 13 MB.")] = 16,
    augment: bool = True,
    cache: Annotated[Path | None, typer.Option(help="Directory for the shards, if not OUT/pairs.")] = None,
    validate_every: Annotated[int, typer.Option(min=1)] = 1000,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    settings: Settings = None,
) -> None:
    """Train the matcher on generated scenes. For several processes: torchrun ... --no-python waldo train ..."""
    config = build_config("default", None, settings)
    if width % 4 or not config.hypotheses:
        raise ConfigError("training needs a --width that is a multiple of 4, and at least one hypothesis")

    from waldo_ros.training import trainer
    from waldo_ros.training.config import TrainingConfig

    hyperparameters = steps, batch, learning_rate, width, shards, objects, augment, validate_every, seed
    trainer.train_matcher(TrainingConfig(meshes, out, cache or out / "pairs", weights, *hyperparameters), config)


def fit_scorers(
    out: Annotated[Path, typer.Option(help="JSON file for the weights.")],
    datasets: Annotated[list[Path] | None, typer.Argument(metavar="[DATASET]...", help="From waldo synth.")] = None,
    meshes: Annotated[
        Path | None, typer.Option(help="Directory of meshes from which to generate the data sets.")
    ] = None,
    images: Annotated[int, typer.Option(min=0, help="How many to generate; 0 leaves those scorers as they are.")] = 300,
    hole_images: Annotated[
        int, typer.Option(min=0, help="The same, for the scorers of objects that give no depth.")
    ] = 0,
    sequences: Annotated[int, typer.Option(min=0, help="Videos for the tracks' confidence; 0 leaves it as it is.")] = 0,
    cache: Annotated[
        Path | None, typer.Option(help="Directory that keeps the generated data sets between runs.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    settings: Settings = None,
) -> None:
    """Fit the networks that score poses on five images in six, then the confidence and covariance on the rest."""
    config = build_config("default", None, settings)
    if not (datasets or meshes):
        raise ConfigError("give data sets from waldo synth, or --meshes to generate them")
    if any(0 < count < _MIN_IMAGE_COUNT for count in (images, hole_images)):
        raise ConfigError(f"--images and --hole-images must each be 0, or at least {_MIN_IMAGE_COUNT}")
    if hole_images and not meshes:
        raise ConfigError("--hole-images needs --meshes")
    if sequences and not (datasets or images):
        raise ConfigError("--sequences needs data sets, or --images above 0")
    out.parent.mkdir(parents=True, exist_ok=True)

    from waldo_ros.training.holes import refit_hole_scorers
    from waldo_ros.training.refit import (
        generate_hole_datasets,
        generate_scorer_datasets,
        refit_scorers,
        refit_track_confidence,
    )
    from waldo_ros.verification.scorers import Scorers

    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, roots = cache or Path(temporary_directory), [*(datasets or ())]
        if meshes and images:
            roots += generate_scorer_datasets(meshes, directory, images, seed)
        scorers = refit_scorers(roots, config, seed) if roots else Scorers.read(config.scorer_weights)
        scorers.write(out)
        if meshes and hole_images:
            hole_roots = generate_hole_datasets(meshes, directory, hole_images, seed)
            scorers = refit_hole_scorers(scorers, hole_roots, config, seed)
            scorers.write(out)
        if sequences:
            refit_track_confidence(scorers, roots, config, sequences, seed).write(out)
