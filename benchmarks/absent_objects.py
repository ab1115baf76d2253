"""False positives: absent meshes, one in the library at a time, in the untouched frames of a BOP data set.

python benchmarks/absent_objects.py MESHES_FROM FRAMES_FROM [--stride N]

The meshes are those of another data set, and four plain primitives.
"""

import tempfile
from pathlib import Path

import numpy as np
import typer

from waldo_ros import load_config
from waldo_ros.evaluation.localization import create_dataset_estimator
from waldo_ros.evaluation.report import FIRST_PASTED_SCENE
from waldo_ros.io.bop import list_images
from waldo_ros.io.mesh_export import write_ply
from waldo_ros.synthetic.shapes import create_box, revolve_profile
from waldo_ros.verification.report import create_detections

_ANGLES = np.linspace(0.05, np.pi - 0.05, 24)
PRIMITIVES = {
    "cube": create_box(np.full(3, 0.05)),
    "plate": create_box(np.array([0.12, 0.08, 0.01])),
    "cylinder": revolve_profile(np.full(2, 0.02), np.array([0, 0.15])),
    "sphere": revolve_profile(0.03 * np.sin(_ANGLES), 0.03 * np.cos(_ANGLES)),
}


def main(meshes_from: Path, frames_from: Path, stride: int = 1) -> None:
    estimator = create_dataset_estimator(meshes_from, None, load_config())
    with tempfile.TemporaryDirectory() as directory:
        for name, mesh in PRIMITIVES.items():
            write_ply(Path(directory, f"{name}.ply"), mesh)
            estimator.add(name, Path(directory, f"{name}.ply"))
    images = [image for image in list_images(frames_from) if image.scene < FIRST_PASTED_SCENE][::stride]
    false_positive_count = 0
    for image in images:
        frame = image.read_frame()
        for name in estimator.objects:
            result = estimator.search(frame, [name])
            for detection in create_detections(result.context, result.instances):
                if detection.confidence >= estimator.config.min_confidence:
                    print(f"scene {image.scene}, image {image.id}: {name}, confidence {detection.confidence:.2f}")
                    false_positive_count += 1
    print(f"{false_positive_count} false poses in {len(estimator.objects) * len(images)} object-frames")


if __name__ == "__main__":
    typer.run(main)
