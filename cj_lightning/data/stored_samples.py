"""What each stored column of a dataset means: label, id, path, text or other content."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset
lazy import pandas as pd

from cj_lightning.data.dataset_columns import Column, Columns, read_columns, read_first_value, select_rows
from cj_lightning.data.dataset_items import FieldKey
from cj_lightning.data.dataset_views import unwrap_dataset
from cj_lightning.data.field_names import FILE_NAME, INPUT_NAME, LABEL_NAMES, TEXT_NAME, select_text_keys
from cj_lightning.data.label_values import read_label_array

_ID_NAME = re.compile(r"(sample_|image_|u|gu)?ids?")
# Derived from the label, the row order or the split, and so not part of a sample's content.
_DERIVED_NAME = re.compile(
    r"(.*_)?(label|target|class|categor|tag|mask|split|fold|weight|cache)(s|es|y|ies)?(_.*)?|y(_.*)?"
    r"|(.*_)?(index|indices|idxs?)|unnamed: \d+|(index_)?level_\d|"
)
_EXAMPLE_ROW_COUNT = 100


@dataclass(frozen=True)
class StoredSamples:
    """A dataset's columns, before any transform. It has no fields if the dataset computes or streams its items."""

    count: int
    fields: Columns = field(default_factory=dict)
    label_field: FieldKey | None = None
    id_field: FieldKey | None = None
    path_field: FieldKey | None = None
    text_fields: Sequence[FieldKey] = ()
    content_fields: Sequence[FieldKey] = ()  # the model's input if its name is conventional, else all other fields
    has_named_input: bool = False

    @cached_property
    def labels(self) -> np.ndarray | None:
        """A class index or name per sample; None if there is no label field, or a sample has several labels."""
        return None if self.label_field is None else read_label_array(self.read_field(self.label_field))

    def read_field(self, key: FieldKey) -> Any:
        return self.fields[key](np.arange(self.count))

    def select(self, indices: np.ndarray) -> Self:
        fields = {key: select_rows(column, indices) for key, column in self.fields.items()}
        return replace(self, count=len(indices), fields=fields)


def read_stored_samples(dataset: object, label_key: FieldKey | None = None) -> StoredSamples:
    """Find the columns of a map-style dataset, DataFrame, Series, array or list, through any wrappers."""
    base, indices = unwrap_dataset(dataset)
    if isinstance(base, ConcatDataset):
        samples = _concatenate([read_stored_samples(part, label_key) for part in base.datasets if len(part)])  # type: ignore[arg-type]
    else:
        samples = _assign_roles(base, read_columns(base), label_key)
    return samples if indices is None else samples.select(indices)


def _assign_roles(dataset: Any, columns: Columns, label_key: FieldKey | None) -> StoredSamples:
    names = {key: str(key).strip("_").lower() for key in columns}
    if label_key not in columns:
        label_key = next((key for key in columns if names[key] in LABEL_NAMES), None)
    # A tuple's fields appear twice, and are used by name.
    keys = [key for key in columns if isinstance(key, str) or len(columns) == 1]
    keys = [key for key in keys if key != label_key and not _DERIVED_NAME.fullmatch(names[key])]
    values = {key: _read_example(columns[key], len(dataset)) for key in keys}
    id_key = next((key for key in keys if _ID_NAME.fullmatch(names[key])), None)
    input_keys = [key for key in keys if INPUT_NAME.fullmatch(names[key]) or isinstance(key, int)]
    path_key = next((key for key in keys if is_sample_path(values[key]) and not TEXT_NAME.fullmatch(names[key])), None)
    has_other_input = path_key is not None or any(names[key] != "input_ids" for key in input_keys)
    arrays = [value for value in values.values() if isinstance(value, np.ndarray | Tensor) and value.ndim]
    has_other_input |= any("float" in str(array.dtype) for array in arrays)
    text_keys = select_text_keys((key for key in keys if _is_text(values[key])), has_other_input=has_other_input)
    content_keys = input_keys or [key for key in keys if key != id_key]
    if not text_keys and path_key is None and len(content_keys) == 1 and _is_text(values[content_keys[0]]):
        text_keys = content_keys
    if path_key is not None:
        columns = columns | {path_key: _resolve_paths(dataset, columns[path_key])}
    return StoredSamples(len(dataset), columns, label_key, id_key, path_key, text_keys, content_keys, bool(input_keys))


def _read_example(column: Column, count: int) -> Any:
    """Return the first value or, if that is a missing text, one of the next."""
    if not pd.api.types.is_scalar(first := read_first_value(column)) or not pd.isna(first):
        return first
    return next((each for each in column(np.arange(min(count, _EXAMPLE_ROW_COUNT))) if isinstance(each, str)), first)


def is_sample_path(value: object) -> bool:
    return isinstance(value, os.PathLike) or (isinstance(value, str) and bool(FILE_NAME.fullmatch(value)))


def _is_text(value: Any) -> bool:
    is_sequence = isinstance(value, list | np.ndarray) and len(value) > 0
    return isinstance(value[0] if is_sequence else value, str)


def _resolve_paths(dataset: object, column: Column) -> Column:
    """Prefix the paths with the dataset's attribute that names their directory, if there is one."""
    attributes, first_path = getattr(dataset, "__dict__", {}).values(), str(read_first_value(column))
    prefixes = [os.path.join(each, "") for each in attributes if isinstance(each, str | os.PathLike)]
    prefix = next((each for each in prefixes if os.path.isfile(each + first_path)), "")
    prefix = "" if os.path.isabs(first_path) else prefix
    return lambda indices: [f"{prefix}{path}" for path in column(indices)]


def _concatenate(parts: list[StoredSamples]) -> StoredSamples:
    """Parts whose columns have different meanings share no field."""
    offsets = np.cumsum([0, *(part.count for part in parts)])
    roles = [replace(part, count=0, fields={}) for part in parts]
    if not parts or any(each != roles[0] for each in roles):
        return StoredSamples(int(offsets[-1]))

    def create_column(key: FieldKey) -> Column:
        def read_values(indices: np.ndarray) -> list[object]:
            part_indices = np.searchsorted(offsets, indices, side="right") - 1
            values: list[object] = [None] * len(indices)
            for part_index in np.unique(part_indices).tolist():
                rows = np.flatnonzero(part_indices == part_index)
                part_values = parts[part_index].fields[key](indices[rows] - offsets[part_index])
                for row, value in zip(rows.tolist(), part_values, strict=True):
                    values[row] = value
            return values

        return read_values

    fields = {key: create_column(key) for key in parts[0].fields if all(key in part.fields for part in parts)}
    return replace(parts[0], count=int(offsets[-1]), fields=fields)
