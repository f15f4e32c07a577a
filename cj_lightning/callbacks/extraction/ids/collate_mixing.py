"""What a collate function that applies mixup or CutMix removes from its batch: each row's label and partner."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from cj_lightning.callbacks.extraction.ids.columns import TEXT_DTYPE, BatchColumns, FieldPath, SampleColumns
from cj_lightning.data.field_names import LABEL_NAMES

_COMPARED_VALUE_COUNT = 256
_MIN_COSINE = 0.99


@dataclass(frozen=True)
class InputMixing:
    partners: np.ndarray  # (N,) the sample that is mixed into each row
    own_shares: np.ndarray  # (N,)


def find_label_path(paths: Iterable[FieldPath]) -> FieldPath:
    """Return the path with a conventional label name, or else that of a tuple's second field."""
    return next((path for path in paths if path and str(path[-1]).lower() in LABEL_NAMES), (1,))


def find_replaced_labels(samples: SampleColumns, batch: BatchColumns) -> np.ndarray | None:
    """Return the samples' labels, unless a field of the batch still holds them."""
    column = samples.get(find_label_path(samples))
    if not column or column[0].ndim > 1 or column[0].dtype == TEXT_DTYPE or len({each.shape for each in column}) > 1:
        return None
    labels = np.stack(column)
    fields = (rows.ravel() for rows in batch.values() if rows.size == labels.size)
    return None if any(np.array_equal(labels.ravel(), values) for values in fields) else labels


@np.errstate(all="ignore")
def find_input_mixing(samples: SampleColumns, batch: BatchColumns) -> InputMixing | None:
    """Return the sample toward which each row's input has moved, or None if the inputs were not mixed."""
    path = max(samples, key=lambda path: samples[path][0].size, default=())
    column = samples.get(path, ())
    rows = next((each for each in batch.values() if column and each.shape == (len(column), *column[0].shape)), None)
    if rows is None or rows.ndim < 2 or any(each.shape != rows.shape[1:] for each in column):
        return None
    # The golden ratio spreads the values over all axes, which a fixed stride would not.
    indices = np.unique((np.arange(_COMPARED_VALUE_COUNT) * (5**0.5 - 1) / 2 % 1 * rows[0].size).astype(np.int64))
    before, after = (np.stack([each.flat[indices] for each in part]).astype(np.float64) for part in (column, rows))
    if not (is_changed := before != after).any():
        return None
    # On the changed values, `after - before` is parallel to `partner - before`.
    change, own = after - before, before * is_changed
    products = change @ before.T - (change * before).sum(1, keepdims=True)
    squared_norms = is_changed @ np.square(before).T - 2 * own @ before.T + np.square(own).sum(1, keepdims=True)
    cosines = np.nan_to_num(products / np.sqrt(squared_norms * np.square(change).sum(1, keepdims=True)), posinf=0)
    np.fill_diagonal(cosines, 0)
    is_mixed = cosines.max(1) > _MIN_COSINE
    if 2 * is_mixed.sum() <= is_changed.any(1).sum():
        return None
    partners = np.where(is_mixed, cosines.argmax(1), np.arange(len(rows)))
    directions = before[partners] - before
    partner_shares = np.nan_to_num((change * directions).sum(1) / np.square(directions).sum(1))
    return InputMixing(partners, (1 - partner_shares).clip(0, 1).astype(np.float32))
