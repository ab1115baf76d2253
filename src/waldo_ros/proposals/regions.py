"""Regions for the matcher, each paired with the objects to try in it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from waldo_ros.config import Config
from waldo_ros.geometry.frame import Mask
from waldo_ros.kernels.crops import find_crop_windows, sample_region_points
from waldo_ros.kernels.launch import to_tensor
from waldo_ros.kernels.regions import (
    MIN_REGION_PIXELS,
    SAMPLE_COUNT,
    count_segment_pixels,
    draw_segment_pixels,
    join_segments,
    score_regions,
)
from waldo_ros.kernels.structs import NO_INSTANCE, SEGMENT
from waldo_ros.muse.detector import Muse
from waldo_ros.objects.library import ObjectLibrary
from waldo_ros.scene.scene import Scene
from waldo_ros.search_state import SearchState

_MAX_SEGMENTS = 128


class Regions(NamedTuple):
    masks: torch.Tensor  # (regions, H, W) bool
    object_indices: torch.Tensor  # (regions, objects for each) int32


def find_regions(
    scene: Scene, library: ObjectLibrary, state: SearchState, config: Config, muse: Muse | None
) -> list[Regions]:
    """Return the user's masks; or else the uncertain instances, and MUSE's masks or the best depth segments."""
    unassigned = state.owners == NO_INSTANCE
    if scene.frame.ignored is not None:
        unassigned &= to_tensor(~scene.frame.ignored, bool, scene.device)
    object_count = min(config.objects_per_region, len(state.active_objects))
    if scene.frame.masks is not None:
        groups = _use_masks(scene, library, state, scene.frame.masks, unassigned, object_count)
    else:
        groups = [_use_uncertain_instances(state, config.doubts)]
        if muse and config.regions:
            groups.append(_use_muse(scene, library, state, muse, unassigned, config.regions, object_count))
        elif config.regions:
            groups.append(_use_segments(scene, library, state, unassigned, config.regions, object_count))
    return [group for group in groups if len(group.masks)]


def _use_uncertain_instances(state: SearchState, max_count: int) -> Regions:
    """A pose joins the fragments that it explains into one region."""
    instances = [
        instance
        for instance in state.uncertain
        if instance.best.object_index in state.active_objects and instance.pixel_count >= MIN_REGION_PIXELS
    ]
    rows = np.reshape([(instance.label, instance.best.object_index) for instance in instances[:max_count]], (-1, 2))
    labels, object_indices = to_tensor(rows, np.int32, state.owners.device).split(1, dim=1)
    return Regions(state.selected_owners == labels[..., None], object_indices)


def _use_masks(
    scene: Scene,
    library: ObjectLibrary,
    state: SearchState,
    masks: Sequence[Mask],
    unassigned: torch.Tensor,
    object_count: int,
) -> list[Regions]:
    def upload(selected: list[Mask]) -> torch.Tensor:
        pixels = np.reshape([mask.pixels != 0 for mask in selected], (-1, *unassigned.shape))
        return to_tensor(pixels, bool, scene.device) & unassigned

    named = [mask for mask in masks if mask.object and library.indices[mask.object] in state.active_objects]
    indices = np.reshape([library.indices[str(mask.object)] for mask in named], (-1, 1))
    unnamed = upload([mask for mask in masks if not mask.object])
    geometry = scene.depth, scene.normals, scene.frame.camera.intrinsics
    points = sample_region_points(unnamed, find_crop_windows(unnamed, scene.rgb), *geometry, SAMPLE_COUNT)
    scores = score_regions(scene.data, library.data, points.pixels, points.counts, state.active_indices)
    return [
        Regions(upload(named), to_tensor(indices, np.int32, scene.device)),
        Regions(unnamed, state.active_indices[scores.topk(object_count).indices]),
    ]


def _use_segments(
    scene: Scene,
    library: ObjectLibrary,
    state: SearchState,
    unassigned: torch.Tensor,
    region_count: int,
    object_count: int,
) -> Regions:
    """A scene with too few segments gives empty masks."""
    all_sizes, labels = count_segment_pixels(scene.data, unassigned & (scene.normals[..., 2] != 0), scene.label_count)
    sizes, segments = all_sizes.topk(min(_MAX_SEGMENTS, len(all_sizes)))
    positions = torch.arange(len(sizes), dtype=torch.int32, device=scene.device)
    rows = torch.full_like(all_sizes, -1).scatter_(0, segments, torch.where(sizes >= MIN_REGION_PIXELS, positions, -1))
    pixels = draw_segment_pixels(labels, rows, len(sizes))
    scores, columns = score_regions(scene.data, library.data, pixels, sizes, state.active_indices).topk(object_count)
    object_indices = state.active_indices[columns]
    regions, leaders = join_segments(
        scene.data, library.data, pixels, sizes, scores[:, 0], object_indices[:, 0], region_count
    )
    region_map = rows.scatter_(0, segments, regions).index_select(0, labels.view(-1)).view_as(labels)
    return Regions(
        region_map == torch.arange(region_count, dtype=torch.int32, device=scene.device)[:, None, None],
        object_indices[leaders],
    )


def _use_muse(
    scene: Scene,
    library: ObjectLibrary,
    state: SearchState,
    muse: Muse,
    unassigned: torch.Tensor,
    region_count: int,
    object_count: int,
) -> Regions:
    """MUSE ranks its masks on the host, so this source reads from the device."""
    rgb, names = scene.frame.rgb, [library.names[index] for index in state.active_objects]
    segments = (scene.labels[..., SEGMENT] * (scene.on_plane == 0)).cpu().numpy()
    available = unassigned.cpu().numpy().ravel()
    proposals = [
        proposal
        for proposal in muse.propose_regions(rgb, muse.segment_image(rgb, segments), names)
        if len(proposal.pixels) >= MIN_REGION_PIXELS and available[proposal.pixels].mean() > 0.5
    ][:region_count]
    masks = np.zeros((len(proposals), *segments.shape), bool)
    for mask, proposal in zip(masks, proposals, strict=True):
        mask.ravel()[proposal.pixels] = True
    indices = [[library.indices[name] for name in proposal.scores][:object_count] for proposal in proposals]
    return Regions(
        to_tensor(masks, bool, scene.device), to_tensor(np.reshape(indices, (-1, object_count)), np.int32, scene.device)
    )
