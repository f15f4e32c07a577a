"""Synthetic label noise, for evaluating the method."""

from typing import Literal

import torch
from torch import Tensor

from cj_lightning.data.conversion import TensorLike, convert_labels, convert_tensor
from cj_lightning.data.tasks import IGNORE_INDEX
from cj_lightning.utilities.exceptions import InvalidArgumentError
from cj_lightning.utilities.validation import check_between, check_choice


def simulate_label_noise(
    target: TensorLike,
    noise_rate: float = 0.2,
    num_classes: int | None = None,
    kind: Literal["uniform", "pair"] = "uniform",
    seed: int = 0,
    *,
    noise_matrix: TensorLike | None = None,
) -> Tensor:
    """Change labels at random, without using the global random streams.

    Args:
        target: integer labels of any shape. -100 is left unchanged.
        noise_rate: the probability that a label changes.
        num_classes: K; by default the largest label plus 1.
        kind: a label changes to any other class ("uniform") or to the next one ("pair").
        seed: of the private random generator.
        noise_matrix: (K, K) of P(given | true), whose columns sum to 1. Replaces `noise_rate` and `kind`.

    Returns:
        int64 labels in the shape and on the device of `target`.

    Raises:
        ValueError: a label is not a class, or an option is out of range.

    >>> simulate_label_noise([0, 1, 2], 1.0, kind="pair")
    tensor([1, 2, 0])
    """
    check_between("noise_rate", noise_rate, 0, 1)
    check_choice("kind", kind, ("uniform", "pair"))
    original = convert_labels(target, None)
    true = original.cpu().long()
    matrix = None if noise_matrix is None else convert_tensor(noise_matrix, "noise_matrix").cpu().double()
    if num_classes is None:
        num_classes = len(matrix) if matrix is not None else max(2, int(true.max()) + 1)
    check_between("num_classes", num_classes, 2, torch.inf)
    is_ignored = true == IGNORE_INDEX
    is_class = (true >= 0) & (true < num_classes) & (true == original.cpu().double())
    if len(invalid := original.cpu()[~(is_ignored | is_class)]):
        raise InvalidArgumentError("target", f"classes from 0 to {num_classes - 1}", invalid[0].item())
    generator = torch.Generator().manual_seed(seed)
    uniform = torch.rand(true.shape, generator=generator, dtype=torch.float64, device="cpu")
    if matrix is not None:
        given = _sample_from_columns(matrix, true.clamp(min=0), uniform, num_classes)
    else:
        shift = 1 if kind == "pair" else torch.randint(1, num_classes, true.shape, generator=generator, device="cpu")
        given = true.where(uniform >= noise_rate, (true + shift) % num_classes)
    return true.where(is_ignored, given).to(original.device)


def _sample_from_columns(matrix: Tensor, true: Tensor, uniform: Tensor, num_classes: int) -> Tensor:
    if matrix.shape != (num_classes, num_classes):
        raise InvalidArgumentError("noise_matrix", f"of shape ({num_classes}, {num_classes})", tuple(matrix.shape))
    sums = matrix.sum(0)
    if not bool(((sums - 1).abs() < 1e-3).all() and (matrix >= 0).all()):
        raise InvalidArgumentError("noise_matrix", "probabilities whose column sums are 1", sums.tolist())
    cumulative = (matrix / sums).T.flatten().cumsum(0)  # column j spans (j, j + 1]
    return (torch.searchsorted(cumulative, true + uniform, right=True) - true * num_classes).clamp_(0, num_classes - 1)
