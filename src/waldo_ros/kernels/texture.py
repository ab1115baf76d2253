"""How much of an object's texture a scene confirms, window by window.

The verification features are averages, which one small label hardly changes. These are sums, so every window counts:
that distinguishes a bottle from a similar one, and a carton's front from its back.
"""

from typing import Any

import torch
import warp as wp

from waldo_ros.kernels.block import add_int, load_int, store_int, sum_over_block, synchronize_block
from waldo_ros.kernels.color import to_chroma
from waldo_ros.kernels.launch import KernelModule, Work, get_slot_count
from waldo_ros.kernels.projection import (
    POINT_SPACING,
    compare_surface,
    get_blur_level,
    get_diameter,
    has_colors,
    is_available,
    is_inside,
    project,
    sample_color,
    transform_point,
)
from waldo_ros.kernels.structs import Hypothesis, LibraryData, SceneData
from waldo_ros.kernels.tolerances import get_tolerance

KERNELS = KernelModule(__name__, lane_count=256)

TEXTURE_FEATURE_NAMES = "correlation", "model_texture", "observed_texture", "unexpected_texture"  # each in windows
# In diameters. A window is also compared at eight offsets, because no mesh's texture is exactly registered.
_WINDOW_SIZE, _WINDOW_OFFSET = 0.12, 0.008
_GRID_SIDE = int(1.6 / _WINDOW_SIZE) + 2
_FULL_WINDOW_POINTS = (_WINDOW_SIZE / POINT_SPACING) ** 2 / 1.55
_NOISE_VARIANCE, _CLEAR_CONTRAST, _CLEAR_HUE_CONTRAST = 0.06**2, 0.1**4, 0.07**4
_FIXED_POINT_UNIT = 65536.0
# A window's sums, in groups of four: the weight; the model's color and power; the hue moments; and for each offset,
# the observed color and power, then its product with the model's.
_WEIGHT, _MODEL, _HUE, _OBSERVED, _WINDOW_WORDS = 0, 4, 8, 12, 12 + 9 * 5
_MAX_CUDA_BLOCKS = 1024


def score_texture(
    scene: Any,
    library: Any,
    weights: torch.Tensor,
    hypotheses: torch.Tensor,
    min_logit: float,
    features: torch.Tensor | None = None,
) -> None:
    """Add `weights` (1, 4) times the texture features to the logits of the textured `hypotheses` above `min_logit`."""
    device = hypotheses.device
    slot_count = get_slot_count(device, len(hypotheses), _MAX_CUDA_BLOCKS)
    sums = torch.empty(slot_count, _GRID_SIDE**2 * _WINDOW_WORDS, dtype=torch.int32, device=device)
    arguments = scene, library, weights, hypotheses, min_logit, sums, features
    _score_texture.launch(device, len(hypotheses), *arguments, slot_count=slot_count)


@wp.func
def _add_sums(sums: wp.array[int], index: int, values: wp.vec4) -> None:
    for k in range(4):
        add_int(sums, index + k, int(values[k] * _FIXED_POINT_UNIT))


@wp.func
def _load_sums(sums: wp.array[int], index: int) -> tuple[wp.vec3, float]:
    vector = wp.vec3(float(load_int(sums, index)), float(load_int(sums, index + 1)), float(load_int(sums, index + 2)))
    return vector, float(load_int(sums, index + 3))


@wp.func
def _with_power(color: wp.vec3) -> wp.vec4:
    return wp.vec4(color[0], color[1], color[2], wp.length_sq(color))


@wp.func
def _accumulate_windows(
    scene: SceneData, library: LibraryData, hypothesis: Hypothesis, sums: wp.array[int], lane: int
) -> None:
    object_index, diameter = hypothesis.object_index, get_diameter(library, hypothesis)
    apparent_diameter = diameter * scene.intrinsics[0] / hypothesis.translation[2]
    level, offset = (
        get_blur_level(scene, POINT_SPACING / 2.0 * apparent_diameter),
        wp.max(_WINDOW_OFFSET * apparent_diameter, 0.7),
    )
    center, tolerance = (
        project(scene.intrinsics, hypothesis.translation),
        get_tolerance(scene, library, hypothesis),
    )
    for index in range(
        library.point_offsets[object_index] + lane, library.point_offsets[object_index + 1], wp.block_dim()
    ):
        point, normal = transform_point(hypothesis, library.points[index]), hypothesis.rotation * library.normals[index]
        match = compare_surface(scene, hypothesis, point, normal)
        if match.facing < 0.3 or match.depth == 0.0 or wp.abs(match.depth_residual) >= 1.5 * tolerance:
            continue
        cell = (match.uv - center) / (_WINDOW_SIZE * apparent_diameter) + wp.vec2(float(_GRID_SIDE) / 2.0)
        if not (is_inside(scene, match.uv - wp.vec2(offset)) and is_inside(scene, match.uv + wp.vec2(offset))):
            continue
        if not (wp.min(cell) >= 0.0 and wp.max(cell) < float(_GRID_SIDE)):
            continue
        if not is_available(scene, object_index, hypothesis.instance_label, match.y, match.x):
            continue
        window, model = (int(cell[1]) * _GRID_SIDE + int(cell[0])) * _WINDOW_WORDS, library.colors[index, 0]
        add_int(sums, window + _WEIGHT, int(match.facing * _FIXED_POINT_UNIT))
        _add_sums(sums, window + _MODEL, match.facing * _with_power(model))
        if match.facing > 0.6:  # near the contour, the color may be the background's
            hue = to_chroma(sample_color(scene, level, match.uv))
            _add_sums(
                sums, window + _HUE, match.facing * wp.vec4(1.0, hue[0], hue[1], hue[0] * hue[0] + hue[1] * hue[1])
            )
        for row in range(3):
            for column in range(3):
                observed = sample_color(scene, level, match.uv + wp.vec2(float(column - 1), float(row - 1)) * offset)
                first = window + _OBSERVED + 5 * (3 * row + column)
                _add_sums(sums, first, match.facing * _with_power(observed))
                add_int(sums, first + 4, int(match.facing * wp.dot(model, observed) * _FIXED_POINT_UNIT))


@wp.func
def _describe_window(sums: wp.array[int], window: int) -> wp.vec4:
    weight = float(load_int(sums, window + _WEIGHT))
    if weight <= 8.0 * _FIXED_POINT_UNIT:
        return wp.vec4()
    # Contrast is relative to brightness, so that shadow does not change it.
    model, model_power = _load_sums(sums, window + _MODEL)
    model, model_power = model / weight, model_power / weight
    model_variance = (model_power - wp.length_sq(model)) / (model_power + 0.03)
    best_correlation, best_variance = float(-2.0), float(0.0)
    for k in range(9):
        observed, power = _load_sums(sums, window + _OBSERVED + 5 * k)
        observed, power = observed / weight, power / weight
        variance = (power - wp.length_sq(observed)) / (power + 0.03)
        covariance = float(load_int(sums, window + _OBSERVED + 5 * k + 4)) / weight - wp.dot(model, observed)
        covariance /= wp.sqrt((model_power + 0.03) * (power + 0.03))
        correlation = covariance / wp.sqrt((model_variance + _NOISE_VARIANCE) * (variance + _NOISE_VARIANCE))
        if correlation > best_correlation:
            best_correlation = correlation
            best_variance = variance
    model_texture = model_variance * model_variance / (model_variance * model_variance + _CLEAR_CONTRAST)
    observed_texture = best_variance * best_variance / (best_variance * best_variance + _CLEAR_CONTRAST)
    # Where the mesh is blank, illumination may still cause patterns, but only texture has several hues.
    hue, hue_power = _load_sums(sums, window + _HUE)
    spread = (hue_power - (hue[1] * hue[1] + hue[2] * hue[2]) / (hue[0] + 1e-3)) / weight
    unexpected = (
        spread * spread / (spread * spread + _CLEAR_HUE_CONTRAST) * (1.0 - model_texture) * (1.0 - model_texture)
    )
    fill = wp.min(weight / (_FIXED_POINT_UNIT * _FULL_WINDOW_POINTS), 1.0)
    return wp.vec4(best_correlation, model_texture, observed_texture, unexpected) * fill


@KERNELS.define
def _score_texture(
    work: Work,
    scene: SceneData,
    library: LibraryData,
    weights: wp.array[wp.vec4],
    hypotheses: wp.array[Hypothesis],
    min_logit: float,
    scratch_sums: wp.array2d[int],
    output_features: wp.array[wp.vec4],
) -> None:
    block, lane = wp.tid()
    slot = work.first + block
    sums = scratch_sums[slot]
    for item in range(slot, work.count, work.stride):
        hypothesis = hypotheses[item]
        if (
            hypothesis.valid == 0
            or hypothesis.logit <= min_logit
            or not has_colors(scene, library, hypothesis.object_index)
        ):
            continue
        k = int(lane)
        while k < _GRID_SIDE * _GRID_SIDE * _WINDOW_WORDS:
            store_int(sums, k, 0)
            k += wp.block_dim()
        synchronize_block()
        _accumulate_windows(scene, library, hypothesis, sums, lane)
        synchronize_block()
        features = wp.vec4()
        for k in range(lane, _GRID_SIDE * _GRID_SIDE, wp.block_dim()):
            features += _describe_window(sums, k * _WINDOW_WORDS)
        features = sum_over_block(features)
        if lane == 0:
            hypothesis.logit += wp.dot(features, weights[0])
            hypotheses[item] = hypothesis
            if output_features.shape[0] > 0:
                output_features[item] = features
