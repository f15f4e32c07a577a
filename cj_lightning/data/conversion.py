"""Tensors from the user's arrays, DataFrames, lists, ragged sequences and label names."""

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeIs

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
lazy import pandas as pd

from cj_lightning.data.class_names import ClassNameResolver, format_names
from cj_lightning.data.tasks import IGNORE_INDEX, TaskAdapter
from cj_lightning.utilities.exceptions import Argument, InputError, InvalidArgumentError

type TensorLike = Tensor | ArrayLike | Sequence[TensorLike]

FEATURES_ADVICE = "If these are features, use audit_features (in the command, --features)."


def convert_tensor(values: TensorLike, parameter: str, padding_value: int = 0) -> Tensor:
    """Shares memory where possible, so that a memory-mapped array stays on disk."""
    if isinstance(values, Tensor):
        values = values.detach() if values.requires_grad else values
        return values.cpu() if values.is_mps else values  # MPS has no float64
    if is_ragged(values):
        parts = [convert_tensor(part, parameter) for part in values]
        return pad_sequence(parts, batch_first=True, padding_value=padding_value)
    if _is_tensor_list(values):
        return convert_tensor(torch.stack(list(values)), parameter)
    try:
        array = np.asarray(values)
        if array.dtype.kind not in "biuf":
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{parameter} must be numbers of one shape: {error}") from None
    if not array.dtype.isnative or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def is_ragged(values: object) -> TypeIs[list[ArrayLike]]:
    if not isinstance(values, (list, tuple)) or not values or np.ndim(values[0]) == 0:
        return False
    return len({len(part) for part in values if hasattr(part, "__len__")}) > 1


def _is_tensor_list(values: object) -> TypeIs[list[Tensor]]:
    return isinstance(values, (list, tuple)) and len(values) > 0 and isinstance(values[0], Tensor)


def convert_predictions(preds: TensorLike) -> Tensor:
    if is_ragged(preds) and np.ndim(preds[0]) == 1:
        preds = [convert_tensor(part, "preds").double() for part in preds]
    return convert_tensor(preds, "preds")


def convert_labels(
    target: TensorLike, class_names: Sequence[str] | None, row_indices: np.ndarray | None = None
) -> Tensor:
    """Numbers unchanged, and names as indices in `class_names`. Missing labels and padding become `IGNORE_INDEX`.

    `row_indices` locates each label in error messages, if `target` is flattened.
    """
    if is_ragged(target):
        parts = [convert_labels(part, class_names) for part in target]
        parts = [part if part.is_floating_point() else part.long() for part in parts]
        return convert_tensor(parts, "target", IGNORE_INDEX)
    if isinstance(target, Tensor) or _is_tensor_list(target):
        return convert_tensor(target, "target")
    array = np.asarray(target)
    if array.dtype.kind == "U" and not isinstance(target, np.ndarray):  # NumPy converts a NaN among names to "nan"
        array = np.asarray(target, object)
    if array.dtype.kind in "OUST" and any(isinstance(value, (str, bytes)) for value in array.flat):
        names = np.where(pd.isna(array), "", array) if array.dtype.kind == "O" else array
        names = np.array(names.tolist()) if array.dtype.kind == "T" else names.astype(str)
        return _encode_names(names, class_names, row_indices)
    if array.dtype.kind in "fO" and (is_missing := pd.isna(array)).any():
        array = np.where(is_missing, IGNORE_INDEX, array)
    return convert_tensor(array, "target")


def _encode_names(names: np.ndarray, class_names: Sequence[str] | None, row_indices: np.ndarray | None) -> Tensor:
    unique_names, inverse = np.unique(names, return_inverse=True)
    if class_names is None:
        problem = f"The labels are names such as {str(names.flat[0] or unique_names[-1])!r}."
        raise InputError(f"{problem} Pass ", Argument("class_names"), " in the order of the prediction columns.")
    resolver = ClassNameResolver(class_names)
    matches = [resolver.find_indices(name) or ([] if name else [IGNORE_INDEX]) for name in unique_names.tolist()]
    labels = np.array([indices[0] if len(indices) == 1 else -1 for indices in matches])[inverse].reshape(names.shape)
    if (labels == -1).any():
        location = tuple(np.argwhere(np.atleast_1d(labels) == -1)[0])
        row_index = location[0] if row_indices is None else row_indices[location[0]]
        problem = f"The label {str(np.atleast_1d(names)[location])!r} in row {row_index} is not among "
        raise InputError(problem, Argument("class_names"), f" ({format_names(class_names)}).")
    return torch.from_numpy(np.asarray(labels))


def convert_class_names(class_names: Iterable[object] | None) -> list[str] | None:
    """Distinct strings. A repeated name, such as ImageNet's "crane", gets its index appended."""
    if class_names is None:
        return None
    if isinstance(class_names, (str, dict, set)):
        raise InvalidArgumentError("class_names", "a list in the order of the classes", class_names)
    names = [str(name) for name in class_names]
    counts = Counter(names)
    return [f"{name} ({index})" if counts[name] > 1 else name for index, name in enumerate(names)]


def check_class_names(class_names: Sequence[str] | None, adapter: TaskAdapter) -> None:
    if class_names is not None and len(class_names) != adapter.class_name_count:
        problem = f" has {len(class_names)} names, but the predictions have {adapter.class_name_count} classes."
        advice = f" {FEATURES_ADVICE}" if adapter.width > 2 * len(class_names) else ""
        raise InputError(Argument("class_names"), problem + advice)


def convert_thresholds(thresholds: TensorLike, code_count: int) -> Tensor:
    values = convert_tensor(thresholds, "thresholds").to("cpu", torch.float64, copy=True)
    if values.numel() != code_count:
        raise InvalidArgumentError("thresholds", f"{code_count} values, one per class", tuple(values.shape))
    values = values.reshape(-1)
    if len(invalid := values[~((values >= 0) & ((values <= 1.01) | values.isposinf()))]):
        raise InvalidArgumentError("thresholds", "probabilities, or infinity to skip a class", float(invalid[0]))
    return values
