"""The other orientations of each copy in a pile.

A round keeps only a few hypotheses of an object. Where it has many copies, their best poses fill that capacity, and
the orientations that would compete with them are dropped or never tried.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from waldo_ros.geometry.arrays import Array
from waldo_ros.hypotheses import HypothesisBatch, get_poses, view_records
from waldo_ros.kernels.nms import expand_poses
from waldo_ros.objects.ambiguous_rotations import MAX_AMBIGUOUS_ROTATIONS
from waldo_ros.objects.model import ObjectModel
from waldo_ros.verification.cascade import CascadeContext, run_cascade
from waldo_ros.verification.selection import Candidate, Instance, upload_best_hypotheses
from waldo_ros.verification.stages import COARSE_DISTANCE, ORIENTATION_CHECK_STAGES

_MIN_COPY_COUNT = 4
_MAX_OFFSET = 0.3  # diameters; a pose that ICP has moved farther is on something else


def check_orientations(context: CascadeContext, instances: Sequence[Instance]) -> list[Instance]:
    """Return `instances`, where the ambiguous rotations of each copy have joined its competing hypotheses."""
    likely = [instance for instance in instances if instance.best.logit > 0]
    copy_counts, library = Counter(instance.best.object_index for instance in likely), context.library
    checked = [instance for instance in likely if copy_counts[instance.best.object_index] >= _MIN_COPY_COUNT]
    if not checked:
        return list(instances)
    best = upload_best_hypotheses(checked, library.device)
    rotated = HypothesisBatch(expand_poses(best.records, *library.ambiguous_rotations, MAX_AMBIGUOUS_ROTATIONS))
    batch = run_cascade(replace(context, observer=None), rotated, ORIENTATION_CHECK_STAGES)
    records = view_records(batch.records.cpu().numpy()).reshape(len(checked), -1)
    results = {
        instance: _add_competitors(instance, fits[fits["valid"] != 0], library.models[instance.best.object_index])
        for instance, fits in zip(checked, records, strict=True)
    }
    return [results.get(instance, instance) for instance in instances]


def _add_competitors(instance: Instance, fits: Array, model: ObjectModel) -> Instance:
    best, candidates = instance.best, [*instance.candidates]
    for pose, logit in zip(get_poses(fits), fits["logit"].tolist(), strict=True):
        known = np.stack([other.pose for other in candidates if other.object_index == best.object_index])
        distance = model.symmetries.compute_distances(pose[None], known, model.control_points).min()
        offset = np.linalg.norm(pose[:3, 3] - best.pose[:3, 3])
        if distance > COARSE_DISTANCE * model.diameter and offset < _MAX_OFFSET * model.diameter:
            # It has not passed the selection's collision checks, so it only competes, even with a higher logit.
            candidates.append(Candidate(best.object_index, pose, logit))
    return replace(instance, candidates=candidates)
