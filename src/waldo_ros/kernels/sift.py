"""SIFT keypoints (Lowe 2004) with RootSIFT descriptors, each lifted to a 3D frame by depth and normals.

The first octave starts at the image's own resolution with twice as many levels, in place of Lowe's upsampling.
"""

import math
from typing import Any, NamedTuple

import torch
import warp as wp

from waldo_ros.kernels.block import load_float, minimum
from waldo_ros.kernels.launch import KernelModule, Work, create_records
from waldo_ros.kernels.preprocessing import blur_image
from waldo_ros.kernels.projection import approximate_atan2, backproject, make_local_frame

KERNELS = KernelModule(__name__, lane_count=32)

DESCRIPTOR_SIZE, DESCRIPTOR_UNIT = 128, 512.0
_LEVELS_PER_OCTAVE, _INPUT_SIGMA, _OCTAVE_SIGMA = 3, 0.5, 1.6
_MIN_OCTAVE_SIDE, _MAX_OCTAVES, _BORDER = 24, 5, 4
_MIN_CONTRAST, _MAX_CURVATURE_RATIO = 0.005, 12.0
_MAX_NORMAL_Z = -0.3  # a more oblique surface gives no keypoint
_CELL_WIDTH = 32  # each cell of one row and level keeps its strongest extremum
_ORIENTATION_BINS, _ORIENTATION_RADIUS, _ORIENTATIONS = 36, 6, 2
_SAMPLES_PER_BIN = 4  # along each side of a descriptor's spatial bin
_RUN_LENGTH = 32  # keypoints in a work item

OrientationHistogram: Any = wp.types.vector(_ORIENTATION_BINS, float)
PaddedHistogram: Any = wp.types.vector(6 * 6 * 8, float)


class Keypoints(NamedTuple):
    frames: torch.Tensor  # (N, 4, 4): z is the surface normal, and x the keypoint's orientation
    sizes: torch.Tensor  # (N,) meters; 0 marks an empty slot
    descriptors: torch.Tensor  # (N, DESCRIPTOR_SIZE) uint8, of norm DESCRIPTOR_UNIT
    pixels: torch.Tensor  # (N, 2) x and y


@wp.struct
class Extremum:
    response: float
    position: wp.vec2  # in the octave's pixels
    sigma: float
    first_pixel: int  # of its level, in the pyramid
    width: int
    height: int
    stride: int  # of the octave


def detect_keypoints(
    gray: torch.Tensor, depth: torch.Tensor, normals: torch.Tensor, intrinsics: tuple[float, ...], max_count: int
) -> Keypoints:
    """Return the keypoints at the `max_count` strongest extrema, in descending order of size.

    `gray` (h, w), from 0 to 1, may be smaller than `depth` (H, W) and `normals` (H, W, 3). Nothing is read by the host.
    """
    device, zoom = gray.device, gray.shape[1] / depth.shape[1]
    shapes = [(2 * _LEVELS_PER_OCTAVE + 3, *gray.shape)]
    while len(shapes) < _MAX_OCTAVES and min(shapes[-1][1:]) >= 2 * _MIN_OCTAVE_SIDE:
        shapes.append((_LEVELS_PER_OCTAVE + 3, *(math.ceil(side / 2) for side in shapes[-1][1:])))
    pyramid = gray.new_empty(sum(map(math.prod, shapes)))
    octaves = [part.view(shape) for part, shape in zip(pyramid.split([*map(math.prod, shapes)]), shapes, strict=True)]
    cells = []
    for index, octave in enumerate(octaves):
        first_sigma = _OCTAVE_SIGMA if index else _OCTAVE_SIGMA / 2
        if index:
            octave[0] = octaves[index - 1][-3, ::2, ::2]
        else:
            blur_image(gray, math.sqrt(first_sigma**2 - _INPUT_SIGMA**2), octave[0])
        for level in range(1, len(octave)):
            sigma = first_sigma * 2 ** ((level - 1) / _LEVELS_PER_OCTAVE)
            blur_image(octave[level - 1], sigma * math.sqrt(2 ** (2 / _LEVELS_PER_OCTAVE) - 1), octave[level])
        level_count, height, width = octave.shape
        extrema = create_records(Extremum, ((level_count - 3) * height, math.ceil(width / _CELL_WIDTH)), device)
        geometry = octave.storage_offset(), width, height, 2**index, first_sigma
        _detect_extrema.launch(device, len(extrema), pyramid, *geometry, normals, zoom, extrema, grain_size=128)
        cells.append(extrema.flatten(0, 1))
    extrema = torch.cat(cells)
    extrema = extrema[extrema[:, 0].topk(min(max_count, len(extrema))).indices]
    count = _ORIENTATIONS * len(extrema)
    keypoints = Keypoints(
        torch.zeros(count, 4, 4, device=device),
        torch.zeros(count, device=device),
        torch.zeros(count, DESCRIPTOR_SIZE, dtype=torch.uint8, device=device),
        torch.zeros(count, 2, dtype=torch.int32, device=device),
    )
    _describe_keypoints.launch(
        device, math.ceil(count / _RUN_LENGTH), pyramid, extrema, depth, normals, *intrinsics, zoom, *keypoints
    )
    order = keypoints.sizes.argsort(descending=True, stable=True)
    return Keypoints(*(column[order] for column in keypoints))


@wp.func
def _get_difference(pyramid: wp.array[float], pixel: int, level_size: int) -> float:
    return load_float(pyramid, pixel + level_size) - load_float(pyramid, pixel)


@wp.func
def _is_extremum(pyramid: wp.array[float], pixel: int, width: int, level_size: int) -> bool:
    value = _get_difference(pyramid, pixel, level_size)
    sign = wp.where(value > 0.0, 1.0, -1.0)
    for ds in range(-1, 2):
        for dy in range(-1, 2):
            for dx in range(-1, 2):
                if (
                    sign * (value - _get_difference(pyramid, pixel + ds * level_size + dy * width + dx, level_size))
                    < 0.0
                ):
                    return False
    return True


@wp.func
def _interpolate_extremum(pyramid: wp.array[float], pixel: int, width: int, level_size: int) -> wp.vec4:
    """Return the offsets in x, y and level, and the response, which is 0 for an edge or an unstable extremum."""
    steps, value = wp.vec3i(1, width, level_size), _get_difference(pyramid, pixel, level_size)
    gradient, hessian = wp.vec3(), wp.mat33()
    for i in range(3):
        after, before = (
            _get_difference(pyramid, pixel + steps[i], level_size),
            _get_difference(pyramid, pixel - steps[i], level_size),
        )
        gradient[i] = 0.5 * (after - before)
        hessian[i, i] = after + before - 2.0 * value
        j = (i + 1) % 3
        same, opposite = steps[i] + steps[j], steps[i] - steps[j]
        mixed = _get_difference(pyramid, pixel + same, level_size) + _get_difference(pyramid, pixel - same, level_size)
        mixed -= _get_difference(pyramid, pixel + opposite, level_size) + _get_difference(
            pyramid, pixel - opposite, level_size
        )
        hessian[i, j] = 0.25 * mixed
        hessian[j, i] = 0.25 * mixed
    offset = -(wp.inverse(hessian * 256.0) * gradient) * 256.0
    trace, determinant = hessian[0, 0] + hessian[1, 1], hessian[0, 0] * hessian[1, 1] - hessian[0, 1] * hessian[0, 1]
    is_corner = (
        trace * trace * _MAX_CURVATURE_RATIO < (_MAX_CURVATURE_RATIO + 1.0) * (_MAX_CURVATURE_RATIO + 1.0) * determinant
    )
    response = wp.abs(value + 0.5 * wp.dot(gradient, offset))
    return wp.vec4(offset[0], offset[1], offset[2], wp.where(is_corner and wp.max(wp.abs(offset)) < 1.0, response, 0.0))


@wp.func
def _get_frame_pixel(extremum: Extremum, zoom: float, normals: wp.array2d[wp.vec3]) -> wp.vec2i:
    position = (extremum.position * float(extremum.stride) + wp.vec2(0.5)) / zoom
    return wp.vec2i(wp.min(int(position[0]), normals.shape[1] - 1), wp.min(int(position[1]), normals.shape[0] - 1))


@KERNELS.define
def _detect_extrema(
    work: Work,
    pyramid: wp.array[float],
    first_pixel: int,
    width: int,
    height: int,
    stride: int,
    first_sigma: float,
    normals: wp.array2d[wp.vec3],
    zoom: float,
    extrema: wp.array2d[Extremum],
) -> None:
    block, lane = wp.tid()
    level_size = width * height
    for item in range(work.first + block, work.count, work.stride):
        level, y = item // height + 1, item % height
        if y < _BORDER or y >= height - _BORDER:
            continue
        row = first_pixel + level * level_size + y * width
        for cell in range(lane, extrema.shape[1], wp.block_dim()):
            best_response = float(_MIN_CONTRAST)
            for x in range(wp.max(cell * _CELL_WIDTH, _BORDER), wp.min((cell + 1) * _CELL_WIDTH, width - _BORDER)):
                # Most pixels fail against their four neighbors, which are tested with one branch.
                value = _get_difference(pyramid, row + x, level_size)
                margin = wp.abs(value) - 0.5 * _MIN_CONTRAST
                for k in range(4):
                    neighbor = _get_difference(
                        pyramid, row + x + wp.where(k < 2, 2 * k - 1, (2 * k - 5) * width), level_size
                    )
                    margin = minimum((value - neighbor) * value, margin)
                if margin <= 0.0:
                    continue
                if not _is_extremum(pyramid, row + x, width, level_size):
                    continue
                fit = _interpolate_extremum(pyramid, row + x, width, level_size)
                if fit[3] > best_response:
                    position = wp.vec2(float(x) + fit[0], float(y) + fit[1])
                    sigma = first_sigma * wp.pow(2.0, (float(level) + fit[2]) / float(_LEVELS_PER_OCTAVE))
                    extremum = Extremum(
                        fit[3], position, sigma, first_pixel + level * level_size, width, height, stride
                    )
                    pixel = _get_frame_pixel(extremum, zoom, normals)
                    if normals[pixel[1], pixel[0]][2] < _MAX_NORMAL_Z:
                        extrema[item, cell] = extremum
                        best_response = fit[3]


@wp.func
def _sample_gradient(pyramid: wp.array[float], extremum: Extremum, offset: wp.vec2) -> wp.vec2:
    """Return the gradient's magnitude and its direction in turns, at `offset` pixels from the extremum."""
    x, y = int(extremum.position[0] + offset[0] + 0.5), int(extremum.position[1] + offset[1] + 0.5)
    if x < 1 or y < 1 or x >= extremum.width - 1 or y >= extremum.height - 1:
        return wp.vec2()
    pixel = extremum.first_pixel + y * extremum.width + x
    dx = load_float(pyramid, pixel + 1) - load_float(pyramid, pixel - 1)
    dy = load_float(pyramid, pixel + extremum.width) - load_float(pyramid, pixel - extremum.width)
    return wp.vec2(wp.sqrt(dx * dx + dy * dy), approximate_atan2(dy, dx))


@wp.func
def _find_orientation(pyramid: wp.array[float], extremum: Extremum, rank: int) -> float:
    """Return the orientation in turns of the strongest (`rank` 0) or second peak, or -1 if that one is weak."""
    histogram = OrientationHistogram()
    for j in range(-_ORIENTATION_RADIUS, _ORIENTATION_RADIUS + 1):
        for i in range(-_ORIENTATION_RADIUS, _ORIENTATION_RADIUS + 1):
            offset = wp.vec2(float(i), float(j)) * 0.65  # in sigmas
            gradient = _sample_gradient(pyramid, extremum, offset * extremum.sigma)
            index = int(gradient[1] * float(_ORIENTATION_BINS) + 0.5) % _ORIENTATION_BINS
            histogram[index] += gradient[0] * wp.exp(wp.length_sq(offset) * (-1.0 / 4.5))
    for _smoothing in range(2):
        previous, first = float(histogram[_ORIENTATION_BINS - 1]), float(histogram[0])
        for k in range(_ORIENTATION_BINS):
            value = float(histogram[k])
            histogram[k] = (
                previous
                + 2.0 * value
                + wp.where(k + 1 < _ORIENTATION_BINS, histogram[(k + 1) % _ORIENTATION_BINS], first)
            )
            previous = value
    strongest = int(wp.argmax(histogram))
    best_value, orientation = 0.8 * histogram[strongest], float(-1.0)
    for k in range(_ORIENTATION_BINS):
        value = float(histogram[k])
        left, right = histogram[(k + _ORIENTATION_BINS - 1) % _ORIENTATION_BINS], histogram[(k + 1) % _ORIENTATION_BINS]
        if (k == strongest) == (rank == 0) and value > left and value >= right and value > best_value:
            best_value = value
            orientation = (float(k) + 0.5 * (left - right) / (left - 2.0 * value + right)) / float(
                _ORIENTATION_BINS
            ) + 1.0
    return orientation


@wp.func
def _write_descriptor(
    pyramid: wp.array[float], extremum: Extremum, orientation: float, descriptor: wp.array[wp.uint8]
) -> None:
    x_axis = wp.vec2(wp.cos(orientation * wp.TAU), wp.sin(orientation * wp.TAU)) * (3.0 * extremum.sigma)
    y_axis, histogram = wp.vec2(-x_axis[1], x_axis[0]), PaddedHistogram()
    for j in range(5 * _SAMPLES_PER_BIN):
        for i in range(5 * _SAMPLES_PER_BIN):
            x, y = (float(i) + 0.5) / float(_SAMPLES_PER_BIN), (float(j) + 0.5) / float(_SAMPLES_PER_BIN)
            gradient = _sample_gradient(pyramid, extremum, (x - 2.5) * x_axis + (y - 2.5) * y_axis)
            angle = (gradient[1] - orientation + 3.0) * 8.0
            fractions = wp.vec3(x - float(int(x)), y - float(int(y)), angle - float(int(angle)))
            for dy in range(2):
                for dx in range(2):
                    weight = wp.where(dx == 0, 1.0 - fractions[0], fractions[0]) * wp.where(
                        dy == 0, 1.0 - fractions[1], fractions[1]
                    )
                    first = ((int(y) + dy) * 6 + int(x) + dx) * 8
                    histogram[first + (int(angle) & 7)] += gradient[0] * weight * (1.0 - fractions[2])
                    histogram[first + ((int(angle) + 1) & 7)] += gradient[0] * weight * fractions[2]
    # The Gaussian window is applied to whole bins. The 4x4 interior bins are packed to the front.
    power, total = float(1e-20), float(1e-10)
    for k in range(DESCRIPTOR_SIZE):
        row, column = k // 32, k // 8 % 4
        window = wp.where(row % 3 == 0, 0.78, 1.0) * wp.where(column % 3 == 0, 0.78, 1.0)
        histogram[k] = histogram[((row + 1) * 6 + column + 1) * 8 + k % 8] * window
        power += histogram[k] * histogram[k]
    for k in range(DESCRIPTOR_SIZE):
        histogram[k] = minimum(histogram[k], 0.2 * wp.sqrt(power))
        total += histogram[k]
    for k in range(DESCRIPTOR_SIZE):
        descriptor[k] = wp.uint8(minimum(wp.sqrt(histogram[k] / total) * DESCRIPTOR_UNIT + 0.5, 255.0))


@KERNELS.define
def _describe_keypoints(
    work: Work,
    pyramid: wp.array[float],
    extrema: wp.array[Extremum],
    depth: wp.array2d[float],
    normals: wp.array2d[wp.vec3],
    fx: float,
    fy: float,
    cx: float,
    cy: float,
    zoom: float,
    frames: wp.array[wp.mat44],
    sizes: wp.array[float],
    descriptors: wp.array2d[wp.uint8],
    pixels: wp.array[wp.vec2i],
) -> None:
    block, lane = wp.tid()
    for item in range(work.first + block, work.count, work.stride):
        for k in range(item * _RUN_LENGTH + lane, wp.min((item + 1) * _RUN_LENGTH, sizes.shape[0]), wp.block_dim()):
            extremum = extrema[k // _ORIENTATIONS]
            if extremum.response == 0.0:
                continue
            orientation = _find_orientation(pyramid, extremum, k % _ORIENTATIONS)
            if orientation < 0.0:
                continue
            _write_descriptor(pyramid, extremum, orientation, descriptors[k])
            pixel = _get_frame_pixel(extremum, zoom, normals)
            origin = backproject(wp.vec4(fx, fy, cx, cy), float(pixel[0]), float(pixel[1]), depth[pixel[1], pixel[0]])
            # The orientation in the image is projected along the line of sight onto the surface.
            direction = wp.vec3(wp.cos(orientation * wp.TAU), wp.sin(orientation * wp.TAU), 0.0)
            normal, ray = normals[pixel[1], pixel[0]], wp.normalize(origin)
            axes = make_local_frame(
                normal, direction - ray * (wp.dot(direction, normal) / wp.min(wp.dot(ray, normal), -0.1))
            )
            frame = wp.identity(4, float)
            for i in range(3):
                frame[i] = wp.vec4(axes[0, i], axes[1, i], axes[2, i], origin[i])
            frames[k] = frame
            sizes[k] = 2.0 * extremum.sigma * float(extremum.stride) / zoom * origin[2] / fx
            pixels[k] = pixel
