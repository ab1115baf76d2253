"""An object's point pair feature (PPF) table: its anchor pairs, indexed by distance and three angles."""

from typing import NamedTuple

import numpy as np

from waldo_ros.geometry.arrays import Array
from waldo_ros.kernels.ppf import ANGLE_BINS, KEY_WEIGHT_UNIT, list_model_pairs

MAX_PAIRS_PER_KEY = 256


class PpfTable(NamedTuple):
    keys: Array  # (keys, 3) int32: the first pair, the end, and the weight of a vote, which is low for common keys
    pairs: Array  # int32, packed as in `kernels.ppf`
    distance_step: float  # meters
    max_distance: float


def build_ppf_table(points: Array, normals: Array, spacing: float, diameter: float) -> PpfTable:
    """`points` and `normals` (N, 3) are the anchors, which lie `spacing` meters apart."""
    distance_step, max_distance = 1.1 * spacing, 0.8 * diameter
    keys, pairs = list_model_pairs(points, normals, distance_step, max_distance)
    order = np.lexsort((np.random.default_rng(0).random(len(keys)), keys))
    counts = np.bincount(keys, minlength=(int(max_distance / distance_step) + 1) * ANGLE_BINS**3)
    rank_in_key = np.arange(len(keys)) - np.repeat(np.cumsum(counts) - counts, counts)
    kept_counts = np.minimum(counts, MAX_PAIRS_PER_KEY)
    ends, weights = np.cumsum(kept_counts), np.rint(KEY_WEIGHT_UNIT * (np.maximum(kept_counts, 16) / 16) ** -0.25)
    table = np.stack([ends - kept_counts, ends, weights], axis=1).astype(np.int32)
    return PpfTable(table, pairs[order[rank_in_key < MAX_PAIRS_PER_KEY]], distance_step, max_distance)
