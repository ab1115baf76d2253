"""The cascade on a small window of a frame, which is all that tracking needs. It runs on the CPU."""

import math
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.frame import Frame
from waldo_ros.geometry.transforms import transform_points
from waldo_ros.hypotheses import HypothesisBatch, get_poses, view_records
from waldo_ros.kernels.consistency import classify_points
from waldo_ros.kernels.launch import CPU, pack_struct, to_tensor
from waldo_ros.kernels.preprocessing import BLUR_INCREMENTS, compute_normals, get_gaussian_weights
from waldo_ros.kernels.refine import RefinementStep
from waldo_ros.kernels.structs import MEASURED, SceneData
from waldo_ros.objects.library import ObjectLibrary
from waldo_ros.objects.views import ViewBuffer
from waldo_ros.tracking.depth_consistency import DepthConsistency
from waldo_ros.verification.cascade import CascadeContext, CascadeStage, Scoring, run_cascade
from waldo_ros.verification.scorers import DeviceScorers
from waldo_ros.verification.stages import COARSE_SCHEDULE, MEDIUM_SCHEDULE

INVALID_LOGIT = -50.0
_MAX_APPARENT_DIAMETER = 120  # pixels; a larger object's window is subsampled
_SIDE_STEP = 16  # samples; few distinct window sizes make launches cheaper

_MEDIUM_STEP = RefinementStep(1.5, 200, 160, depth_edge_weight=0.1, texture_weight=20.0, wide=True)
_FINE_STEP = RefinementStep(
    1.0, 400, 160, depth_edge_weight=0.05, color_edge_weight=0.3, texture_weight=20.0, blurred=False
)
_COARSE_SCHEDULE = tuple(
    RefinementStep(gate, 150, 160, depth_edge_weight=0.1, wide=True) for gate in (5.0, 4.0, 3.0, 2.5, 2.0)
)
SCORE_STAGE = CascadeStage(scoring=Scoring("tracking"))
FINE_STAGE = SCORE_STAGE._replace(schedule=(_FINE_STEP,) * 2)
NEAR_STAGE = SCORE_STAGE._replace(schedule=(_MEDIUM_STEP,) * 2 + FINE_STAGE.schedule)
FAR_STAGE = SCORE_STAGE._replace(schedule=_COARSE_SCHEDULE + (_MEDIUM_STEP,) * 2 + NEAR_STAGE.schedule)
ROTATION_SCREENING_STAGE = CascadeStage(
    schedule=COARSE_SCHEDULE[1:] + MEDIUM_SCHEDULE[:3], scoring=Scoring("tracking", 192, 48)
)
ROTATION_FINAL_STAGE = CascadeStage(
    render_views=True, schedule=NEAR_STAGE.schedule, scoring=Scoring("tracking", 400, 80, texture=True)
)


class Fits(NamedTuple):
    batch: HypothesisBatch
    poses: Array  # (N, 4, 4)
    logits: Array
    information: Array  # (N, 6, 6) of the last refinement step: translation first, then rotation


class RegionOfInterest:
    def __init__(self, frame: Frame, noise_scale: float, library: ObjectLibrary, poses: Array, margin: float) -> None:
        """The window shows the library's one object at each of `poses` (N, 4, 4), and `margin` diameters around it."""
        self._library, model, camera = library, library.models[0], frame.camera
        points = transform_points(poses, model.surface.points[:48]).reshape(-1, 3)
        points[:, 2] = np.maximum(points[:, 2], 0.02)
        pixels, apparent_diameter = camera.project(points), model.diameter * camera.fx / max(poses[0, 2, 3], 0.02)
        height, width = frame.depth.shape
        stride = min(int(apparent_diameter / _MAX_APPARENT_DIAMETER) + 1, min(height, width) // (2 * _SIDE_STEP))
        (left, top), (right, bottom) = pixels.min(axis=0).tolist(), pixels.max(axis=0).tolist()
        rows = _get_span(top - margin * apparent_diameter, bottom + margin * apparent_diameter, stride, height)
        columns = _get_span(left - margin * apparent_diameter, right + margin * apparent_diameter, stride, width)
        rgb, depth = (
            frame.rgb[rows.start : rows.stop, columns.start : columns.stop],
            to_tensor(frame.depth[rows, columns], np.float32),
        )
        if stride > 1:
            rgb = cv2.blur(rgb, (stride | 1,) * 2)[::stride, ::stride]
        fx, fy, cx, cy = camera.intrinsics
        intrinsics = fx / stride, fy / stride, (cx - columns.start) / stride, (cy - rows.start) / stride
        arrays = {
            "normals": compute_normals(depth, intrinsics, noise_scale),
            "images": torch.from_numpy(_blur_window(rgb)),
        }
        if frame.ignored is not None:
            arrays["allowed"] = to_tensor(~frame.ignored[None, rows, columns], np.uint8)
        scalars = {"intrinsics": intrinsics, "noise_scale": noise_scale, "shape_only": int(frame.shape_only)}
        self._scene = pack_struct(SceneData, depth=depth, **scalars, **arrays)

    def fit_poses(
        self, poses: Array, views: Any, scorers: DeviceScorers, stage: CascadeStage, mode: int = MEASURED
    ) -> Fits:
        """`views` is the ViewData of the library, or of one view from near these `poses` (N, 4, 4)."""
        context, information = (
            CascadeContext(self._scene, self._library, scorers, views),
            torch.zeros(len(poses), 6, 6),
        )
        batch = run_cascade(context, HypothesisBatch.from_poses(poses[None], 0, CPU, modes=mode), [stage], information)
        records = view_records(batch.records.numpy()[0])
        return Fits(
            batch, get_poses(records), np.where(records["valid"], records["logit"], INVALID_LOGIT), information.numpy()
        )

    def check_depth(self, fits: Fits, index: int, views: ViewBuffer) -> DepthConsistency:
        return DepthConsistency(
            *classify_points(self._scene, self._library.data, views.data, fits.batch.records[:, index])
        )


def _blur_window(rgb: Array) -> Array:
    """Return the first two blur levels (2, H, W, 3). For so small an image, OpenCV costs less than two launches."""
    levels, image = np.empty((2, *rgb.shape), np.float32), rgb * np.float32(1 / 255)
    for level, weights in zip(levels, map(get_gaussian_weights, BLUR_INCREMENTS), strict=False):
        cv2.sepFilter2D(image, -1, weights, weights, level, borderType=cv2.BORDER_REPLICATE)
        image = level
    return levels


def _get_span(low: float, high: float, stride: int, size: int) -> slice:
    """The span starts at a multiple of `stride`, so that a static object is always sampled at the same pixels."""
    step, usable_size = _SIDE_STEP * stride, size // stride * stride
    length = min(max(math.ceil((min(high, size) - max(low, 0) + stride) / step), 1) * step, usable_size)
    start = int(min(max((max(low, 0) + min(high, size) - length) / 2, 0), usable_size - length)) // stride * stride
    return slice(start, start + length, stride)
