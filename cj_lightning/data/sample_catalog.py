"""The link from a report's ids to a dataset's samples, and the fingerprint, path and text of each."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from torch.utils.data import TensorDataset
lazy import pandas as pd

from cj_lightning.data.dataset_columns import Column, create_column, is_integer_scalar, read_first_value
from cj_lightning.data.dataset_items import FieldKey, get_field
from cj_lightning.data.dataset_views import DatasetView, unwrap_dataset
from cj_lightning.data.fingerprints import ContentKind, DatasetFingerprint, FingerprintIndex
from cj_lightning.data.sample_ids import convert_ids
from cj_lightning.data.stored_samples import StoredSamples, read_stored_samples
from cj_lightning.utilities.exceptions import Argument, InputError
from cj_lightning.utilities.rng_isolation import preserve_rng_state

type IdSource = FieldKey | Callable[[Any], object] | Collection[Any]  # a key, a function of an item, or the ids

_EXCERPT_LENGTH = 200
_MIN_LABEL_AGREEMENT = 0.3  # below 1, because a wrapper may correct or corrupt some labels


class DatasetCatalog:
    """Describes the samples of an underlying dataset by index. Hashes are computed on first use, and then cached."""

    def __init__(self, samples: StoredSamples) -> None:
        self.samples = samples

    @cached_property
    def fingerprints(self) -> FingerprintIndex | None:
        return FingerprintIndex.build_preferred(self.samples)

    def get_fingerprint_index(self, kind: str) -> FingerprintIndex | None:
        if self.fingerprints is not None and self.fingerprints.kind == kind:
            return self.fingerprints
        return FingerprintIndex.build(self.samples, ContentKind(kind))

    def identify_content(self) -> tuple[int, bytes]:
        """Equal for two catalogs of the same samples in the same order."""
        return self.samples.count, b"" if self.fingerprints is None else self.fingerprints.keys.tobytes()

    def describe_samples(self, indices: np.ndarray, *, with_fingerprints: bool) -> dict[str, list[str]]:
        samples, columns = self.samples, {}
        if samples.path_field is not None:
            columns["path"] = list(samples.fields[samples.path_field](indices))
        if samples.text_fields:
            parts = zip(*(samples.fields[key](indices) for key in samples.text_fields), strict=True)
            columns["text"] = list(map(_create_excerpt, parts))
        if with_fingerprints and self.fingerprints is not None:
            columns["fingerprint"] = self.fingerprints.format_fingerprints(indices)
        return columns

    def get_state(self) -> dict[str, Any]:
        """Return plain values that do not refer to the dataset."""
        indices = np.arange(self.samples.count if self.samples.fields else 0)  # a generated dataset may be huge
        columns = self.describe_samples(indices, with_fingerprints=False)
        fingerprints = self.fingerprints and self.fingerprints.get_state()
        return {
            "count": self.samples.count,
            "columns": columns | {"label": self.samples.labels},
            "fingerprints": fingerprints,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        fields: dict[FieldKey, Column] = {
            name: create_column(values) for name, values in state["columns"].items() if values is not None
        }
        label_field, path_field, text_field = (name if name in fields else None for name in ("label", "path", "text"))
        catalog = cls(
            StoredSamples(state["count"], fields, label_field, None, path_field, [text_field] if text_field else [])
        )
        labels, paths = (state["columns"].get(name) for name in ("label", "path"))
        catalog.fingerprints = state["fingerprints"] and FingerprintIndex.from_state(
            state["fingerprints"], labels, paths
        )
        return catalog


@dataclass(frozen=True)
class SampleCatalog:
    """The samples of one report in `dataset`."""

    dataset: DatasetCatalog
    dataset_fingerprint: str | None  # None unless the ids are indices
    indices_by_id: pd.Series | None = None  # None if the ids are indices

    def find_indices(self, ids: np.ndarray) -> np.ndarray:
        """Return the position of each id in the underlying dataset."""
        return np.asarray(ids) if self.indices_by_id is None else self.indices_by_id.loc[ids].to_numpy()

    def infer_class_names(self, ids: np.ndarray, labels: np.ndarray) -> dict[int, str]:
        """Return the name of each class in `labels`, if the dataset stores names that a collate function encodes."""
        if (stored := self.dataset.samples.labels) is None or stored.dtype != object:
            return {}
        pairs = pd.DataFrame({"label": labels, "name": stored[self.find_indices(ids)]}).value_counts().reset_index()
        pairs = pairs.drop_duplicates("label")
        return dict(zip(pairs["label"], map(str, pairs["name"]), strict=True)) if pairs["name"].is_unique else {}

    def get_state(self) -> dict[str, Any]:
        fields = {"dataset_fingerprint": self.dataset_fingerprint, "indices_by_id": self.indices_by_id}
        return fields | {"dataset": self.dataset.get_state()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(DatasetCatalog.from_state(state["dataset"]), state["dataset_fingerprint"], state["indices_by_id"])


def create_index_catalog(dataset: DatasetCatalog, ids: np.ndarray, labels: np.ndarray | None) -> SampleCatalog | None:
    """Link ids that are indices of the underlying dataset. `labels` are their given labels, if each has one."""
    samples = dataset.samples
    if ids.dtype.kind != "i" or ids.min(initial=0) < 0 or ids.max(initial=0) >= samples.count:
        return None
    if _measure_label_agreement(samples, ids, labels) < _MIN_LABEL_AGREEMENT:  # the items have another order
        dataset = DatasetCatalog(StoredSamples(samples.count))
    sequence = dataset.samples.labels
    if sequence is None and labels is not None:
        sequence = labels[np.argsort(ids, kind="stable")]
    return SampleCatalog(dataset, DatasetFingerprint.compute(samples.count, sequence).format())


def link_ids(
    catalog: DatasetCatalog,
    dataset: Sized,
    ids: np.ndarray,
    labels: np.ndarray | None,
    source: IdSource | None = None,
    input_ids: np.ndarray | None = None,
) -> SampleCatalog | None:
    """Link the ids that `source` assigns, or else use the interpretation that agrees best with the stored labels.

    The interpretations are indices, the values of a column, and positions in `dataset`: directly, or via `input_ids`.
    """
    if source is not None:
        indices_by_id = read_ids(dataset, source)
        if not indices_by_id.index.is_unique or (indices_by_id.index.get_indexer(ids) < 0).any():
            raise InputError(
                Argument("ids"), f" must name each sample of the report, such as {ids[0]!r}, exactly once."
            )
        return SampleCatalog(catalog, None, indices_by_id)
    view = unwrap_dataset(dataset)
    table_index = dataset.index if isinstance(dataset, pd.Series | pd.DataFrame) else []
    has_id_index = input_ids is not None and np.array_equal(table_index, input_ids)
    candidates = itertools.chain(
        [pd.Series(view.get_indices(), input_ids)] if has_id_index else [],
        [pd.Series(np.arange(catalog.samples.count))],
        _iterate_id_columns(catalog.samples, view, ids),
        [pd.Series(view.get_indices(), input_ids)] if input_ids is not None and len(input_ids) == len(dataset) else [],
        [] if view.indices is None else [pd.Series(view.indices)],
    )
    return _select_catalog(catalog, candidates, ids, labels)


def link_custom_ids(
    catalog: DatasetCatalog, dataset: object, ids: np.ndarray, labels: np.ndarray | None
) -> SampleCatalog | None:
    """Link ids that were read from batches to a column, or to indices if every stored label confirms that."""
    samples, view = catalog.samples, unwrap_dataset(dataset)
    linked = _select_catalog(catalog, _iterate_id_columns(samples, view, ids), ids, labels)
    if linked is not None or labels is None or samples.labels is None:
        return linked
    return _select_catalog(catalog, map(pd.Series, (np.arange(samples.count), view.get_indices())), ids, labels, 1)


def _select_catalog(
    catalog: DatasetCatalog,
    candidates: Iterable[pd.Series],
    ids: np.ndarray,
    labels: np.ndarray | None,
    min_agreement: float = _MIN_LABEL_AGREEMENT,
) -> SampleCatalog | None:
    """Each candidate has the indices by id. Use the first of those that agree best with the stored labels."""
    best_agreement, best_candidate, are_indices = -1.0, None, False
    for candidate in candidates:
        if candidate.index.is_unique and ((rows := candidate.index.get_indexer(ids)) >= 0).all():
            indices = candidate.to_numpy()[rows]
            if (agreement := _measure_label_agreement(catalog.samples, indices, labels)) > best_agreement:
                best_agreement, best_candidate, are_indices = agreement, candidate, np.array_equal(indices, ids)
            if agreement == 1:
                break
    if best_agreement < min_agreement:
        return None
    return create_index_catalog(catalog, ids, labels) if are_indices else SampleCatalog(catalog, None, best_candidate)


def read_ids(dataset: Any, source: IdSource) -> pd.Series:
    """Return the indices in the underlying dataset, indexed by id. A sequence may also cover that whole dataset."""
    view = unwrap_dataset(dataset)
    indices, values = view.get_indices(), source
    is_field = isinstance(source, str) or (isinstance(source, int) and isinstance(dataset, list | TensorDataset))
    if is_field and source in (fields := read_stored_samples(view.base).fields):  # without loading the items
        indices = np.arange(len(view.base))
        values = fields[source](indices)
    elif isinstance(source, str | int) or callable(source):
        items = dataset.to_dict("records") if isinstance(dataset, pd.DataFrame) else dataset
        read_id = source if callable(source) else lambda item: get_field(item, source)
        with preserve_rng_state(dataset, source):
            values = [read_id(items[index]) for index in range(len(items))]
    elif len(source) != len(indices):
        if len(source) != len(view.base):
            problem = f" has {len(source):,} entries, but the dataset has {len(indices):,} samples."
            raise InputError(Argument("ids"), problem)
        indices = np.arange(len(view.base))
    return index_by_ids(indices, values)


def index_by_ids(indices: np.ndarray, values: Any) -> pd.Series:
    ids = np.asarray(convert_ids(values, len(indices)))
    return pd.Series(indices, pd.Index(ids, dtype=ids.dtype))


def _iterate_id_columns(samples: StoredSamples, view: DatasetView, ids: np.ndarray) -> Iterator[pd.Series]:
    """Yield the indices by value for each column of the ids' type, a conventionally named one first."""
    for key in sorted(
        samples.fields.keys() - {samples.label_field}, key=lambda key: (key != samples.id_field, str(key))
    ):
        value = read_first_value(samples.fields[key])
        if is_integer_scalar(value) if ids.dtype.kind == "i" else isinstance(value, str):
            with suppress(InputError):  # a missing value
                yield index_by_ids(view.get_indices(), samples.fields[key](view.get_indices()))


def _measure_label_agreement(samples: StoredSamples, indices: np.ndarray, labels: np.ndarray | None) -> float:
    """Return how well the stored labels predict `labels`: 0 at chance, and 1 if exactly, or if either is unknown."""
    if labels is None or samples.labels is None or (majority_count := np.bincount(labels).max()) == len(labels):
        return 1.0
    stored_codes, class_count = pd.factorize(samples.labels[indices], use_na_sentinel=False)[0], int(labels.max()) + 1
    pairs, pair_counts = np.unique(stored_codes * class_count + labels, return_counts=True)
    hit_counts = np.zeros(stored_codes.max() + 1, np.int64)
    np.maximum.at(hit_counts, pairs // class_count, pair_counts)
    return float((hit_counts.sum() - majority_count) / (len(labels) - majority_count))


def _create_excerpt(texts: tuple[Any, ...]) -> str:
    parts = (" ".join(map(str, text)) if isinstance(text, list | np.ndarray) else text for text in texts)
    text = " | ".join(" ".join(part[: 2 * _EXCERPT_LENGTH].split()) for part in parts if isinstance(part, str))
    text = text if len(text) <= _EXCERPT_LENGTH else f"{text[: _EXCERPT_LENGTH - 1]}…"
    return text.encode(errors="replace").decode()
