"""Data sets in BOP layout, and BOP's results table. Files are in millimeters; returned values are in meters."""

import csv
import json
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image

from waldo_ros.errors import InputError, first_line
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.camera import Camera
from waldo_ros.geometry.frame import Frame, Mask
from waldo_ros.geometry.transforms import make_transform
from waldo_ros.io.images import read_color, read_depth, read_mask
from waldo_ros.io.tables import parse_float, parse_integer, read_rows

COLUMNS = ("scene_id", "im_id", "obj_id", "score", "R", "t", "time")


class GroundTruth(NamedTuple):
    object_id: int
    camera_from_object: Array
    visible_fraction: float


class Result(NamedTuple):
    scene: int
    image: int
    object_id: int
    score: float
    camera_from_object: Array
    seconds: float


@dataclass(frozen=True, eq=False)
class Scene:
    directory: Path

    @cached_property
    def cameras(self) -> Any:
        return read_json(self.directory / "scene_camera.json")

    @cached_property
    def poses(self) -> Any:
        return read_json(self.directory / "scene_gt.json")

    @cached_property
    def visibility(self) -> Any:
        return read_json(self.directory / "scene_gt_info.json")

    @cached_property
    def images(self) -> dict[tuple[str, str], list[Path]]:
        """The image paths, by subdirectory name and file stem."""
        paths = defaultdict(list)
        for path in sorted([*self.directory.glob("rgb/*"), *self.directory.glob("depth/*")]):
            paths[path.parent.name, path.stem].append(path)
        return paths


@dataclass(frozen=True, eq=False)
class Image:
    source: Scene
    scene: int
    id: int
    counts: dict[int, int]  # target count by object id

    @property
    def metadata(self) -> dict[str, Any]:
        """Its entry of scene_camera.json, to which `waldo synth --camera` adds `camera_type` and `twin_count`."""
        return dict(self._get_entry(self.source.cameras))

    @property
    def camera(self) -> Camera:
        return Camera.from_matrix(self._get_entry(self.source.cameras)["cam_K"])

    @property
    def seconds(self) -> float:
        """The timestamp. If none is recorded, the image id is taken as a frame index at 30 Hz."""
        return float(self._get_entry(self.source.cameras).get("timestamp_ns", self.id * 1e9 / 30)) / 1e9

    @property
    def size(self) -> tuple[int, int]:
        """Width and height. A data set without images (for scoring only) has them in camera.json."""
        for path in self._get_image_paths("rgb") + self._get_image_paths("depth"):
            with PIL.Image.open(path) as image:
                return image.size
        camera = read_json(self.source.directory.parents[1] / "camera.json")
        return camera["width"], camera["height"]

    @property
    def has_depth(self) -> bool:
        return any(self._get_image_paths("depth"))

    def read_color(self) -> Array:
        for path in self._get_image_paths("rgb"):
            return read_color(path)
        raise InputError(f"image {self.id} of {self.source.directory} has no file in rgb/")

    def read_depth(self) -> Array | None:
        for path in self._get_image_paths("depth"):
            return read_depth(path, self._get_entry(self.source.cameras).get("depth_scale", 1) / 1000)
        return None

    def read_frame(self, *, true_masks: bool = False) -> Frame:
        """Read the frame. If `true_masks`, attach the ground-truth masks, with object ids as names."""
        if (depth := self.read_depth()) is None:
            raise InputError(f"image {self.id} of {self.source.directory} has no file in depth/")
        masks = None
        if true_masks:
            masks = [
                Mask(self.read_true_mask(index), str(instance["obj_id"]))
                for index, instance in enumerate(self._get_entry(self.source.poses))
                if instance["obj_id"] in self.counts
            ]
        return Frame(self.read_color(), depth, self.camera, masks)

    def read_true_mask(self, index: int) -> Array:
        """Read the visible pixels of the ground truth with this `index`."""
        return read_mask(self.source.directory / "mask_visib" / f"{self.id:06d}_{index:06d}.png")

    def get_ground_truths(self) -> list[GroundTruth]:
        return [
            GroundTruth(
                instance["obj_id"], parse_bop_pose(instance["cam_R_m2c"], instance["cam_t_m2c"]), info["visib_fract"]
            )
            for instance, info in zip(
                self._get_entry(self.source.poses), self._get_entry(self.source.visibility), strict=True
            )
        ]

    def get_ground_truth_boxes(self) -> list[list[float]]:
        """Return the amodal box of each ground truth."""
        if not all("bbox_obj" in info for info in self._get_entry(self.source.visibility)):
            raise InputError(
                f"scene_gt_info.json of {self.source.directory} has no bbox_obj, so boxes cannot be scored"
            )
        return [info["bbox_obj"] for info in self._get_entry(self.source.visibility)]

    def _get_image_paths(self, modality: str) -> list[Path]:
        return self.source.images.get((modality, f"{self.id:06d}"), [])

    def _get_entry(self, table: Any) -> Any:
        if str(self.id) not in table:
            raise InputError(f"the JSON files of {self.source.directory} do not list image {self.id}")
        return table[str(self.id)]


def list_images(root: Path, scenes: Collection[int] = ()) -> list[Image]:
    """Return the images that have targets, in `scenes` or, if that is empty, in all scenes."""
    counts: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
    for target in read_json(root / "test_targets_bop19.json"):
        counts[target["scene_id"], target["im_id"]][target["obj_id"]] = target["inst_count"]
    split = _find_split(root, {f"{scene:06d}" for scene, _ in counts})
    sources = {scene: Scene(split / f"{scene:06d}") for scene, _ in counts}
    for scene in set(scenes) - sources.keys():
        raise InputError(f"{root} has no scene {scene}; it has {', '.join(map(str, sorted(sources)))}")
    return [Image(sources[s], s, image, counts[s, image]) for s, image in sorted(counts) if not scenes or s in scenes]


def _find_split(root: Path, scene_names: set[str]) -> Path:
    """Return test/, or else the one split with the targets' scenes, such as T-LESS's test_primesense/ or HB's val/."""
    for pattern in ("test", "test_primesense", "test*", "val*"):
        splits = sorted(path for path in root.glob(pattern) if any((path / name).is_dir() for name in scene_names))
        if len(splits) > 1:
            names = ", ".join(split.name for split in splits)
            raise InputError(f"{root} has the splits {names}: make a link named test to the one to use")
        if splits:
            return splits[0]
    return root / "test"


def get_model_path(directory: Path, object_id: int) -> Path:
    return directory / f"obj_{object_id:06d}.ply"


def list_model_files(root: Path) -> dict[str, Path]:
    """Return the mesh path of every object of the data set, by object id."""
    paths = sorted((root / "models").glob(f"obj_{'[0-9]' * 6}.ply"))
    if not paths:
        raise InputError(f"{root / 'models'} holds no meshes named like obj_000001.ply")
    return {str(int(path.stem[4:])): path for path in paths}


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from error


def parse_bop_pose(rotation: Any, translation_mm: Any) -> Array:
    return make_transform(np.array(rotation, float).reshape(3, 3), np.array(translation_mm, float).reshape(3) / 1000)


def write_results(path: Path, results: Iterable[Result]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(COLUMNS)
        for scene, image, object_id, score, pose, seconds in results:
            rotation, translation = (" ".join(map(str, part.ravel())) for part in (pose[:3, :3], pose[:3, 3] * 1000))
            writer.writerow([scene, image, object_id, score, rotation, translation, f"{seconds:.4f}"])


def read_results(path: Path) -> list[Result]:
    """Read a results table. Columns are identified by the header or, without one, by BOP's order."""
    results = []
    for line, cells in read_rows(path, COLUMNS, needs_header=False):
        try:
            scene, image, object_id = (parse_integer(cells[name]) for name in COLUMNS[:3])
            pose = parse_bop_pose(*([*map(parse_float, cells[name].strip("[] ").split())] for name in "Rt"))
            results.append(
                Result(scene, image, object_id, parse_float(cells["score"]), pose, parse_float(cells["time"]))
            )
        except ValueError as error:
            raise InputError(f"{path}, line {line}, is not {','.join(COLUMNS)}: {first_line(error)}") from error
        if not np.isfinite([*pose.flat, results[-1].score]).all():
            raise InputError(f"{path}, line {line}, has a score or pose that is not finite")
    return results
