"""Where a frame's time goes."""

import pkgutil
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

STAGES = {
    "preprocessing": [f"scene.preprocessing.{name}" for name in ("_compute_maps", "_sample_clouds")]
    + ["geometry.frame.Frame.downscale"],
    "features": [
        "features.backbone.Backbone.compute_frame_features",
        "scene.preprocessing.Whitening",
        "scene.similarity._compare_features",
        "scene.similarity._compare_colors",
    ],
    "keypoints": [
        "scene.preprocessing._detect_frame_keypoints",
        "scene.similarity._match_keypoints",
        "search.propose_from_keypoints",
    ],
    "point pairs": ["search.propose_from_point_pairs"],
    "matcher": ["search.find_regions", "proposals.matcher.MatcherProposer.propose"],
    "cascade": ["search.run_cascade", "search.check_scales"],
    "holes": ["search.search_holes"],
    "selection": ["search_state.select_instances", "estimator.create_detections"],
}


@contextmanager
def time_stages():
    """Yield the seconds spent in each stage. A GPU is synchronized after each, which slows the frame."""
    seconds = Counter(dict.fromkeys(STAGES, 0.0))

    def wrap_function(stage, function):
        def call(*arguments, **options):
            start = time.perf_counter()
            result = function(*arguments, **options)
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            seconds[stage] += time.perf_counter() - start
            return result

        return call

    with ExitStack() as patches:
        for stage, names in STAGES.items():
            for name in (f"waldo_ros.{name}" for name in names):
                patches.enter_context(mock.patch(name, wrap_function(stage, pkgutil.resolve_name(name))))
        yield seconds
