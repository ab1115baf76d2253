"""The symmetries detected for a directory of BOP models, against those that its models_info.json lists.

    python benchmarks/symmetries.py MODELS

Where they differ, it prints how far the unmatched symmetries displace the surface.
"""

from pathlib import Path

import numpy as np
import typer
from scipy.spatial import cKDTree

from waldo_ros.evaluation.pose_errors import read_evaluation_model
from waldo_ros.geometry.transforms import make_translation, transform_points
from waldo_ros.io.bop import get_model_path, read_json
from waldo_ros.io.mesh_files import read_mesh
from waldo_ros.objects.surface import sample_surface
from waldo_ros.objects.symmetry_search import find_symmetries
from waldo_ros.objects.templates import compute_template_poses, render_template

MAX_EQUIVALENT_DISTANCE = 0.08  # diameters


def main(models: Path) -> None:
    for key, info in read_json(models / "models_info.json").items():
        mesh, center = read_mesh(get_model_path(models, int(key)), "mm")
        templates = [render_template(mesh, pose, mesh.is_textured) for pose in compute_template_poses(mesh)]
        surface = sample_surface(templates, mesh.diameter)[0]
        symmetries, control_points = find_symmetries(surface), surface.points[:12]
        detected = symmetries.sample_transforms(24)
        listed = (
            make_translation(-center)
            @ read_evaluation_model(get_model_path(models, int(key)), info).symmetries
            @ make_translation(center)
        )
        missed = listed[
            symmetries.compute_distances(listed, np.eye(4)[None], control_points)[:, 0]
            > MAX_EQUIVALENT_DISTANCE * mesh.diameter
        ]
        distances = (
            np.linalg.norm(transform_points(detected[:, None] - listed, control_points), axis=-1)
            .max(axis=-1)
            .min(axis=1)
        )
        differences = []
        for name, transforms in [
            ("listed only", missed[:: len(missed) // 12 + 1]),
            ("found only", detected[distances > MAX_EQUIVALENT_DISTANCE * mesh.diameter]),
        ]:
            if len(transforms):
                residuals = cKDTree(surface.points).query(transform_points(transforms, surface.points[:2000]))[0]
                differences.append(
                    f"{name}: {np.mean(residuals > 0.002):.1%} moves over 2 mm, at most {1000 * residuals.max():.0f} mm"
                )
        print(key, symmetries.describe(), "|", "; ".join(differences) or "agrees")


if __name__ == "__main__":
    typer.run(main)
