"""The small networks that map verification features to logits, and their calibration.

All are fitted on generated scenes.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from scipy.special import expit

from waldo_ros.errors import ModelError, first_line
from waldo_ros.geometry.arrays import Array
from waldo_ros.kernels.features import FEATURE_COUNT, FEATURE_NAMES, HIDDEN_UNIT_COUNT, ScorerData
from waldo_ros.kernels.launch import pack_struct, to_tensor
from waldo_ros.kernels.texture import TEXTURE_FEATURE_NAMES
from waldo_ros.storage import write_atomically
from waldo_ros.text_files import MAX_YAML_BYTES, read_text
from waldo_ros.verification.track_confidence import TrackConfidence

SHIPPED_SCORERS = Path(__file__).with_name("judges.json")
FORMAT_VERSION = 2  # a file with no version is of format 1
_FORMAT_1_SIZES = 37, 24  # features and hidden units
ERROR_SOURCE_COUNT = 5
_IS_REGION_FEATURE = np.array([name.startswith("region_") for name in FEATURE_NAMES])
_TYPICAL_LOGIT = 4.0
_MAX_LOGITS = np.array([np.inf, np.inf, 5.6])  # however good a fit, the right orientation may not have been tried

ScorerName = Literal["screening", "final", "tracking"]


@dataclass(frozen=True, eq=False)
class Scorer:
    """The host's copy of `kernels.features.ScorerData`."""

    low: Array = field(metadata={"shape": (FEATURE_COUNT,)})
    high: Array = field(metadata={"shape": (FEATURE_COUNT,)})
    linear: Array = field(metadata={"shape": (FEATURE_COUNT,)})
    hidden: Array = field(metadata={"shape": (FEATURE_COUNT, HIDDEN_UNIT_COUNT)})
    hidden_bias: Array = field(metadata={"shape": (HIDDEN_UNIT_COUNT,)})
    output: Array = field(metadata={"shape": (HIDDEN_UNIT_COUNT,)})
    bias: Array = field(metadata={"shape": ()})

    def upload(self, device: torch.device) -> Any:
        arrays = vars(self) | {"hidden_bias": self.hidden_bias[None]}
        tensors = {name: to_tensor(array, np.float32, device) for name, array in arrays.items() if name != "bias"}
        uses_regions = self.linear[_IS_REGION_FEATURE].any() or self.hidden[_IS_REGION_FEATURE].any()
        return pack_struct(ScorerData, bias=float(self.bias), uses_regions=int(uses_regions), **tensors)


@dataclass(frozen=True, eq=False)
class TextureScorer:
    """What the texture features add to the final scorer's logit."""

    weights: Array = field(metadata={"shape": (len(TEXTURE_FEATURE_NAMES),)})


@dataclass(frozen=True, eq=False)
class Calibration:
    slopes: Array = field(metadata={"shape": (3,)})  # of each of a pose distribution's logits
    bias: Array = field(
        metadata={"shape": ()}
    )  # of the first alone, so that a tie between two objects or poses stays at 0.5
    orientation_gain: Array = field(metadata={"shape": ()})  # a better fit tells orientations apart more surely
    errors: Array = field(metadata={"shape": (ERROR_SOURCE_COUNT,)})  # the weight of each source of pose error

    def compute_probabilities(self, logits: Array) -> tuple[Array, Array]:
        """Return the probabilities that the pose is right, and that the object is at that position."""
        gains = 1 + self.orientation_gain * np.clip(logits[..., :1] / _TYPICAL_LOGIT - 1, -1, 1) * np.array([0, 0, 1])
        calibrated = logits * self.slopes * gains + self.bias * np.array([1, 0, 0])
        probabilities = expit(np.minimum(calibrated, _MAX_LOGITS)).cumprod(axis=-1)
        return probabilities[..., 2], probabilities[..., 1]


@dataclass(frozen=True, eq=False)
class PoseScorers:
    screening: Scorer  # for coarsely refined poses and precomputed views
    final: Scorer
    texture: TextureScorer
    tracking: Scorer  # without the features that need the whole frame
    calibration: Calibration


@dataclass(frozen=True, eq=False)
class Scorers(PoseScorers):
    track_confidence: TrackConfidence
    holes: PoseScorers  # for objects that give no depth

    @classmethod
    def read(cls, path: str | Path = "") -> Scorers:
        """Read a file from `waldo fit-judges`, or with no `path` the one in the package."""
        path = Path(path or SHIPPED_SCORERS).expanduser()
        try:
            stored = json.loads(read_text(path, MAX_YAML_BYTES))
            if stored.get("format", 1) == 1:
                stored = _migrate_format_1(stored)
            elif stored["format"] != FORMAT_VERSION:
                raise ValueError(f"its format is {stored['format']}, and this version reads 1 and {FORMAT_VERSION}")
            track_confidence = _read_section(TrackConfidence, stored["track_confidence"])
            return cls(*_read_sections(stored), track_confidence, PoseScorers(*_read_sections(stored["holes"])))
        except KeyError as error:
            raise ModelError(f"{path} does not hold scorers from waldo fit-judges: it lacks {error}") from error
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise ModelError(f"cannot read scorer weights {path}: {first_line(error)}") from error

    def write(self, path: Path) -> None:
        stored = {"format": FORMAT_VERSION, "evidence": FEATURE_NAMES, **_serialize_sections(self)}
        stored |= {
            "track_confidence": _serialize_section(self.track_confidence),
            "holes": _serialize_sections(self.holes),
        }
        write_atomically(path, (json.dumps(stored, separators=(",", ":")) + "\n").encode())


_SECTIONS = {
    "screening": Scorer,
    "final": Scorer,
    "print": TextureScorer,
    "tracking": Scorer,
    "calibration": Calibration,
}


class DeviceScorers:
    def __init__(self, scorers: PoseScorers, device: torch.device) -> None:
        self.networks: dict[ScorerName, Any] = {
            "screening": scorers.screening.upload(device),
            "final": scorers.final.upload(device),
            "tracking": scorers.tracking.upload(device),
        }
        self.texture_weights = to_tensor(scorers.texture.weights[None], np.float32, device)
        self.calibration = scorers.calibration
        self.holes: DeviceScorers = DeviceScorers(scorers.holes, device) if isinstance(scorers, Scorers) else self

    def select(self, in_depth_hole: bool) -> DeviceScorers:
        return self.holes if in_depth_hole else self


def _migrate_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """A file of release 0.3 has no weights for tracks or holes, so those come from the package's file."""
    extended = {key: _extend_scorer(stored[key]) for key in ("screening", "final", "tracking")}
    extended["calibration"] = stored["calibration"] | {"orientation_gain": 0}
    shipped = json.loads(SHIPPED_SCORERS.read_text())
    return shipped | stored | extended


def _extend_scorer(stored: dict[str, Any]) -> dict[str, Any]:
    """Give zero weights to the features and hidden units that a scorer of format 1 lacks."""
    features, units = (0, FEATURE_COUNT - _FORMAT_1_SIZES[0]), (0, HIDDEN_UNIT_COUNT - _FORMAT_1_SIZES[1])
    padding: dict[str, Any] = {
        "low": features,
        "linear": features,
        "hidden": (features, units),
        "hidden_bias": units,
        "output": units,
    }
    extended = {name: np.pad(stored[name], widths) for name, widths in padding.items()}
    return stored | extended | {"high": np.pad(stored["high"], features, constant_values=1)}


def _serialize_section(section: Any) -> dict[str, Any]:
    return {name: np.round(value.astype(float), 4).tolist() for name, value in vars(section).items()}


def _serialize_sections(scorers: PoseScorers) -> dict[str, Any]:
    sections = (getattr(scorers, entry.name) for entry in fields(PoseScorers))
    return dict(zip(_SECTIONS, map(_serialize_section, sections), strict=True))


def _read_sections(stored: dict[str, Any]) -> tuple[Scorer, Scorer, TextureScorer, Scorer, Calibration]:
    screening, final, texture, tracking, calibration = (
        _read_section(kind, stored[key]) for key, kind in _SECTIONS.items()
    )
    return screening, final, texture, tracking, calibration


def _read_section(kind: Any, stored: dict[str, Any]) -> Any:
    arrays = {}
    for entry in fields(kind):
        arrays[entry.name] = array = np.array(stored[entry.name], np.float32)
        if array.shape != entry.metadata["shape"] or not np.isfinite(array).all():
            raise ValueError(f"{entry.name} must be finite and of shape {entry.metadata['shape']}; got {array.shape}")
    if kind is Scorer and not (arrays["low"] < arrays["high"]).all():
        raise ValueError("low must be less than high")
    return kind(**arrays)
