"""Sample ids: arrays of int64, or of strings with dtype object."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

import numpy as np
import torch
from torch import Tensor
lazy import pandas as pd

from cj_lightning.data.conversion import TensorLike
from cj_lightning.utilities.exceptions import InputError
from cj_lightning.utilities.tensor_buffer import GrowableTensorBuffer

_MAX_POSITIONS = 2**31


def convert_ids(ids: TensorLike, sample_count: int) -> Tensor | np.ndarray:
    """Validated ids. An integer tensor stays on its device, to avoid a host synchronization."""
    converted = (
        ids.reshape(-1).long() if isinstance(ids, Tensor) and not ids.is_floating_point() else _convert_array(ids)
    )
    if converted.shape != (sample_count,):
        raise InputError(f"Expected {sample_count} ids, one for each sample; got {len(converted)}.")
    return converted


def _convert_array(ids: TensorLike) -> np.ndarray:
    array = np.asarray(ids.detach().cpu().float() if isinstance(ids, Tensor) else ids).reshape(-1)
    if array.dtype.kind == "i" or not len(array):
        return array.astype(np.int64)
    is_integer = array.dtype.kind == "u" or pd.api.types.infer_dtype(array, skipna=False) == "integer"
    if is_integer and int(array.min()) >= -(2**63) and int(array.max()) < 2**63:
        return array.astype(np.int64)
    is_missing = pd.isna(array) if array.dtype.kind == "O" else np.zeros(len(array), bool)
    if array.dtype.kind in "fbc" or is_missing.any():
        row = int(is_missing.argmax())
        raise InputError(f"Ids must be integers or strings; row {row} has {array[row : row + 1].tolist()[0]!r}.")
    return np.array([value.decode() if isinstance(value, bytes) else str(value) for value in array.tolist()], object)


def parse_id_texts(texts: Sequence[str]) -> np.ndarray:
    """Ids read from a file, in the dtype that a report has: integers if each one is an integer's usual spelling."""
    with suppress(ValueError, OverflowError):
        integers = np.array(list(map(int, texts)), np.int64)
        if list(map(str, integers.tolist())) == list(texts):
            return integers
    return np.array(texts, object)


class SampleIdBuffer:
    """Copies of the ids of consecutive batches. One string id converts all of them to strings."""

    def __init__(self) -> None:
        self._integers = GrowableTensorBuffer()
        self._strings: list[str] = []

    def __len__(self) -> int:
        return len(self._integers) + len(self._strings)

    def append(self, ids: Tensor | np.ndarray) -> None:
        if self._strings or (isinstance(ids, np.ndarray) and ids.dtype == object):
            if self._integers:
                self._strings, self._integers = list(map(str, self.to_array().tolist())), GrowableTensorBuffer()
            self._strings += map(str, ids.tolist())
        else:
            self._integers.append(ids if isinstance(ids, Tensor) else torch.from_numpy(ids))

    def to_array(self) -> np.ndarray:
        if self._integers:
            return self._integers.get_columns()[0].cpu().numpy()
        return np.array(self._strings, object if self._strings else np.int64)


def concatenate_ids(parts: Sequence[np.ndarray]) -> np.ndarray:
    arrays = [part for part in parts if len(part)] or [np.zeros(0, np.int64)]
    if len({array.dtype for array in arrays}) > 1:
        arrays = [array.astype(str).astype(object) for array in arrays]
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def find_duplicates(ids: np.ndarray, keep: Literal["first", "last"] = "first") -> np.ndarray:
    """The mask of all occurrences of each id except the one to `keep`."""
    return pd.Index(ids, dtype=ids.dtype).duplicated(keep)


def argsort_rows(ids: np.ndarray, positions: np.ndarray | None) -> np.ndarray:
    """The order of the rows by id, then by position."""
    keys = ids if ids.dtype.kind == "i" and positions is None else pd.factorize(ids, sort=True)[0]
    keys = keys if positions is None else keys * _MAX_POSITIONS + positions
    return np.arange(len(keys)) if is_increasing(keys) else torch.from_numpy(keys).argsort(stable=True).numpy()


def is_increasing(values: np.ndarray) -> bool:
    return bool((values[1:] > values[:-1]).all())


def find_rows(
    known_ids: np.ndarray, known_positions: np.ndarray | None, ids: np.ndarray, positions: np.ndarray | None
) -> np.ndarray:
    """The index of each row among the known rows, which are distinct, or -1."""
    if known_positions is None or positions is None:
        return pd.Index(known_ids, dtype=known_ids.dtype).get_indexer(pd.Index(ids, dtype=ids.dtype))
    keys = pd.factorize(np.concatenate([known_ids, ids]))[0] * _MAX_POSITIONS
    return pd.Index(keys[: len(known_ids)] + known_positions).get_indexer(keys[len(known_ids) :] + positions)


def serialize_ids(ids: np.ndarray) -> Tensor | list[str]:
    """A copy that a weights-only load accepts."""
    return ids.tolist() if ids.dtype == object else torch.from_numpy(ids.copy())


def deserialize_ids(state: Tensor | list[str]) -> np.ndarray:
    return np.array(state, object) if isinstance(state, list) else state.cpu().numpy()
