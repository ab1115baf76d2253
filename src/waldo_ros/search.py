"""The search of one frame: propose, refine, verify and select; then search the pixels that are still unassigned."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from waldo_ros.batching import BatchedFunction
from waldo_ros.config import Config
from waldo_ros.geometry.frame import Frame
from waldo_ros.hole_search import search_holes
from waldo_ros.hypotheses import HypothesisBatch
from waldo_ros.muse.detector import Muse
from waldo_ros.objects.library import ObjectLibrary
from waldo_ros.proposals.keypoints import propose_from_keypoints
from waldo_ros.proposals.matcher import MatcherProposer
from waldo_ros.proposals.point_pairs import propose_from_point_pairs
from waldo_ros.proposals.regions import find_regions
from waldo_ros.scene.scene import Scene
from waldo_ros.scene.similarity import AppearanceSimilarity, compute_similarity
from waldo_ros.search_state import SearchRequest, SearchState
from waldo_ros.verification.cascade import CascadeContext, CascadeStage, Observer, run_cascade
from waldo_ros.verification.fit_measurement import measure_fits, measure_hole_fits
from waldo_ros.verification.identity_check import check_identities
from waldo_ros.verification.orientation_check import check_orientations
from waldo_ros.verification.scale_check import check_scales
from waldo_ros.verification.scorers import DeviceScorers
from waldo_ros.verification.selection import Instance
from waldo_ros.verification.stages import PRESCREEN_STAGES, build_search_stages, get_candidate_capacity

_PRESCREEN_FRACTION = 0.1  # of the keypoint hypotheses and reference points
_PRESCREEN_PASS_LOGIT = 1.0
_CROWDED_EFFORT = 3  # times the hypotheses, once only objects with many copies remain
_MAX_OBJECTS_PER_BATCH = 64


class Networks(NamedTuple):
    scorers: DeviceScorers
    matcher: MatcherProposer | None
    muse: Muse | None


class SearchResult(NamedTuple):
    instances: list[Instance]
    context: CascadeContext
    frame: Frame  # at the resolution of the search


def search_frame(
    scene: Scene,
    library: ObjectLibrary,
    networks: Networks,
    config: Config,
    request: SearchRequest,
    observer: Observer | None = None,
) -> SearchResult:
    context = CascadeContext(scene.data, library, networks.scorers, library.views, observer)
    localizer = _Localizer(scene, context, compute_similarity(scene, library, request.object_indices), config)
    state = SearchState(scene, library, request, get_candidate_capacity(config.polished))
    while state.active_objects and state.round_index < config.rounds:
        known = state.get_known_hypotheses()
        # The matcher is the slowest hypothesis source, so it runs in round 1, on the pixels that are still unassigned.
        if networks.matcher and state.round_index == min(1, config.rounds - 1):
            regions = find_regions(scene, library, state, config, networks.muse)
            known = HypothesisBatch.concatenate(known, networks.matcher.propose(scene, state, regions))
        effort = _CROWDED_EFFORT if state.is_crowded else 1
        stages = build_search_stages(effort * config.polished)
        if request.counts is None and config.polished and len(state.active_objects) > config.shortlist:
            localizer.search_shortlist(state, known, stages, effort)
        else:
            searched = torch.ones_like(state.active_indices, dtype=torch.bool)
            state.set_candidates(localizer.find_candidates(state, known, searched, stages, effort), searched)
        state.accept(state.select_instances(), networks.scorers)
    search_holes(scene, context, state, config)
    instances = state.finish()
    in_holes = measure_hole_fits(context, [instance for instance in instances if instance.in_depth_hole])
    instances = measure_fits(context, [instance for instance in instances if not instance.in_depth_hole])
    if config.polished:
        instances = check_scales(context, scene.frame, check_orientations(context, instances))
        instances = check_identities(context, instances)
    return SearchResult(instances + in_holes, context, scene.frame)


@dataclass(frozen=True, eq=False)
class _Localizer:
    scene: Scene
    context: CascadeContext
    similarity: AppearanceSimilarity
    config: Config

    def find_candidates(
        self,
        state: SearchState,
        known: HypothesisBatch,
        searched: torch.Tensor,
        stages: list[CascadeStage],
        fraction: float = 1.0,
    ) -> HypothesisBatch:
        """Run the cascade on `known` and on a `fraction` of the usual new hypotheses, for the `searched` objects."""
        inputs, config = (self.scene, self.context.library, self.similarity), self.config

        def process_objects(object_indices: torch.Tensor, known_records: torch.Tensor) -> list[torch.Tensor]:
            hypotheses = HypothesisBatch.concatenate_by_priority(
                HypothesisBatch(known_records),
                propose_from_keypoints(*inputs, object_indices, math.ceil(fraction * config.keypoint_seeds)),
                propose_from_point_pairs(
                    *inputs, object_indices, math.ceil(fraction * config.pair_references), state.round_index
                ),
            )
            hypotheses.valid.mul_(object_indices[:, None] >= 0)
            return [run_cascade(self.context, hypotheses, stages).records]

        process = BatchedFunction(process_objects, _MAX_OBJECTS_PER_BATCH, graphed=False)
        return HypothesisBatch(*process(torch.where(searched, state.active_indices, -1), known.records))

    def search_shortlist(
        self, state: SearchState, known: HypothesisBatch, stages: list[CascadeStage], fraction: float
    ) -> None:
        """Set the candidates of the objects that pass the prescreening, and of those similar to any that is found.

        The prescreening may miss an object and pass its look-alike, whose pose would then have no competitor.
        """
        searched = self.prescreen_objects(state, known)
        candidates = self.find_candidates(state, known, searched, stages, fraction)
        state.set_candidates(candidates, searched)
        is_found, indices = (candidates.get_valid_logits() > 0).any(dim=1), state.active_indices
        is_similar = (self.context.library.similar_sizes[indices][:, indices] & is_found).any(dim=1) & ~searched
        state.set_candidates(self.find_candidates(state, known, is_similar, stages, fraction), is_similar)

    def prescreen_objects(self, state: SearchState, known: HypothesisBatch) -> torch.Tensor:
        """Return which objects to search in full: those with a candidate, and the top `config.shortlist` by logit."""
        has_candidate, shortlist = (known.get_valid_logits() >= 0).any(dim=1), self.config.shortlist
        empty = HypothesisBatch.create_empty(len(known.records), 1, known.device)
        prescreened = self.find_candidates(state, empty, ~has_candidate, PRESCREEN_STAGES, _PRESCREEN_FRACTION)
        logits = prescreened.get_valid_logits().amax(dim=1)
        ranks = logits.argsort(descending=True, stable=True).argsort()
        count = (shortlist - has_candidate.sum()).clamp_min(shortlist // 2)
        return has_candidate | (ranks < count) | (logits > _PRESCREEN_PASS_LOGIT)
