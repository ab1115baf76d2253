"""The set of candidates that explains a scene, as instances on the host."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from waldo_ros.geometry.arrays import Array
from waldo_ros.hypotheses import HypothesisBatch, get_poses, view_records
from waldo_ros.kernels.footprints import Footprint, compute_footprints
from waldo_ros.kernels.launch import get_record_dtype, to_tensor
from waldo_ros.kernels.selection import COMPETITOR_LOGIT_RANGE, Assignment, select_candidates
from waldo_ros.kernels.structs import MEASURED
from waldo_ros.objects.library import ObjectLibrary
from waldo_ros.scene.scene import Scene

MAX_CANDIDATES = 1024  # of all objects, in one selection


class Candidate(NamedTuple):
    object_index: int
    pose: Array  # (4, 4) camera_from_object, of the centered model
    logit: float
    scale: float = 1.0
    mode: int = MEASURED


class Fit(NamedTuple):
    features: Mapping[str, float]  # the verification features, by name
    information: Array  # (6, 6) of ICP: translation first, then rotation
    scale: float  # relative to the mesh, by ICP with the scale as a seventh parameter


@dataclass(frozen=True, eq=False)
class Instance:
    candidates: list[Candidate]  # the best hypothesis, then those that compete for its pixels
    label: int  # of its pixels in the selection's `owners`
    pixel_count: int
    visible_fraction: float
    centroid: Array  # (3,) of the points that it explains, in the camera's frame
    extreme_pixels: Array  # (4,) flat indices of its outermost pixels
    fit: Fit = field(default_factory=lambda: Fit({}, np.zeros((6, 6)), 1.0))  # measured once the search has ended
    competing_scale: float = 1.0  # relative to its mesh, where another scale clearly fits better
    twin_probability: float = 0.0  # that it is a near twin of the mesh's part, by a visible difference

    @property
    def best(self) -> Candidate:
        return self.candidates[0]

    @property
    def in_depth_hole(self) -> bool:
        return self.best.mode != MEASURED


class Selection(NamedTuple):
    instances: list[Instance]
    owners: torch.Tensor  # (H, W) labels of the accepted instances and of these


def select_instances(
    scene: Scene,
    library: ObjectLibrary,
    candidates: HypothesisBatch,
    accepted: Sequence[Instance],
    owners: torch.Tensor,
    remaining_counts: Array,
    min_logit: float,
) -> Selection:
    """Select greedily by logit, next to the `accepted` instances, whose labels `owners` (H, W) holds.

    Each object gets at most its entry of `remaining_counts`. This is a round's one read from the device.
    """
    order = candidates.get_valid_logits().flatten().argsort(descending=True, stable=True)[:MAX_CANDIDATES]
    ranked, first_label = candidates.flat_records[order], max((instance.label for instance in accepted), default=-1) + 1
    footprints, samples = compute_footprints(
        scene.data, library.data, library.max_vertex_count, ranked, min_logit - COMPETITOR_LOGIT_RANGE
    )
    others, owners = upload_best_hypotheses(accepted, scene.device).flat_records, owners.clone()
    counts = to_tensor(remaining_counts.copy(), np.int32, scene.device)
    assignments = select_candidates(
        scene.data, library.data, ranked, footprints, samples, others, counts, min_logit, owners, first_label
    )
    parts = ranked, footprints, assignments
    words = np.split(torch.cat(parts, dim=1).cpu().numpy(), np.cumsum([part.shape[1] for part in parts[:-1]]), axis=1)
    records = (
        view_records(words[0]),
        view_records(words[1], get_record_dtype(Footprint)),
        view_records(words[2], get_record_dtype(Assignment)),
    )
    return Selection(_group_instances(*records, first_label), owners)


def upload_best_hypotheses(instances: Sequence[Instance], device: torch.device) -> HypothesisBatch:
    """Return a batch with one row for each instance."""
    return HypothesisBatch.from_poses(
        np.reshape([instance.best.pose for instance in instances], (-1, 1, 4, 4)),
        np.reshape([instance.best.object_index for instance in instances], (-1, 1)),
        device,
        logits=np.reshape([instance.best.logit for instance in instances], (-1, 1)),
        instance_labels=np.reshape([instance.label for instance in instances], (-1, 1)),
        modes=np.reshape([instance.best.mode for instance in instances], (-1, 1)),
    )


def _group_instances(hypotheses: Array, footprints: Array, assignments: Array, first_label: int) -> list[Instance]:
    indices, instances = np.flatnonzero(assignments["selected"]), {}
    columns = hypotheses["object_index"], hypotheses["mode"], assignments["logit"], assignments["best_index"]
    rows = zip(
        indices.tolist(), get_poses(hypotheses[indices]), *(column[indices].tolist() for column in columns), strict=True
    )
    for index, pose, object_index, mode, logit, best_index in rows:
        if best_index == index:
            sample_count, stride, visible_fraction, centroid, extreme_pixels = footprints[index].tolist()
            instances[index] = Instance(
                [], first_label + index, sample_count * stride**2, visible_fraction, centroid, extreme_pixels
            )
        instances[best_index].candidates.append(Candidate(object_index, pose, logit, mode=mode))
    return list(instances.values())
