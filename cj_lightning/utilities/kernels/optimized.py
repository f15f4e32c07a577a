"""Faster equivalents of the functions in `reference`.

Several rely on non-negative floats having the order of their bit patterns, since integers reduce and sort faster.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

_INTEGER_DTYPES = {torch.float32: torch.int32, torch.float64: torch.int64}
_SIGN_BIT = -(1 << 31)
_MIN_VECTORIZED_SOFTMAX_WIDTH = 8
_VECTOR_WIDTH = 32  # narrower rows reduce faster in column-major memory
_MIN_SHORTLIST_WIDTH = 257
_CACHED_VALUE_COUNT = 1 << 17  # fits a CPU's second-level cache
_DEVICE_VALUE_COUNT = 1 << 24


def compute_row_max(values: Tensor) -> Tensor:
    """The maximum of each row, which must not be negative."""
    return values.view(_INTEGER_DTYPES[values.dtype]).amax(1).view(values.dtype)


def find_first_max_column(values: Tensor, row_max: Tensor) -> Tensor:
    """The lowest column in which each row equals its `row_max`. Overwrites `values`."""
    last_column = values.shape[1] - 1
    reversed_columns = torch.arange(last_column, -1, -1, dtype=values.dtype, device=values.device)  # exact to 2**24
    return last_column - compute_row_max(values.eq_(row_max[:, None]).mul_(reversed_columns)).long()


def compute_softmax(logits: Tensor) -> Tensor:
    """The softmax of each row."""
    if logits.shape[1] >= _MIN_VECTORIZED_SOFTMAX_WIDTH:
        return logits.softmax(1)
    probs = (logits - logits.amax(1, keepdim=True)).exp_()
    return probs.div_(probs.sum(1, keepdim=True))


def take(table: Tensor, indices: Tensor) -> Tensor:
    """`table.flatten()[indices]`."""
    return table.flatten().index_select(0, indices.flatten()).view(indices.shape)


def argsort_descending(values: np.ndarray) -> np.ndarray:
    """The stable descending order of non-negative float32 `values`."""
    return np.sort(np.arange(len(values)) - (values.view(np.int32).astype(np.int64) << 32)) & 0xFFFFFFFF


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialized tensor. On a CPU it comes from NumPy, whose huge pages fill faster."""
    if device.type == "cpu":
        return torch.from_numpy(np.empty(shape, torch.empty(0, dtype=dtype, device=device).numpy().dtype))
    return torch.empty(shape, dtype=dtype, device=device)


def find_top_columns(values: Tensor, count: int) -> Tensor:
    """The columns of each row's `count` largest float32 values, which lie in [0, 2), in descending order."""
    return _pop_top_columns(values.abs().view(torch.int32), count)[0]  # abs: the bits of -0.0 sort last


def split_top_columns(values: Tensor, excluded_column: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`find_top_columns` without each row's (N, 1) `excluded_column`, and the sum of the remaining columns."""
    value_count = _CACHED_VALUE_COUNT if values.device.type == "cpu" else _DEVICE_VALUE_COUNT
    split = _split_narrow_rows
    if values.shape[1] >= _MIN_SHORTLIST_WIDTH:
        split, value_count = _split_wide_rows, 8 * value_count
    step = max(1, value_count // values.shape[1])
    chunks = zip(values.split(step), excluded_column.split(step), strict=True)
    columns, sums = zip(*(split(*chunk, count) for chunk in chunks), strict=True)
    return torch.cat(columns), torch.cat(sums)


def _split_narrow_rows(values: Tensor, excluded_column: Tensor, count: int) -> tuple[Tensor, Tensor]:
    is_column_major = values.shape[1] < _VECTOR_WIDTH
    remaining = values.new_empty(values.shape[::-1]).T.copy_(values).abs_() if is_column_major else values.abs()
    bits = remaining.scatter_(1, excluded_column, -0.0).view(torch.int32)
    columns, keys = _pop_top_columns(bits, count, mark_last=True)
    # Summed, not subtracted from 1, which would lose the tiny probabilities of a confident model.
    bits &= keys.bitwise_right_shift_(31).bitwise_not_()
    # In column-major memory, the rounding of `sum` would depend on the row's index in its chunk.
    return columns, functools.reduce(Tensor.add_, remaining.unbind(1)) if is_column_major else remaining.sum(1)


def _split_wide_rows(values: Tensor, excluded_column: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Search only the strided column groups with the largest maxima, and the group of `excluded_column`."""
    row_count, width = values.shape
    kept_count = count + 1
    group_count = _VECTOR_WIDTH * round(math.sqrt(kept_count * width) / _VECTOR_WIDTH)
    group_size = width // group_count
    grouped_width = group_size * group_count
    groups, tail = values[:, :grouped_width].view(row_count, group_size, group_count), values[:, grouped_width:]
    excluded_group = excluded_column % group_count
    maxima = groups.amax(1).abs_().scatter_(1, excluded_group, -0.0).view(torch.int32)
    kept_groups = torch.cat([_pop_top_columns(maxima, count)[0], excluded_group], 1)
    shortlist = torch.cat([groups.gather(2, kept_groups[:, None].expand(-1, group_size, -1)).flatten(1), tail], 1)

    tail_offset = group_size * (group_count - kept_count)
    excluded_index = torch.where(
        excluded_column < grouped_width,
        excluded_column // group_count * kept_count + count,
        excluded_column - tail_offset,
    )
    indices, sums = _split_narrow_rows(shortlist, excluded_index, count)
    grouped_columns = indices // kept_count * group_count + kept_groups.gather(1, indices % kept_count)
    columns = torch.where(indices < group_size * kept_count, grouped_columns, indices + tail_offset)
    return columns, sums + groups.sum(1).scatter_(1, kept_groups, 0.0).sum(1)


def _pop_top_columns(bits: Tensor, count: int, mark_last: bool = False) -> tuple[Tensor, Tensor]:
    """The top columns of floats given as `bits`, and sort keys that are negative in those columns.

    The column index replaces a value's lowest bits, so that `amax` finds it. Values that agree to about 1 part in
    30,000 may then count as tied, and the lowest column wins. A -0.0 is never selected.
    """
    width = bits.shape[1]
    index_mask = (1 << (width - 1).bit_length()) - 1
    keys = (bits | index_mask).sub_(torch.arange(width, dtype=torch.int32, device=bits.device))
    top_keys: list[Tensor] = []
    for remaining_count in reversed(range(count)):
        max_key = keys.amax(1, keepdim=True)
        top_keys.append(max_key + top_keys[-1] if top_keys else max_key)
        if remaining_count or mark_last:
            keys -= max_key ^ _SIGN_BIT  # wraps around: the maximum becomes the minimum, the others keep their order
    return torch.cat(top_keys, 1).bitwise_not_().bitwise_and_(index_mask).long(), keys
