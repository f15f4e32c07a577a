"""Table files to DataFrames, for corrections and predictions. To add a file format, extend `TABLE_READERS`."""

import csv
import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TextIO

import pandas as pd
from tqdm import tqdm
lazy from pyarrow import parquet

from cj_lightning.utilities import filesystem
from cj_lightning.utilities.csv_format import normalize_name, unescape_cell
from cj_lightning.utilities.exceptions import InvalidFileError
from cj_lightning.utilities.filesystem import PathLike
from cj_lightning.utilities.table_rows import drop_non_records

PROGRESS_BAR_OPTIONS = {"delay": 1, "leave": False, "disable": None}  # only slow steps, only on a terminal
_MAX_HEADER_LINE = 20
_MAX_CELL_LENGTH = 1 << 26
_PARQUET_BLOCK_SIZE = 1 << 20  # cells
_PARQUET_BATCH_SIZE = 4096  # rows
_PARQUET_BUFFER_SIZE = 1 << 16  # bytes per column


@dataclass(frozen=True)
class TableSchema:
    """What a text format must know about a table. Both predicates receive normalized column names."""

    description: str  # of the expected header, for error messages
    is_header: Callable[[list[str]], bool]
    is_text_column: Callable[[str], bool]  # read verbatim, so that 007 and NA stay text
    is_strict: bool = False  # validate every row, because a truncated one would read as valid


class _CsvHeader(NamedTuple):
    names: list[str]
    separator: str
    row_number: int


def read_table(path: PathLike, schema: TableSchema) -> pd.DataFrame:
    """Return the records, indexed by the row numbers that a spreadsheet shows. The default format is CSV."""
    return TABLE_READERS.get(filesystem.get_suffix(path), read_csv)(path, schema)


def check_unique_columns(names: Iterable[str], path: PathLike) -> None:
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise InvalidFileError(path, f"two columns are named {name!r}. Remove or rename one.")


def read_csv(path: PathLike, schema: TableSchema) -> pd.DataFrame:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_LENGTH))
    with filesystem.open_text(path) as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # the caller reports the non-numeric cell
        warnings.simplefilter("error", pd.errors.ParserWarning)  # surplus cells in the first row
        header = read_header(file, path, schema)
        check_unique_columns(header.names, path)
        table = _read_body(file, path, header, schema)
    table.index += header.row_number + 1
    return drop_non_records(_name_columns(table, header.names))


def read_header(file: TextIO, path: PathLike, schema: TableSchema) -> _CsvHeader:
    """Consume lines up to the first that `schema` accepts. `csv.Sniffer` cannot skip title lines."""
    first_line = ""
    for row_number, line in enumerate(itertools.islice(iter(file.readline, ""), _MAX_HEADER_LINE), 1):
        first_line = first_line or line.strip()
        splits = {each: next(csv.reader([line], delimiter=each, skipinitialspace=True)) for each in ",;\t|"}
        for separator, cells in sorted(splits.items(), key=lambda split: -len(split[1])):
            names = [unescape_cell(cell) for cell in cells]
            if schema.is_header([normalize_name(name) for name in names]):
                return _CsvHeader(names, separator, row_number)
    content = f"It begins with {first_line[:120]!r}." if first_line else "It is empty."
    raise InvalidFileError(path, f"no header row with {schema.description}. {content}")


def _read_body(file: TextIO, path: PathLike, header: _CsvHeader, schema: TableSchema) -> pd.DataFrame:
    parse = partial(
        pd.read_csv,
        sep=header.separator,
        dtype={index: object for index, name in enumerate(header.names) if schema.is_text_column(normalize_name(name))},
        index_col=False,
        keep_default_na=False,
        na_values=[""],
        skipinitialspace=True,
        skip_blank_lines=False,
    )
    body_offset, column_count = file.tell(), len(header.names)
    if not schema.is_strict:  # validation takes as long as parsing, so it runs only to locate an error
        progress = tqdm.wrapattr(file, "read", filesystem.get_size(path), desc="Reading", **PROGRESS_BAR_OPTIONS)
        with progress as tracked_file, suppress(pd.errors.ParserError, pd.errors.ParserWarning):
            table = parse(tracked_file, names=range(column_count + 1))
            if table[column_count].isna().all():
                return table
        file.seek(body_offset)
    max_cell_count = _validate_rows(file, path, header)
    file.seek(body_offset)
    return parse(file, names=range(max_cell_count))


def _validate_rows(file: TextIO, path: PathLike, header: _CsvHeader) -> int:
    """Return the length of the longest row. pandas pads short rows, and does not report row numbers."""
    required_count = max(count for count, name in enumerate(header.names, 1) if name)
    row_number, max_cell_count = header.row_number, len(header.names)
    reader = csv.reader(file, delimiter=header.separator, skipinitialspace=True, strict=True)
    try:
        for row_number, cells in enumerate(reader, header.row_number + 1):
            max_cell_count = max(max_cell_count, len(cells))
            if "".join(cells if len(cells) < required_count else cells[len(header.names) :]).strip():
                problem = f"{len(cells)} cells under {required_count} columns, starting with {cells[0][:40]!r}."
                cause = "The file is truncated, a separator is missing, or a cell that contains one is not quoted."
                raise InvalidFileError(path, f"{problem} {cause}", row_number=row_number)
    except csv.Error as error:
        problem = f"{error}. The file is truncated, or a quote is not closed."
        raise InvalidFileError(path, problem, row_number=row_number + 1) from None
    return max_cell_count


def _name_columns(table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Drop the columns without a name, except a first one with values: it is the index that pandas writes."""
    indices = [index for index, name in enumerate(names) if name or (index == 0 and table.iloc[:, 0].notna().any())]
    return table.iloc[:, indices].set_axis([names[index] for index in indices], axis=1)


def _read_workbook(path: PathLike, schema: TableSchema) -> pd.DataFrame:
    with filesystem.open_binary(path) as file, _convert_parser_errors(path, "xlsx"):
        sheets = pd.read_excel(
            file, sheet_name=None, header=None, dtype=object, keep_default_na=False, na_values=[""], engine="openpyxl"
        )
    tables = {}
    for sheet_name, sheet in sheets.items():
        for index, cells in enumerate(sheet.head(_MAX_HEADER_LINE).astype(str).fillna("").to_numpy()):
            names = [unescape_cell(cell) for cell in cells]
            if schema.is_header([normalize_name(name) for name in names]):
                check_unique_columns(names, path)
                tables[sheet_name] = _name_columns(sheet.set_axis(sheet.index + 1).iloc[index + 1 :], names)
                break
    if not tables:
        raise InvalidFileError(path, f"no sheet has a header row with {schema.description}.")
    if len(tables) > 1:
        raise InvalidFileError(path, f"the sheets {list(tables)} each have a table. Save each as a file of its own.")
    return drop_non_records(*tables.values()).infer_objects()


def _read_json_lines(path: PathLike, schema: TableSchema) -> pd.DataFrame:
    with filesystem.open_text(path) as file, _convert_parser_errors(path, "JSON Lines"):
        table = pd.read_json(file, lines=True, dtype=False, convert_axes=False, convert_dates=False, precise_float=True)
    return table.rename(columns=str).set_axis(range(1, len(table) + 1))


def _read_parquet(path: PathLike, schema: TableSchema) -> pd.DataFrame:
    """Read a block of columns at a time: Arrow's buffers for a whole table take several times its size."""
    with filesystem.open_binary(path) as file, _convert_parser_errors(path, "Parquet"):
        parquet_file = parquet.ParquetFile(file, pre_buffer=False, buffer_size=_PARQUET_BUFFER_SIZE)
        index_table = parquet_file.read([], use_pandas_metadata=True)
        names = [name for name in parquet_file.schema_arrow.names if name not in index_table.column_names]
        check_unique_columns(names, path)
        block_width = 1 + _PARQUET_BLOCK_SIZE // max(parquet_file.metadata.num_rows, _PARQUET_BATCH_SIZE)
        blocks = []
        for block_names in itertools.batched(names, block_width, strict=False):
            batches = parquet_file.iter_batches(_PARQUET_BATCH_SIZE, columns=block_names, use_threads=False)
            parts = [batch.replace_schema_metadata().to_pandas(integer_object_nulls=True) for batch in batches]
            blocks.append(pd.concat(parts or [pd.DataFrame(columns=block_names)], ignore_index=True))
        table, index = pd.concat(blocks, axis=1), index_table.to_pandas().index
    if index.name is not None or not index.equals(pd.RangeIndex(len(index))):
        table = pd.concat([table, pd.Series(index.to_flat_index(), name=str(index.name or ""))], axis=1)
    return table.set_axis(range(1, len(table) + 1))


@contextmanager
def _convert_parser_errors(path: PathLike, format_name: str) -> Iterator[None]:
    try:
        yield
    except InvalidFileError:
        raise
    except ImportError:
        fix = f"pip install 'cj-lightning[{format_name.lower()}]'"
        raise InvalidFileError(path, f"reading {format_name} requires an optional dependency: {fix}.") from None
    except (ValueError, KeyError, TypeError, SyntaxError) as error:
        problem = f"the file is truncated, corrupt or not {format_name} ({error})."
        raise InvalidFileError(path, f"{problem} Copy or save it again.") from None


TABLE_READERS = {
    ".csv": read_csv,
    ".tsv": read_csv,
    ".xlsx": _read_workbook,
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".parquet": _read_parquet,
}
