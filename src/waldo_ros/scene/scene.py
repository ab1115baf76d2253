"""One frame, as tensors on the device."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from waldo_ros.features.whitening import Whitening
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.frame import Frame
from waldo_ros.kernels.launch import set_fields
from waldo_ros.kernels.sift import Keypoints
from waldo_ros.kernels.structs import SceneData


class FrameFeatures(NamedTuple):
    whitening: Whitening
    patches: torch.Tensor  # (patches, channels), whitened


class Palette(NamedTuple):
    bins: torch.Tensor  # the color bin of each entry
    frequencies: torch.Tensor


@dataclass(frozen=True, eq=False)
class Scene:
    """A frame that is prepared for a search. Tracking needs only a small `SceneData` around each pose."""

    frame: Frame
    data: Any  # the SceneData that kernels read
    rgb: torch.Tensor  # (H, W, 3) uint8
    depth: torch.Tensor  # (H, W) meters
    normals: torch.Tensor  # (H, W, 3)
    labels: torch.Tensor  # (H, W, 4), as in SceneData
    label_count: int
    on_plane: torch.Tensor  # (H, W) uint8
    palette: Palette
    features: FrameFeatures
    keypoints: Keypoints  # in descending order of size
    keypoint_sizes: Array  # the host's copy
    clouds: Any  # CloudData

    @property
    def device(self) -> torch.device:
        return self.depth.device

    def bind(self, **fields: torch.Tensor) -> None:
        """Set fields of `data` that a search computes."""
        set_fields(self.data, SceneData, **fields)
