"""The sample ids of saved predictions."""

from contextlib import suppress

import numpy as np
import pandas as pd

from cj_lightning.cli.prediction_files.fields import FileField
from cj_lightning.utilities.csv_format import parse_integer
from cj_lightning.utilities.exceptions import InvalidFileError


def parse_ids(field: FileField) -> np.ndarray:
    """Return integers if every id is one, else text."""
    with suppress(ValueError, OverflowError, TypeError):  # vectorized, for the common case
        cells = pd.Series(field.values)
        integers = cells.astype(np.int64)
        if cells.dtype.kind == "i" or list(map(str, integers.tolist())) == cells.tolist():
            return integers.to_numpy()
    texts = field.to_texts()
    are_integers = all(value is not None and abs(value) < 2**63 for value in map(parse_integer, texts))
    return (texts.map(parse_integer).astype(np.int64) if are_integers else texts).to_numpy()


def check_same_ids(field: FileField, other: FileField) -> None:
    if len(indices := np.flatnonzero(parse_ids(field).astype(str) != parse_ids(other).astype(str))):
        texts, index = field.to_texts(), indices[0]
        problem = f"the id is {texts.iloc[index]!r}, but {other.path} has {other.to_texts().iloc[index]!r} in that row."
        raise InvalidFileError(field.path, f"{problem} Sort both files by id.", row_number=texts.index[index])
