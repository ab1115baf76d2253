"""What a search knows between its rounds."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from waldo_ros.geometry.arrays import Array
from waldo_ros.hypotheses import HypothesisBatch
from waldo_ros.kernels.launch import to_tensor
from waldo_ros.kernels.selection import keep_labels
from waldo_ros.kernels.structs import NO_INSTANCE
from waldo_ros.objects.library import ObjectLibrary
from waldo_ros.scene.scene import Scene
from waldo_ros.verification.cascade import REJECT_LOGIT
from waldo_ros.verification.confidence import compute_pose_distribution
from waldo_ros.verification.scorers import DeviceScorers
from waldo_ros.verification.selection import MAX_CANDIDATES, Instance, Selection, select_instances

MIN_CANDIDATE_LOGIT = -4.0
ACCEPT_PROBABILITY = 0.9  # an instance this likely to be present keeps its pixels in later rounds
_MANY_COPIES, _MAX_IDLE_ROUNDS = 4, 3
_UNLIMITED = 1 << 30


@dataclass(frozen=True)
class SearchRequest:
    object_indices: Sequence[int]
    counts: Mapping[int, int] | None = None  # as in BOP's localization task: the best so many, however uncertain
    priors: Sequence[tuple[int, Array]] = field(default_factory=tuple)  # object indices and centered poses to try


class SearchState:
    def __init__(self, scene: Scene, library: ObjectLibrary, request: SearchRequest, capacity: int) -> None:
        """`capacity` is the number of candidates that each object keeps from one round to the next."""
        self._scene, self._library, self._request = scene, library, request
        self._candidates = HypothesisBatch.create_empty(len(library.models), capacity, scene.device)
        self._priors = _upload_priors(request.priors, len(library.models), scene.device)
        self._remaining_counts = np.full(len(library.models), _UNLIMITED)
        for index, count in (request.counts or {}).items():
            self._remaining_counts[index] = count
        self._last_rounds = dict.fromkeys(request.object_indices, 1)
        self.round_index = 0
        self.accepted: list[Instance] = []
        self.uncertain: list[Instance] = []
        self._set_owners(torch.full_like(scene.depth, NO_INSTANCE, dtype=torch.int32))
        self.selected_owners = self.owners  # also has the labels of the uncertain instances
        self._set_active_objects(list(request.object_indices))

    @property
    def is_crowded(self) -> bool:
        """Whether every active object has many accepted instances."""
        copies = Counter(instance.best.object_index for instance in self.accepted)
        return all(copies[index] >= _MANY_COPIES for index in self.active_objects)

    def get_known_hypotheses(self) -> HypothesisBatch:
        """Return the active objects' candidates and priors.

        A round keeps only its best few, so priors join every round.
        """
        return HypothesisBatch(HypothesisBatch.concatenate(self._candidates, self._priors).records[self.active_indices])

    def set_candidates(self, batch: HypothesisBatch, searched: torch.Tensor) -> None:
        """Replace the candidates of the active objects for which `searched` is true."""
        capacity = max(batch.capacity, self._candidates.capacity)
        self._candidates = self._candidates.pad(capacity)
        records, replacements = self._candidates.records, batch.pad(capacity).records
        records[self.active_indices] = torch.where(searched[:, None, None], replacements, records[self.active_indices])

    def add_candidates(self, batch: HypothesisBatch, object_indices: torch.Tensor) -> None:
        """Give `object_indices` further candidates, from the rows of `batch`."""
        added = HypothesisBatch.create_empty(len(self._library.models), batch.capacity, batch.device)
        added.records[object_indices] = batch.records
        self._candidates = HypothesisBatch.concatenate(self._candidates, added)

    def reactivate_objects(self) -> None:
        """Make every requested object active again, unless all its instances are accepted."""
        self._set_active_objects([index for index in self._request.object_indices if self._remaining_counts[index]])

    def select_instances(self, min_logit: float = MIN_CANDIDATE_LOGIT) -> Selection:
        known = self._candidates, self.accepted, self.owners, self._remaining_counts
        return select_instances(self._scene, self._library, *known, min_logit)

    def accept(self, selection: Selection, scorers: DeviceScorers) -> None:
        """End the round: instances that are probably present keep their pixels, and finished objects are retired."""
        models = self._library.models
        gained: list[Instance] = []
        self.uncertain, self.selected_owners = [], selection.owners
        for instance in selection.instances:
            logits = compute_pose_distribution(instance, models[instance.best.object_index]).logits
            _, presence = scorers.select(instance.in_depth_hole).calibration.compute_probabilities(logits)
            (gained if presence >= ACCEPT_PROBABILITY else self.uncertain).append(instance)
        label_count = max((instance.label for instance in self.accepted), default=0) + 1 + MAX_CANDIDATES
        self.accepted += gained
        self._set_owners(keep_labels(selection.owners, [instance.label for instance in self.accepted], label_count))
        copies = Counter(instance.best.object_index for instance in self.accepted)
        for index in (instance.best.object_index for instance in gained):
            self._remaining_counts[index] -= 1
            # Reference points are sampled, so with many copies one round without a gain does not end the search.
            self._last_rounds[index] = self.round_index + min(1 + copies[index] // _MANY_COPIES, _MAX_IDLE_ROUNDS)
        self.round_index += 1
        self._set_active_objects(
            [
                index
                for index in self.active_objects
                if self._remaining_counts[index] and self.round_index <= self._last_rounds[index]
            ]
        )

    def finish(self) -> list[Instance]:
        """Return all instances. With counts, the remaining ones are the best candidates whatever their logits."""
        missing_count = sum(self._remaining_counts[index] for index in self._request.counts or ())
        if missing_count > len(self.uncertain):
            self.uncertain = self.select_instances(-np.inf).instances
        elif not self.accepted:
            # An object of another size than its mesh fits poorly, and the scale check needs a pose to start from.
            self.uncertain = self.select_instances(REJECT_LOGIT).instances
        return self.accepted + self.uncertain

    def _set_owners(self, owners: torch.Tensor) -> None:
        self.owners = owners
        self._scene.bind(owners=owners)

    def _set_active_objects(self, indices: list[int]) -> None:
        self.active_objects, self.active_indices = indices, to_tensor(indices, np.int32, self._scene.device)


def _upload_priors(priors: Sequence[tuple[int, Array]], object_count: int, device: torch.device) -> HypothesisBatch:
    capacity = max(Counter(index for index, _ in priors).values(), default=0)
    poses, counts = np.zeros((object_count, capacity, 4, 4)), np.zeros(object_count, int)
    for index, pose in priors:
        poses[index, counts[index]] = pose
        counts[index] += 1
    valid = np.arange(capacity) < counts[:, None]
    return HypothesisBatch.from_poses(poses, np.arange(object_count)[:, None], device, valid=valid)
