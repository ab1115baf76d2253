"""Training pairs: a crop of a generated scene, and the object in it. They are cached in shards, each from a seed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from safetensors.torch import load_file, save

from waldo_ros.features.backbone import Backbone, sample_features
from waldo_ros.features.pretrained import get_fast_dtype
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.frame import Frame
from waldo_ros.geometry.mesh import Mesh
from waldo_ros.geometry.transforms import transform_points
from waldo_ros.kernels.crops import find_crop_windows, render_crops, sample_region_points
from waldo_ros.kernels.launch import to_tensor
from waldo_ros.kernels.preprocessing import compute_normals
from waldo_ros.kernels.rasterize import rasterize
from waldo_ros.matching.clouds import Points
from waldo_ros.matching.network import FeatureHead
from waldo_ros.objects.onboarding import average_features, split_templates
from waldo_ros.objects.surface import sample_surface
from waldo_ros.objects.symmetry_search import find_symmetries
from waldo_ros.objects.templates import TEMPLATE_SIZE, VIEW_COUNT, compute_template_poses, render_template
from waldo_ros.storage import write_atomically
from waldo_ros.synthetic.mesh_sets import generate_variant
from waldo_ros.synthetic.scenes import RenderedInstance, generate_scene
from waldo_ros.training.augmentation import augment_color, augment_depth, augment_mask, warp_crop

MODEL_POINTS, REGION_POINTS = 1024, 512
_CROP_SIZES = (112, 112, 112, 168, 224)
_OBJECTS_PER_SCENE, _CROPS_PER_INSTANCE = 12, 2
_PARTIAL_VIEW_COUNT_RANGE = (6, 28)
_MIN_PIXELS = 60
_QUANTIZATION_SCALE = 6.4  # the backbone's normalized features are within ±20, so they fit int8


class TrainingPair(NamedTuple):
    """An observed crop and its object's model. Lengths are in meters."""

    patches: torch.Tensor  # (rows, columns, backbone width) int8
    region: torch.Tensor  # (REGION_POINTS, 8): position, normal, and coordinates in the crop
    camera_from_object: torch.Tensor
    occluded: torch.Tensor  # for each model point
    model: torch.Tensor  # (MODEL_POINTS, 6): position and normal
    model_features: torch.Tensor  # int8
    symmetries: torch.Tensor


def write_shard(
    path: Path,
    files: Sequence[Path],
    backbone: Backbone,
    object_count: int,
    scene_count: int,
    augment: bool,
    seed: list[int],
) -> None:
    rng = np.random.default_rng(seed)
    tensors: dict[str, Array] = {}
    meshes = [generate_variant(files, rng) for _ in range(object_count)]
    for k, mesh in enumerate(meshes):
        tensors |= {f"{name}.{k}": array for name, array in _compute_model_arrays(mesh, backbone, augment, rng).items()}
    object_indices: list[int] = []
    for _ in range(scene_count):
        order = rng.permutation(object_count)[:_OBJECTS_PER_SCENE]
        size = ((640, 480), (800, 600))[rng.integers(2)]
        scene_meshes = [meshes[k] for k in order]
        scene = generate_scene(
            scene_meshes, [], rng, size=size, occluders=int(rng.integers(2)), roughness=rng.uniform(0.2, 1.3)
        )
        by_size = defaultdict(list)
        for k, target in zip(order, scene.targets, strict=True):
            if target.visible_fraction < 0.1:
                continue
            occluded = _compute_occlusion_labels(tensors[f"model.{k}"], meshes[k], target, scene.frame)
            for crop, region in _sample_crops(scene.frame, target, augment, rng):
                by_size[len(crop)].append((len(object_indices), crop))
                for name, array in [("region", region), ("pose", target.camera_from_object), ("hidden", occluded)]:
                    tensors[f"{name}.{len(object_indices)}"] = array.astype(bool if name == "hidden" else np.float32)
                object_indices.append(k)
        for batch in by_size.values():
            grids = (
                backbone.compute_patch_features(torch.from_numpy(np.stack([crop for _, crop in batch]))).cpu().numpy()
            )
            tensors |= {
                f"patches.{index}": _quantize_features(grid) for (index, _), grid in zip(batch, grids, strict=True)
            }
    tensors["owners"] = np.array(object_indices, int)
    write_atomically(
        path, save({name: torch.from_numpy(np.array(array, order="C")) for name, array in tensors.items()})
    )


def read_shard(path: Path) -> list[TrainingPair]:
    """Return the pairs at `path`. The file is memory-mapped, so a cache may be larger than memory."""
    stored = load_file(path)
    return [
        TrainingPair(
            *(stored[f"{name}.{index}"] for name in ("patches", "region", "pose", "hidden")),
            *(stored[f"{name}.{object_index}"] for name in ("model", "features", "symmetries")),
        )
        for index, object_index in enumerate(stored["owners"].tolist())
    ]


def dequantize_features(stored: torch.Tensor) -> torch.Tensor:
    return stored.to(get_fast_dtype(stored.device)) / _QUANTIZATION_SCALE


def compute_observed_clouds(pairs: Sequence[TrainingPair], head: FeatureHead) -> Points:
    patches = [pair.patches.flatten(0, 1) for pair in pairs]
    projected = head(dequantize_features(torch.cat(patches).to(head.mean.device))).split(
        [len(pair_patches) for pair_patches in patches]
    )
    clouds = []
    for pair, grid in zip(pairs, projected, strict=True):
        region = pair.region.to(grid)
        features = sample_features(grid.unflatten(0, (1, *pair.patches.shape[:2])), region[None, :, 6:])[0]
        clouds.append(Points(region[:, :3], region[:, 3:6], features))
    return Points.stack(clouds)


def stack_model_clouds(pairs: Sequence[TrainingPair], device: torch.device) -> Points:
    """Return the models' clouds, with their features as stored."""
    clouds = Points.stack([Points(pair.model[:, :3], pair.model[:, 3:], pair.model_features) for pair in pairs])
    return Points(*(column.to(device) for column in clouds))


def _quantize_features(features: Array) -> Array:
    return np.rint(features.astype(np.float32) * _QUANTIZATION_SCALE).astype(np.int8)


def _compute_model_arrays(mesh: Mesh, backbone: Backbone, partial: bool, rng: np.random.Generator) -> dict[str, Array]:
    view_count = round(np.exp(rng.uniform(*np.log(_PARTIAL_VIEW_COUNT_RANGE)))) if partial else VIEW_COUNT
    poses = rng.permutation(compute_template_poses(mesh))[:view_count]
    templates = [render_template(mesh, pose, mesh.is_textured) for pose in poses]
    surface, _ = sample_surface(templates, mesh.diameter)
    indices = np.resize(np.arange(len(surface.points)), MODEL_POINTS)
    points, normals = surface.points[indices], surface.normals[indices]
    grids = map(backbone.compute_patch_features, split_templates(templates, TEMPLATE_SIZE))
    return {
        "model": np.hstack([points, normals]).astype(np.float32),
        "features": _quantize_features(average_features(templates, grids, points, normals, mesh)),
        "symmetries": find_symmetries(surface).sample_transforms(24).astype(np.float32),
    }


def _compute_occlusion_labels(model: Array, mesh: Mesh, target: RenderedInstance, frame: Frame) -> Array:
    pose, (height, width) = target.camera_from_object, frame.depth.shape
    depth, _ = rasterize(mesh.vertices, mesh.faces, pose, frame.camera.intrinsics, height, width)
    points, normals = transform_points(pose, model[:, :3]), model[:, 3:] @ pose[:3, :3].T
    pixels = np.rint(frame.camera.project(points)).astype(int)
    u, v = np.clip(pixels, 0, (width - 1, height - 1)).T
    in_view = (pixels == np.stack([u, v], axis=1)).all(axis=1) & target.mask[v, u]
    return ~(in_view & (points[:, 2] - depth[v, u] < 0.03 * mesh.diameter) & (np.sum(points * normals, axis=1) < 0))


def _sample_crops(
    frame: Frame, target: RenderedInstance, augment: bool, rng: np.random.Generator
) -> Iterator[tuple[Array, Array]]:
    """Yield crops of `target`, each with its (REGION_POINTS, 8) region points."""
    left, top, width, height = cv2.boundingRect(target.mask.view(np.uint8))
    margin = max(width, height) // 6 + 6
    left, top = max(left - margin, 0), max(top - margin, 0)
    window, camera = (
        np.s_[top : top + height + 2 * margin, left : left + width + 2 * margin],
        frame.camera.cropped(left, top),
    )
    for size in rng.choice(_CROP_SIZES, _CROPS_PER_INSTANCE if augment else 1):
        rgb, depth, mask = frame.rgb[window], frame.depth[window].copy(), target.mask[window].astype(np.uint8)
        if augment:
            rgb, depth, mask = augment_color(rgb, rng), augment_depth(depth, mask, rng), augment_mask(mask, rng)
        image, masks, depth_image = to_tensor(rgb, np.uint8), to_tensor(mask[None], bool), to_tensor(depth, np.float32)
        crop_window, normals = find_crop_windows(masks, image), compute_normals(depth_image, camera.intrinsics)
        points = sample_region_points(masks, crop_window, depth_image, normals, camera.intrinsics, REGION_POINTS)
        if points.counts < _MIN_PIXELS:
            continue
        crop, crop_positions = (
            render_crops(masks, image, crop_window, int(size))[0].numpy(),
            points.crop_positions[0].numpy(),
        )
        if augment:
            crop, crop_positions = warp_crop(crop, crop_positions, rng)
        yield crop, np.hstack([points.positions[0], points.normals[0], crop_positions])
