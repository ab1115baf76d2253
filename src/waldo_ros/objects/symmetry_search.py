"""Detection of an object's symmetries from its shape and texture."""

import numpy as np
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.symmetries import MAX_SYMMETRY_COUNT, Symmetries, compute_group_closure, deduplicate_rotations
from waldo_ros.geometry.transforms import make_rotation_about, make_transform, transform_points
from waldo_ros.objects.ambiguous_rotations import (
    compute_shape_axes,
    estimate_revolution_axes,
    sample_rotations_about_axes,
)
from waldo_ros.objects.surface import Surface

# Maximum fractions of the surface that a symmetry may displace, displace by a whole feature, or recolor.
EXACT_TOLERANCES, NEAR_TOLERANCES = (0.03, 0.001, 0.03), (0.06, 0.001, 0.15)
_MAX_FEATURE_HEIGHT, _COARSE_RESIDUAL, _SAMPLING_MARGIN = 0.1, 0.03, 0.012  # diameters
_MAX_COLOR_DIFFERENCE = 0.2
_MIN_RESOLVABLE_DISTANCE = 0.002  # meters
_FEATURE_HEIGHT = 0.007  # meters; a pin or a pocket of this height is no flaw of a scan, however small its area
_TEST_POINT_COUNT, _PREFIX_POINT_COUNT = 3000, 400
_MAX_GENERATORS = 16
_TEST_ANGLES = np.radians([37, 81, 133, 180, 251])  # no polygon is invariant under all of these


def find_symmetries(surface: Surface, tolerances: tuple[float, float, float] = EXACT_TOLERANCES) -> Symmetries:
    tester, centroid = _SymmetryTester(surface, tolerances), surface.points.mean(axis=0, dtype=float)
    directions, pivot = estimate_revolution_axes(surface)
    axis = directions[:, 0] * np.sign(directions[np.abs(directions[:, 0]).argmax(), 0])
    pivot = pivot + axis * (axis @ (centroid - pivot))
    identity = np.eye(4)[None]
    if tester.compute_costs(_make_axial_rotations(axis, _TEST_ANGLES, pivot)).mean() < 1:
        if tester.compute_costs(_make_axial_rotations(directions[:, 1], _TEST_ANGLES, pivot)).mean() < 1:
            return Symmetries(identity, np.eye(3), pivot)
        flips = _make_axial_rotations(directions[:, 1], np.array([np.pi]), pivot) @ _make_axial_rotations(
            axis, _TEST_ANGLES, pivot
        )
        return Symmetries(
            np.concatenate([identity, flips[: int(tester.compute_costs(flips).mean() < 1)]]), axis[None], pivot
        )

    candidates = np.concatenate(
        [sample_rotations_about_axes(axes, centroid) for axes in (*compute_shape_axes(surface), directions)]
    )
    transforms = identity
    # Symmetries are closed under composition, so a generator is accepted only if its whole group passes.
    for generator in tester.refine_candidates(candidates):
        group = compute_group_closure(np.concatenate([transforms, generator[None]]))
        if len(transforms) < len(group) <= MAX_SYMMETRY_COUNT:
            group = np.concatenate([identity, tester.refine_transforms(group[1:])])
            transforms = (
                group
                if len(deduplicate_rotations(group)) == len(group) and tester.compute_costs(group).max() < 1
                else transforms
            )
    return Symmetries(transforms, np.zeros((0, 3)), centroid)


def _make_axial_rotations(axis: Array, angles: Array, pivot: Array) -> Array:
    return make_rotation_about(Rotation.from_rotvec(np.outer(angles, axis)).as_matrix(), pivot)


class _SymmetryTester:
    def __init__(self, surface: Surface, tolerances: tuple[float, float, float]) -> None:
        self._max_fractions = tolerances
        self._surface, self._tree = surface, cKDTree(surface.points, balanced_tree=False)
        min_extent, median_extent, _ = np.sort(np.ptp(surface.points @ compute_shape_axes(surface)[0], axis=0))
        # A bar's corners and a plate's two sides matter although they are small relative to its length.
        tolerance = min(0.05 * median_extent, 0.25 * min_extent)
        # An uncolored mesh is probably exact, so a deviation that a camera can resolve is a feature, not scan noise.
        if np.ptp(surface.colors, axis=(0, 1)).max() < 0.01:
            tolerance = min(tolerance, 0.025 * median_extent, _MIN_RESOLVABLE_DISTANCE)
        self._distance_tolerance = np.clip(tolerance / surface.diameter, 0.004, 0.025)
        self._feature_height = np.clip(_FEATURE_HEIGHT / surface.diameter, 0.015, _MAX_FEATURE_HEIGHT)

    def refine_candidates(self, candidates: Array) -> Array:
        """Refine `candidates` (N, 4, 4) by ICP, and return those that are symmetries, by ascending cost."""
        mean_residuals = self._compute_residuals(candidates, 64)[0].mean(axis=1)
        transforms = deduplicate_rotations(
            candidates[np.argsort(mean_residuals)[: np.count_nonzero(mean_residuals < _COARSE_RESIDUAL)]]
        )
        transforms = deduplicate_rotations(self.refine_transforms(transforms))
        # Most fail by more points of a short prefix than all the test points may have.
        prefix_fraction = min(_PREFIX_POINT_COUNT / min(_TEST_POINT_COUNT, len(self._surface.points)), 1)
        transforms = transforms[self.compute_costs(transforms, _PREFIX_POINT_COUNT) * prefix_fraction < 1]
        costs = self.compute_costs(transforms)
        return transforms[np.argsort(costs)[: min(np.count_nonzero(costs < 1), _MAX_GENERATORS)]]

    def compute_costs(self, transforms: Array, point_count: int = _TEST_POINT_COUNT) -> Array:
        """Return the (N,) costs of `transforms` (N, 4, 4). A cost under 1 indicates a symmetry."""
        residuals, nearest = self._compute_residuals(transforms, point_count)
        colors = self._surface.colors[1]
        color_differences = np.abs(colors[nearest] - colors[: residuals.shape[1]]).max(axis=-1)
        fractions = np.mean(
            [
                residuals > self._distance_tolerance,
                residuals > self._feature_height,
                color_differences > _MAX_COLOR_DIFFERENCE,
            ],
            axis=-1,
        ).T
        return np.asarray((fractions / self._max_fractions).max(axis=1))

    def refine_transforms(self, transforms: Array) -> Array:
        for _ in range(3):
            transforms = self._run_icp_step(transforms)
        return transforms

    def _compute_residuals(self, transforms: Array, point_count: int) -> tuple[Array, Array]:
        """Return each transformed point's distance to the surface in diameters, and its nearest point's index."""
        surface = self._surface
        transformed = transform_points(transforms, surface.points[:point_count])
        distances, nearest = self._tree.query(
            transformed, distance_upper_bound=1.5 * _MAX_FEATURE_HEIGHT * surface.diameter
        )
        nearest = np.minimum(nearest, len(surface.points) - 1)
        plane_distances = np.abs(np.sum((transformed - surface.points[nearest]) * surface.normals[nearest], axis=-1))
        return np.maximum(plane_distances / surface.diameter, distances / surface.diameter - _SAMPLING_MARGIN), nearest

    def _run_icp_step(self, transforms: Array) -> Array:
        """Return `transforms` (N, 4, 4) after one step of point-to-plane ICP."""
        surface = self._surface
        transformed = transform_points(transforms, surface.points[:200])
        nearest = self._tree.query(transformed)[1]
        normals = surface.normals[nearest]
        plane_distances = (
            np.sum((transformed - surface.points[nearest]) * normals, axis=-1, keepdims=True) / surface.diameter
        )
        jacobians = np.concatenate([np.cross(transformed, normals) / surface.diameter, normals], axis=-1)
        weighted = (jacobians / (1 + (plane_distances / _COARSE_RESIDUAL) ** 2) ** 2).swapaxes(1, 2)
        steps = -np.linalg.solve(weighted @ jacobians + 0.02 * np.eye(6), weighted @ plane_distances)[..., 0]
        return (
            make_transform(Rotation.from_rotvec(steps[:, :3]).as_matrix(), steps[:, 3:] * surface.diameter) @ transforms
        )
