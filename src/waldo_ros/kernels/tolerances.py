"""How far a depth measurement may lie from a surface, given the sensor and the object. Lengths are in meters."""

import numpy as np
import warp as wp

from waldo_ros.geometry.arrays import Array
from waldo_ros.kernels.block import maximum, minimum
from waldo_ros.kernels.structs import Hypothesis, LibraryData, SceneData

_CONSUMER_NOISE = 0.004  # at a depth of 0, and as much more at 1 m; bias included
_MIN_NOISE_PIXELS = 1.5
# In diameters: how much a real object may differ from its mesh, and the most that noise may excuse.
_SHAPE_ERROR, _MAX_TOLERANCE = 0.025, 0.1
_MAX_THICKNESS_ERROR = 0.25  # in thicknesses, so that a plate is told from the surface that it lies on


def compute_consumer_noise(depth: Array | float) -> Array:
    """Return the host's value of `get_depth_noise` for a noise scale of 1."""
    return np.asarray(_CONSUMER_NOISE * (1 + depth * np.maximum(depth, 1)))


def compute_consumer_tolerance(depth: Array, diameter: Array | float) -> Array:
    """Return the host's value of `get_wide_tolerance` for a noise scale of 1, which no tolerance exceeds."""
    return np.clip(compute_consumer_noise(depth), _SHAPE_ERROR * diameter, _MAX_TOLERANCE * diameter)


@wp.func
def get_depth_noise(scene: SceneData, depth: float) -> float:
    consumer_noise = _CONSUMER_NOISE * (1.0 + depth * maximum(depth, 1.0))
    sampling_error = _MIN_NOISE_PIXELS * depth / scene.intrinsics[0]
    return minimum(maximum(scene.noise_scale * consumer_noise, sampling_error), consumer_noise)


@wp.func
def get_wide_tolerance(scene: SceneData, library: LibraryData, hypothesis: Hypothesis) -> float:
    """Return the tolerance for a pose that is not yet refined, whose error grows with the object's diameter."""
    diameter = library.diameters[hypothesis.object_index] * hypothesis.scale
    noise = get_depth_noise(scene, hypothesis.translation[2])
    shape_error = maximum(_SHAPE_ERROR * diameter, library.declared_tolerances[hypothesis.object_index])
    return minimum(maximum(noise, shape_error), _MAX_TOLERANCE * diameter)


@wp.func
def get_tolerance(scene: SceneData, library: LibraryData, hypothesis: Hypothesis) -> float:
    """Return how far a measurement may lie from an object's surface and still belong to it."""
    thickness_error = _MAX_THICKNESS_ERROR * library.thicknesses[hypothesis.object_index] * hypothesis.scale
    declared = library.declared_tolerances[hypothesis.object_index]
    shape_error = wp.where(declared > 0.0, declared, thickness_error)
    noise = get_depth_noise(scene, hypothesis.translation[2])
    return minimum(get_wide_tolerance(scene, library, hypothesis), maximum(noise, shape_error))
