"""`waldo bop run`, `track`, `detect` and `score`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from waldo_ros.cli.options import ConfigFile, Preset, SearchFrames, Settings, build_config, parse_numbers
from waldo_ros.tracking import SEARCH_FRAMES

if TYPE_CHECKING:
    from waldo_ros.io.bop import Image

app = typer.Typer(help="Run and score data sets in BOP layout.", no_args_is_help=True, rich_markup_mode=None)

Dataset = Annotated[Path, typer.Argument(help="Directory with models/, test/ and test_targets_bop19.json.")]
Scenes = Annotated[list[str] | None, typer.Option(metavar="ID...", help="Only these scenes.")]
# Click gives an option one value, so the rest of `--scenes 1 3 4` arrive as extra arguments.
_ALLOW_EXTRA_ARGS = {"allow_extra_args": True}


@app.command("run", context_settings=_ALLOW_EXTRA_ARGS)
def run_localization(
    context: typer.Context,
    dataset: Dataset,
    out: Annotated[Path, typer.Option(help="Results table to write.")],
    true_masks: Annotated[bool, typer.Option("--true-masks", help="Give the estimator the true masks.")] = False,
    no_counts: Annotated[bool, typer.Option("--no-counts", help="Search for all objects, as the node does.")] = False,
    scenes: Scenes = None,
    candidates: Annotated[Path | None, typer.Option(help="Also write every polished pose, chosen or not.")] = None,
    overlays: Annotated[Path | None, typer.Option(help="Also draw each image's poses into this directory.")] = None,
    preset: Preset = "default",
    config: ConfigFile = None,
    settings: Settings = None,
) -> None:
    """BOP's localization task: the estimator is told which objects each image holds, and how many."""
    from waldo_ros.io.bop import write_results

    resolved_config, images = (
        build_config(preset, config, settings),
        _prepare_run(context, dataset, scenes, out, candidates),
    )

    from waldo_ros.evaluation.localization import create_dataset_estimator, localize_targets

    estimator = create_dataset_estimator(dataset, None if no_counts else images, resolved_config)
    results, candidate_results = localize_targets(
        images,
        estimator,
        true_masks=true_masks,
        counted=not no_counts,
        overlays=overlays,
        with_candidates=bool(candidates),
    )
    write_results(out, results)
    if candidates:
        write_results(candidates, candidate_results)


@app.command("track", context_settings=_ALLOW_EXTRA_ARGS)
def run_tracking(
    context: typer.Context,
    dataset: Dataset,
    out: Annotated[Path, typer.Option(help="Results table to write.")],
    scenes: Scenes = None,
    every: Annotated[int, typer.Option(min=1, help="Give the tracker only one frame in so many.")] = 1,
    search_frames: SearchFrames = SEARCH_FRAMES,
    preset: Preset = "default",
    config: ConfigFile = None,
    settings: Settings = None,
) -> None:
    """Track every object through each scene, with no first pose and no counts."""
    from waldo_ros.io.bop import write_results

    resolved_config, images = build_config(preset, config, settings), _prepare_run(context, dataset, scenes, out)

    from waldo_ros.evaluation.localization import create_dataset_estimator
    from waldo_ros.evaluation.sequences import track_scenes

    write_results(
        out, [*track_scenes(images, create_dataset_estimator(dataset, None, resolved_config), search_frames, every)]
    )


@app.command("detect", context_settings=_ALLOW_EXTRA_ARGS)
def run_detection(
    context: typer.Context,
    dataset: Dataset,
    out: Annotated[Path, typer.Option(help="JSON file of COCO detections to write.")],
    scenes: Scenes = None,
    mask_cache: Annotated[Path | None, typer.Option(help="Directory that keeps SAM2's masks between runs.")] = None,
    preset: Preset = "default",
    config: ConfigFile = None,
    settings: Settings = None,
) -> None:
    """BOP's 2D detection task: whole boxes from the poses, or MUSE's visible boxes where there is no depth."""
    from waldo_ros.io.coco import write_boxes

    resolved_config, images = build_config(preset, config, settings), _prepare_run(context, dataset, scenes, out)

    from waldo_ros.evaluation.box_detection import detect_boxes

    write_boxes(out, detect_boxes(dataset, images, resolved_config, mask_cache))


@app.command("score", context_settings=_ALLOW_EXTRA_ARGS)
def score_results(
    context: typer.Context,
    dataset: Dataset,
    results: Annotated[Path, typer.Argument(help="Results table in BOP's format, or a .json of detections.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    scenes: Scenes = None,
    risk_weights: Annotated[str | None, typer.Option(help="Nine weights for deciles 1 to 9, with commas.")] = None,
    candidates: Annotated[Path | None, typer.Option(help="From bop run: was a right pose among them?")] = None,
    plot: Annotated[Path | None, typer.Option(help="Plot of recall by visibility to write.")] = None,
) -> None:
    """Poses: VSD, MSSD, MSPD, AR and UAR, and precision and AP over all rows. Boxes: AP, AR, mAPD and mARD."""
    from waldo_ros.evaluation.box_scores import score_boxes
    from waldo_ros.evaluation.precision import score_detections
    from waldo_ros.evaluation.recall import create_model_loader, score_targets
    from waldo_ros.evaluation.report import format_summary, plot_recall, summarize_recall
    from waldo_ros.io.bop import list_images, read_results
    from waldo_ros.io.coco import read_boxes

    images = list_images(dataset, _parse_scene_ids(scenes, context))
    if results.suffix.lower() == ".json":
        if risk_weights or candidates or plot:
            context.fail("--risk-weights, --candidates and --plot are for poses, not for boxes")
        metrics = score_boxes(images, read_boxes(results))
        print(json.dumps(metrics) if as_json else format_summary(metrics))
        return
    estimates, candidate_results = read_results(results), read_results(candidates) if candidates else []
    load_model = create_model_loader(dataset)
    targets = score_targets(images, load_model, estimates, candidate_results)
    weights = parse_numbers([risk_weights], "--risk-weights") if risk_weights else None
    summary = summarize_recall(targets, estimates, weights, with_candidates=bool(candidates))
    summary |= score_detections(images, load_model, estimates)
    print(json.dumps(summary) if as_json else format_summary(summary))
    if plot:
        plot_recall(targets, plot)


def _prepare_run(
    context: typer.Context, dataset: Path, scenes: list[str] | None, *outputs: Path | None
) -> "list[Image]":
    """Return the images to process. Touch each of `outputs`, so that an unwritable path fails before the run."""
    from waldo_ros.io.bop import list_images

    images = list_images(dataset, _parse_scene_ids(scenes, context))
    for path in filter(None, outputs):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return images


def _parse_scene_ids(scenes: list[str] | None, context: typer.Context) -> list[int]:
    if context.args and not scenes:
        context.fail(f"unexpected argument {context.args[0]!r}")
    return [int(scene) for scene in parse_numbers([*(scenes or ()), *context.args], "--scenes")]
