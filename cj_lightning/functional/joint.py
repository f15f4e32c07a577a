"""The thresholds and the confident joint. Northcutt, Jiang and Chuang, "Confident Learning", JAIR 70, Eq. 1 to 3."""

from typing import Unpack

import torch
from torch import Tensor

from cj_lightning.algorithms.confident_learning.joint import SparseJoint
from cj_lightning.data.conversion import TensorLike, convert_tensor, convert_thresholds
from cj_lightning.pipeline.array_source import ArraySource, InputKwargs
from cj_lightning.pipeline.reduction import reduce_pass
from cj_lightning.utilities.exceptions import InputError, InvalidArgumentError


def class_thresholds(preds: TensorLike, target: TensorLike, **kwargs: Unpack[InputKwargs]) -> Tensor:
    """The mean probability of each class over the samples labeled with it.

    Args:
        preds, target, kwargs: as for `audit`.

    Returns:
        (K,) float64, infinite for a class with no samples; (L, 2) for multilabel.

    Raises:
        ValueError: the input is empty, ambiguous or invalid.

    >>> class_thresholds([[0.75, 0.25, 0.0], [0.25, 0.75, 0.0]], [0, 0])
    tensor([0.5000,    inf,    inf], dtype=torch.float64)
    """
    source = ArraySource(preds, target, **kwargs)
    return source.adapter.split_groups(reduce_pass(source).thresholds).to(source.preds.device)


def confident_joint(
    preds: TensorLike,
    target: TensorLike,
    *,
    calibrate: bool = True,
    thresholds: TensorLike | None = None,
    **kwargs: Unpack[InputKwargs],
) -> Tensor:
    """Count the samples by given label and by most probable class that reaches its threshold.

    Args:
        preds, target, kwargs: as for `audit`.
        calibrate: scale each row to the number of samples with its label.
        thresholds: (K,) to use instead of `class_thresholds`.

    Returns:
        (K, K) with given labels in rows, float64 if calibrated and else int64; (L, 2, 2) for multilabel.

    Raises:
        ValueError: the input is empty, ambiguous or invalid.

    >>> confident_joint([[0.9, 0.1], [0.1, 0.9], [0.2, 0.8]], [0, 0, 1], calibrate=False)
    tensor([[1, 1],
            [0, 1]])
    """
    with torch.inference_mode():  # lowers the overhead of each operation
        source = ArraySource(preds, target, **kwargs)
        fixed_thresholds = None if thresholds is None else convert_thresholds(thresholds, source.adapter.code_count)
        joint = reduce_pass(source, thresholds=fixed_thresholds).count_joint()
    return source.adapter.split_groups(joint.to_dense(calibrate=calibrate)).to(source.preds.device)


def calibrate_joint(counts: TensorLike, label_counts: TensorLike) -> Tensor:
    """Scale each row of a confident joint to its label count, without rounding.

    Args:
        counts: (K, K) or (L, K, K).
        label_counts: (K,) or (L, K), the number of samples with each given label.

    Returns:
        float64 in the shape of `counts`. A row without counts has its label count on the diagonal.

    Raises:
        ValueError: the shapes do not match, or a value is negative or not finite.

    >>> calibrate_joint([[3, 1], [0, 0]], [8, 5])
    tensor([[6., 2.],
            [0., 5.]], dtype=torch.float64)
    """
    matrix = convert_tensor(counts, "counts").double()
    row_sums = convert_tensor(label_counts, "label_counts").to(matrix)
    if matrix.ndim not in (2, 3) or matrix.shape[-1] != matrix.shape[-2] or row_sums.shape != matrix.shape[:-1]:
        shapes = f"{tuple(matrix.shape)} and {tuple(row_sums.shape)}"
        raise InputError(f"Expected (K, K) counts and (K,) label_counts; got {shapes}.")
    for parameter, values in (("counts", matrix), ("label_counts", row_sums)):
        if len(invalid := values[~(values.isfinite() & (values >= 0))]):
            raise InvalidArgumentError(parameter, "finite and not negative", float(invalid[0]))
    return SparseJoint.from_dense(matrix, row_sums).to_dense(calibrate=True).view(matrix.shape)
