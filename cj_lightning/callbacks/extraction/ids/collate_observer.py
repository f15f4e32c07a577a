"""Observes what a collate function does to the order of its samples, in the process that runs it."""

from collections.abc import Callable, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from cj_lightning.callbacks.extraction.ids.collate_mixing import InputMixing, find_input_mixing, find_replaced_labels
from cj_lightning.callbacks.extraction.ids.columns import (
    BatchColumns,
    FieldPath,
    Leaves,
    SampleColumns,
    convert_batch,
    convert_samples,
    find_leaves,
    split_rows,
)
from cj_lightning.callbacks.extraction.ids.left_padding import LeftPadding, find_left_padding
from cj_lightning.callbacks.extraction.ids.order_check import OrderEvidence, compare_labels, compare_lengths
from cj_lightning.callbacks.extraction.ids.row_matching import UNKNOWN_SAMPLE, find_row_samples

SYNCHRONIZED_BATCH_COUNT = 8  # afterwards, tensors on an accelerator are compared only if rows have moved


@dataclass(frozen=True)  # not a tuple, whose fields `pin_memory` would convert
class CollateObservation:
    sample_count: int
    rows: np.ndarray  # each row's index among the samples, or UNKNOWN_SAMPLE
    order_evidence: OrderEvidence | None  # None if `rows` was found by content
    left_padding: LeftPadding | None = None
    replaced_labels: np.ndarray | None = None  # of each row's sample, if the batch does not hold them
    mixing: InputMixing | None = None

    @property
    def is_permuted(self) -> bool:
        return bool((np.diff(self.rows[self.rows != UNKNOWN_SAMPLE]) < 0).any())

    @property
    def has_moved_rows(self) -> bool:
        return len(self.rows) != self.sample_count or bool((self.rows != np.arange(self.sample_count)).any())


class ObservedBatch(NamedTuple):
    batch: object
    observation: CollateObservation | None


class CollateObserver:
    """Calls `collate` once per batch with its own argument, and draws no random number. Only an iterator holds it."""

    def __init__(self, collate: Callable[[Any], object], *, receives_samples: bool) -> None:
        self._collate, self._receives_samples = collate, receives_samples
        self._call_count, self._has_moved_rows = 0, False

    def __call__(self, argument: Any) -> ObservedBatch:
        self._call_count += 1
        copies_from_device = self._has_moved_rows or self._call_count <= SYNCHRONIZED_BATCH_COUNT
        is_sample_list = self._receives_samples and isinstance(argument, list)
        items = argument.copy() if is_sample_list else [argument]
        before = list(map(find_leaves, items))  # `collate` may pop fields
        batch, observation = self._collate(argument), None
        with suppress(Exception):  # data of any type must reach the user's step
            if is_sample_list:
                order = _find_list_order(items, argument)
                observation = compare_samples(before, find_leaves(batch), order, copies_from_device=copies_from_device)
            else:
                observation = compare_batches(before[0], find_leaves(batch), copies_from_device=copies_from_device)
        self._has_moved_rows |= observation is not None and observation.has_moved_rows
        return ObservedBatch(batch, observation)


def _find_list_order(before: list[object], after: list[object]) -> list[int]:
    """Return the indices of the samples that are not None, in the order that an in-place `sort` has left them."""
    indices = {id(sample): index for index, sample in enumerate(before)}
    is_permutation = len(after) == len(before) and indices.keys() == set(map(id, after))
    order = [indices[id(sample)] for sample in after] if is_permutation else range(len(before))
    return [index for index in order if before[index] is not None]


def compare_samples(
    samples: Sequence[Leaves], batch: Leaves, order: Sequence[int], *, copies_from_device: bool
) -> CollateObservation:
    """`order` is the expected sample index of each row. A sample that lacks a field may have been dropped."""
    rows = convert_batch(batch, copies_from_device=copies_from_device)
    if all(len(column) != len(order) for column in rows.values()):
        field_count = max(map(len, samples), default=0)
        order = [index for index in order if len(samples[index]) == field_count]
    ordered = [samples[index] for index in order]
    columns = convert_samples(ordered, copies_from_device=copies_from_device)
    row_samples, evidence = _match_rows(columns, rows, len(order))
    if evidence is not None:
        evidence |= compare_lengths(_measure_lengths(ordered, columns), rows)
    indices = np.array([*order, UNKNOWN_SAMPLE])[row_samples]
    padding, labels = find_left_padding(columns, rows, row_samples), find_replaced_labels(columns, rows)
    labels = None if labels is None else labels[row_samples]
    mixing = find_input_mixing(columns, rows) if np.array_equal(row_samples, np.arange(len(order))) else None
    return CollateObservation(len(samples), indices, evidence, padding, labels, mixing)


def _measure_lengths(samples: Sequence[Leaves], columns: SampleColumns) -> dict[FieldPath, list[int]]:
    paths = [path for path, column in columns.items() if column[0].ndim == 1 or isinstance(samples[0][path], str)]
    return {path: [len(cast(Sized, sample[path])) for sample in samples] for path in paths}


def compare_batches(
    before: Leaves, after: Leaves, row_count: int | None = None, *, copies_from_device: bool
) -> CollateObservation | None:
    """Compare two versions of a batch. The first has `row_count` rows, by default as many as its first field."""
    columns = convert_batch(before, copies_from_device=copies_from_device)
    if not (row_count := row_count or len(next(iter(columns.values()), ()))):
        return None
    rows = convert_batch(after, copies_from_device=copies_from_device)
    return CollateObservation(row_count, *_match_rows(split_rows(columns, row_count), rows, row_count))


def _match_rows(
    samples: SampleColumns, batch: BatchColumns, sample_count: int
) -> tuple[np.ndarray, OrderEvidence | None]:
    if (row_samples := find_row_samples(samples, batch)) is not None:
        return row_samples, None
    return np.arange(sample_count), compare_labels(samples, batch)
