"""What a view shows of an object: its visible surface points and its contour."""

from typing import Any, NamedTuple

import numpy as np
import torch

from waldo_ros.geometry.arrays import Array
from waldo_ros.kernels.launch import pack_struct
from waldo_ros.kernels.structs import ViewData

_ANGLES = np.arange(32) * np.pi / 16
SUPPORT_DIRECTIONS = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])


class VisibilitySamples(NamedTuple):
    """The host's copy of `kernels.structs.ViewData`."""

    directions: Array  # (views, 3)
    points: Array  # (views, samples)
    contours: Array  # (views, samples, 6)


class ViewBuffer:
    """Storage for views that `update_visibility` renders on demand."""

    def __init__(self, view_count: int, point_count: int, contour_count: int, device: torch.device) -> None:
        self.directions = torch.zeros(view_count, 3, device=device)
        self.points = torch.empty(view_count, point_count, dtype=torch.int32, device=device)
        self.contours = torch.empty(view_count, contour_count, 6, device=device)
        self.data: Any = pack_struct(ViewData, directions=self.directions, points=self.points, contours=self.contours)


def compute_support_functions(points: Array) -> tuple[Array, Array]:
    """Return the extents of `points` (..., N, 2) along SUPPORT_DIRECTIONS, and the center (..., 2) that they are from.

    That center is the convex hull's Steiner point, so it does not depend on how the points are spread.
    """
    extents = (points @ SUPPORT_DIRECTIONS.T).max(axis=-2)
    centers = 2 * extents @ SUPPORT_DIRECTIONS / len(SUPPORT_DIRECTIONS)
    return extents - centers @ SUPPORT_DIRECTIONS.T, centers
