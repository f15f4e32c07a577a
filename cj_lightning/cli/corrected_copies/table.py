"""A table with a row per sample. The copy has the source's format, and its other rows and cells are unchanged."""

import csv
import io
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TextIO

import fsspec
import pandas as pd

from cj_lightning.cli.corrected_copies.output import PlannedCopy
from cj_lightning.cli.prediction_files.labels import find_label_field
from cj_lightning.cli.prediction_files.readers import LoadOptions, PredictionFile
from cj_lightning.cli.prediction_files.sample_columns import convert_columns
from cj_lightning.corrections.applying import ApplyOptions, correct_table
from cj_lightning.corrections.merging import DecisionChain
from cj_lightning.utilities import filesystem
from cj_lightning.utilities.exceptions import Argument, InvalidFileError
from cj_lightning.utilities.table_readers import TABLE_READERS, TableSchema, read_header, read_table

type _Edits = dict[int, dict[str, object] | None]  # by row number: the new cells by column, or None to drop the row


def plan_table_copy(
    path: Path, output: Path, chains: Sequence[DecisionChain], options: ApplyOptions, label_name: str | None
) -> PlannedCopy:
    if (suffix := filesystem.get_suffix(path)) not in TABLE_READERS:
        raise InvalidFileError(path, f"expected a directory, or one of {', '.join(TABLE_READERS)}.")
    if filesystem.get_suffix(output) != suffix:
        raise InvalidFileError(output, Argument("output"), f" must end in {suffix}, like {path.name}.")
    label_schema = LoadOptions(label=label_name).create_label_schema()
    schema = TableSchema(label_schema.description, label_schema.is_header, lambda _: True, is_strict=True)
    cells = read_table(path, schema)
    label_field = find_label_field(PredictionFile(path, cells), label_name)
    table = convert_columns(cells, path).reset_index(drop=True)
    corrected, skipped_count = correct_table(
        table, chains, options._replace(label_key=label_field.name if label_field else None)
    )

    edits: _Edits = dict.fromkeys(cells.index.delete(corrected.index).tolist())
    dropped_count, changes = len(edits), []
    for name in (name for name in table if not corrected[name].equals(table[name][corrected.index])):
        old_texts = table[name].astype(str).fillna("")
        for index in corrected.index[corrected[name].astype(str).fillna("") != old_texts[corrected.index]]:
            value = corrected[name][index]
            row_edits = edits[cells.index[index]] = edits.get(cells.index[index]) or {}
            row_edits[name] = value.tolist() if hasattr(value, "tolist") else value
            changes.append((old_texts[index], str(value)))
    writers: dict[str, Callable[[Path], None]] = {
        ".parquet": partial(_write_parquet, path, corrected, edits),
        ".xlsx": partial(_write_workbook, cells, edits),
        ".jsonl": partial(_write_text, path, partial(_edit_json_lines, edits)),
        ".ndjson": partial(_write_text, path, partial(_edit_json_lines, edits)),
    }
    write = writers.get(suffix, partial(_write_text, path, partial(_edit_csv, edits, path, schema)))
    return PlannedCopy(len(table), changes, dropped_count, skipped_count, write)


def _write_text(path: Path, edit_lines: Callable[[TextIO], Iterator[str]], output: Path) -> None:
    with filesystem.open_binary(path) as binary_file:
        has_byte_order_mark = binary_file.read(3) == "".encode("utf-8-sig")
    with filesystem.open_text(path) as file:
        encoding = file.encoding if has_byte_order_mark else file.encoding.removesuffix("-sig")
        with fsspec.open(output, "wt", compression="infer", encoding=encoding, newline="") as output_file:
            output_file.writelines(edit_lines(file))


def _edit_csv(edits: _Edits, path: Path, schema: TableSchema, file: TextIO) -> Iterator[str]:
    header = read_header(file, path, schema)
    file.seek(0)
    yield from itertools.islice(file, header.row_number)
    lines, parsed_lines = itertools.tee(file)
    reader, line_count = csv.reader(parsed_lines, delimiter=header.separator, skipinitialspace=True), 0
    for row_number, cells in enumerate(reader, header.row_number + 1):
        text, line_count = "".join(itertools.islice(lines, reader.line_num - line_count)), reader.line_num
        if row_number not in edits:
            yield text
        elif (row_edits := edits[row_number]) is not None:
            row = [row_edits.get(name, cell) for name, cell in itertools.zip_longest(header.names[: len(cells)], cells)]
            csv.writer(buffer := io.StringIO(), delimiter=header.separator).writerow(row)
            yield buffer.getvalue().removesuffix("\r\n") + text[len(text.rstrip("\r\n")) :]


def _edit_json_lines(edits: _Edits, file: TextIO) -> Iterator[str]:
    for row_number, line in enumerate(filter(str.strip, file), 1):
        if row_number not in edits:
            yield line
        elif (row_edits := edits[row_number]) is not None:
            record = json.loads(line)
            record |= {
                name: str(value) if isinstance(record[name], str) else value for name, value in row_edits.items()
            }
            yield json.dumps(record, ensure_ascii=line.isascii()) + "\n"


def _write_parquet(path: Path, corrected: pd.DataFrame, edits: _Edits, output: Path) -> None:
    """Read the file again, with its index and dtypes."""
    original = pd.read_parquet(path)
    table = original.iloc[corrected.index]
    for name in {name for row_edits in edits.values() for name in row_edits or ()}:
        dtype = corrected[name].dtype if isinstance(table[name].dtype, pd.CategoricalDtype) else table[name].dtype
        table[name] = corrected[name].astype(dtype).array
    table.to_parquet(
        output, index=False if original.index.equals(pd.RangeIndex(len(original))) and not original.index.name else None
    )


def _write_workbook(cells: pd.DataFrame, edits: _Edits, output: Path) -> None:
    """Write only the table's values. A text that starts with = stays text."""
    table = cells.astype(object).drop([number for number, row_edits in edits.items() if row_edits is None])
    for row_number, row_edits in edits.items():
        for name, value in (row_edits or {}).items():
            table.loc[row_number, name] = value
    with pd.ExcelWriter(output, engine="openpyxl") as writer:
        table.to_excel(writer, index=False)
        for cell in itertools.chain.from_iterable(writer.book.active):
            cell.data_type = "s" if cell.data_type == "f" else cell.data_type
