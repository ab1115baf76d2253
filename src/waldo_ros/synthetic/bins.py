"""A settled bin of copies of one part, under a fixed scanner, from which parts can be removed."""

from dataclasses import replace

import numpy as np

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.frame import Frame
from waldo_ros.geometry.mesh import Mesh
from waldo_ros.geometry.transforms import invert_transform, make_local_frames, make_translation
from waldo_ros.synthetic.depth_cameras import CameraType
from waldo_ros.synthetic.physics import settle_objects
from waldo_ros.synthetic.settled_scenes import IMAGE_SIZE, Arrangement, Optics, render_arrangement
from waldo_ros.synthetic.shapes import create_box, transform_mesh

_COVERAGE = 1.0  # the parts' total footprint, over the floor's area
_FIELD_OF_VIEW = 1.2  # in widths of the bin


class Bin:
    def __init__(self, mesh: Mesh, count: int, seed: int, camera_type: CameraType = "scanner") -> None:
        footprint = np.prod(np.sort(np.ptp(mesh.vertices, axis=0))[1:])
        self.half_width = max(np.sqrt(count * footprint / _COVERAGE) / 2, 0.7 * mesh.diameter)
        self.poses = settle_objects([mesh] * count, self.half_width, np.random.default_rng(seed))  # world_from_object
        self.walls = self._create_walls(0.6 * self.half_width)  # the size and the center of each
        distance = max(0.6, 8 * self.half_width)
        position = np.array([0.02, -0.05, 1]) * distance
        self.world_from_camera = make_local_frames(position, -position, np.array([1.0, 0, 0]))
        self._optics = Optics(distance, IMAGE_SIZE[1] * distance / (2 * _FIELD_OF_VIEW * self.half_width))
        self._mesh, self._seed, self._camera_type = mesh, seed, camera_type

    def render_frame(self) -> Frame:
        boxes = [transform_mesh(create_box(size), make_translation(center)) for size, center in self.walls]
        background, count = Mesh.concatenate(boxes), len(self.poses)
        background = replace(background, vertex_attributes=0.4 * background.vertex_attributes)
        arrangement = Arrangement([self._mesh] * count, self.poses, [0] * count, 0, background, True)
        rng, camera_from_world = np.random.default_rng(self._seed), invert_transform(self.world_from_camera)
        return render_arrangement(arrangement, self._camera_type, self._optics, rng, camera_from_world).frame

    def _create_walls(self, height: float) -> list[tuple[Array, Array]]:
        """The first is the floor."""
        width, thickness = 2 * self.half_width, 0.004
        walls = [(np.array([4 * width, 4 * width, width]), np.array([0, 0, -width / 2]))]
        for direction in np.array([(1, 0), (-1, 0), (0, 1), (0, -1)]):
            size = np.append(np.where(direction, thickness, width + 2 * thickness), height)
            walls.append((size, np.append(direction * (self.half_width + thickness / 2), height / 2)))
        return walls
