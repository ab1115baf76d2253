"""`waldo doctor`."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from waldo_ros.cli.options import (
    ConfigFile,
    DepthCamera,
    DepthScale,
    MeshUnits,
    Preset,
    Rectified,
    Settings,
    Topic,
    parse_assignments,
)
from waldo_ros.doctor.check_result import CheckResult
from waldo_ros.errors import ConfigError, InputError

if TYPE_CHECKING:
    from waldo_ros.config import Config
    from waldo_ros.geometry.frame import Frame

CHECK_FAILED_EXIT_CODE = 3  # 1 is a runtime error, and 2 a usage error


def run_checks(
    mesh: Annotated[list[Path] | None, typer.Option(help="A mesh, or a directory of them; repeatable.")] = None,
    rgb: Annotated[Path | None, typer.Option(help="A frame's color image.")] = None,
    depth: Annotated[str | None, typer.Option(metavar="PATH|TOPIC", help="Its depth or cloud, or the bag's.")] = None,
    camera: Annotated[Path | None, typer.Option(help="Its camera file.")] = None,
    depth_camera: DepthCamera = None,
    bag: Annotated[Path | None, typer.Option(help="A bag, in place of those three.")] = None,
    color: Topic = None,
    camera_info: Topic = None,
    depth_info: Topic = None,
    out: Annotated[Path, typer.Option(help="Directory for the images.")] = Path("waldo-doctor"),
    depth_scale: DepthScale = None,
    rectified: Rectified = False,
    mesh_units: MeshUnits = None,
    preset: Preset = "default",
    config: ConfigFile = None,
    settings: Settings = None,
) -> None:
    """Check the device, the models, meshes, and a frame or a bag; and say what to fix."""
    from waldo_ros.doctor.bags import check_bag
    from waldo_ros.frame_files import read_frame
    from waldo_ros.io.overlays import is_overlay
    from waldo_ros.replay.bag import Bag
    from waldo_ros.replay.topics import Topics
    from waldo_ros.storage import check_replaceable
    from waldo_ros.streams.settings import load_stream_config

    overrides = parse_assignments(settings, mesh_units=mesh_units, depth_scale=depth_scale, rectified=rectified or None)
    resolved_config, stream_settings = load_stream_config(preset, config, overrides)
    if (rgb or camera or depth_camera) and (bag or not depth):
        raise ConfigError("give either --bag, or a frame's --depth with its --rgb and --camera")
    if bag or depth:
        check_replaceable([out / "misses.png"], is_overlay(out / "misses.png"))
        image_paths = [out / "alignment.png", out / "overlay.png"]
        # Release 0.3 did not tag its images, but wrote these two together.
        is_earlier_output = all(path.exists() for path in image_paths)
        for path in image_paths:
            check_replaceable([path], is_overlay(path) or is_earlier_output)
    # The check results repeat every warning that would be logged.
    logging.getLogger("waldo_ros").setLevel(logging.ERROR)
    frame = None
    input_results: list[CheckResult] = []
    try:
        if bag:
            source = Bag(bag, Topics(color, depth, camera_info, depth_info), stream_settings.depth_only)
            frame, input_results = check_bag(source, stream_settings)
        elif depth:
            scale, is_rectified = stream_settings.depth_scale or None, stream_settings.rectified
            frame = read_frame(rgb, depth, camera, depth_camera=depth_camera, depth_scale=scale, rectified=is_rectified)
    except InputError as error:
        input_results = [CheckResult("bag" if bag else "frame", "it cannot be used", str(error))]
    failure_count = 0
    for result in _iterate_check_results(resolved_config, mesh or [], frame, input_results, out):
        print(result, flush=True)
        failure_count += bool(result.suggested_fix)
    print(f"\n{failure_count or 'Nothing'} to fix.")
    raise typer.Exit(CHECK_FAILED_EXIT_CODE if failure_count else 0)


def _iterate_check_results(
    config: "Config",
    meshes: list[Path],
    frame: "Frame | None",
    input_results: list[CheckResult],
    output_directory: Path,
) -> Iterator[CheckResult]:
    from waldo_ros.doctor.frames import check_frame, check_objects
    from waldo_ros.doctor.machine import check_machine, check_networks
    from waldo_ros.doctor.meshes import check_mesh
    from waldo_ros.io.mesh_files import expand_mesh_directories

    yield from check_machine(config)
    estimator, result = check_networks(config)
    yield result
    if meshes or frame:
        output_directory.mkdir(parents=True, exist_ok=True)
    if estimator:
        for path in expand_mesh_directories(meshes):
            yield from check_mesh(path, estimator, output_directory)
    yield from input_results
    if frame:
        yield from check_frame(frame, output_directory)
        if estimator and estimator.objects and frame.depth.any():
            yield from check_objects(frame, estimator, output_directory)
