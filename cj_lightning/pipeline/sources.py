"""The pipeline's input: one rank's rows of a pass, readable more than once."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cj_lightning.algorithms.confident_learning.counting import CellCounts
from cj_lightning.algorithms.confident_learning.thresholds import ClassStatistics
from cj_lightning.algorithms.evidence.segmentation import SegmentationSummary
from cj_lightning.data.input_format import (
    InputOptions,
    InputStatistics,
)
from cj_lightning.data.rows import InvalidRowSummary, ProbabilityRows, read_rows
from cj_lightning.data.tasks import BatchShape, TaskAdapter
from cj_lightning.utilities.exceptions import InvalidRowError


class SourceFormat(NamedTuple):
    adapter: TaskAdapter | None  # None for an empty source
    statistics: InputStatistics  # needed while `adapter.from_logits` is None


class RowSource(ABC):
    """The base class converts flattened input to rows and records the invalid ones."""

    is_sampled: ClassVar[bool]
    """Whether a sampler drew the rows: their order is arbitrary, and a sample may recur with other predictions."""

    def __init__(self, options: InputOptions, validate_scores: bool) -> None:
        self.options, self.validate_scores = options, validate_scores
        self.sample_count = 0
        self.batch_shapes: list[BatchShape] = []
        self.invalid_rows: InvalidRowSummary | None = None

    @abstractmethod
    def get_format(self) -> SourceFormat: ...

    @abstractmethod
    def compute_statistics(self, adapter: TaskAdapter) -> ClassStatistics:
        """Complete the first read of the rows, with the adapter that all ranks resolved."""

    @abstractmethod
    def get_ids(self) -> np.ndarray | None: ...

    @abstractmethod
    def iterate_chunks(self) -> Iterator[ProbabilityRows]:
        """The valid rows in cache-sized chunks, on the input's device."""

    def iterate_blocks(self) -> Iterable[ProbabilityRows]:
        """The same rows, in the largest pieces that need no further memory."""
        return self.iterate_chunks()

    @abstractmethod
    def get_image_summary(self) -> SegmentationSummary | None: ...

    def get_online_counts(self) -> CellCounts | None:
        """The counts of the rows that were counted on arrival instead of stored."""
        return None

    def are_online_counts_exact(self, thresholds: Tensor) -> bool:
        return True

    def create_invalid_row_error(self, adapter: TaskAdapter) -> InvalidRowError | None:
        if self.invalid_rows is None:
            return None
        invalid_count, row_index, reason = self.invalid_rows
        sample, position = adapter.locate_rows(torch.tensor([row_index], device="cpu"), self.batch_shapes)
        ids = self.get_ids()
        return InvalidRowError(
            int(sample),
            reason,
            position=None if position is None else int(position),
            sample_id=None if ids is None or len(ids) < self.sample_count else ids[sample.numpy()].tolist()[0],
            invalid_count=invalid_count,
        )

    def _read_rows(self, scores: Tensor, target: Tensor, offset: int, adapter: TaskAdapter) -> ProbabilityRows:
        rows, invalid_rows = read_rows(scores, target, offset, adapter, validate_scores=self.validate_scores)
        self._record_invalid_rows(invalid_rows)
        return rows

    def _record_invalid_rows(self, summary: InvalidRowSummary | None) -> None:
        if summary is not None and (first := self.invalid_rows) is not None:
            summary = first._replace(invalid_count=first.invalid_count + summary.invalid_count)
        self.invalid_rows = summary or self.invalid_rows
