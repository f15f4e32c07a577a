"""Buffers batches on their device, up to `BLOCK_SIZE` values, to avoid one host synchronization per batch."""

import torch
from torch import Tensor

from cj_lightning.utilities.chunking import BLOCK_SIZE, MIN_ROW_WIDTH
from cj_lightning.utilities.kernels.optimized import allocate


class DeviceBatchBuffer:
    """A buffer of flattened batches with the dtypes and device of the batch that it was created for."""

    def __init__(self, scores: Tensor, labels: Tensor) -> None:
        self._signature = _get_signature(scores, labels)
        self._capacity, self._length = max(len(scores), BLOCK_SIZE // max(scores.shape[1], MIN_ROW_WIDTH)), 0
        score_dtype = torch.float64 if scores.dtype == torch.float64 else torch.float32
        label_dtype = torch.float32 if labels.is_floating_point() or labels.ndim > 1 else torch.int64
        with torch.inference_mode(False):
            self._scores = allocate((self._capacity, scores.shape[1]), score_dtype, scores.device)
            self._labels = allocate((self._capacity, *labels.shape[1:]), label_dtype, scores.device)

    def __len__(self) -> int:
        return self._length

    def can_append(self, scores: Tensor, labels: Tensor) -> bool:
        return self._length + scores.shape[0] <= self._capacity and _get_signature(scores, labels) == self._signature

    def append(self, scores: Tensor, labels: Tensor) -> None:
        start, stop = self._length, self._length + scores.shape[0]
        self._scores[start:stop] = scores
        self._labels[start:stop] = labels
        self._length = stop

    def peek(self) -> tuple[Tensor, Tensor]:
        return self._scores[: self._length], self._labels[: self._length]

    def pop(self) -> tuple[Tensor, Tensor]:
        """Remove the buffered rows. Later batches use the remaining capacity, so the returned views stay valid."""
        rows = self.peek()
        self._scores, self._labels = self._scores[self._length :], self._labels[self._length :]
        self._capacity, self._length = self._capacity - self._length, 0
        return rows


def _get_signature(scores: Tensor, labels: Tensor) -> tuple[object, ...]:
    return scores.dtype, scores.device, labels.dtype, labels.ndim
