"""A gripper's geometry, as the points that it sweeps on its way to a grasp."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import trimesh
from pydantic import BaseModel, ConfigDict, Field
from scipy import ndimage
from scipy.spatial import ConvexHull

from waldo_ros.config import read_settings, validate_settings
from waldo_ros.errors import ConfigError
from waldo_ros.geometry.arrays import Array
from waldo_ros.io.mesh_files import MESH_SUFFIXES, read_mesh

_SPACING = 0.003  # meters between samples
_MAX_EXTENT = 0.6  # meters
_SAMPLES_PER_CELL = 6


class GripperSettings(BaseModel):
    """Lengths are in meters. With neither `mesh` nor `opening`, only the approach is known."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    approach_axis: Literal["x", "y", "z", "-x", "-y", "-z"] = "z"
    approach_distance: float = Field(default=0.1, ge=0, le=0.5)
    clearance: float = Field(default=0.0, ge=0, le=0.05)
    mesh: str = ""  # of the open gripper, in the frame of the grasps
    # A parallel jaw, with its origin between its fingertips.
    opening: float = Field(default=0.0, ge=0, le=0.5)
    closing_axis: Literal["x", "y", "z"] = "y"
    finger_length: float = Field(default=0.05, gt=0, le=0.3)
    finger_width: float = Field(default=0.02, gt=0, le=0.2)
    finger_thickness: float = Field(default=0.01, gt=0, le=0.1)
    palm_width: float = Field(default=0.06, gt=0, le=0.3)
    palm_length: float = Field(default=0.08, gt=0, le=0.3)


@dataclass(frozen=True, eq=False)
class Gripper:
    settings: GripperSettings
    triangles: Array  # (N, 3, 3) in the frame of the grasps; none if the gripper's shape is unknown

    @classmethod
    def create(cls, **settings: object) -> "Gripper":
        """Create a gripper from the keys of a gripper file."""
        parsed = validate_settings(GripperSettings, settings)
        if parsed.mesh and parsed.opening:
            raise ConfigError("give a gripper's mesh or its opening, not both")
        if parsed.mesh:
            mesh, center = read_mesh(Path(parsed.mesh).expanduser())
            if np.ptp(mesh.vertices, axis=0).max() > _MAX_EXTENT:
                raise ConfigError(f"the gripper {parsed.mesh} is over {_MAX_EXTENT} m long: check its units")
            return cls(parsed, (mesh.vertices + center)[mesh.faces])
        return cls(parsed, _create_jaw_triangles(parsed) if parsed.opening else np.zeros((0, 3, 3)))

    @classmethod
    def read(cls, path: str | Path) -> "Gripper":
        """Read a mesh, or a YAML file whose `mesh` is relative to it."""
        if (path := Path(path).expanduser()).suffix.lower() in MESH_SUFFIXES:
            return cls.create(mesh=str(path))
        settings = read_settings(path)
        if "mesh" in settings:
            settings["mesh"] = str(path.parent / Path(str(settings["mesh"])).expanduser())
        try:
            return cls.create(**settings)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from error

    @property
    def approach(self) -> Array:
        """(3,) the direction in which it moves to a grasp."""
        return _parse_axis(self.settings.approach_axis)

    @cached_property
    def swept_points(self) -> Array:
        """(N, 3) on the surface of the volume that it sweeps, or on the path of its origin if it has no shape."""
        steps = -np.arange(0, self.settings.approach_distance + _SPACING, _SPACING)[:, None] * self.approach
        if not len(self.triangles):
            return np.asarray(steps)
        surface = trimesh.Trimesh(**trimesh.triangles.to_kwargs(self.triangles), process=False)
        samples = trimesh.sample.sample_surface(surface, int(_SAMPLES_PER_CELL * surface.area / _SPACING**2), seed=0)[0]
        samples = _keep_one_per_cell(np.concatenate([surface.vertices, samples]))
        points = _keep_one_per_cell((samples + steps[:, None]).reshape(-1, 3))
        cells = np.floor((points - points.min(axis=0)) / _SPACING + 1e-6).astype(int)
        occupied = np.zeros(cells.max(axis=0) + 1, bool)
        occupied[tuple(cells.T)] = True
        is_interior = ndimage.binary_erosion(ndimage.binary_fill_holes(occupied), iterations=2)[tuple(cells.T)]
        points = points[~is_interior]
        # The leading points are the likeliest to collide, and a test ends at its first collision.
        return np.asarray(points[np.argsort(-points @ self.approach, kind="stable")])

    @cached_property
    def hull_planes(self) -> Array:
        """(N, 4) outward normals and offsets of its convex hull, which also holds the space between its fingers."""
        return np.unique(ConvexHull(self.triangles.reshape(-1, 3), qhull_options="QJ").equations.round(4), axis=0)


def _parse_axis(name: str) -> Array:
    return np.asarray(np.eye(3)["xyz".index(name[-1])] * (-1 if name.startswith("-") else 1))


def _keep_one_per_cell(points: Array) -> Array:
    cells = np.floor(points / _SPACING).astype(int)
    return points[
        np.unique(np.ravel_multi_index((cells - cells.min(axis=0)).T, np.ptp(cells, axis=0) + 1), return_index=True)[1]
    ]


def _create_jaw_triangles(jaw: GripperSettings) -> Array:
    approach, closing = _parse_axis(jaw.approach_axis), _parse_axis(jaw.closing_axis)
    if approach @ closing:
        raise ConfigError("closing_axis must differ from approach_axis")
    inner, outer = jaw.opening / 2, jaw.opening / 2 + jaw.finger_thickness
    finger_side, palm_side, base = jaw.finger_width / 2, jaw.palm_width / 2, -jaw.finger_length
    bounds = [
        [(-finger_side, inner, base), (finger_side, outer, 0)],
        [(-finger_side, -outer, base), (finger_side, -inner, 0)],
        [(-palm_side, -outer, base - jaw.palm_length), (palm_side, outer, base)],
    ]
    triangles = np.concatenate([trimesh.creation.box(bounds=corners).triangles for corners in bounds])
    return np.asarray(triangles @ np.stack([np.cross(closing, approach), closing, approach]))
