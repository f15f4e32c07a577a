"""The thresholded counting pass of the confident joint."""

from typing import NamedTuple

import torch
from torch import Tensor

from cj_lightning.algorithms.confident_learning.joint import SparseJoint
from cj_lightning.algorithms.confident_learning.thresholds import round_thresholds
from cj_lightning.data.input_format import ROW_TOLERANCE
from cj_lightning.data.rows import ProbabilityRows
from cj_lightning.utilities.chunking import BLOCK_SIZE, copy_row_chunks
from cj_lightning.utilities.kernels.optimized import compute_row_max, find_first_max_column
from cj_lightning.utilities.tensor_buffer import GrowableTensorBuffer
from cj_lightning.utilities.tensors import find_nonzero_indices

_MAJORITY_PROBABILITY = 0.5 + ROW_TOLERANCE  # no other class can tie a probability above this


class CellCounts(NamedTuple):
    """Counts of the confident joint, on the CPU. `cells` may include diagonal cells too."""

    diagonal: Tensor  # per class code
    cells: Tensor  # sorted values of `class code * K + confident label`
    counts: Tensor


def assign_confident_classes(rows: ProbabilityRows, thresholds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's most probable class among those that reach their rounded threshold.

    Returns the mask of the rows whose label probability alone proves them diagonal, then the indices and the
    confident labels of the other rows that have a confident class. Only those other rows are read in full.
    """
    width = rows.probs.shape[1]
    is_diagonal = rows.label_probability >= thresholds.clamp(min=_MAJORITY_PROBABILITY).index_select(0, rows.class_code)
    indices = find_nonzero_indices((rows.max_probability >= thresholds.amin()) & ~is_diagonal)
    max_probability, labels = rows.max_probability.index_select(0, indices), torch.empty_like(indices)
    for span, probs in copy_row_chunks(rows.probs, indices):
        labels[span] = find_first_max_column(probs, max_probability[span])
    groups = rows.class_code.index_select(0, indices) // width if len(thresholds) > width else None
    # Where the most probable class is below its threshold, a less probable one may reach its own.
    codes = labels if groups is None else labels + groups * width
    fallback_indices = find_nonzero_indices(max_probability < thresholds.index_select(0, codes))
    for span, probs in copy_row_chunks(rows.probs, indices.index_select(0, fallback_indices)):
        selected = fallback_indices[span]
        row_thresholds = thresholds if groups is None else thresholds.view(-1, width).index_select(0, groups[selected])
        probs.mul_(torch.ge(probs, row_thresholds, out=torch.empty_like(probs)))  # vectorized, unlike a boolean mask
        confident_max = compute_row_max(probs)
        labels.index_copy_(0, selected, find_first_max_column(probs, confident_max).where(confident_max > 0, -1))
    assigned = find_nonzero_indices(labels >= 0)
    return is_diagonal, indices.index_select(0, assigned), labels.index_select(0, assigned)


class JointCounter:
    """Accumulates the non-zero cells of the confident joint."""

    def __init__(self, num_classes: int, code_count: int) -> None:
        self._num_classes = num_classes
        self._diagonal = torch.zeros(code_count, dtype=torch.int64, device="cpu")
        self._cells = self._counts = self._diagonal[:0]
        self._pending_cells = GrowableTensorBuffer()
        self._rounding_cache: tuple[Tensor, Tensor] | None = None

    def add_rows(self, rows: ProbabilityRows, thresholds: Tensor) -> None:
        is_diagonal, indices, labels = assign_confident_classes(rows, self._round_thresholds(thresholds, rows.probs))
        diagonal = rows.class_code.new_zeros(len(self._diagonal)).scatter_add_(0, rows.class_code, is_diagonal.long())
        self._diagonal = self._diagonal + diagonal.cpu()
        self._pending_cells.append(labels.add_(rows.class_code.index_select(0, indices), alpha=self._num_classes).cpu())
        if len(self._pending_cells) > BLOCK_SIZE // 4:
            self._count_pending_cells()

    def add_counts(self, counts: CellCounts) -> None:
        self._diagonal = self._diagonal + counts.diagonal
        self._add_cells(counts.cells, counts.counts)

    def get_counts(self) -> CellCounts:
        self._count_pending_cells()
        return CellCounts(self._diagonal, self._cells, self._counts)

    def build_joint(self, label_counts: Tensor) -> SparseJoint:
        diagonal, cells, counts = self.get_counts()
        given = cells.div(self._num_classes, rounding_mode="trunc")
        true = cells.add(given, alpha=-self._num_classes)
        is_diagonal = given % self._num_classes == true
        indices = find_nonzero_indices(~is_diagonal)
        off_diagonal = (column.index_select(0, indices) for column in (given, true, counts))
        diagonal = diagonal.scatter_add(0, given, counts * is_diagonal)
        return SparseJoint(self._num_classes, label_counts, diagonal, *off_diagonal)

    def _round_thresholds(self, thresholds: Tensor, probs: Tensor) -> Tensor:
        cached_thresholds, rounded = self._rounding_cache or (None, thresholds)
        if cached_thresholds is not thresholds or (rounded.dtype, rounded.device) != (probs.dtype, probs.device):
            rounded = round_thresholds(thresholds, probs)
            self._rounding_cache = thresholds, rounded
        return rounded

    def _count_pending_cells(self) -> None:
        if not self._pending_cells:
            return
        (cells,), self._pending_cells = self._pending_cells.get_columns(), GrowableTensorBuffer()
        if len(self._diagonal) * self._num_classes > 16 * len(cells):
            self._add_cells(*cells.unique(return_counts=True))
        else:
            counts = torch.bincount(cells)
            cells = find_nonzero_indices(counts)
            self._add_cells(cells, counts.index_select(0, cells))

    def _add_cells(self, cells: Tensor, counts: Tensor) -> None:
        if len(self._cells):
            cells, inverse = torch.cat([self._cells, cells]).unique(return_inverse=True)
            counts = torch.zeros_like(cells).scatter_add_(0, inverse, torch.cat([self._counts, counts]))
        self._cells, self._counts = cells, counts
