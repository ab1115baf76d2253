"""A generated frame and two objects, with what the Numba kernels of release 0.3.0 (commit 0d6cf94) computed for them.

The frame is a window of the demo scene. Each object has 24 perturbed poses, the view from its true pose, a random
similarity table of 16 palette and 16 feature rows, and a scene cloud. Every seventh column of pixels is masked out.
"""

from pathlib import Path

import numpy as np

from waldo_ros.hypotheses import HypothesisBatch
from waldo_ros.kernels.launch import CPU, pack_struct, to_tensor
from waldo_ros.kernels.preprocessing import build_blur_levels, compute_normals
from waldo_ros.kernels.structs import LibraryData, SceneData, ViewData

RECORDED = dict(np.load(Path(__file__).parent / "data" / "release_0_3" / "kernels.npz"))
OBJECT_NAMES = "carton", "casting"
INTRINSICS = tuple(RECORDED["intrinsics"].tolist())


def floats(values):
    return to_tensor(values, np.float32)


def integers(values):
    return to_tensor(values, np.int32)


def create_scene_data(depth, rgb, intrinsics, **fields):
    normals, images = compute_normals(floats(depth), intrinsics), build_blur_levels(floats(rgb / 255), 4)
    return pack_struct(
        SceneData, intrinsics=intrinsics, noise_scale=1.0, depth=floats(depth), normals=normals, images=images, **fields
    )


class ReferenceCase:
    def __init__(self, name):
        self.recorded = recorded = {
            key.split(".")[1]: value for key, value in RECORDED.items() if key.startswith(f"{name}.")
        }
        rows, columns = np.indices(RECORDED["depth"].shape)
        segmentations = [RECORDED[key] for key in ("segments", "color_patches")]
        labels = [part[rows // 2, columns // 2] for part in segmentations]
        labels += [(rows // 8 + columns // 8) % 16, 16 + (rows // 14 * 3 + columns // 14) % 16]
        label_count = np.max(segmentations) + 1
        self.scene = create_scene_data(
            RECORDED["depth"] / 1e4,
            RECORDED["rgb"],
            INTRINSICS,
            allowed=to_tensor([columns % 7 != 0], np.uint8),
            labels=integers(np.stack(labels, axis=-1)),
            label_sizes=integers([4 * np.bincount(part.ravel(), minlength=label_count) for part in segmentations]),
            plane=floats([RECORDED["plane"]]),
            on_plane=to_tensor(RECORDED["on_plane"], np.uint8),
            similarity=to_tensor(recorded["similarity"].reshape(32, -1), np.uint8),
            first_columns=integers([0]),
        )
        self.library = pack_struct(
            LibraryData,
            diameters=floats([recorded["diameter"]]),
            thicknesses=floats([recorded["diameter"]]),
            declared_tolerances=floats([0]),
            extents=floats([np.abs(recorded["points"]).max(axis=0)]),
            areas=floats([recorded["area"]]),
            textured=integers([recorded["textured"]]),
            point_offsets=integers([0, len(recorded["points"])]),
            points=floats(recorded["points"]),
            normals=floats(recorded["normals"]),
            colors=floats(recorded["colors"].swapaxes(0, 1)),
            anchor_indices=integers(recorded["anchor_indices"]),
            anchor_offsets=integers([0, len(recorded["anchor_points"])]),
            vertex_offsets=integers([0, len(recorded["vertices"])]),
            vertices=floats(recorded["vertices"]),
            face_offsets=integers([0, len(recorded["faces"])]),
            faces=integers(recorded["faces"]),
            known_face_counts=integers([len(recorded["faces"])]),
            ambiguous_rotation_offsets=integers([0, recorded["ambiguous_rotation_count"]]),
        )
        self.views = pack_struct(
            ViewData, points=integers([recorded["visible_points"]]), contours=floats([recorded["contour"]])
        )

    def create_batch(self, poses=None, **fields):
        return HypothesisBatch.from_poses(
            (self.recorded["initial_poses"] if poses is None else poses)[None], 0, CPU, **fields
        )
