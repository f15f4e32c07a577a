"""The per-sample values that a dataset stores, read as columns without calling its `__getitem__`."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset
lazy import pandas as pd
lazy import pyarrow.compute as arrow_compute

from cj_lightning.data.dataset_items import FieldKey, find_label_candidates, get_field, get_fields
from cj_lightning.data.dataset_views import convert_indices, is_huggingface_dataset
from cj_lightning.data.field_names import FILE_NAME, LABEL_NAMES
from cj_lightning.data.label_values import is_soft_label

type Values = Sequence[Any] | np.ndarray | Tensor
type Column = Callable[[np.ndarray], Values]  # takes indices
type Columns = dict[FieldKey, Column]

_INDEX_ATTRIBUTE = re.compile(r"_*(\w+_)?(indices|indexes|index|idxs?)")
_BLOB_TAIL_SIZE = 1024
_ARROW_CHUNK_SIZE = 10_000


def read_columns(dataset: Any) -> Columns:
    """Return the columns by field or attribute name. The fields of a tuple keep their indices as keys."""
    if not (count := len(dataset)):
        return {}
    if isinstance(dataset, TensorDataset) and all(_get_length(each) == count for each in dataset.tensors):
        return _name_tuple_fields(dict(enumerate(map(create_column, dataset.tensors))))
    if (container_columns := _read_container(dataset, 0)) is not None:
        return container_columns
    attributes = getattr(dataset, "__dict__", {})
    if columns := _read_attributes(attributes, count):
        index_maps = [convert_indices(attributes[name]) for name in attributes if _INDEX_ATTRIBUTE.fullmatch(name)]
        for indices in (each for each in index_maps if each is not None and len(each) == count):
            lengths = [length for length in map(_get_length, attributes.values()) if length > max(count, indices.max())]
            if lengths:  # the dataset selects rows of longer columns
                return {
                    key: select_rows(each, indices) for key, each in _read_attributes(attributes, lengths[0]).items()
                }
    return columns


def create_column(values: Any) -> Column:
    """Index `values` by position. A list or Series is a snapshot, which later changes do not affect."""
    if isinstance(values, np.ndarray | Tensor):
        return lambda indices: values[indices]
    if isinstance(values, pd.Series):
        series = values.copy(deep=False)
        return lambda indices: series.iloc[indices].to_numpy()
    snapshot = list(values)
    return lambda indices: [snapshot[index] for index in indices.tolist()]


def select_rows(column: Column, rows: np.ndarray) -> Column:
    return lambda indices: column(rows[indices])


def read_first_value(column: Column) -> Any:
    return column(np.zeros(1, np.int64))[0]


def is_integer_scalar(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.ndim == 0 and not value.is_floating_point()
    return isinstance(value, Integral)


def _get_length(value: Any) -> int:
    if isinstance(value, Mapping):  # of columns, such as a tokenizer's output
        first_key = next(iter(value), None)
        return _get_length(value[first_key]) if isinstance(first_key, str) else -1
    if isinstance(value, Tensor) and value.layout != torch.strided:
        return -1
    is_container = isinstance(value, list | tuple | np.ndarray | Tensor | pd.Series | pd.DataFrame)
    return len(value) if (is_container and getattr(value, "ndim", None) != 0) or is_huggingface_dataset(value) else -1


def _read_attributes(attributes: Mapping[str, Any], count: int) -> Columns:
    """Of two columns with one name, that of `samples` precedes an attribute, which precedes a field of another."""
    columns: Columns = {}
    names = [name for name in attributes if name != "imgs" or attributes[name] is not attributes.get("samples")]
    for name in sorted(names, key=lambda name: (name != "samples", name.strip("_").lower() not in LABEL_NAMES)):
        if name not in ("classes", "class_names") and _get_length(value := attributes[name]) == count:
            is_mapping = isinstance(value, Mapping)
            fields = _read_attributes(value, count) if is_mapping else _read_container(value, name.strip("_"))
            for key, column in (fields or {}).items():
                columns.setdefault(key, column)
    return columns


def _read_container(container: Any, name: FieldKey) -> Columns | None:
    if isinstance(container, pd.DataFrame):
        return {str(key): create_column(series) for key, series in container.items()}
    if is_huggingface_dataset(container):
        table = container.with_format("arrow")  # which neither decodes nor transforms
        return {key: _create_arrow_column(table, key) for key in table.column_names}
    if isinstance(container, list | tuple) and is_record(container[0]):
        records = list(container)
        if len(set(map(type, records))) > 1 or (isinstance(records[0], Sequence) and len(set(map(len, records))) > 1):
            return {name: create_column(records)} if isinstance(name, str) else {}
        columns: Columns = {key: _create_record_column(records, key) for key in get_fields(records[0])}
        return _name_tuple_fields(columns) if 0 in columns else columns
    if isinstance(container, list | tuple | np.ndarray | Tensor | pd.Series):
        return {name: create_column(container)}
    return None


def is_record(item: object) -> bool:
    is_mixed_list = isinstance(item, list) and any(
        type(each) is not type(item[0]) or getattr(each, "ndim", 0) for each in item
    )
    return is_mixed_list or isinstance(item, tuple | Mapping) or dataclasses.is_dataclass(item)


def _create_record_column(records: list[Any], key: FieldKey) -> Column:
    if isinstance(records[0], Mapping):
        return lambda indices: [records[index].get(key) for index in indices.tolist()]
    if isinstance(key, int):
        return lambda indices: [records[index][key] for index in indices.tolist()]
    return lambda indices: [get_field(records[index], key) for index in indices.tolist()]


def _name_tuple_fields(columns: Columns) -> Columns:
    """Add the keys "inputs" for the first array or path, else the first text, and "label" if it is unambiguous."""
    item = tuple(map(read_first_value, columns.values()))
    label_keys = find_label_candidates(item)
    input_keys = [key for key, value in enumerate(item) if key not in label_keys and not is_integer_scalar(value)]
    input_keys.sort(key=lambda key: isinstance(item[key], str) and not FILE_NAME.fullmatch(item[key]))
    if len(label_keys) > 1:
        label_keys = [key for key in label_keys if is_integer_scalar(item[int(key)]) or is_soft_label(item[int(key)])]
    named_columns: Columns = {"inputs": columns[input_keys[0] if input_keys else 0]}
    return named_columns | ({"label": columns[label_keys[0]]} if len(label_keys) == 1 else {}) | columns


def _create_arrow_column(dataset: Any, name: str) -> Column:
    """A media column yields each file's path or, if it is embedded, its size and last bytes."""

    def read_chunk(indices: np.ndarray) -> list[object]:
        is_contiguous = bool((np.diff(indices) == 1).all())
        column = dataset[slice(int(indices[0]), int(indices[-1]) + 1) if is_contiguous else indices.tolist()][name]
        if {field.name for field in getattr(column.type, "fields", ())} != {"bytes", "path"}:
            return column.to_pylist()
        blobs, paths = (arrow_compute.struct_field(column, key) for key in ("bytes", "path"))
        parts = (paths, arrow_compute.binary_length(blobs), arrow_compute.binary_slice(blobs, -_BLOB_TAIL_SIZE))
        rows = zip(*(part.to_pylist() for part in parts), strict=True)
        return [path if tail is None else b"%d:%b" % (size, tail) for path, size, tail in rows]

    def read_values(indices: np.ndarray) -> list[object]:
        starts = range(0, len(indices), _ARROW_CHUNK_SIZE)
        return [value for start in starts for value in read_chunk(indices[start : start + _ARROW_CHUNK_SIZE])]

    return read_values
