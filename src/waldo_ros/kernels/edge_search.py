"""Device functions that search along a contour point's normal for an edge in depth or in color."""

import warp as wp

from waldo_ros.kernels.block import maximum
from waldo_ros.kernels.projection import get_point, is_hole, is_inside, measure_squared_edge, sample_depth
from waldo_ros.kernels.structs import SceneData
from waldo_ros.kernels.tolerances import get_depth_noise

SEARCH_RADIUS = 6  # samples on each side of a contour point


@wp.func
def compute_tukey_weight(ratio: float) -> float:
    root = 1.0 - ratio * ratio
    return wp.where(root > 0.0, root * root, 0.0)


@wp.func
def _is_step_down(scene: SceneData, first_uv: wp.vec2, second_uv: wp.vec2) -> bool:
    """Return whether the second pixel lies under the first one's tangent plane, as beyond the edge of a thin plate."""
    x, y = int(first_uv[0] + 0.5), int(first_uv[1] + 0.5)
    origin, point = get_point(scene, y, x), get_point(scene, int(second_uv[1] + 0.5), int(second_uv[0] + 0.5))
    distance = wp.length(second_uv - first_uv) * origin[2] / scene.intrinsics[0]
    return wp.dot(scene.normals[y, x], origin - point) > get_depth_noise(scene, origin[2]) + 0.25 * distance


@wp.func
def find_depth_edge(
    scene: SceneData, uv: wp.vec2, direction: wp.vec2, depth: float, surface_range: wp.vec2, stride: float
) -> wp.vec2:
    """Return the edge's offset in pixels, and its weight. Flat faces slide under point-to-plane; their ends do not."""
    last_offset, last_depth, slope = float(0.0), float(0.0), 1.0 - 4.0 * stride / scene.intrinsics[0]
    for k in range(-SEARCH_RADIUS, SEARCH_RADIUS + 1):
        sample_uv = uv + direction * (float(k) * stride)
        measured = sample_depth(scene, sample_uv)
        if last_depth > 0.0 and measured > 0.0:
            is_edge = measured * slope > maximum(last_depth, depth) + 0.003 * scene.noise_scale
            if scene.noise_scale < 1.0 and not is_edge and wp.abs(last_depth - depth) < surface_range[1] - depth:
                is_edge = _is_step_down(scene, uv + direction * ((last_offset - 0.5) * stride), sample_uv)
            if is_edge:
                return wp.vec2(last_offset * stride, compute_tukey_weight(last_offset / float(SEARCH_RADIUS)))
        if measured > 0.0:
            last_offset = float(k) + 0.5
            last_depth = wp.where(surface_range[0] < measured and measured < surface_range[1], measured, 0.0)
    return wp.vec2()


@wp.func
def find_hole_edge(scene: SceneData, uv: wp.vec2, direction: wp.vec2, min_depth: float, stride: float) -> wp.vec2:
    """Return the offset in pixels of the nearest end of a depth hole, and its weight."""
    step = wp.where(is_hole(scene, uv), 1.0, -1.0)
    for k in range(1, SEARCH_RADIUS + 1):
        sample_uv = uv + direction * (step * float(k) * stride)
        if not is_inside(scene, sample_uv):
            break
        if is_hole(scene, sample_uv) == (step < 0.0):
            # The silhouette may continue under a surface that is nearer than `min_depth`.
            if step < 0.0 and sample_depth(scene, uv) < min_depth:
                break
            offset = float(k) - 0.5
            return wp.vec2(step * offset * stride, compute_tukey_weight(offset / float(SEARCH_RADIUS)))
    return wp.vec2()


@wp.func
def find_color_edge(
    scene: SceneData, uv: wp.vec2, direction: wp.vec2, inner: float, gate: float, surface_range: wp.vec2, stride: float
) -> wp.vec2:
    """Return the edge's offset in pixels, and its weight. Depth edges are biased and ragged; color edges are not.

    `inner` is the depth just inside the contour.
    """
    outer = sample_depth(scene, uv + 3.0 * direction)
    if inner <= surface_range[0] or inner >= surface_range[1] or (outer > 0.0 and outer < inner - gate):
        return wp.vec2()
    # The edge's position is a distribution, so that a search line which crosses several edges has little weight.
    moments = wp.vec3()
    for k in range(-SEARCH_RADIUS, SEARCH_RADIUS + 1):
        offset = float(k) * stride
        strength = measure_squared_edge(scene, uv + direction * offset, direction) + 0.0016
        moments += wp.vec3(1.0, offset, offset * offset) * (strength * strength)
    mean = moments[1] / moments[0]
    spread = 0.3 + moments[2] / moments[0] - mean * mean
    return wp.vec2(mean, compute_tukey_weight(mean / stride / float(SEARCH_RADIUS)) / (spread * spread))
