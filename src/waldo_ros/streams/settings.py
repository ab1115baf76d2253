"""How a camera's messages are read, and where objects are looked for."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat, field_validator, model_validator

from waldo_ros.config import Config, load_config, read_settings, reject_unknown_settings, validate_settings

# A launch argument or --set gives a list as text.
LIST_FROM_TEXT = BeforeValidator(
    lambda value: value.strip("[]").replace(",", " ").split() if isinstance(value, str) else value
)


class StreamSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    max_stamp_gap: float = Field(0.0, ge=0, le=3600, description="Seconds between a frame's stamps; 0 is automatic.")
    rectified: bool = Field(False, description="The images are already rectified: use P, and ignore the distortion.")
    assume_aligned: bool = Field(False, description="Depth is aligned to color although its frame_id differs.")
    depth_only: bool = Field(False, description="There is no color image: objects are found by shape.")
    linear_color: bool = Field(False, description="The color images are linear RGB, not sRGB.")
    depth_scale: float = Field(0.0, ge=0, description="Meters per depth unit; 0 means mm for 16UC1 and m for 32FC1.")
    target_frame: str = Field("", description="TF frame of the poses; empty means the color image's.")
    min_depth: float = Field(0.0, ge=0, description="Objects are looked for from this many meters away.")
    max_depth: float = Field(0.0, ge=0, description="And up to this many; 0 is no limit.")
    workspace: Annotated[tuple[FiniteFloat, ...], LIST_FROM_TEXT] = Field(
        (), description="Box to look in: least x, y, z, then greatest x, y, z."
    )
    workspace_frame: str = Field("", description="TF frame of that box; empty means that of the poses.")

    @field_validator("workspace")
    @classmethod
    def _validate_box(cls, box: tuple[float, ...]) -> tuple[float, ...]:
        if box and (len(box) != 6 or any(low >= high for low, high in zip(box[:3], box[3:], strict=True))):
            raise ValueError("give six numbers: the least x, y and z, then the greatest")
        return box

    @model_validator(mode="after")
    def _validate_depth_range(self) -> "StreamSettings":
        if 0 < self.max_depth <= self.min_depth:
            raise ValueError("max_depth must be more than min_depth")
        return self


def load_stream_config(preset: str, file: Path | None, overrides: dict[str, Any]) -> tuple[Config, StreamSettings]:
    """Return the estimator's settings and the stream's, from one list of both."""
    values = (read_settings(file) if file else {}) | overrides
    reject_unknown_settings(values, [*Config.model_fields, *StreamSettings.model_fields])
    stream = {name: values.pop(name) for name in StreamSettings.model_fields if name in values}
    return load_config(preset, **values), validate_settings(StreamSettings, stream)
