"""All stages for features: neighbors, duplicates and a probe, whose predictions take the usual path."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import override

import numpy as np
import pandas as pd
import torch

from cj_lightning.algorithms.confident_learning.thresholds import ClassStatistics, compute_class_statistics
from cj_lightning.algorithms.features.duplicates import DuplicatePairs, find_duplicate_pairs, group_duplicates
from cj_lightning.algorithms.features.neighbors import find_neighbors
from cj_lightning.algorithms.features.outliers import compute_outlier_scores
from cj_lightning.algorithms.features.probe import Probe
from cj_lightning.algorithms.features.vectors import UnitVectors
from cj_lightning.data.features import FeatureInput
from cj_lightning.data.input_format import InputOptions, InputStatistics
from cj_lightning.data.rows import ProbabilityRows
from cj_lightning.data.tasks import TaskAdapter, create_adapter
from cj_lightning.pipeline.audit import audit_pass
from cj_lightning.pipeline.flagging import FlagPolicy
from cj_lightning.pipeline.reduction import reduce_pass
from cj_lightning.pipeline.result import AuditResult
from cj_lightning.pipeline.sources import RowSource, SourceFormat

SHOWN_NEIGHBOR_COUNT = 5


class FeatureAnalysis:
    """The neighbors, duplicates and probe of one feature matrix."""

    @torch.inference_mode(False)  # the probe's stacking needs gradients, also inside a user's validation loop
    def __init__(self, data: FeatureInput, on_progress: Callable[[float], None] = lambda fraction: None) -> None:
        self.data = data
        with torch.autocast(data.features.device.type, enabled=False):
            self.vectors = UnitVectors(data.features, data.rows.clone())
            self.neighbors = find_neighbors(self.vectors, on_progress)
            self.class_diameter = self.vectors.estimate_class_diameter(data.labels)
            self.pairs = find_duplicate_pairs(
                self.neighbors, self.vectors.compute_relative_norms(), self.class_diameter
            )
            self.groups = group_duplicates(self.pairs, self.neighbors)
            self.probe = Probe(self.vectors, data.labels.clone(), len(data.class_names), self.neighbors, self.groups)

    def audit_labels(
        self,
        policy: FlagPolicy,
        find_reviewed_rows: Callable[[AuditResult], pd.DataFrame | None] = lambda result: None,
    ) -> AuditResult:
        data = self.data
        with torch.autocast(data.features.device.type, enabled=False):
            return audit_pass(
                reduce_pass(_ProbeSource(self)), data.class_names, policy, find_reviewed_rows, data.input_ids
            )

    def add_findings(self, result: AuditResult) -> AuditResult:
        """Add outlier scores, neighbors and duplicates to a result whose rows are those of `data`, in order."""
        with torch.autocast(self.vectors.device.type, enabled=False):
            outlier_scores = compute_outlier_scores(
                self.vectors, self.data.labels, self.neighbors, self.groups, self.class_diameter
            )
        row_scores = replace(
            result.row_scores,
            outlier_score=outlier_scores.cpu().numpy(),
            neighbor_ids=self.data.ids[self.neighbors.indices[:, :SHOWN_NEIGHBOR_COUNT].cpu().numpy()],
        )
        return replace(result, row_scores=row_scores, duplicates=self._build_duplicate_table(self.pairs))

    def _build_duplicate_table(self, pairs: DuplicatePairs) -> pd.DataFrame:
        first, second, distances = (column.cpu().numpy() for column in pairs)
        ids, labels, splits = self.data.ids, self.data.labels.cpu().numpy(), self.data.splits
        return pd.DataFrame(
            {
                "id": ids[first],
                "duplicate_id": ids[second],
                "similarity": 1 - distances**2 / max(self.vectors.mean_squared_distance, 1e-12),
                "labels_conflict": labels[first] != labels[second],
                "crosses_splits": np.zeros(len(first), bool) if splits is None else splits[first] != splits[second],
            }
        )


class _ProbeSource(RowSource):
    """The probe's predictions, computed again for each read, so that memory does not grow with N * K."""

    is_sampled = False

    def __init__(self, analysis: FeatureAnalysis) -> None:
        super().__init__(InputOptions(), validate_scores=False)
        self._analysis, self.sample_count = analysis, len(analysis.vectors)
        self._adapter = replace(create_adapter("multiclass", len(analysis.data.class_names)), from_logits=False)

    @override
    def get_format(self) -> SourceFormat:
        return SourceFormat(self._adapter, InputStatistics())

    @override
    def compute_statistics(self, adapter: TaskAdapter) -> ClassStatistics:
        return compute_class_statistics(self.iterate_chunks(), adapter.code_count)

    @override
    def get_ids(self) -> np.ndarray:
        return self._analysis.data.ids

    @override
    def iterate_chunks(self) -> Iterator[ProbabilityRows]:
        vectors, labels = self._analysis.vectors, self._analysis.data.labels
        for span in vectors.split_rows(self._adapter.width):
            probs = self._analysis.probe.predict_rows(torch.arange(span.start, span.stop, device=vectors.device))
            yield self._read_rows(probs, labels[span], span.start, self._adapter)

    @override
    def get_image_summary(self) -> None:
        return None
