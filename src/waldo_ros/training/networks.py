"""The scorers' networks in torch: their evaluation, and their fit under monotonicity constraints."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from waldo_ros.geometry.arrays import Array
from waldo_ros.kernels.features import FEATURE_COUNT, FEATURE_NAMES, HIDDEN_UNIT_COUNT
from waldo_ros.verification.scorers import Scorer

_STEP_COUNTS, _BATCH_SIZE = (1000, 8000), 128  # one step for each group, within that range
_INPUT_NOISE = 0.06
_MIN_WEIGHT_DECAY = 2e-5
_TOTAL_WEIGHT_DECAY = 0.2  # divided among the groups, so that a small set overfits less

# The scorers are monotone in all but the neutral features, which is what lets them transfer to real cameras.
_NEGATIVE_FEATURES = (
    "free_space_fraction",
    "free_space_ratio",
    "shallow_occlusion_ratio",
    "normal_outlier_ratio",
    "assigned_ratio",
    "depth_residual",
    "on_plane_fraction",
    "below_plane_fraction",
    "contour_continuation_fraction",
    "contour_overhang_ratio",
    "color_outlier_score",
    "log_ambiguous_rotation_count",
    "deep_free_space_ratio",
    "plane_distance",
    "region_background_fraction",
    "region_leak_fraction",
    "local_free_space",
    "local_overlap",
    "local_continuation",
    "overlap_ratio",
    "own_continuation_ratio",
    "hole_leak_fraction",
    "buried_fraction",
)
_NEUTRAL_FEATURES = (
    "unmeasured_fraction",
    "textured",
    "model_contrast",
    "observed_contrast",
    "model_detail",
    "observed_detail",
    "log_noise_scale",
    "log_diameter",
    "log_thickness",
    "log_apparent_diameter",
)


def compute_logits(scorer: Scorer, features: Array) -> torch.Tensor:
    """Return what `kernels.features.evaluate_scorer` does, for (..., FEATURE_COUNT) `features`."""
    weights = scorer.linear, scorer.hidden, scorer.hidden_bias, scorer.output, scorer.bias
    return _evaluate_network(_normalize(features, scorer.low, scorer.high), *map(torch.as_tensor, weights))


def fit_network(
    features: Sequence[Array], compute_loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor], seed: int
) -> Scorer:
    """`compute_loss` takes the (batch, poses) logits of some of the groups in `features`, and their indices."""
    low, high = np.quantile(np.concatenate(features), [0.001, 0.999], axis=0).astype(np.float32)
    is_used, high = torch.from_numpy(high > low), np.maximum(high, low + 1e-3)
    inputs = pad_sequence([_normalize(rows, low, high) for rows in features], batch_first=True)
    generator = torch.Generator().manual_seed(seed)
    signs = torch.tensor(
        [0.0 if name in _NEUTRAL_FEATURES else -1.0 if name in _NEGATIVE_FEATURES else 1.0 for name in FEATURE_NAMES]
    )
    shapes = (FEATURE_COUNT,), (FEATURE_COUNT, HIDDEN_UNIT_COUNT), (HIDDEN_UNIT_COUNT,), (HIDDEN_UNIT_COUNT,), ()
    weights = [(0.2 * torch.randn(shape, generator=generator)).requires_grad_() for shape in shapes]
    linear, hidden, _, output, _ = weights
    step_count, weight_decay = (
        int(np.clip(len(inputs), *_STEP_COUNTS)),
        max(_TOTAL_WEIGHT_DECAY / len(inputs), _MIN_WEIGHT_DECAY),
    )
    optimizer = torch.optim.Adam(weights)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.04, total_steps=step_count)
    for _ in range(step_count):
        batch = torch.randint(len(inputs), (_BATCH_SIZE,), generator=generator)
        # Noise keeps the scorer from relying on fine distinctions, which only generated scenes would preserve.
        noisy = inputs[batch] + _INPUT_NOISE * torch.randn(_BATCH_SIZE, 1, FEATURE_COUNT, generator=generator)
        decay = weight_decay * (linear.square().sum() + 3 * hidden.square().sum() + output.square().sum())
        optimizer.zero_grad()
        (compute_loss(_evaluate_network(noisy, *weights), batch) + decay).backward()
        optimizer.step()
        schedule.step()
        with torch.no_grad():
            linear[linear * signs < 0], hidden[hidden * signs[:, None] < 0], output[output < 0] = 0, 0, 0
            linear[~is_used], hidden[~is_used] = 0, 0
    return Scorer(low, high, *(weight.detach().numpy() for weight in weights))


def _normalize(features: Array, low: Array, high: Array) -> torch.Tensor:
    return torch.from_numpy((np.clip(features, low, high) - low) / (high - low) * 2 - 1).float()


def _evaluate_network(
    inputs: torch.Tensor,
    linear: torch.Tensor,
    hidden: torch.Tensor,
    hidden_bias: torch.Tensor,
    output: torch.Tensor,
    bias: torch.Tensor,
) -> torch.Tensor:
    return inputs @ linear + torch.tanh(inputs @ hidden + hidden_bias) @ output + bias
