"""The scan of a sequence of frames: segment, register, choose keyframes and fuse."""

import importlib.util
import logging
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
import torch

from waldo_ros.config import Config, load_config
from waldo_ros.errors import InputError
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.frame import Frame, check_depth_scale
from waldo_ros.geometry.mesh import Mesh
from waldo_ros.geometry.transforms import (
    invert_transform,
    make_local_frames,
    make_translation,
    normalize_vectors,
    validate_transform,
)
from waldo_ros.io.mesh_export import write_ply
from waldo_ros.io.object_files import OBJECT_FILE_SUFFIX
from waldo_ros.scanning.fusion import UNKNOWN_COLOR, fuse_keyframes
from waldo_ros.scanning.keyframe import Keyframe, View
from waldo_ros.scanning.registration import PartialModel, propose_poses
from waldo_ros.scanning.segmentation import Segmenter
from waldo_ros.scene.support import fit_support
from waldo_ros.storage import check_replaceable

_MAX_PIXELS, _MAX_KEYFRAMES, _MAX_DEFERRED_FRAMES = 1280 * 720, 48, 16
_TILE_SIDE = 256
_MAX_MATCHED_KEYFRAMES, _RELOCALIZATION_INTERVAL, _IMMEDIATE_ATTEMPTS = 8, 15, 3
_MIN_KEYFRAME_COSINE = np.cos(np.radians(15))
_MAX_SMALL_MOTION = 0.015  # the median relative change of depth between two frames of a video
_MAX_SUPPORT_GAP = 0.15  # diameters between the lowest seen point and the plane that the object rests on

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Scan:
    """The object's frame has its origin in the middle of the mesh and, if it stood on a support, z up."""

    mesh: Mesh  # its unseen sides have UNKNOWN_COLOR
    camera_from_object: list[Array | None]  # of each frame; None where the object was not registered
    keyframes: list[Keyframe]

    @property
    def seen_fraction(self) -> float:
        return float(1 - self.mesh.find_vertices_of_color(UNKNOWN_COLOR).mean())

    def draw_keyframes(self) -> Array:
        """Return an RGB mosaic of the keyframes around the object, darkened outside its masks."""
        tiles = []
        for keyframe in self.keyframes:
            left, top, width, height = cv2.boundingRect(keyframe.mask.view(np.uint8))
            image = keyframe.view.frame.rgb // np.where(keyframe.mask, 1, 3)[..., None].astype(np.uint8)
            side, center = round(1.3 * max(width, height)), (left + width / 2, top + height / 2)
            tiles.append(cv2.resize(cv2.getRectSubPix(image, (side, side), center), (_TILE_SIDE, _TILE_SIDE)))
        tiles += [0 * tiles[0]] * (-len(tiles) % (column_count := min(len(tiles), 6)))
        return np.vstack([np.hstack(tiles[k : k + column_count]) for k in range(0, len(tiles), column_count)])

    def write(self, path: str | Path) -> None:
        """Write a PLY file and its object file. Neither may exist."""
        mesh_path, object_path = get_scan_paths(Path(path))
        mesh_path.parent.mkdir(parents=True, exist_ok=True)
        color = "any" if self.keyframes[0].view.frame.shape_only else "mesh"
        object_path.write_text(f"units: mm\ncolor: {color}\nunknown_color: {list(UNKNOWN_COLOR)}\n")
        write_ply(mesh_path, self.mesh)


def get_scan_paths(path: Path) -> tuple[Path, Path]:
    """Return the files that a scan to `path` writes. A scan cannot be repeated, so none is ever replaced."""
    if path.suffix.lower() != ".ply":
        raise InputError(f"a scan is saved as a .ply file; got {path}")
    paths = path, path.with_name(path.stem + OBJECT_FILE_SUFFIX)
    check_replaceable(paths, False)
    return paths


@torch.no_grad()
def scan_object(
    frames: Iterable[Frame | tuple[Frame, Array]],
    *,
    click: Sequence[float] | None = None,
    box: Sequence[float] | None = None,
    config: Config | None = None,
) -> Scan:
    """Scan the object at `click` or in `box`, in pixels of the first frame; or else the one thing on the table.

    A frame may come with its `world_from_camera`, which is a hint for an object that stands still.
    """
    if not importlib.util.find_spec("open3d"):
        raise InputError("scanning needs Open3D: install waldo_ros[scan]")
    if click is not None and box is not None:
        raise InputError("give a click or a box, not both")
    scanner: _Scanner | None = None
    for item in frames:
        frame, pose = (item, None) if isinstance(item, Frame) else (item[0], validate_transform(item[1], "a pose"))
        check_depth_scale(frame.depth)
        view = View(frame.downscale(_MAX_PIXELS))
        if scanner:
            scanner.add_view(view, pose)
            continue
        zoom, segmenter = view.frame.depth.shape[1] / frame.depth.shape[1], Segmenter(config or load_config())
        click, box = (None if prompt is None else [zoom * value for value in prompt] for prompt in (click, box))
        scanner = _Scanner(segmenter, view, segmenter.segment_first_view(view, click, box), pose)
    if scanner is None:
        raise InputError("there is no frame to scan")
    return scanner.finish()


class _Scanner:
    def __init__(self, segmenter: Segmenter, view: View, mask: Array, world_from_camera: Array | None) -> None:
        pose, self._support_height = _choose_object_frame(view, mask)
        self._segmenter, self._keyframes = segmenter, [Keyframe(view, mask, pose)]
        self._model, self._poses = PartialModel(self._keyframes), list[Array | None]([pose])
        self._last_view, self._last_pose = view, pose
        self._world_from_object = None if world_from_camera is None else world_from_camera @ pose
        self._attempted_depth, self._repeat_count = np.zeros((0, 0)), 0
        self._rejected_directions: list[Array] = []
        self._deferred: deque[tuple[int, View, Array | None]] = deque(maxlen=_MAX_DEFERRED_FRAMES)

    def add_view(self, view: View, world_from_camera: Array | None) -> None:
        self._poses.append(self._register_view(view, world_from_camera))
        if self._poses[-1] is None:
            self._deferred.append((len(self._poses) - 1, view, world_from_camera))

    def finish(self) -> Scan:
        """A frame that overlapped no keyframe may overlap a later one, so it is tried again."""
        keyframe_count = 1
        while keyframe_count < len(self._keyframes):
            keyframe_count = len(self._keyframes)
            for index, view, world_from_camera in self._deferred:
                if self._poses[index] is None:
                    self._poses[index] = self._register_view(view, world_from_camera)
        mesh = fuse_keyframes(self._keyframes, self._support_height)
        center = (mesh.vertices.min(axis=0) + mesh.vertices.max(axis=0)) / 2
        shift = make_translation(center)
        return Scan(
            replace(mesh, vertices=mesh.vertices - center),
            [None if pose is None else pose @ shift for pose in self._poses],
            [replace(item, camera_from_object=item.camera_from_object @ shift) for item in self._keyframes],
        )

    def _register_view(self, view: View, world_from_camera: Array | None) -> Array | None:
        results = []
        if world_from_camera is not None and self._world_from_object is not None:
            pose = invert_transform(world_from_camera) @ self._world_from_object
            results.append(self._model.refine_pose(view, pose, is_measured=True))
        if _is_small_motion(self._last_view.frame.depth, view.frame.depth):
            results.append(self._model.refine_pose(view, self._last_pose, is_measured=False))
        if not any(results) and self._is_relocalization_due(view):
            keyframes = self._keyframes[:: -(len(self._keyframes) // _MAX_MATCHED_KEYFRAMES + 1)]
            results = [self._model.refine_pose(view, pose, is_measured=True) for pose in propose_poses(view, keyframes)]
        best = max(filter(None, results), key=lambda result: result.score, default=None)
        if best is None:
            return None
        self._last_view, self._last_pose, self._repeat_count = view, best.camera_from_object, 0
        self._consider_keyframe(view, best.camera_from_object)
        return best.camera_from_object

    def _is_relocalization_due(self, view: View) -> bool:
        """Matching keypoints is slow, so a video that has lost the object is tried at intervals."""
        is_repeated = _is_small_motion(self._attempted_depth, view.frame.depth)
        self._repeat_count = (self._repeat_count + 1) % _RELOCALIZATION_INTERVAL if is_repeated else 0
        self._attempted_depth = view.frame.depth
        return self._repeat_count < _IMMEDIATE_ATTEMPTS

    def _consider_keyframe(self, view: View, pose: Array) -> None:
        poses = np.stack([pose, *(keyframe.camera_from_object for keyframe in self._keyframes)])
        direction, *others = normalize_vectors(invert_transform(poses)[:, :3, 3] - self._model.center)
        is_new_side = np.max(np.array(others + self._rejected_directions) @ direction) < _MIN_KEYFRAME_COSINE
        if not is_new_side or len(self._keyframes) == _MAX_KEYFRAMES:
            return
        if (mask := self._segmenter.segment_next_view(view, pose, self._model, self._keyframes)) is None:
            self._rejected_directions.append(direction)
            return
        self._keyframes.append(Keyframe(view, mask, pose))
        self._model = PartialModel(self._keyframes)
        log.info("keyframe %d", len(self._keyframes))


def _is_small_motion(first: Array, second: Array) -> bool:
    if first.shape != second.shape or not (is_valid := (first > 0) & (second > 0)).any():
        return False
    return bool(np.median(np.abs(first[is_valid] / second[is_valid] - 1)) < _MAX_SMALL_MOTION)


def _choose_object_frame(view: View, mask: Array) -> tuple[Array, float | None]:
    """Return `camera_from_object`, and the z in that frame of the plane that the object rests on, if there is one."""
    points = view.points[mask & (view.frame.depth > 0)]
    center, diameter = points.mean(axis=0), np.linalg.norm(np.ptp(points, axis=0))
    around = ~mask & (view.frame.depth > 0) & (np.linalg.norm(view.points - center, axis=2) < 1.2 * diameter)
    support = fit_support(view.frame.depth, view.frame.camera, view.noise_scale, around)
    lowest = np.quantile(points @ support.plane[:3], 0.01) + support.plane[3]
    if 3 * np.sum(support.inliers & around) > around.sum() > 0 and abs(lowest) < _MAX_SUPPORT_GAP * diameter:
        pose = make_local_frames(center, support.plane[:3], np.array([1.0, 0, 0]))
        return pose, -float(center @ support.plane[:3] + support.plane[3])
    return make_translation(center), None
