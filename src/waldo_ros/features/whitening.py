"""The projection of a whole frame's features in which proposals and verification compare them."""

import torch
from torch.nn import functional

from waldo_ros.features.backbone import LAYER_COUNT
from waldo_ros.features.pretrained import get_fast_dtype

DIMENSIONS_PER_LAYER = 64
_SUBSPACE_SIZE = 80


class Whitening:
    """Whitens each layer by the frame's own statistics, so that what all the clutter has in common has no weight."""

    def __init__(self, frame_features: torch.Tensor) -> None:
        """`frame_features` is (patches, backbone width)."""
        layers = _split_layers(frame_features)
        mean = layers.mean(dim=1, keepdim=True)
        centered = layers - mean
        covariance = (centered.mT @ centered / centered.shape[1]).double()
        covariance.diagonal(dim1=1, dim2=2).add_(1e-5)
        # The strongest axes lie within a subspace that two products find, at a third of the cost of finding all.
        basis = _orthonormalize(covariance @ _orthonormalize(covariance[..., :_SUBSPACE_SIZE]))
        variances, axes = torch.linalg.eigh((basis.mT @ covariance @ basis).float())
        variances, axes = variances[:, None, -DIMENSIONS_PER_LAYER:], basis.float() @ axes[..., -DIMENSIONS_PER_LAYER:]
        projection = axes / (variances + variances[..., :1]).clamp_min(1e-6).sqrt()
        self._mean, self._projection = (part.to(get_fast_dtype(mean.device)) for part in (mean, projection))

    def project(self, features: torch.Tensor) -> torch.Tensor:
        """Map (N, backbone width) features to (N, 256) unit vectors."""
        whitened = (_split_layers(features.to(self._mean)) - self._mean) @ self._projection
        return functional.normalize(whitened.transpose(0, 1).flatten(1).float(), dim=1)


def _split_layers(features: torch.Tensor) -> torch.Tensor:
    return features.unflatten(1, (LAYER_COUNT, -1)).transpose(0, 1)


def _orthonormalize(columns: torch.Tensor) -> torch.Tensor:
    """Cholesky QR, which a GPU batches, unlike Householder's."""
    gram = columns.mT @ columns
    gram.diagonal(dim1=1, dim2=2).mul_(1 + 1e-12)
    return torch.linalg.solve_triangular(torch.linalg.cholesky_ex(gram).L.mT, columns, upper=True, left=False)
