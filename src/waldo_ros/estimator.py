"""The estimator: a library of objects, the networks, and the search of a frame."""

import logging
import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from waldo_ros.config import Config, apply_device_defaults, load_config
from waldo_ros.detection import Detection
from waldo_ros.diagnosis.causes import apply_corrections, explain_misses
from waldo_ros.diagnosis.miss_log import MissLog
from waldo_ros.diagnosis.results import FrameReport, SearchedPose
from waldo_ros.errors import InputError
from waldo_ros.features.backbone import Backbone
from waldo_ros.features.pretrained import select_device
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.frame import Frame, check_depth_scale
from waldo_ros.geometry.symmetries import Symmetries
from waldo_ros.kernels.launch import get_kernel_device, load_kernels
from waldo_ros.matching.weights import DEFAULT_WEIGHTS_PATH, read_network
from waldo_ros.muse.detector import Muse
from waldo_ros.objects.library import ObjectLibrary
from waldo_ros.objects.loading import MAX_OBJECTS, Meshes, MeshFiles, check_object_count, load_models, read_meshes
from waldo_ros.objects.model import ObjectModel
from waldo_ros.objects.warm_up import create_warm_up_frame
from waldo_ros.proposals.matcher import MatcherProposer, apply_feature_head
from waldo_ros.scene.preprocessing import MIN_DEPTH_PIXELS, preprocess_frame
from waldo_ros.scene.sensor import resize_for_search
from waldo_ros.search import Networks, SearchResult, search_frame
from waldo_ros.search_state import SearchRequest
from waldo_ros.verification.cascade import Observer
from waldo_ros.verification.report import create_detections
from waldo_ros.verification.scorers import DeviceScorers, Scorers

# A diagnosis searches a frame many times, so it takes these settings where they are the lower.
_DIAGNOSIS_LIMITS = {
    "max_patches": 300,
    "pair_references": 200,
    "polished": 8,
    "rounds": 1,
    "hypotheses": 0,
    "hole_hypotheses": 0,
}
_NO_PROPOSALS = {
    "pair_references": 0,
    "keypoint_seeds": 0,
    "hole_hypotheses": 0,
    "hypotheses": 0,
    "shortlist": MAX_OBJECTS,
    "max_patches": 300,
}

log = logging.getLogger(__name__)


class Estimator:
    """Finds the objects of some mesh files in RGB-D frames. The same frame always gives the same answer."""

    def __init__(self, meshes: MeshFiles, config: Config | None = None) -> None:
        config = config or load_config()
        self._initialize(read_meshes(meshes, config), config)

    @classmethod
    def from_models(cls, models: Mapping[str, ObjectModel], config: Config) -> "Estimator":
        """Create an estimator for the `objects` of another, which must have had this one's matcher, if it has any.

        MUSE needs meshes, so it is not used.
        """
        estimator = cls.__new__(cls)
        estimator._initialize({}, config)
        estimator.objects = dict(models)
        return estimator

    def _initialize(self, meshes: Meshes, config: Config) -> None:
        self._lock = threading.RLock()  # a tracker searches in another thread than the one that adds objects
        device = select_device(config.device)
        self._kernel_device = get_kernel_device(device)
        self.config = apply_device_defaults(config, self._kernel_device.type)
        self.set_scorers(Scorers.read(config.scorer_weights))
        self.backbone, self._network = Backbone(config.backbone, device), None
        if self.config.hypotheses:
            self._network = read_network(
                Path(config.matcher_weights or DEFAULT_WEIGHTS_PATH).expanduser(), self.backbone.width
            ).to(device)
        load_kernels(self._kernel_device)
        self.miss_log = MissLog()
        self.objects = self._load_models(meshes, strict=bool(meshes))
        self.muse_meshes = {} if config.prompts == "auto" else meshes

    @property
    def symmetries(self) -> dict[str, Symmetries]:
        """In each mesh file's own frame."""
        return {name: model.symmetries.translate(model.center) for name, model in self.objects.items()}

    @cached_property
    def library(self) -> ObjectLibrary:
        return ObjectLibrary(self.objects, self.backbone.device)

    def set_scorers(self, scorers: Scorers) -> None:
        self.scorers, self._device_scorers = scorers, DeviceScorers(scorers, self._kernel_device)

    def add(self, name: str, mesh: str | Path) -> ObjectModel:
        if name in self.objects:
            raise InputError(f"there is already an object named {name!r}: remove it first, or give another name")
        check_object_count(len(self.objects) + 1)
        meshes = read_meshes({name: mesh}, self.config)
        models = self._load_models(meshes, strict=False)
        with self._lock:
            self.objects = self.objects | models  # a new dictionary, by which a tracker detects the change
            self.muse_meshes |= {} if self.config.prompts == "auto" else meshes
            self._invalidate("library", "_matcher", "_muse")
        return models[name]

    def remove(self, name: str) -> None:
        with self._lock:
            self._check_names([name])
            self.objects = {other: model for other, model in self.objects.items() if other != name}
            self.muse_meshes.pop(name, None)
            self.miss_log.forget_object(name)
            self._invalidate("library", "_matcher")

    def estimate(self, frame: Frame) -> list[Detection]:
        """Return every instance that passes `min_confidence`, best first."""
        return self.localize_objects(frame)

    def localize_objects(
        self, frame: Frame, counts: Mapping[str, int] | None = None, observer: Observer | None = None
    ) -> list[Detection]:
        """With `counts`, as in BOP's localization task, return the best so many of each named object, however
        uncertain.
        """
        detections = self._detect(frame, counts, (), observer)
        return [
            detection
            for detection in detections
            if counts is not None or detection.confidence >= self.config.min_confidence
        ]

    def estimate_with_priors(self, frame: Frame, priors: Sequence[tuple[str, Array]]) -> list[Detection]:
        """Return every instance, however uncertain.

        `priors` are objects and poses to try, like any other hypothesis.
        """
        return self._detect(frame, None, priors, None)

    def verify_poses(self, frame: Frame, poses: Sequence[tuple[str, Array]]) -> list[Detection]:
        """Refine and score only these objects' `poses`. No other pose competes, so the confidences are optimistic."""
        if not poses:
            return []
        config, names = self.config.model_copy(update=_NO_PROPOSALS), [*dict.fromkeys(name for name, _ in poses)]
        return [pose.detection for pose in self._find_poses(frame, names, priors=poses, config=config)]

    def diagnose(self, frame: Frame, *, exhaustive: bool = True) -> FrameReport:
        """Return what `estimate` does, and why each object that it leaves out was missed.

        Causes are tested by searching corrected frames, which takes several times as long. Unless `exhaustive`, that
        is done only if no object is found.
        """
        models = self.objects
        config = self.config.model_copy(
            update={name: min(getattr(self.config, name), limit) for name, limit in _DIAGNOSIS_LIMITS.items()}
        )
        report = self._create_report(models, self._find_poses(frame, [*models]))
        if (
            report.diagnoses
            and (exhaustive or not report.detections)
            and np.count_nonzero(frame.depth) >= MIN_DEPTH_PIXELS
        ):
            frame = resize_for_search(frame, models.values(), self.config.max_pixels)
            search = partial(self._find_poses, config=config if config.polished else self.config)
            return report._replace(diagnoses=apply_corrections(report.diagnoses, frame, models, search))
        return report

    @torch.no_grad()
    def search(
        self,
        frame: Frame,
        names: Sequence[str],
        counts: Mapping[str, int] | None = None,
        priors: Sequence[tuple[str, Array]] = (),
        observer: Observer | None = None,
        config: Config | None = None,
    ) -> SearchResult | None:
        """Search for the named objects. Return None if there are none, or if the frame has no depth."""
        config = config or self.config
        self._check_names([*names, *(mask.object for mask in frame.masks or () if mask.object)])
        frame = resize_for_search(frame, [self.objects[name] for name in names], config.max_pixels)
        check_depth_scale(frame.depth)
        if np.count_nonzero(frame.depth) < MIN_DEPTH_PIXELS:
            log.warning("the frame has no valid depth, so it gives no poses")
            return None
        if not names:
            return None
        indices = self.library.indices
        request = SearchRequest(
            [indices[name] for name in names],
            None if counts is None else {indices[name]: count for name, count in counts.items()},
            [(indices[name], self.objects[name].to_centered_frame(pose)) for name, pose in priors if name in indices],
        )
        matcher = self._matcher if config.hypotheses else None
        networks = Networks(self._device_scorers, matcher, self._muse if matcher and frame.masks is None else None)
        scene = preprocess_frame(frame, self.library, request.object_indices, self.backbone, config)
        return search_frame(scene, self.library, networks, config, request, observer)

    def warm_up(self, *, masked: bool = False) -> None:
        """Load every model and upload the library now, so that the first real frame does not wait for that."""
        name, model = next(iter(self.objects.items()))
        self.localize_objects(create_warm_up_frame(model, masked=masked), {name: 2})

    def _load_models(self, meshes: Meshes, *, strict: bool) -> dict[str, ObjectModel]:
        reduce_features = partial(apply_feature_head, network=self._network, config=self.config)
        return load_models(meshes, self.backbone, self.config, reduce_features, strict=strict)

    def _detect(
        self,
        frame: Frame,
        counts: Mapping[str, int] | None,
        priors: Sequence[tuple[str, Array]],
        observer: Observer | None,
    ) -> list[Detection]:
        with self._lock:
            names = [*(self.objects if counts is None else counts)]
            poses = self._find_poses(frame, names, counts, priors, observer)
            if counts is None and frame.depth.any():
                self.miss_log.add_report(self._create_report(names, poses))
        return [pose.detection for pose in poses]

    def _create_report(self, names: Iterable[str], poses: Sequence[SearchedPose]) -> FrameReport:
        detections = [pose.detection for pose in poses if pose.detection.confidence >= self.config.min_confidence]
        if detections:
            self.miss_log.check_alignment(poses[0].frame)
        return FrameReport(detections, explain_misses(names, poses, self.config.min_confidence))

    def _find_poses(self, frame: Frame, names: Sequence[str], *arguments: Any, **options: Any) -> list[SearchedPose]:
        """Return every instance, in descending order of confidence. The arguments are those of `search`."""
        with self._lock:
            if not (result := self.search(frame, names, *arguments, **options)):
                return []
        detections = create_detections(result.context, result.instances)
        poses = (SearchedPose(*pair, result.frame) for pair in zip(detections, result.instances, strict=True))
        return sorted(poses, key=lambda pose: -pose.detection.confidence)

    @cached_property
    def _matcher(self) -> MatcherProposer | None:
        return MatcherProposer(self._network, self.backbone, self.library, self.config) if self._network else None

    @cached_property
    def _muse(self) -> Muse | None:
        """Loaded by the first frame that comes without masks."""
        return Muse(self.muse_meshes, self.config, self.backbone.device) if self.muse_meshes else None

    def _invalidate(self, *cached_properties: str) -> None:
        for name in cached_properties:
            vars(self).pop(name, None)

    def _check_names(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.objects:
                raise InputError(f"no object is named {name!r}; there are {', '.join(self.objects)}")
