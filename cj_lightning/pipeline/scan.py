"""The counting pass: the joint, each row's fixed-width evidence, and the flags of a pruning rule."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cj_lightning.algorithms.confident_learning.joint import SparseJoint
from cj_lightning.algorithms.confident_learning.pruning import PruningCandidates, PruningRule, PruningSelector
from cj_lightning.algorithms.evidence.segmentation import REGION_POSITION, SegmentationSummary
from cj_lightning.algorithms.evidence.top_k import TopKEvidence, compute_evidence
from cj_lightning.data.rows import ProbabilityRows
from cj_lightning.data.sample_ids import argsort_rows, concatenate_ids, is_increasing
from cj_lightning.data.tasks import IGNORE_INDEX, TaskAdapter
from cj_lightning.pipeline.reduction import ReducedPass
from cj_lightning.utilities.exceptions import Argument, InputError
from cj_lightning.utilities.tensor_buffer import GrowableTensorBuffer
from cj_lightning.utilities.tensors import concatenate_columns


class ImageStatistics(NamedTuple):
    ids: np.ndarray
    suspect_share: np.ndarray
    suspect_bits: np.ndarray
    low_probability_fraction: np.ndarray
    class_grids: np.ndarray


@dataclass(frozen=True)
class IndexedEvidence:
    """Evidence with each row's sample id and, where a sample has several rows, its position."""

    ids: np.ndarray
    positions: np.ndarray | None
    evidence: TopKEvidence

    def select(self, rows: np.ndarray) -> IndexedEvidence:
        if len(rows) == len(self.ids) and is_increasing(rows):
            return self
        positions = None if self.positions is None else self.positions[rows]
        return IndexedEvidence(self.ids[rows], positions, self.evidence.select(torch.from_numpy(rows)))


@dataclass(frozen=True, kw_only=True)
class PassResult:
    """One pass of all ranks."""

    adapter: TaskAdapter
    thresholds: Tensor
    joint: SparseJoint
    rows: IndexedEvidence
    images: ImageStatistics | None
    rule_flags: np.ndarray | None
    is_exact: bool
    invalid_count: int


class _RankScan(NamedTuple):
    rows: IndexedEvidence
    images: ImageStatistics | None
    candidates: PruningCandidates | None


def scan_pass[T](
    reduced: ReducedPass,
    rule: PruningRule | None,
    finalize: Callable[[PassResult], T],
    release_rows: Callable[[], None] = lambda: None,
) -> T:
    """A collective call: each rank scans its rows, the first calls `finalize` on all of them, and all get its value.

    Sampled rows are sorted by id; others keep the input's order. `release_rows` is called after the last read.
    """
    adapter = reduced.adapter
    check_rule(rule, adapter)
    buffer = GrowableTensorBuffer(0 if adapter.aggregates_rows else len(reduced.ids) * adapter.num_groups)

    def collect_evidence() -> Iterator[ProbabilityRows]:
        for rows in reduced.iterate_chunks():
            evidence = compute_evidence(rows.probs, rows.class_code)
            buffer.append(*(column.cpu() for column in (rows.row_index, *evidence)))
            yield rows

    joint = reduced.count_joint(None if adapter.aggregates_rows else collect_evidence)
    selector = None if rule is None else PruningSelector(rule, reduced.thresholds, joint)

    def scan_rank() -> _RankScan:
        nonlocal buffer
        summary = reduced.source.get_image_summary()
        rows, images = (_index_rows(reduced, buffer), None) if summary is None else _index_images(reduced, summary)
        buffer = GrowableTensorBuffer()
        candidates = None if selector is None else _collect_candidates(reduced, rows, selector)
        release_rows()
        return _RankScan(rows, images, candidates)

    def merge_ranks(scans: list[_RankScan]) -> T:
        result = _merge_scans(reduced, scans, joint, selector)
        scans.clear()
        return finalize(result)

    return reduced.communicator.gather_reduce_broadcast(scan_rank, merge_ranks)


def _get_ids(reduced: ReducedPass, samples: Tensor) -> np.ndarray:
    ids = reduced.ids
    return samples.numpy() + ids.start if isinstance(ids, range) else ids[samples.numpy()]


def _index_rows(reduced: ReducedPass, buffer: GrowableTensorBuffer) -> IndexedEvidence:
    if not buffer:
        empty = torch.zeros(0, reduced.adapter.num_classes, device="cpu")
        buffer.append(empty[:, 0].long(), *compute_evidence(empty, empty[:, 0]))
    row_indices, *columns = buffer.get_compact_columns()
    samples, positions = reduced.locate_rows(row_indices)
    position_array = None if positions is None else positions.int().numpy()
    return IndexedEvidence(_get_ids(reduced, samples), position_array, TopKEvidence(*columns))


def _index_images(reduced: ReducedPass, summary: SegmentationSummary) -> tuple[IndexedEvidence, ImageStatistics]:
    if reduced.is_duplicate is not None:
        summary = summary._replace(labels=summary.labels.masked_fill(reduced.is_duplicate[:, None], IGNORE_INDEX))
    samples, positions, evidence = summary.compute_evidence()
    kept = samples[positions == REGION_POSITION]
    columns = summary.suspect_share, summary.suspect_bits, summary.low_probability_fraction, summary.class_grids
    images = ImageStatistics(_get_ids(reduced, kept), *(column[kept].numpy() for column in columns))
    return IndexedEvidence(_get_ids(reduced, samples), positions.int().numpy(), evidence), images


def _get_report_order(reduced: ReducedPass, rows: IndexedEvidence) -> np.ndarray:
    return argsort_rows(rows.ids, rows.positions) if reduced.source.is_sampled else np.arange(len(rows.ids))


def _invert_permutation(order: np.ndarray) -> Tensor:
    indices = torch.arange(len(order), device="cpu")
    return torch.empty_like(indices).index_copy_(0, torch.from_numpy(order), indices)


def _collect_candidates(reduced: ReducedPass, rows: IndexedEvidence, selector: PruningSelector) -> PruningCandidates:
    """Ties are broken in the report's order, so they do not depend on the sampler. `row` indexes `rows`."""
    order = _get_report_order(reduced, rows)

    def renumber_rows() -> Iterator[ProbabilityRows]:
        remaining = _invert_permutation(order)
        for chunk in reduced.iterate_chunks():
            yield chunk._replace(row_index=remaining[: chunk.row_count].to(chunk.probs.device))
            remaining = remaining[chunk.row_count :]

    candidates = selector.collect_candidates(renumber_rows())
    return candidates._replace(row=torch.from_numpy(order)[candidates.row])


def _merge_scans(
    reduced: ReducedPass, scans: Sequence[_RankScan], joint: SparseJoint, selector: PruningSelector | None
) -> PassResult:
    positions = [scan.rows.positions for scan in scans if scan.rows.positions is not None]
    rows = IndexedEvidence(
        concatenate_ids([scan.rows.ids for scan in scans]),
        np.concatenate(positions) if positions else None,
        TopKEvidence(*concatenate_columns(scan.rows.evidence for scan in scans)),
    )
    order, rule_flags = _get_report_order(reduced, rows), None
    if selector is not None:
        report_indices = _invert_permutation(order).split([len(scan.rows.ids) for scan in scans])
        parts = [
            scan.candidates._replace(row=indices[scan.candidates.row])
            for scan, indices in zip(scans, report_indices, strict=True)
            if scan.candidates is not None
        ]
        rule_flags = selector.select_issues(parts, len(order)).numpy()
    images = [scan.images for scan in scans if scan.images is not None]
    return PassResult(
        adapter=reduced.adapter,
        thresholds=reduced.thresholds,
        joint=joint,
        rows=rows.select(order),
        images=ImageStatistics(*map(np.concatenate, zip(*images, strict=True))) if images else None,
        rule_flags=rule_flags,
        is_exact=reduced.is_exact,
        invalid_count=reduced.invalid_row_error.invalid_count if reduced.invalid_row_error else 0,
    )


def check_rule(rule: PruningRule | None, adapter: TaskAdapter) -> None:
    if rule is not None and adapter.aggregates_rows:
        raise InputError(Argument("rule", rule.name), f" flags rows, but {adapter.name} flags samples. Omit it.")
