"""The text of CSV cells that pass through spreadsheets, and the CSV writer."""

import re
import unicodedata
from numbers import Number

import numpy as np
import pandas as pd

# Text that a spreadsheet would evaluate as a formula or convert to a number or date, or that reading would trim.
_NEEDS_ESCAPE = re.compile(r"'*(?!(?:0|-?[1-9][0-9]{0,14})\Z)(?:[=+\-@\s]|.*\s\Z|[0-9.][0-9.,:/ eE+\-%]*\Z)", re.DOTALL)
_SPREADSHEET_INTEGER_LIMIT = 10**15
# `to_csv` quotes a cell that contains any character of the line terminator. This one adds the semicolon and the tab,
# at which some spreadsheets split. Its lone surrogate cannot occur in valid text.
_TEMPORARY_TERMINATOR = "\ud800;\t\r\n"


def escape_cell(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate or convert."""
    return f"'{text}" if _NEEDS_ESCAPE.match(text) else text


def unescape_cell(cell: str) -> str:
    """Invert `escape_cell`, and strip a cell that is not escaped."""
    cell = cell.lstrip()
    return cell[1:] if cell.startswith("'") and _NEEDS_ESCAPE.match(cell[1:]) else cell.rstrip()


def normalize_name(text: str) -> str:
    """Return a comparison key that ignores letter case, character width and spacing."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", text).casefold().strip())


def parse_integer(text: str) -> int | None:
    """Return the integer in a cell, or None if ambiguous: 007 is text, 1.000 may be 1000, and 1.2E+15 lost digits.

    >>> [parse_integer(text) for text in ("12", "12.0", "1.200e+01", "007", "1.000", "1.2E+15")]
    [12, 12, 12, None, None, None]
    """
    if match := re.fullmatch(r"(?!-?[1-9][0-9]{0,2}[.,]000\Z)(0|-?[1-9][0-9]{0,18})(?:[.,]0+)?", text):
        return int(match[1])
    if match := re.fullmatch(r"(-?[0-9])\.?([0-9]*)[eE]\+([01][0-9])", text):  # the format of numpy.savetxt
        leading_digit, decimals, exponent = match[1], match[2], int(match[3])
        if len(decimals) >= exponent and not decimals[exponent:].strip("0"):
            return int(leading_digit + decimals[:exponent])
    return None


def parse_numbers(column: pd.Series) -> pd.Series:
    """Return floats, and NaN for non-numeric cells. A score has no thousands separator: a comma is a decimal mark.

    >>> parse_numbers(pd.Series(["0,5", "25%", "cat"])).tolist()
    [0.5, 0.25, nan]
    """
    if pd.api.types.is_numeric_dtype(column):
        return column if column.dtype in (np.float16, np.float32) else column.astype(float)
    if column.dtype == object:  # the cells may also be lists or bytes
        column = column.map(lambda cell: cell if isinstance(cell, (str, Number)) else None)
    texts = column.astype(str).str.normalize("NFKC").str.replace(",", ".").str.replace("−", "-").str.strip(" '\t")
    numbers = pd.to_numeric(texts.str.removesuffix("%"), errors="coerce").astype(float)
    return numbers.mask(texts.str.endswith("%"), numbers / 100)


def encode_csv(table: pd.DataFrame, significant_digits: int = 6) -> bytes:
    """Return UTF-8 CSV with escaped cells. Non-ASCII output has a byte-order mark, which Excel requires."""
    escaped = pd.DataFrame({escape_cell(name): _escape_column(column) for name, column in table.items()})
    text = escaped.to_csv(index=False, float_format=f"%.{significant_digits}g", lineterminator=_TEMPORARY_TERMINATOR)
    text = text.replace(_TEMPORARY_TERMINATOR, "\n")
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")


def _escape_column(column: pd.Series) -> pd.Series:
    kind = column.dtype.kind
    if kind == "f" or (kind in "iu" and (column.abs() < _SPREADSHEET_INTEGER_LIMIT).all()):
        return column
    codes, unique_values = pd.factorize(column)
    cells = np.array([*(escape_cell(str(value)) for value in unique_values.tolist()), ""], object)
    return pd.Series(cells[codes], column.index, dtype=object)  # a missing value has code -1
