"""XXH3 hashes of stored values and files. Fingerprints in users' files contain them, so they must never change."""

import os
import struct
from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from xxhash import xxh3_64_intdigest as hash_bytes

from cj_lightning.data.dataset_columns import Column, Values
from cj_lightning.data.dataset_items import get_fields

_CHUNK_BYTE_COUNT = 1 << 26
_MAX_CHUNK_LENGTH = 10_000
_MAX_HASHED_BYTE_COUNT = 1 << 16  # of a longer array, `_BLOCK_COUNT` evenly spaced blocks are hashed
_BLOCK_COUNT, _BLOCK_SIZE = 16, 1024
_FILE_BLOCK_SIZE = 8192
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)  # a FIFO must not block


def hash_text(text: str) -> int:
    return hash_bytes(text.encode(errors="surrogatepass"))


def hash_file(path: str) -> int:
    """Return a 32-bit hash of the file's size and its first and middle blocks, or 0 if it is unreadable."""
    try:
        descriptor = os.open(path, _OPEN_FLAGS)
        try:
            content = os.read(descriptor, _FILE_BLOCK_SIZE)
            size = len(content)
            if size == _FILE_BLOCK_SIZE:
                size = os.lseek(descriptor, 0, os.SEEK_END)
                os.lseek(descriptor, size // 2, os.SEEK_SET)
                content += os.read(descriptor, _FILE_BLOCK_SIZE)
        finally:
            os.close(descriptor)
    except OSError, ValueError:
        return 0
    return hash_bytes(content, size) >> 32 or 1


def hash_column(column: Column, indices: np.ndarray) -> np.ndarray:
    """Return a uint64 hash per index. It depends on the value, and not on the container that stores it."""
    hashes = np.empty(len(indices), np.uint64)
    row_size = max(getattr(column(indices[:1]), "nbytes", 1), 1)
    chunk_length = max(1, min(_CHUNK_BYTE_COUNT // row_size, _MAX_CHUNK_LENGTH))
    for start in range(0, len(indices), chunk_length):
        hashes[start : start + chunk_length] = hash_values(column(indices[start : start + chunk_length]))
    return hashes


def hash_values(values: Values) -> list[int]:
    if isinstance(values, Tensor) or (isinstance(values, np.ndarray) and values.dtype.kind in "biuf"):
        if values.ndim > 1:
            rows = _view_bytes(values).reshape(len(values), -1)
            return list(map(hash_bytes if rows.shape[1] <= _MAX_HASHED_BYTE_COUNT else _hash_array_bytes, rows))
        values = values.tolist()
    with suppress(TypeError, UnicodeEncodeError):  # five times as fast, if every value is valid text
        return list(map(hash_bytes, map(str.encode, map(str.strip, values))))
    return list(map(_hash_value, values))


def _view_bytes(array: np.ndarray | Tensor) -> np.ndarray:
    if isinstance(array, Tensor):
        return array.detach().cpu().to_dense().reshape(-1).contiguous().view(torch.uint8).numpy()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _hash_array_bytes(data: np.ndarray) -> int:
    if len(data) <= _MAX_HASHED_BYTE_COUNT:
        return hash_bytes(data)
    stride = len(data) // _BLOCK_COUNT
    blocks = data[: stride * _BLOCK_COUNT].reshape(_BLOCK_COUNT, stride)[:, stride // 2 : stride // 2 + _BLOCK_SIZE]
    return hash_bytes(blocks.tobytes(), len(data))


def _hash_value(value: Any) -> int:
    if isinstance(value, str | os.PathLike):
        return hash_text(os.fspath(value).strip())  # CSV readers differ in what they strip
    if isinstance(value, bytes):
        return hash_bytes(value)
    if isinstance(value, Real):  # a column of integers becomes float when one value is missing
        return hash_bytes(struct.pack("<d", value)) if value == value else 0
    if isinstance(value, Tensor) or (isinstance(value, np.ndarray | np.bool) and value.dtype.kind in "biuf"):
        is_scalar = isinstance(value, np.bool) or value.ndim == 0
        return _hash_value(value.item()) if is_scalar else _hash_array_bytes(_view_bytes(value))  # type: ignore[arg-type]
    if isinstance(value, Image.Image):  # `tobytes` would decode a lazily opened file
        return hash_file(path) if (path := getattr(value, "filename", "")) else hash_bytes(value.tobytes())
    if isinstance(value, list | tuple | np.ndarray):
        if len(value) and set(map(type, value)) <= {int, float} and (array := np.asarray(value)).dtype.kind in "if":
            return _hash_array_bytes(_view_bytes(array))
        return hash_bytes(np.array(list(map(_hash_value, value)), "<u8"))
    fields = get_fields(value) if isinstance(value, Mapping) else {}
    return sum(map(_hash_value, fields.values())) % 2**64
