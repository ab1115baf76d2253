"""MUSE's score for each pair of mask and object."""

import numpy as np
from scipy.special import softmax

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.transforms import normalize_vectors
from waldo_ros.muse.embeddings import TemplateEmbeddings

_CONCENTRATION = 8.0  # gives a view under half of the weight in its neighborhood
_ABSOLUTE_WEIGHT, _TEMPERATURE, _PRIOR_POWER = 0.8, 0.02, 0.1


def compute_view_scores(embeddings: Array, templates: TemplateEmbeddings) -> Array:
    """Return (masks, views): the mean of the cosine similarities of the class tokens and of the pooled patches."""
    return np.asarray(
        np.einsum("mkc,vkc->mv", normalize_vectors(embeddings), normalize_vectors(templates.embeddings)) / 2
    )


def pool_view_scores(scores: Array, directions: Array, concentration: float = _CONCENTRATION) -> Array:
    """Return (masks,): the maximum of `scores` after smoothing over `directions` with a von Mises-Fisher kernel."""
    return np.asarray((scores @ softmax(concentration * directions @ directions.T, axis=0)).max(axis=1))


def compute_joint_scores(absolute: Array, confidences: Array) -> Array:
    """Return (masks, objects) scores. With one object the relative term is constant, so they do not test presence."""
    relative = softmax(absolute / _TEMPERATURE, axis=1)
    return np.asarray(
        (_ABSOLUTE_WEIGHT * absolute + (1 - _ABSOLUTE_WEIGHT) * relative) * confidences[:, None] ** _PRIOR_POWER
    )
