"""The data that `apply` corrects, as stored columns, labels and the possible meanings of an id."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from cj_lightning.corrections.dataset import CorrectedDataset
from cj_lightning.data.dataset_columns import create_column, is_record
from cj_lightning.data.dataset_items import FieldKey, find_label_key, get_field, get_fields
from cj_lightning.data.dataset_views import (
    is_huggingface_dataset,
    is_map_style,
    is_plain_subset,
    iterate_layers,
    unwrap_dataset,
)
from cj_lightning.data.label_values import read_label_array
from cj_lightning.data.sample_catalog import index_by_ids
from cj_lightning.data.stored_samples import StoredSamples, read_stored_samples
from cj_lightning.utilities.exceptions import Argument, InputError, InvalidArgumentError


class CorrectionSource:
    """Indices are those of the underlying dataset. Labels are corrected in `dataset`, whose indices are positions."""

    def __init__(self, data: Any, label_key: FieldKey | None) -> None:
        if not is_map_style(data) or (isinstance(data, str | Mapping) and 0 not in data):
            constraint = "a map-style dataset, a DataFrame, a Hugging Face Dataset or an array of labels"
            raise InvalidArgumentError("dataset", constraint, type(data).__name__)
        self.data, self.is_labels = data, _is_label_sequence(data)
        self.is_table = isinstance(data, pd.DataFrame) or is_huggingface_dataset(data)
        self.subset = next(view for view in iterate_layers(data) if not is_plain_subset(view.base))
        self.dataset, self._label_key = self.subset.base, label_key
        self.is_corrected = isinstance(self.dataset, CorrectedDataset)

    @cached_property
    def indices(self) -> np.ndarray:
        """The index of each position."""
        return unwrap_dataset(self.dataset).get_indices()

    @cached_property
    def positions(self) -> np.ndarray:
        """A position for each index, or -1."""
        positions = np.full(self.samples.count, -1)
        positions[self.indices] = np.arange(len(self.indices))
        return positions

    @cached_property
    def label_key(self) -> FieldKey:
        """The label's field in an item, or its column."""
        if self.is_labels:
            return "label"
        columns = self.data.columns if isinstance(self.data, pd.DataFrame) else getattr(self.data, "column_names", ())
        try:
            return find_label_key(dict.fromkeys(columns, 0) if self.is_table else self._first_item, self._label_key)
        except InputError as error:
            error.args += (" Select it with ", Argument("target"), ", as in apply(dataset, target=1).")
            raise

    @cached_property
    def samples(self) -> StoredSamples:
        if self.is_labels:
            return StoredSamples(len(self.data), {"label": create_column(self.data)}, "label")
        key = str(self.label_key) if self.is_table else self._label_key
        return read_stored_samples(unwrap_dataset(self.dataset).base, key)

    @cached_property
    def stored_labels(self) -> np.ndarray | None:
        """None if the dataset stores no labels, or numbers other than those in its items."""
        labels = self.samples.labels
        if labels is None or labels.dtype == object or self.is_table or self.is_labels:
            return labels
        item_labels = read_label_array([self.read_target(int(self.indices[0]))])
        return labels if item_labels is not None and item_labels[0] == labels[self.indices[0]] else None

    def read_target(self, index: int) -> object:
        """Return a sample's label as the model receives it, which may load the whole item."""
        if self.is_labels or self.is_table:
            return self.samples.fields[str(self.label_key)](np.array([index]))[0]
        position = int(self.positions[index])
        return get_field(self.dataset[position] if position else self._first_item, self.label_key)

    def iterate_id_maps(self) -> Iterator[pd.Series]:
        """Yield the indices by id for each numbering: the underlying dataset's, the wrapper's and the user's."""
        yield pd.Series(np.arange(self.samples.count))
        if not np.array_equal(self.indices, np.arange(self.samples.count)):
            yield pd.Series(self.indices)
        read_columns = [partial(self.samples.read_field, key) for key in filter(None, [self.samples.id_field])]
        if isinstance(self.data, pd.DataFrame | pd.Series) and not self.data.index.equals(
            pd.RangeIndex(len(self.data))
        ):
            read_columns.append(self.data.index.to_numpy)
        for read_column in read_columns:
            with suppress(InputError):  # not integers or strings
                yield index_by_ids(np.arange(self.samples.count), read_column())

    def get_subset_indices(self) -> np.ndarray:
        return self.indices[self.subset.get_indices()]

    def iterate_label_sequences(self, indices_by_id: pd.Series, label_count: int) -> Iterator[pd.Series]:
        """Yield the labels by id of all samples or of the subset, whichever has `label_count`: stored, then loaded."""
        if label_count != len(indices_by_id):
            indices_by_id = indices_by_id[indices_by_id.isin(self.get_subset_indices())]
        if label_count != len(indices_by_id):
            return
        indices_by_id = indices_by_id.sort_index()
        indices = indices_by_id.to_numpy()
        if (labels := self.samples.labels) is not None:
            yield pd.Series(labels[indices], indices_by_id.index, dtype=labels.dtype)
        must_load = self.stored_labels is None and (self.positions[indices] >= 0).all()
        if must_load and (labels := read_label_array(list(map(self.read_target, indices.tolist())))) is not None:
            yield pd.Series(labels, indices_by_id.index, dtype=labels.dtype)

    @cached_property
    def _first_item(self) -> object:
        return self.dataset[0]


def _is_label_sequence(data: Any) -> bool:
    if type(data) in (list, tuple) and data:
        return not is_record(data[0]) and (isinstance(data[0], list | str) or not get_fields(data[0]))
    return isinstance(data, np.ndarray | Tensor | pd.Series)
