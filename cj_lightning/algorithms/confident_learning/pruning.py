"""The five flagging rules of confident learning.

A rule gives each group (a cell of the joint, or a class) a quota, and flags the group's highest-scoring rows unless
the model predicts their label. Blocks and ranks collect their own candidates, and `select_issues` merges them.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from cj_lightning.algorithms.confident_learning.counting import assign_confident_classes
from cj_lightning.algorithms.confident_learning.joint import SparseJoint
from cj_lightning.algorithms.confident_learning.selection import (
    ScoredEntries,
    find_top_k_per_group,
    select_largest_margins,
)
from cj_lightning.algorithms.confident_learning.thresholds import round_thresholds
from cj_lightning.data.rows import ProbabilityRows
from cj_lightning.utilities.chunking import BLOCK_SIZE
from cj_lightning.utilities.exceptions import Argument, InputError
from cj_lightning.utilities.tensors import concatenate_columns, find_nonzero_indices
from cj_lightning.utilities.validation import check_between, check_choice

RuleName = Literal["prune_by_noise_rate", "prune_by_class", "both", "confident_learning", "predicted_neq_given"]


class PruningCandidates(NamedTuple):
    group: Tensor
    score: Tensor
    row: Tensor
    is_mispredicted: Tensor


@dataclass(frozen=True)
class PruningRule:
    name: RuleName = "prune_by_noise_rate"
    fraction: float = 1.0
    min_per_class: int = 1

    def __post_init__(self) -> None:
        check_choice("rule", self.name, get_args(RuleName))
        check_between("fraction", self.fraction, 0, 1)
        check_between("min_per_class", self.min_per_class, 0, torch.inf)
        if not self.has_quotas and (self.fraction, self.min_per_class) != (1, 1):
            problem = "fraction and min_per_class apply to the pruning rules, not to "
            raise InputError(problem, Argument("rule", self.name), ".")

    @property
    def has_quotas(self) -> bool:
        return self.name not in ("confident_learning", "predicted_neq_given")


class PruningSelector:
    """A rule applied to one joint. The groups are the joint's off-diagonal cells, followed by its classes."""

    def __init__(self, rule: PruningRule, thresholds: Tensor, joint: SparseJoint) -> None:
        self._rule, self._thresholds, self._joint = rule, thresholds, joint
        cell_quotas = compute_cell_quotas(joint, rule)
        class_quotas = torch.zeros_like(joint.label_counts).scatter_add_(0, joint.given, cell_quotas)
        self._cell_count = len(cell_quotas)
        self._quotas = torch.cat([cell_quotas, class_quotas if rule.has_quotas else joint.label_counts])

    def collect_candidates(self, chunks: Iterable[ProbabilityRows]) -> PruningCandidates:
        """The entries of these rows that can be selected, on the CPU. Their `row` is the `row_index`."""
        parts: list[PruningCandidates] = []
        for block in _merge_chunks(chunks):
            parts.append(self._collect_block(block))
            if sum(len(part.row) for part in parts[1:]) > max(len(parts[0].row), BLOCK_SIZE // 8):
                parts = [self._merge_candidates(parts)]
        empty = self._quotas[:0]
        return self._merge_candidates(parts or [PruningCandidates(empty, empty.float(), empty, empty.bool())])

    def select_issues(self, parts: Sequence[PruningCandidates], row_count: int) -> Tensor:
        """The mask of the flagged rows. Among equal scores, the lowest row is selected first."""
        candidates = self._merge_candidates(parts)

        def create_mask(is_selected: Tensor) -> Tensor:
            rows = candidates.row.index_select(0, find_nonzero_indices(is_selected))
            return rows.new_zeros(row_count, dtype=torch.bool).index_fill_(0, rows, True)

        if self._rule.name != "both":
            return create_mask(candidates.is_mispredicted)
        is_from_cell = candidates.group < self._cell_count
        return create_mask(candidates.is_mispredicted & is_from_cell) & create_mask(~is_from_cell)

    def _collect_block(self, rows: ProbabilityRows) -> PruningCandidates:
        name, joint, device = self._rule.name, self._joint, rows.probs.device
        quotas, parts = self._quotas.to(device), []
        if name in ("prune_by_noise_rate", "both"):
            cells = joint.given.to(device), joint.true.to(device)
            parts.append(select_largest_margins(rows, *cells, quotas[: self._cell_count], len(joint.diagonal)))
        if name != "prune_by_noise_rate":
            indices = self._find_eligible_rows(rows)
            groups = rows.class_code[indices] + self._cell_count
            entries = ScoredEntries(groups, -rows.label_probability[indices], indices)
            parts.append(entries.select_top_k(quotas) if self._rule.has_quotas else entries)
        groups, scores, indices = concatenate_columns(parts)
        is_mispredicted = (rows.max_probability > rows.label_probability).index_select(0, indices)
        columns = groups, scores, rows.row_index.index_select(0, indices), is_mispredicted
        return PruningCandidates(*(column.cpu() for column in columns))

    def _find_eligible_rows(self, rows: ProbabilityRows) -> Tensor:
        if self._rule.name != "confident_learning":
            return torch.arange(rows.row_count, device=rows.probs.device)
        _, indices, labels = assign_confident_classes(rows, round_thresholds(self._thresholds, rows.probs))
        return indices[labels != rows.class_code[indices] % rows.probs.shape[1]]

    def _merge_candidates(self, parts: Sequence[PruningCandidates]) -> PruningCandidates:
        if len(parts) == 1:
            return parts[0]
        candidates = PruningCandidates(*concatenate_columns(parts))
        order = candidates.row.argsort()
        order = order[find_top_k_per_group(candidates.group[order], candidates.score[order], self._quotas)]
        return PruningCandidates(*(column[order] for column in candidates))


def compute_cell_quotas(joint: SparseJoint, rule: PruningRule) -> Tensor:
    """The calibrated off-diagonal cells, rounded by largest remainder, leaving each class `min_per_class` rows."""
    diagonal, cells = joint.calibrated
    error_counts = joint.label_counts - diagonal
    removable = torch.minimum(error_counts, (joint.label_counts - rule.min_per_class).clamp_(min=0)) * rule.fraction
    exact = torch.cat([joint.label_counts - removable, cells * (removable / error_counts)[joint.given]])
    codes = torch.cat([torch.arange(len(diagonal), device=diagonal.device), joint.given])
    rounded = (exact + 1e-9).long()
    rounded_up = find_top_k_per_group(codes, exact - rounded, joint.label_counts.scatter_add(0, codes, -rounded))
    return rounded.index_add_(0, rounded_up, torch.ones_like(rounded_up))[len(diagonal) :]


def _merge_chunks(chunks: Iterable[ProbabilityRows]) -> Iterator[ProbabilityRows]:
    """Consecutive chunks concatenated into blocks, each sorted by `row_index`."""
    pending: list[ProbabilityRows] = []
    for rows in chunks:
        pending += [rows] if rows.row_count else []
        if sum(part.probs.numel() for part in pending) >= 4 * BLOCK_SIZE:
            block, pending = _concatenate_sorted(pending), []
            yield block
    if pending:
        yield _concatenate_sorted(pending)


def _concatenate_sorted(parts: Sequence[ProbabilityRows]) -> ProbabilityRows:
    block = ProbabilityRows(*concatenate_columns(parts))
    is_sorted = block.row_count == 1 or int(block.row_index.diff().amin()) > 0
    return block if is_sorted else block.select(block.row_index.argsort())
