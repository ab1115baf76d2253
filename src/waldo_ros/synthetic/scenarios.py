"""Generated videos for the tracker: occlusions, hidden rotations, swaps, motion and look-alikes, with ground truth."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.frame import Frame
from waldo_ros.geometry.mesh import Mesh
from waldo_ros.geometry.transforms import make_local_frames, make_transform, make_translation, transform_points
from waldo_ros.synthetic.layouts import drop_objects
from waldo_ros.synthetic.scenes import deform_mesh
from waldo_ros.synthetic.sequences import SequenceRenderer, add_temporal_noise, make_table_camera_pose
from waldo_ros.synthetic.shapes import SHAPE_GENERATORS, create_box, generate_texture, sample_color
from waldo_ros.synthetic.texture_variants import create_texture_variant

SCENARIOS = "occlusion", "hidden rotation", "hidden swap", "visible swap", "motion", "false start"
FRAME_COUNT = 90
_IMAGE_SIZE = 480, 360
_MIN_COLOR_CHANGE = 0.2
_FRAME_RATES = 30, 30, 15, 6  # Hz
_SWEEP_STEPS, _MOTION_STEPS = 3, 14  # rendered frames


class Body(NamedTuple):
    name: str | None  # None if it is not in the library
    mesh: Mesh
    world_from_object: Array


class SequenceFrame(NamedTuple):
    frame: Frame
    seconds: float
    world_from_camera: Array
    bodies: list[Body]
    visible_fractions: list[float]


_Keyframes = list[tuple[list[Body], int]]  # the bodies that change, and for how many frames they stay so


def generate_sequence(meshes: Mapping[str, Mesh], scenario: str, seed: int) -> Iterator[SequenceFrame]:
    """Yield a video of the first two of the centered `meshes`. The first is the subject of `scenario`."""
    rng = np.random.default_rng(seed)
    renderer = SequenceRenderer(seed, _IMAGE_SIZE, roughness=rng.uniform(0.2, 1.1))
    azimuth, elevation = np.radians(rng.uniform((-130, 25), (-50, 65)))
    direction = np.array([np.cos(azimuth), np.sin(azimuth), np.tan(elevation)]) * np.cos(elevation)
    renderer.world_from_camera = make_table_camera_pose(rng.uniform(0.55, 0.75) * direction)
    names = [*list(meshes)[:2], None]
    shapes = [_create_real_object(meshes[name] if name else _generate_shape(rng), rng) for name in names]
    subject, *others = map(Body, names, shapes, drop_objects(shapes, 0.15, False, rng))
    keyframes = _Director(subject, renderer.world_from_camera[:3, 3], rng).create_keyframes(scenario)
    frame_rate, index = rng.choice(_FRAME_RATES), 0
    for keyframe_index, (bodies, count) in enumerate(keyframes, start=1):
        bodies = [*bodies, *others]
        frame, fractions = renderer.render_frame([(body.mesh, body.world_from_object) for body in bodies])
        for _ in range(count if keyframe_index < len(keyframes) else FRAME_COUNT - index):
            noisy_frame = add_temporal_noise(frame, rng)
            yield SequenceFrame(noisy_frame, index / frame_rate, renderer.world_from_camera, bodies, fractions)
            index += 1


class _Director:
    def __init__(self, subject: Body, camera_position: Array, rng: np.random.Generator) -> None:
        self._subject, self._rng, diameter = subject, rng, subject.mesh.diameter
        center = subject.world_from_object[:3, 3]
        self._occluder = create_box(np.array([1.2 * diameter, 1.2 * diameter, 0.015]), generate_texture(rng))
        # A plate between the camera and the subject, which slides along its own x axis.
        to_camera = (camera_position - center) / np.linalg.norm(camera_position - center)
        slide_direction = np.cross(to_camera, (0, 0, 1)) * rng.choice([-1, 1]) + (0, 0, rng.uniform(0, 0.8))
        self._occluder_pose = make_local_frames(center + 0.75 * diameter * to_camera, to_camera, slide_direction)

    def create_keyframes(self, scenario: str) -> _Keyframes:
        rng, subject = self._rng, self._subject
        start_count = int(rng.integers(5, 25))
        if scenario == "motion":
            return [([subject], start_count), *self._move_subject()]
        if scenario == "false start":
            look_alike = self._swap_subject()
            coverage = rng.uniform(0.3, 0.7)
            return [
                (self._occlude(look_alike, coverage), 2 * start_count),
                (self._occlude(look_alike, rng.choice([0, coverage])), 0),
            ]
        if scenario == "visible swap":
            coverage, changed = (
                rng.uniform(0, 0.7),
                self._swap_subject() if rng.random() < 0.6 else self._rotate_subject(),
            )
            start = self._occlude(subject, rng.choice([0, coverage]))
            return [
                (start, start_count),
                (self._occlude(subject, coverage), start_count),
                (self._occlude(changed, coverage), 0),
            ]
        change = {"hidden rotation": self._rotate_subject, "hidden swap": self._swap_subject}.get(scenario)
        changed = change() if change else subject
        coverage = rng.uniform(0.75, 1) if rng.random() < 0.4 else 1.1
        end_coverage = rng.uniform(0.3, 0.8) if rng.random() < 0.3 else 0
        hidden_count, step_count = int(rng.integers(1, 15)), int(rng.choice([0, _SWEEP_STEPS]))
        return [
            ([subject], start_count),
            *((self._occlude(subject, step), 2) for step in np.linspace(0, coverage, step_count + 2)[1:-1]),
            (self._occlude(subject, coverage), hidden_count),
            (self._occlude(changed, coverage), hidden_count),
            *((self._occlude(changed, step), 2) for step in np.linspace(coverage, end_coverage, step_count + 2)[1:]),
        ]

    def _occlude(self, body: Body, coverage: float) -> list[Body]:
        """Add the occluder, over about `coverage` of the subject's width."""
        offset = (0.6 + 0.7 * (0.5 - coverage)) * self._subject.mesh.diameter if coverage < 1 else 0
        occluder = Body(None, self._occluder, self._occluder_pose @ make_translation((offset, 0, 0)))
        return [body, occluder] if coverage else [body]

    def _move_subject(self) -> _Keyframes:
        """Slide and spin the subject, in half of the cases behind the occluder."""
        rng, subject = self._rng, self._subject
        velocity, spin = np.append(rng.normal(0, 0.005, 2), rng.uniform(0, 0.004)), rng.normal(0, (0.02, 0.02, 0.07))
        coverage, (rotation, position) = rng.choice([0, rng.uniform(0.3, 0.8)]), self._split_pose()
        poses = (
            make_transform(Rotation.from_rotvec(step * spin).as_matrix() @ rotation, position + step * velocity)
            for step in range(1, _MOTION_STEPS + 1)
        )
        return [(self._occlude(self._rest_on_table(subject, pose, lift=True), coverage), 1) for pose in poses]

    def _rotate_subject(self) -> Body:
        rng, (rotation, position) = self._rng, self._split_pose()
        if rng.random() < 0.25:
            rotation = rotation @ Rotation.from_rotvec(np.pi * np.eye(3)[rng.integers(3)]).as_matrix()
        else:
            angle = rng.choice([np.pi, np.pi, np.pi / 2, rng.uniform(0, 2 * np.pi)])
            rotation = Rotation.from_rotvec((0, 0, angle)).as_matrix() @ rotation
        return self._rest_on_table(self._subject, make_transform(rotation, position + rng.normal(0, 0.002, 3)))

    def _swap_subject(self) -> Body:
        """Return an object of the same shape with another texture or, for an untextured subject, of the same size."""
        mesh = self._subject.mesh
        if mesh.textures:
            replacement = create_texture_variant(mesh, self._rng)
            # A plain object's texture looks the same when it is transposed, so that would be no swap.
            if (
                np.median(np.abs(_sample_face_colors(mesh) - _sample_face_colors(replacement)).max(axis=1))
                < _MIN_COLOR_CHANGE
            ):
                replacement = replace(mesh, textures=[generate_texture(self._rng)])
        else:
            shape = _generate_shape(self._rng)
            scales = np.ptp(mesh.vertices, axis=0) / np.ptp(shape.vertices, axis=0)
            replacement = _create_real_object(Mesh.from_arrays(shape.vertices * scales, shape.faces), self._rng)
        return Body(None, replacement, self._subject.world_from_object)

    def _split_pose(self) -> tuple[Array, Array]:
        return self._subject.world_from_object[:3, :3], self._subject.world_from_object[:3, 3]

    @staticmethod
    def _rest_on_table(body: Body, pose: Array, *, lift: bool = False) -> Body:
        """With `lift`, the body may also be above the table."""
        height = transform_points(pose, body.mesh.vertices)[:, 2].min()
        return body._replace(world_from_object=make_translation((0, 0, -min(height, 0) if lift else -height)) @ pose)


def _sample_face_colors(mesh: Mesh) -> Array:
    """Return (F, 3) colors of the first texture, from 0 to 1."""
    texture, (u, v) = mesh.textures[0], (mesh.vertex_attributes[mesh.faces, 3:].mean(axis=1) % 1).T
    return texture[((1 - v) * (texture.shape[0] - 1)).astype(int), (u * (texture.shape[1] - 1)).astype(int)] / 255


def _generate_shape(rng: np.random.Generator) -> Mesh:
    return SHAPE_GENERATORS[rng.integers(len(SHAPE_GENERATORS))](rng)


def _create_real_object(mesh: Mesh, rng: np.random.Generator) -> Mesh:
    """Return `mesh` slightly deformed and, if it has no colors, in a random one."""
    mesh = deform_mesh(mesh, 0.5, rng)
    return mesh if mesh.is_textured else Mesh.from_arrays(mesh.vertices, mesh.faces, sample_color(rng))
