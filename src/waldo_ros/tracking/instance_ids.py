"""One id for each instance, whichever cameras track it."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from waldo_ros.geometry.transforms import translate_covariance
from waldo_ros.objects.model import ObjectModel
from waldo_ros.tracking.results import State, TrackedObject

TrackKey = tuple[str, str]  # the camera's frame id, and the instance's in that camera's tracker
_MAX_REIDENTIFICATION_DISTANCE = 0.25  # diameters
_GONE_UPDATE_COUNT = 60  # for which an instance that no camera knows any more is listed as gone


@dataclass(eq=False)
class _Entry:
    last_confirmed: TrackedObject
    keys: set[TrackKey]
    orphan_count: int = 0  # updates since it lost its last track


class InstanceIds:
    def __init__(self) -> None:
        self._entries: list[_Entry] = []  # oldest first
        self._id_counts: Counter[str] = Counter()

    def assign_ids(
        self,
        confirmed: Sequence[tuple[TrackedObject, Collection[TrackKey]]],
        states: Mapping[TrackKey, State],
        models: Mapping[str, ObjectModel],
        is_absent: Callable[[TrackedObject], bool],
    ) -> tuple[list[TrackedObject], list[TrackedObject]]:
        """Return the `confirmed` instances with their ids, and the lost ones.

        `states` has every track of every camera. `is_absent` tells whether some camera sees through an instance.
        """
        unassigned = [entry for entry in self._entries if entry.last_confirmed.object in models]
        self._entries, entries = [*unassigned], list[_Entry | None]()
        for _, keys in confirmed:
            entries.append(entry := next((entry for entry in unassigned if not entry.keys.isdisjoint(keys)), None))
            unassigned = [other for other in unassigned if other is not entry]
        taken, objects = {key for _, keys in confirmed for key in keys}, []
        for (instance, keys), entry in zip(confirmed, entries, strict=True):
            entry = entry or self._reidentify(instance, unassigned, models[instance.object])
            unassigned = [other for other in unassigned if other is not entry]
            entry.keys, entry.orphan_count = {key for key in entry.keys - taken if key in states} | {*keys}, 0
            entry.keys = {key for key in entry.keys if states[key] != State.GONE}
            entry.last_confirmed = _keep_orientation(instance, entry.last_confirmed, models[instance.object])
            objects.append(entry.last_confirmed)
        lost = []
        for entry in unassigned:
            entry.keys = {key for key in entry.keys - taken if key in states}
            entry.orphan_count = 0 if entry.keys else entry.orphan_count + 1
            is_gone = not entry.keys or any(states[key] == State.GONE for key in entry.keys)
            state = State.GONE if is_gone or is_absent(entry.last_confirmed) else State.HIDDEN
            lost.append(entry.last_confirmed.mark_lost(state))
        self._entries = [entry for entry in self._entries if entry.orphan_count < _GONE_UPDATE_COUNT]
        return objects, lost

    def _reidentify(self, instance: TrackedObject, lost: Sequence[_Entry], model: ObjectModel) -> _Entry:
        """Return the entry of the lost instance that was at the position of `instance`, or else a new one."""

        def compute_distance(entry: _Entry) -> float:
            offset = model.to_centered_frame(entry.last_confirmed.world_from_object - instance.world_from_object)
            return float(np.linalg.norm(offset[:3, 3]))

        copies = (entry for entry in lost if entry.last_confirmed.object == instance.object)
        nearest = min(copies, key=compute_distance, default=None)
        if nearest and compute_distance(nearest) < _MAX_REIDENTIFICATION_DISTANCE * model.diameter:
            return nearest
        self._entries.append(_Entry(replace(instance, id=self._id_counts[instance.object]), set()))
        self._id_counts[instance.object] += 1
        return self._entries[-1]


def _keep_orientation(instance: TrackedObject, previous: TrackedObject, model: ObjectModel) -> TrackedObject:
    """Return `instance` with the id of `previous`, and in the symmetric pose that is nearest to that one's."""
    symmetries = model.symmetries.translate(model.center)
    pose = symmetries.find_nearest_equivalent(instance.world_from_object, previous.world_from_object)
    hypotheses = instance.hypotheses[0]._replace(world_from_object=pose), *instance.hypotheses[1:]
    covariance = translate_covariance(instance.covariance, instance.world_from_object[:3, 3] - pose[:3, 3])
    return replace(instance, id=previous.id, world_from_object=pose, hypotheses=hypotheses, covariance=covariance)
