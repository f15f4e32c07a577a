"""The values in a batch, by their path through its nested containers."""

from collections.abc import Mapping
from functools import reduce

import numpy as np
from torch import Tensor, nn

from cj_lightning.data.dataset_items import FieldKey, get_field, get_fields

type FieldPath = tuple[FieldKey, ...]

_MAX_DEPTH = 3
_MAX_NESTED_FIELD_COUNT = 8  # a longer list has an element per sample


def get_batch_fields(batch: object) -> dict[FieldKey, object]:
    """`get_fields`, also for a container that keeps its fields in a private store, such as a PyG graph."""
    if isinstance(batch, (Tensor, np.ndarray, nn.Module)):
        return {}
    return get_fields(batch.to_dict() if hasattr(batch, "to_dict") and not isinstance(batch, Mapping) else batch)


def get_nested_field(batch: object, path: FieldPath) -> object:
    def get_child(container: object, key: FieldKey) -> object:
        fields = get_batch_fields(container)
        return fields[key] if key in fields else get_field(container, key)

    return reduce(get_child, path, batch)


def find_tensor_fields(batch: object, prefix: FieldPath = ()) -> dict[FieldPath, Tensor]:
    if isinstance(batch, Tensor):
        return {prefix: batch}
    is_long_list = isinstance(batch, (list, tuple)) and len(batch) > _MAX_NESTED_FIELD_COUNT
    fields = {} if len(prefix) >= _MAX_DEPTH or (prefix and is_long_list) else get_batch_fields(batch)
    return {path: x for key, value in fields.items() for path, x in find_tensor_fields(value, (*prefix, key)).items()}


def format_selector(path: FieldPath, *, as_function: bool = False) -> str:
    """Return the source code of an option's value that selects `path`.

    >>> format_selector(("label",)), format_selector((1, "label"))
    ("'label'", "lambda batch: batch[1]['label']")
    """
    subscripts = "".join(f"[{key!r}]" for key in path)
    return repr(path[0]) if len(path) == 1 and not as_function else f"lambda batch: batch{subscripts}"
