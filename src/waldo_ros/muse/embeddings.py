"""Embeddings of masked image regions and of an object's template views."""

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from waldo_ros.features.backbone import LAYER_COUNT, Backbone
from waldo_ros.features.dinov2 import PATCH_SIZE
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.mesh import Mesh
from waldo_ros.geometry.transforms import invert_transform, normalize_vectors
from waldo_ros.kernels.crops import find_crop_windows, render_crops
from waldo_ros.kernels.launch import to_tensor
from waldo_ros.objects.templates import TEMPLATE_SIZE, compute_template_poses, render_template

_GEM_POWER = 1.5
_BATCH_SIZE = 8


class TemplateEmbeddings(NamedTuple):
    directions: Array  # from the object to each view
    embeddings: Array


def embed_regions(image_regions: Iterable[tuple[Array, Array]], backbone: Backbone) -> Array:
    """Return (N, 2, width): the class token and the GeM-pooled patches of each (image, flat indices) pair."""
    image_regions, embeddings = iter(image_regions), [np.zeros((0, 2, backbone.width // LAYER_COUNT), np.float32)]
    while batch := [_crop_region(rgb, region) for rgb, region in islice(image_regions, _BATCH_SIZE)]:
        crops, coverage = map(torch.cat, zip(*batch, strict=True))
        class_tokens, patches = backbone.compute_last_tokens(crops)
        weights = functional.normalize(coverage.to(patches), p=1)
        pooled = (weights[:, None] @ patches.clamp_min(1e-6) ** _GEM_POWER)[:, 0] ** (1 / _GEM_POWER)
        embeddings.append(torch.stack([class_tokens, pooled], dim=1).cpu().numpy())
    return np.concatenate(embeddings)


def embed_templates(mesh: Mesh, backbone: Backbone) -> TemplateEmbeddings:
    poses = compute_template_poses(mesh)
    templates = [render_template(mesh, pose, mesh.is_textured) for pose in poses]
    # A planar mesh renders no pixels when viewed edge-on.
    nonempty = [k for k, template in enumerate(templates) if template.depth.any()]
    embeddings = embed_regions(((templates[k].rgb, np.flatnonzero(templates[k].depth)) for k in nonempty), backbone)
    return TemplateEmbeddings(normalize_vectors(invert_transform(poses[nonempty])[:, :3, 3]), embeddings)


def _crop_region(rgb: Array, region: Array) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the (1, side, side, 3) crop of the flat indices `region`, and its (1, patches) coverage of each patch."""
    image, mask = to_tensor(rgb, np.uint8), torch.zeros(1, *rgb.shape[:2], dtype=torch.bool)
    mask.view(-1)[region] = True
    window = find_crop_windows(mask, image)
    coverage = render_crops(mask, torch.full_like(image, 255), window, TEMPLATE_SIZE // PATCH_SIZE)[..., 0].flatten(1)
    return render_crops(mask, image, window, TEMPLATE_SIZE), coverage
