"""Fitting the confidence and the covariance to what the estimator finds in a generated data set."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from rich.console import Console
from rich.progress import track
from scipy.optimize import minimize
from scipy.stats import chi2

from waldo_ros.errors import InputError
from waldo_ros.estimator import Estimator
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.transforms import compute_motion
from waldo_ros.io.bop import Image
from waldo_ros.objects.model import ObjectModel
from waldo_ros.training.pose_groups import choose_search_objects, get_negative_weight, get_true_poses, remove_depth_bias
from waldo_ros.verification.confidence import MAX_POSE_ERROR, MAX_POSITION_ERROR, compute_pose_distribution
from waldo_ros.verification.covariance import compute_error_sources, compute_symmetry_covariance
from waldo_ros.verification.scorers import Calibration

_IDENTITY_PARAMETERS = np.array([1.0, 1, 1, 0, 0])  # the slopes, bias and gain that leave the logits unchanged
_COVERAGE = 0.95
_FITTED_COVERAGE = 0.975  # errors vary by object, and a fit sees few objects, so it covers less of other ones
_DEGREES_OF_FREEDOM = 4  # of the errors' t distribution, so that a few poor poses do not set the covariance's shape


class Outcome(NamedTuple):
    logits: Array  # (3,) of the pose distribution
    correct: bool
    present: bool
    error: Array  # (6,)
    error_sources: Array
    symmetry_covariance: Array
    weight: float
    twin_probability: float = 0.0


def collect_outcomes(
    images: Sequence[Image],
    estimator: Estimator,
    choose_objects: Callable[[Image, Estimator], list[str]] = choose_search_objects,
    *,
    in_depth_hole: bool = False,
) -> list[Outcome]:
    outcomes = []
    for image in track(images, "Calibrating", console=Console(stderr=True)):
        if not (result := estimator.search(image.read_frame(), choose_objects(image, estimator))):
            continue
        instances = [instance for instance in result.instances if instance.in_depth_hole == in_depth_hole]
        for instance, sources in zip(instances, compute_error_sources(result.context, instances), strict=True):
            name, pose = estimator.library.names[instance.best.object_index], instance.best.pose
            model = estimator.objects[name]
            comparison = _compare_with_truth(
                pose, get_true_poses(image, name, model), model, result.context.scene.noise_scale
            )
            logits = compute_pose_distribution(instance, model).logits
            weight = 1.0 if comparison[1] else get_negative_weight(image)
            outcomes.append(
                Outcome(
                    logits,
                    *comparison,
                    sources,
                    compute_symmetry_covariance(pose, model),
                    weight,
                    instance.twin_probability,
                )
            )
    return outcomes


def fit_calibration(outcomes: Sequence[Outcome]) -> Calibration:
    if not any(outcome.correct for outcome in outcomes):
        raise InputError("no object was found in the images kept for calibration: give a larger data set")
    logits, correct, present, errors, sources, symmetry_covariances, outcome_weights, twin_probabilities = map(
        np.array, zip(*outcomes, strict=True)
    )
    weights = _fit_error_weights(errors[correct], sources[correct], symmetry_covariances[correct])

    def compute_loss(parameters: Array) -> float:
        probabilities = np.array(
            Calibration(parameters[:3], parameters[3], parameters[4], weights).compute_probabilities(logits)
        )
        probabilities *= 1 - twin_probabilities
        penalty = np.sum((parameters - _IDENTITY_PARAMETERS) ** 2)
        confidence, presence = probabilities
        likelihoods = np.where(correct, confidence, np.where(present, presence - confidence, 1 - presence))
        return float(penalty - np.sum(outcome_weights * np.log(likelihoods + 1e-9)))

    fitted = minimize(compute_loss, _IDENTITY_PARAMETERS, bounds=[(0.1, 3)] * 3 + [(-5, 5), (0, 0.9)]).x
    return Calibration(fitted[:3], np.array(fitted[3]), np.array(fitted[4]), weights)


def compute_squared_distances(errors: Array, covariances: Array) -> Array:
    """Return the squared Mahalanobis distances of `errors` (N, 6) under `covariances` (N, 6, 6)."""
    return np.asarray(np.sum(errors * np.linalg.solve(covariances, errors[..., None])[..., 0], axis=1))


def _compare_with_truth(
    pose: Array, true_poses: Array, model: ObjectModel, noise_scale: float
) -> tuple[bool, bool, Array]:
    """Return whether `pose` is right, whether the object is at its position, and its error from the truth."""
    true_poses, points = model.symmetries.find_nearest_equivalent(true_poses, pose), model.surface.points[:64]
    unbiased = remove_depth_bias(true_poses, pose, noise_scale)
    exact, near = (
        group.compute_distances(unbiased, pose[None], points)[:, 0] / model.diameter
        for group in (model.symmetries, model.near_symmetries)
    )
    present = np.any(np.linalg.norm(unbiased[:, :3, 3] - pose[:3, 3], axis=1) < MAX_POSITION_ERROR * model.diameter)
    if not np.any(exact < MAX_POSE_ERROR):
        true_poses = model.near_symmetries.find_nearest_equivalent(true_poses, pose)
    distances = np.minimum(exact, near)
    error = compute_motion(pose, true_poses[distances.argmin()] if len(distances) else pose)
    return bool(np.any(distances < MAX_POSE_ERROR)), bool(present), error


def _fit_error_weights(errors: Array, sources: Array, symmetry_covariances: Array) -> Array:
    def compute_terms(weights: Array) -> tuple[Array, Array]:
        covariances = np.tensordot(sources, weights, (1, 0)) + symmetry_covariances
        return compute_squared_distances(errors, covariances), np.linalg.slogdet(covariances)[1]

    def compute_loss(log_weights: Array) -> float:
        squares, log_determinants = compute_terms(np.exp(log_weights))
        return float(np.mean((_DEGREES_OF_FREEDOM + 6) * np.log1p(squares / _DEGREES_OF_FREEDOM) + log_determinants))

    weights = np.exp(minimize(compute_loss, np.full(sources.shape[1], -2.0), bounds=[(-8, 4)] * sources.shape[1]).x)
    return np.asarray(weights * np.quantile(compute_terms(weights)[0], _FITTED_COVERAGE) / chi2.ppf(_COVERAGE, 6))
