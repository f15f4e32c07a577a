"""The user's predictions, labels and class names, matched to each other."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from torch import Tensor
lazy import pandas as pd

from cj_lightning.data.class_names import format_names
from cj_lightning.data.conversion import TensorLike, convert_class_names, convert_labels, convert_predictions, is_ragged
from cj_lightning.data.label_encoding import encode_label_lists, is_label_lists
from cj_lightning.data.tasks import ADAPTER_CLASSES, IGNORE_INDEX, TaskName
from cj_lightning.utilities.csv_format import normalize_name, parse_integer
from cj_lightning.utilities.exceptions import InputError
lazy from cj_lightning.data import score_columns


def convert_inputs(
    preds: TensorLike, target: TensorLike, class_names: Sequence[str] | None, task: TaskName | None = None
) -> tuple[Tensor, Tensor, list[str] | None]:
    """Tensors, and the class names: those given, or else those in a DataFrame's column names."""
    names = convert_class_names(class_names)
    preds, target = _unwrap_cells(preds), _unwrap_cells(target)
    if (table := _as_named_table(preds)) is not None:
        preds, names = _select_scores(table, target, names)
    if names and (table := _as_named_table(target)) is not None:
        target = table[_match_columns(list(table.columns), names) or table.columns]
    scores = convert_predictions(preds)
    is_multilabel = task is not None and ADAPTER_CLASSES[task].has_label_lists
    # Ragged labels of ragged predictions are tokens.
    may_be_multilabel = is_multilabel or (task is None and not is_ragged(preds))
    if may_be_multilabel and is_label_lists(target, scores.shape, is_multilabel=is_multilabel):
        return scores, encode_label_lists(target, names, scores.shape[1]), names
    return scores, convert_labels(target, names), names


def _unwrap_cells(values: TensorLike) -> TensorLike:
    """Return a list for a Series or array whose cells are lists."""
    if getattr(getattr(values, "dtype", None), "kind", None) != "O" or np.ndim(values) != 1:  # type: ignore[arg-type]
        return values
    cells = np.asarray(values)
    is_missing = pd.isna(cells)
    if is_missing.all() or not isinstance(cells[is_missing.argmin()], (list, tuple, set, np.ndarray, Tensor)):
        return values
    return cast(TensorLike, [None if is_absent else cell for cell, is_absent in zip(cells, is_missing, strict=True)])


def _as_named_table(values: object) -> pd.DataFrame | None:
    """Return a DataFrame of any library as one of pandas, with text as column names, unless they are 0, 1, 2, ..."""
    columns = list(getattr(values, "columns", ()))
    if len(columns) < 2 or not all(isinstance(name, (str, int, float, np.generic)) for name in columns):
        return None
    if columns == list(range(len(columns))):
        return None
    names = [str(int(name) if isinstance(name, (bool, np.bool_)) else name) for name in columns]
    table = values if isinstance(values, pd.DataFrame) else pd.DataFrame(np.asarray(values))
    return table.set_axis(convert_class_names(names), axis=1)


def _select_scores(
    table: pd.DataFrame, target: TensorLike, class_names: list[str] | None
) -> tuple[pd.DataFrame, list[str]]:
    """Return the score columns in class order, and the class names."""
    columns = list(table.columns)
    classes = {name: name for name in columns}
    if len(columns) != (_get_width(target) if class_names is None else len(class_names)):
        known_names = class_names or _list_labels(target)
        unprefixed = score_columns.drop_summary_columns(table, classes, known_names)
        classes = score_columns.find_score_columns(table, known_names)
        if not classes or len(classes) < len(known_names) == len(unprefixed):
            classes = unprefixed
        if len(classes) < 2:
            problem = f"preds has the columns {format_names(columns)}, which are not a score per class."
            raise InputError(f"{problem} Select those columns, or only the positive class's score.")
    if class_names is not None:
        matches = _match_columns(list(classes.values()), class_names)
        columns_by_class = {name: column for column, name in classes.items()}
        return table[[columns_by_class[name] for name in matches] if matches else list(classes)], class_names
    indices = list(map(parse_integer, score_columns.strip_affixes(list(classes.values()))))
    if set(indices) == set(range(len(classes))):  # undo text order, such as 0, 1, 10, 2
        classes = dict(item for _, item in sorted(zip(indices, classes.items(), strict=True)))
    return table[list(classes)], list(classes.values())


def _match_columns(columns: list[str], class_names: list[str]) -> list[str] | None:
    """Return the column of each class, if the names match exactly or without their affixes and letter case."""
    if set(columns) == set(class_names):
        return class_names
    column_keys, class_keys = (
        list(map(normalize_name, score_columns.strip_affixes(each))) for each in (columns, class_names)
    )
    columns_by_key = dict(zip(column_keys, columns, strict=True))
    is_match = len(columns_by_key) == len(columns) and sorted(column_keys) == sorted(class_keys)
    return [columns_by_key[key] for key in class_keys] if is_match else None


def _get_width(target: TensorLike) -> int | None:
    """Return the number of columns of one-hot or multi-hot labels."""
    if isinstance(target, (list, tuple)):
        widths = {len(row) if np.ndim(row) else None for row in target}
        return widths.pop() if len(widths) == 1 else None
    shape = np.shape(target)  # type: ignore[arg-type]
    return shape[1] if len(shape) == 2 else None


def _list_labels(target: TensorLike) -> list[str]:
    """Return the distinct labels as text; for one-hot or multi-hot labels, the class indices."""
    if (width := _get_width(target) or 0) > 1:
        return list(map(str, range(width)))
    values = target.tolist() if isinstance(target, (Tensor, np.ndarray)) else target
    labels = pd.Series(np.asarray(values).ravel() if width else values).explode().dropna().unique()
    return list({str(label if isinstance(label, str) else int(label)) for label in labels} - {"", str(IGNORE_INDEX)})
