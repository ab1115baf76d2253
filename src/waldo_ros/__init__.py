"""6D poses of unseen, occluded objects from a mesh and an RGB-D camera."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

# The generated `waldo_ros.msg` may be installed in a different directory from the sources.
__path__ = pkgutil.extend_path(__path__, __name__)

if TYPE_CHECKING:
    from waldo_ros.config import Config, load_config
    from waldo_ros.detection import Detection, Hypothesis
    from waldo_ros.diagnosis.results import Cause, Diagnosis
    from waldo_ros.errors import WaldoError
    from waldo_ros.estimator import Estimator
    from waldo_ros.frame_files import read_frame
    from waldo_ros.geometry.camera import Camera
    from waldo_ros.geometry.frame import Frame, Mask
    from waldo_ros.multiview.estimation import estimate_views
    from waldo_ros.picking.gripper import Gripper
    from waldo_ros.picking.ranking import rank_grasps
    from waldo_ros.scanning.scanner import scan_object
    from waldo_ros.tracking.multi_camera import MultiCameraTracker
    from waldo_ros.tracking.tracker import Tracker

__all__ = [
    "Camera",
    "Cause",
    "Config",
    "Detection",
    "Diagnosis",
    "Estimator",
    "Frame",
    "Gripper",
    "Hypothesis",
    "Mask",
    "MultiCameraTracker",
    "Tracker",
    "WaldoError",
    "estimate_views",
    "load_config",
    "rank_grasps",
    "read_frame",
    "scan_object",
]

# Imported lazily, so that `waldo --help` and users of the messages do not import torch.
_MODULE_BY_NAME = {
    "Camera": "geometry.camera",
    "Cause": "diagnosis.results",
    "Config": "config",
    "Diagnosis": "diagnosis.results",
    "Detection": "detection",
    "Estimator": "estimator",
    "Frame": "geometry.frame",
    "Gripper": "picking.gripper",
    "rank_grasps": "picking.ranking",
    "Hypothesis": "detection",
    "Mask": "geometry.frame",
    "MultiCameraTracker": "tracking.multi_camera",
    "estimate_views": "multiview.estimation",
    "scan_object": "scanning.scanner",
    "Tracker": "tracking.tracker",
    "WaldoError": "errors",
    "load_config": "config",
    "read_frame": "frame_files",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
