"""The given labels of saved predictions, as class indices."""

import re
from collections.abc import Container
from dataclasses import replace

import numpy as np
import pandas as pd

from cj_lightning.cli.prediction_files.fields import FileField, find_name, match_names, parse_matrix
from cj_lightning.cli.prediction_files.readers import LoadOptions, PredictionFile
from cj_lightning.data.class_names import ClassNameResolver, format_names
from cj_lightning.data.field_names import FALLBACK_LABEL_NAMES, FILE_LABEL_NAMES
from cj_lightning.data.score_columns import split_prefix
from cj_lightning.data.tasks import IGNORE_INDEX
from cj_lightning.utilities.csv_format import normalize_name, parse_integer
from cj_lightning.utilities.exceptions import InputError, InvalidFileError, prefix_error_location

_BOOLEAN_LABELS = {"false": "0", "true": "1"}
MISSING_LABELS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null")  # unless a class has that name
_MIN_LIST_FRACTION = 0.05  # fewer cells with several classes are typing errors, unless --task is multilabel


def find_label_field(file: PredictionFile, selected_name: str | None) -> FileField | None:
    """Refuse several candidates: one of label and y_true is often the model's prediction, which shows no errors."""
    candidates = _list_candidates(file, FILE_LABEL_NAMES) or _list_candidates(file, FALLBACK_LABEL_NAMES)
    if selected_name is None and len(candidates) > 1:
        raise InvalidFileError(file.path, f"any of {format_names(candidates)} could be the given labels. Pass --label.")
    return file.find_field(candidates, selected_name)


def _list_candidates(file: PredictionFile, conventional_names: tuple[str, ...]) -> list[str]:
    names = set(conventional_names) - ({"true"} if find_name(list(file.fields), ["false"]) else set())  # two classes
    return [name for name in file.fields if normalize_name(name) in names]


def check_not_predicted(file: PredictionFile, field: FileField, target: object, preds: object) -> None:
    """Refuse labels that equal the predicted classes, if a column such as `actual` may hold the given ones."""
    others = [name for name in _list_candidates(file, FALLBACK_LABEL_NAMES) if name != field.name]
    if others and isinstance(preds, np.ndarray) and isinstance(target, np.ndarray) and preds.ndim == 2:
        predicted = preds.argmax(1) if preds.shape[1] > 1 else preds[:, 0] > (0.5 if preds.min() >= 0 else 0)
        if np.array_equal(predicted, target):
            problem = "these are the predicted classes in every row."
            raise InvalidFileError(field, f"{problem} Pass --label {others[0]}, or confirm with --label {field.name}.")


def read_multilabel_columns(file: PredictionFile, class_names: list[str] | None) -> FileField:
    names = list(file.fields)
    columns = match_names(names, [f"label_{name}" for name in class_names or []])
    if not isinstance(file.fields, pd.DataFrame) or not columns or None in columns:
        problem = f"found no labels among {format_names(names)}." if names else "found no labels."
        raise InvalidFileError(file.path, f"{problem} Select them with --label, or pass a second file.")
    return FileField(parse_matrix(file.fields[columns], file.path, empty_value=IGNORE_INDEX), file.path, "label_*")


def _has_text_cells(field: FileField) -> bool:
    if isinstance(field.values, pd.Series):
        return not field.has_lists
    return field.values.ndim == 1 and field.values.dtype.kind in "US"


def prepare_labels(field: FileField, score_file: PredictionFile, options: LoadOptions) -> tuple[FileField, pd.Index]:
    """Return the labels with their lists parsed, and the row numbers of the missing ones."""
    possible_names = options.class_names or [split_prefix(name)[1] or name for name in score_file.fields]
    known_names = set(map(normalize_name, possible_names))
    field = _split_label_lists(field, known_names, options.is_multilabel)
    return field, _find_unlabeled_rows(field, known_names)


def _split_label_lists(field: FileField, known_names: Container[str], is_multilabel: bool) -> FileField:
    """Convert cells such as "['cat', 'dog']", "cat;dog" or "cat dog" to lists. `known_names` are normalized."""
    if not isinstance(field.values, pd.Series) or field.has_lists:
        return field

    def is_class(text: str) -> bool:
        return normalize_name(text) in known_names or parse_integer(text) is not None

    def split_text(text: str) -> list[str]:
        separator = r"\s*[,;|]\s*" if re.search("[,;|]", text) else r"\s+"
        return [text] if normalize_name(text) in known_names else list(filter(None, re.split(separator, text)))

    texts = field.to_texts(allow_empty=True)
    counts = texts.value_counts()
    if not any(map(is_class, filter(None, counts.index))) and (parsed := field.parse_lists()).has_lists:
        return parsed
    lists = {text: split_text(text) for text in counts.index}
    is_list = [not is_class(text) and len(parts) > 1 and all(map(is_class, parts)) for text, parts in lists.items()]
    if is_multilabel or counts[is_list].sum() >= _MIN_LIST_FRACTION * len(texts):
        return replace(field, values=texts.map(lists.__getitem__))  # an empty cell has no class
    return field


def _find_unlabeled_rows(field: FileField, known_names: Container[str]) -> pd.Index:
    """Return the row numbers of the missing labels of a column."""
    if not isinstance(field.values, pd.Series):
        return pd.Index([])
    if field.has_lists:
        return field.values.index[field.values.isna()]
    texts = field.to_texts(allow_empty=True)
    missing_names = [name for name in MISSING_LABELS if not name or name not in known_names]
    missing_texts = [text for text in texts.unique() if normalize_name(text) in missing_names]
    if len(missing_texts) == texts.nunique():
        raise InvalidFileError(field, "no row has a label. Fill them in, or select another column with --label.")
    return texts.index[texts.isin(missing_texts)]


def list_label_texts(file: PredictionFile, field: FileField | None) -> list[str]:
    """Return the unique labels, most frequent first."""
    if field is None:
        return [name[len("label_") :] for name in file.fields if normalize_name(name).startswith("label_")]
    if not isinstance(field.values, pd.Series) and field.values.ndim > 1:
        return []
    texts = _flatten_lists(field).to_texts(allow_empty=True).value_counts().index
    return list(filter(None, texts))


def _flatten_lists(field: FileField) -> FileField:
    """Repeat the row number for each item."""
    while isinstance(field.values, pd.Series) and field.has_lists:
        field = replace(field, values=field.values.explode().dropna())
    return field


def match_label_spelling(class_names: list[str], label_texts: list[str]) -> list[str]:
    """Spell the class names as the labels do, unless normalization would merge two of them."""
    if len(set(map(normalize_name, class_names))) < len(class_names):
        return class_names
    spellings = {normalize_name(text): text for text in reversed(label_texts)}
    return [spellings.get(normalize_name(name), name) for name in class_names]


def parse_labels(
    field: FileField, class_names: list[str] | None, ignore_index: int | None
) -> tuple[np.ndarray | list[np.ndarray], int | None]:
    """Return the labels, and `ignore_index` unless it is applied here: it may be a code that is a valid index."""
    items = _flatten_lists(field)
    if not _has_text_cells(items) or (field.has_lists and not any(isinstance(item, str) for item in items.values)):
        return field.to_array(sequence_ndim=1), ignore_index
    resolver = ClassNameResolver({} if class_names is None else class_names)
    texts, indices = items.to_texts(allow_empty=True), {}
    for row_number, text in texts.drop_duplicates().items():
        with prefix_error_location(field.path, row_number):
            indices[text] = _parse_label(text, resolver, ignore_index)
    labels = texts.map(indices).to_numpy(np.int64)
    if not field.has_lists:
        return labels, None
    lists = np.split(labels, texts.index.searchsorted(pd.Series(field.values).index[1:]))
    return replace(field, values=pd.Series(lists, dtype=object)).to_array(sequence_ndim=1), None


def _parse_label(text: str, resolver: ClassNameResolver, ignore_index: int | None) -> int:
    value = parse_integer(text)
    if value is not None and value in (IGNORE_INDEX, ignore_index):
        return IGNORE_INDEX
    if not resolver.find_indices(text):
        if normalize_name(text) in MISSING_LABELS:
            return IGNORE_INDEX
        text = _BOOLEAN_LABELS.get(normalize_name(text), text) if value is None else str(value)  # True or 2.0
    if value is not None and not resolver.find_indices(text):
        is_index = value >= 0 and not resolver.has_ambiguous_numerals and not 0 < len(resolver.names) <= value
        if not is_index:
            fix = f"Add its column, or pass --ignore-index {text}, or list the class codes with --class-names."
            raise InputError(f"the label {text} has no scores. {fix}")
    if (index := resolver.parse_reference(text).index) is None:
        raise InputError(f"the label {text!r} is a name. Pass --class-names in the order of the scores.")
    return index
