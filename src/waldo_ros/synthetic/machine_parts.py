"""Generated machine parts, and near twins that differ from them in one dimension or feature."""

from typing import Any, NamedTuple

import numpy as np
from manifold3d import CrossSection, Manifold

from waldo_ros.geometry.mesh import Mesh
from waldo_ros.geometry.transforms import make_transform
from waldo_ros.synthetic.shapes import center_mesh, transform_mesh

_ROUND_SIDE_COUNT = 32
_MIN_VOLUME_CHANGE = 0.01  # of a twin; a feature that changes less has missed the part


class MachinePart(NamedTuple):
    mesh: Mesh
    feature_twins: list[Mesh]  # each has one hole or boss more or less


def generate_machine_part(diameter: float, rng: np.random.Generator) -> MachinePart:
    """Return a plate, a bent sheet, a turned part or a block, `diameter` meters across."""
    generate_solid, max_feature_count = (
        (_generate_plate, 4),
        (_generate_bent_sheet, 3),
        (_generate_turned_solid, 0),
        (_generate_block, 6),
    )[rng.choice(4, p=(0.27, 0.15, 0.35, 0.23))]
    base = generate_solid(rng)
    features = [_sample_feature(base, rng) for _ in range(rng.integers(max_feature_count + 1))]
    solid = _apply_features(base, features)
    variants = [_apply_features(base, features[:k] + features[k + 1 :]) for k in range(len(features))]
    variants.append(_apply_features(solid, [_sample_feature(base, rng)]))
    twins = [variant for variant in variants if abs(variant.volume() / solid.volume() - 1) > _MIN_VOLUME_CHANGE]
    scale = diameter / _convert_to_mesh(solid, 1).diameter
    return MachinePart(_convert_to_mesh(solid, scale), [_convert_to_mesh(twin, scale) for twin in twins])


def create_resized_twin(mesh: Mesh, min_change: float, rng: np.random.Generator) -> Mesh:
    """Scale `mesh` along all axes or its longest, by a logarithm of `min_change` to twice that in either direction."""
    factor = np.exp(rng.choice([-1, 1]) * rng.uniform(1, 2) * min_change)
    is_scaled = (np.arange(3) == np.ptp(mesh.vertices, axis=0).argmax()) | (rng.random() < 0.4)
    return transform_mesh(mesh, make_transform(np.diag(np.where(is_scaled, factor, 1)), 0))


def sample_log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _generate_plate(rng: np.random.Generator) -> Any:
    outline_draw, aspect = rng.random(), rng.uniform(0.25, 1)
    if outline_draw < 0.55:
        outline = CrossSection.square((1, aspect), True)
        for _ in range(rng.integers(3)):
            corner = rng.choice([-0.5, 0.5], 2) * (1, aspect) * rng.uniform(0.6, 1, 2)
            tab = CrossSection.square(rng.uniform(0.2, 0.7, 2) * (1, aspect), True).translate(corner)
            outline = outline + tab if rng.random() < 0.5 else outline - tab
    else:
        count = rng.integers(3, 14)
        angles, radii = (
            (np.arange(count) + rng.uniform(0, 0.6, count)) * 2 * np.pi / count,
            rng.uniform(0.3, 0.6, count),
        )
        outline = CrossSection([np.c_[radii * np.cos(angles), max(aspect, 0.5) * radii * np.sin(angles)]])
    return outline.extrude(sample_log_uniform(0.015, 0.18, rng))


def _generate_bent_sheet(rng: np.random.Generator) -> Any:
    thickness, width = sample_log_uniform(0.02, 0.12, rng), rng.uniform(0.25, 1)
    solid = Manifold.cube((1, width, thickness))
    for end in range(rng.integers(1, 3)):
        flange = Manifold.cube((rng.uniform(0.2, 0.9), width * rng.choice([1, 1, 0.6]), thickness))
        angle = rng.choice([90, 90, 90, 45, 120]) * rng.choice([1, -1] if end else [1])
        solid += flange.translate((0, 0, -thickness / 2)).rotate((0, -angle, 0)).translate((end, 0, thickness / 2))
    return solid


def _generate_turned_solid(rng: np.random.Generator) -> Any:
    """Coaxial round and polygonal sections, from a disk to a shaft, with or without a bore."""
    length, section_count = sample_log_uniform(0.06, 22, rng), int(rng.integers(1, 5))
    section_count = 1 if length < 0.3 or rng.random() < 0.2 else section_count
    ends = np.r_[0, rng.dirichlet(np.full(section_count, 1.5)).cumsum()] * length
    radii, solid = 0.5 * rng.permutation(np.r_[1, rng.uniform(0.45, 0.9, section_count - 1)]), Manifold()
    for start, end, radius in zip(ends, ends[1:], radii, strict=False):
        side_count = int(rng.choice([_ROUND_SIDE_COUNT, 6, 4], p=(0.65, 0.28, 0.07)))
        solid += Manifold.cylinder(end - start + 1e-4, radius, radius, side_count).translate((0, 0, start))
    if rng.random() < (0.8 if length < 1.2 else 0.25):
        bore_radius = radii.min() * rng.uniform(0.3, 0.66)
        solid -= Manifold.cylinder(3 * length, bore_radius, bore_radius, _ROUND_SIDE_COUNT, True)
    return solid


def _generate_block(rng: np.random.Generator) -> Any:
    size = np.array([1, rng.uniform(0.3, 1), rng.uniform(0.2, 0.7)])
    solid = Manifold.cube(size, True)
    for _ in range(rng.integers(4)):
        box = Manifold.cube(size * rng.uniform(0.3, 0.8, 3), True).translate(size * rng.uniform(-0.5, 0.5, 3))
        solid = solid + box if rng.random() < 0.5 else solid - box
    return solid


def _sample_feature(solid: Any, rng: np.random.Generator) -> tuple[Any, bool]:
    """Return a cylinder along an axis of `solid`, and whether it is a through hole. A boss protrudes on both sides."""
    low, high = np.reshape(solid.bounding_box(), (2, 3))
    extents, is_hole = high - low, rng.random() < 0.65
    axis = rng.choice(3, p=extents**-3 / np.sum(extents**-3))
    radius = min(rng.uniform(0.045, 0.12) * np.linalg.norm(extents), 0.3 * np.delete(extents, axis).min())
    center = np.where(np.arange(3) == axis, (low + high) / 2, low + extents * rng.uniform(0.2, 0.8, 3))
    length = extents[axis] + rng.uniform(0.15, 0.3) * np.linalg.norm(extents)
    cylinder = Manifold.cylinder(length, radius, radius, 20, True)
    return cylinder.rotate([(0, 90, 0), (90, 0, 0), (0, 0, 0)][axis]).translate(center), is_hole


def _apply_features(solid: Any, features: list[tuple[Any, bool]]) -> Any:
    for feature, is_hole in features:
        solid = solid - feature if is_hole else solid + feature
    return max(solid.decompose(), key=lambda component: component.volume())


def _convert_to_mesh(solid: Any, scale: float) -> Mesh:
    arrays = solid.to_mesh()
    return center_mesh(Mesh.from_arrays(scale * np.array(arrays.vert_properties), np.array(arrays.tri_verts)))
