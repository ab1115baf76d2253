"""Decimated meshes keep their shape, since a planner takes them for obstacles."""

import numpy as np
import pytest
import trimesh

from waldo_ros.geometry.transforms import make_look_at_poses, sample_sphere_directions
from waldo_ros.kernels.rasterize import rasterize
from waldo_ros.objects.simplification import SimplifiedMesh, create_collision_mesh
from waldo_ros.synthetic.shapes import generate_assembly


@pytest.mark.parametrize("subdivision_count", [0, 2])
@pytest.mark.parametrize("seed", range(5))
def test_collision_mesh_keeps_its_silhouette_with_few_faces(seed, subdivision_count):
    assembly = generate_assembly(np.random.default_rng(seed))
    vertices, faces = assembly.vertices, assembly.faces
    for _ in range(subdivision_count):
        vertices, faces = trimesh.remesh.subdivide(vertices, faces)
    mesh = SimplifiedMesh(vertices.astype(np.float32), faces.astype(np.int32))
    decimated = create_collision_mesh(mesh, assembly.diameter)
    assert len(decimated.faces) <= 1000
    for pose in make_look_at_poses(sample_sphere_directions(4), 4 * assembly.diameter):
        expected, actual = (rasterize(*item, pose, (600, 600, 100, 100), 200, 200)[0] > 0 for item in (mesh, decimated))
        assert np.sum(expected & actual) > 0.85 * np.sum(expected | actual)
