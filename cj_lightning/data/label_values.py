"""Reading and replacing the label of one dataset item: a scalar, name, one-hot vector, sequence or mask."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
lazy import pandas as pd

from cj_lightning.data.class_names import ClassReference
from cj_lightning.utilities.exceptions import Argument, InputError

type LabelChanges = list[tuple[int | None, ClassReference]]  # of one sample: positions and their new classes

_ONE_HOT_SUM_TOLERANCE = 0.02


def as_array(value: object) -> np.ndarray:
    if isinstance(value, Tensor):
        return (value.float() if value.is_floating_point() else value).numpy(force=True)
    return np.asarray(value)


def is_mask(target: object) -> bool:
    return as_array(target).squeeze().ndim > 1


def is_soft_label(value: object) -> bool:
    """Whether `value` is a vector of class probabilities, such as a one-hot or smoothed label."""
    if (
        not isinstance(value, Tensor | np.ndarray)
        or value.ndim != 1
        or (values := as_array(value)).dtype.kind not in "biuf"
    ):
        return False
    return bool(values.min(initial=0) >= 0 and abs(values.sum() - 1) < _ONE_HOT_SUM_TOLERANCE)


def read_label(target: object, position: int | None) -> ClassReference:
    """Return the class of a scalar, one-hot or smoothed label, or of the token or attribute at `position`."""
    values = as_array(target).ravel()
    if position is None and len(values) != 1:
        if is_soft_label(values):
            return ClassReference(int(values.argmax()))
        raise InputError(f"this sample has {len(values)} labels. Select one in a position column.")
    if position is not None and position >= len(values):
        raise InputError(f"position {position} is out of range for this sample's {len(values)} labels.")
    value = values[position or 0]
    if isinstance(value, str):
        return ClassReference(name=str(value))
    try:
        return ClassReference(int(value > 0.5) if 0 < value < 1 else int(value))
    except ValueError, TypeError, OverflowError:
        raise InputError(f"this sample's label is {value}, which is not a class.") from None


def read_label_array(targets: object) -> np.ndarray | None:
    """Apply `read_label` to a column: int64 indices, or names as objects. None if a sample has several labels."""
    if isinstance(targets, list | np.ndarray) and pd.api.types.infer_dtype(targets, skipna=True) == "string":
        names = np.array(targets, object)
        return np.where(pd.isna(names), "", names) if names.ndim == 1 else None
    if isinstance(targets, list) and targets and as_array(targets[0]).dtype.kind not in "biuf":
        return None
    try:
        is_tensor_list = isinstance(targets, list) and isinstance(targets[0], Tensor)
        values = as_array(torch.stack(cast(list[Tensor], targets)) if is_tensor_list else targets)
        if values.ndim > 2:
            return None
        values = (values.astype(float) if values.dtype == object else values).reshape(len(values), -1)
    except ValueError, TypeError, RuntimeError, IndexError:  # ragged, or empty
        return None
    if values.shape[1] != 1:
        is_one_hot = (values >= 0).all() and (abs(values.sum(1) - 1) < _ONE_HOT_SUM_TOLERANCE).all()
        return values.argmax(1) if is_one_hot else None
    if values.dtype.kind == "f":
        values = np.where(
            (values > 0) & (values < 1), values > 0.5, np.nan_to_num(values, nan=-1, posinf=-1, neginf=-1)
        )
    return values[:, 0].astype(np.int64)


def contains_label(target: object, position: int | None, label: ClassReference) -> bool:
    """Return whether `target` has this class at `position`, or in any pixel of a mask."""
    if position is None and is_mask(target):
        return bool((as_array(target) == label.index).any())
    return label.matches(read_label(target, position))


def replace_label(target: object, position: int | None, label: ClassReference) -> object:
    """Return a copy of `target` with the new class, of the same type, dtype and shape."""
    if position is None and is_mask(target):
        raise InputError("a mask cannot be assigned one class. Write keep, drop or relabel.")
    old_index, new_index, values = read_label(target, position).index, label.index, as_array(target).ravel()
    if old_index is None and label.name is not None:
        return _replace_elements(target, {position or 0: label.name})
    if old_index is None or new_index is None:
        problem = (
            f"the labels are names, and class {new_index} has none."
            if old_index is None
            else f"{label.name!r} is not a known class."
        )
        raise InputError(f"{problem} Pass ", Argument("class_names"), " to Corrections.load.")
    if position is None and len(values) > 1:  # one-hot: swapping two elements preserves label smoothing
        if new_index >= len(values):
            raise InputError(f"there is no class {new_index} in a one-hot label of {len(values)} classes.")
        return _replace_elements(target, {old_index: values[new_index].item(), new_index: values[old_index].item()})
    if values.dtype.kind == "b" and new_index > 1:
        raise InputError(f"there is no class {new_index} in a boolean label. Write 0 or 1.")
    return _replace_elements(target, {position or 0: new_index})


def apply_label_changes(target: object, changes: LabelChanges) -> object:
    if (
        type(target) in (int, str)
        and (value := changes[0][1].index if type(target) is int else changes[0][1].name) is not None
    ):
        return value  # without NumPy, for speed
    for position, label in changes:
        target = replace_label(target, position, label)
    return target


def correct_labels(targets: Any, changes: Mapping[int, LabelChanges]) -> Any:
    """Return a copy of an array, tensor or sequence of labels with the changes at their indices."""
    if not isinstance(targets, Tensor | np.ndarray):
        corrected = list(targets)
        for index, sample_changes in changes.items():
            corrected[index] = apply_label_changes(corrected[index], sample_changes)
        return corrected
    indices = list(changes)
    values = correct_labels(targets[indices].tolist(), dict(enumerate(changes.values())))
    if isinstance(targets, Tensor):
        return targets.index_put(
            (torch.as_tensor(indices, dtype=torch.long, device=targets.device),),
            targets.new_tensor(values).view(-1, *targets.shape[1:]),
        )
    array = (
        targets.astype(np.result_type(targets, np.array(values, str)))
        if targets.dtype.kind == "U"
        else np.array(targets)
    )
    for index, value in zip(indices, values, strict=True):
        array[index] = value
    return array


def _replace_elements(target: object, values_by_index: dict[int, float | str]) -> object:
    if isinstance(target, Tensor | np.ndarray):
        elements = target.flatten().clone() if isinstance(target, Tensor) else target.flatten()
        if isinstance(elements, np.ndarray) and elements.dtype.kind == "U":
            elements = elements.astype(object)  # a fixed width would truncate a longer name
        for index, value in values_by_index.items():
            elements[index] = cast(float, value)  # only arrays hold names
        return elements.reshape(target.shape)
    if isinstance(target, list | tuple):
        return type(target)(type(x)(values_by_index[i]) if i in values_by_index else x for i, x in enumerate(target))
    return cast(type[float], type(target))(values_by_index[0])
