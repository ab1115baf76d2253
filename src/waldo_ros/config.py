"""The one typed configuration. Presets, configuration files, CLI options and ROS parameters all fill it."""

import difflib
from collections.abc import Collection, Iterable
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from waldo_ros.errors import ConfigError, first_line
from waldo_ros.text_files import parse_yaml, read_yaml

Units = Literal["auto", "m", "cm", "mm", "inch"]
Prompts = Literal["auto", "grounding", "depth", "grid"]
Model = TypeVar("Model", bound=BaseModel)
_MIN_PIXELS = 160 * 120


class Config(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    min_confidence: float = Field(0.9, ge=0, le=1, description="Poses below this confidence are not reported.")
    mesh_units: Units = Field("auto", description="Units of the mesh files; auto tells meters from millimeters.")
    symmetries: str = Field("", description="YAML file of symmetries, which replace the detected ones.")
    device: str = Field("auto", description="Torch device of the search; auto prefers CUDA.")
    backbone: str = Field("facebook/dinov2-small", description="Hub name or directory of a DINOv2 model.")
    cache_dir: str = Field("", description="Directory of onboarded objects; empty means the user's cache.")
    max_pixels: int = Field(0, ge=0, le=3840 * 2160, description="Larger frames are downscaled to it; 0 is automatic.")
    max_patches: int = Field(700, ge=64, le=8192, description="DINOv2 patches in the pass over the whole frame.")

    scorer_weights: str = Field("", description="Scorers from waldo fit-judges; empty means those in the package.")
    rounds: int = Field(32, ge=1, le=64, description="Maximum searches of a frame, each of the unassigned pixels.")
    shortlist: int = Field(12, ge=1, le=500, description="Objects fully searched in a round; others are prescreened.")
    pair_references: int = Field(400, ge=0, le=20000, description="PPF reference points for each object and round.")
    keypoint_seeds: int = Field(60, ge=0, le=2000, description="Keypoint hypotheses for each object and round.")
    keypoint_zoom: float = Field(1.0, ge=0.25, le=1, description="Keypoints are found in the frame at this scale.")
    hole_hypotheses: int = Field(48, ge=0, le=2000, description="Hypotheses for each object and depth hole; 0 is none.")
    polished: int = Field(15, ge=0, le=500, description="Poses refined for each object and round; 0 is no refinement.")

    prompts: Prompts = Field("auto", description="SAM2's prompts in MUSE; auto is no MUSE, or a grid with no depth.")
    grid_side: int = Field(16, ge=1, le=64, description="Points a side in the grid of prompts.")
    box_model: str = Field("IDEA-Research/grounding-dino-tiny", description="Hub name or path of a Grounding DINO.")
    mask_model: str = Field("facebook/sam2.1-hiera-tiny", description="Hub name or path of a SAM2.")
    embedding_model: str = Field("facebook/dinov2-small", description="Hub name or path of MUSE's DINOv2.")

    matcher_weights: str = Field("", description="Weights from waldo train; empty means those in the package.")
    regions: int = Field(4, ge=0, le=500, description="Regions proposed to the matcher; your masks always are.")
    doubts: int = Field(3, ge=0, le=500, description="Uncertain instances whose pixels also go to the matcher.")
    objects_per_region: int = Field(1, ge=1, le=100, description="Most similar objects matched to a region.")
    crop_size: int = Field(112, ge=56, le=448, multiple_of=14, description="Side of the matcher's crops, in pixels.")
    coarse_points: int = Field(196, ge=16, le=1024, description="Points a side in coarse matching.")
    triplets: int = Field(1000, ge=1, le=20000, description="Triplets of matches drawn for coarse hypotheses.")
    hypotheses: int = Field(2, ge=0, le=64, description="K: hypotheses for each region and object; 0 is no matcher.")
    dense_points: int = Field(256, ge=16, le=2048, description="Points a side in dense matching.")
    iterations: int = Field(2, ge=0, le=64, description="N: rounds of dense matching.")
    dynamic_sampling: bool = Field(True, description="Draw dense points by predicted visibility, not uniformly.")

    @field_validator("max_pixels")
    @classmethod
    def check_max_pixels(cls, value: int) -> int:
        if 0 < value < _MIN_PIXELS:
            raise ValueError(f"it must be 0, or at least {_MIN_PIXELS}")
        return value


def list_presets() -> list[str]:
    return sorted(Path(entry.name).stem for entry in (files("waldo_ros") / "presets").iterdir())


def load_config(preset: str = "default", file: str | Path | None = None, /, **settings: Any) -> Config:
    """A preset, overridden by a YAML file, overridden by keywords."""
    if preset not in list_presets():
        raise ConfigError(f"unknown preset {preset!r}; choose from {', '.join(list_presets())}")
    return validate_settings(Config, _read_preset(preset) | (read_settings(Path(file)) if file else {}) | settings)


def apply_device_defaults(config: Config, device_type: str) -> Config:
    """On a GPU, the settings that neither a preset nor the user gave take the values of the `gpu` preset."""
    if device_type != "cuda":
        return config
    return load_config("gpu", **config.model_dump(exclude_unset=True))


def _read_preset(name: str) -> dict[str, Any]:
    return parse_yaml((files("waldo_ros") / "presets" / f"{name}.yaml").read_text()) or {}


def validate_settings(kind: type[Model], values: dict[str, Any]) -> Model:
    reject_unknown_settings(values, kind.model_fields)
    try:
        return kind(**values)
    except ValidationError as error:
        fault = error.errors()[0]
        where = f"setting {fault['loc'][0]} is {fault['input']!r}: " if fault["loc"] else ""
        raise ConfigError(where + fault["msg"].removeprefix("Value error, ")) from error


def reject_unknown_settings(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(str(name), known, n=1, cutoff=0)[0]
            raise ConfigError(f"unknown setting {name!r}; did you mean {nearest!r}?")


def read_settings(path: Path, *, keep_blank: bool = False) -> dict[str, Any]:
    """A setting with no value is omitted, so that it keeps its default, unless `keep_blank`."""
    try:
        settings = read_yaml(path.expanduser()) or {}
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read settings from {path}: {first_line(error)}") from error
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} must hold lines of the form 'name: value'")
    for entry in settings.values():
        if isinstance(entry, dict) and "ros__parameters" in entry:
            raise ConfigError(f"{path} is a ROS parameter file: give a file of just the lines under ros__parameters")
    return {name: value for name, value in settings.items() if keep_blank or value is not None}
