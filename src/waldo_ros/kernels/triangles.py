"""Device functions of the z-buffer rasterizer. It draws both sides of a face, so the winding of a mesh never matters.

A z-buffer entry packs the inverse depth and the face index, and is 0 where empty.
"""

import warp as wp

from waldo_ros.kernels.block import (
    get_key_score,
    max_over_block,
    maximum,
    minimum,
    pack_key,
    raise_key,
    store_key,
    synchronize_block,
)
from waldo_ros.kernels.projection import MIN_DEPTH, transform_point
from waldo_ros.kernels.structs import Hypothesis

_EDGE_TOLERANCE = 1e-5  # barycentric; rounding must not open cracks between faces


@wp.func
def project_vertices(
    hypothesis: Hypothesis, vertices: wp.array[wp.vec3], first: int, end: int, projected: wp.array[wp.vec3], lane: int
) -> wp.vec4:
    """Write (x / z, y / z, 1 / z) of `vertices[first:end]`. Return their left, top, right and bottom bounds."""
    low, high = wp.vec2(1e9), wp.vec2(-1e9)
    for k in range(lane, end - first, wp.block_dim()):
        point = transform_point(hypothesis, vertices[first + k])
        inverse_depth = wp.where(point[2] >= MIN_DEPTH, 1.0 / point[2], -1.0)
        position = wp.vec2(point[0], point[1]) * inverse_depth
        projected[k] = wp.vec3(position[0], position[1], inverse_depth)
        if inverse_depth > 0.0:
            low = wp.vec2(minimum(position[0], low[0]), minimum(position[1], low[1]))
            high = wp.vec2(maximum(position[0], high[0]), maximum(position[1], high[1]))
    return wp.vec4(-max_over_block(-low[0]), -max_over_block(-low[1]), max_over_block(high[0]), max_over_block(high[1]))


@wp.func
def _narrow_span(span: wp.vec2, value_at_zero: float, inverse_slope: float) -> wp.vec2:
    """Limit a row's span to where a barycentric coordinate is not negative."""
    edge = -(value_at_zero + _EDGE_TOLERANCE) * inverse_slope
    side = wp.copysign(1e9, inverse_slope)  # selects the end to limit, without a branch
    return wp.vec2(maximum(minimum(edge, side), span[0]), minimum(maximum(edge, side), span[1]))


@wp.func
def _invert_slope(slope: float) -> float:
    return 1.0 / wp.where(wp.abs(slope) > 1e-14, slope, 1e-14)


@wp.func
def _rasterize_face(
    a: wp.vec3, b: wp.vec3, c: wp.vec3, face: int, z_buffer: wp.array[wp.int64], width: int, height: int
) -> None:
    """Corners are (u, v, 1 / z)."""
    top = maximum(wp.ceil(minimum(a[1], minimum(b[1], c[1]))), 0.0)
    left = maximum(wp.ceil(minimum(a[0], minimum(b[0], c[0]))), 0.0)
    bottom = minimum(wp.floor(maximum(a[1], maximum(b[1], c[1]))), float(height - 1))
    right = minimum(wp.floor(maximum(a[0], maximum(b[0], c[0]))), float(width - 1))
    ab, ac = b - a, c - a
    area = ab[0] * ac[1] - ab[1] * ac[0]
    if not (
        minimum(bottom - top, right - left) >= 0.0
        and minimum(minimum(a[2], b[2]), minimum(c[2], wp.abs(area) - 1e-10)) > 0.0
    ):
        return
    inverse_area = 1.0 / area
    b_gradient, c_gradient = wp.vec2(ac[1], -ac[0]) * inverse_area, wp.vec2(-ab[1], ab[0]) * inverse_area
    a_inverse = _invert_slope(-b_gradient[0] - c_gradient[0])
    b_inverse, c_inverse = _invert_slope(b_gradient[0]), _invert_slope(c_gradient[0])
    slope = b_gradient[0] * ab[2] + c_gradient[0] * ac[2]
    v = int(int(top))
    while v < int(bottom) + 1:
        # Columns are relative to `left`, which keeps single precision sufficient.
        offset = wp.vec2(left - a[0], float(v) - a[1])
        b_weight, c_weight = wp.dot(offset, b_gradient), wp.dot(offset, c_gradient)
        span = _narrow_span(wp.vec2(0.0, right - left), 1.0 - b_weight - c_weight, a_inverse)
        span = _narrow_span(_narrow_span(span, b_weight, b_inverse), c_weight, c_inverse)
        start, row = a[2] + b_weight * ab[2] + c_weight * ac[2], v * width + int(left)
        u, last = int(wp.ceil(span[0])), int(wp.floor(span[1]))
        while u <= last:
            raise_key(z_buffer, row + u, pack_key(start + float(u) * slope, face))
            u += 1
        v += 1


@wp.func
def _to_pixel(intrinsics: wp.vec4, vertex: wp.vec3) -> wp.vec3:
    return wp.vec3(intrinsics[0] * vertex[0] + intrinsics[2], intrinsics[1] * vertex[1] + intrinsics[3], vertex[2])


@wp.func
def rasterize_faces(
    projected: wp.array[wp.vec3],
    faces: wp.array[wp.vec3i],
    first: int,
    end: int,
    intrinsics: wp.vec4,
    z_buffer: wp.array[wp.int64],
    width: int,
    height: int,
    lane: int,
) -> None:
    """Clear `z_buffer[:height * width]` and draw `faces[first:end]`. Faces that reach behind the camera are skipped."""
    k = int(lane)
    while k < width * height:
        store_key(z_buffer, k, wp.int64(0))
        k += wp.block_dim()
    synchronize_block()
    for k in range(lane, end - first, wp.block_dim()):
        face = faces[first + k]
        a, b = _to_pixel(intrinsics, projected[face[0]]), _to_pixel(intrinsics, projected[face[1]])
        _rasterize_face(a, b, _to_pixel(intrinsics, projected[face[2]]), k, z_buffer, width, height)
    synchronize_block()


@wp.func
def get_depth(entry: wp.int64) -> float:
    return wp.where(entry > wp.int64(0), 1.0 / get_key_score(entry), 0.0)
