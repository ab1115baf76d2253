"""Detections and their grasps as JSON, and the grasps that a user lists."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from waldo_ros.detection import Detection
from waldo_ros.errors import InputError, first_line
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.transforms import validate_transform
from waldo_ros.text_files import read_yaml

_GRASP_KEYS = "camera_from_gripper", "score", "index"


def write_poses(
    path: Path, detections: Sequence[Detection], grasps: Mapping[Detection, Sequence[tuple[Array, float, int]]]
) -> None:
    entries = [asdict(detection) for detection in detections]
    for entry, detection in zip(entries, detections, strict=True):
        if detection in grasps:
            entry["grasps"] = [dict(zip(_GRASP_KEYS, grasp, strict=True)) for grasp in grasps[detection]]
    path.write_text(json.dumps(entries, indent=2, default=lambda array: array.tolist()) + "\n")


def read_grasps(path: Path) -> dict[str, list[Array]]:
    """Return each object's (4, 4) `object_from_gripper` poses, by its name."""
    try:
        lists = read_yaml(path).items()
        return {name: [validate_transform(pose, f"a grasp of {name!r}") for pose in poses] for name, poses in lists}
    except (InputError, OSError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path} must map object names to lists of 4x4 matrices: {first_line(error)}") from error


def is_pose_file(path: Path) -> bool:
    """Return whether `write_poses` wrote the file at `path`."""
    try:
        entries = json.loads(path.read_bytes())
        return isinstance(entries, list) and all({"camera_from_object", "hypotheses"} <= {*entry} for entry in entries)
    except (OSError, ValueError, TypeError):
        return False
