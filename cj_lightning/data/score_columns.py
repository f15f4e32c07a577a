"""The columns of a table that hold one class's scores each, as opposed to ids, predicted classes and summaries."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile

import numpy as np
import pandas as pd

from cj_lightning.data.field_names import FILE_SCORE_NAMES, ID_NAMES, SUMMARY_WORDS
from cj_lightning.data.input_format import SUM_TOLERANCE
from cj_lightning.utilities.csv_format import normalize_name, parse_integer, parse_numbers

type ClassesByColumn = dict[str, str]

_SAMPLED_ROW_COUNT = 256
_MIN_NORMALIZED_FRACTION = 0.8
_SEPARATORS = " _.:-/()[]"
_PREFIXED_SCORE = re.compile(
    rf"\.?({'|'.join(sorted(FILE_SCORE_NAMES, key=len, reverse=True))})(?:[_ .:]+(.+)|-(.+)|\((.+)\)|([0-9]+))",
    re.IGNORECASE,
)


def find_score_columns(table: pd.DataFrame, known_names: Collection[str]) -> ClassesByColumn:
    """Return two or more columns with the class of each, or none. `known_names` are the labels that occur.

    Columns without a prefix such as prob_ must be named after the labels, or sum to 1.

    >>> table = pd.DataFrame({"pred_label": [1, 0], "pred_cat": [0.2, 0.9], "pred_dog": [0.8, 0.1]})
    >>> find_score_columns(table, ["cat", "dog"])
    {'pred_cat': 'cat', 'pred_dog': 'dog'}
    """
    known = set(map(normalize_name, known_names))
    for group in group_by_prefix(name for name in table.columns if normalize_name(name) not in known):
        if len(group) > 1 and len(classes := drop_summary_columns(table, group, known_names)) > 1:
            return classes
    classes = drop_summary_columns(table, {name: name for name in table.columns}, known_names)
    stripped_names = strip_affixes(list(classes))
    if known <= set(map(normalize_name, stripped_names)):
        classes = dict(zip(classes, stripped_names, strict=True))
    are_known = set(map(normalize_name, classes.values())) <= known
    are_normalized = _get_normalized_fraction(_sample_numbers(table, list(classes))) >= _MIN_NORMALIZED_FRACTION
    return classes if len(classes) > 1 and (are_known or are_normalized) else {}


def split_prefix(name: str) -> tuple[str, str | None]:
    """Return ("prob", "cat") for prob_cat, and no class for any other kind of name."""
    match = None if normalize_name(name) in FILE_SCORE_NAMES else _PREFIXED_SCORE.fullmatch(name)
    return (match[1].lower(), next(filter(None, match.groups()[1:]))) if match else ("", None)


def group_by_prefix(names: Iterable[str]) -> list[ClassesByColumn]:
    """Group columns such as prob_cat and prob_dog, in order of preference."""
    groups: dict[str, ClassesByColumn] = defaultdict(dict)
    for name in names:
        prefix, class_name = split_prefix(name)
        if class_name is not None:
            groups[prefix][name] = class_name
    return [groups[prefix] for prefix in FILE_SCORE_NAMES if prefix in groups]


def strip_affixes(names: Sequence[str]) -> list[str]:
    """Remove the words that begin or end every name.

    >>> strip_affixes(["out_cat_mean", "out_cow_mean"])
    ['cat', 'cow']
    """
    start, stop = _get_affix_length(names), _get_affix_length([name[::-1] for name in names])
    return [name[start : len(name) - stop] or name for name in names]


def _get_affix_length(names: Sequence[str]) -> int:
    """Return the length of the common prefix, up to its last separator."""
    shared = takewhile(lambda characters: len(set(characters)) == 1, zip(*names, strict=False))
    return max((count for count, characters in enumerate(shared, 1) if characters[0] in _SEPARATORS), default=0)


def drop_summary_columns(
    table: pd.DataFrame, classes: ClassesByColumn, known_names: Collection[str]
) -> ClassesByColumn:
    """Keep the classes in `known_names`, and the others that look like scores or that the rows need to sum to 1."""
    names, known = list(map(normalize_name, classes.values())), set(map(normalize_name, known_names))
    is_known = np.array([name in known for name in names], bool)
    values = _sample_numbers(table, list(classes))
    is_numeric = is_known | ~np.isnan(values).all(0)
    is_summary = np.array([name in ID_NAMES or set(name.split("_")) <= SUMMARY_WORDS for name in names], bool)
    is_numeral = np.array([parse_integer(name) is not None for name in names], bool)
    if (is_known & is_numeral).sum() == len(known) > 1:  # numbered classes
        is_summary |= ~is_numeral
    elif len(names) == len(known) > 1 and not is_known.any():  # the labels are indices, and need every column
        is_summary[:] = False
    has_class_name = is_known | (is_numeric & ~is_summary)
    is_fractional = (np.trunc(values) != values).any(0, where=~np.isnan(values))
    is_counter = is_fractional.any() & ~is_fractional & (values > 0).any(0)  # such as a predicted class or a fold
    is_score = is_known | (has_class_name & ~is_counter)
    # Unless the labels name the classes, the largest score may be that of a majority class.
    is_maximum = _find_row_maximum(values, is_score, requires_tie=not is_known.any())
    selections = [is_score & (is_known | ~is_maximum), has_class_name, is_numeric, is_known]
    fractions = [_get_normalized_fraction(values[:, selection]) for selection in selections]
    selection = selections[np.argmax(fractions) if max(fractions) >= _MIN_NORMALIZED_FRACTION else 0]
    return {column: name for (column, name), is_kept in zip(classes.items(), selection, strict=True) if is_kept}


def _sample_numbers(table: pd.DataFrame, columns: list[str]) -> np.ndarray:
    return parse_number_table(table.iloc[:: 1 + len(table) // _SAMPLED_ROW_COUNT][columns])


def parse_number_table(table: pd.DataFrame) -> np.ndarray:
    """Return a float matrix, with NaN for non-numeric cells."""
    if all(isinstance(dtype, np.dtype) and dtype.kind == "f" for dtype in set(table.dtypes)):
        return table.to_numpy()
    return np.array([parse_numbers(column) for _, column in table.items()]).T


def _get_normalized_fraction(values: np.ndarray) -> float:
    with np.errstate(invalid="ignore"):
        return float((abs(values.sum(1) - 1) <= SUM_TOLERANCE).sum()) / max(len(values), 1)


def _find_row_maximum(values: np.ndarray, is_score: np.ndarray, *, requires_tie: bool) -> np.ndarray:
    """Return the mask of the one column, if any, that is the largest score in every row."""
    is_maximum = (values == values.max(1, where=is_score, initial=-np.inf, keepdims=True)) & is_score
    is_summary = is_maximum.all(0) & (not requires_tie or (is_maximum.sum(1) > 1).all())
    return is_summary & (is_summary.sum() == 1)
