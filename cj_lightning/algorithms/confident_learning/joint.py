"""The confident joint as sparse cells, its calibration, and the distributions that follow from it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from cj_lightning.utilities.exceptions import InputError

MAX_DENSE_CELLS = 2**30


@dataclass(frozen=True)
class SparseJoint:
    """Rows are the class codes of given labels, and columns are true labels."""

    num_classes: int
    label_counts: Tensor
    diagonal: Tensor
    given: Tensor  # with the next two: the non-zero off-diagonal cells, in row order
    true: Tensor
    counts: Tensor

    @classmethod
    def from_dense(cls, counts: Tensor, label_counts: Tensor) -> Self:
        """From (..., K, K) `counts` and (..., K) `label_counts`."""
        width, off_diagonal = counts.shape[-1], counts.clone()
        off_diagonal.diagonal(dim1=-2, dim2=-1).zero_()
        off_diagonal = off_diagonal.reshape(-1, width)
        given, true = off_diagonal.nonzero(as_tuple=True)
        diagonal = counts.diagonal(dim1=-2, dim2=-1).reshape(-1)
        return cls(width, label_counts.reshape(-1), diagonal, given, true, off_diagonal[given, true])

    @cached_property
    def calibrated(self) -> tuple[Tensor, Tensor]:
        """The diagonal and off-diagonal cells with each row scaled to its label count. An empty row is diagonal."""
        row_sums = self.diagonal.scatter_add(0, self.given, self.counts)
        label_counts = self.label_counts.double()
        scale = label_counts / row_sums
        diagonal = (self.diagonal * scale).where(row_sums > 0, label_counts)
        return diagonal, scale.index_select(0, self.given).mul_(self.counts)

    @property
    def off_diagonal_share(self) -> float:
        return float(self.calibrated[1].sum()) / max(int(self.label_counts.sum()), 1)

    def to_dense(self, *, calibrate: bool) -> Tensor:
        """(class codes, K): float64 if calibrated, else the counts' dtype."""
        code_count, width = len(self.diagonal), self.num_classes
        if code_count * width > MAX_DENSE_CELLS:
            raise InputError(
                f"A dense matrix for {width:,} classes exceeds the limit of {MAX_DENSE_CELLS:,} cells. "
                "Use the report's `cells`, which lists the non-zero ones."
            )
        diagonal, off_diagonal = self.calibrated if calibrate else (self.diagonal, self.counts)
        matrix = diagonal.new_zeros(code_count, width)
        matrix.view(-1, width, width).diagonal(dim1=1, dim2=2).copy_(diagonal.view(-1, width))
        matrix.view(-1).index_copy_(0, self.true.add(self.given, alpha=width), off_diagonal)
        return matrix


def normalize_joint(calibrated: Tensor) -> Tensor:
    return calibrated / calibrated.sum((-2, -1), keepdim=True).clamp(min=torch.finfo(torch.float64).tiny)


def normalize_rows(calibrated: Tensor) -> Tensor:
    """Rows that sum to 1. An empty row becomes a row of the identity."""
    row_sums = calibrated.sum(-1, keepdim=True)
    matrix = calibrated / row_sums.where(row_sums > 0, 1)
    matrix.diagonal(dim1=-2, dim2=-1).add_(row_sums[..., 0] == 0)
    return matrix
