"""Rows of a table that are not records: blank rows, repeated headers and totals."""

import numpy as np
import pandas as pd

from cj_lightning.utilities.csv_format import parse_numbers

_TOTAL_CAPTION = r"(?i)\s*(grand |sub)?(totals?|totale|sum|summe|gesamt|mean|average|avg|count|合計|合计|итого)\W*"
_TOTAL_TOLERANCE = 0.01  # relative; a spreadsheet saves the digits that it shows


def drop_non_records(table: pd.DataFrame) -> pd.DataFrame:
    """Drop blank rows, the headers of concatenated files, and totals that are captioned in the first column.

    >>> drop_non_records(pd.DataFrame({"id": ["a", None, "id", "b", "Total"], "n": [1, None, "n", 2, 3]})).id.tolist()
    ['a', 'b']
    """
    table = table.dropna(how="all")
    if pd.api.types.is_numeric_dtype(table.iloc[:, 0]):
        return table
    texts = table.iloc[:, 0].astype(str).fillna("")
    is_header = (table[texts == table.columns[0]].astype(str).fillna("") == table.columns).all(axis=1)
    table, texts = (each.drop(is_header.index[is_header]) for each in (table, texts))
    has_caption = texts.str.fullmatch(_TOTAL_CAPTION)
    return table.drop(_find_totals(table[has_caption], table[~has_caption])) if has_caption.any() else table


def _find_totals(rows: pd.DataFrame, records: pd.DataFrame) -> pd.Index:
    """A caption could also be an id, class or text, unless it is among numbers or its row aggregates `records`."""
    if len(records) and parse_numbers(records.iloc[:, 0].dropna()).notna().all():
        return rows.index
    is_total = np.ones(len(rows), bool)
    for index in range(1, rows.shape[1]):
        cells, column = rows.iloc[:, index], records.iloc[:, index]
        aggregates = [*parse_numbers(column).agg(["sum", "mean"]), column.count()]
        matches = np.isclose(parse_numbers(cells).to_numpy()[:, None], aggregates, _TOTAL_TOLERANCE)
        is_total &= matches.any(1) | cells.isna().to_numpy()
    return rows.index[is_total]
