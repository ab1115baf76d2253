"""2D detections in BOP's form of COCO results."""

import json
from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel, FiniteFloat, TypeAdapter, ValidationError

from waldo_ros.errors import InputError
from waldo_ros.io.bop import read_json


class Box(BaseModel):
    scene_id: int
    image_id: int
    category_id: int
    score: FiniteFloat
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]  # left, top, width, height
    time: float = -1


def write_boxes(path: Path, boxes: Iterable[Box]) -> None:
    path.write_text(json.dumps([box.model_dump() for box in boxes]) + "\n")


def read_boxes(path: Path) -> list[Box]:
    try:
        return TypeAdapter(list[Box]).validate_python(read_json(path))
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"])) or "the top"
        raise InputError(f"{path} is not a list of COCO detections: at {location}, {first_error['msg']}") from error
