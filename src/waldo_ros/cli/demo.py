"""`waldo demo` and `waldo download`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from waldo_ros.cli.options import ConfigFile, Preset, Settings, build_config


def run_demo(
    out: Annotated[Path, typer.Option(help="Directory for the scene and the overlay.")] = Path("waldo-demo"),
) -> None:
    """Find four objects in a generated scene, and compare their poses with the truth. No ROS is needed."""
    print("Loading PyTorch.", flush=True)

    from waldo_ros.demo import FIRST_RUN_MESSAGE, DemoDetection, report_pose_errors, write_demo_scene
    from waldo_ros.estimator import Estimator

    print(FIRST_RUN_MESSAGE, flush=True)
    scene, out = write_demo_scene(out)
    estimator = Estimator(scene.meshes)
    detections = estimator.estimate(scene.frame)
    demo_detections = [
        DemoDetection(detection.object, detection.camera_from_object, detection.confidence, detection.visible_fraction)
        for detection in detections
    ]
    report_pose_errors(scene, demo_detections, estimator.objects, out)
    files = {"mesh": "meshes", "rgb": "rgb.png", "depth": "depth.png", "camera": "camera.yaml", "out": "out"}
    options = " ".join(f"--{option} {shlex.quote(str(out / name))}" for option, name in files.items())
    print(f"The same from files, as for your own objects:\n  waldo estimate {options}")


def download_models(preset: Preset = "default", config: ConfigFile = None, settings: Settings = None) -> None:
    """Fetch every model that this configuration can use, so that no later command needs a network."""
    resolved_config = build_config(preset, config, settings)

    import torch
    from huggingface_hub.constants import HF_HUB_CACHE

    from waldo_ros.features.backbone import Backbone
    from waldo_ros.muse.detector import Muse

    Backbone(resolved_config.backbone, torch.device("cpu"))
    Muse({}, resolved_config, torch.device("cpu"))
    print(f"The models load. Those from the hub are in {HF_HUB_CACHE}")
