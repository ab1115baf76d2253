"""Generated video of objects on a table, with fixed illumination and sensor artifacts, and per-frame noise."""

from collections.abc import Sequence

import cv2
import numpy as np

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.camera import Camera
from waldo_ros.geometry.frame import Frame
from waldo_ros.geometry.mesh import Mesh
from waldo_ros.geometry.transforms import invert_transform, make_local_frames
from waldo_ros.kernels.rasterize import render_depth
from waldo_ros.objects.rendering import render_mesh
from waldo_ros.synthetic.layouts import create_background
from waldo_ros.synthetic.sensors import simulate_color_camera, simulate_depth_camera
from waldo_ros.synthetic.shapes import transform_mesh

PosedMesh = tuple[Mesh, Array]  # with `world_from_object`; the table's top is at z = 0


def make_table_camera_pose(position: Sequence[float] | Array) -> Array:
    """Return `world_from_camera` for a camera at `position` that faces the table's center."""
    return make_local_frames(np.array(position, float), (0, 0, 0.04) - np.array(position), np.array([1.0, 0, 0]))


class SequenceRenderer:
    def __init__(
        self, seed: int, size: tuple[int, int] = (640, 480), bin_spread: float = 0, roughness: float = 0.5
    ) -> None:
        self.camera = Camera(0.95 * size[0], 0.95 * size[0], size[0] / 2 - 0.5, size[1] / 2 - 0.5)
        self.world_from_camera = make_table_camera_pose((0, -0.1, 0.7) if bin_spread else (0.05, -0.45, 0.45))
        self._seed, self._shape, self._roughness = seed, size[::-1], roughness
        self._background = create_background(bin_spread or 0.25, bool(bin_spread), np.random.default_rng(seed))

    def render_frame(self, objects: Sequence[PosedMesh]) -> tuple[Frame, list[float]]:
        """Return the frame, and the visible fraction of each of `objects`."""
        camera_from_world, rng = invert_transform(self.world_from_camera), np.random.default_rng(self._seed)
        scene_mesh = Mesh.concatenate([self._background, *(transform_mesh(*posed_mesh) for posed_mesh in objects)])
        scene, fractions = render_mesh(scene_mesh, camera_from_world, self.camera, *self._shape), []
        for mesh, pose in objects:
            window, object_depth = render_depth(
                mesh.vertices, mesh.faces, camera_from_world @ pose, self.camera.intrinsics, self._shape
            )
            visible_count = np.count_nonzero((object_depth > 0) & (object_depth < scene.depth[window] + 1e-4))
            fractions.append(int(visible_count) / max(int(np.count_nonzero(object_depth)), 1))
        return Frame(
            simulate_color_camera(scene, self.camera, rng),
            simulate_depth_camera(scene, self.camera, self._roughness, rng),
            self.camera,
        ), fractions


def add_temporal_noise(frame: Frame, rng: np.random.Generator) -> Frame:
    """Add per-pixel and smooth depth noise (1.5 and 1 mm at 1 m), one-pixel edge jitter, and color noise."""
    shape = frame.depth.shape

    def sample_noise(cell_size: int) -> Array:
        return cv2.resize(rng.standard_normal((shape[0] // cell_size, shape[1] // cell_size), np.float32), shape[::-1])

    v, u = np.indices(shape, np.float32)
    depth: Array = cv2.remap(frame.depth, u + 0.6 * sample_noise(4), v + 0.6 * sample_noise(4), cv2.INTER_NEAREST)
    depth += (0.0015 * sample_noise(1) + 0.001 * sample_noise(16)) * depth
    return Frame(np.clip(frame.rgb + 3 * sample_noise(1)[..., None], 0, 255).astype(np.uint8), depth, frame.camera)
