"""The scorers' training data: the poses that the estimator tries, grouped by location and labeled."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from rich.console import Console
from rich.progress import track

from waldo_ros.estimator import Estimator
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.transforms import make_transform, normalize_vectors
from waldo_ros.hypotheses import get_poses, view_records
from waldo_ros.io.bop import Image
from waldo_ros.kernels.features import FEATURE_NAMES
from waldo_ros.kernels.structs import MEASURED
from waldo_ros.kernels.tolerances import compute_consumer_noise
from waldo_ros.objects.model import ObjectModel
from waldo_ros.verification.cascade import ScoredBatch

ABSENT_OBJECT_COUNT = 3  # searched for in an image of many objects; in one of few, only one
_ABSENT_ONLY_FRACTION = 0.1  # of the images
_TWIN_IMAGE_WEIGHT = 0.2
_GROUP_SIZE = 32
_MAX_NEGATIVE_GROUPS = 3  # for each scored batch and object
# A pose's target falls from 1 to 0 between these errors, in diameters. Screening passes what refinement can still
# correct.
_TARGET_RAMPS = {"final": (0.05, 0.18), "screening": (0.08, 0.3)}


class PoseGroup(NamedTuple):
    scorer: str
    features: Array  # (poses, FEATURE_COUNT)
    texture_features: Array
    targets: Array  # (poses,) from 0 for a wrong pose to 1 for a right one
    weight: float = 1.0


def collect_pose_groups(
    images: Sequence[Image], estimator: Estimator, *, in_depth_hole: bool = False
) -> list[PoseGroup]:
    groups: list[PoseGroup] = []
    for image in track(images, "Searching", console=Console(stderr=True)):
        batches: list[ScoredBatch] = []
        frame, names = image.read_frame(), choose_search_objects(image, estimator)
        if not (result := estimator.search(frame, names, observer=batches.append)):
            continue
        rng, noise_scale = np.random.default_rng(image.id), result.context.scene.noise_scale
        for scorer, records, features, texture_features in _join_merged_batches(batches):
            is_used = (records["valid"] != 0) & ((records["mode"] != MEASURED) == in_depth_hole)
            for index in np.unique(records["object_index"][is_used]):
                name, model = estimator.library.names[index], estimator.library.models[index]
                rows = rng.permutation(np.flatnonzero(is_used & (records["object_index"] == index)))
                poses, true_poses = get_poses(records[rows]), get_true_poses(image, name, model)
                labeled = _group_poses(poses, features[rows], true_poses, model, noise_scale, _TARGET_RAMPS[scorer])
                for members, targets in labeled:
                    weight, selected = 1.0 if targets.any() else get_negative_weight(image), rows[members]
                    groups.append(PoseGroup(scorer, features[selected], texture_features[selected], targets, weight))
    return groups


def get_negative_weight(image: Image) -> float:
    """Near twins are far more frequent in generated scenes than in use. At full weight, they would cap all logits."""
    return _TWIN_IMAGE_WEIGHT if image.metadata.get("twin_count") else 1.0


def choose_search_objects(image: Image, estimator: Estimator) -> list[str]:
    """Return the objects in `image` and absent ones of about their size, or sometimes only the absent ones.

    Then no right pose competes for the pixels, as with a library of one object that is not there.
    """
    rng, models = np.random.default_rng(image.id), estimator.objects
    present = sorted({str(truth.object_id) for truth in image.get_ground_truths()} & models.keys())
    diameter = np.median([models[name].diameter for name in present])
    similar = [name for name, model in models.items() if name not in present and 0.5 < model.diameter / diameter < 2]
    absent = rng.permutation(similar)[: ABSENT_OBJECT_COUNT if len(present) > 3 else 1].tolist()
    return absent if absent and rng.random() < _ABSENT_ONLY_FRACTION else sorted(present + absent)


def get_true_poses(image: Image, name: str, model: ObjectModel) -> Array:
    """Return (N, 4, 4) poses of the centered model."""
    poses = [truth.camera_from_object for truth in image.get_ground_truths() if str(truth.object_id) == name]
    return model.to_centered_frame(np.reshape(poses, (-1, 4, 4)))


def remove_depth_bias(poses: Array, true_poses: Array, noise_scale: float) -> Array:
    """Move `poses` (..., 4, 4) towards `true_poses` along the line of sight, by at most the depth camera's bias.

    No frame shows that bias, and it can exceed a tenth of a small part's diameter. The covariance accounts for it.
    """
    true_positions = true_poses[..., :3, 3]
    rays, max_bias = normalize_vectors(true_positions), noise_scale * compute_consumer_noise(true_positions[..., 2:])
    offsets = np.sum((true_positions - poses[..., :3, 3]) * rays, axis=-1, keepdims=True)
    return make_transform(poses[..., :3, :3], poses[..., :3, 3] + np.clip(offsets, -max_bias, max_bias) * rays)


def _join_merged_batches(batches: Sequence[ScoredBatch]) -> Iterator[tuple[str, Array, Array, Array]]:
    """Yield the scorer, records, features and texture features of each set of hypotheses that compete.

    Alone, the flipped poses of a nearly symmetric object would be labeled as if nothing were there.
    """
    starts = [index for index, batch in enumerate(batches) if not batch.merged]
    for start, end in pairwise([*starts, len(batches)]):
        rows = [(part.hypotheses.flat_records, part.features, part.texture_features) for part in batches[start:end]]
        words, features, texture_features = (torch.cat(column).cpu().numpy() for column in zip(*rows, strict=True))
        yield batches[start].scorer, view_records(words), features, texture_features


def _group_poses(
    poses: Array, features: Array, true_poses: Array, model: ObjectModel, noise_scale: float, ramp: tuple[float, float]
) -> Iterator[tuple[Array, Array]]:
    """Yield the members and targets of a group at each true instance, and of a few groups of the other poses."""
    distances = np.linalg.norm(poses[:, None, :3, 3] - true_poses[:, :3, 3], axis=-1)
    nearest = np.argmin(np.column_stack([distances, np.full(len(poses), 0.5 * model.diameter)]), axis=1)
    for index in np.unique(nearest[nearest < len(true_poses)]):
        members = np.flatnonzero(nearest == index)[: 2 * _GROUP_SIZE]
        # A right pose of an instance that is already accepted is a duplicate.
        is_new = features[members, FEATURE_NAMES.index("assigned_ratio")] < 0.7
        unbiased = remove_depth_bias(poses[members], true_poses[index], noise_scale)
        errors = model.symmetries.compute_distances(unbiased, true_poses[index, None], model.control_points)[:, 0]
        targets = is_new * np.interp(errors / model.diameter, ramp, (1, 0))
        # Several wrong orientations at the true position divide their confidence. They are no evidence of absence.
        if not targets.any() and np.sum(is_new & (distances[members, index] < 0.1 * model.diameter)) >= 3:
            continue
        kept = np.r_[targets.argmax(), np.delete(np.arange(len(members)), targets.argmax())][:_GROUP_SIZE]
        yield members[kept], targets[kept]
    negatives = np.flatnonzero(nearest == len(true_poses))[: _MAX_NEGATIVE_GROUPS * _GROUP_SIZE]
    for start in range(0, len(negatives), _GROUP_SIZE):
        members = negatives[start : start + _GROUP_SIZE]
        yield members, np.zeros(len(members))
