"""The columns of a table file that identify its samples, read alike by `audit` and `apply`."""

import os
from contextlib import suppress
from pathlib import Path

import pandas as pd

from cj_lightning.cli.prediction_files.fields import FileField
from cj_lightning.cli.prediction_files.readers import PredictionFile
from cj_lightning.data.field_names import ID_NAMES
from cj_lightning.data.stored_samples import read_stored_samples
from cj_lightning.utilities.csv_format import normalize_name

_ROW_NUMBER_NAMES = {*ID_NAMES} - {"id", "ids", "sample_id"}


def convert_columns(cells: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Convert columns of numerals to numbers, except those with leading zeros, and locate relative paths."""
    table = cells.copy(deep=False)
    for name, column in cells.items():
        if pd.api.types.infer_dtype(column) == "string":
            with suppress(ValueError):
                numbers = pd.to_numeric(column, dtype_backend="numpy_nullable")
                table[name] = column if column.str.match(r"0\d", na=False).any() else numbers
    if (name := read_stored_samples(table).path_field) is not None:
        paths = table[name].map(lambda each: os.path.join(path.parent, each), na_action="ignore")
        table[name] = paths if path.parent != Path() and os.path.isfile(paths.dropna().iloc[0]) else table[name]
    return table


def select_sample_columns(
    file: PredictionFile, label_name: str | None, id_field: FileField | None
) -> pd.DataFrame | None:
    """Keep the path, text, id and label. Scores are left out, because the data that `apply` corrects has none."""
    if not isinstance(cells := file.fields, pd.DataFrame):
        return None
    samples, path = read_stored_samples(cells, label_name), file.path
    names = {name: name for name in (samples.path_field, *samples.text_fields) if name is not None}
    names |= {label_name: "label"} if label_name is not None and label_name in cells else {}
    if id_field and id_field.name is not None and id_field.name in cells and id_field.path == path:
        names.setdefault(id_field.name, "index" if normalize_name(id_field.name) in _ROW_NUMBER_NAMES else "id")
    return convert_columns(cells[list(names)].rename(columns=names).reset_index(drop=True), path)
