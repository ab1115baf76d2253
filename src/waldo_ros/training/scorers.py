"""Fitting the scorers to the poses that the estimator itself tries on a generated data set.

The poses at one location form a group, and compete in a softmax with "none of these" at logit 0. So a shape that fits
well in several ways keeps its high logits, and its confidence is divided among them.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import minimize
from torch.nn.utils.rnn import pad_sequence

from waldo_ros.errors import InputError
from waldo_ros.geometry.arrays import Array
from waldo_ros.kernels.features import FEATURE_NAMES
from waldo_ros.kernels.texture import TEXTURE_FEATURE_NAMES
from waldo_ros.training.networks import compute_logits, fit_network
from waldo_ros.training.pose_groups import PoseGroup
from waldo_ros.verification.scorers import Scorer, TextureScorer

# These need the whole frame's plane, segments or similarity, so they are 0 in tracking.
CONTEXT_FEATURES = (
    "on_plane_fraction",
    "below_plane_fraction",
    "segment_purity",
    "patch_purity",
    "feature_similarity",
    "capped_feature_similarity",
    "color_similarity",
    "plane_distance",
    "local_free_space",
    "local_overlap",
    "local_continuation",
    "overlap_ratio",
    "own_continuation_ratio",
    "observed_length",
    "hole_coverage",
)


def fit_scorers(
    groups: Sequence[PoseGroup], seed: int, texture_scorer: TextureScorer | None = None
) -> tuple[Scorer, Scorer, TextureScorer, Scorer]:
    """Return the screening, final, texture and tracking scorers. A given `texture_scorer` is kept."""
    screening, final = ([group for group in groups if group.scorer == name] for name in ("screening", "final"))
    if not (screening and final):
        raise InputError(
            "too few poses were tried to fit the scorers: give a larger data set, and leave polished above 0"
        )
    local = [group._replace(features=group.features * ~np.isin(FEATURE_NAMES, CONTEXT_FEATURES)) for group in final]
    final_scorer = _fit_pose_scorer(final, seed, texture_scorer)
    texture_scorer = texture_scorer or _fit_texture_scorer(final, final_scorer)
    return (
        _fit_pose_scorer(screening, seed),
        final_scorer,
        texture_scorer,
        _fit_pose_scorer(local, seed),
    )


def _pad_targets(groups: Sequence[PoseGroup]) -> torch.Tensor:
    return pad_sequence(
        [torch.from_numpy(group.targets).float() for group in groups], batch_first=True, padding_value=-1
    )


def _fit_pose_scorer(groups: Sequence[PoseGroup], seed: int, texture_scorer: TextureScorer | None = None) -> Scorer:
    """The logits of `texture_scorer`, if any, are added to those that are fitted."""
    texture_weights = texture_scorer.weights if texture_scorer else np.zeros(len(TEXTURE_FEATURE_NAMES))
    offsets = pad_sequence(
        [torch.from_numpy(group.texture_features @ texture_weights).float() for group in groups], batch_first=True
    )
    targets, weights = _pad_targets(groups), torch.tensor([group.weight for group in groups])

    def compute_loss(logits: torch.Tensor, batch: torch.Tensor) -> torch.Tensor:
        return _compute_group_loss(logits + offsets[batch], targets[batch], weights[batch])

    return fit_network([group.features for group in groups], compute_loss, seed)


def _fit_texture_scorer(groups: Sequence[PoseGroup], scorer: Scorer) -> TextureScorer:
    """The weights are fitted next to a scale and a bias of `scorer`'s logit, which are then left to the calibration."""
    # A resized twin has the right texture, so it says nothing about these weights.
    groups = [group for group in groups if group.texture_features.any() and group.weight == 1] or groups
    rows = (
        np.column_stack([group.texture_features, compute_logits(scorer, group.features), np.ones(len(group.targets))])
        for group in groups
    )
    inputs, targets = pad_sequence([*map(torch.from_numpy, rows)], batch_first=True), _pad_targets(groups).double()

    group_weights = torch.tensor([group.weight for group in groups])

    def compute_loss(weights: Array) -> float:
        loss = _compute_group_loss(inputs @ torch.from_numpy(weights), targets, group_weights)
        return float(loss + 1e-5 * np.sum(weights**2))

    return TextureScorer(minimize(compute_loss, np.eye(inputs.shape[-1])[-2]).x[:-2])


def _compute_group_loss(logits: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Rows are groups, padded with a target of -1."""
    logits = torch.cat([logits.masked_fill(targets < 0, -1e4), logits.new_zeros(len(logits), 1)], dim=1)
    targets = torch.cat([targets, 1 - 2 * targets.amax(dim=1, keepdim=True)], dim=1).clamp_min(1e-9)
    return -(weights * (logits.log_softmax(dim=1) + targets.log()).logsumexp(dim=1)).mean()
