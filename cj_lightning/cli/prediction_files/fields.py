"""A column or array of a prediction file, its lookup by name, and its conversion to text or numbers."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import override

import numpy as np
import pandas as pd

from cj_lightning.data.class_names import format_names
from cj_lightning.data.score_columns import parse_number_table
from cj_lightning.utilities.csv_format import normalize_name, unescape_cell
from cj_lightning.utilities.exceptions import InvalidFileError

_LIST_TEXT = re.compile(r"\s*\[[^\[\]]*\]\s*")
_LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,\[\]]+)""")


@dataclass(frozen=True)
class FileField:
    """One value per sample, and its source. A table's column is a Series indexed by row number."""

    values: pd.Series | np.ndarray
    path: Path
    name: str | None = None

    @override
    def __str__(self) -> str:
        return self.path.name if self.name is None else f"{self.path.name}[{self.name!r}]"

    @property
    def has_lists(self) -> bool:
        """Whether this is a column of lists."""
        if not isinstance(self.values, pd.Series) or self.values.dtype != object:
            return False
        return any(isinstance(cell, (list, np.ndarray)) for cell in self.values.dropna().head(1))

    def select(self, indices: np.ndarray) -> FileField:
        return replace(self, values=self.values.take(indices, axis=0))

    def parse_lists(self) -> FileField:
        """Return a column of lists if every cell is the text of one, as Python or NumPy prints it."""
        if not isinstance(self.values, pd.Series) or self.has_lists:
            return self
        cells = self.values.dropna()
        if not all(isinstance(cell, str) and _LIST_TEXT.fullmatch(cell) for cell in cells) or cells.empty:
            return self
        lists = cells.astype(object).map(lambda cell: ["".join(groups) for groups in _LIST_ITEM.findall(cell)])
        return replace(self, values=lists.reindex(self.values.index))

    def to_texts(self, *, allow_empty: bool = False) -> pd.Series:
        """Return the unescaped cells, indexed by row number."""
        if not isinstance(self.values, pd.Series):
            return pd.Series(self.values.ravel().astype(str), dtype=object)
        codes, unique_cells = pd.factorize(self.values)
        texts = np.array([*(unescape_cell(str(cell)) for cell in unique_cells), ""], object)  # missing: code -1
        if not allow_empty and (is_empty := (texts == "")[codes]).any():
            problem = f"{self.name or 'the id'} is empty. Fill it in, or delete the row."
            raise InvalidFileError(self.path, problem, row_number=self.values.index[is_empty.argmax()])
        return pd.Series(texts[codes], self.values.index, dtype=object)

    def to_array(self, sequence_ndim: int) -> np.ndarray | list[np.ndarray]:
        """Stack a column of lists. Cells with `sequence_ndim` axes may differ in length, and then form a list."""
        if not isinstance(self.values, pd.Series):
            return self.values
        try:
            cells = [np.asarray(cell) for cell in self.values]
            cells = [np.array(cell.tolist()) if cell.dtype == object else cell for cell in cells]  # nested, or text
        except ValueError:
            raise InvalidFileError(self, "the nested lists in a cell differ in length.") from None
        first_axis = int(cells[0].ndim == sequence_ndim)
        for row_number, cell in zip(self.values.index, cells, strict=True):
            if cell.ndim != cells[0].ndim or cell.shape[first_axis:] != cells[0].shape[first_axis:]:
                problem = f"the shape is {cell.shape}, but that of the first row is {cells[0].shape}."
                raise InvalidFileError(self, problem, row_number=row_number)
        return np.stack(cells) if len(set(map(len, cells))) == 1 else cells


def find_name(names: Sequence[str], candidates: Iterable[str]) -> str | None:
    """Return the entry of `names` that matches the first possible candidate: exactly, else after normalization."""
    return next((match for match in match_names(names, candidates) if match is not None), None)


def match_names(names: Sequence[str], candidates: Iterable[str]) -> list[str | None]:
    """Return the entry of `names`, if any, that matches each candidate."""
    exact_names, lookup = set(names), {normalize_name(name): name for name in reversed(names)}
    return [each if each in exact_names else lookup.get(normalize_name(each)) for each in candidates]


def require_names(names: Sequence[str], required_names: Sequence[str], location: object) -> list[str]:
    matches = match_names(names, required_names)
    if None in matches:
        missing_name = required_names[matches.index(None)]
        raise InvalidFileError(location, f"there is no {missing_name!r} among {format_names(names)}.")
    return [match for match in matches if match is not None]


def parse_matrix(table: pd.DataFrame, path: Path, empty_value: float | None = None) -> np.ndarray:
    matrix = parse_number_table(table)
    if empty_value is not None:
        matrix = np.where(table.isna(), empty_value, matrix)
    if np.isnan(matrix.min()):
        row_index, column_index = np.argwhere(np.isnan(matrix))[0]
        cell = table.iloc[row_index, column_index]
        problem = f"{table.columns[column_index]} is {'empty' if pd.isna(cell) else repr(cell)}, not a number."
        fix = "Correct or delete the row; if it is the last, the file may be truncated."
        raise InvalidFileError(path, f"{problem} {fix}", row_number=table.index[row_index])
    return matrix
