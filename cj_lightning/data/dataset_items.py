"""Field access for dataset items and batches of any container type, and dataset metadata."""

import copy
import dataclasses
from collections.abc import Container, Mapping, MutableMapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor

from cj_lightning.data.field_names import LABEL_NAMES
from cj_lightning.data.label_values import is_soft_label
from cj_lightning.utilities.exceptions import AmbiguousInputError, InputError

FieldKey = int | str

# A "mask" next to a "label" is an attention mask; without one it is a segmentation target.
_MASK_NAMES = ("mask", "masks", "segmentation")


def get_fields(item: object) -> dict[FieldKey, Any]:
    """Return the fields of a mapping, named tuple, sequence, dataclass or plain object, by key."""
    if isinstance(item, Mapping):
        return dict(item)
    if hasattr(item, "_asdict"):
        return dict(item._asdict())
    if isinstance(item, (tuple, list)):
        return dict(enumerate(item))
    if dataclasses.is_dataclass(item):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    if isinstance(item, Tensor):
        return {}
    return {name: value for name, value in getattr(item, "__dict__", {}).items() if not name.startswith("_")}


def get_field(item: Any, key: FieldKey) -> Any:
    """Return the field at an index, mapping key or attribute name."""
    try:
        return item[key] if isinstance(key, int) or isinstance(item, Mapping) else getattr(item, key)
    except LookupError, AttributeError, TypeError:
        raise InputError(f"The {type(item).__name__} has no field {key!r}; it has {list(get_fields(item))}.") from None


def replace_field(item: Any, key: FieldKey, value: object) -> Any:
    """Return a copy of `item` with one field replaced. A read-only mapping becomes a dict."""
    if hasattr(item, "_replace"):
        return item._replace(**{item._fields[key] if isinstance(key, int) else key: value})
    if isinstance(item, (tuple, list)):
        values = list(item)
        values[int(key)] = value
        return type(item)(values)
    if isinstance(item, Mapping) and not isinstance(item, MutableMapping):
        return {**item, key: value}
    duplicate = copy.copy(item)
    if isinstance(duplicate, MutableMapping):
        duplicate[key] = value
    else:
        object.__setattr__(duplicate, str(key), value)  # also for frozen dataclasses
    return duplicate


def find_named_keys(fields: Mapping[FieldKey, object], names: Sequence[str]) -> list[FieldKey]:
    """Return the keys of `fields` that are in `names`, case-insensitively, and whose value is not None."""
    return [key for key, value in fields.items() if str(key).lower() in names and value is not None]


def find_label_key(item: object, key: FieldKey | None = None) -> FieldKey:
    """Return `key` if it is given and exists, else the only label candidate. Raise `InputError` otherwise."""
    if key is not None:
        get_field(item, key)
        return key
    keys = find_label_candidates(item)
    if len(keys) != 1:
        choices = ", ".join(map(repr, keys or get_fields(item))) or "none"
        problem = f"Cannot determine which field of the {type(item).__name__} is the label (candidates: {choices})."
        raise AmbiguousInputError(problem, parameter="target")
    return keys[0]


def find_label_candidates(item: object, excluded_keys: Container[object] = ()) -> list[FieldKey]:
    """Return the keys with a conventional label name, else those of a sequence's integer fields after the first."""
    fields = {key: value for key, value in get_fields(item).items() if key not in excluded_keys}
    keys = find_named_keys(fields, LABEL_NAMES) or find_named_keys(fields, _MASK_NAMES)
    keys = keys or [name for name in LABEL_NAMES if hasattr(item, name)]  # properties
    if not keys and isinstance(item, (tuple, list)):
        keys = [key for key in list(get_fields(item))[1:] if key in fields]
        if len(keys) > 1:
            has_scalar = any(getattr(fields[key], "ndim", 0) == 0 for key in keys)  # so not a batch, with its weights
            keys = [
                key for key in keys if _is_integer_valued(fields[key]) or (has_scalar and is_soft_label(fields[key]))
            ]
    return keys


def _is_integer_valued(value: object) -> bool:
    if not isinstance(value, (Tensor, np.ndarray, Number)):
        return False
    numbers = np.asarray(value.detach().cpu().double() if isinstance(value, Tensor) else value)
    return numbers.dtype.kind in "biuf" and bool((numbers % 1 == 0).all())
