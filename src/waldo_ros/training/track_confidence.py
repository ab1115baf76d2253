"""Fitting the confidence of tracks to what the tracker does on generated sequences."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.console import Console
from rich.progress import track
from scipy.optimize import minimize

from waldo_ros.config import Config
from waldo_ros.estimator import Estimator
from waldo_ros.geometry.arrays import Array
from waldo_ros.io.bop import list_model_files
from waldo_ros.io.mesh_files import read_mesh
from waldo_ros.synthetic.scenarios import SCENARIOS, SequenceFrame, generate_sequence
from waldo_ros.tracking.instance import TrackedInstance
from waldo_ros.tracking.tracker import Tracker
from waldo_ros.verification.confidence import MAX_POSE_ERROR
from waldo_ros.verification.scorers import Scorers
from waldo_ros.verification.track_confidence import (
    DRIFT_SIGNS,
    HAZARD_NAMES,
    IDENTITY_SIGNS,
    ORIENTATION_SIGNS,
    TrackConfidence,
    TrackFeatures,
)

_LIBRARY_SIZE = 3  # two objects are present, and one is absent
_WEIGHT_DECAY = 1.0  # in frames; those of one sequence are far from independent
# Applications may change objects unobserved, or behind occluders, far more often than the generated sequences do.
_MIN_HAZARD_RATE, _MIN_DEFICIT_WEIGHT = 0.05, 0.2


class TrackSamples(NamedTuple):
    """A row for each track in each frame of one sequence."""

    scenario: str
    features: Array  # (N, len(TrackFeatures._fields))
    correct: Array  # (N,)
    half_visible: Array  # (N,) whether it is the correct pose of an instance that is at least half visible
    half_visible_count: int  # of such instances over all frames, tracked or not
    detected_count: int  # the same, of only the instances that were tracked in some frame


def collect_track_samples(
    roots: Sequence[Path], config: Config, scorers: Scorers, seeds: range
) -> Iterator[TrackSamples]:
    """Track one sequence for each of `seeds`, with the models of the BOP data sets at `roots`."""
    paths = [path for root in roots for path in list_model_files(root).values()]
    estimator = Estimator.from_models({}, config.model_copy(update={"mesh_units": "mm"}))
    estimator.set_scorers(scorers)
    for seed in track(seeds, "Tracking", console=Console(stderr=True)):
        chosen = {
            str(index): paths[index] for index in np.random.default_rng(seed).permutation(len(paths))[:_LIBRARY_SIZE]
        }
        for name in estimator.objects:
            estimator.remove(name)
        for name, path in chosen.items():
            estimator.add(name, path)
        meshes, scenario = (
            {name: read_mesh(path, "mm")[0] for name, path in chosen.items()},
            SCENARIOS[seed % len(SCENARIOS)],
        )
        yield track_sequence(estimator, generate_sequence(meshes, scenario, seed), scenario)


def track_sequence(estimator: Estimator, sequence: Iterable[SequenceFrame], scenario: str) -> TrackSamples:
    features, visibilities, detected_names, counts = [], [], set(), Counter[str]()
    with closing(Tracker(estimator)) as tracker:
        for item in sequence:
            tracker.track(item.frame, item.seconds, item.world_from_camera)
            for instance in tracker.manager.get_tracked_instances():
                features.append(instance.compute_features())
                visibilities.append(_find_true_visibility(instance, item))
                detected_names |= {instance.object} if visibilities[-1] >= 0 else set()
            bodies = zip(item.bodies, item.visible_fractions, strict=True)
            counts.update(body.name for body, fraction in bodies if body.name and fraction >= 0.5)
    rows, fractions = np.reshape(features, (-1, len(TrackFeatures._fields))), np.array(visibilities)
    return TrackSamples(
        scenario, rows, fractions >= 0, fractions >= 0.5, counts.total(), sum(counts[name] for name in detected_names)
    )


def fit_track_confidence(samples: Sequence[TrackSamples]) -> TrackConfidence:
    features, correct = (
        np.concatenate([sample.features for sample in samples]),
        np.concatenate([sample.correct for sample in samples]),
    )
    sign_bounds, bias = {1: (0, None), -1: (None, 0)}, [(None, None)]
    bounds = [
        (_MIN_DEFICIT_WEIGHT, 1),
        *(sign_bounds[sign] for sign in DRIFT_SIGNS.values()),
        *bias,
        *[(_MIN_HAZARD_RATE, None)] * len(HAZARD_NAMES),
        *(sign_bounds[sign] for sign in IDENTITY_SIGNS.values()),
        *bias,
        *(sign_bounds[sign] for sign in ORIENTATION_SIGNS.values()),
        *bias,
    ]
    ends = np.cumsum([entry.metadata["shape"][0] for entry in fields(TrackConfidence)])

    def compute_loss(parameters: Array) -> float:
        probabilities = TrackConfidence(*np.split(parameters, ends[:-1])).compute_probabilities(features)
        log_likelihood = np.log(np.where(correct, probabilities, 1 - probabilities) + 1e-9).sum()
        return float(_WEIGHT_DECAY * parameters @ parameters - log_likelihood)

    start = np.array([0.0 if high == 0 else 0.3 for _, high in bounds])
    return TrackConfidence(*np.split(minimize(compute_loss, start, bounds=bounds).x, ends[:-1]))


def _find_true_visibility(instance: TrackedInstance, item: SequenceFrame) -> float:
    """Return the visible fraction of the body whose pose `instance` has, or -1 if its pose is wrong."""
    model = instance.model
    for body, fraction in zip(item.bodies, item.visible_fractions, strict=True):
        if body.name == instance.object:
            poses = body.world_from_object[None], instance.track.pose[None], model.surface.points[:64]
            distance = min(group.compute_distances(*poses)[0, 0] for group in (model.symmetries, model.near_symmetries))
            if distance < MAX_POSE_ERROR * model.diameter:
                return fraction
    return -1.0
