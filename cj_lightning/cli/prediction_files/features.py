"""The features of a file that is audited with --features."""

from pathlib import Path

import pandas as pd

from cj_lightning.cli.prediction_files.fields import FileField, find_name, parse_matrix, require_names
from cj_lightning.cli.prediction_files.labels import MISSING_LABELS
from cj_lightning.cli.prediction_files.readers import PredictionFile
from cj_lightning.data.class_names import format_names
from cj_lightning.data.field_names import FEATURE_NAMES, ID_NAMES, PREVIEW_NAMES
from cj_lightning.utilities.csv_format import normalize_name
from cj_lightning.utilities.exceptions import InvalidFileError


def read_features(file: PredictionFile, selector: str | None, used_names: set[str | None]) -> FileField:
    """Return an array, a column of lists, or the columns that have no other role. `selector` is the --scores option."""
    if not isinstance(file.fields, pd.DataFrame):
        if not (field := file.unnamed_field or file.find_field(FEATURE_NAMES, selector)):
            problem = f"found no features among {format_names(list(file.fields))}."
            raise InvalidFileError(file.path, f"{problem} Select them with --scores.")
        return field
    names = _select_columns(file.fields, selector, used_names, file.path)
    if len(names) == 1 and (field := FileField(file.fields[names[0]], file.path, names[0]).parse_lists()).has_lists:
        return field
    return FileField(parse_matrix(file.fields[names], file.path), file.path, f"{names[0]} ... {names[-1]}")


def _select_columns(table: pd.DataFrame, selector: str | None, used_names: set[str | None], path: Path) -> list[str]:
    names = [name for name in table if name not in used_names]
    if selector is not None and not selector.endswith("*"):
        return require_names(names, [name.strip() for name in selector.split(",")], path)
    if selector is not None:
        selected = [name for name in names if name.lower().startswith(selector[:-1].lower())]
    elif (name := find_name(names, FEATURE_NAMES)) and FileField(table[name].head(1), path).parse_lists().has_lists:
        selected = [name]
    else:
        selected = [name for name in names if normalize_name(name) not in (*ID_NAMES, *PREVIEW_NAMES)]
    if not selected:
        raise InvalidFileError(path, f"found no features among {format_names(list(table))}. Select them with --scores.")
    return selected


def list_class_names(label_field: FileField) -> list[str] | None:
    """Return the distinct labels in sorted order, each in its most frequent spelling, unless they are class indices."""
    if label_field.has_lists or label_field.values.ndim > 1:
        return None
    texts = pd.Series(label_field.to_texts(allow_empty=True).value_counts().index)
    texts = texts[~texts.map(normalize_name).isin(MISSING_LABELS)]
    if pd.to_numeric(texts, errors="coerce").notna().all():
        return None
    return sorted(texts.groupby(texts.str.strip().str.casefold()).first())
