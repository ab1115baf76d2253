"""The tracker's results. Poses are (4, 4), in meters, and refer to the mesh file's coordinate frame."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import NamedTuple

from waldo_ros.geometry.arrays import Array
from waldo_ros.objects.model import ObjectModel
from waldo_ros.tracking.stamped_frame import StampedFrame


class State(IntEnum):
    TRACKED = 0
    HIDDEN = 1  # lost or unconfirmed; it may still be at its last confirmed pose
    GONE = 2  # lost, and that space was seen to be empty or holds another instance


class WeightedPose(NamedTuple):
    world_from_object: Array
    weight: float


@dataclass(frozen=True, eq=False)
class TrackedObject:
    object: str
    id: int  # counts from 0 for each object
    state: State
    world_from_object: Array  # of a lost instance, the last confirmed pose
    confidence: float  # the probability that this pose is correct in this frame
    presence: float
    visible_fraction: float
    covariance: Array  # (6, 6) along and about the world's axes
    hypotheses: tuple[WeightedPose, ...]
    covered_by: tuple[str, ...]  # the frame ids of the instances that lie on it
    verified_at: int  # the stamp, in nanoseconds, of the last frame in which a search confirmed it

    @property
    def frame_id(self) -> str:
        return format_frame_id(self.object, self.id)

    def mark_lost(self, state: State = State.HIDDEN) -> "TrackedObject":
        return replace(self, state=state, confidence=0.0, presence=0.0, visible_fraction=0.0, covered_by=())


@dataclass(frozen=True, eq=False)
class TrackingResult:
    stamped_frame: StampedFrame
    objects: list[TrackedObject]  # at or over `min_confidence`: uncovered first, and then the most visible
    lost: list[TrackedObject]  # all other instances
    unconfirmed: list[TrackedObject]  # the current estimates of those `lost` that are tracked under `min_confidence`
    models: Mapping[str, ObjectModel]
    searched_at: int  # the stamp of the last frame that was searched
    # With several cameras: the frame that shows each of `objects` best, by its frame id.
    best_frames: Mapping[str, StampedFrame] = field(default_factory=dict)

    def expire(self) -> "TrackingResult":
        """Return this result with every tracked instance hidden."""
        hidden = [instance.mark_lost() for instance in self.objects]
        return replace(self, objects=[], lost=hidden + self.lost, unconfirmed=[])


def format_frame_id(name: str, instance_id: int) -> str:
    # TF's tools split names at spaces and slashes, and write them unquoted into YAML.
    return re.sub(r"[^\w.-]", "_", f"{name}_{instance_id}")
