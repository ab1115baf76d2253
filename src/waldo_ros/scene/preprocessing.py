"""From a frame to a scene."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch
from torch.nn import functional

from waldo_ros.batching import GraphedFunction, Tensors, get_constant
from waldo_ros.config import Config
from waldo_ros.features.backbone import Backbone
from waldo_ros.features.dinov2 import PATCH_SIZE
from waldo_ros.features.whitening import Whitening
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.camera import Intrinsics
from waldo_ros.geometry.frame import Frame
from waldo_ros.kernels.cloud import sample_voxel_clouds
from waldo_ros.kernels.launch import pack_struct, to_tensor
from waldo_ros.kernels.plane import fit_largest_plane
from waldo_ros.kernels.preprocessing import build_blur_levels, compute_normals, count_values
from waldo_ros.kernels.projection import BLUR_SIGMAS
from waldo_ros.kernels.reference_points import CloudData
from waldo_ros.kernels.segmentation import segment_color_patches, segment_convex_surfaces, write_labels
from waldo_ros.kernels.sift import Keypoints, detect_keypoints
from waldo_ros.kernels.similarity import PALETTE_SIZE, quantize_colors
from waldo_ros.kernels.structs import SceneData
from waldo_ros.objects.library import ObjectLibrary
from waldo_ros.scene.scene import FrameFeatures, Palette, Scene
from waldo_ros.scene.sensor import measure_noise_scale

MAX_KEYPOINTS = 4000
MIN_DEPTH_PIXELS = 100
_MIN_KEYPOINT_IMAGE_SIDE = 16


def preprocess_frame(
    frame: Frame, library: ObjectLibrary, object_indices: Sequence[int], backbone: Backbone, config: Config
) -> Scene:
    """Prepare `frame` for a search of the given objects. It must have at least MIN_DEPTH_PIXELS measurements."""
    device, intrinsics = library.device, frame.camera.intrinsics
    rgb, depth = to_tensor(frame.rgb, np.uint8, device), to_tensor(frame.depth, np.float32, device)
    grid_shape, noise_scale = _get_feature_grid_shape(frame, config.max_patches), measure_noise_scale(frame.depth)
    mask_labels = _label_masks(frame, max(library.models[index].diameter for index in object_indices))
    normals, images, labels, label_sizes, plane, on_plane, *palette = _compute_maps(
        rgb,
        depth,
        to_tensor(mask_labels, np.int32, device),
        intrinsics=intrinsics,
        noise_scale=noise_scale,
        grid_shape=grid_shape,
    )
    maps = {"normals": normals, "images": images, "labels": labels, "label_sizes": label_sizes, "plane": plane}
    maps |= {"depth": depth, "on_plane": on_plane}
    data = pack_struct(
        SceneData, intrinsics=intrinsics, noise_scale=noise_scale, shape_only=int(frame.shape_only), **maps
    )
    has_keypoints = any(len(library.models[index].keypoints.sizes) for index in object_indices)
    keypoints = Keypoints(
        *_detect_frame_keypoints(rgb, depth, normals, intrinsics=intrinsics, zoom=config.keypoint_zoom)
        if config.keypoint_seeds and has_keypoints and not frame.shape_only
        else [depth[0, :0]] * len(Keypoints._fields)
    )
    image = cv2.resize(
        frame.rgb, (grid_shape[1] * PATCH_SIZE, grid_shape[0] * PATCH_SIZE), interpolation=cv2.INTER_AREA
    )
    patches = backbone.compute_frame_features(torch.from_numpy(image)).flatten(0, 1)
    clouds = _sample_clouds(frame, data, library, object_indices)
    whitening = Whitening(patches)
    sizes = keypoints.sizes.cpu().numpy()
    keypoints = Keypoints(*(column[: np.count_nonzero(sizes)] for column in keypoints))
    features = FrameFeatures(whitening, whitening.project(patches))
    scene = Scene(
        frame,
        data,
        rgb,
        depth,
        normals,
        labels,
        label_sizes.shape[1],
        on_plane,
        Palette(*palette),
        features,
        keypoints,
        sizes[sizes > 0],
        clouds,
    )
    _bind_masks(scene, library)
    return scene


@GraphedFunction
def _compute_maps(
    rgb: torch.Tensor,
    depth: torch.Tensor,
    mask_labels: torch.Tensor,
    *,
    intrinsics: Intrinsics,
    noise_scale: float,
    grid_shape: tuple[int, int],
) -> Tensors:
    normals = compute_normals(depth, intrinsics, noise_scale)
    images = build_blur_levels(rgb.float().div_(255), len(BLUR_SIGMAS))
    data = pack_struct(
        SceneData, intrinsics=intrinsics, noise_scale=noise_scale, depth=depth, normals=normals, images=images
    )
    segments = segment_convex_surfaces(data, (mask_labels.shape[0], mask_labels.shape[1]), depth.device)
    segments = torch.where(mask_labels > 0, mask_labels, segments)
    patches, plane = segment_color_patches(data, segments), fit_largest_plane(data, depth.device)
    label_sizes = 4 * torch.stack([count_values(part, part.numel() + 1) for part in (segments, patches)])
    color_bins, palette_rows, *palette = quantize_colors(images[1])
    labels, on_plane = write_labels(
        data, segments, patches, color_bins, palette_rows, (PALETTE_SIZE, *grid_shape), plane
    )
    return normals, images, labels, label_sizes, plane, on_plane, *palette


@GraphedFunction
def _detect_frame_keypoints(
    rgb: torch.Tensor, depth: torch.Tensor, normals: torch.Tensor, *, intrinsics: Intrinsics, zoom: float
) -> Tensors:
    gray = rgb.float() @ get_constant((0.299 / 255, 0.587 / 255, 0.114 / 255), rgb.device)
    if zoom < 1 and zoom * min(gray.shape) >= _MIN_KEYPOINT_IMAGE_SIDE:
        gray = functional.interpolate(gray[None, None], scale_factor=zoom, mode="bilinear", antialias=True)[0, 0]
    return detect_keypoints(gray, depth, normals, intrinsics, MAX_KEYPOINTS)


def _get_feature_grid_shape(frame: Frame, max_patches: int) -> tuple[int, int]:
    height, width = frame.depth.shape
    zoom = min(np.sqrt(max_patches / (height * width)), 2 / PATCH_SIZE)
    return max(int(height * zoom), 2), max(int(width * zoom), 2)


def _label_masks(frame: Frame, max_diameter: float) -> Array:
    """Return half-resolution segment labels for the frame's masks, and 0 elsewhere.

    A box, or a mask larger than any object's silhouette, only bounds the search, so its depth segments are kept.
    """
    depth, camera = frame.depth[::2, ::2], frame.camera
    labels = np.zeros(depth.shape, np.int32)
    for mask in frame.masks or ():
        pixels = np.flatnonzero(mask.pixels[::2, ::2])
        area = 4 * np.square(depth.flat[pixels]).sum() / (camera.fx * camera.fy)  # square meters
        if area < max_diameter**2 and not mask.is_box:
            labels.ravel()[pixels] = pixels[-1:] + 1  # computed segments are labeled by their first pixel
    return labels


def _bind_masks(scene: Scene, library: ObjectLibrary) -> None:
    """Layer 0 serves the objects that no mask names, and each named object has a layer of its own."""
    frame, layers = scene.frame, np.zeros(len(library.names), np.int32)
    names = list(dict.fromkeys(mask.object for mask in frame.masks or () if mask.object))
    layers[[library.indices[name] for name in names]] = np.arange(1, len(names) + 1)
    scene.bind(mask_layers=to_tensor(layers, np.int32, scene.device))
    if frame.masks is None and frame.ignored is None:
        return
    allowed = np.full((1 + len(names), *frame.depth.shape), frame.masks is None)
    for mask in frame.masks or ():
        allowed[names.index(mask.object) + 1 if mask.object else 0] |= mask.pixels != 0
    allowed[1:] |= allowed[0]
    if frame.ignored is not None:
        allowed &= ~frame.ignored
    scene.bind(allowed=to_tensor(allowed, np.uint8, scene.device))


def _sample_clouds(frame: Frame, data: Any, library: ObjectLibrary, object_indices: Sequence[int]) -> Any:
    specifications, indices = np.unique(library.cloud_specifications[object_indices], axis=0, return_inverse=True)
    (voxel_sizes, edge_flags), cloud_indices = specifications.T, np.zeros(len(library.models))
    cloud_indices[object_indices] = indices.ravel()
    measured = frame.depth.ravel()[::61]
    typical_depth = np.median(measured[measured > 0]) if measured.any() else frame.depth.max()
    stride = int(np.clip(voxel_sizes[0] * frame.camera.fx / typical_depth / 3, 2, 6))
    inputs = to_tensor(voxel_sizes, np.float32, library.device), to_tensor(edge_flags, np.int32, library.device)
    clouds = sample_voxel_clouds(data, frame.depth.shape, stride, *inputs)
    return pack_struct(CloudData, cloud_indices=to_tensor(cloud_indices, np.int32, library.device), **clouds._asdict())
