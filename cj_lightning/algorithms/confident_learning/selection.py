"""Top-k selection per group, and the search for the rows with the largest margins in each cell of the joint."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from cj_lightning.data.rows import ProbabilityRows
from cj_lightning.utilities.chunking import copy_row_chunks, split_rows
from cj_lightning.utilities.tensors import concatenate_columns, find_nonzero_indices

_SHORTLIST_FACTOR = 1.8  # the size of the shortlist, relative to the sum of the quotas
RELATIVE_SCAN_COST = 1 / 24  # of comparing one probability, relative to sorting one entry


class ScoredEntries(NamedTuple):
    group: Tensor
    score: Tensor
    row: Tensor

    def select(self, indices: Tensor) -> ScoredEntries:
        return ScoredEntries(*(column.index_select(0, indices) for column in self))

    def select_top_k(self, quotas: Tensor) -> ScoredEntries:
        return self.select(find_top_k_per_group(self.group, self.score, quotas))


def find_top_k_per_group(groups: Tensor, scores: Tensor, quotas: Tensor) -> Tensor:
    """The indices of each group's `quotas[group]` highest scores, compared as float32. Lower indices win ties."""
    bits = scores.float().view(torch.int32)
    ordered_bits = bits ^ (bits >> 31).bitwise_and_(0x7FFFFFFF)
    order = (groups << 32).sub_(ordered_bits).argsort(stable=True)  # integers get a radix sort
    sizes = torch.bincount(groups, minlength=len(quotas))
    return order.index_select(0, _expand_ranges(sizes.cumsum(0) - sizes, torch.minimum(sizes, quotas))[1])


def select_largest_margins(
    rows: ProbabilityRows, given: Tensor, true: Tensor, quotas: Tensor, code_count: int
) -> ScoredEntries:
    """For each cell (`given[c]`, `true[c]`), the `quotas[c]` rows of that label with the largest margin."""
    class_sizes = torch.bincount(rows.class_code, minlength=code_count)
    quotas = torch.minimum(quotas, class_sizes[given])
    pending_cells = find_nonzero_indices(quotas)
    parts = [ScoredEntries(given[:0], rows.label_probability[:0].float(), given[:0])]
    if int(class_sizes[given[pending_cells]].sum()) > RELATIVE_SCAN_COST * rows.probs.numel():
        shortlist = _scan_for_large_margins(rows, given, true, int(_SHORTLIST_FACTOR * int(quotas.sum())))
        is_filled = torch.bincount(shortlist.group, minlength=len(given) + 1)[:-1] >= quotas
        parts.append(shortlist.select_top_k(pad(quotas * is_filled, (0, 1))))
        pending_cells = find_nonzero_indices(~is_filled)
    if len(pending_cells):
        parts += _search_columns(rows, pending_cells, given, true, quotas, class_sizes)
    return ScoredEntries(*concatenate_columns(parts))


def _scan_for_large_margins(rows: ProbabilityRows, given: Tensor, true: Tensor, target_count: int) -> ScoredEntries:
    """All entries above a minimum margin, estimated from a sample to admit about `target_count` of them."""
    row_count, width = rows.probs.shape
    sample = rows.select(slice(None, None, max(1, row_count // max(32, 2**12 // width))))
    margins = (sample.probs - sample.label_probability[:, None]).flatten()
    rank = min(len(margins), 1 + target_count * sample.row_count // row_count)
    min_margin = max(float(margins.kthvalue(len(margins) + 1 - rank).values), 0.0)
    parts = [(given[:0], rows.label_probability[:0], given[:0])]
    mispredicted_rows = find_nonzero_indices(rows.max_probability - rows.label_probability > min_margin)
    for span, probs in copy_row_chunks(rows.probs, mispredicted_rows):
        indices = mispredicted_rows[span]
        margins = probs.sub_(rows.label_probability.index_select(0, indices)[:, None])
        row, column = torch.gt(margins, min_margin, out=torch.empty_like(margins)).bool().nonzero(as_tuple=True)
        score = margins.view(-1).index_select(0, torch.add(column, row, alpha=width))
        row = indices.index_select(0, row)
        parts.append((torch.add(column, rows.class_code.index_select(0, row), alpha=width), score, row))
    cells, score, row = concatenate_columns(parts)
    return ScoredEntries(_find_cells(given * width + true, cells), score, row)


def _search_columns(
    rows: ProbabilityRows, cells: Tensor, given: Tensor, true: Tensor, quotas: Tensor, class_sizes: Tensor
) -> Iterator[ScoredEntries]:
    """The top entries of `cells`, from all rows that have each cell's given label."""
    is_class_needed = torch.zeros_like(class_sizes, dtype=torch.bool).index_fill_(0, given[cells], True)
    members = find_nonzero_indices(is_class_needed.index_select(0, rows.class_code))
    members = members.index_select(0, rows.class_code.index_select(0, members).argsort(stable=True))
    class_starts = (class_sizes * is_class_needed).cumsum(0) - class_sizes
    label_probability = rows.label_probability.index_select(0, members)
    for span in split_rows(len(cells), int(class_sizes[given[cells]].max()) // 2, cells.device):
        chunk = cells[span]
        sizes = class_sizes[given[chunk]]
        cell_indices, member_indices = _expand_ranges(class_starts[given[chunk]], sizes)
        row = members.index_select(0, member_indices)
        flat_indices = true[chunk].index_select(0, cell_indices).add_(row, alpha=rows.probs.shape[1])
        margins = rows.probs.view(-1).index_select(0, flat_indices)
        margins = margins.sub_(label_probability.index_select(0, member_indices)).float()
        lower_bounds = _compute_lower_bounds(margins, sizes, quotas[chunk]).index_select(0, cell_indices)
        entries = ScoredEntries(cell_indices, margins, row).select(find_nonzero_indices(margins >= lower_bounds))
        yield entries._replace(group=chunk.index_select(0, entries.group)).select_top_k(quotas)


def _expand_ranges(starts: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """The concatenated integer ranges, as each element's range index and its value."""
    range_indices = torch.repeat_interleave(sizes)
    offsets = (starts - sizes.cumsum(0) + sizes).index_select(0, range_indices)
    return range_indices, offsets.add_(torch.arange(len(range_indices), device=range_indices.device))


def _compute_lower_bounds(scores: Tensor, sizes: Tensor, quotas: Tensor) -> Tensor:
    """Per segment of `scores`, a value that `quota` of them reach: the smallest maximum of `quota` subsegments."""
    segments, subsegments = _expand_ranges(torch.zeros_like(quotas), quotas)
    lengths = (sizes.index_select(0, segments) + subsegments) // quotas.index_select(0, segments)
    maxima = torch.segment_reduce(scores, "max", lengths=lengths, unsafe=True)
    return torch.segment_reduce(maxima, "min", lengths=quotas, unsafe=True)


def _find_cells(cells: Tensor, queries: Tensor) -> Tensor:
    """The index of each query among the sorted `cells`, or `len(cells)` if it is absent."""
    table_size = int(cells[-1]) + 2
    if table_size <= 16 * len(queries):
        table = cells.new_full((table_size,), len(cells))
        table.index_copy_(0, cells, torch.arange(len(cells), device=cells.device))
        return table.index_select(0, queries.clamp(max=table_size - 1))
    indices = torch.searchsorted(cells, queries).clamp_(max=len(cells) - 1)
    return indices.where(cells[indices] == queries, len(cells))
