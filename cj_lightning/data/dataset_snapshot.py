"""A loader's dataset at one moment: what its indices mean, and whether it is the dataset of an earlier pass."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Self

import numpy as np
lazy import pandas as pd

from cj_lightning.data.content_hashes import hash_text
from cj_lightning.data.dataset_views import convert_indices, create_index_resolver, is_map_style, unwrap_dataset
from cj_lightning.data.fingerprints import identify_dataset
from cj_lightning.data.stored_samples import read_stored_samples
from cj_lightning.utilities.fork_safety import fork_safe

_LABEL_COUNT = 1024


class DatasetVersion(NamedTuple):
    content: str  # of the underlying dataset; equal in every process
    selection: int  # a hash of the set of its indices that the loader draws from, and of some of its labels
    is_opaque: bool  # its content is unreadable, so `content` is only its length
    instance: weakref.ref[Any] | None = None  # None in a checkpoint

    def is_same_dataset(self, other: DatasetVersion) -> bool | None:
        """Return None if that is unknown: an opaque dataset of another process."""
        if self.content != other.content or not self.is_opaque:
            return self.content == other.content
        if self.instance is None or other.instance is None:
            return None
        return self.instance() is other.instance() is not None


class DatasetSnapshot(NamedTuple):
    resolve_indices: Callable[[np.ndarray], np.ndarray]  # to those of the underlying dataset
    version: DatasetVersion

    @classmethod
    @fork_safe
    def take(cls, dataset: Any, *, follows_subsets: bool) -> Self:
        """With `follows_subsets`, later changes to `Subset.indices` apply. An unreadable dataset is opaque."""
        base, version = dataset, DatasetVersion("", 0, is_opaque=True)
        resolve: Callable[[np.ndarray], np.ndarray] = np.asarray
        with suppress(Exception):  # this runs inside the user's loader
            if is_map_style(dataset):
                base, indices = unwrap_dataset(dataset)
                if indices is not None:
                    resolve = create_index_resolver(dataset) if follows_subsets else indices.copy().__getitem__
                samples = read_stored_samples(base)
                labels = samples.select(np.arange(0, samples.count, samples.count // _LABEL_COUNT + 1)).labels
                selection = _hash_set(indices) ^ hash_text(str(None if labels is None else labels.tolist()))
                version = DatasetVersion(identify_dataset(base), selection, is_opaque=not samples.content_fields)
        with suppress(TypeError):
            version = version._replace(instance=weakref.ref(base))
        return cls(resolve, version)

    def get_version(self, sampler: object) -> DatasetVersion:
        """Also account for a sampler's own subset, as in `SubsetRandomSampler`."""
        indices = convert_indices(getattr(sampler, "indices", None))
        return self.version._replace(selection=self.version.selection ^ _hash_set(indices))


def _hash_set(indices: np.ndarray | None) -> int:
    return 0 if indices is None else int(pd.util.hash_array(pd.unique(indices)).sum())
