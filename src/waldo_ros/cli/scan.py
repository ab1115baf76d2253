"""`waldo scan`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from waldo_ros.cli.options import ConfigFile, DepthScale, Rectified, Settings, Topic, parse_assignments, parse_numbers

if TYPE_CHECKING:
    from waldo_ros.replay.topics import Topics
    from waldo_ros.streams.settings import StreamSettings


def run_scan(
    source: Annotated[Path, typer.Argument(help="A bag, a directory with rgb/ and depth/, or a YAML list of views.")],
    out: Annotated[Path, typer.Option(help="The .ply file to write. Its stem names the object.")],
    click: Annotated[str | None, typer.Option(metavar="X,Y", help="A pixel of it, in the first frame.")] = None,
    box: Annotated[str | None, typer.Option(metavar="L,T,R,B", help="Or a box around it.")] = None,
    camera: Annotated[Path | None, typer.Option(help="The camera file of a directory's images.")] = None,
    color: Topic = None,
    depth: Topic = None,
    camera_info: Topic = None,
    depth_info: Topic = None,
    target_frame: Annotated[str | None, typer.Option(help="A TF frame in which the object stands still.")] = None,
    depth_scale: DepthScale = None,
    rectified: Rectified = False,
    config: ConfigFile = None,
    settings: Settings = None,
) -> None:
    """Make a mesh of an object that has none, from RGB-D frames."""
    from waldo_ros.io.overlays import write_overlay
    from waldo_ros.replay.topics import Topics
    from waldo_ros.scanning.scanner import get_scan_paths, scan_object
    from waldo_ros.storage import check_replaceable
    from waldo_ros.streams.settings import load_stream_config

    overrides = {"target_frame": target_frame, "depth_scale": depth_scale, "rectified": rectified or None}
    resolved_config, stream_settings = load_stream_config("default", config, parse_assignments(settings, **overrides))
    mesh_path, image_path = get_scan_paths(out)[0], out.with_suffix(".keyframes.png")
    check_replaceable([image_path], False)
    scan = scan_object(
        _iterate_frames(source, camera, Topics(color, depth, camera_info, depth_info), stream_settings),
        click=parse_numbers([click], "--click") if click else None,
        box=parse_numbers([box], "--box") if box else None,
        config=resolved_config,
    )
    scan.write(mesh_path)
    write_overlay(image_path, scan.draw_keyframes())
    registered_count = sum(pose is not None for pose in scan.camera_from_object)
    print(f"{registered_count} of {len(scan.camera_from_object)} frames registered, and {len(scan.keyframes)} fused")
    print(f"wrote {mesh_path}: {1000 * scan.mesh.diameter:.0f} mm across, {scan.seen_fraction:.0%} of it seen")
    print(f"check what was segmented in {image_path}")


def _iterate_frames(source: Path, camera: Path | None, topics: "Topics", settings: "StreamSettings") -> Iterator[Any]:
    from waldo_ros.frame_files import read_view
    from waldo_ros.io.frame_lists import is_frame_directory, list_frame_files, read_views
    from waldo_ros.replay.bag import Bag
    from waldo_ros.replay.run import replay_frames

    is_list = source.suffix.lower() in (".yaml", ".yml") and source.name != "metadata.yaml"
    if is_list or is_frame_directory(source):
        for files in read_views(source) if is_list else list_frame_files(source, camera):
            frame = read_view(files, settings.depth_scale or None, settings.rectified)
            yield (frame, files.world_from_camera) if files.world_from_camera else frame
    else:
        for _, stamped in replay_frames(Bag(source, topics, settings.depth_only), lambda item: item, settings):
            yield (stamped.frame, stamped.world_from_camera) if settings.target_frame else stamped.frame
