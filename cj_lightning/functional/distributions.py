"""The distributions that follow from a calibrated joint of shape (K, K) or (L, 2, 2), with given labels in rows."""

from torch import Tensor

from cj_lightning.algorithms.confident_learning.joint import normalize_joint, normalize_rows


def normalized_joint(calibrated: Tensor) -> Tensor:
    """P(given, true), in the shape of the (K, K) or (L, 2, 2) joint `calibrated`.

    >>> import torch
    >>> normalized_joint(torch.tensor([[2.0, 1.0], [0.0, 1.0]])).tolist()
    [[0.5, 0.25], [0.0, 0.25]]
    """
    return normalize_joint(calibrated)


def priors(calibrated: Tensor) -> tuple[Tensor, Tensor]:
    """P(given) and P(true), each (K,) or (L, 2), from the joint `calibrated`.

    >>> import torch
    >>> priors(torch.tensor([[2.0, 1.0], [0.0, 1.0]]))
    (tensor([0.7500, 0.2500]), tensor([0.5000, 0.5000]))
    """
    joint = normalize_joint(calibrated)
    return joint.sum(-1), joint.sum(-2)


def noise_matrix(calibrated: Tensor) -> Tensor:
    """P(given | true), in the shape of `calibrated`. Columns sum to 1; a class that never occurs is noise free.

    >>> import torch
    >>> noise_matrix(torch.tensor([[2.0, 1.0], [0.0, 1.0]])).tolist()
    [[1.0, 0.5], [0.0, 0.5]]
    """
    return normalize_rows(calibrated.mT).mT


def inverse_noise_matrix(calibrated: Tensor) -> Tensor:
    """P(true | given), in the shape of `calibrated`. Rows sum to 1; a class that never occurs is noise free.

    >>> import torch
    >>> inverse_noise_matrix(torch.tensor([[3.0, 1.0], [0.0, 1.0]])).tolist()
    [[0.75, 0.25], [0.0, 1.0]]
    """
    return normalize_rows(calibrated)
