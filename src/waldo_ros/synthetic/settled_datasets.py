"""The objects and scenes of a data set of settled parts: bins of copies, and a few parts on a table."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from waldo_ros.errors import InputError
from waldo_ros.geometry.mesh import Mesh
from waldo_ros.geometry.transforms import make_transform
from waldo_ros.synthetic.depth_cameras import CameraType
from waldo_ros.synthetic.machine_parts import (
    create_resized_twin,
    generate_machine_part,
    sample_log_uniform,
)
from waldo_ros.synthetic.mesh_sets import read_mesh_any_units
from waldo_ros.synthetic.physics import settle_objects
from waldo_ros.synthetic.scenes import VIEWS_PER_ARRANGEMENT, GeneratedScene
from waldo_ros.synthetic.settled_scenes import (
    Arrangement,
    Optics,
    create_surroundings,
    render_arrangement,
    sample_optics,
)
from waldo_ros.synthetic.shapes import transform_mesh
from waldo_ros.synthetic.texture_atlas import merge_textures

_FILE_FRACTION, _COLORLESS_FRACTION = 0.3, 0.6  # of the objects; and of those from files
_MIN_TWIN_PIXELS = 120  # apparent diameter at which a consumer camera resolves a hole or a boss
_MAX_VIEW_ATTEMPTS = 200


class SettledObject(NamedTuple):
    model: Mesh  # as the estimator gets it
    appearance: Mesh  # as it is rendered: a colorless model may stand for a textured object
    feature_twins: list[Mesh]


class _View(NamedTuple):
    camera_type: CameraType
    optics: Optics


class SettledDataset:
    def __init__(self, files: Sequence[Path], object_count: int, camera_types: Sequence[CameraType], seed: int) -> None:
        rng = np.random.default_rng(seed)
        files = files[: round(_FILE_FRACTION * object_count)]
        self.objects = [_read_object(path, rng) for path in files]
        for _ in range(object_count - len(files)):
            part = generate_machine_part(_sample_diameter(rng), rng)
            self.objects.append(SettledObject(part.mesh, *part))
        self._camera_types, self._seed = camera_types, seed
        self._get_arrangement = lru_cache(4)(self._settle_arrangement)

    def generate_scene(
        self, image_id: int, rng: np.random.Generator
    ) -> tuple[list[int], GeneratedScene, dict[str, Any]]:
        """Return the object id of each target, the scene, and its `camera_type` and `twin_count`."""
        object_indices, arrangement, views = self._get_arrangement(image_id // VIEWS_PER_ARRANGEMENT)
        view = views[image_id % VIEWS_PER_ARRANGEMENT]
        twin_count = arrangement.material_indices[arrangement.target_count :].count(object_indices[0])
        metadata = {"camera_type": view.camera_type, "twin_count": twin_count}
        return [index + 1 for index in object_indices], render_arrangement(arrangement, *view, rng), metadata

    def _settle_arrangement(self, arrangement_index: int) -> tuple[list[int], Arrangement, list[_View]]:
        rng = np.random.default_rng([self._seed, arrangement_index, 1])
        primary, views = self._sample_views(rng)
        diameter, in_bin = self.objects[primary].model.diameter, rng.random() < 0.5
        similar = [
            index
            for index, other in enumerate(self.objects)
            if index != primary and 0.6 < other.model.diameter / diameter < 1.6
        ]
        companions = rng.permutation(similar)[: rng.choice([0, 0, 1] if in_bin else [0, 1, 2])].tolist()
        count = int(sample_log_uniform(6, 32, rng) if in_bin else rng.integers(1, 6))
        indices = [primary, *companions, *rng.choice([primary, *companions], count - 1).tolist()]
        meshes, materials = [self.objects[index].appearance for index in indices], list(indices)
        if rng.random() < 0.45:
            is_resolved = all(
                view.camera_type == "scanner"
                or diameter * view.optics.focal_length / view.optics.distance > _MIN_TWIN_PIXELS
                for view in views
            )
            twins = [_sample_twin(self.objects[primary], is_resolved, rng) for _ in range(1 + len(indices) // 4)]
            meshes, materials = meshes + twins, materials + [primary] * len(twins)
        for clutter_index in range(0 if in_bin else rng.integers(4)):
            meshes.append(generate_machine_part(diameter * rng.uniform(0.6, 1.6), rng).mesh)
            materials.append(len(self.objects) + clutter_index)
        footprint = sum(np.prod(np.sort(np.ptp(mesh.vertices, axis=0))[1:]) for mesh in meshes)
        coverage = sample_log_uniform(0.5, 2.2, rng) if in_bin else sample_log_uniform(0.08, 0.5, rng)
        half_width = max(np.sqrt(footprint / coverage) / 2, 0.62 * max(mesh.diameter for mesh in meshes))
        order = rng.permutation(len(meshes))
        poses = settle_objects([meshes[k] for k in order], half_width, rng)
        poses = [poses[k] for k in np.argsort(order)]
        background = create_surroundings(half_width, in_bin, rng)
        return indices, Arrangement(meshes, poses, materials, len(indices), background, in_bin), views

    def _sample_views(self, rng: np.random.Generator) -> tuple[int, list[_View]]:
        """Return the primary object, and views of it at about one apparent size."""
        for _ in range(_MAX_VIEW_ATTEMPTS):
            primary, views = int(rng.integers(len(self.objects))), list[_View]()
            for _ in range(10 * VIEWS_PER_ARRANGEMENT):
                camera_type = self._camera_types[int(rng.integers(len(self._camera_types)))]
                if optics := sample_optics(self.objects[primary].model.diameter, camera_type, rng):
                    zoom = optics.focal_length / optics.distance
                    if not views or 0.75 < zoom * views[0].optics.distance / views[0].optics.focal_length < 1.33:
                        views.append(_View(camera_type, optics))
            if len(views) >= VIEWS_PER_ARRANGEMENT:
                return primary, views[:VIEWS_PER_ARRANGEMENT]
        raise InputError(f"no object has a size that suits the cameras {', '.join(self._camera_types)}")


def _sample_diameter(rng: np.random.Generator) -> float:
    """Return 1 to 50 cm, and mostly 3 to 20 cm."""
    return sample_log_uniform(0.01, 0.5, rng) if rng.random() < 0.5 else sample_log_uniform(0.03, 0.2, rng)


def _read_object(path: Path, rng: np.random.Generator) -> SettledObject:
    mesh = merge_textures(read_mesh_any_units(path))
    mesh = transform_mesh(mesh, make_transform(np.eye(3) * sample_log_uniform(0.035, 0.3, rng) / mesh.diameter, 0))
    is_colorless = rng.random() < _COLORLESS_FRACTION
    return SettledObject(Mesh.from_arrays(mesh.vertices, mesh.faces) if is_colorless else mesh, mesh, [])


def _sample_twin(original: SettledObject, is_resolved: bool, rng: np.random.Generator) -> Mesh:
    """Return a part that is not `original`. Unless `is_resolved`, the cameras are too coarse for a small difference."""
    if is_resolved and original.feature_twins and rng.random() < 0.6:
        return original.feature_twins[rng.integers(len(original.feature_twins))]
    return create_resized_twin(original.appearance, 0.12 if is_resolved else 0.22, rng)
