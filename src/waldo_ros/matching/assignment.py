"""WALDO's assignment: a dual softmax over observed points (rows) and model points (columns).

Column 0 is the dustbin for background points, and row 0 the dustbin for occluded model points.
"""

import torch

_LOGIT_RANGE = (-25.0, 60.0)  # keeps every sum and square within single precision


class Assignment:
    def __init__(self, logits: torch.Tensor) -> None:
        """`logits` is (..., 1 + observed, 1 + model), already divided by the temperature."""
        self._exp_logits = logits.clamp(*_LOGIT_RANGE).exp_()
        self._row_normalizer = 1 / self._exp_logits[..., 1:, :].sum(dim=-1)
        self._column_normalizer = 1 / self._exp_logits[..., :, 1:].sum(dim=-2)

    @property
    def matches(self) -> torch.Tensor:
        """(..., observed, model): the product of the row and column softmaxes, high only for mutual matches."""
        exp_logits = self._exp_logits[..., 1:, 1:]
        return (
            (exp_logits * self._row_normalizer[..., :, None])
            .mul_(exp_logits)
            .mul_(self._column_normalizer[..., None, :])
        )

    @property
    def background(self) -> torch.Tensor:
        """(..., observed): the probability that each observed point is background."""
        return self._exp_logits[..., 1:, 0] * self._row_normalizer

    @property
    def occlusion(self) -> torch.Tensor:
        """(..., model): the probability that each model point is occluded."""
        return self._exp_logits[..., 0, 1:] * self._column_normalizer
