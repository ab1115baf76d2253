"""A triangle mesh with vertex colors and textures, as plain arrays."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.spatial import ConvexHull
from scipy.spatial.distance import pdist

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.transforms import sample_sphere_directions

DEFAULT_GRAY_LEVEL = 0.7


@dataclass(frozen=True, eq=False)
class Mesh:
    vertices: Array  # (V, 3) float32, meters
    faces: Array  # (F, 3) int32
    vertex_attributes: Array  # (V, 5) float32: RGB in 0..1, then texture coordinates with v up
    face_textures: Array  # (F,) index into `textures`, or -1 to use the vertex colors
    textures: list[Array] = field(default_factory=list)  # RGB uint8
    has_declared_color: bool = False  # its one flat color is that of the real part
    unknown_faces: Array | None = None  # (F,) of the sides that a scan did not see, which only close the solid

    @classmethod
    def from_arrays(
        cls,
        vertices: Array,
        faces: Array,
        colors: Array | float = DEFAULT_GRAY_LEVEL,
        uv: Array | float = 0.0,
        texture: Array | None = None,
    ) -> Mesh:
        attributes = np.empty((len(vertices), 5), np.float32)
        attributes[:, :3], attributes[:, 3:] = colors, uv
        return cls(
            np.ascontiguousarray(vertices, np.float32),
            np.ascontiguousarray(faces, np.int32),
            attributes,
            np.full(len(faces), -1 if texture is None else 0, np.int32),
            [] if texture is None else [texture],
        )

    @classmethod
    def concatenate(cls, parts: list[Mesh]) -> Mesh:
        vertex_offsets = np.cumsum([0] + [len(part.vertices) for part in parts[:-1]]).tolist()
        texture_offsets = np.cumsum([0] + [len(part.textures) for part in parts[:-1]]).tolist()
        return cls(
            np.concatenate([part.vertices for part in parts]),
            np.concatenate([part.faces + offset for part, offset in zip(parts, vertex_offsets, strict=True)]),
            np.concatenate([part.vertex_attributes for part in parts]),
            np.concatenate(
                [
                    np.where(part.face_textures < 0, -1, part.face_textures + offset)
                    for part, offset in zip(parts, texture_offsets, strict=True)
                ]
            ),
            [texture for part in parts for texture in part.textures],
        )

    def find_vertices_of_color(self, color: tuple[int, int, int]) -> Array:
        """Return the (V,) mask of the vertices with this `color`, from 0 to 255."""
        return np.asarray(np.all(np.rint(255 * self.vertex_attributes[:, :3]) == color, axis=1))

    @cached_property
    def diameter(self) -> float:
        # QJ (joggled input) accepts planar meshes. The extremes along 500 directions give the diameter within 1 %.
        hull = self.vertices[ConvexHull(self.vertices, qhull_options="QJ").vertices]
        if len(hull) > 4000:
            hull = hull[[np.argmax(hull @ direction) for direction in sample_sphere_directions(500).astype(np.float32)]]
        return float(pdist(hull).max())

    @cached_property
    def is_textured(self) -> bool:
        """Whether the mesh's colors are the real part's. A few flat colors are CAD defaults, unless declared."""
        samples = [
            self.vertex_attributes[:, :3] * 255,
            *(texture[::4, ::4].reshape(-1, 3) for texture in self.textures),
        ]
        color_count = len(np.unique(np.concatenate(samples).astype(np.int32) @ (1, 256, 65536)))
        return self.has_declared_color or color_count > (len(self.textures) + 1 if self.textures else 32)
