"""What a `BatchAccumulator` does with validated rows: store them for the counting pass, or count them on arrival."""

from typing import ClassVar, override

import torch
from torch import Tensor

from cj_lightning.algorithms.confident_learning.counting import CellCounts, JointCounter
from cj_lightning.algorithms.confident_learning.thresholds import ClassStatistics
from cj_lightning.data.rows import ProbabilityRows
from cj_lightning.data.tasks import TaskAdapter
from cj_lightning.pipeline.row_store import RowStore


class RowSink:
    """Stores every row."""

    supports_report: ClassVar[bool] = True

    def __init__(self) -> None:
        self.store = RowStore()
        self.counter: JointCounter | None = None  # of the rows that are not in `store`

    def append(self, rows: ProbabilityRows, adapter: TaskAdapter, statistics: ClassStatistics) -> None:
        """`statistics` covers the pass so far."""
        self.store.append(rows)

    def add_counts(self, counts: CellCounts, adapter: TaskAdapter) -> None:
        self._ensure_counter(adapter).add_counts(counts)

    def is_exact(self, thresholds: Tensor) -> bool:
        """Whether `counter` agrees with a counting pass with the final `thresholds`."""
        return True

    def _ensure_counter(self, adapter: TaskAdapter) -> JointCounter:
        if self.counter is None:
            self.counter = JointCounter(adapter.num_classes, adapter.code_count)
        return self.counter


class CountingSink(RowSink):
    """Counts each row with fixed thresholds, and stores nothing."""

    supports_report = False

    def __init__(self, thresholds: Tensor) -> None:
        super().__init__()
        self._thresholds = thresholds

    @override
    def append(self, rows: ProbabilityRows, adapter: TaskAdapter, statistics: ClassStatistics) -> None:
        self._ensure_counter(adapter).add_rows(rows, self._thresholds)


class BoundedSink(RowSink):
    """Stores rows, unless they exceed the memory budget and the report does not need them, as with pixels.

    It then counts all rows on arrival, with `previous_thresholds` or else the running ones.
    """

    def __init__(self, previous_thresholds: Tensor | None) -> None:
        super().__init__()
        self._previous_thresholds = previous_thresholds

    @override
    def append(self, rows: ProbabilityRows, adapter: TaskAdapter, statistics: ClassStatistics) -> None:
        if self.counter is None and not (adapter.aggregates_rows and self.store.is_over_budget):
            self.store.append(rows)
            return
        thresholds = self._previous_thresholds
        if thresholds is None or thresholds.shape != statistics.label_counts.shape:  # another model's
            thresholds, self._previous_thresholds = statistics.thresholds, None
        for chunk in (*self.store, rows):
            self._ensure_counter(adapter).add_rows(chunk.to(rows.probs.device), thresholds)
        self.store = RowStore()

    @override
    def is_exact(self, thresholds: Tensor) -> bool:
        previous = self._previous_thresholds
        return self.counter is None or (previous is not None and torch.allclose(previous, thresholds, 1e-12, 0))
