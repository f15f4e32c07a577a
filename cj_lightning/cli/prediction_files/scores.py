"""The scores of a prediction table in class order, and the class names in their column names."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from cj_lightning.cli.prediction_files.fields import FileField, find_name, match_names, parse_matrix, require_names
from cj_lightning.data import score_columns
from cj_lightning.data.class_names import format_names
from cj_lightning.data.field_names import FILE_SCORE_NAMES
from cj_lightning.utilities.csv_format import normalize_name, parse_integer, parse_numbers
from cj_lightning.utilities.exceptions import InvalidFileError

_BINARY_NAMES = (("no", "yes"), ("negative", "positive"), ("neg", "pos"))


def read_table_scores(
    table: pd.DataFrame, path: Path, selector: str | None, class_names: list[str] | None, label_texts: list[str]
) -> tuple[FileField, list[str] | None]:
    """Return the scores and the class names: `class_names` if given, else those in the column names."""
    table = _expand_mappings(table) if selector is None else table
    classes_by_column = _find_score_columns(table, selector, [*(class_names or []), *label_texts], path)
    columns = list(classes_by_column)
    column_classes = [name for name in classes_by_column.values() if name is not None]
    if len(columns) == 1:
        if (scores := FileField(table[columns[0]], path, columns[0]).parse_lists()).has_lists:
            return _parse_score_lists(scores), class_names
        scores = FileField(parse_matrix(table[columns], path), path, columns[0])
        if not _has_fractions(table[columns[0]]):
            raise InvalidFileError(scores, "these are predicted classes. Save the probabilities or logits.")
        class_names = class_names or _infer_binary_names(column_classes, label_texts)
        if column_classes and normalize_name(column_classes[0]) == normalize_name((class_names or ["0"])[0]):
            raise InvalidFileError(scores, "this is the first class's score. A single column must be the second's.")
        if selector is None and scores.values.min() >= 0.5 and scores.values.max() <= 1:
            problem = "the score is never below 0.5, like the confidence of a predicted class. Save a score per class."
            raise InvalidFileError(scores, f"{problem} If it is the positive class's, select it with --scores.")
        return scores, class_names
    # Numerals on either side may be positions or codes for the names on the other side.
    are_positional = _are_numerals(column_classes) or _are_numerals(class_names or [])
    if class_names and (not are_positional or set(class_names) == set(column_classes)):
        columns_by_class = dict(zip(column_classes, columns, strict=True))
        matches = dict.fromkeys(require_names(column_classes, class_names, f"{path}, score columns"))
        if len(matches) < len(column_classes):
            problem = f"the scores are for {format_names(column_classes)}"
            raise InvalidFileError(path, f"{problem}, but --class-names lists {len(class_names)} classes.")
        columns = [columns_by_class[name] for name in matches]
    scores = FileField(parse_matrix(table[columns], path), path, f"{columns[0]} ... {columns[-1]}")
    return scores, column_classes if class_names is None else class_names


def _parse_score_lists(field: FileField) -> FileField:
    """Convert the items of lists that were text."""
    cells = pd.Series(field.values).copy()
    for row_number, cell in cells.items():
        if isinstance(cell, list) and cell and isinstance(cell[0], str):
            try:
                cells.at[row_number] = np.array(cell, float)
            except ValueError as error:
                raise InvalidFileError(
                    field, f"{error}. Save every number of the list.", row_number=row_number
                ) from None
    return replace(field, values=cells)


def _are_numerals(names: list[str]) -> bool:
    return all(parse_integer(name) is not None for name in names)


def _infer_binary_names(positive_names: list[str], label_texts: list[str]) -> list[str] | None:
    """Pair the class of a single score column, if it names one, with the only other label; or order no and yes."""
    others = [text for text in label_texts if find_name(positive_names, [text]) is None]
    if len(positive_names) == len(others) == 1 and not set(map(parse_integer, label_texts)) <= {0, 1}:
        return [*others, *positive_names]
    matches = (list(filter(None, match_names(label_texts, pair))) for pair in _BINARY_NAMES)
    return next((names for names in matches if len(names) == len(label_texts) == 2), None)


def _expand_mappings(table: pd.DataFrame) -> pd.DataFrame:
    """Replace a score column of mappings, such as {"cat": 0.9, "dog": 0.1}, with a column per class."""
    for name in filter(None, match_names(list(table.columns), FILE_SCORE_NAMES)):
        if all(isinstance(cell, dict) for cell in table[name]):
            return pd.DataFrame(table[name].tolist(), table.index).add_prefix(f"{name}_")
    return table


def _find_score_columns(
    table: pd.DataFrame, selector: str | None, known_names: list[str], location: object
) -> dict[str, str | None]:
    """Map each score column, in class order, to the class in its name, if any. `selector` is the --scores option."""
    names = list(table.columns)
    if selector is None:
        classes = score_columns.find_score_columns(table, known_names)
        if not classes and (column := _find_single_column(table, known_names)):
            return {column: score_columns.split_prefix(column)[1]}
    elif selector.endswith("*"):
        prefix = selector[:-1]
        classes = {name: name[len(prefix) :].lstrip("_") for name in names if name.lower().startswith(prefix.lower())}
        classes = classes and score_columns.drop_summary_columns(table, classes, known_names)
    else:
        selected = require_names(names, [name.strip() for name in selector.split(",")], location)
        return {name: score_columns.split_prefix(name)[1] or (name if len(selected) > 1 else None) for name in selected}
    if not classes:
        fix = "Name them prob_<class> or logit_<class>, or pass --scores a,b,c or --scores 'prefix*', or --features."
        problem = f"cannot identify the score columns among {format_names(names)}; predicted classes are not scores."
        raise InvalidFileError(location, f"{problem} {fix}")
    if _are_numerals(list(classes.values())):  # undo text order, such as 0, 1, 10, 2
        return dict(sorted(classes.items(), key=lambda pair: parse_integer(pair[1]) or 0))
    return dict(classes)


def _find_single_column(table: pd.DataFrame, known_names: list[str]) -> str | None:
    """Find a column of lists, or the positive class's score."""
    names = list(table.columns)
    candidates = list(filter(None, match_names(names, FILE_SCORE_NAMES)))
    for group in score_columns.group_by_prefix(names):
        if len(group) == 1 and _has_lists(table[next(iter(group))]):
            candidates += group
        candidates += score_columns.drop_summary_columns(table, group, known_names)
    return next((name for name in candidates if _has_lists(table[name]) or _has_fractions(table[name])), None)


def _has_lists(column: pd.Series) -> bool:
    return FileField(column.head(1), Path()).parse_lists().has_lists


def _has_fractions(column: pd.Series) -> bool:
    """Predicted classes are integers or text."""
    return bool((parse_numbers(column) % 1 > 0).any())
