"""Views of a torch dataset with corrected labels."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, override

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset

from cj_lightning.data.dataset_items import FieldKey, get_field, replace_field
from cj_lightning.data.dataset_views import find_class_names, iterate_layers
from cj_lightning.data.label_values import LabelChanges, apply_label_changes, correct_labels, read_label
from cj_lightning.utilities.exceptions import InputError
from cj_lightning.utilities.rng_isolation import preserve_rng_state

_LABEL_ATTRIBUTES = ("targets", "labels")
_PAIR_ATTRIBUTES = ("samples", "imgs")  # of (path, label)
_COMPARED_ITEM_COUNT = 4


class CorrectedDataset(Dataset[Any]):
    """A view of `source`, of the same length and order, with `changes` applied to the items at their indices."""

    def __init__(self, source: Any, label_key: FieldKey, changes: dict[int, LabelChanges]) -> None:
        self.source, self.label_key, self.changes = source, label_key, changes
        if class_names := find_class_names(source):
            self.classes, self.class_to_idx = class_names, {name: index for index, name in enumerate(class_names)}

    def __len__(self) -> int:
        return len(self.source)

    @override
    def __getitem__(self, index: int) -> Any:
        item = self.source[index]
        changes = self.changes.get(int(index) % len(self))
        return item if changes is None else correct_item(item, self.label_key, changes)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def read_attribute(self, name: str) -> Any:
        """Return a corrected copy of a per-sample attribute. Raise `AttributeError` if it has other labels."""
        values = _find_attribute(self.source, name)
        is_pairs = name in _PAIR_ATTRIBUTES
        with suppress(InputError, TypeError, ValueError), preserve_rng_state(self.source):
            labels = [label for _, label in values] if is_pairs else values
            for index in list(self.changes)[:_COMPARED_ITEM_COUNT]:
                position = self.changes[index][0][0]
                stored, loaded = (
                    read_label(each, position)
                    for each in (labels[index], get_field(self.source[index], self.label_key))
                )
                if stored.index is not None and loaded.index is not None and stored != loaded:
                    break
            else:
                labels = correct_labels(labels, self.changes)
                return [(path, label) for (path, _), label in zip(values, labels, strict=True)] if is_pairs else labels
        raise AttributeError(f"The source's {name!r} cannot be corrected: it does not hold the labels of its items.")


class CorrectedSubset(Subset[Any]):
    """Has the source's `classes`, and its `targets`, `labels`, `samples` and `imgs` for the samples in this subset."""

    dataset: CorrectedDataset

    def __getattr__(self, name: str) -> Any:
        if name in ("classes", "class_to_idx"):
            return getattr(self.dataset, name)
        if name not in (*_LABEL_ATTRIBUTES, *_PAIR_ATTRIBUTES):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        vars(self)[name] = _select(self.dataset.read_attribute(name), np.asarray(self.indices, np.int64))
        return vars(self)[name]


def correct_item(item: object, label_key: FieldKey, changes: LabelChanges) -> Any:
    return replace_field(item, label_key, apply_label_changes(get_field(item, label_key), changes))


def _find_attribute(dataset: object, name: str) -> Any:
    """Return the outermost per-sample attribute of this name, in the order of `dataset`."""
    for layer, indices in iterate_layers(dataset):
        if isinstance(layer, CorrectedDataset):
            values = layer.read_attribute(name)
        elif isinstance(layer, ConcatDataset):
            values = [value for part in layer.datasets for value in _find_attribute(part, name)]
        else:
            values = getattr(layer, name, None)
        if isinstance(values, list | tuple | np.ndarray | Tensor) and len(values) == len(layer):
            return values if indices is None else _select(values, indices)
    raise AttributeError(f"The corrected dataset has no attribute {name!r}, because its source has none.")


def _select(values: Any, indices: np.ndarray) -> Any:
    return values[indices] if isinstance(values, np.ndarray | Tensor) else [values[index] for index in indices.tolist()]
