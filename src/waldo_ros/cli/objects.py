"""`waldo estimate` and `waldo onboard`."""

import logging
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from waldo_ros.cli.options import (
    ConfigFile,
    DepthCamera,
    DepthScale,
    MeshUnits,
    Preset,
    Rectified,
    Settings,
    build_config,
    parse_numbers,
)
from waldo_ros.errors import ConfigError

log = logging.getLogger(__name__)


def estimate_poses(
    mesh: Annotated[list[Path], typer.Option(help="Mesh of an object to find, or a directory of them; repeatable.")],
    depth: Annotated[Path, typer.Option(help="16-bit mm, float meters (TIFF, NPY, NPZ), or a cloud (PLY, PCD).")],
    out: Annotated[Path, typer.Option(help="Directory for poses.json, overlay.png and misses.png.")],
    rgb: Annotated[Path | None, typer.Option(help="Color or intensity image, if there is one.")] = None,
    camera: Annotated[Path | None, typer.Option(help="Intrinsics: YAML, JSON, XML or a 3x3 matrix.")] = None,
    depth_camera: DepthCamera = None,
    mask: Annotated[list[Path] | None, typer.Option(help="Search only in this instance mask; repeatable.")] = None,
    box: Annotated[list[str] | None, typer.Option(metavar="L,T,R,B", help="Or in this box; repeatable.")] = None,
    grasps: Annotated[Path | None, typer.Option(help="YAML of each object's 4x4 grasps, to rank them.")] = None,
    gripper: Annotated[Path | None, typer.Option(help="Mesh or YAML of the gripper that they are for.")] = None,
    depth_scale: DepthScale = None,
    rectified: Rectified = False,
    mesh_units: MeshUnits = None,
    preset: Preset = "default",
    config: ConfigFile = None,
    settings: Settings = None,
) -> None:
    """Find objects in one RGB-D frame."""
    from waldo_ros.frame_files import read_frame
    from waldo_ros.io.overlays import is_overlay, write_overlay
    from waldo_ros.io.poses import is_pose_file, read_grasps, write_poses
    from waldo_ros.storage import check_replaceable

    resolved_config = build_config(preset, config, settings, mesh_units=mesh_units)
    frame = read_frame(
        rgb,
        depth,
        camera,
        masks=mask or (),
        boxes=[parse_numbers([text], "--box") for text in box or ()],
        depth_camera=depth_camera,
        depth_scale=depth_scale,
        rectified=rectified,
    )
    if gripper and not grasps:
        raise ConfigError("--gripper needs --grasps")
    grasps_by_name = read_grasps(grasps) if grasps else {}
    poses_path, overlay_path, misses_path = out / "poses.json", out / "overlay.png", out / "misses.png"
    check_replaceable([poses_path], is_pose_file(poses_path))
    check_replaceable([overlay_path], is_overlay(overlay_path) or is_pose_file(poses_path))
    check_replaceable([misses_path], is_overlay(misses_path))

    from waldo_ros.estimator import Estimator
    from waldo_ros.picking.gripper import Gripper
    from waldo_ros.picking.ranking import rank_grasps
    from waldo_ros.residual_image import write_residual_image
    from waldo_ros.visualization import draw_overlay

    gripper_model, estimator = Gripper.read(gripper) if gripper else None, Estimator(mesh, resolved_config)
    for name in grasps_by_name.keys() - estimator.objects.keys():
        raise ConfigError(f"{grasps} gives grasps for {name!r}, but the objects are {', '.join(estimator.objects)}")
    out.mkdir(parents=True, exist_ok=True)
    detections, diagnoses = estimator.diagnose(frame, exhaustive=False)
    rank = partial(rank_grasps, frame=frame, models=estimator.objects, others=detections, gripper=gripper_model)
    ranked = {item: rank(grasps_by_name[item.object], item) for item in detections if item.object in grasps_by_name}
    write_poses(poses_path, detections, ranked)
    write_overlay(overlay_path, draw_overlay(frame, detections, estimator.objects))
    for diagnosis in diagnoses:
        log.info("%s", diagnosis)
    if write_residual_image(misses_path, diagnoses, estimator.objects):
        log.info("%s shows the best poses of the objects that were missed", misses_path)
    for detection in detections:
        position = ", ".join(f"{value:.3f}" for value in detection.camera_from_object[:3, 3])
        print(
            f"{detection.object} at ({position}) m, confidence {detection.confidence:.2f}, "
            f"{detection.visible_fraction:.0%} visible"
        )
    print(f"{len(detections)} found; wrote {poses_path} and {overlay_path}")


def onboard_objects(
    meshes: Annotated[list[Path], typer.Argument(metavar="MESH...")],
    mesh_units: MeshUnits = None,
    preset: Preset = "default",
    config: ConfigFile = None,
    settings: Settings = None,
) -> None:
    """Prepare objects ahead of time, so that later runs take them from the cache."""
    resolved_config = build_config(preset, config, settings, mesh_units=mesh_units)

    from waldo_ros.estimator import Estimator

    Estimator(meshes, resolved_config)
