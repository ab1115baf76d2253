"""A small frame of one object, on which models and kernels are loaded before a real frame waits for them."""

import numpy as np

from waldo_ros.geometry.camera import Camera
from waldo_ros.geometry.frame import MIN_MEDIAN_DEPTH, Frame, Mask
from waldo_ros.geometry.mesh import Mesh
from waldo_ros.geometry.transforms import make_translation
from waldo_ros.objects.model import ObjectModel
from waldo_ros.objects.rendering import render_mesh


def create_warm_up_frame(model: ObjectModel, *, masked: bool = False) -> Frame:
    distance = max(2 * model.diameter, 2 * MIN_MEDIAN_DEPTH)
    focal_length = 80 * distance / model.diameter
    camera, pose = Camera(focal_length, focal_length, 80, 60), make_translation((0, 0, distance))
    rendering = render_mesh(Mesh.from_arrays(*model.simplified_mesh), pose, camera, 120, 160)
    rgb = (np.abs(rendering.normals) * 255).astype(np.uint8)
    depth = np.where(rendering.depth, rendering.depth, distance + model.diameter)
    return Frame(rgb, depth, camera, [Mask(rendering.depth)] if masked else None)
