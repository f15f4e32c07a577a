"""Opening a prediction file as arrays or columns. Nothing is unpickled."""

import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from cj_lightning.cli.prediction_files.fields import FileField, find_name, require_names
from cj_lightning.data.field_names import (
    FALLBACK_LABEL_NAMES,
    FILE_LABEL_NAMES,
    FILE_SCORE_NAMES,
    ID_NAMES,
    INDEX_NAMES,
    PREVIEW_NAMES,
)
from cj_lightning.utilities.csv_format import normalize_name
from cj_lightning.utilities.exceptions import InvalidFileError
from cj_lightning.utilities.filesystem import PathLike, get_suffix, open_text
from cj_lightning.utilities.table_readers import TABLE_READERS, TableSchema, read_table


@dataclass(frozen=True)
class LoadOptions:
    """Names of columns or arrays; None selects a conventional name. `ids` and `previews` may also be paths."""

    scores: str | None = None
    label: str | None = None
    ids: str | None = None
    previews: str | None = None
    class_names: list[str] | None = None
    ignore_index: int | None = None
    is_multilabel: bool = False
    has_features: bool = False  # instead of scores

    def create_label_schema(self) -> TableSchema:
        """Describe a table that contains the labels."""
        label_names = FILE_LABEL_NAMES + FALLBACK_LABEL_NAMES if self.label is None else (normalize_name(self.label),)
        return TableSchema(
            description=f"a column {self.label or 'label'} (--label selects another)",
            is_header=lambda names: any(name in label_names or name.startswith("label_") for name in names),
            is_text_column=self._is_text_column,
        )

    def create_score_schema(self) -> TableSchema:
        """Describe a table whose labels are in another file."""
        return TableSchema("column names", _is_score_header, self._is_text_column)

    def _is_text_column(self, name: str) -> bool:
        selected_names = [normalize_name(each) for each in (self.label, self.ids, self.previews) if each]
        return name in (*FILE_LABEL_NAMES, *FALLBACK_LABEL_NAMES, *ID_NAMES, *PREVIEW_NAMES, *selected_names)


def _is_score_header(cells: list[str]) -> bool:
    names = [cell for cell in cells if cell and not re.fullmatch(r"-?[0-9]*[.,][0-9]+(e.*)?", cell)]
    return len(names) > 1 or any(name in FILE_SCORE_NAMES for name in names)


@dataclass(frozen=True)
class PredictionFile:
    """Named columns or arrays, or the one unnamed field of a .npy or .txt file."""

    path: Path
    fields: pd.DataFrame | Mapping[str, np.ndarray] = field(default_factory=dict)
    unnamed_field: FileField | None = None

    def find_field(self, defaults: Sequence[str], selected_name: str | None = None) -> FileField | None:
        names = list(self.fields)
        name = (
            find_name(names, defaults) if selected_name is None else require_names(names, [selected_name], self.path)[0]
        )
        if name is None:
            return None
        with _convert_numpy_errors(self.path):  # an archive loads its arrays on access
            values = self.fields[name]
        if not isinstance(values, pd.Series):
            return FileField(np.atleast_1d(values), self.path, name)
        # The index of concatenated tables has duplicates, and identifies nothing.
        return (
            FileField(values, self.path, name) if normalize_name(name) not in INDEX_NAMES or values.is_unique else None
        )


def open_prediction_file(path: Path, schema: TableSchema) -> PredictionFile:
    suffix = get_suffix(path)
    if suffix in (".npy", ".npz"):
        with _convert_numpy_errors(path):
            content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            return PredictionFile(path, unnamed_field=FileField(np.atleast_1d(content), path))
        return PredictionFile(path, content)
    if suffix not in (".txt", *TABLE_READERS):
        fix = "Pickles, such as .pt files, are never opened; save a tensor with numpy.save."
        raise InvalidFileError(path, f"expected one of {', '.join(['.npy', '.npz', *TABLE_READERS])}. {fix}")
    if suffix == ".txt":
        if not (lines := read_lines(path)):
            raise InvalidFileError(path, "the file is empty.")
        return PredictionFile(path, unnamed_field=FileField(pd.Series(lines, range(1, len(lines) + 1), object), path))
    if (table := read_table(path, schema)).empty:
        raise InvalidFileError(path, "the table has no rows below its header.")
    return PredictionFile(path, table)


def read_lines(path: PathLike) -> list[str]:
    with open_text(path) as file:
        return [line.strip() for line in file if line.strip()]


@contextmanager
def _convert_numpy_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InvalidFileError(path, f"the file is truncated or corrupt ({error}). Copy or save it again.") from None
    except ValueError:  # NumPy uses one type for both causes, and its message advises unpickling
        problem = "the file is truncated, or contains Python objects, which are never unpickled."
        raise InvalidFileError(path, f"{problem} Save it again as plain arrays, text with .astype(str).") from None
