"""Builds the DataFrames of an `AuditResult` from its arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch

from cj_lightning.algorithms.confident_learning.joint import SparseJoint
from cj_lightning.data.tasks import TaskAdapter
from cj_lightning.pipeline.row_scores import RowScores

_SCORE_COLUMNS = ("error_probability", "flagged", "confidence", "variability", "suspect_share", "reviewed")


@dataclass(frozen=True)
class TableBuilder:
    adapter: TaskAdapter
    class_names: list[str]
    joint: SparseJoint
    scores: RowScores

    def build_rows(self, rows: np.ndarray | slice, identity_columns: dict[str, object]) -> pd.DataFrame:
        scores = self.scores

        def select_columns(*names: str) -> dict[str, np.ndarray]:
            return {name: column[rows] for name in names if (column := getattr(scores, name)) is not None}

        label_columns = self._build_label_columns(scores.given[rows], scores.suggested[rows])
        columns = {"id": scores.ids[rows], **select_columns("position"), **label_columns}
        columns |= select_columns(*_SCORE_COLUMNS) | identity_columns
        if scores.outlier_score is not None:
            action_codes = np.where(scores.find_outliers(rows), 2, scores.flagged[rows])
            actions = pd.Categorical.from_codes(action_codes, ["keep", "change", "drop"])
            columns |= {"outlier_score": scores.outlier_score[rows], "suggested_action": actions}
        is_view = isinstance(rows, slice)
        return pd.DataFrame(columns, index=None if is_view else rows, copy=is_view)

    def build_ranking(self) -> pd.DataFrame:
        scores = self.scores
        order = scores.rank_rows(np.arange(len(scores.ids)))
        rows = pd.DataFrame({"probability": scores.error_probability[order], "flagged": scores.flagged[order]})
        by_id = rows.groupby(pd.Index(scores.ids[order], name="id"), sort=False)
        return by_id.agg(error_probability=("probability", "first"), flagged_count=("flagged", "sum")).reset_index()

    def build_cells(self) -> pd.DataFrame:
        joint = self.joint
        codes = np.arange(len(joint.diagonal))
        given = np.concatenate([codes, joint.given.numpy()])
        true = np.concatenate([codes % joint.num_classes, joint.true.numpy()])
        calibrated = torch.cat(joint.calibrated).numpy()
        order = np.lexsort((true, given))
        order = order[calibrated[order] > 0]
        group_columns = self.adapter.describe_groups(given[order], self.class_names)
        return pd.DataFrame(
            {
                **{name: column for name, column in group_columns.items() if name == "position"},
                "given_label": given[order] % joint.num_classes,
                "true_label": true[order],
                "count": torch.cat([joint.diagonal, joint.counts]).numpy()[order],
                "calibrated": calibrated[order],
            }
        )

    def build_classes(self, overall_rate: float, stored_rates: np.ndarray | None) -> pd.DataFrame:
        """`overall_rate` is NaN if the estimate is withheld."""
        scores, joint, class_count = self.scores, self.joint, len(self.class_names)

        def sum_by_class(codes: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
            return np.bincount(self.adapter.decode_class_codes(codes)[0], weights, class_count)

        sample_counts = joint.label_counts.view(class_count, -1).sum(1).numpy()
        with np.errstate(invalid="ignore"):
            off_diagonal_share = sum_by_class(joint.given.numpy(), joint.calibrated[1].numpy()) / sample_counts
            rates = sum_by_class(scores.given, scores.error_probability) / sum_by_class(scores.given)
        if stored_rates is not None:
            rates = stored_rates
        elif self.adapter.aggregates_rows:  # each row is a sample's worst region, which is a biased sample
            rates = off_diagonal_share * overall_rate / (joint.off_diagonal_share or 1)
        return pd.DataFrame(
            {
                "label": np.arange(class_count),
                "name": self.class_names,
                "samples": sample_counts,
                "noise_rate": np.nan if np.isnan(overall_rate) else rates,
                "flagged": sum_by_class(scores.given[scores.flagged]),
                "off_diagonal_share": off_diagonal_share,
            }
        )

    def build_pairs(self, synonyms: Sequence[tuple[int, int]]) -> pd.DataFrame:
        scores, code_count = self.scores, self.adapter.code_count
        synonym_pairs = (np.array(synonyms, np.int64).reshape(-1, 2) @ [[code_count, 1], [1, code_count]]).ravel()
        rows = np.flatnonzero(scores.flagged)
        row_pairs = scores.given[rows].astype(np.int64) * code_count + scores.suggested[rows]
        indices, pairs = pd.factorize(np.concatenate([row_pairs, synonym_pairs]))
        expected_errors = np.bincount(indices[: len(rows)], scores.error_probability[rows], len(pairs))
        order = np.lexsort((pairs, -expected_errors))
        totals = {
            "expected_errors": expected_errors[order],
            "flagged": np.bincount(indices[: len(rows)], minlength=len(pairs))[order],
            "same_class": np.isin(pairs[order], synonym_pairs),
        }
        return pd.DataFrame(self._build_label_columns(*np.divmod(pairs[order], code_count)) | totals)

    @cached_property
    def _name_dtype(self) -> pd.CategoricalDtype:
        return pd.CategoricalDtype(self.adapter.get_value_names(self.class_names))

    def _build_label_columns(self, given: np.ndarray, suggested: np.ndarray) -> dict[str, object]:
        given, suggested = given.astype(np.int64), suggested.astype(np.int64)
        given_label, suggested_label = (self.adapter.decode_class_codes(codes)[1] for codes in (given, suggested))
        return self.adapter.describe_groups(given, self.class_names) | {
            "given_label": given_label,
            "suggested_label": suggested_label,
            "given_name": pd.Categorical.from_codes(given_label, dtype=self._name_dtype, validate=False),
            "suggested_name": pd.Categorical.from_codes(suggested_label, dtype=self._name_dtype, validate=False),
        }
