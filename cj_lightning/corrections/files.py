"""Reading the decisions in a file."""

import json
import os
import posixpath
from collections.abc import Sequence
from contextlib import suppress

import pandas as pd

from cj_lightning.corrections import label_studio
from cj_lightning.corrections.decisions import DecisionRow, ReviewDecision
from cj_lightning.corrections.file_search import find_decision_files
from cj_lightning.corrections.row_parser import has_class_name, iterate_class_pairs, parse_decisions
from cj_lightning.data.class_names import format_names
from cj_lightning.utilities import filesystem
from cj_lightning.utilities.csv_format import normalize_name, parse_integer, unescape_cell
from cj_lightning.utilities.exceptions import InvalidFileError, warn
from cj_lightning.utilities.filesystem import PathLike
from cj_lightning.utilities.table_readers import TABLE_READERS, TableSchema, check_unique_columns, read_csv, read_table

SUMMARY_FILE_NAME = "summary.json"
_SCHEMA = TableSchema(
    description="the columns id and label",
    is_header=lambda names: (
        label_studio.is_export_header(names) or ("id" in names and ("label" in names or "label_name" in names))
    ),
    is_text_column=lambda _: True,
    is_strict=True,
)


def read_decisions(path: PathLike, class_names: Sequence[str] | None) -> list[ReviewDecision]:
    """Read a file or a directory. Without `class_names`, use those of a report with the same classes beside a file."""
    decisions, row_count = [], 0
    for file in find_decision_files(path):
        rows = _read_rows(file)
        decisions += parse_decisions(rows, _find_report_classes(file, rows) if class_names is None else class_names)
        row_count += len(rows)
    if row_count and not decisions:
        warn(f"{path} has no decisions: its label column is empty in every row.")
    return decisions


def convert_decisions(table: pd.DataFrame) -> list[ReviewDecision]:
    """Return the decisions of `Corrections.table`, or of some of its rows."""
    return parse_decisions(_convert_table(table.drop(columns="action"), "the table"), None)


def read_replaced_decisions(path: PathLike) -> list[ReviewDecision]:
    """Return the decisions of the CSV file that is about to be written, or raise if anything else would be lost."""
    suffix = filesystem.get_suffix(path)
    if filesystem.is_compressed(path) or suffix == ".json" or TABLE_READERS.get(suffix, read_csv) is not read_csv:
        raise InvalidFileError(path, "corrections are saved as uncompressed CSV. Save to a path that ends in .csv.")
    if not filesystem.exists(path):
        return []
    rows = _read_rows(path)
    decisions = parse_decisions(rows, None)
    if len(decisions) < len(rows) or any("suggested_label" in row.cells for row in rows):
        problem = "this is a list of suspects or has undecided rows, which would be lost."
        raise InvalidFileError(path, f"{problem} Save to another path.")
    return decisions


def _find_report_classes(path: PathLike, rows: list[DecisionRow]) -> list[str] | None:
    """The report has the same classes if most of the file's pairs of index and name are among them."""
    names: list[str] = []
    with suppress(OSError, ValueError, LookupError, TypeError):  # there is no report, or the file is not a summary
        summary = filesystem.read_bytes(filesystem.join(posixpath.dirname(os.fspath(path)), SUMMARY_FILE_NAME))
        names = list(map(str, json.loads(summary)["class_names"]))
    pairs = [(index, name or str(index)) for row in rows for index, name in iterate_class_pairs(row.cells)]
    report_pairs = set(enumerate(names))
    if not names or 2 * sum(pair in report_pairs for pair in pairs) < max(len(pairs), 1):
        return None
    # A report without class names leaves it to the dataset to define the names that a reviewer wrote.
    is_unnamed = names == list(map(str, range(len(names))))
    return None if is_unnamed and any(map(has_class_name, rows)) else names


def _read_rows(path: PathLike) -> list[DecisionRow]:
    if filesystem.get_suffix(path) == ".json":
        return label_studio.read_json_export(path)
    return _convert_table(read_table(path, _SCHEMA), path)


def _convert_table(table: pd.DataFrame, path: PathLike) -> list[DecisionRow]:
    names = [normalize_name(name) for name in table]
    check_unique_columns(names, path)
    if not _SCHEMA.is_header(names):
        raise InvalidFileError(path, f"expected {_SCHEMA.description}; got {format_names(names)}.")
    table = table.astype(str).fillna("").set_axis(names, axis=1)
    if "id" in names and None not in (integer_ids := [parse_integer(text.strip()) for text in table["id"]]):
        table["id"] = list(map(str, integer_ids))  # pandas writes 12.0 for 12 in a column with gaps
    rows = []
    for row_number, texts in zip(table.index, table.to_numpy().tolist(), strict=True):
        location, cells = f"{path}, row {row_number}", dict(zip(names, texts, strict=True))
        if label_studio.is_export_header(names):
            rows.append(label_studio.convert_annotation(location, cells))
        elif "".join(texts).strip():
            rows.append(DecisionRow(location, {name: unescape_cell(text) for name, text in cells.items() if name}))
    return rows
