"""Detects reordering where the inputs were transformed too, so that only labels and lengths can be compared."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from itertools import product

import numpy as np

from cj_lightning.callbacks.extraction.ids.columns import BatchColumns, FieldPath, SampleColumns

_MAX_LABEL_SIZE = 4096
_MIN_ROW_COUNT = 8
_MIN_PERMUTED_FRACTION = 0.2
_CONFIRMING_ROW_COUNT = 64
_MIN_LENGTH_RATIO = 2  # of two token counts, for the texts to be ordered alike


class Order(Enum):
    UNKNOWN = auto()
    KEPT = auto()
    SUSPECT = auto()  # unrelated fields give this by chance
    CHANGED = auto()


type OrderEvidence = dict[tuple[FieldPath, FieldPath], Order]  # by a sample's field and the batch's field


def compare_labels(samples: SampleColumns, batch: BatchColumns) -> OrderEvidence:
    """Compare each pair of fields with equal class sizes, which any recoding of the labels preserves."""
    sample_codes = {path: _encode(column) for path, column in samples.items() if column[0].size <= _MAX_LABEL_SIZE}
    row_codes = {path: _encode(rows) for path, rows in batch.items() if rows[0].size <= _MAX_LABEL_SIZE}
    return {
        (sample_path, batch_path): _compare_codes(expected, actual, samples[sample_path], batch[batch_path])
        for sample_path, expected in sample_codes.items()
        for batch_path, actual in row_codes.items()
        if sorted(Counter(expected).values()) == sorted(Counter(actual).values())
    }


def _encode(values: Iterable[np.ndarray]) -> list[int]:
    """Number the distinct values in order of appearance."""
    codes: dict[bytes, int] = {}
    return [codes.setdefault(value.tobytes(), len(codes)) for value in values]


def _compare_codes(expected: list[int], actual: list[int], samples: Sequence[np.ndarray], rows: np.ndarray) -> Order:
    class_count = max(expected) + 1
    if class_count == len(rows) >= _MIN_ROW_COUNT and rows.ndim == 1 and samples[0].ndim == 0:
        sample_values, row_values = [sample.item() for sample in samples], rows.tolist()
        if set(sample_values) == set(row_values):
            return Order.KEPT if sample_values == row_values else Order.SUSPECT
    if class_count in (1, len(rows)):
        return Order.UNKNOWN
    if expected == actual:
        return Order.KEPT
    return Order.CHANGED if class_count > 2 and len(rows) >= 2 * _MIN_ROW_COUNT else Order.SUSPECT


def compare_lengths(sample_lengths: Mapping[FieldPath, Sequence[int]], batch: BatchColumns) -> OrderEvidence:
    """Find zero-padded rows that are sorted by length, although the samples' texts or sequences are not."""
    evidence = {}
    sequences = {path: rows for path, rows in batch.items() if rows.ndim == 2 and rows.dtype.kind in "bi"}
    for (sample_path, expected), (path, rows), axis in product(sample_lengths.items(), sequences.items(), (0, 1)):
        lengths = np.count_nonzero(rows, axis)
        for step in (1, -1) if len(lengths) == len(expected) else ():
            if (np.diff(lengths[::step]) <= 0).all():
                is_shorter = np.less.outer(expected, expected)
                is_inverted = (is_shorter & np.greater.outer(lengths, _MIN_LENGTH_RATIO * lengths)).any()
                evidence[sample_path, (*path, axis, step)] = Order.SUSPECT if is_inverted else Order.UNKNOWN
    return evidence


class OrderValidator:
    """Accumulates the evidence of the field pairs that were related in every batch."""

    def __init__(self) -> None:
        self._orders: dict[tuple[FieldPath, FieldPath], set[Order]] | None = None
        self._row_count = 0
        self._batch_count = self._permuted_batch_count = 0

    def count_batch(self, *, is_permuted: bool) -> None:
        """`is_permuted` says that its rows were matched by content, in another order than the samples'."""
        self._batch_count += 1
        self._permuted_batch_count += is_permuted

    @property
    def expects_permutation(self) -> bool:
        return self._permuted_batch_count > _MIN_PERMUTED_FRACTION * self._batch_count

    def is_reordered(self, evidence: OrderEvidence, row_count: int) -> bool:
        previous = {pair: set[Order]() for pair in evidence} if self._orders is None else self._orders
        self._orders = {pair: orders | {evidence[pair]} for pair, orders in previous.items() if pair in evidence}
        self._row_count += row_count
        if any(orders - {Order.UNKNOWN} == {Order.KEPT} for orders in self._orders.values()):
            return False
        orders = set[Order]().union(*self._orders.values())
        return Order.CHANGED in orders or (Order.SUSPECT in orders and self._row_count >= _CONFIRMING_ROW_COUNT)
