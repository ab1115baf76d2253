"""The probability that a tracked pose is correct in the current frame.

It is the product of three: that searches were right to confirm the pose; that ICP has not drifted from it since; and
that the object was not rotated or replaced unobserved, or else that its orientation check was right. Searches are
calibrated already, so the other two can only lower the result.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from waldo_ros.geometry.arrays import Array


class TrackFeatures(NamedTuple):
    """The baseline is the last frame in which a search confirmed the track."""

    search_logit: float
    search_deficit: float  # in searches that saw less of it
    is_after_baseline: float
    frame_logit: float
    logit_drop: float  # from the baseline, except for what came with a change of view
    visible_logit_drop: float  # times the visibility relative to the baseline
    visible_fraction: float
    free_space_increase: float
    jump: float  # diameters from the prediction
    occluded_motion: float
    # The blind spots since the baseline.
    interruption_count: float
    unseen_seconds: float
    occluded_seconds: float
    discontinuity_count: float
    # The last orientation check since the baseline.
    check_logit: float
    check_margin: float
    check_logit_drop: float
    check_visible_logit_drop: float
    check_visible_fraction: float
    switched: float


# The inputs of each factor, and the sign of their weights.
DRIFT_SIGNS = {
    "frame_logit": 1,
    "logit_drop": -1,
    "visible_logit_drop": -1,
    "visible_fraction": 1,
    "free_space_increase": -1,
    "jump": -1,
    "occluded_motion": -1,
}
HAZARD_NAMES = "interruption_count", "unseen_seconds", "occluded_seconds", "discontinuity_count"
IDENTITY_SIGNS = {"check_logit": 1, "check_logit_drop": -1, "check_visible_logit_drop": -1, "check_visible_fraction": 1}
ORIENTATION_SIGNS = {"check_margin": 1, "switched": -1}

_DRIFT, _HAZARDS, _IDENTITY, _ORIENTATION = (
    np.array([TrackFeatures._fields.index(name) for name in names])
    for names in (DRIFT_SIGNS, HAZARD_NAMES, IDENTITY_SIGNS, ORIENTATION_SIGNS)
)


@dataclass(frozen=True, eq=False)
class TrackConfidence:
    """The weights of a logistic factor end with its bias."""

    deficit_weight: Array = field(metadata={"shape": (1,)})
    drift: Array = field(metadata={"shape": (len(_DRIFT) + 1,)})
    hazard_rates: Array = field(metadata={"shape": (len(_HAZARDS),)})
    identity: Array = field(metadata={"shape": (len(_IDENTITY) + 1,)})
    orientation: Array = field(metadata={"shape": (len(_ORIENTATION) + 1,)})

    def compute_probabilities(self, features: Array) -> Array:
        """`features` is (N, len(TrackFeatures._fields))."""

        def evaluate_factor(columns: Array, weights: Array) -> Array:
            return np.asarray(expit(features[:, columns] @ weights[:-1] + weights[-1]))

        search_logits, deficits, is_after_baseline = features[:, :3].T
        searched = expit(search_logits - self.deficit_weight * deficits)
        drifted = is_after_baseline * (1 - evaluate_factor(_DRIFT, self.drift))
        changed = -np.expm1(-features[:, _HAZARDS] @ self.hazard_rates)
        checked = evaluate_factor(_IDENTITY, self.identity) * evaluate_factor(_ORIENTATION, self.orientation)
        return np.asarray(searched * (1 - drifted) * (1 - changed * (1 - checked)))
