"""What a depth image says about each point that a tracked pose should show, and which instance occludes which."""

from typing import Any

import numpy as np
import torch
import warp as wp

from waldo_ros.geometry.arrays import Array
from waldo_ros.kernels.block import sum_over_block
from waldo_ros.kernels.launch import CPU, KernelModule, Work, get_scratch, to_tensor
from waldo_ros.kernels.projection import compare_surface, transform_point
from waldo_ros.kernels.structs import Hypothesis, LibraryData, SceneData, ViewData
from waldo_ros.kernels.tolerances import get_tolerance

KERNELS = KernelModule(__name__, lane_count=64)

OUT_OF_VIEW, UNMEASURED, OCCLUDED, CONSISTENT, FREE_SPACE, _STATE_COUNT = range(6)
_CONTACT_RADIUS = 0.07  # diameters between an occluded point and a point of its occluder

StateWeights: Any = wp.types.vector(_STATE_COUNT, float)


def classify_points(scene: Any, library: Any, views: Any, hypothesis: torch.Tensor) -> tuple[Array, Array, Array]:
    """Compare the visible points of one hypothesis (1, words) on the CPU with `scene.depth`.

    Return each point's state; its x / z, y / z, depth and the measured depth (N, 4); and each state's fraction of the
    silhouette.
    """
    count = views.points.shape[1]
    outputs = (
        get_scratch("states", (count,), torch.int32, CPU),
        get_scratch("projections", (count, 4), torch.float32, CPU),
        get_scratch("fractions", (_STATE_COUNT,), torch.float32, CPU),
    )
    _classify_points.launch(CPU, 1, scene, library, views, hypothesis, *outputs)
    states, projections, fractions = (output.numpy() for output in outputs)
    count = np.count_nonzero(states >= 0)
    return states[:count].copy(), projections[:count].copy(), fractions.copy()


def count_covered_points(occluded: Array, visible: Array, diameter: float) -> int:
    """Count the `occluded` projections (N, 4) that lie close behind the `visible` ones of an object of `diameter`."""
    count = torch.empty(1, dtype=torch.int32)
    projections = to_tensor(occluded, np.float32), to_tensor(visible, np.float32)
    _count_covered_points.launch(CPU, 1, *projections, float(diameter), count)
    return int(count[0])


@KERNELS.define
def _classify_points(
    work: Work,
    scene: SceneData,
    library: LibraryData,
    views: ViewData,
    hypotheses: wp.array[Hypothesis],
    states: wp.array[int],
    projections: wp.array[wp.vec4],
    fractions: wp.array[float],
) -> None:
    _block, lane = wp.tid()
    hypothesis = hypotheses[0]
    tolerance, weights = get_tolerance(scene, library, hypothesis), StateWeights()
    for k in range(lane, views.points.shape[1], wp.block_dim()):
        if views.points[hypothesis.view_index, k] < 0:
            states[k] = -1
            continue
        index = library.point_offsets[hypothesis.object_index] + views.points[hypothesis.view_index, k]
        point = transform_point(hypothesis, library.points[index])
        match = compare_surface(scene, hypothesis, point, hypothesis.rotation * library.normals[index])
        residual = match.depth_residual * wp.max(match.facing, 0.5) / tolerance
        state = wp.where(residual > 1.0, FREE_SPACE, wp.where(residual < -1.5, OCCLUDED, CONSISTENT))
        # Grazing surface is at the contour, where depth is ragged.
        if match.depth == 0.0 or (residual > 1.0 and match.facing < 0.35):
            state = wp.where(match.x < 0, OUT_OF_VIEW, UNMEASURED)
        states[k] = state
        projections[k] = wp.vec4(point[0] / point[2], point[1] / point[2], point[2], match.depth)
        weights[state] += wp.max(match.facing, 0.0)
    weights = sum_over_block(weights)
    for k in range(lane, _STATE_COUNT, wp.block_dim()):
        fractions[k] = weights[k] / wp.max(wp.dot(weights, StateWeights(1.0)), 1e-9)


@KERNELS.define
def _count_covered_points(
    work: Work,
    occluded: wp.array[wp.vec4],
    visible: wp.array[wp.vec4],
    diameter: float,
    result: wp.array[int],
) -> None:
    _block, lane = wp.tid()
    count, radius = int(0), _CONTACT_RADIUS * diameter
    for i in range(lane, occluded.shape[0], wp.block_dim()):
        point = occluded[i]
        for j in range(wp.where(point[2] - point[3] < diameter, visible.shape[0], 0)):
            offset = point - visible[j]
            if wp.length_sq(wp.vec3(offset[0] * point[3], offset[1] * point[3], offset[3])) < radius * radius:
                count += 1
                break
    result[0] = sum_over_block(count)
