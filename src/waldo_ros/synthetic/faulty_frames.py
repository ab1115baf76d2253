"""Generated frames in which an object is missed for a known cause, to test the diagnosis."""

from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation

from waldo_ros.diagnosis.alignment import Alignment
from waldo_ros.diagnosis.results import Cause
from waldo_ros.geometry.camera import Camera
from waldo_ros.geometry.frame import Frame
from waldo_ros.geometry.mesh import Mesh
from waldo_ros.geometry.transforms import make_transform, make_translation
from waldo_ros.synthetic.sequences import PosedMesh, SequenceRenderer, make_table_camera_pose
from waldo_ros.synthetic.shapes import (
    SHAPE_GENERATORS,
    center_mesh,
    create_box,
    generate_texture,
    revolve_profile,
    transform_mesh,
)

_SCALES, _DEPTH_UNIT_SCALES = (0.5, 0.65, 0.8, 1.25, 1.5, 2), (4, 5, 8, 10)
# The focal length's factor, and the principal point, in a camera's other modes than 640x480.
_OTHER_MODES = (1, 424, 240), (1.5, 640, 360), (0.75, 320, 180), (0.5, 160, 120), (1.125, 480, 270)


def generate_mug(rng: np.random.Generator) -> Mesh:
    """Return a plain mug whose handle points along y."""
    radius, height = rng.uniform(0.036, 0.045), rng.uniform(0.09, 0.11)
    body = revolve_profile(radius - np.array([0, 0, 0.004, 0.004]), np.array([0, height, height, 0.006]))
    bars = [((0.012, 0.026, 0.008), (0, radius + 0.011, z)) for z in (0.015, 0.045)]
    bars.append(((0.012, 0.008, 0.038), (0, radius + 0.024, 0.03)))
    handle = (transform_mesh(create_box(np.array(size)), make_translation(center)) for size, center in bars)
    return center_mesh(Mesh.concatenate([body, *handle]))


def generate_faulty_frame(mesh: Mesh, cause: Cause, seed: int) -> Frame:
    """Return a 640x480 table with two other objects, on which `mesh` is absent or has the fault of `cause`.

    A wrong texture needs a textured mesh, and an ambiguous rotation one from `generate_mug`.
    """
    rng, renderer = np.random.default_rng(seed), SequenceRenderer(seed)
    angle, position = rng.uniform(0, 360), rng.uniform(-0.04, 0.04, 2)
    if cause == Cause.AMBIGUOUS_ROTATION:
        angle, renderer.world_from_camera = rng.uniform(-10, 10), make_table_camera_pose((0, -0.62, 0.25))
    elif cause == Cause.WRONG_TEXTURE:
        mesh = replace(mesh, textures=[generate_texture(rng)])
    elif cause == Cause.WRONG_SCALE:
        mesh = transform_mesh(mesh, make_transform(rng.choice(_SCALES) * np.eye(3), 0))
    objects = [_place_on_table(mesh, position[0], position[1], angle)] * (cause != Cause.NOT_IN_VIEW)
    for x in (-0.22, 0.22):
        other = SHAPE_GENERATORS[rng.integers(len(SHAPE_GENERATORS))](rng)
        objects.append(_place_on_table(other, x, rng.uniform(0.05, 0.15), rng.uniform(0, 360)))
    frame = renderer.render_frame(objects)[0]
    if cause == Cause.WRONG_DEPTH_UNIT:
        return replace(frame, depth=frame.depth * float(rng.choice(_DEPTH_UNIT_SCALES)))
    if cause == Cause.WRONG_RESOLUTION:
        zoom, cx, cy = _OTHER_MODES[rng.integers(len(_OTHER_MODES))]
        return replace(frame, camera=Camera(zoom * frame.camera.fx, zoom * frame.camera.fy, cx, cy))
    if cause == Cause.MISALIGNED_DEPTH:
        shift = rng.choice([-1, 1]) * rng.uniform(20, 45), rng.uniform(-5, 5)
        return Alignment(rng.choice([0.64, 0.64, 0.8, 1]), shift, 0, 0).warp_depth(frame)
    return frame


def _place_on_table(mesh: Mesh, x: float, y: float, degrees: float) -> PosedMesh:
    rotation = Rotation.from_euler("z", degrees, degrees=True).as_matrix()
    return mesh, make_transform(rotation, (x, y, -mesh.vertices[:, 2].min()))
