"""The dataset under any Subset, ConcatDataset and transform wrapper, and the class names found on the way."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import suppress
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset

from cj_lightning.data.conversion import convert_class_names
from cj_lightning.data.dataset_items import find_named_keys
from cj_lightning.data.field_names import LABEL_NAMES
from cj_lightning.utilities.rng_isolation import preserve_rng_state

_PROBE_COUNT = 5
_INNER_NAMES = ("dataset", "subset", "source", "base", "ds")


class DatasetView(NamedTuple):
    """Item `i` of a dataset is derived from `base[indices[i]]`, or from `base[i]` if `indices` is None."""

    base: Any
    indices: np.ndarray | None

    def get_indices(self) -> np.ndarray:
        return np.arange(len(self.base)) if self.indices is None else self.indices


def unwrap_dataset(dataset: object) -> DatasetView:
    """Return the innermost dataset that contains every sample. A sample's default id is its index in that dataset."""
    return list(iterate_layers(dataset))[-1]


def iterate_layers(dataset: object) -> Iterator[DatasetView]:
    """Yield `dataset` as a view of itself, and then of each dataset that it wraps."""
    view = DatasetView(dataset, None)
    while True:
        yield view
        if (inner := _unwrap_layer(view.base)) is None:
            return
        view = DatasetView(inner.base, inner.indices if view.indices is None else inner.get_indices()[view.indices])


def create_index_resolver(dataset: object) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from indices of `dataset` to ids. It follows later changes to a `Subset`'s `indices`."""
    if (view := _unwrap_layer(dataset)) is None:
        return lambda indices: indices
    resolve_inner, index_map = create_index_resolver(view.base), view.indices
    if isinstance(dataset, Subset) and index_map is not None:
        count = len(view.base)
        return lambda indices: resolve_inner(
            np.array([int(dataset.indices[i]) for i in indices.tolist()], np.int64) % count
        )
    return resolve_inner if index_map is None else lambda indices: resolve_inner(index_map[indices])


def is_plain_subset(dataset: object) -> bool:
    return isinstance(dataset, Subset) and type(dataset).__getitem__ is Subset.__getitem__


def is_huggingface_dataset(dataset: object) -> bool:
    return all(hasattr(type(dataset), name) for name in ("with_format", "features", "__len__", "select"))


def convert_indices(values: Any) -> np.ndarray | None:
    """Return `values` as an array if it is a sequence of integers."""
    if not isinstance(values, list | tuple | range | np.ndarray | Tensor) or getattr(values, "ndim", 1) != 1:
        return None
    if len(values) and (isinstance(values[0], str) or not hasattr(values[0], "__index__")):
        return None
    array = values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
    return array.astype(np.int64) if array.dtype.kind in "iu" or not len(array) else None


def _unwrap_layer(dataset: Any) -> DatasetView | None:
    if is_plain_subset(dataset):
        indices = np.asarray(dataset.indices, dtype=np.int64)
        return DatasetView(dataset.dataset, indices % len(dataset.dataset) if (indices < 0).any() else indices)
    if isinstance(dataset, ConcatDataset):
        views = [unwrap_dataset(part) for part in dataset.datasets]
        if any(view.base is not views[0].base for view in views):
            return None
        return DatasetView(views[0].base, np.concatenate([view.get_indices() for view in views]))
    attributes = getattr(dataset, "__dict__", {}) if is_map_style(dataset) else {}
    names = [name for name, value in attributes.items() if _is_inner_dataset(name, value) and value is not dataset]
    if isinstance(dataset, Subset):
        names = ["dataset"]
    return _unwrap_wrapper(dataset, names[0]) if len(names) == 1 else None


def is_map_style(dataset: object) -> TypeGuard[Sized]:
    is_indexable = isinstance(dataset, Sized) and hasattr(type(dataset), "__getitem__")
    return is_indexable and not isinstance(dataset, IterableDataset)


def _is_inner_dataset(name: str, value: object) -> bool:
    """A class need not inherit from `Dataset`; an array or DataFrame, which has a `shape`, is a column."""
    is_named = name.strip("_") in _INNER_NAMES and hasattr(value, "__dict__") and not hasattr(value, "shape")
    return is_map_style(value) and (is_named or isinstance(value, Dataset) or is_huggingface_dataset(value))


def _unwrap_wrapper(wrapper: Any, name: str) -> DatasetView | None:
    """Select the index map that agrees with the indices that `wrapper` requests from its attribute `name`."""
    inner, count = getattr(wrapper, name), len(wrapper)
    candidates = [DatasetView(inner, None)] if len(inner) == count else []
    for indices in map(convert_indices, vars(wrapper).values()):
        if indices is not None and len(indices) == count:
            candidates.append(DatasetView(inner, np.where(indices < 0, indices + len(inner), indices)))
    probed_wrapper = object.__new__(type(wrapper)) if hasattr(wrapper, "__getattr__") else copy.copy(wrapper)
    vars(probed_wrapper).update(vars(wrapper), **{name: _IndexProbe(inner)})
    with preserve_rng_state(wrapper):
        for index in np.linspace(0, count - 1, min(count, _PROBE_COUNT), dtype=int).tolist() if candidates else ():
            if (requested := _find_requested_index(probed_wrapper, index)) is None:  # the item was cached
                if isinstance(wrapper, Subset):
                    return _unwrap_layer(Subset(inner, wrapper.indices))
                return candidates[0] if [each.indices is None for each in candidates] == [True] else None
            requested %= len(inner)
            candidates = [each for each in candidates if each.get_indices()[index] == requested]
    return next(iter(candidates), None)


class _IndexRequested(BaseException):
    """Not an `Exception`, which a wrapper that skips unreadable items would catch."""


class _IndexProbe:
    """Replaces a wrapped dataset, and interrupts the wrapper before an item is loaded."""

    def __init__(self, dataset: Sized) -> None:
        self._probed_dataset = dataset

    def __len__(self) -> int:
        return len(self._probed_dataset)

    def __getattr__(self, name: str) -> object:
        return getattr(self._probed_dataset, name)

    def __getitem__(self, index: object) -> object:
        raise _IndexRequested(index)


def _find_requested_index(probed_wrapper: Any, index: int) -> int | None:
    with suppress(Exception):  # the user's `__getitem__` may not accept the probe
        try:
            probed_wrapper[index]
        except _IndexRequested as request:
            return int(request.args[0])
    return None


def find_class_names(source: object) -> list[str] | None:
    """Return the class names of a torchvision-style or Hugging Face dataset, a data module or a model."""
    for layer, _ in iterate_layers(source):
        candidates = [getattr(layer, name, None) for name in ("classes", "class_names", "label_names")]
        if isinstance(features := getattr(layer, "features", None), Mapping):
            labels = [features[key] for key in find_named_keys(features, LABEL_NAMES)]
            candidates += [getattr(getattr(label, "feature", label), "names", None) for label in labels]
        if isinstance(layer, ConcatDataset):
            first_names, *other_names = map(find_class_names, layer.datasets)
            candidates += [first_names] if all(names == first_names for names in other_names) else []
        for names in candidates:
            if isinstance(names, (list, tuple, np.ndarray)) and len(names):
                return convert_class_names(name[0] if isinstance(name, tuple) else name for name in names)
    return None
