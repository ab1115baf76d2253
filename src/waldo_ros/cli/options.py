"""Options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from waldo_ros.errors import ConfigError

if TYPE_CHECKING:
    from waldo_ros.config import Config

Preset = Annotated[str, typer.Option(help="A named configuration.")]
ConfigFile = Annotated[Path | None, typer.Option("--config", help="YAML file of settings, over the preset.")]
Settings = Annotated[list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="One setting; repeatable.")]
MeshUnits = Annotated[
    str | None, typer.Option(help="m, cm, mm or inch. Meters and millimeters are told apart by size.")
]
DepthScale = Annotated[float | None, typer.Option(help="Meters per depth unit.")]
Rectified = Annotated[bool, typer.Option("--rectified", help="The images are already undistorted.")]
DepthCamera = Annotated[Path | None, typer.Option(help="Calibration of depth that is not aligned to color.")]
Topic = Annotated[str | None, typer.Option(metavar="TOPIC", help="Needed only where the bag has several.")]
SearchFrames = Annotated[int, typer.Option(min=1, help="A search begins every so many frames, and takes as many.")]


def build_config(preset: str, file: Path | None, assignments: list[str] | None, **overrides: Any) -> "Config":
    from waldo_ros.config import load_config

    return load_config(preset, file, **parse_assignments(assignments, **overrides))


def parse_assignments(assignments: list[str] | None, **overrides: Any) -> dict[str, Any]:
    """Return the `overrides` that are not None, updated by the NAME=VALUE `assignments`."""
    settings = {name: value for name, value in overrides.items() if value is not None}
    for assignment in assignments or ():
        name, separator, value = assignment.partition("=")
        if not separator:
            raise ConfigError(f"--set takes NAME=VALUE; got {assignment!r}")
        settings[name.strip()] = value.strip()
    return settings


def parse_numbers(arguments: list[str] | None, option: str) -> list[float]:
    try:
        return [float(number) for argument in arguments or () for number in argument.replace(",", " ").split()]
    except ValueError as error:
        raise ConfigError(f"{option} takes numbers; got {' '.join(arguments or ())!r}") from error
