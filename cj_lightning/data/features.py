"""The user's features, labels, ids and splits, validated and matched to each other."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
lazy import pandas as pd

from cj_lightning.data.conversion import (
    FEATURES_ADVICE,
    TensorLike,
    convert_class_names,
    convert_labels,
    convert_tensor,
    is_ragged,
)
from cj_lightning.data.label_encoding import decode_class_codes, parse_class_codes
from cj_lightning.data.rows import compute_hard_labels
from cj_lightning.data.sample_ids import convert_ids, find_duplicates
from cj_lightning.data.tasks import IGNORE_INDEX, create_adapter
from cj_lightning.utilities.chunking import split_matrix
from cj_lightning.utilities.exceptions import Argument, DuplicateIdError, InputError, InvalidRowError

MIN_ROW_COUNT = 10
_MIN_CLASS_LIMIT = 2**15  # without class names, a label must be below this or the number of rows
_SAMPLED_ROW_COUNT = 2048


@dataclass(frozen=True)
class FeatureInput:
    features: Tensor  # (all rows, D), sharing the user's memory where possible
    rows: Tensor  # (N,) the indices of the labeled rows, one for each id
    labels: Tensor  # (N,)
    class_names: list[str]
    input_ids: np.ndarray  # (all rows,)
    splits: np.ndarray | None  # (N,) codes

    @property
    def ids(self) -> np.ndarray:
        return self.input_ids[self.rows.cpu().numpy()]


def convert_feature_input(
    features: TensorLike,
    target: TensorLike,
    ids: TensorLike | None = None,
    class_names: Sequence[str] | None = None,
    splits: TensorLike | None = None,
    ignore_index: int | None = None,
) -> FeatureInput:
    matrix = _convert_matrix(features)
    labels, names = _convert_target(target, convert_class_names(class_names), ignore_index)
    split_codes = None if splits is None else pd.factorize(np.ravel(_move_to_host(splits)))[0]
    for parameter, values in (("target", labels), ("splits", split_codes)):
        if values is not None and len(values) != len(matrix):
            raise InputError(f"features has {len(matrix):,} rows, but {parameter} has {len(values):,}.")
    input_ids = np.arange(len(matrix)) if ids is None else np.asarray(_move_to_host(convert_ids(ids, len(matrix))))
    labels = labels.to(matrix.device)
    rows = (labels != IGNORE_INDEX).nonzero()[:, 0]
    _check_finite(matrix, labels != IGNORE_INDEX)
    rows = _drop_repeated_ids(matrix, labels, rows, input_ids[rows.cpu().numpy()])
    class_count = len(labels[rows].unique())
    if len(rows) < MIN_ROW_COUNT or not 2 <= class_count <= len(rows) / 2:
        raise InputError(
            f"Features need at least {MIN_ROW_COUNT} labeled samples, 2 classes, and on average 2 samples per class; "
            f"got {len(rows):,} labeled samples in {class_count:,} classes."
        )
    _check_label_column(matrix, rows, labels[rows], getattr(features, "columns", range(matrix.shape[1])))
    split_codes = None if split_codes is None else split_codes[rows.cpu().numpy()]
    return FeatureInput(matrix, rows, labels[rows], names, input_ids.copy(), split_codes)


def check_not_features(preds: Tensor, target: Tensor) -> None:
    """Refuse (N, D) logits whose maxima ignore the labels, and lie in columns that no label reaches."""
    if preds.ndim != 2 or target.shape != preds.shape[:1]:
        return
    step = max(1, len(preds) // _SAMPLED_ROW_COUNT)
    class_count, labels = int(target.long().max()) + 1, target[::step].long()
    predicted, labels = preds[::step].argmax(1)[labels >= 0], labels[labels >= 0]
    if not 2 <= class_count < min(preds.shape[1], len(labels) / 2):
        return
    accuracy, unused_fraction = (float(mask.float().mean()) for mask in (predicted == labels, predicted >= class_count))
    if accuracy < 1 / class_count + 0.1 and 2 * unused_fraction > 1 - class_count / preds.shape[1]:
        raise InputError(
            f"The predictions have {preds.shape[1]:,} columns for {class_count:,} classes, and their maximum is at the "
            f"label in {accuracy:.0%} of the rows. {FEATURES_ADVICE} If they are logits, pass ",
            *(Argument("from_logits", True), "."),
        )


def _move_to_host(values: TensorLike) -> np.ndarray:
    return np.asarray(values.cpu() if isinstance(values, Tensor) else values)


def _convert_matrix(features: TensorLike) -> Tensor:
    if isinstance(features, pd.DataFrame):
        if len(others := features.select_dtypes(exclude=["number", "bool"]).columns):
            raise InputError(f"The column {others[0]!r} of features is not numeric. Drop it, or encode it as numbers.")
        if features.dtypes.nunique() != 1 or not isinstance(features.dtypes.iloc[0], np.dtype):
            features = features.to_numpy(np.float64, na_value=np.nan)
    elif isinstance(features, (pd.Series, np.ndarray)) and features.dtype == object:
        features = features.tolist()  # a vector in each cell
    if is_ragged(features):
        raise InputError("The rows of features differ in length. Pool each sample to one vector.")
    matrix = convert_tensor(features, "features")
    if not matrix.ndim or not matrix.numel():
        raise InputError(f"features must have shape (N, D); got {tuple(matrix.shape)}.")
    return matrix.reshape(len(matrix), -1)


def _convert_target(target: TensorLike, names: list[str] | None, ignore_index: int | None) -> tuple[Tensor, list[str]]:
    """(N,) class indices or `IGNORE_INDEX`, and the class names: by default, text labels in sorted order."""
    is_array = not isinstance(target, Tensor) and not is_ragged(target)
    texts = _list_text_labels(np.asarray(target, object if isinstance(target, list) else None)) if is_array else None
    names = names or texts
    values = convert_labels(target, names)
    values = values.flatten() if values.shape[1:] == (1,) else values
    if values.ndim not in (1, 2) or not len(values):
        raise InputError(f"target must have one label per sample; got shape {tuple(values.shape)}.")
    labels = compute_hard_labels(values, create_adapter("multiclass", 2))
    labels = labels if ignore_index is None else labels.masked_fill(labels == ignore_index, IGNORE_INDEX)
    if values.ndim == 1 and not texts and (codes := parse_class_codes(names)):
        decoded = decode_class_codes(labels, codes, [IGNORE_INDEX], prefer_codes=False)
        labels = labels if decoded is None else decoded
    limit = len(names) if names else max(len(labels), _MIN_CLASS_LIMIT)
    if len(invalid := (((labels < 0) | (labels >= limit)) & (labels != IGNORE_INDEX)).nonzero()):
        row = int(invalid[0])
        problem = f"its label is {values[row].tolist()}, not one class from 0 to {limit - 1}"
        fix = (
            ". Fix the label, list the class codes in class_names, or pass ",
            Argument("ignore_index"),
            " to skip such rows",
        )
        raise InvalidRowError(row, (problem, *fix), invalid_count=len(invalid))
    class_count = values.shape[1] if values.ndim == 2 else int(labels.max()) + 1
    return labels, names or list(map(str, range(class_count)))


def _list_text_labels(target: np.ndarray) -> list[str] | None:
    values = pd.unique(target.ravel()).tolist() if target.dtype.kind in "OUST" else []
    texts = [value.decode() if isinstance(value, bytes) else value for value in values]
    return sorted(text for text in texts if isinstance(text, str) and text) or None


def _check_finite(matrix: Tensor, is_labeled: Tensor) -> None:
    for span in split_matrix(matrix) if matrix.is_floating_point() else ():
        if not matrix[span].sum().isfinite() and len(
            cells := (~matrix[span].isfinite() & is_labeled[span, None]).nonzero()
        ):
            row, column = cells[0].tolist()
            reason = f"its feature {column} is {float(matrix[span][row, column])}. Impute the value, or drop the row"
            raise InvalidRowError(span.start + row, (reason,))


def _drop_repeated_ids(matrix: Tensor, labels: Tensor, rows: Tensor, ids: np.ndarray) -> Tensor:
    is_repeated = torch.from_numpy(find_duplicates(ids)).to(rows.device)
    if not is_repeated.any():
        return rows
    first_rows = rows[~is_repeated][torch.from_numpy(pd.factorize(ids)[0]).to(rows.device)]
    for difference, values in (("labels", labels[:, None]), ("features", matrix)):
        for indices in is_repeated.nonzero()[:, 0].split(_SAMPLED_ROW_COUNT):
            if len(differing := indices[(values[rows[indices]] != values[first_rows[indices]]).any(1)]):
                raise DuplicateIdError(ids[[int(differing[0])]].tolist()[0], int(rows[differing[0]]), difference)
    return rows[~is_repeated]


def _check_label_column(matrix: Tensor, rows: Tensor, labels: Tensor, column_names: Sequence[object]) -> None:
    """Refuse features that include the label, since they would confirm every label."""
    head = slice(MIN_ROW_COUNT)
    for column in (matrix[rows[head]].double() == labels[head, None]).all(0).nonzero()[:, 0].tolist():
        if matrix.shape[1] > 1 and (matrix[rows, column].double() == labels).all():
            raise InputError(f"The column {column_names[column]!r} of features is the label itself. Drop it.")
