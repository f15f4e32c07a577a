"""The per-row arrays of an `AuditResult`."""

from dataclasses import dataclass

import numpy as np

from cj_lightning.utilities.kernels.optimized import argsort_descending


@dataclass(frozen=True, kw_only=True)
class RowScores:
    """Arrays with one element per row of `samples`. `given` and `suggested` are class codes."""

    ids: np.ndarray
    position: np.ndarray | None
    given: np.ndarray
    suggested: np.ndarray
    error_probability: np.ndarray
    confidence: np.ndarray
    flagged: np.ndarray
    reviewed: np.ndarray
    disagrees: np.ndarray | None = None  # whether the prediction differs from the label; None for images
    prior_probability: np.ndarray | None = None  # `error_probability` before any decision
    is_decided: np.ndarray | None = None  # reviewed with a known outcome, which `error_probability` then holds
    is_evidence: np.ndarray | None = None  # decided, and so far as known representative of undecided rows
    variability: np.ndarray | None = None
    suspect_share: np.ndarray | None = None
    suspect_bits: np.ndarray | None = None  # a coarse mask per image, packed along its last axis
    class_grids: np.ndarray | None = None  # per image, its coarse given and predicted masks; negative where unknown
    outlier_score: np.ndarray | None = None
    neighbor_ids: np.ndarray | None = None  # (N, k): the ids of each row's nearest rows, nearest first

    def find_outliers(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The mask of the `rows` that lie far from every class; very far, if the predictions confirm their label."""
        if self.outlier_score is None:
            return np.zeros_like(self.flagged[rows])
        return (self.outlier_score[rows] > np.where(self.confidence[rows] < 0.5, 0.5, 0.95)) & ~self.reviewed[rows]

    def get_prior_probability(self) -> np.ndarray:
        return self.error_probability if self.prior_probability is None else self.prior_probability

    def rank_rows(self, rows: np.ndarray, limit: int | None = None) -> np.ndarray:
        """At most `limit` of the indices `rows`, by descending error probability. Ties keep their order."""
        probabilities = self.error_probability[rows]
        if limit is not None and 0 < limit < len(rows):
            is_shortlisted = probabilities >= np.partition(probabilities, -limit)[-limit]
            rows, probabilities = rows[is_shortlisted], probabilities[is_shortlisted]
        return rows[argsort_descending(probabilities)[:limit]]
