"""Untextured test meshes, and their poses on a table."""

import numpy as np
from scipy.spatial.transform import Rotation

from waldo_ros.geometry.transforms import make_transform
from waldo_ros.synthetic.shapes import center_mesh, create_box, generate_assembly, revolve_profile

MESHES = {
    "box": create_box(np.array([0.1, 0.07, 0.05])),
    "cylinder": center_mesh(revolve_profile(np.full(2, 0.035), np.array([0, 0.1]))),
    "casting": generate_assembly(np.random.default_rng(3)),
}
SMALL_IMAGE_SIZE = 400, 300


def place_on_table(name, x, y, degrees=25):
    height = -MESHES[name].vertices[:, 2].min()
    return MESHES[name], make_transform(Rotation.from_euler("z", degrees, degrees=True).as_matrix(), (x, y, height))


def create_touching_castings(count, columns):
    step = np.ptp(MESHES["casting"].vertices, axis=0)
    grid_positions = ((k % columns - (columns - 1) / 2, k // columns - 0.8) for k in range(count))
    return [place_on_table("casting", step[0] * x, step[1] * y, 0) for x, y in grid_positions]
