"""Picks from settled bins with a parallel jaw, each checked against the true solids by exact intersection.

    python benchmarks/grasps.py [--picks 200] [--seed 0] [--camera scanner] [--preset default] [--min-score 0.4]

Each pick takes the best grasp of all detections. A bin is left once it is empty or no grasp is offered.
The image shows little more than the bin. With `--min-score 0.2`, grasps whose approach leaves it are taken too.
"""

import itertools
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import typer
from manifold3d import Manifold
from manifold3d import Mesh as SolidMesh

from waldo_ros import Estimator, Gripper, load_config, rank_grasps
from waldo_ros.geometry.transforms import make_local_frames
from waldo_ros.io.mesh_export import write_ply
from waldo_ros.synthetic.bins import Bin
from waldo_ros.synthetic.machine_parts import generate_machine_part

GRIPPER = Gripper.create(opening=0.05, finger_length=0.07, finger_width=0.012, finger_thickness=0.005, palm_width=0.03)
MIN_VOLUME = 1e-9  # cubic meters, of an intersection
MARGINAL_SCORE = 0.45  # of a grasp within the margin of an obstacle
GRASP_DEPTH = 0.008  # meters past the part's bounding box


def create_solid(vertices, faces):
    return Manifold(SolidMesh(np.array(vertices, np.float32), np.array(faces, np.uint32)))


def list_grasps(mesh):
    """Return approaches from each side of the bounding box, at three positions, across each extent that fits."""
    extents, axes, grasps = np.ptp(mesh.vertices, axis=0), np.eye(3), []
    for (approach, closing, side), sign, offset in itertools.product(
        itertools.permutations(range(3)), (1, -1), (-0.3, 0, 0.3)
    ):
        if extents[closing] < GRIPPER.settings.opening - 0.006:
            depth = min(GRASP_DEPTH, 0.6 * extents[approach])
            origin = sign * axes[approach] * (depth - extents[approach] / 2) + offset * extents[side] * axes[side]
            grasps.append(make_local_frames(origin, sign * axes[approach], axes[side]))
    return grasps


def create_swept_gripper():
    steps = np.array([0, -GRIPPER.settings.approach_distance])[:, None, None] * GRIPPER.approach
    boxes = (Manifold.hull_points((box + steps).reshape(-1, 3)) for box in GRIPPER.triangles.reshape(3, -1, 3))
    return sum(boxes, Manifold())


def main(
    picks: int = 200, seed: int = 0, camera: str = "scanner", preset: str = "default", min_score: float = 0.4
) -> None:
    rng, directory, swept = np.random.default_rng(seed), tempfile.TemporaryDirectory(), create_swept_gripper()
    counts, seconds = Counter(), []
    while counts["picks"] < picks:
        mesh = generate_machine_part(rng.uniform(0.04, 0.07), rng).mesh
        if not (grasps := list_grasps(mesh)):
            continue
        write_ply(path := Path(directory.name, "part.ply"), mesh)
        estimator, solid = Estimator(path, load_config(preset)), create_solid(mesh.vertices, mesh.faces)
        pile = Bin(mesh, 20, int(rng.integers(1 << 30)), camera)
        walls = [Manifold.cube(size, True).translate(center) for size, center in pile.walls]

        def is_free(world_from_gripper, pile=pile, solid=solid, walls=walls):
            moved = swept.transform(world_from_gripper[:3])
            solids = [*walls, *(solid.transform(pose[:3]) for pose in pile.poses)]
            return all((moved ^ other).volume() < MIN_VOLUME for other in solids)

        while pile.poses and counts["picks"] < picks:
            detections, offers = estimator.estimate(frame := pile.render_frame()), []
            for detection in detections:
                start = time.perf_counter()
                best = rank_grasps(grasps, detection, frame, estimator.objects, others=detections, gripper=GRIPPER)[0]
                seconds.append(time.perf_counter() - start)
                offers.append((best, detection))
                if best.score > 0.9:
                    break
            best, detection = max(offers, key=lambda offer: offer[0].score, default=(None, None))
            if best is None or best.score < min_score:
                has_free_grasp = any(is_free(pose @ grasp) for pose in pile.poses for grasp in grasps)
                counts["not offered, though one is free" if has_free_grasp else "none is free"] += 1
                counts["of those, with no detection"] += has_free_grasp and not detections
                break
            counts["picks"] += 1
            collides = not is_free(pile.world_from_camera @ best.world_from_gripper)
            counts["collisions"] += collides
            if best.score <= MARGINAL_SCORE:
                counts.update({"marginal picks": 1, "marginal collisions": int(collides)})
            position = (pile.world_from_camera @ detection.camera_from_object)[:3, 3]
            del pile.poses[np.argmin([np.linalg.norm(pose[:3, 3] - position) for pose in pile.poses])]
        print(dict(counts), flush=True)
    print(f"ranking one instance's grasps takes a median of {1000 * np.median(seconds):.0f} ms")


if __name__ == "__main__":
    typer.run(main)
