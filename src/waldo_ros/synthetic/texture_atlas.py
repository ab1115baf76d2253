"""A mesh's textures and vertex colors as one texture, which is all that a BOP model can have."""

import math

import cv2
import numpy as np

from waldo_ros.geometry.mesh import Mesh

_TILE_SIDE, _PALETTE_LEVELS = 512, 16  # the palette has 16 ** 3 colors in 64 by 64 cells


def merge_textures(mesh: Mesh) -> Mesh:
    """A face with vertex colors gets their mean, and a texture that repeats within one face is stretched over it."""
    if not mesh.textures or (len(mesh.textures) == 1 and mesh.face_textures.min() == 0):
        return mesh
    cell_count = round(_PALETTE_LEVELS**1.5)
    palette = np.indices((_PALETTE_LEVELS,) * 3).reshape(3, cell_count, cell_count).transpose(1, 2, 0)
    tiles = [(palette * 255 // (_PALETTE_LEVELS - 1)).astype(np.uint8), *mesh.textures]
    side = math.ceil(math.sqrt(len(tiles)))
    atlas = np.zeros((side, _TILE_SIDE, side, _TILE_SIDE, 3), np.uint8)
    for index, tile in enumerate(tiles):
        atlas[index // side, :, index % side] = cv2.resize(tile, (_TILE_SIDE,) * 2, interpolation=cv2.INTER_AREA)
    colors, uv = np.split(mesh.vertex_attributes[mesh.faces], [3], axis=2)
    uv = np.clip(uv - np.floor(uv.mean(axis=1, keepdims=True)), 1 / _TILE_SIDE, 1 - 1 / _TILE_SIDE)
    cells = np.rint(colors.mean(axis=1) * (_PALETTE_LEVELS - 1)) @ (_PALETTE_LEVELS**2, _PALETTE_LEVELS, 1)
    palette_uv = (np.stack([cells % cell_count, cell_count - 1 - cells // cell_count], axis=1) + 0.5) / cell_count
    tile_indices = mesh.face_textures + 1
    offsets = np.stack([tile_indices % side, side - 1 - tile_indices // side], axis=1)  # v points up
    uv = (np.where(tile_indices[:, None, None] == 0, palette_uv[:, None], uv) + offsets[:, None]) / side
    vertices, texture = mesh.vertices[mesh.faces].reshape(-1, 3), atlas.reshape(side * _TILE_SIDE, -1, 3)
    return Mesh.from_arrays(vertices, np.arange(len(vertices)).reshape(-1, 3), uv=uv.reshape(-1, 2), texture=texture)
