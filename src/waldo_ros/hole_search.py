"""The last round of a search: objects that give no depth, from the holes that they leave in it."""

from dataclasses import replace

import numpy as np

from waldo_ros.config import Config
from waldo_ros.hypotheses import HypothesisBatch
from waldo_ros.kernels.launch import to_tensor
from waldo_ros.kernels.structs import IN_HOLE, RESTING_IN_HOLE
from waldo_ros.proposals.silhouettes import propose_from_silhouettes
from waldo_ros.scene.holes import find_holes
from waldo_ros.scene.scene import Scene
from waldo_ros.search_state import SearchState
from waldo_ros.verification.cascade import CascadeContext, run_cascade
from waldo_ros.verification.stages import build_hole_screening_stages, build_hole_stages

_MIN_LOGIT = -1.0  # most frames have holes that are no object, and need no further selection
_MAX_OBJECTS_PER_BATCH = 32  # and in the cascade, where those whose silhouettes fit best go on


def search_holes(scene: Scene, context: CascadeContext, state: SearchState, config: Config) -> None:
    """Add the poses in the frame's depth holes to the candidates of `state`, and select again."""
    library = context.library
    state.reactivate_objects()
    if not (config.hole_hypotheses and config.polished and state.active_objects):
        return
    diameters = [library.models[index].diameter for index in state.active_objects]
    if not (detected := find_holes(scene.frame, min(diameters), max(diameters))):
        return
    scene.bind(hole_sizes=to_tensor(detected.sizes, np.float32, scene.device))
    proposed = HypothesisBatch.stack(
        propose_from_silhouettes(library, scene.frame.camera, detected.holes, indices, config.hole_hypotheses)
        for indices in state.active_indices.split(_MAX_OBJECTS_PER_BATCH)
    )
    rows = proposed.get_valid_logits().amax(dim=1).argsort(descending=True, stable=True)[:_MAX_OBJECTS_PER_BATCH]
    # Where some depth remains, the earlier rounds may have found the pose and not trusted it.
    hypotheses = HypothesisBatch(HypothesisBatch.concatenate(state.get_known_hypotheses(), proposed).records[rows])
    hole_context = replace(context, scorers=context.scorers.holes)
    screened = run_cascade(hole_context, hypotheses.with_mode(IN_HOLE), build_hole_screening_stages(config.polished))
    # An apparent size gives the distance only roughly, so each pose competes with one that rests on the plane.
    hypotheses = HypothesisBatch.concatenate(screened.with_mode(RESTING_IN_HOLE), screened)
    candidates = run_cascade(hole_context, hypotheses, build_hole_stages(config.polished))
    if candidates.get_valid_logits().max() > _MIN_LOGIT:
        state.add_candidates(candidates, state.active_indices[rows])
        state.accept(state.select_instances(), context.scorers)
