"""The type alias for NumPy arrays, and their means by group."""

from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]


def average_groups(values: Array, groups: Array, group_count: int) -> Array:
    """Return the (group_count, C) float32 means of `values` (N, C), by their indices `groups` (N,)."""
    sums = np.stack([np.bincount(groups, column, group_count) for column in values.T], axis=1)
    return (sums / np.maximum(np.bincount(groups, minlength=group_count), 1)[:, None]).astype(np.float32)
