"""Converts the keys that a sampler draws to dataset indices."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor

from cj_lightning.utilities.exceptions import InputError


def copy_keys(keys: object, dataset: Any) -> Sequence[object]:
    """Return a batch's keys, which the sampler may modify afterwards. A key that is not a sequence is one sample's."""
    if isinstance(keys, Tensor | np.ndarray):
        keys = keys.tolist()
    if isinstance(keys, slice):
        return range(len(dataset))[keys]
    return list(keys) if isinstance(keys, list | tuple | range) else [keys]


class KeyParser:
    """Lives for one iteration. In a key such as `(index, size)`, the index is the only integer that varies."""

    def __init__(self) -> None:
        self._index_position: int | None = None
        self._keys_by_index: dict[int, object] = {}

    def parse_keys(self, keys: Sequence[Any]) -> np.ndarray:
        """Return integer indices, or the keys themselves if they are strings."""
        if all(isinstance(key, str) for key in keys):
            return np.array(keys, object if keys else np.int64)
        if not isinstance(keys[0], tuple | list):
            if not hasattr(keys[0], "__index__"):
                raise InputError(f"the sampler's key {keys[0]!r} is not an index")
            return np.fromiter(keys, np.int64, len(keys))
        if self._index_position is None:
            self._index_position = _find_index_position(keys)
        for key in keys:
            if (other := self._keys_by_index.setdefault(key[self._index_position], key)) != key:
                raise InputError(f"the sampler's keys {other!r} and {key!r} may or may not name the same sample")
        return np.array([key[self._index_position] for key in keys], np.int64)


def _find_index_position(keys: Sequence[Sequence[object]]) -> int:
    positions = [position for position, value in enumerate(keys[0]) if isinstance(value, Integral)]
    if len(positions) > 1:
        positions = [position for position in positions if len({key[position] for key in keys}) > 1]
    if len(positions) != 1:
        raise InputError(f"it is unknown which part of the sampler's key {keys[0]!r} is an index")
    return positions[0]
