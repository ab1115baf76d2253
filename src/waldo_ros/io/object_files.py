"""The optional YAML file beside a mesh, for what the mesh cannot state."""

from pathlib import Path
from typing import Any, Literal

from PIL import ImageColor
from pydantic import BaseModel, ConfigDict, Field, field_validator

from waldo_ros.config import Units, read_settings, validate_settings
from waldo_ros.errors import ConfigError

OBJECT_FILE_SUFFIX = ".waldo.yaml"


class ObjectProperties(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    units: Units = "auto"
    color: tuple[int, int, int] | Literal["mesh", "any"] = "mesh"  # sRGB of the real part, from 0 to 255
    unknown_color: tuple[int, int, int] | None = None  # of the vertices on sides that a scan did not see
    tolerance_mm: float = Field(default=0.0, gt=0, le=100)  # 0 if it is not given

    @field_validator("color", mode="before")
    @classmethod
    def _parse_color(cls, value: Any) -> Any:
        if value in ("mesh", "any"):
            return value
        try:
            color = ImageColor.getcolor(value, "RGB") if isinstance(value, str) else tuple(map(int, value))
        except (ValueError, TypeError):
            color = ()
        # [1, 0, 0] would be black, where red was meant.
        if not (isinstance(color, tuple) and len(color) == 3 and min(color) >= 0 and 1 != max(color) <= 255):
            raise ValueError('give a CSS name, "#rrggbb" in quotes, three integers up to 255, mesh or any')
        return color


def read_object_properties(mesh_path: Path) -> ObjectProperties:
    path = mesh_path.with_name(mesh_path.stem + OBJECT_FILE_SUFFIX)
    if not path.exists():
        return ObjectProperties()
    # An unquoted #rrggbb is a comment, which leaves its key blank.
    values = read_settings(path, keep_blank=True)
    try:
        return validate_settings(ObjectProperties, values)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from error
