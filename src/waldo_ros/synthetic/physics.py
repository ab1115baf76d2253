"""Piles that are settled by rigid-body simulation of convex hulls, in MuJoCo. World z is up."""

from collections.abc import Sequence

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.mesh import Mesh
from waldo_ros.geometry.transforms import make_transform

# The simulation's length unit is the meshes' median diameter, so that one time step suits parts of any size.
_TIME_STEP, _GRAVITY, _MAX_SPEED = 0.006, 8.0, 2.0
_SETTLING_STEP_COUNT = 450
_MAX_HULL_VERTICES = 64
_PLACEMENT_ATTEMPTS = 12


def settle_objects(meshes: Sequence[Mesh], half_width: float, rng: np.random.Generator) -> list[Array]:
    """Drop `meshes` between walls at x and y = ±`half_width` meters, and return each (4, 4) `world_from_object`."""
    unit = float(np.median([mesh.diameter for mesh in meshes]))
    spec, planes = mujoco.MjSpec(), [(0, 0, 1), (1, 0, 0), (-1, 0, 0), (0, 1, 0), (0, -1, 0)]
    spec.option.timestep, spec.option.gravity, spec.memory = _TIME_STEP, (0, 0, -_GRAVITY), 1 << 26
    spec.option.solver, spec.option.iterations = mujoco.mjtSolver.mjSOL_CG, 20
    spec.default.geom.solref, spec.default.geom.friction = (2 * _TIME_STEP, 1), (rng.uniform(0.2, 0.7), 0, 0)
    for x, y, z in planes:
        position = -np.array([x, y, 0]) * half_width / unit
        spec.worldbody.add_geom(
            type=mujoco.mjtGeom.mjGEOM_PLANE, size=(0, 0, 1), pos=position, quat=np.array([1 + z, -y, x, 0])
        )
    boxes: list[Array] = []
    for index, mesh in enumerate(meshes):
        vertices = mesh.vertices.astype(float) / unit
        rotation, position, box = _place_above_boxes(vertices, boxes, half_width / unit, rng)
        boxes.append(box)
        spec.add_mesh(name=str(index), uservert=vertices.ravel(), maxhullvert=_MAX_HULL_VERTICES)
        body = spec.worldbody.add_body(pos=position, quat=np.roll(rotation.as_quat(), 1))
        body.add_freejoint()
        body.add_geom(type=mujoco.mjtGeom.mjGEOM_MESH, meshname=str(index))
    model = spec.compile()
    data, speed_limits = mujoco.MjData(model), np.tile(_MAX_SPEED * np.array([1, 1, 1, 3, 3, 3]), len(meshes))
    fall_step_count = int(max(box[0, 2] for box in boxes) / _MAX_SPEED / _TIME_STEP)
    for _ in range(fall_step_count + _SETTLING_STEP_COUNT):
        mujoco.mj_step(model, data)
        data.qvel[:] = np.clip(0.99 * data.qvel, -speed_limits, speed_limits)
    return list(make_transform(data.xmat[1:].reshape(-1, 3, 3), unit * data.xpos[1:]))


def _place_above_boxes(
    vertices: Array, boxes: Sequence[Array], half_width: float, rng: np.random.Generator
) -> tuple[Rotation, Array, Array]:
    """Return the lowest of a few random poses that intersect none of `boxes` (2, 3), and its own bounding box."""
    placements, others = [], np.reshape(boxes, (-1, 2, 3))
    for _ in range(_PLACEMENT_ATTEMPTS):
        rotation = Rotation.from_quat(rng.normal(size=4))
        points = vertices @ rotation.as_matrix().T
        box = np.array([points.min(axis=0), points.max(axis=0)])
        low, high = -half_width - box[0, :2], half_width - box[1, :2]
        position = np.append(low + rng.random(2) * (high - low), 0)
        overlaps = np.all(((others[:, 0] < box[1] + position) & (others[:, 1] > box[0] + position))[:, :2], axis=1)
        position[2] = others[overlaps, 1, 2].max(initial=0) - box[0, 2]
        placements.append((rotation, position, box + position))
    return min(placements, key=lambda placement: round(placement[2][0, 2], 3))
