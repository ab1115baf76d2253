"""Generated data sets in BOP layout."""

import json
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image
from rich.console import Console
from rich.progress import track

from waldo_ros.errors import InputError
from waldo_ros.evaluation.average_precision import MIN_VISIBLE_FRACTION
from waldo_ros.geometry.frame import MIN_MEDIAN_DEPTH
from waldo_ros.geometry.mesh import Mesh
from waldo_ros.geometry.transforms import (
    make_look_at_poses,
    make_rotation_about,
    make_translation,
    sample_sphere_directions,
)
from waldo_ros.io.bop import get_model_path, read_json
from waldo_ros.io.mesh_export import write_ply
from waldo_ros.io.mesh_files import read_mesh
from waldo_ros.objects.surface import sample_surface
from waldo_ros.objects.symmetry_search import find_symmetries
from waldo_ros.objects.templates import compute_template_poses, render_template
from waldo_ros.synthetic.depth_cameras import CameraType
from waldo_ros.synthetic.mesh_sets import (
    list_mesh_files,
    read_mesh_any_units,
    resize_to_graspable,
    simulate_plain_scan,
    split_by_family,
)
from waldo_ros.synthetic.scenes import VIEWS_PER_ARRANGEMENT, GeneratedScene, Layout, generate_scene
from waldo_ros.synthetic.shapes import SHAPE_GENERATORS
from waldo_ros.synthetic.texture_atlas import merge_textures
from waldo_ros.synthetic.texture_variants import create_texture_variant, make_texture_symmetric

if TYPE_CHECKING:
    from waldo_ros.synthetic.settled_datasets import SettledDataset

GENERATED_FRACTION = 0.35
OBJECTS_PER_FRAME = 9
_IMAGE_SIZES = (640, 480), (960, 540)
_DEPTH_UNIT, _SCANNER_DEPTH_UNIT = 0.25, 0.05  # mm


class DatasetConfig(NamedTuple):
    mesh_directory: Path | None
    object_count: int
    image_count: int
    seed: int
    layout: Layout = "any"
    mixed: bool = True  # add generated shapes and clutter, and resize and recolor the directory's meshes
    held_out: bool = False  # only the directory's meshes that `waldo train` holds out
    camera_types: tuple[CameraType, ...] = ()  # if any: settled parts of all sizes, whatever `layout` and `mixed`


class _DatasetObject(NamedTuple):
    mesh: Mesh
    symmetries: dict[str, Any] | None = None  # from models_info.json, if the directory has one
    packaging: bool = False  # generated and textured


def write_dataset(root: Path, config: DatasetConfig) -> None:
    if root.exists() and any(root.iterdir()):
        raise InputError(f"{root} is not empty: name a new directory")
    if config.camera_types:
        settled = _create_settled_dataset(config)
        objects = [_DatasetObject(entry.model) for entry in settled.objects]
    else:
        objects = [entry._replace(mesh=merge_textures(entry.mesh)) for entry in _sample_objects(config)]
    meshes, listed_symmetries, _ = zip(*objects, strict=True)
    scene_directory = root / "test" / "000001"
    for directory in (root / "models", *(scene_directory / name for name in ("rgb", "depth", "mask_visib"))):
        directory.mkdir(parents=True)

    def write_model(k: int) -> dict[str, Any]:
        write_ply(get_model_path(root / "models", k + 1), meshes[k])
        return {"diameter": meshes[k].diameter * 1000} | (
            _detect_symmetries(meshes[k]) if listed_symmetries[k] is None else listed_symmetries[k]
        )

    def generate_image(image_id: int) -> dict[str, Any]:
        rng = np.random.default_rng([config.seed, image_id])
        if config.camera_types:
            return _write_image(scene_directory, image_id, *settled.generate_scene(image_id, rng))
        while True:
            object_ids, scene = _sample_scene(objects, config, rng)
            # An occluder at the lens can fill the image, and readers would reject that depth as wrongly scaled.
            if np.median(scene.frame.depth[scene.frame.depth > 0]) > 2 * MIN_MEDIAN_DEPTH:
                return _write_image(scene_directory, image_id, object_ids, scene, {})

    with ThreadPoolExecutor(2) as executor:
        infos = dict(enumerate(executor.map(write_model, range(len(meshes))), start=1))
        # The views of one arrangement go to one thread, so that it is settled once.
        batches = np.split(
            np.arange(config.image_count), range(VIEWS_PER_ARRANGEMENT, config.image_count, VIEWS_PER_ARRANGEMENT)
        )
        results = executor.map(lambda batch: [*map(generate_image, batch.tolist())], batches)
        records = [*chain.from_iterable(track(results, "Generating", len(batches), console=Console(stderr=True)))]
    (root / "models" / "models_info.json").write_text(json.dumps(infos))
    for table in ("camera", "gt", "gt_info"):
        (scene_directory / f"scene_{table}.json").write_text(
            json.dumps({k: record[table] for k, record in enumerate(records)})
        )
    (root / "test_targets_bop19.json").write_text(
        json.dumps([target for record in records for target in record["targets"]])
    )


def _sample_files(config: DatasetConfig, rng: np.random.Generator) -> list[Path]:
    files = list_mesh_files(config.mesh_directory) if config.mesh_directory else []
    files = split_by_family(files)[1] if files and config.held_out else files
    return [files[k] for k in rng.permutation(len(files))[: config.object_count]]


def _create_settled_dataset(config: DatasetConfig) -> "SettledDataset":
    try:
        from waldo_ros.synthetic.settled_datasets import SettledDataset
    except ModuleNotFoundError as error:
        raise InputError(f"settled scenes need {error.name}: install waldo_ros[training]") from error
    files = _sample_files(config, np.random.default_rng(config.seed))
    return SettledDataset(files, config.object_count, config.camera_types, config.seed)


def _sample_objects(config: DatasetConfig) -> list[_DatasetObject]:
    rng = np.random.default_rng(config.seed)
    sampled_files = _sample_files(config, rng)
    if sampled_files and not config.mixed:
        return [_DatasetObject(*_read_listed_model(path)) for path in sampled_files]
    meshes = [
        resize_to_graspable(read_mesh_any_units(path), rng)
        for path in sampled_files[: round(config.object_count * (1 - GENERATED_FRACTION))]
    ]
    shapes = [SHAPE_GENERATORS[k % len(SHAPE_GENERATORS)](rng) for k in range(config.object_count - len(meshes))]
    packages = [make_texture_symmetric(mesh, rng) if rng.random() < 0.6 else mesh for mesh in shapes if mesh.textures]
    meshes += [mesh for mesh in shapes if not mesh.textures]
    meshes = [mesh if mesh.is_textured or rng.random() < 0.6 else simulate_plain_scan(mesh, rng) for mesh in meshes]
    return [*map(_DatasetObject, meshes), *(_DatasetObject(mesh, packaging=True) for mesh in packages)]


def _read_listed_model(path: Path) -> tuple[Mesh, dict[str, Any] | None]:
    """Return the centered mesh at `path`, and its symmetries from models_info.json (if any) about that center."""
    info_path = path.with_name("models_info.json")
    info = read_json(info_path).get(path.stem.removeprefix("obj_").lstrip("0")) if info_path.exists() else None
    mesh, center = read_mesh(path, "auto" if info is None else "mm")
    if info is None:
        return mesh, None
    discrete = np.reshape(info.get("symmetries_discrete", []), (-1, 4, 4))
    return mesh, {
        "symmetries_discrete": (make_translation(-1000 * center) @ discrete @ make_translation(1000 * center))
        .reshape(-1, 16)
        .tolist(),
        "symmetries_continuous": [
            {"axis": symmetry["axis"], "offset": (symmetry["offset"] - 1000 * center).tolist()}
            for symmetry in info.get("symmetries_continuous", [])
        ],
    }


def _detect_symmetries(mesh: Mesh) -> dict[str, Any]:
    templates = [render_template(mesh, pose, mesh.is_textured) for pose in compute_template_poses(mesh)]
    symmetries = find_symmetries(sample_surface(templates, mesh.diameter)[0])
    # BOP's format cannot express spherical symmetry, so it is listed as one continuous axis at many tilts.
    tilts = make_rotation_about(make_look_at_poses(sample_sphere_directions(200), 1)[:, :3, :3], symmetries.pivot)
    discrete = tilts if len(symmetries.axes) > 1 else symmetries.turns[1:]
    discrete[:, :3, 3] *= 1000
    return {
        "symmetries_discrete": discrete.reshape(-1, 16).tolist(),
        "symmetries_continuous": [
            {"axis": axis.tolist(), "offset": (1000 * symmetries.pivot).tolist()} for axis in symmetries.axes[-1:]
        ],
    }


def _sample_scene(
    objects: Sequence[_DatasetObject], config: DatasetConfig, rng: np.random.Generator
) -> tuple[list[int], GeneratedScene]:
    meshes = [dataset_object.mesh for dataset_object in objects]
    order = rng.permutation(len(meshes))
    distinct_count = min(OBJECTS_PER_FRAME, max(len(meshes) - 1, 1))
    target_indices = [*order[:distinct_count], *rng.choice(order[: min(distinct_count, 2)], rng.integers(0, 4))]
    # Clutter has no ground truth, so it must not be a data set object. Much of it has the targets' shapes.
    clutter = [
        SHAPE_GENERATORS[rng.integers(len(SHAPE_GENERATORS))](rng) for _ in range(rng.integers(2, 7) * config.mixed)
    ]
    clutter += [
        create_texture_variant(meshes[k], rng)
        for k in target_indices
        if objects[k].packaging and config.mixed and rng.random() < 0.4
    ]
    scene = generate_scene(
        [meshes[k] for k in target_indices],
        clutter,
        rng,
        size=_IMAGE_SIZES[rng.integers(len(_IMAGE_SIZES))],
        layout=config.layout,
        occluders=int(rng.integers(len(target_indices) // 6, len(target_indices) // 3 + 1)),
        roughness=rng.uniform(0.2, 1.3),
    )
    return [int(k) + 1 for k in target_indices], scene


def _write_image(
    directory: Path, image_id: int, object_ids: list[int], scene: GeneratedScene, metadata: dict[str, Any]
) -> dict[str, Any]:
    frame, depth_unit = scene.frame, _SCANNER_DEPTH_UNIT if metadata.get("camera_type") == "scanner" else _DEPTH_UNIT
    Image.fromarray(frame.rgb).save(directory / "rgb" / f"{image_id:06d}.png", compress_level=1)
    steps = np.rint(frame.depth * 1000 / depth_unit)
    depth = np.where(steps < 1 << 16, steps, 0).astype(np.uint16)
    Image.fromarray(depth).save(directory / "depth" / f"{image_id:06d}.png", compress_level=1)
    for index, target in enumerate(scene.targets):
        Image.fromarray(target.mask * np.uint8(255)).save(directory / "mask_visib" / f"{image_id:06d}_{index:06d}.png")
    instances = list(zip(object_ids, scene.targets, strict=True))
    counts = Counter(object_id for object_id, target in instances if target.visible_fraction >= MIN_VISIBLE_FRACTION)
    return {
        "camera": {
            "cam_K": frame.camera.matrix.ravel().tolist(),
            "depth_scale": depth_unit,
            **metadata,
        },
        "gt": [
            {
                "obj_id": object_id,
                "cam_R_m2c": pose[:3, :3].ravel().tolist(),
                "cam_t_m2c": (pose[:3, 3] * 1000).tolist(),
            }
            for object_id, (pose, *_) in instances
        ],
        "gt_info": [
            {"visib_fract": float(target.visible_fraction), "bbox_obj": target.box} for target in scene.targets
        ],
        "targets": [
            {"scene_id": 1, "im_id": image_id, "obj_id": k, "inst_count": n} for k, n in sorted(counts.items())
        ],
    }
