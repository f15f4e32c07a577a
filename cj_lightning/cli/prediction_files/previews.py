"""Previews from a column or array of saved predictions: texts, pixel arrays, or paths of image files."""

import numpy as np
import pandas as pd

from cj_lightning.cli.prediction_files.fields import FileField
from cj_lightning.data.field_names import TEXT_NAME
from cj_lightning.reporting.review.images import is_image_path, read_image
from cj_lightning.reporting.review.previews import PreviewFunction
from cj_lightning.utilities.csv_format import normalize_name
from cj_lightning.utilities.exceptions import InputError

_INSPECTED_CELL_COUNT = 100


def create_preview_loader(field: FileField, ids: np.ndarray | None, *, is_requested: bool) -> PreviewFunction:
    """Return a function of an id. Images outside the file's directory are read only if the user named `field`."""
    values, directory = np.asarray(field.values), field.path.parent.resolve()
    indices_by_id = pd.Series(range(len(values)), ids).groupby(level=0, sort=False).first()
    has_paths = _is_path_column(field, values)

    def load_preview(sample_id: object) -> object:
        value = values[indices_by_id.at[sample_id]]
        if isinstance(value, np.ndarray | list):
            return np.asarray(value, str) if np.asarray(value).dtype.kind in "OS" else value
        text = "" if pd.isna(value) else str(value)
        if not has_paths or not is_image_path(text):
            return text
        path = (directory / text).resolve()
        if not is_requested and not path.is_relative_to(directory):
            raise InputError(f"{text} is outside {directory}. To embed such images, pass --previews {field.name}.")
        return read_image(path)

    return load_preview


def _is_path_column(field: FileField, values: np.ndarray) -> bool:
    """The whole column decides, so that one cell of a text column cannot embed a file."""
    if TEXT_NAME.fullmatch(normalize_name(field.name or "")):
        return False
    cells = values[:: max(1, len(values) // _INSPECTED_CELL_COUNT)]
    texts = [cell for cell in cells if isinstance(cell, str) and cell]
    return sum(map(is_image_path, texts)) > len(texts) / 2
