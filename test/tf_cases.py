"""Transforms, and what tf2 returns for them: the rules of its cache.cpp and buffer_core.cpp, with values worked out."""

import numpy as np
from scipy.spatial.transform import Rotation

from waldo_ros.geometry.transforms import make_transform

# Parent, child, second (None is static), x, and degrees about z.
SAMPLES = [
    ("base", "bin", None, 7, 0),
    ("/hand", "/camera", None, 1, 0),
    ("base", "hand", 3, 4, 120),
    ("base", "hand", 1, 0, 0),
    ("base", "hand", 2, np.nan, 0),  # ignored
    ("base", "belt", 1, 10, 0),
    ("base", "belt", 5, 50, 0),
    ("bin", "part", 1, 0.5, 0),
    ("belt", "part", 4, 0.25, 0),
    ("belt", "part", 5, 0.25, 0),
]
# Target, source, second, and the source's x and y (None is an error).
LOOKUPS = [
    ("base", "hand", 2, (2, 0)),
    ("bin", "camera", 2, (2 + 0.5 - 7, np.sqrt(0.75))),
    ("base", "hand", 3.5, None),
    ("base", "hand", 0.5, None),
    ("base", "bin", 99, (7, 0)),
    ("base", "elsewhere", 2, None),
    # Between samples with different parents, the earlier one holds.
    ("base", "part", 2, (7.5, 0)),
    ("base", "part", 4.5, (45.25, 0)),
    # Time 0 is the latest that all links of the chain have.
    ("base", "belt", 0, (50, 0)),
    ("belt", "hand", 0, (4 - 30, 0)),
]


def make_pose(x, degrees):
    return make_transform(Rotation.from_euler("z", degrees, degrees=True).as_matrix(), (x, 0, 0))
