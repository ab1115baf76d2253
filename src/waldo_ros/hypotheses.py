"""Pose hypotheses of all objects, as one fixed-capacity batch on the device."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.transforms import make_transform
from waldo_ros.kernels.launch import create_records, get_record_dtype, to_tensor
from waldo_ros.kernels.structs import MEASURED, NO_INSTANCE, Hypothesis

RECORD_DTYPE = get_record_dtype(Hypothesis)
_FIELDS: Any = RECORD_DTYPE.fields


@dataclass(frozen=True, eq=False)
class HypothesisBatch:
    """A (rows, capacity) grid of `kernels.structs.Hypothesis` records. All valid hypotheses of a row are of one object.

    The properties are (rows, capacity, ...) views of the records, so writing to one changes the batch.
    """

    records: torch.Tensor  # (rows, capacity, words)

    @classmethod
    def create_empty(cls, row_count: int, capacity: int, device: torch.device) -> HypothesisBatch:
        return cls(create_records(Hypothesis, (row_count, capacity), device))

    @classmethod
    def from_poses(
        cls,
        poses: Array,
        object_indices: ArrayLike,
        device: torch.device,
        *,
        scales: ArrayLike = 1.0,
        logits: ArrayLike = 0.0,
        valid: ArrayLike = True,
        instance_labels: ArrayLike = NO_INSTANCE,
        modes: ArrayLike = MEASURED,
    ) -> HypothesisBatch:
        """`poses` (rows, capacity, 4, 4) are `camera_from_object` of centered models.

        The rest broadcast to the grid.
        """
        records = np.zeros(poses.shape[:2], RECORD_DTYPE)
        records["rotation"], records["translation"] = poses[..., :3, :3], poses[..., :3, 3]
        records["scale"], records["logit"], records["valid"] = scales, logits, valid
        records["object_index"], records["instance_label"], records["mode"] = object_indices, instance_labels, modes
        words = records.view(np.float32).reshape(*records.shape, RECORD_DTYPE.itemsize // 4)
        return cls(to_tensor(words, np.float32, device))

    @classmethod
    def from_tensors(
        cls, rotations: torch.Tensor, translations: torch.Tensor, object_indices: torch.Tensor, valid: torch.Tensor
    ) -> HypothesisBatch:
        """`valid` is (rows, capacity), and `object_indices` (rows,). The poses broadcast to the grid."""
        batch = cls.create_empty(valid.shape[0], valid.shape[1], valid.device)
        batch.rotations.copy_(rotations)
        batch.translations.copy_(translations)
        batch.scales.fill_(1)
        batch.valid.copy_(valid)
        batch.object_indices.copy_(object_indices[:, None])
        batch.instance_labels.fill_(NO_INSTANCE)
        return batch

    @classmethod
    def concatenate(cls, *batches: HypothesisBatch) -> HypothesisBatch:
        """Join the batches row by row."""
        return cls(torch.cat([batch.records for batch in batches], dim=1))

    @classmethod
    def stack(cls, batches: Iterable[HypothesisBatch]) -> HypothesisBatch:
        """Return the rows of all `batches`, which have one capacity."""
        return cls(torch.cat([batch.records for batch in batches]))

    @classmethod
    def concatenate_by_priority(cls, *batches: HypothesisBatch) -> HypothesisBatch:
        """Join the batches row by row, and replace their logits so that an earlier hypothesis outranks a later one."""
        joined = cls.concatenate(*batches)
        joined.logits.copy_(torch.arange(joined.capacity, 0, -1, device=joined.device))
        return joined

    @property
    def device(self) -> torch.device:
        return self.records.device

    @property
    def capacity(self) -> int:
        return self.records.shape[1]

    @property
    def flat_records(self) -> torch.Tensor:
        return self.records.view(-1, self.records.shape[-1])

    @property
    def rotations(self) -> torch.Tensor:
        return self._get_field("rotation")

    @property
    def translations(self) -> torch.Tensor:
        return self._get_field("translation")

    @property
    def scales(self) -> torch.Tensor:
        return self._get_field("scale")

    @property
    def logits(self) -> torch.Tensor:
        return self._get_field("logit")

    @property
    def valid(self) -> torch.Tensor:
        """1 or 0."""
        return self._get_field("valid")

    @property
    def object_indices(self) -> torch.Tensor:
        return self._get_field("object_index")

    @property
    def view_indices(self) -> torch.Tensor:
        return self._get_field("view_index")

    @property
    def instance_labels(self) -> torch.Tensor:
        return self._get_field("instance_label")

    @property
    def modes(self) -> torch.Tensor:
        return self._get_field("mode")

    def get_valid_logits(self) -> torch.Tensor:
        """Return (rows, capacity) logits, with -inf in empty slots."""
        return self.logits.masked_fill(self.valid == 0, -torch.inf)

    def get_descending_order(self) -> torch.Tensor:
        """Return (rows, capacity) indices that sort each row by logit. Empty slots may be anywhere among them."""
        return self.logits.argsort(dim=1, descending=True, stable=True)

    def pad(self, capacity: int) -> HypothesisBatch:
        """Append empty slots to each row, up to `capacity`."""
        if capacity == self.capacity:
            return self
        return self.concatenate(self, self.create_empty(len(self.records), capacity - self.capacity, self.device))

    def with_mode(self, mode: int) -> HypothesisBatch:
        """Return a copy whose hypotheses have this `mode`."""
        copy = HypothesisBatch(self.records.clone())
        copy.modes.fill_(mode)
        return copy

    def sort(self) -> HypothesisBatch:
        return HypothesisBatch(self.records.take_along_dim(self.get_descending_order()[..., None], dim=1))

    def _get_field(self, name: str) -> torch.Tensor:
        dtype, offset = _FIELDS[name]
        words = self.records.view(torch.int32) if dtype.base.kind == "i" else self.records
        if not dtype.shape:
            return words[..., offset // 4]
        return words[..., offset // 4 : (offset + dtype.itemsize) // 4].unflatten(-1, dtype.shape)


def view_records(words: Array, dtype: np.dtype = RECORD_DTYPE) -> Array:
    """View host memory (..., words) as a structured array (...)."""
    return np.ascontiguousarray(words).view(dtype)[..., 0]


def get_poses(records: Array) -> Array:
    """Return the (..., 4, 4) float64 poses of structured hypothesis records, without their float32 rounding error."""
    rotations = records["rotation"].astype(float)
    return make_transform(
        1.5 * rotations - 0.5 * rotations @ rotations.swapaxes(-1, -2) @ rotations, records["translation"]
    )
