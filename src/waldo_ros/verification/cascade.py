"""The cascade that refines, scores and prunes a hypothesis batch. Search and tracking differ only in its table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from waldo_ros.hypotheses import HypothesisBatch
from waldo_ros.kernels.features import FEATURE_COUNT
from waldo_ros.kernels.nms import Suppression, expand_poses, suppress_duplicate_poses
from waldo_ros.kernels.refine import RefinementStep, refine_poses
from waldo_ros.kernels.texture import TEXTURE_FEATURE_NAMES, score_texture
from waldo_ros.kernels.verify import verify_poses
from waldo_ros.kernels.visibility import update_visibility
from waldo_ros.objects.library import ObjectLibrary
from waldo_ros.objects.views import ViewBuffer
from waldo_ros.verification.scorers import DeviceScorers, ScorerName

REJECT_LOGIT = -7.0
RENDERED_POINT_COUNT, RENDERED_CONTOUR_COUNT = 1500, 160
_MAX_VIEW_DEGREES = 4.0


class Expansion(NamedTuple):
    """Sets the batch aside, and continues with its leading hypotheses under each of their object's `transforms`."""

    transforms: Literal["ambiguous_rotations", "near_symmetries"]
    leaders: Suppression
    capacity: int


class Scoring(NamedTuple):
    scorer: ScorerName
    point_count: int = RENDERED_POINT_COUNT  # at most
    contour_count: int = RENDERED_CONTOUR_COUNT
    texture: bool = False  # add the texture scorer's logit


class CascadeStage(NamedTuple):
    """The steps run in the order of these fields, and each is optional."""

    expansion: Expansion | None = None
    render_views: bool = False  # each hypothesis gets its exact view, in place of the nearest precomputed one
    schedule: tuple[RefinementStep, ...] = ()
    scoring: Scoring | None = None
    merge: bool = False  # with the batch that the last expansion set aside
    suppression: Suppression | None = None


class ScoredBatch(NamedTuple):
    """Hypotheses as a scorer saw them."""

    scorer: ScorerName
    hypotheses: HypothesisBatch
    features: torch.Tensor  # (rows * capacity, FEATURE_COUNT)
    texture_features: torch.Tensor
    merged: bool  # these hypotheses compete with those of the previous scored batch


Observer = Callable[[ScoredBatch], None]


@dataclass(frozen=True, eq=False)
class CascadeContext:
    scene: Any  # SceneData
    library: ObjectLibrary
    scorers: DeviceScorers
    views: Any  # the ViewData of the stages that render none
    observer: Observer | None = None


def run_cascade(
    context: CascadeContext,
    batch: HypothesisBatch,
    stages: Sequence[CascadeStage],
    information: torch.Tensor | None = None,
) -> HypothesisBatch:
    """Return the survivors of `batch`, which may be modified. Nothing is read by the host.

    `information` (rows * capacity, 6, 6) receives the information matrices of the last refinement step.
    """
    library, rendered, set_aside = context.library, None, batch
    for stage in stages:
        if stage.expansion:
            set_aside, rendered, leaders = batch, None, suppress(library, batch, stage.expansion.leaders)
            offsets, transforms = getattr(library, stage.expansion.transforms)
            batch = HypothesisBatch(expand_poses(leaders.records, offsets, transforms, stage.expansion.capacity))
        if stage.render_views:
            rendered = rendered or _allocate_views(batch)
            update_visibility(
                library.data, library.max_vertex_count, batch.flat_records, rendered.data, _MAX_VIEW_DEGREES
            )
        views = rendered.data if rendered and stage.render_views else context.views
        if stage.schedule:
            refine_poses(context.scene, library.data, views, batch.flat_records, stage.schedule, information)
        if stage.scoring:
            _score(context, batch, views, stage.scoring, stage.merge)
        if stage.merge:
            batch, rendered = HypothesisBatch.concatenate(set_aside, batch), None
        if stage.suppression:
            batch = suppress(library, batch, stage.suppression)
    return batch


def suppress(library: ObjectLibrary, batch: HypothesisBatch, rule: Suppression) -> HypothesisBatch:
    """Return the distinct hypotheses of each row, in descending order of logit."""
    return HypothesisBatch(suppress_duplicate_poses(library.data, batch.records, batch.get_descending_order(), rule))


def _allocate_views(batch: HypothesisBatch) -> ViewBuffer:
    count = len(batch.flat_records)
    batch.view_indices.copy_(torch.arange(count, device=batch.device).view(-1, batch.capacity))
    return ViewBuffer(count, RENDERED_POINT_COUNT, RENDERED_CONTOUR_COUNT, batch.device)


def _score(context: CascadeContext, batch: HypothesisBatch, views: Any, scoring: Scoring, merged: bool) -> None:
    records, features, texture_features = batch.flat_records, None, None
    if context.observer:
        features, texture_features = (
            records.new_zeros(len(records), count) for count in (FEATURE_COUNT, len(TEXTURE_FEATURE_NAMES))
        )
    network, library = context.scorers.networks[scoring.scorer], context.library.data
    point_count = min(scoring.point_count, views.points.shape[1])
    verify_poses(context.scene, library, views, network, records, point_count, scoring.contour_count, features)
    if scoring.texture:
        score_texture(context.scene, library, context.scorers.texture_weights, records, REJECT_LOGIT, texture_features)
    if context.observer and features is not None and texture_features is not None:
        hypotheses = HypothesisBatch(batch.records.clone())
        context.observer(ScoredBatch(scoring.scorer, hypotheses, features, texture_features, merged))
