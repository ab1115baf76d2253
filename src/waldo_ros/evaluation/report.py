"""AR and WALDO's UAR, which weights all visibility deciles equally: as a dictionary, as text and as a plot."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from waldo_ros.errors import InputError
from waldo_ros.evaluation.recall import DECILES, TargetRecall
from waldo_ros.geometry.arrays import Array
from waldo_ros.io.bop import Result

FIRST_PASTED_SCENE = 100  # by convention, scenes from this id up have occluders pasted in


def summarize_recall(
    targets: Sequence[TargetRecall],
    results: Sequence[Result],
    risk_weights: Sequence[float] | None = None,
    *,
    with_candidates: bool = False,
) -> dict[str, Any]:
    """Return the recall metrics of `targets`. Those that need depth are None if the data set has none."""
    weights = np.ones(len(DECILES)) if risk_weights is None else np.array(risk_weights, float)
    if weights.shape != (len(DECILES),) or not np.isfinite(weights).all() or weights.min() < 0 or not weights.any():
        raise InputError("risk weights are nine numbers, for deciles 1 to 9: none negative, and not all zero")
    if not targets:
        raise InputError("the data set lists no targets")
    scene, _, object_id, decile, vsd, mssd, mspd, has_correct_estimate, has_correct_candidate = np.array(
        targets, float
    ).T
    recall = (vsd + mssd + mspd) / 3
    present_deciles = np.unique(decile).astype(int)
    by_decile = np.array([recall[decile == key].mean() for key in present_deciles])
    seconds = {(result.scene, result.image): result.seconds for result in results if result.seconds >= 0}
    summary: dict[str, Any] = {
        "instances": len(targets),
        "ar": _compute_mean(recall),
        "ar_untouched": _compute_mean(recall[scene < FIRST_PASTED_SCENE]),
        "uar": _compute_mean(by_decile),
        "risk_weighted_uar": _compute_mean(by_decile, weights[present_deciles - 1]),
        "ar_vsd": _compute_mean(vsd),
        "ar_mssd": _compute_mean(mssd),
        "ar_mspd": _compute_mean(mspd),
        "seconds_per_image": _compute_mean(np.array(list(seconds.values()))),
        "by_decile": {int(key): _compute_mean(recall[decile == key]) for key in present_deciles},
        "by_object": {int(key): _compute_mean(recall[object_id == key]) for key in np.unique(object_id)},
    }
    if with_candidates:
        indicators = {
            "targets": np.ones_like(has_correct_estimate),
            "offered": has_correct_candidate,
            "chosen": has_correct_estimate,
        }
        summary["right_poses"] = {
            int(key): {name: int(indicator[decile == key].sum()) for name, indicator in indicators.items()}
            for key in present_deciles
        }
    return summary


def format_summary(summary: dict[str, Any]) -> str:
    def format_value(value: float | None) -> str:
        return "undefined" if value is None else f"{value:.5g}"

    lines = [f"{name:<20}{format_value(value)}" for name, value in summary.items() if not isinstance(value, dict)]
    lines += ["", "visible    AR"] * ("by_decile" in summary)
    for decile, recall in summary.get("by_decile", {}).items():
        counts = summary.get("right_poses", {}).get(decile, {})
        counts_text = "".join(f"  {name} {count:<4}" for name, count in counts.items())
        lines.append(f"{f'{decile * 10}-{decile * 10 + 10} %':<11}{format_value(recall):<9}{counts_text}".rstrip())
    return "\n".join(lines)


def plot_recall(targets: Sequence[TargetRecall], path: Path) -> None:
    from matplotlib.figure import Figure  # imported lazily: the import takes longer than scoring a data set

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    deciles = sorted({target.decile for target in targets})
    recalls = np.array(
        [
            np.mean([(target.vsd, target.mssd, target.mspd) for target in targets if target.decile == decile], axis=0)
            for decile in deciles
        ]
    )
    visibility = np.array(deciles) * 10 + 5
    axes.plot(visibility, recalls, ".--", linewidth=1, label=["VSD", "MSSD", "MSPD"])
    axes.plot(visibility, recalls.mean(axis=1), "ko-", label="AR")
    axes.set(xlabel="Visible (%)", ylabel="Recall", xlim=(10, 100), ylim=(0, 1.02))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)


def _compute_mean(values: Array, weights: Array | None = None) -> float | None:
    if not len(values) or np.isnan(values).any() or (weights is not None and not weights.any()):
        return None
    return round(float(np.average(values, weights=weights)), 5)
