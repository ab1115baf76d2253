"""Console and file output of the demos, with or without ROS."""

import tempfile
from collections.abc import Mapping, Sequence
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml
from PIL import Image

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.frame import Frame
from waldo_ros.geometry.transforms import compute_motion
from waldo_ros.io.overlays import is_overlay, write_overlay
from waldo_ros.objects.model import ObjectModel
from waldo_ros.storage import write_atomically
from waldo_ros.synthetic.demo_scene import DemoScene, create_demo_scene
from waldo_ros.visualization import OverlayInstance, draw_instances

FIRST_RUN_MESSAGE = "Onboarding four generated objects. A first run also downloads DINOv2 and compiles the kernels."


class DemoDetection(NamedTuple):
    object: str
    camera_from_object: Array
    confidence: float
    visible_fraction: float


def save_frame(frame: Frame, directory: Path) -> None:
    """Write `frame` to `directory` as rgb.png, depth.png (millimeters) and camera.yaml."""
    Image.fromarray(frame.rgb).save(directory / "rgb.png")
    Image.fromarray(np.rint(frame.depth * 1000).astype(np.uint16)).save(directory / "depth.png")
    camera_info = {
        "width": frame.depth.shape[1],
        "height": frame.depth.shape[0],
        "k": frame.camera.matrix.ravel().tolist(),
    }
    (directory / "camera.yaml").write_text(yaml.safe_dump(camera_info, default_flow_style=None))


def write_demo_scene(directory: Path) -> tuple[DemoScene, Path]:
    """Write the scene's files, and return where. That is a subdirectory if `directory` has others of the same names."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        staging = Path(temporary_directory)
        scene = create_demo_scene(staging / "meshes")
        save_frame(scene.frame, staging)
        contents = {path.relative_to(staging): path.read_bytes() for path in staging.rglob("*.*")}
    candidates = chain([directory], (directory / f"demo-{index}" for index in count(1)))
    directory = next(candidate for candidate in candidates if not _has_other_files(candidate, contents))
    for name, content in contents.items():
        write_atomically(directory / name, content)
    return scene._replace(meshes=[directory / path.relative_to(staging) for path in scene.meshes]), directory


def _has_other_files(directory: Path, contents: Mapping[Path, bytes]) -> bool:
    """A mesh of the user's counts too, since the printed command would search for it."""
    paths = filter(Path.exists, [*(directory / name for name in contents), *directory.glob("meshes/*")])
    if any(path.is_dir() or path.read_bytes() != contents.get(path.relative_to(directory)) for path in paths):
        return True
    return (directory / "overlay.png").exists() and not is_overlay(directory / "overlay.png")


def report_pose_errors(
    scene: DemoScene, detections: Sequence[DemoDetection], models: Mapping[str, ObjectModel], output_directory: Path
) -> None:
    """Print each detection's error against the ground truth, and write overlay.png to `output_directory`."""
    print(f"\n{'object':<11}{'x, y, z (m)':<25}{'confidence':<12}{'visible':<9}error")
    overlay_instances = []
    for color_index, (name, pose, confidence, visible_fraction) in enumerate(detections):
        translation_error, rotation_error = np.linalg.norm(
            compute_motion(scene.ground_truths[name].camera_from_object, pose).reshape(2, 3), axis=1
        )
        position = ", ".join(f"{value:6.3f}" for value in pose[:3, 3])
        error = f"{1000 * translation_error:.1f} mm, {np.degrees(rotation_error):.1f} deg"
        print(f"{name:<11}{position:<25}{confidence:<12.2f}{visible_fraction:<9.0%}{error}")
        overlay_instances.append(OverlayInstance(models[name], pose, f"{name} {confidence:.2f}", color_index))
    for name in sorted(scene.ground_truths.keys() - {detection.object for detection in detections}):
        print(f"{name} is {scene.ground_truths[name].visible_fraction:.0%} visible, and was not reported")
    write_overlay(output_directory / "overlay.png", draw_instances(scene.frame, overlay_instances))
    print(f"\nOverlay: {output_directory / 'overlay.png'}")
