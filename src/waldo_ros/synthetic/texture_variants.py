"""Ambiguous packaging: the same texture on front and back, and one shape with several textures."""

from dataclasses import replace

import numpy as np

from waldo_ros.geometry.mesh import Mesh
from waldo_ros.synthetic.shapes import generate_texture

_SIDE_VERTEX_COUNT = 16  # vertices in each of a generated carton's six sides


def make_texture_symmetric(mesh: Mesh, rng: np.random.Generator) -> Mesh:
    """Make most of the texture of a generated carton, can or bottle invariant under a 180° rotation."""
    attributes, texture = mesh.vertex_attributes.copy(), mesh.textures[0].copy()
    if len(attributes) == 6 * _SIDE_VERTEX_COUNT:
        attributes[:_SIDE_VERTEX_COUNT] = (
            attributes[_SIDE_VERTEX_COUNT : 2 * _SIDE_VERTEX_COUNT]
            .reshape(4, 4, -1)[:, ::-1]
            .reshape(_SIDE_VERTEX_COUNT, -1)
        )
    else:
        rows, half = round(len(texture) * rng.uniform(0.5, 0.9)), texture.shape[1] // 2
        texture[-rows:, half:] = texture[-rows:, :half]
    return replace(mesh, vertex_attributes=attributes, textures=[texture])


def create_texture_variant(mesh: Mesh, rng: np.random.Generator) -> Mesh:
    """Return `mesh` with a different texture, which has the same colors with probability 0.5."""
    texture = mesh.textures[0]
    return replace(
        mesh, textures=[texture.swapaxes(0, 1).copy() if rng.random() < 0.5 else generate_texture(rng, len(texture))]
    )
