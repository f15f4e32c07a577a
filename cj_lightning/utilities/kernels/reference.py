"""The plain versions of the functions in `optimized`."""

import numpy as np
import torch
from torch import Tensor


def compute_row_max(values: Tensor) -> Tensor:
    return values.amax(1)


def find_first_max_column(values: Tensor, row_max: Tensor) -> Tensor:
    return values.argmax(1)


def compute_softmax(logits: Tensor) -> Tensor:
    return logits.softmax(1)


def take(table: Tensor, indices: Tensor) -> Tensor:
    return table.take(indices)


def argsort_descending(values: np.ndarray) -> np.ndarray:
    return np.argsort(-values, kind="stable")


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


def find_top_columns(values: Tensor, count: int) -> Tensor:
    return values.topk(count).indices


def split_top_columns(values: Tensor, excluded_column: Tensor, count: int) -> tuple[Tensor, Tensor]:
    remaining = values.scatter(1, excluded_column, -1.0)
    columns = find_top_columns(remaining, count)
    return columns, remaining.scatter_(1, columns, 0.0).relu_().sum(1)
