"""Small tensor operations that several packages share."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


def concatenate(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, without a copy of a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(tuple(parts))


def concatenate_columns(tables: Iterable[Sequence[Tensor]]) -> list[Tensor]:
    """The rows of several tables, each a sequence of column tensors, as one table."""
    return [concatenate(columns) for columns in zip(*tables, strict=True)]


def find_nonzero_indices(mask: Tensor) -> Tensor:
    return mask.nonzero()[:, 0]
