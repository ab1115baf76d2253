"""What a depth image says about each point that a pose should show."""

from typing import Any, NamedTuple

from waldo_ros.geometry.arrays import Array
from waldo_ros.hypotheses import HypothesisBatch
from waldo_ros.kernels.consistency import CONSISTENT, FREE_SPACE, UNMEASURED, classify_points
from waldo_ros.kernels.launch import CPU
from waldo_ros.objects.library import ObjectLibrary
from waldo_ros.objects.views import ViewBuffer


class DepthConsistency(NamedTuple):
    states: Array  # (N,) of each point
    projections: Array  # (N, 4): its x / z, y / z and z, then the depth measured there
    fractions: Array  # of the silhouette, by state

    @property
    def consistent(self) -> float:
        return float(self.fractions[CONSISTENT])

    @property
    def free_space(self) -> float:
        return float(self.fractions[FREE_SPACE])

    @property
    def visible(self) -> float:
        return float(self.fractions[UNMEASURED]) + self.consistent + self.free_space


def check_depth_consistency(
    scene: Any, library: ObjectLibrary, views: ViewBuffer, pose: Array, mode: int
) -> DepthConsistency:
    hypothesis = HypothesisBatch.from_poses(pose[None, None], 0, CPU, modes=mode).flat_records
    return DepthConsistency(*classify_points(scene, library.data, views.data, hypothesis))
