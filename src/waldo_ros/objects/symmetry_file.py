"""User-specified symmetries, read from a YAML file."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, TypeAdapter, ValidationError, field_validator
from scipy.spatial.transform import Rotation

from waldo_ros.errors import ConfigError, first_line
from waldo_ros.geometry.symmetries import MAX_SYMMETRY_COUNT, Symmetries, compute_group_closure
from waldo_ros.geometry.transforms import make_rotation_about, normalize_vectors
from waldo_ros.objects.model import ObjectModel
from waldo_ros.text_files import read_yaml

_MIN_PARALLEL_COSINE = np.cos(np.radians(2))


class Axis(BaseModel):
    """A symmetry axis in the mesh file's frame, in meters."""

    model_config = ConfigDict(extra="forbid")

    axis: tuple[FiniteFloat, FiniteFloat, FiniteFloat]
    order: int | None = Field(None, ge=2, le=MAX_SYMMETRY_COUNT)  # None for a continuous symmetry
    through: tuple[FiniteFloat, FiniteFloat, FiniteFloat] | None = None

    @field_validator("order", "through", mode="before")
    @classmethod
    def _reject_blank(cls, value: object) -> object:
        if value is None:
            raise ValueError("it is blank: give a value, or remove the key")
        return value


def read_axes(path: Path, names: Collection[str], strict: bool) -> dict[str, list[Axis]]:
    try:
        axes_by_name = TypeAdapter(dict[str, list[Axis]]).validate_python(read_yaml(path) or {})
    except ValidationError as error:
        first_error = error.errors()[0]
        raise ConfigError(
            f"{path}, at {'.'.join(map(str, first_error['loc'])) or 'the top'}: {first_error['msg']}"
        ) from error
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read symmetries from {path}: {first_line(error)}") from error
    for name in axes_by_name.keys() - set(names) if strict else ():
        raise ConfigError(f"{path} gives symmetries for {name!r}, but the objects are {', '.join(names)}")
    return {name: axes for name, axes in axes_by_name.items() if name in names}


def build_symmetries_from_axes(name: str, axes: list[Axis], model: ObjectModel) -> Symmetries:
    if not axes:
        return Symmetries.none()
    pivots = {axis.through for axis in axes if axis.through}
    directions = normalize_vectors(np.array([axis.axis for axis in axes]))
    if len(pivots) > 1 or not directions.any(axis=1).all():
        raise ConfigError(f"the symmetry axes of {name!r} must each have a direction, and go through one point")
    pivot = np.array(pivots.pop()) - model.center if pivots else model.surface.points.mean(axis=0, dtype=float)
    orders = np.array([axis.order or 0 for axis in axes])
    rotation_vectors = directions[orders > 0] * 2 * np.pi / orders[orders > 0, None]
    transforms = make_rotation_about(
        Rotation.from_rotvec(np.vstack([np.zeros(3), rotation_vectors])).as_matrix(), pivot
    )
    continuous_axes = directions[orders == 0]
    if not len(continuous_axes):
        if len(transforms := compute_group_closure(transforms)) > MAX_SYMMETRY_COUNT:
            raise ConfigError(
                f"the symmetries of {name!r} make over {MAX_SYMMETRY_COUNT} poses together: check their axes"
            )
        return Symmetries(transforms, continuous_axes, pivot)
    cosines = transforms[:, :3, :3] @ continuous_axes[0] @ continuous_axes[0]
    if np.abs(cosines).min() < _MIN_PARALLEL_COSINE:
        raise ConfigError(
            f"beside an axis of any angle, {name!r} can only have a rotation of order 2 perpendicular to it"
        )
    if np.abs(continuous_axes @ continuous_axes[0]).min() < _MIN_PARALLEL_COSINE:
        return Symmetries(transforms[:1], np.eye(3), pivot)
    return Symmetries(np.concatenate([transforms[:1], transforms[cosines < 0][:1]]), continuous_axes[:1], pivot)
