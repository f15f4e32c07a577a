"""The part of a dataset item that a preview may show: the model's input, and no other field."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from PIL import Image

from cj_lightning.data.dataset_items import FieldKey, find_label_key, get_fields
from cj_lightning.data.field_names import ID_NAMES, INPUT_NAME, PREVIEW_NAMES, select_text_keys
from cj_lightning.data.label_values import as_array
from cj_lightning.reporting.review.images import is_image_array
from cj_lightning.utilities.exceptions import InputError

_METADATA_NAMES = (*ID_NAMES, "attention_mask", "token_type_ids", "special_tokens_mask")


@dataclass
class SampleContent:
    """A sample's label, if it can be identified, and its input grouped by type."""

    label: object = None
    image: Image.Image | np.ndarray | None = None
    texts: list[str] = field(default_factory=list)
    word_lists: list[list[str]] = field(default_factory=list)
    token_ids: list[int] | None = None
    array: np.ndarray | None = None  # the first one, such as a feature vector

    @classmethod
    def from_values(cls, values: list[object], label: object) -> Self:
        arrays = [value for value in values if isinstance(value, np.ndarray) and value.ndim]
        images: list[Image.Image | np.ndarray] = [value for value in values if isinstance(value, Image.Image)]
        integer_arrays = (array.squeeze() for array in arrays if array.dtype.kind == "i")
        return cls(
            label,
            image=next(iter(images + [array for array in arrays if is_image_array(array)]), None),
            texts=[value for value in values if isinstance(value, str)],
            word_lists=[array.tolist() for array in arrays if array.dtype.kind == "U" and array.ndim == 1],
            token_ids=next((array.tolist() for array in integer_arrays if array.ndim == 1), None),
            array=next(iter(arrays), None),
        )


def read_item(item: object) -> SampleContent:
    """Return the label and the model's input of a dataset item."""
    label, fields = None, _get_item_fields(item)
    with suppress(InputError):
        if len(fields) > 1:
            label = fields.pop(find_label_key(item), None)
    return SampleContent.from_values(_select_inputs(fields), label)


def read_preview_output(output: object, label: object) -> SampleContent:
    """Return all of what the user's `preview` function returned."""
    values = get_fields(output).values() if isinstance(output, tuple | Mapping) else [output]
    return SampleContent.from_values(list(map(_convert_value, values)), label)


def _get_item_fields(item: object) -> dict[FieldKey, object]:
    if isinstance(item, Image.Image | np.ndarray | torch.Tensor | str | os.PathLike):
        return {0: item}
    if isinstance(item, list) and len(set(map(type, item))) == 1 and isinstance(item[0], str | int | float):
        return {0: item}  # tokens or features, not fields
    return {key: value for key, value in get_fields(item).items() if key not in _METADATA_NAMES}


def _select_inputs(fields: Mapping[FieldKey, object]) -> list[object]:
    """Select by conventional names, else a tuple's first input, else the only candidate. If in doubt, select none."""
    values = {key: _convert_value(value) for key, value in fields.items() if value is not None}
    text_keys = [key for key, value in values.items() if _is_text(value)]
    other_keys = [key for key, value in values.items() if _is_non_text_input(value)]
    if all(isinstance(key, int) for key in values):
        keys = (other_keys or text_keys)[:1]
    else:
        keys = [key for key in other_keys if INPUT_NAME.fullmatch(str(key).lower())]
        keys = keys or (other_keys if len(other_keys) == 1 else [])
        has_other_input = any(not _is_token_ids(values[key]) for key in other_keys)
        keys = keys + select_text_keys(text_keys, has_other_input=has_other_input)
        keys = keys or [key for key in text_keys if len(values) == 1 or str(key).lower() in PREVIEW_NAMES][:1]
    inputs = [values[key] for key in keys]
    nested = [_select_inputs(_get_item_fields(each)) for each in inputs if isinstance(each, Mapping | tuple | list)]
    return [value for part in (inputs, *nested) for value in part]


def _convert_value(value: object) -> object:
    if isinstance(value, torch.Tensor | list) or (isinstance(value, tuple) and len(set(map(type, value))) == 1):
        with suppress(ValueError):  # NumPy's error for a ragged sequence
            return as_array(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _is_token_ids(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "i" and value.squeeze().ndim == 1


def _is_text(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, np.ndarray) and value.dtype.kind == "U")


def _is_non_text_input(value: object) -> bool:
    is_numeric_array = isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size > 1
    if isinstance(value, Mapping):  # such as a tokenizer's output, but not metadata
        return any(_is_non_text_input(_convert_value(each)) for each in value.values())
    return is_numeric_array or isinstance(value, Image.Image | tuple | list)
