"""Labels that are class codes or lists of classes, in the forms that the pipeline reads."""

from collections.abc import Collection, Sequence
from itertools import chain
from typing import TypeIs

import numpy as np
import torch
from torch import Tensor

from cj_lightning.data.class_names import format_names
from cj_lightning.data.conversion import convert_labels
from cj_lightning.data.tasks import IGNORE_INDEX
from cj_lightning.utilities.csv_format import parse_integer
from cj_lightning.utilities.exceptions import Argument, InputError

type LabelLists = Sequence[Collection[int | str] | None]


def parse_class_codes(class_names: Sequence[str] | None) -> list[int] | None:
    """Return the class names as integers, if all are numerals and they differ from the class indices."""
    codes = [code for name in class_names or () if (code := parse_integer(name)) is not None]
    return codes if len(codes) == len(class_names or ()) and codes != list(range(len(codes))) else None


def decode_class_codes(
    labels: Tensor, codes: list[int], ignored_labels: Collection[int], *, prefer_codes: bool
) -> Tensor | None:
    """Return each label's index in `codes`, or None if more of the labels are valid as indices than as codes.

    >>> decode_class_codes(torch.tensor([7, 3, 0]), [3, 7], [0], prefer_codes=False).tolist()
    [1, 0, -100]
    """
    unique_labels, inverse = labels.unique(return_inverse=True)
    indices = {code: index for index, code in enumerate(codes)} | dict.fromkeys(ignored_labels, IGNORE_INDEX)
    values = unique_labels.tolist()
    code_count = sum(value in indices for value in values)
    if code_count + prefer_codes <= sum(0 <= value < len(codes) or value in ignored_labels for value in values):
        return None
    if code_count < len(values):
        position = next(index for index, value in enumerate(values) if value not in indices)
        problem = f"The label {values[position]} in row {int((inverse == position).nonzero()[0, 0])} is not among "
        raise InputError(problem, Argument("class_names"), f" ({format_names(list(map(str, codes)))}).")
    return inverse.new_tensor([indices[value] for value in values])[inverse]


def is_label_lists(target: object, preds_shape: tuple[int, ...], *, is_multilabel: bool) -> TypeIs[LabelLists]:
    """Whether `target` lists the classes of each sample, and is not a multi-hot matrix or a column of labels."""
    if not isinstance(target, (list, tuple)) or len(preds_shape) != 2 or len(target) != preds_shape[0]:
        return False
    rows = [row for row in target if row is not None]
    if not rows or not all(isinstance(row, (list, tuple, set, frozenset)) or np.ndim(row) == 1 for row in rows):
        return False
    lengths = set(map(len, rows))
    return lengths != {preds_shape[1]} and (is_multilabel or len(lengths) > 1)


def encode_label_lists(target: LabelLists, class_names: Sequence[str] | None, class_count: int) -> Tensor:
    """Return a multi-hot matrix. A sample with None instead of a list is ignored.

    >>> encode_label_lists([[2, 0], [], None], None, 3).tolist()
    [[1, 0, 1], [0, 0, 0], [-100, -100, -100]]
    """
    rows = [() if row is None else row.tolist() if isinstance(row, Tensor) else row for row in target]
    samples = np.repeat(np.arange(len(rows)), list(map(len, rows)))
    labels = convert_labels(list(chain.from_iterable(rows)), class_names, samples)
    if codes := parse_class_codes(class_names):
        labels = labels if (decoded := decode_class_codes(labels, codes, (), prefer_codes=False)) is None else decoded
    values = labels.numpy()
    is_valid = np.isin(values, np.arange(class_count))
    is_repeated = np.ones(len(values), bool)
    is_repeated[np.unique(samples * class_count + values, return_index=True)[1]] = False
    if len(invalid_indices := np.flatnonzero(~is_valid | is_repeated)):
        row_index = samples[invalid_indices[0]]
        row = np.array(list(rows[row_index])).tolist()
        expected = f"distinct classes from 0 to {class_count - 1}, or {class_count} zeros and ones in every row"
        raise InputError(f"Row {row_index} of target is {row}; expected {expected}.")
    matrix = np.zeros((len(rows), class_count), np.int8)
    matrix[samples, values.astype(np.int64)] = 1
    matrix[[row is None for row in target]] = IGNORE_INDEX
    return torch.from_numpy(matrix)
