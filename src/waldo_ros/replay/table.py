"""The pose table: a row for each instance in each frame, and a row with no object for a frame that has none."""

from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from waldo_ros.errors import InputError, first_line
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.transforms import make_transform
from waldo_ros.io.tables import parse_float, parse_integer, read_rows
from waldo_ros.streams.transforms import flatten_poses
from waldo_ros.text_files import REPLACEMENT_CHARACTER
from waldo_ros.tracking.results import TrackingResult

_POSE_COLUMNS = ("x", "y", "z", "qx", "qy", "qz", "qw")
COLUMNS = ("frame", "stamp", "frame_id", "object", "id", "state", *_POSE_COLUMNS, "confidence", "visible_fraction")
_FORMULA_STARTS = tuple("=+-@\t\r'")  # a spreadsheet would run such text, unless an apostrophe comes first


class Row(NamedTuple):
    object: str
    pose: Array


def format_rows(frame_index: int, result: TrackingResult) -> Iterator[list[Any]]:
    """A lost instance has no pose here, so that a stale pose cannot be taken for a fresh one."""
    stamped = result.stamped_frame
    start = [frame_index, f"{Decimal(stamped.nanoseconds).scaleb(-9):f}", _escape_formula(stamped.world_frame_id)]
    poses = flatten_poses([instance.world_from_object for instance in result.objects])
    for instance, pose in zip(result.objects, poses, strict=True):
        numbers = [
            *(f"{value:.6f}" for value in pose),
            f"{instance.confidence:.3f}",
            f"{instance.visible_fraction:.3f}",
        ]
        yield [*start, _escape_formula(instance.object), instance.id, "tracked", *numbers]
    for instance in result.lost:
        yield [*start, _escape_formula(instance.object), instance.id, instance.state.name.lower(), *[""] * 9]
    if not (result.objects or result.lost):
        yield [*start, *[""] * 12]


def read_table(path: Path) -> dict[int, list[Row]]:
    """Return the tracked instances of each frame that is listed."""
    table: dict[int, list[Row]] = defaultdict(list)
    for line, cells in read_rows(path, ("frame", "object", *_POSE_COLUMNS), ["state"]):
        try:
            expected, name = table[parse_integer(cells["frame"])], cells["object"].strip()
            if REPLACEMENT_CHARACTER in name:
                raise ValueError("its object's name is not UTF-8: save the table as that")
            if name and cells["state"].strip().lower() not in ("hidden", "gone"):
                pose = np.array([parse_float(cells[column]) for column in _POSE_COLUMNS])
                if not np.isfinite(pose).all():
                    raise ValueError("its pose is not finite")
                expected.append(
                    Row(name.removeprefix("'"), make_transform(Rotation.from_quat(pose[3:]).as_matrix(), pose[:3]))
                )
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {first_line(error)}") from error
    if not table:
        raise InputError(f"{path} has no rows, so it could never fail")
    return dict(table)


def _escape_formula(text: str) -> str:
    return "'" * text.startswith(_FORMULA_STARTS) + text
