"""The `waldo` command. Commands import the library lazily, so that `--help` is fast."""

import gc
import logging
import sys

import typer

from waldo_ros.cli import bop, demo, doctor, objects, replay, scan, training, views
from waldo_ros.errors import WaldoError

app = typer.Typer(
    help="6D poses of unseen, occluded objects from a mesh and an RGB-D camera.",
    no_args_is_help=True,
    context_settings={"max_content_width": 120},
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("demo")(demo.run_demo)
app.command("download")(demo.download_models)
app.command("doctor")(doctor.run_checks)
app.command("estimate")(objects.estimate_poses)
app.command("estimate-views")(views.estimate_poses_in_views)
app.command("onboard")(objects.onboard_objects)
app.command("scan")(scan.run_scan)
app.command("replay")(replay.replay_bag)
app.command("synth")(training.generate_dataset)
app.command("train")(training.run_training)
app.command("fit-judges")(training.fit_scorers)
app.add_typer(bop.app, name="bop")


def main() -> None:
    log = logging.getLogger("waldo_ros")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    # Imports create many long-lived objects, which the collector would otherwise traverse again and again.
    gc.set_threshold(50_000)
    try:
        app()
    except (WaldoError, OSError) as error:
        sys.exit(f"error: {error}")
