"""A frame of a stream, with its stamp, its camera pose and its workspace."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.frame import Frame
from waldo_ros.geometry.transforms import invert_transform, transform_points
from waldo_ros.kernels.launch import pack_struct, to_tensor
from waldo_ros.kernels.structs import SceneData
from waldo_ros.scene.sensor import measure_noise_scale


class Workspace(NamedTuple):
    """The depth range and the box that objects may be in, in meters."""

    near: float = 0.0
    far: float = np.inf
    corners: Array | None = None  # (2, 3) minimum and maximum
    box_from_camera: Array = np.eye(4)

    def contains_points(self, points: Array) -> Array:
        """`points` (..., 3) are in the camera's frame."""
        inside = (points[..., 2] >= self.near) & (points[..., 2] <= self.far)
        if self.corners is not None:
            box_points = transform_points(self.box_from_camera.astype(points.dtype), points)
            inside &= np.all((box_points >= self.corners[0]) & (box_points <= self.corners[1]), axis=-1)
        return inside


@dataclass(frozen=True, eq=False)
class StampedFrame:
    frame: Frame
    nanoseconds: int
    world_from_camera: Array = field(default_factory=lambda: np.eye(4))
    workspace: Workspace | None = None
    camera_frame_id: str = ""
    world_frame_id: str = ""
    _depth_data: dict[float, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def seconds(self) -> float:
        return self.nanoseconds / 1e9

    @cached_property
    def camera_from_world(self) -> Array:
        return invert_transform(self.world_from_camera)

    @cached_property
    def noise_scale(self) -> float:
        return measure_noise_scale(self.frame.depth)

    def get_depth_data(self, noise_scale: float) -> Any:
        """Return the SceneData of the depth image alone."""
        if noise_scale not in self._depth_data:
            intrinsics, depth = self.frame.camera.intrinsics, to_tensor(self.frame.depth, np.float32)
            self._depth_data[noise_scale] = pack_struct(
                SceneData, intrinsics=intrinsics, noise_scale=noise_scale, depth=depth
            )
        return self._depth_data[noise_scale]

    def is_in_workspace(self, camera_from_centered: Array) -> bool:
        return self.workspace is None or bool(self.workspace.contains_points(camera_from_centered[None, :3, 3])[0])

    def apply_workspace(self) -> Frame:
        """Return the frame, with the pixels outside the workspace added to its ignore mask."""
        frame = self.frame
        if self.workspace is None:
            return frame
        outside = ~self.workspace.contains_points(frame.camera.backproject(frame.depth))
        return replace(frame, ignored=outside if frame.ignored is None else outside | frame.ignored)
