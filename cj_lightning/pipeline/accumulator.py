"""A `RowSource` that is filled batch by batch."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import override

import numpy as np
import torch
from torch import Tensor

from cj_lightning.algorithms.confident_learning.counting import CellCounts
from cj_lightning.algorithms.confident_learning.thresholds import ClassStatistics, compute_class_statistics
from cj_lightning.algorithms.evidence.segmentation import SegmentationSummary, summarize_images
from cj_lightning.data.conversion import TensorLike
from cj_lightning.data.input_format import (
    InputOptions,
    InputStatistics,
    check_score_dtype,
    compute_input_statistics,
    infer_adapter,
    resolve_adapter,
    resolve_from_head,
)
from cj_lightning.data.rows import ProbabilityRows
from cj_lightning.data.sample_ids import SampleIdBuffer, convert_ids
from cj_lightning.data.tasks import TaskAdapter
from cj_lightning.pipeline.array_source import ArraySource
from cj_lightning.pipeline.buffers import DeviceBatchBuffer
from cj_lightning.pipeline.row_store import RowStore
from cj_lightning.pipeline.sinks import RowSink
from cj_lightning.pipeline.sources import RowSource, SourceFormat
from cj_lightning.utilities.chunking import BLOCK_SIZE, CHUNK_SIZE, split_matrix, split_samples
from cj_lightning.utilities.exceptions import AmbiguousInputError, InputError, InvalidRowError
from cj_lightning.utilities.tensor_buffer import GrowableTensorBuffer


class BatchAccumulator(RowSource):
    """Buffers batches, converts each full buffer to rows, sums their class statistics and passes them to `sink`.

    `adapter` is None before the first batch, and its `from_logits` is None until the first buffer is converted.
    """

    is_sampled = True

    def __init__(self, options: InputOptions, sink: RowSink | None = None, *, validate_scores: bool = True) -> None:
        super().__init__(options, validate_scores)
        self.sink = sink or RowSink()
        self.adapter: TaskAdapter | None = None
        self.buffer: DeviceBatchBuffer | None = None
        self.device = torch.device("cpu")
        self.statistics = compute_class_statistics([], 0)
        self.ids = SampleIdBuffer()
        self.image_summaries = GrowableTensorBuffer()
        self.converted_row_count = 0

    def add(self, preds: Tensor, target: Tensor, ids: TensorLike | None = None) -> None:
        """Add a batch, or raise `InputError` and add none of it."""
        adapter = self.adapter or infer_adapter(preds, target, self.options)
        sample_count = target.shape[0] if target.ndim else 1
        if self.sink.supports_report and self.sample_count and (ids is None) == bool(self.ids):
            raise InputError("Pass ids with every batch, or with none.")
        batch_ids = None if ids is None else convert_ids(ids, sample_count)
        if not sample_count:
            return
        if not preds.is_floating_point():
            check_score_dtype(preds, self.infer_batch_format(preds, target), self.options)
        if adapter.aggregates_rows:
            self._add_images(preds, target.to(preds.device), adapter)
        else:
            self.buffer_rows(*adapter.flatten(preds, target), adapter)
        self.batch_shapes += adapter.get_batch_shapes(preds, target)
        if batch_ids is not None:
            self.ids.append(batch_ids)
        self.sample_count += sample_count

    def buffer_rows(self, scores: Tensor, labels: Tensor, adapter: TaskAdapter) -> None:
        self.adapter = adapter
        if self.buffer is None or not self.buffer.can_append(scores, labels):
            self.flush()
            self.buffer, self.device = DeviceBatchBuffer(scores, labels), scores.device
        self.buffer.append(scores, labels)

    def _add_images(self, preds: Tensor, target: Tensor, adapter: TaskAdapter) -> None:
        if self.adapter is None:
            self.set_adapter(adapter := resolve_from_head(preds, target, adapter, self.options))
        self.device = preds.device
        for _, chunk_preds, chunk_target in split_samples(preds, target, CHUNK_SIZE):
            self._convert_rows(*adapter.flatten(chunk_preds, chunk_target), adapter)
            if self.sink.supports_report:
                self.image_summaries.append(*summarize_images(chunk_preds, chunk_target, adapter))

    def infer_batch_format(self, preds: Tensor, target: Tensor) -> TaskAdapter:
        """The resolved adapter, or else the one that this batch alone implies. Ambiguous scores count as logits."""
        adapter = self.adapter or infer_adapter(preds, target, self.options)
        if adapter.from_logits is not None:
            return adapter
        with contextlib.suppress(AmbiguousInputError):
            return resolve_from_head(preds, target, adapter, self.options)
        return replace(adapter, from_logits=True)

    def validate_first_batch(
        self, preds: Tensor, target: Tensor, *, validate_scores: bool
    ) -> tuple[InvalidRowError | None, int]:
        """The rows that are invalid whatever later batches imply about the format, and the number of valid rows."""
        adapter = self.infer_batch_format(preds, target)
        _, preds, target = next(split_samples(preds, target, 2 * BLOCK_SIZE))
        source = ArraySource(
            preds,
            target,
            task=adapter.name,
            from_logits=self.options.from_logits is not False,
            ignore_index=self.options.ignore_index,
            class_dim=adapter.class_dim,
            validate_args=validate_scores,
        )
        valid_count = sum(rows.row_count for rows in source.iterate_chunks())
        return source.create_invalid_row_error(source.adapter), valid_count

    def set_adapter(self, adapter: TaskAdapter) -> None:
        """Fix the format of the whole pass to a resolved `adapter`."""
        if self.adapter is None or self.adapter.from_logits is None:
            self.adapter, self.statistics = adapter, compute_class_statistics([], adapter.code_count)
        elif adapter != self.adapter:
            problem = f"Parts of the input were read as {self.adapter} and others as {adapter}."
            raise InputError(f"{problem} Pass the same task, from_logits and ignore_index for all of them.")

    def flush(self) -> None:
        """Convert the buffered batches."""
        if self.buffer and self.adapter is not None:
            if self.adapter.from_logits is None:
                self.set_adapter(resolve_adapter(self.adapter, self.get_format().statistics, self.options))
            self._convert_rows(*self.buffer.pop(), self.adapter)

    def _convert_rows(self, scores: Tensor, labels: Tensor, adapter: TaskAdapter) -> None:
        for span in split_matrix(scores):
            rows = self._read_rows(scores[span], labels[span], self.converted_row_count + span.start, adapter)
            self.statistics += compute_class_statistics([rows], adapter.code_count)
            self.sink.append(rows, adapter, self.statistics)
        self.converted_row_count += len(scores)

    def extend(self, other: BatchAccumulator, adapter: TaskAdapter) -> None:
        """Append the rows of `other`. Both are flushed with the resolved `adapter`."""
        if self.sink.supports_report and self.sample_count and other.sample_count and bool(self.ids) != bool(other.ids):
            raise InputError("Cannot merge rows that have ids with rows that have none.")
        self.compute_statistics(adapter)
        self.statistics += other.compute_statistics(adapter)
        offset = self.converted_row_count * adapter.num_groups
        for rows in other.sink.store:
            self.sink.store.append(rows._replace(row_index=rows.row_index + offset))
        if (counts := other.get_online_counts()) is not None:
            self.sink.add_counts(counts, adapter)
        if (invalid_rows := other.invalid_rows) is not None:
            self._record_invalid_rows(invalid_rows._replace(first_row_index=invalid_rows.first_row_index + offset))
        if other.image_summaries:
            self.image_summaries.append(*other.image_summaries.get_columns())
        self.ids.append(other.ids.to_array())
        self.batch_shapes += other.batch_shapes
        self.sample_count += other.sample_count
        self.converted_row_count += other.converted_row_count

    def release_rows(self) -> None:
        """Free the stored rows of a pass that will not be read again."""
        self.sink.store, self.buffer = RowStore(), None

    @override
    def get_format(self) -> SourceFormat:
        if self.buffer and self.adapter is not None and self.adapter.from_logits is None:
            return SourceFormat(self.adapter, compute_input_statistics(*self.buffer.peek(), self.adapter))
        return SourceFormat(self.adapter, InputStatistics())

    @override
    def compute_statistics(self, adapter: TaskAdapter) -> ClassStatistics:
        self.set_adapter(adapter)
        self.flush()
        return self.statistics

    @override
    def get_ids(self) -> np.ndarray | None:
        return self.ids.to_array() if self.ids else None

    @override
    def iterate_chunks(self) -> Iterator[ProbabilityRows]:
        return (rows.to(self.device) for rows in self.sink.store)

    @override
    def get_image_summary(self) -> SegmentationSummary | None:
        return SegmentationSummary(*self.image_summaries.get_columns()) if self.image_summaries else None

    @override
    def get_online_counts(self) -> CellCounts | None:
        return None if self.sink.counter is None else self.sink.counter.get_counts()

    @override
    def are_online_counts_exact(self, thresholds: Tensor) -> bool:
        return self.sink.is_exact(thresholds)
