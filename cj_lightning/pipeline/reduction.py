"""The end of a pass on any number of ranks: one input format, one set of thresholds, and each sample id once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
lazy import pandas as pd

from cj_lightning.algorithms.confident_learning.counting import CellCounts, JointCounter
from cj_lightning.algorithms.confident_learning.joint import SparseJoint
from cj_lightning.algorithms.confident_learning.thresholds import ClassStatistics, compute_class_statistics
from cj_lightning.data.input_format import InputOptions, InputStatistics, resolve_adapter
from cj_lightning.data.rows import ProbabilityRows
from cj_lightning.data.sample_ids import concatenate_ids, find_duplicates
from cj_lightning.data.tasks import TaskAdapter
from cj_lightning.pipeline.sources import RowSource, SourceFormat
from cj_lightning.utilities.distributed import SINGLE_PROCESS, Communicator
from cj_lightning.utilities.exceptions import DuplicateIdError, EmptyInputError, InputError, InvalidRowError


class _RankSummary(NamedTuple):
    sample_count: int
    ids: np.ndarray | None
    statistics: ClassStatistics
    invalid_row_error: InvalidRowError | None
    has_online_counts: bool


@dataclass(frozen=True, kw_only=True)
class ReducedPass:
    """This rank's rows without duplicate sample ids, and the class statistics of all ranks."""

    source: RowSource
    communicator: Communicator
    adapter: TaskAdapter
    statistics: ClassStatistics
    draw_counts: Tensor  # `statistics.label_counts` with the duplicates
    thresholds: Tensor
    ids: np.ndarray | range  # of this rank's samples; by default, their indices in the pass
    invalid_row_error: InvalidRowError | None
    is_exact: bool
    is_duplicate: Tensor | None = None  # per sample of this rank

    def locate_rows(self, row_indices: Tensor) -> tuple[Tensor, Tensor | None]:
        return self.adapter.locate_rows(row_indices, self.source.batch_shapes)

    def iterate_chunks(self) -> Iterator[ProbabilityRows]:
        return map(self._drop_duplicates, self.source.iterate_chunks())

    def iterate_blocks(self) -> Iterable[ProbabilityRows]:
        return self.source.iterate_blocks() if self.is_duplicate is None else self.iterate_chunks()

    def _drop_duplicates(self, rows: ProbabilityRows) -> ProbabilityRows:
        if self.is_duplicate is None:
            return rows
        return rows.select(~self.is_duplicate.to(rows.probs.device)[self.locate_rows(rows.row_index)[0]])

    def count_joint(self, iterate_rows: Callable[[], Iterable[ProbabilityRows]] | None = None) -> SparseJoint:
        """The joint of all ranks; a collective call. `iterate_rows` lets another stage share this read of the rows."""

        counter = JointCounter(self.adapter.num_classes, self.adapter.code_count)

        def count_rows() -> CellCounts:
            if online_counts := self.source.get_online_counts():
                counter.add_counts(online_counts)
            for rows in (iterate_rows or self.iterate_blocks)():
                counter.add_rows(rows, self.thresholds)
            return counter.get_counts()

        def add_other_ranks(parts: list[CellCounts]) -> SparseJoint:
            for counts in parts[1:]:
                counter.add_counts(counts)
            return counter.build_joint(self.statistics.label_counts)

        return self.communicator.gather_reduce_broadcast(count_rows, add_other_ranks)


def reduce_pass(
    source: RowSource,
    communicator: Communicator = SINGLE_PROCESS,
    *,
    thresholds: Tensor | None = None,
    skip_invalid_rows: bool = False,
    keep: Literal["first", "last"] = "first",
) -> ReducedPass:
    """A collective call, also for a rank without rows. `thresholds` replaces those of the pass.

    Of the rows with one id, only the first or last (`keep`) counts.

    Raises:
        EmptyInputError: no rank has a row.
        InvalidRowError: unless `skip_invalid_rows`.
        DuplicateIdError: an id names different samples.
    """
    adapter = resolve_shared_adapter(communicator.all_gather(source.get_format), source.options)
    summaries = communicator.all_gather(lambda: _summarize_source(source, adapter))
    invalid_row_error = _merge_errors([summary.invalid_row_error for summary in summaries])
    if invalid_row_error and not skip_invalid_rows:
        raise invalid_row_error
    if len({summary.ids is None for summary in summaries if summary.sample_count}) > 1:
        raise InputError("Pass ids on every rank, or on none.")
    start = sum(summary.sample_count for summary in summaries[: communicator.rank])
    rank_slice = slice(start, start + source.sample_count)
    id_parts = [summary.ids for summary in summaries if summary.ids is not None]
    ids, statistics = concatenate_ids(id_parts), reduce(add, (summary.statistics for summary in summaries))
    has_online_counts = any(summary.has_online_counts for summary in summaries)
    final_thresholds = statistics.thresholds if thresholds is None else thresholds
    reduced = ReducedPass(
        source=source,
        communicator=communicator,
        adapter=adapter,
        statistics=statistics,
        draw_counts=statistics.label_counts,
        thresholds=final_thresholds,
        ids=ids[rank_slice] if id_parts else range(start, rank_slice.stop),
        invalid_row_error=invalid_row_error,
        is_exact=not has_online_counts
        or all(communicator.all_gather(lambda: source.are_online_counts_exact(final_thresholds))),
    )
    if not id_parts or not (is_duplicate := find_duplicates(ids, keep)).any():
        return reduced
    reduced = replace(reduced, is_duplicate=torch.from_numpy(is_duplicate[rank_slice]))
    if has_online_counts and thresholds is not None:
        raise InputError(
            f"The id {ids[is_duplicate].tolist()[0]!r} recurs, but with thresholds= each row is counted on arrival. "
            "Omit thresholds to count each id once, or omit ids to count every row."
        )
    if has_online_counts:  # they already include the duplicates
        return replace(reduced, is_exact=False)
    if (has_labels := _check_duplicates(reduced, ids)) is not None and not has_labels.all():
        order = np.argsort(~has_labels if keep == "first" else has_labels, stable=True)  # an ignored row never counts
        is_duplicate[order] = find_duplicates(ids[order], keep)
        reduced = replace(reduced, is_duplicate=torch.from_numpy(is_duplicate[rank_slice]))
    parts = communicator.all_gather(lambda: compute_class_statistics(reduced.iterate_chunks(), adapter.code_count))
    statistics = reduce(add, parts)
    return replace(reduced, statistics=statistics, thresholds=statistics.thresholds)


def resolve_shared_adapter(formats: Sequence[SourceFormat], options: InputOptions) -> TaskAdapter:
    """One resolved adapter for several sources."""
    adapters = [adapter for adapter, _ in formats if adapter is not None]
    if not adapters:
        raise EmptyInputError("There are no predictions. Call update() first.")
    if len({(adapter.width, adapter.has_positions) for adapter in adapters}) > 1:
        raise InputError(f"The parts of the input differ in shape: {', '.join(sorted(set(map(str, adapters))))}.")
    for adapter in adapters:
        if adapter.from_logits is not None:
            return adapter
    totals = map(sum, zip(*(statistics for _, statistics in formats), strict=True))
    return resolve_adapter(adapters[0], InputStatistics(*totals), options)


def _summarize_source(source: RowSource, adapter: TaskAdapter) -> _RankSummary:
    statistics = source.compute_statistics(adapter)
    error, has_online_counts = source.create_invalid_row_error(adapter), source.get_online_counts() is not None
    return _RankSummary(source.sample_count, source.get_ids(), statistics, error, has_online_counts)


def _merge_errors(errors: Sequence[InvalidRowError | None]) -> InvalidRowError | None:
    """The first rank's error, with the count of all ranks."""
    first = next(filter(None, errors), None)
    if first is None or len(errors) == 1:
        return first
    return InvalidRowError(
        first.row_index,
        first.reason,
        position=first.position,
        sample_id=first.sample_id,
        rank=errors.index(first),
        invalid_count=sum(error.invalid_count for error in errors if error),
    )


def _check_duplicates(reduced: ReducedPass, ids: np.ndarray) -> np.ndarray | None:
    """Return which samples have a label that counts, or None if nothing was checked.

    A sampler may repeat a sample with other predictions, and with other labels if they have positions.
    """
    source = reduced.source
    if source.is_sampled and reduced.adapter.has_positions:
        return None

    def compute_checksums() -> np.ndarray:
        sums = torch.zeros(source.sample_count, 2, dtype=torch.float64, device="cpu")
        for rows in source.iterate_chunks():
            values = torch.stack([(rows.class_code + 1).double().sqrt(), rows.label_probability.double()], 1)
            sums.index_add_(0, reduced.locate_rows(rows.row_index)[0].cpu(), values.cpu())
        return sums.numpy()

    checksums = np.concatenate(reduced.communicator.all_gather(compute_checksums))
    first_checksums = checksums[~find_duplicates(ids)][pd.factorize(ids)[0]]
    has_labels = (checksums[:, 0] > 0) & (first_checksums[:, 0] > 0)
    for column, name in enumerate(["labels"] if source.is_sampled else ["labels", "predictions"]):
        differs = has_labels & ~np.isclose(checksums[:, column], first_checksums[:, column], rtol=1e-12, atol=0)
        if differs.any():
            raise DuplicateIdError(ids[differs].tolist()[0], int(differs.argmax()), name)
    return checksums[:, 0] > 0
