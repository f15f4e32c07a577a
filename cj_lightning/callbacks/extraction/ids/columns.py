"""Samples and batches as NumPy arrays by field, for comparing the input and the output of a collate function."""

from collections import UserDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from numbers import Number

import numpy as np
import torch
from torch import Tensor

from cj_lightning.data.dataset_items import FieldKey, get_fields

type FieldPath = tuple[FieldKey, ...]
type Leaves = dict[FieldPath, object]
type SampleColumns = dict[FieldPath, Sequence[np.ndarray]]  # an array per sample, of any shape
type BatchColumns = dict[FieldPath, np.ndarray]  # usually with a row per sample

TEXT_DTYPE = np.dtype(np.uint64)  # a string is represented by its hash
_MAX_DEPTH = 3
_MAX_FIELD_COUNT = 32


def find_leaves(item: object, path: FieldPath = ()) -> Leaves:
    """Return the arrays, numbers, strings and flat lists in `item`. A lazy mapping is not read."""
    if _is_leaf_type(type(item)):  # type: ignore[arg-type]
        return {path: item}
    fields: Mapping[FieldKey, object] = {}
    if isinstance(item, dict):
        fields = item
    elif isinstance(item, list | tuple):
        if path and item and isinstance(item[0], str | int | float | np.generic):
            return {path: item}
        fields = dict(enumerate(item))
    elif isinstance(item, UserDict) or not isinstance(item, Mapping):
        with suppress(Exception):  # this runs inside the user's loader
            fields = get_fields(item)
    leaves: Leaves = {}
    if len(path) < _MAX_DEPTH and len(fields) <= _MAX_FIELD_COUNT:
        for key, value in fields.items():
            leaves |= find_leaves(value, (*path, key))
    return leaves


@cache  # `isinstance` is slow for these types
def _is_leaf_type(item_type: type) -> bool:
    return issubclass(item_type, Tensor | np.ndarray | str | Number | np.generic)


def convert_samples(samples: Sequence[Leaves], *, copies_from_device: bool) -> SampleColumns:
    """Return the fields that every sample has."""
    columns: SampleColumns = {}
    for path in samples[0] if samples else ():
        arrays = [array for each in samples if (array := _convert_leaf(each.get(path), copies_from_device)) is not None]
        if len(arrays) == len(samples) and len({array.ndim for array in arrays}) == 1:
            columns[path] = arrays
    return columns


def convert_batch(batch: Leaves, *, copies_from_device: bool) -> BatchColumns:
    arrays = {path: _convert_leaf(leaf, copies_from_device) for path, leaf in batch.items()}
    return {path: array for path, array in arrays.items() if array is not None and array.ndim and array.size}


def split_rows(batch: BatchColumns, row_count: int) -> SampleColumns:
    """Return the fields that have `row_count` rows, as samples."""
    return {path: list(map(np.asarray, array)) for path, array in batch.items() if len(array) == row_count}


def _convert_leaf(leaf: object, copies_from_device: bool) -> np.ndarray | None:
    try:
        if isinstance(leaf, Tensor):
            if not (leaf.is_cpu or copies_from_device):
                return None
            return (leaf.float() if leaf.dtype is torch.bfloat16 else leaf).numpy(force=True)
        if isinstance(leaf, str):
            return np.array(hash(leaf) % 2**64, TEXT_DTYPE)
        if isinstance(leaf, list | tuple) and isinstance(leaf[0], str):
            return np.array(list(map(hash, leaf))).astype(TEXT_DTYPE)
        array = np.asarray(leaf)
    except TypeError, ValueError, RuntimeError:  # sparse, nested or ragged
        return None
    return array if array.dtype.kind in "biuf" else None
