"""Hypotheses from WALDO's matcher, batched over regions, objects and hypotheses."""

from collections.abc import Sequence

import numpy as np
import torch

from waldo_ros.batching import BatchedFunction
from waldo_ros.config import Config
from waldo_ros.features.backbone import Backbone, sample_features
from waldo_ros.geometry.arrays import Array
from waldo_ros.hypotheses import HypothesisBatch
from waldo_ros.kernels.crops import RegionPoints, find_crop_windows, render_crops, sample_region_points
from waldo_ros.kernels.launch import to_tensor
from waldo_ros.kernels.regions import MIN_REGION_PIXELS
from waldo_ros.kernels.structs import NO_INSTANCE
from waldo_ros.matching.clouds import Points
from waldo_ros.matching.matcher import Matcher
from waldo_ros.matching.network import Network
from waldo_ros.objects.library import ObjectLibrary
from waldo_ros.objects.onboarding import FEATURE_POINT_COUNT
from waldo_ros.proposals.regions import Regions
from waldo_ros.scene.scene import Scene
from waldo_ros.search_state import SearchState

# Point pairs in a batch of dense assignments. A CPU's should stay in its cache.
_CUDA_BATCH_ELEMENTS, _CPU_BATCH_ELEMENTS = 1 << 26, 1 << 18
_MAX_BATCH_SIZE = 32


class MatcherProposer:
    """The matcher, with the model clouds of one library."""

    @torch.no_grad()
    def __init__(self, network: Network, backbone: Backbone, library: ObjectLibrary, config: Config) -> None:
        self._matcher, self._backbone, self._config = Matcher(network, config), backbone, config
        self._point_count = _get_region_point_count(config)
        self._models = _upload_model_clouds(library, _get_model_point_count(config))
        elements = _CUDA_BATCH_ELEMENTS if backbone.device.type == "cuda" else _CPU_BATCH_ELEMENTS
        region_count = min(max(config.regions + config.doubts, 1), _MAX_BATCH_SIZE)
        pair_count = min(
            elements // (config.hypotheses * config.dense_points**2),
            region_count * config.objects_per_region,
            _MAX_BATCH_SIZE,
        )
        self._describe = BatchedFunction(self._describe_crops, region_count, graphed=True)
        self._match = BatchedFunction(self._match_pairs, max(pair_count, 1), graphed=True)

    @torch.no_grad()
    def propose(self, scene: Scene, state: SearchState, groups: Sequence[Regions]) -> HypothesisBatch:
        """Return the hypotheses of every pair of a region and an object, in the row of that object."""
        if not groups:
            return HypothesisBatch.create_empty(len(state.active_objects), 0, scene.device)
        masks = torch.cat([group.masks for group in groups])
        object_indices = torch.cat([group.object_indices.flatten() for group in groups])
        pair_counts = [group.object_indices.shape[1] for group in groups for _ in range(len(group.masks))]
        rows = to_tensor(np.repeat(np.arange(len(masks)), pair_counts), np.int64, scene.device)
        windows, geometry = (
            find_crop_windows(masks, scene.rgb),
            (scene.depth, scene.normals, scene.frame.camera.intrinsics),
        )
        points, device = sample_region_points(masks, windows, *geometry, self._point_count), self._backbone.device
        crops = render_crops(masks, scene.rgb, windows, self._config.crop_size)
        (features,) = self._describe(crops.to(device), points.crop_positions.to(device))
        points = RegionPoints(*(column[rows] for column in points))
        inputs = points.positions, points.normals, object_indices, *_find_initial_poses(state, points, object_indices)
        poses, valid = self._match(features[rows.to(device)], *(tensor.to(device) for tensor in inputs))
        # With no refinement and verification to choose among them, the matcher's own best hypothesis stands.
        kept = slice(None if self._config.polished else 1)
        valid = valid[:, kept].to(scene.device) & (points.counts >= MIN_REGION_PIXELS)[:, None]
        return _distribute_poses(poses[:, kept].to(scene.device), valid, object_indices, state.active_indices)

    def _describe_crops(self, crops: torch.Tensor, crop_positions: torch.Tensor) -> list[torch.Tensor]:
        return [sample_features(self._matcher.network.head(self._backbone.forward(crops)), crop_positions)]

    def _match_pairs(
        self,
        features: torch.Tensor,
        positions: torch.Tensor,
        normals: torch.Tensor,
        object_indices: torch.Tensor,
        initial_poses: torch.Tensor,
        has_initial_pose: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        models = Points(*(column[object_indices] for column in self._models))
        match = self._matcher.match(Points(positions, normals, features), models, (initial_poses, has_initial_pose))
        return match.poses, match.valid


@torch.no_grad()
def apply_feature_head(features: Array, network: Network | None, config: Config) -> Array:
    """Return what the matcher needs of a model's backbone `features` (N, backbone width): nothing with no `network`."""
    if network is None:
        return np.zeros((0, 0), np.float32)
    return np.asarray(network.head(to_tensor(features[: _get_model_point_count(config)], np.float16)).cpu())


def _get_region_point_count(config: Config) -> int:
    return max(2 * config.dense_points, config.coarse_points)


def _get_model_point_count(config: Config) -> int:
    return min(2 * _get_region_point_count(config), FEATURE_POINT_COUNT)


def _upload_model_clouds(library: ObjectLibrary, point_count: int) -> Points:
    """Return (objects, point_count, ...) clouds. A model with fewer points repeats them."""
    clouds = []
    for model in library.models:
        rows = np.arange(point_count) % len(model.features)
        parts = model.surface.points, model.surface.normals, model.features
        clouds.append(Points(*(to_tensor(part[rows], np.float32, library.network_device) for part in parts)))
    return Points.stack(clouds)


def _find_initial_poses(
    state: SearchState, points: RegionPoints, object_indices: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return, for each pair, the pose of an uncertain instance of its object that lies mostly in its region, if any."""
    device, uncertain = object_indices.device, state.uncertain
    rows = [(instance.label, instance.best.object_index, instance.pixel_count) for instance in uncertain]
    labels, objects, pixel_counts = to_tensor([*rows, (NO_INSTANCE, -1, 1)], np.int32, device).unbind(dim=1)
    poses = to_tensor([*(instance.best.pose for instance in uncertain), np.eye(4)], np.float32, device)
    owners = state.selected_owners.view(-1)[points.pixels]
    fractions = (owners[..., None] == labels).float().mean(dim=1) * points.counts[:, None] / pixel_counts
    overlap, best = (fractions * (object_indices[:, None] == objects)).max(dim=1)
    return poses[best], overlap > 0.5


def _distribute_poses(
    poses: torch.Tensor, valid: torch.Tensor, object_indices: torch.Tensor, active_indices: torch.Tensor
) -> HypothesisBatch:
    """Every row gets all `poses` (pairs, K, 4, 4), and only those of its own object are valid."""
    poses, valid = poses.flatten(0, 1), valid & (object_indices[:, None] == active_indices[:, None, None])
    return HypothesisBatch.from_tensors(poses[:, :3, :3], poses[:, :3, 3], active_indices, valid.flatten(1))
