"""The faults that a frame or a mesh may have, each as a corrected frame in which to search again."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from waldo_ros.diagnosis.alignment import measure_alignment
from waldo_ros.diagnosis.results import Cause
from waldo_ros.geometry.camera import Camera
from waldo_ros.geometry.frame import MAX_MEDIAN_DEPTH, MIN_MEDIAN_DEPTH, Frame
from waldo_ros.objects.model import ObjectModel

# Ratios of the observed size to the mesh's. The scale check covers the gaps between them.
_SCALES = 0.1, 0.5, 0.64, 0.8, 1.25, 1.56, 2, 2.54, 4, 5, 8, 10, 25.4
_DEPTH_UNIT_SCALES = 2, 4, 5, 8, 10  # of cameras whose steps are 0.5 to 0.1 mm
_MESH_UNIT_HINTS = {10: "centimeters", 25.4: "inches"}
_TYPICAL_DISTANCE = 0.75  # meters
_MIN_APPARENT_DIAMETER = 25  # pixels
_MAX_PRINCIPAL_OFFSET = 0.06  # from the middle, in image sizes


class Correction(NamedTuple):
    cause: Cause
    frame: Frame
    message: str
    suggested_fix: str


def iterate_camera_corrections(frame: Frame) -> Iterator[Correction]:
    """Yield the corrections of calibration for which `frame` itself shows a reason."""
    (height, width), camera = frame.depth.shape, frame.camera
    if max(abs(camera.cx / width - 0.5), abs(camera.cy / height - 0.5)) > _MAX_PRINCIPAL_OFFSET:
        # A camera's other modes keep the vertical or the horizontal field of view, or are a crop of the middle.
        for zoom in dict.fromkeys(np.round([height / 2 / camera.cy, width / 2 / camera.cx, 1], 2).tolist()):
            if 0.1 < zoom < 10:
                corrected = Camera(zoom * camera.fx, zoom * camera.fy, (width - 1) / 2, (height - 1) / 2)
                yield Correction(
                    Cause.WRONG_RESOLUTION,
                    replace(frame, camera=corrected),
                    f"it is found with a focal length of {corrected.fx:.0f} px and a centered principal point, so the "
                    f"intrinsics are for another resolution, about {2 * camera.cx:.0f}x{2 * camera.cy:.0f}",
                    f"Give the intrinsics of the {width}x{height} images.",
                )
    if (alignment := measure_alignment(frame)) and alignment.is_misaligned:
        yield Correction(
            Cause.MISALIGNED_DEPTH,
            alignment.warp_depth(frame),
            f"depth is not aligned to color: {alignment.describe()}, and it is then found",
            "Have the driver align depth to color, or give depth's own calibration.",
        )


def create_texture_correction(frame: Frame) -> Correction:
    return Correction(
        Cause.WRONG_TEXTURE,
        replace(frame, shape_only=True),
        "the shape fits and the texture does not",
        "Give the mesh the real object's colors, or set color: any in its object file.",
    )


def iterate_scale_corrections(
    frame: Frame, models: Sequence[ObjectModel], is_depth_right: bool
) -> Iterator[Correction]:
    """Dividing depth by a factor scales the scene, and leaves its image unchanged. The likeliest distance is first."""
    distance = float(np.quantile(frame.depth[frame.depth > 0], 0.3))
    diameters = np.array([model.diameter for model in models]) * frame.camera.fx / distance
    for scale in sorted(_SCALES, key=lambda scale: abs(np.log(distance / scale / _TYPICAL_DISTANCE))):
        fits_image = (scale * diameters > _MIN_APPARENT_DIAMETER) & (scale * diameters < max(frame.depth.shape))
        if fits_image.any() and 1.5 * MIN_MEDIAN_DEPTH < distance / scale < MAX_MEDIAN_DEPTH / 3:
            corrected = replace(frame, depth=frame.depth / scale)
            # No image tells a larger scene from a smaller mesh, so the likelier distance decides.
            is_likelier = distance**2 / scale > _TYPICAL_DISTANCE**2
            if scale in _DEPTH_UNIT_SCALES and is_likelier and not is_depth_right:
                yield Correction(
                    Cause.WRONG_DEPTH_UNIT,
                    corrected,
                    f"it is found once depth is divided by {scale}, as if steps of {1 / scale:g} mm had been read as "
                    f"millimeters; the scene is then {distance / scale:.2f} m away, not {distance:.2f} m",
                    f"If that is so, give the depth unit: --depth-scale {0.001 / scale:g} (the depth_scale setting).",
                )
            else:
                yield Correction(Cause.WRONG_SCALE, corrected, *describe_scale(scale))


def describe_scale(scale: float) -> tuple[str, str]:
    """Return the message and the suggested fix for an object that is `scale` times as large as its mesh."""
    hint = f", whose units may be {_MESH_UNIT_HINTS[scale]}" if scale in _MESH_UNIT_HINTS else ""
    return (
        f"the mesh fits at about {scale:g} times its size",
        f"If it is your object, check the scale of the mesh{hint}.",
    )
