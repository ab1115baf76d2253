"""`waldo estimate-views`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from waldo_ros.cli.options import ConfigFile, DepthScale, MeshUnits, Preset, Rectified, Settings, build_config
from waldo_ros.errors import InputError


def estimate_poses_in_views(
    views: Annotated[Path, typer.Argument(help="A YAML list of views, each with its files and world_from_camera.")],
    mesh: Annotated[list[Path], typer.Option(help="Mesh of an object to find, or a directory of them; repeatable.")],
    out: Annotated[Path, typer.Option(help="Directory for poses.json, and an overlay of each view.")],
    depth_scale: DepthScale = None,
    rectified: Rectified = False,
    mesh_units: MeshUnits = None,
    preset: Preset = "default",
    config: ConfigFile = None,
    settings: Settings = None,
) -> None:
    """Find objects in several views of one static scene. Poses are in the world's frame."""
    from waldo_ros.estimator import Estimator
    from waldo_ros.frame_files import read_view
    from waldo_ros.geometry.transforms import invert_transform, validate_transform
    from waldo_ros.io.frame_lists import read_views
    from waldo_ros.io.overlays import is_overlay, write_overlay
    from waldo_ros.io.poses import is_pose_file, write_poses
    from waldo_ros.multiview.estimation import check_view_count, estimate_views
    from waldo_ros.storage import check_replaceable
    from waldo_ros.visualization import draw_overlay

    resolved_config, entries = build_config(preset, config, settings, mesh_units=mesh_units), read_views(views)
    check_view_count(len(entries))
    if not all(entry.world_from_camera for entry in entries):
        raise InputError(f"each view of {views} needs world_from_camera, a 4x4 matrix in meters")
    poses = [validate_transform(entry.world_from_camera or (), "world_from_camera") for entry in entries]
    frames = [read_view(entry, depth_scale, rectified) for entry in entries]
    poses_path, overlay_paths = out / "poses.json", [out / f"overlay-{k + 1}.png" for k in range(len(frames))]
    check_replaceable([poses_path], is_pose_file(poses_path))
    for path in overlay_paths:
        check_replaceable([path], is_overlay(path))
    estimator = Estimator(mesh, resolved_config)
    detections = estimate_views(estimator, [*zip(frames, poses, strict=True)])
    out.mkdir(parents=True, exist_ok=True)
    write_poses(poses_path, detections, {})
    for path, frame, pose in zip(overlay_paths, frames, poses, strict=True):
        local = [
            replace(item, camera_from_object=invert_transform(pose) @ item.camera_from_object) for item in detections
        ]
        write_overlay(path, draw_overlay(frame, local, estimator.objects))
    print(f"{len(detections)} found; wrote {poses_path} and {len(frames)} overlays")
