"""Checks of a frame's depth, its alignment with color, and the objects in it."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from waldo_ros.diagnosis.alignment import find_depth_edges, measure_alignment
from waldo_ros.doctor.check_result import CheckResult
from waldo_ros.estimator import Estimator
from waldo_ros.geometry.frame import Frame
from waldo_ros.io.overlays import write_overlay
from waldo_ros.residual_image import write_residual_image
from waldo_ros.visualization import draw_overlay

_ALIGNMENT_PIXEL_COUNT = 640 * 480
_MIN_VALID_DEPTH_FRACTION = 0.2  # of the pixels
_PLAUSIBLE_DEPTH_RANGE = 0.15, 4.0  # meters


def check_frame(frame: Frame, output_directory: Path) -> Iterator[CheckResult]:
    (height, width), valid_depths = frame.depth.shape, frame.depth[frame.depth > 0]
    field_of_view = np.degrees(2 * np.arctan(width / 2 / frame.camera.fx))
    yield CheckResult("camera", f"{width}x{height}, {field_of_view:.0f} degrees wide")
    valid_fraction = len(valid_depths) / frame.depth.size
    suggested_fix = "Check that the scene is within the camera's range, and is not glass, mirror or black."
    yield CheckResult(
        "depth",
        f"{valid_fraction:.0%} of the pixels are measured",
        suggested_fix * (valid_fraction < _MIN_VALID_DEPTH_FRACTION),
    )
    if not len(valid_depths):
        return
    near, far = np.quantile(valid_depths, (0.1, 0.9))
    is_plausible = near < _PLAUSIBLE_DEPTH_RANGE[1] and far > _PLAUSIBLE_DEPTH_RANGE[0]
    suggested_fix = "If the scene is not that far away, give --depth-scale, in meters per depth unit."
    yield CheckResult(
        "depth scale", f"most of the scene is {near:.3g} to {far:.3g} m away", suggested_fix * (not is_plausible)
    )

    downscaled = frame.downscale(_ALIGNMENT_PIXEL_COUNT)
    edge_overlay = np.where(
        find_depth_edges(downscaled.depth)[0][..., None], np.array([255, 0, 255], np.uint8), downscaled.rgb
    )
    write_overlay(image_path := output_directory / "alignment.png", edge_overlay)
    suggested_fix = "Have the driver align depth to color, check its calibration, and hold the camera still."
    if (alignment := measure_alignment(frame)) is None:
        yield CheckResult("alignment", f"depth has too few edges to tell; see {image_path}")
    elif alignment.is_misaligned:
        yield CheckResult("alignment", f"{alignment.describe()}; see {image_path}", suggested_fix)
    else:
        yield CheckResult("alignment", f"no shift or zoom of depth fits color clearly better; see {image_path}")


def check_objects(frame: Frame, estimator: Estimator, output_directory: Path) -> Iterator[CheckResult]:
    detections, diagnoses = estimator.diagnose(frame)
    overlay_path, misses_path = output_directory / "overlay.png", output_directory / "misses.png"
    write_overlay(overlay_path, draw_overlay(frame, detections, estimator.objects))
    write_residual_image(misses_path, diagnoses, estimator.objects)
    for name, count in Counter(detection.object for detection in detections).items():
        yield CheckResult(name, f"{count} found; see {overlay_path}")
    for diagnosis in diagnoses:
        message = diagnosis.message + f"; see {misses_path}" * bool(diagnosis.best_pose)
        yield CheckResult(diagnosis.object, message, diagnosis.suggested_fix)
