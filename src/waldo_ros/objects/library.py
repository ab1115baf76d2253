"""All objects, packed with offsets and uploaded once. Each part is uploaded when it is first used."""

import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.transforms import make_look_at_poses
from waldo_ros.kernels.launch import CPU, get_kernel_device, pack_struct, to_tensor
from waldo_ros.kernels.similarity import convert_to_chroma
from waldo_ros.kernels.structs import LibraryData, PpfData, ViewData
from waldo_ros.objects.model import ObjectModel
from waldo_ros.objects.views import compute_support_functions

_SPACING_STEP = 1.4  # objects whose anchor spacings round to the same power of this share a scene cloud
_VOXELS_PER_SPACING = 1.5  # gives a voxel grid about the density of the anchors
_MAX_SIMILAR_LOG_RATIOS = 0.2, 0.3  # of two objects' diameters and areas
_MAX_RELATIVE_THICKNESS = 0.15  # of a thin object, in diameters


class TransformTable(NamedTuple):
    offsets: torch.Tensor  # (objects + 1,)
    transforms: torch.Tensor  # (N, 4, 4)


class LibraryKeypoints(NamedTuple):
    """The keypoints of all objects, in descending order of size."""

    frames: torch.Tensor
    sizes: torch.Tensor
    descriptors: torch.Tensor
    object_indices: torch.Tensor
    host_sizes: Array
    host_object_indices: Array


class Silhouettes(NamedTuple):
    """The orthographic silhouettes of the precomputed views. All but `diameters` are (objects, views, ...)."""

    rotations: torch.Tensor  # view_from_object
    extents: torch.Tensor  # the support functions, in meters
    centers: torch.Tensor
    areas: torch.Tensor
    diameters: torch.Tensor


class ObjectLibrary:
    """Features are on `network_device`. Everything else is on `device`, where the kernels run."""

    def __init__(self, models: Mapping[str, ObjectModel], network_device: torch.device = CPU) -> None:
        self.names, self.models = list(models), list(models.values())
        self.indices = {name: index for index, name in enumerate(models)}
        self.network_device, self.device = network_device, get_kernel_device(network_device)
        self.max_vertex_count = max(len(model.simplified_mesh.vertices) for model in self.models)
        self.anchor_offsets = _get_offsets([model.anchors.points for model in self.models])

    @cached_property
    def data(self) -> Any:
        models, surfaces = self.models, [model.surface for model in self.models]
        vertices, faces = zip(*(model.simplified_mesh for model in models), strict=True)
        discrete_symmetries, axes, pivots = zip(*(model.symmetries for model in models), strict=True)
        extents, nearest_points = zip(*(model.collision_grid for model in models), strict=True)
        return pack_struct(
            LibraryData,
            diameters=self._upload([surface.diameter for surface in surfaces]),
            thicknesses=self._upload([model.thickness for model in models]),
            declared_tolerances=self._upload([model.tolerance for model in models]),
            areas=self._upload([surface.area for surface in surfaces]),
            textured=self._upload([model.textured for model in models], np.int32),
            point_offsets=self._upload_offsets([surface.points for surface in surfaces]),
            points=self._concatenate([surface.points for surface in surfaces]),
            normals=self._concatenate([surface.normals for surface in surfaces]),
            colors=self._concatenate([surface.colors.swapaxes(0, 1) for surface in surfaces]),
            anchor_indices=self._concatenate([surface.anchor_indices for surface in surfaces], np.int32),
            anchor_offsets=self._upload(self.anchor_offsets, np.int32),
            vertex_offsets=self._upload_offsets(vertices),
            vertices=self._concatenate(vertices),
            face_offsets=self._upload_offsets(faces),
            faces=self._concatenate(faces, np.int32),
            known_face_counts=self._upload([model.known_face_count for model in models], np.int32),
            symmetry_offsets=self._upload_offsets(discrete_symmetries),
            symmetries=self._concatenate(discrete_symmetries),
            axis_counts=self._upload([len(directions) for directions in axes], np.int32),
            axes=self._upload([directions[0] if len(directions) else np.zeros(3) for directions in axes]),
            pivots=self._upload(pivots),
            ambiguous_rotation_offsets=self.ambiguous_rotations.offsets,
            extents=self._upload(extents),
            nearest_points=self._upload(nearest_points, np.int16),
        )

    @cached_property
    def views(self) -> Any:
        """The precomputed views."""
        directions, points, contours = zip(*(model.views for model in self.models), strict=True)
        return pack_struct(
            ViewData,
            directions=self._concatenate(directions),
            points=self._concatenate(points, np.int32),
            contours=self._concatenate(contours),
            views_per_object=len(directions[0]),
        )

    @cached_property
    def silhouettes(self) -> Silhouettes:
        rows = []
        for model in self.models:
            rotations = make_look_at_poses(model.views.directions, 1)[:, :3, :3]
            points = model.views.contours[..., :3] @ rotations[:, :2].swapaxes(1, 2)
            # A view's samples are the visible points among a prefix of the surface.
            indices = model.views.points
            facing = (model.surface.normals[indices] @ model.views.directions[..., None])[..., 0] * (indices >= 0)
            areas = facing.sum(axis=1) * model.surface.area / (indices.max(axis=1).clip(0) + 1)
            rows.append((rotations, *compute_support_functions(points), areas, model.diameter))
        return Silhouettes(*(self._upload(np.stack(column)) for column in zip(*rows, strict=True)))

    @cached_property
    def ambiguous_rotations(self) -> TransformTable:
        return self._upload_transforms([model.ambiguous_rotations for model in self.models])

    @cached_property
    def near_symmetries(self) -> TransformTable:
        """Without the identity, and empty for an object whose near symmetries are all exact."""
        groups = ((model.near_symmetries.turns, model.symmetries.turns) for model in self.models)
        return self._upload_transforms([near[1:] if len(near) > len(exact) else near[:0] for near, exact in groups])

    @cached_property
    def similar_sizes(self) -> torch.Tensor:
        """(objects, objects) whether two have about the same diameter and area, so that they may look alike."""
        logs = np.log([(model.diameter, model.surface.area) for model in self.models])
        return self._upload((np.abs(logs[:, None] - logs) < _MAX_SIMILAR_LOG_RATIOS).all(axis=-1), bool)

    @cached_property
    def cloud_specifications(self) -> Array:
        """(objects, 2) for each one's scene cloud: the voxel size in meters, and 1 if it needs edge samples."""
        exponents = np.round(np.log([model.anchors.spacing for model in self.models]) / np.log(_SPACING_STEP))
        is_thin = [model.thickness < _MAX_RELATIVE_THICKNESS * model.diameter for model in self.models]
        return np.column_stack([_VOXELS_PER_SPACING * _SPACING_STEP**exponents, is_thin])

    @cached_property
    def ppf(self) -> Any:
        tables = [model.ppf_table for model in self.models]
        first_pairs = _get_offsets([table.pairs for table in tables])
        keys = [table.keys + np.array([first, first, 0]) for table, first in zip(tables, first_pairs, strict=False)]
        return pack_struct(
            PpfData,
            anchor_points=self._concatenate([model.anchors.points for model in self.models]),
            anchor_normals=self._concatenate([model.anchors.normals for model in self.models]),
            distance_ranges=self._upload([(table.distance_step, table.max_distance) for table in tables]),
            key_offsets=self._upload_offsets(keys),
            keys=self._concatenate(keys, np.int32),
            pairs=self._concatenate([table.pairs for table in tables], np.int32),
            random_keys=self._upload([zlib.crc32(table.keys.tobytes()) >> 2 for table in tables], np.int32),
        )

    @cached_property
    def keypoints(self) -> LibraryKeypoints:
        frames, sizes, descriptors = map(np.concatenate, zip(*(model.keypoints for model in self.models), strict=True))
        objects = np.repeat(np.arange(len(self.models)), [len(model.keypoints.sizes) for model in self.models])
        order = np.argsort(-sizes, kind="stable")
        return LibraryKeypoints(
            self._upload(frames[order]),
            self._upload(sizes[order]),
            self._upload(descriptors[order], np.uint8),
            self._upload(objects[order], np.int32),
            sizes[order],
            objects[order],
        )

    @cached_property
    def anchor_features(self) -> list[torch.Tensor]:
        """(anchors, backbone width) float16 of each object. They are not packed, so that a CPU needs no copy."""
        return [to_tensor(model.anchor_features, np.float16, self.network_device) for model in self.models]

    @cached_property
    def anchor_chroma(self) -> torch.Tensor:
        """(colors of an anchor, 3, anchors)."""
        return convert_to_chroma(self._upload(np.concatenate([model.anchors.colors for model in self.models], axis=1)))

    def _upload(self, values: Any, dtype: DTypeLike = np.float32) -> torch.Tensor:
        return to_tensor(values, dtype, self.device)

    def _concatenate(self, parts: Sequence[Array], dtype: DTypeLike = np.float32) -> torch.Tensor:
        return self._upload(np.concatenate(parts), dtype)

    def _upload_offsets(self, parts: Sequence[Array]) -> torch.Tensor:
        return self._upload(_get_offsets(parts), np.int32)

    def _upload_transforms(self, groups: Sequence[Array]) -> TransformTable:
        return TransformTable(self._upload_offsets(groups), self._concatenate(groups))


def _get_offsets(parts: Sequence[Array]) -> Array:
    return np.cumsum([0, *map(len, parts)])
