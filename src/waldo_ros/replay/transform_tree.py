"""tf2's buffer, for bags that are read without ROS."""

import math
from bisect import bisect_right, insort
from collections.abc import Iterable
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from waldo_ros.errors import InputError
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.transforms import apply_motion, compute_motion, invert_transform
from waldo_ros.streams.messages import get_frame_id, get_stamp
from waldo_ros.streams.transforms import decode_transform

_CACHE_NANOSECONDS = 10 * 10**9
_QUATERNION_TOLERANCE = 0.01  # of its squared norm
_get_sample_stamp = attrgetter("stamp")


class _Sample(NamedTuple):
    stamp: int
    parent: str
    transform: Any


class TransformTree:
    """As in tf2, each sample has its own parent, invalid samples are ignored, and a stamp of 0 means the latest."""

    def __init__(self) -> None:
        self._static: dict[str, _Sample] = {}
        self._dynamic: dict[str, list[_Sample]] = {}

    def add_transforms(self, transforms: Iterable[Any], *, static: bool) -> None:
        for stamped in filter(_is_valid, transforms):
            child = stamped.child_frame_id.lstrip("/")
            sample = _Sample(get_stamp(stamped), get_frame_id(stamped), stamped.transform)
            (self._dynamic if static else self._static).pop(child, None)
            if static:
                self._static[child] = sample
                continue
            samples = self._dynamic.setdefault(child, [])
            if samples and sample.stamp < samples[-1].stamp - _CACHE_NANOSECONDS:
                samples.clear()  # time has jumped back
            insort(samples, sample, key=_get_sample_stamp)
            while samples[0].stamp < samples[-1].stamp - _CACHE_NANOSECONDS:
                del samples[0]

    def lookup_transform(self, target: str, source: str, stamp: int) -> Array:
        """Return `target_from_source` (4, 4) at `stamp`, in nanoseconds."""
        chains = self._find_chains(target, source, stamp)
        if not stamp:
            latest = (self._dynamic[child][-1].stamp for chain in chains for child in chain if child in self._dynamic)
            stamp = min(filter(None, latest), default=0)
            chains = self._find_chains(target, source, stamp)
        poses = [np.eye(4), np.eye(4)]
        for index, chain in enumerate(chains):
            for child in chain:
                poses[index] = self._interpolate_transform(child, stamp) @ poses[index]
        return invert_transform(poses[0]) @ poses[1]

    def _find_chains(self, target: str, source: str, stamp: int) -> tuple[list[str], list[str]]:
        """Return the frames from `target` and from `source` up to their common ancestor, without that."""
        chains = [target], [source]
        for chain in chains:
            while (samples := self._find_samples(chain[-1], stamp)) and samples[0].parent not in chain:
                chain.append(samples[0].parent)
        if (ancestor := next((frame for frame in chains[1] if frame in chains[0]), None)) is None:
            raise InputError(f"no transform from {source!r} to {target!r}: TF does not connect them")
        return chains[0][: chains[0].index(ancestor)], chains[1][: chains[1].index(ancestor)]

    def _find_samples(self, child: str, stamp: int) -> list[_Sample]:
        """Return the last sample at or before `stamp` (or else the first), and the one after it."""
        if child in self._static:
            return [self._static[child]]
        samples = self._dynamic.get(child, [])
        index = max(bisect_right(samples, stamp or math.inf, key=_get_sample_stamp) - 1, 0)
        return samples[index : index + 2]

    def _interpolate_transform(self, child: str, stamp: int) -> Array:
        samples = self._find_samples(child, stamp)
        before, after, start = samples[0], samples[-1], decode_transform(samples[0].transform)
        if child in self._static or stamp in (0, before.stamp):
            return start
        if not before.stamp < stamp < after.stamp:
            raise InputError(f"no transform from {child!r} to {before.parent!r} at the time of the image")
        if before.parent != after.parent:
            return start
        fraction = (stamp - before.stamp) / (after.stamp - before.stamp)
        return apply_motion(start, fraction * compute_motion(start, decode_transform(after.transform)))


def _is_valid(stamped: Any) -> bool:
    position, rotation = stamped.transform.translation, stamped.transform.rotation
    squared_norm = math.hypot(rotation.x, rotation.y, rotation.z, rotation.w) ** 2
    has_two_frames = len({"", get_frame_id(stamped), stamped.child_frame_id.lstrip("/")}) == 3
    is_finite = math.isfinite(position.x + position.y + position.z)
    return has_two_frames and is_finite and abs(squared_norm - 1) < _QUATERNION_TOLERANCE
