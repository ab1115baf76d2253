"""One frame from the files that a user saved."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from waldo_ros.errors import InputError
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.calibration import Calibration
from waldo_ros.geometry.clouds import gather_pixels, organize_cloud
from waldo_ros.geometry.frame import Frame, Mask, check_depth_scale, check_mask_count
from waldo_ros.geometry.transforms import invert_transform
from waldo_ros.io.camera_files import read_calibration
from waldo_ros.io.cloud_files import CLOUD_SUFFIXES, read_cloud
from waldo_ros.io.frame_lists import ViewFiles
from waldo_ros.io.images import read_color, read_depth, read_mask


def read_frame(
    rgb: str | Path | None,
    depth: str | Path,
    camera: str | Path | None = None,
    *,
    masks: Iterable[str | Path] = (),
    boxes: Iterable[Sequence[float]] = (),
    depth_camera: str | Path | None = None,
    depth_scale: float | None = None,
    rectified: bool = False,
) -> Frame:
    """Read a frame. Unless `rectified`, the images are undistorted.

    `depth` is an image or a point cloud, in units of `depth_scale` meters. `depth_camera` is the calibration of depth
    that is not aligned to `rgb`. `boxes` are left, top, right and bottom, in pixels.
    """
    masks, boxes, depth_path = list(masks), list(boxes), Path(depth)
    check_mask_count(len(masks) + len(boxes))
    is_cloud = depth_path.suffix.lower() in CLOUD_SUFFIXES
    if rgb is None and depth_camera:
        raise InputError("with no color image, give depth's calibration as the camera file, and no depth camera")
    if rgb is None and is_cloud:
        if masks or boxes:
            raise InputError("masks and boxes are pixels of an image: give that image and its camera with the cloud")
        return _read_cloud_frame(depth_path, depth_scale)
    if camera is None:
        raise InputError("give a camera file: only a point cloud with no image needs none")
    if rgb is not None and Path(rgb).resolve() == depth_path.resolve():
        raise InputError(f"{depth_path} is given as both color and depth; if there is no color image, omit it")
    calibration, image = read_calibration(Path(camera)), None if rgb is None else read_color(Path(rgb))
    depth_calibration = read_calibration(Path(depth_camera)) if depth_camera else calibration
    color_from_depth = _get_color_from_depth(calibration, depth_calibration) if depth_camera else np.eye(4)

    def create_frame(depth_image: Array) -> Frame:
        regions = [Mask(read_mask(Path(mask))) for mask in masks]
        regions += [Mask.from_box(box, depth_image.shape) for box in boxes]
        return calibration.create_frame(image, depth_image, regions or None, rectified)

    if is_cloud:
        cloud = read_cloud(depth_path, depth_scale)
        points = gather_pixels(cloud.points, organize_cloud(cloud.points)[0])
    else:
        depth_image = read_depth(depth_path, depth_calibration.depth_scale if depth_scale is None else depth_scale)
        if not depth_camera:
            return create_frame(depth_image)
        points = depth_calibration.backproject(depth_image, rectified)

    from waldo_ros.kernels.registration import register_depth  # imported lazily: torch takes seconds

    assert image is not None
    frame = create_frame(np.zeros(image.shape[:2], np.float32))
    return replace(frame, depth=register_depth(points, color_from_depth, frame.camera, frame.depth.shape))


def read_view(files: ViewFiles, depth_scale: float | None, rectified: bool) -> Frame:
    options: dict[str, Any] = {"depth_camera": files.depth_camera, "depth_scale": depth_scale, "rectified": rectified}
    return read_frame(files.rgb, files.depth, files.camera, **options)


def _read_cloud_frame(path: Path, scale: float | None) -> Frame:
    points, colors = read_cloud(path, scale)
    grid, camera = organize_cloud(points)
    depth = gather_pixels(points[:, 2:], grid)[..., 0]
    check_depth_scale(depth, f"point cloud {path}")
    return Frame.from_depth(depth, camera) if colors is None else Frame(gather_pixels(colors, grid), depth, camera)


def _get_color_from_depth(color: Calibration, depth: Calibration) -> Array:
    if depth.color_from_depth is not None:
        return np.array(depth.color_from_depth)
    if depth.world_from_camera is None:
        raise InputError(
            "the depth camera's file does not state where that camera is: add color_from_depth, a 4x4 matrix in meters"
        )
    return invert_transform(np.array(color.world_from_camera or np.eye(4))) @ depth.world_from_camera
