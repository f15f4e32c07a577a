"""Moves left padding to the right, so that a token's position is its index in its own sequence."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cj_lightning.callbacks.extraction.ids.columns import BatchColumns, SampleColumns
from cj_lightning.data.tasks import IGNORE_INDEX


class LeftPadding(NamedTuple):
    width: int  # of the padded sequences
    counts: np.ndarray  # per row


def find_left_padding(samples: SampleColumns, batch: BatchColumns, row_samples: np.ndarray) -> LeftPadding | None:
    """Return the padding that the collate function prepended. Padding in the samples themselves is not counted."""
    sequences = [rows for rows in batch.values() if rows.ndim == 2 and len(rows) == len(row_samples)]
    columns = [column for column in samples.values() if column[0].ndim == 1] if sequences else []
    all_lengths = [np.array(list(map(len, column)))[row_samples] for column in columns]
    for lengths in all_lengths:
        if padding := next(filter(None, (_match_lengths(lengths, rows) for rows in sequences)), None):
            return padding
    for path, mask in batch.items():  # the collate function tokenized the samples
        is_new = path[-1:] == ("attention_mask",) and not any((each == mask.shape[-1]).all() for each in all_lengths)
        if is_new and mask.ndim == 2 and not mask[:, 0].all():
            return LeftPadding(mask.shape[1], (mask != 0).argmax(1))
    return None


def _match_lengths(lengths: np.ndarray, rows: np.ndarray) -> LeftPadding | None:
    width = rows.shape[1]
    is_padding = np.arange(width) < (width - lengths)[:, None]
    if _is_constant(rows[is_padding]) and not _is_constant(rows[:, ::-1][is_padding]):
        return LeftPadding(width, (width - lengths).clip(min=0))
    return None


def _is_constant(values: np.ndarray) -> bool:
    return bool((values == values[:1]).all())


def remove_left_padding(
    padding: LeftPadding, labels: Tensor, class_dim: int
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Return rotated (N, T) `labels`, and a function that rotates their scores. The padding's labels must be equal."""
    width = labels.shape[1]
    counts = torch.as_tensor(padding.counts, device="cpu").to(labels.device, non_blocking=True)[:, None]
    positions = torch.arange(width, device=labels.device)
    counts = counts * ((labels == labels[:, :1]) | (positions >= counts)).all(1, keepdim=True)
    indices = (positions + counts) % width

    def rotate(values: Tensor) -> Tensor:
        is_class_first = values.ndim == 3 and class_dim == 1
        rows = values if is_class_first else values.reshape(*labels.shape, -1)
        row_indices = indices[:, None] if is_class_first else indices[..., None]
        return rows.take_along_dim(row_indices.to(values.device), 2 if is_class_first else 1).reshape(values.shape)

    rotated = (labels if labels.is_floating_point() else labels.long()).gather(1, indices)
    return rotated.masked_fill(positions >= width - counts, IGNORE_INDEX), rotate
