"""Checks at the end of a pass that a dataset index names one sample, in every read and on every rank."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from cj_lightning.callbacks.extraction.ids.columns import SampleColumns, convert_samples, find_leaves
from cj_lightning.callbacks.extraction.ids.reader import ID_ADVICE
from cj_lightning.callbacks.extraction.selectors import Selector
from cj_lightning.data.content_hashes import hash_column
from cj_lightning.data.dataset_columns import Column, create_column, read_first_value
from cj_lightning.data.dataset_items import FieldKey, find_label_key
from cj_lightning.data.dataset_views import unwrap_dataset
from cj_lightning.data.stored_samples import read_stored_samples
from cj_lightning.utilities.exceptions import InputError
from cj_lightning.utilities.rng_isolation import preserve_rng_state

_PROBED_ITEM_COUNT = 32
_DETERMINISTIC_ITEM_COUNT = 3
_MIN_CHANGED_ITEM_COUNT = 2  # one may be a replacement for an unreadable file
_TIMEOUT_SECONDS = 2.0
_SHARD_PROBLEM = (
    "loads another dataset, so one index names several samples. Make each shard a Subset of one dataset, or pass ids "
    f"that are unique across ranks. {ID_ADVICE}"
)


class DatasetSummary(NamedTuple):
    """Of one rank's underlying dataset."""

    content: str | None = None
    item_hash: int | None = None  # of some items, if they were read and are deterministic
    ignores_index: bool = False


def probe_items(dataset: object, target: Selector | None) -> DatasetSummary:
    """Read some items twice. This may advance a stateful dataset, so call it only after the last training step."""
    changed_count, contents, deadline = 0, list[bytes | None](), time.monotonic() + _TIMEOUT_SECONDS
    with suppress(Exception), preserve_rng_state(dataset):  # the dataset may require other keys, or a worker
        base: Any = unwrap_dataset(dataset).base
        comparator = _ItemComparator(base, None if callable(target) else target)
        for index in np.linspace(0, len(base) - 1, min(len(base), _PROBED_ITEM_COUNT), dtype=int).tolist():
            items = base[index], base[index]
            columns = convert_samples(list(map(find_leaves, items)), copies_from_device=True)
            first, second = (b"".join(column[read].tobytes() for column in columns.values()) for read in (0, 1))
            contents.append(first if first == second and len(columns) > 1 else None)
            if len(contents) == _DETERMINISTIC_ITEM_COUNT and None not in contents:
                return DatasetSummary(item_hash=xxh3_64_intdigest(b"".join(filter(None, contents))))
            changed_count += first != second and comparator.are_different_samples(items[0], columns)
            if changed_count == _MIN_CHANGED_ITEM_COUNT or time.monotonic() > deadline:
                break
    return DatasetSummary(ignores_index=changed_count == _MIN_CHANGED_ITEM_COUNT)


@dataclass
class _ItemComparator:
    dataset: object
    label_key: FieldKey | None

    def are_different_samples(self, item: object, columns: SampleColumns) -> bool:
        """Whether two reads differ in class, or hold different stored inputs. Augmentation does neither."""
        with suppress(InputError, KeyError):
            first, second = columns[(find_label_key(item, self.label_key),)]
            if all(each.size == 1 and each.item() % 1 == 0 for each in (first, second)) and first != second:
                return True
        if (stored_column := self._stored_column) is None:
            return False
        shape = getattr(read_first_value(stored_column), "shape", None)
        inputs = [create_column(each) for each in columns.values() if each[0].ndim and each[0].shape == shape]
        reads = zip(*(hash_column(each, np.arange(2)).tolist() for each in inputs), strict=True)
        stored = [self._stored_hashes.intersection(hashes) for hashes in reads]
        return len(stored) == 2 and all(stored) and stored[0].isdisjoint(stored[1])

    @cached_property
    def _stored_column(self) -> Column | None:
        samples = read_stored_samples(self.dataset, self.label_key)
        return samples.fields[samples.content_fields[0]] if samples.content_fields else None

    @cached_property
    def _stored_hashes(self) -> set[int]:
        return set(hash_column(self._stored_column, np.arange(len(self.dataset))).tolist())  # type: ignore[arg-type]


def find_shard_problem(summaries: Sequence[DatasetSummary]) -> str | None:
    """Return a reason to skip the split."""
    return f"Each rank {_SHARD_PROBLEM}." if len({each.content for each in summaries} - {None}) > 1 else None


def find_item_problem(summaries: Sequence[DatasetSummary]) -> str | None:
    """Return a reason to withhold the estimate, which replaces the reports of earlier passes."""
    if any(each.ignores_index for each in summaries):
        return f"unstable ids: the dataset ignores its index, as two reads of an item give two samples. {ID_ADVICE}"
    if len({each.item_hash for each in summaries} - {None}) > 1:
        return f"ambiguous ids: each rank {_SHARD_PROBLEM}"
    return None
