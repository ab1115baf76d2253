"""`waldo replay`."""

import logging
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from waldo_ros.cli.options import ConfigFile, MeshUnits, Preset, SearchFrames, Settings, Topic, parse_assignments
from waldo_ros.errors import ConfigError
from waldo_ros.tracking import SEARCH_FRAMES

MISMATCH_EXIT_CODE = 3  # 1 is a runtime error, and 2 a usage error

log = logging.getLogger(__name__)


def replay_bag(
    bag: Annotated[Path, typer.Argument(help="A ROS 2 bag's directory, or an .mcap, .db3 or ROS 1 .bag file.")],
    mesh: Annotated[list[Path], typer.Option(help="Mesh of an object to find, or a directory of them; repeatable.")],
    out: Annotated[Path, typer.Option(help="Directory for poses.csv, poses_bag and overlay.mp4.")],
    color: Topic = None,
    depth: Topic = None,
    camera_info: Topic = None,
    depth_info: Topic = None,
    mask: Annotated[str | None, typer.Option(metavar="TOPIC", help="Search only in these masks or boxes.")] = None,
    ignore_mask: Annotated[str | None, typer.Option(metavar="TOPIC", help="Leave these pixels out.")] = None,
    target_frame: Annotated[str | None, typer.Option(help="TF frame of the poses, if not the camera's.")] = None,
    search_frames: SearchFrames = SEARCH_FRAMES,
    expect: Annotated[Path | None, typer.Option(help="A pose table to compare with; exits with 3 if unlike.")] = None,
    tolerance_mm: Annotated[float, typer.Option(min=0)] = 5,
    tolerance_deg: Annotated[float, typer.Option(min=0)] = 5,
    min_share: Annotated[float, typer.Option(min=0, max=1, help="Of the table's frames, that must agree.")] = 1,
    mesh_units: MeshUnits = None,
    preset: Preset = "default",
    config: ConfigFile = None,
    settings: Settings = None,
) -> None:
    """Track objects through a bag. No ROS is needed, and the same bag gives the same result."""
    from waldo_ros.replay import run
    from waldo_ros.replay.bag import Bag
    from waldo_ros.replay.expectation import Expectation
    from waldo_ros.replay.recording import OUTPUT_NAMES, check_output_directory, record_results
    from waldo_ros.replay.topics import Topics
    from waldo_ros.streams.settings import load_stream_config

    overrides = parse_assignments(settings, mesh_units=mesh_units, target_frame=target_frame)
    resolved_config, stream_settings = load_stream_config(preset, config, overrides)
    for path in filter(None, (bag, expect)):
        if any(path.resolve().is_relative_to((out / name).resolve()) for name in OUTPUT_NAMES):
            raise ConfigError(f"this replay would overwrite {path}: give another --out")
    check_output_directory(out)
    expectation = Expectation(expect, tolerance_mm, tolerance_deg, min_share) if expect else None
    source = Bag(bag, Topics(color, depth, camera_info, depth_info, mask, ignore_mask), stream_settings.depth_only)
    log.info("%s", source.topics)

    from waldo_ros.estimator import Estimator
    from waldo_ros.tracking.tracker import Tracker

    tracker = Tracker(Estimator(mesh, resolved_config), search_frames)
    tracked_frame_counts: Counter[str] = Counter()
    with closing(tracker), record_results(out, source.frame_rate) as write_frame:
        for frame_index, result in run.replay_frames(source, tracker.process_frame, stream_settings):
            write_frame(frame_index, result)
            tracked_frame_counts.update({instance.object for instance in result.objects})
            if expectation:
                expectation.check_frame(frame_index, result)
    for name in tracker.models:
        print(f"{name} was tracked in {tracked_frame_counts[name]} frames")
    print("wrote", ", ".join(str(out / name) for name in OUTPUT_NAMES))
    if expectation:
        passed, report = expectation.summarize_checks()
        print(report)
        raise typer.Exit(0 if passed else MISMATCH_EXIT_CODE)
