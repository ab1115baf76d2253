"""The evidence for a track's pose from searches and frames, as the features of its confidence."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from waldo_ros.geometry.arrays import Array
from waldo_ros.tracking.association import PoseSupport
from waldo_ros.tracking.track import CheckEvidence, Measurement, Track, compute_view_angle
from waldo_ros.verification.track_confidence import TrackFeatures

MIN_SEARCH_LOGIT, MAX_SEARCH_LOGIT = -4.0, 7.0  # a search keeps no candidate below the first
_SEARCH_GAIN = 0.5
_MAX_LOGIT = 8.0  # a frame's logits and margins are clipped to this magnitude


@dataclass(eq=False)
class SearchEvidence:
    """A running mean of the logits that searches give a track's pose.

    A search of another side of the instance may be unable to tell its orientation, which the track knows, so it counts
    only if it contradicts the pose. A search that sees less may not detect it at all. Its deficit is kept apart from
    the mean, and has a fitted weight.
    """

    logit: float
    reference: Measurement  # the view that `logit` refers to
    deficit: float = 0.0
    last_step: float = 0.0  # by which the last search changed the probability

    def add_search(self, support: PoseSupport, measurement: Measurement) -> None:
        previous_logit = self.logit
        visible, logit = measurement.consistency.visible, compute_search_logit(support.probability)
        relative_visibility = visible / max(self.reference.consistency.visible, 0.01)
        same_visibility = float(np.interp(relative_visibility, (0.6, 0.9), (0, 1)))
        same_view = float(np.interp(compute_view_angle(measurement.pose, self.reference.pose), (4, 12), (1, 0)))
        contradiction = max(self.logit - compute_search_logit(support.compatibility), 0)
        self.deficit += _SEARCH_GAIN * ((1 - same_visibility) * visible * contradiction - self.deficit)
        if logit > self.logit:
            # A better view supersedes the earlier ones, whereas the same view repeats a measurement.
            is_repeated = same_view * same_visibility > 0.5 and relative_visibility < 1.15
            self.logit += (_SEARCH_GAIN if is_repeated else 1) * (logit - self.logit)
            self.reference = measurement
        else:
            decrease = same_view * (self.logit - logit) + (1 - same_view) * contradiction
            self.logit -= _SEARCH_GAIN * same_visibility * decrease
        self.last_step = float(expit(self.logit) - expit(previous_logit))


def compute_search_logit(probability: float) -> float:
    odds = max(probability, 1e-9) / max(1 - probability, 1e-9)
    return min(max(math.log(odds), MIN_SEARCH_LOGIT), MAX_SEARCH_LOGIT)


def compute_track_features(track: Track, evidence: SearchEvidence, switched: bool) -> Array:
    """Return a TrackFeatures vector. `switched` is whether its orientation has changed since a search confirmed it."""
    last, check = track.last, track.check or CheckEvidence(0, 0, 0, 0, 0)
    features = (
        evidence.logit,
        evidence.deficit,
        last is not track.baseline,
        _clip_logit(last.logit),
        *track.compute_logit_drops(),
        last.consistency.visible,
        max(last.consistency.free_space - track.baseline.consistency.free_space, 0),
        track.jump,
        track.is_moving * (1 - last.consistency.visible),
        *(now - then for now, then in zip(track.blind_spots, track.baseline_blind_spots, strict=True)),
        *check._replace(logit=_clip_logit(check.logit), margin=_clip_logit(check.margin)),
        switched,
    )
    return np.array(TrackFeatures._make(features))


def _clip_logit(logit: float) -> float:
    return min(max(logit, -_MAX_LOGIT), _MAX_LOGIT)
