"""Updates an `AuditResult` with review decisions, and selects the rows whose review is most informative."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from cj_lightning.algorithms.noise_model.model import estimate_true_accuracy
from cj_lightning.algorithms.review.probability_sample import draw_sample, find_sample
from cj_lightning.algorithms.review.recalibration import recalibrate
from cj_lightning.data.sample_ids import argsort_rows, find_rows
from cj_lightning.pipeline.result import AuditResult
from cj_lightning.pipeline.row_scores import RowScores
from cj_lightning.utilities.csv_format import parse_integer
from cj_lightning.utilities.kernels.optimized import argsort_descending

_DECIDED_PER_SKIPPED_ROW = 9
_MIN_LOW_KEPT_FRACTION = 0.1
REPRESENTATIVE_PARAMETERS = {  # for the review page, whose estimate.js repeats this module
    "decided_per_skipped_row": _DECIDED_PER_SKIPPED_ROW,
    "min_low_kept_fraction": _MIN_LOW_KEPT_FRACTION,
}


def select_review_sample(result: AuditResult, count: int, seed: int) -> np.ndarray:
    """Row indices, in the order of the draws. After a review, the same seed continues the sample."""
    scores = result.row_scores
    order = argsort_rows(scores.ids, scores.position)
    return np.take(order, draw_sample(scores.get_prior_probability()[order], scores.reviewed[order], count, seed))


def apply_review[Result: AuditResult](result: Result, reviewed: pd.DataFrame) -> Result:
    """A copy of `result` with the decisions of `reviewed` added to its earlier ones. The flags are not updated.

    `reviewed` has the columns of `Corrections.reviewed`, of which only `id` is required.
    """
    scores = _record_decisions(result.row_scores, reviewed)
    if scores.is_decided is None or scores.is_evidence is None:
        return replace(result, row_scores=scores)
    prior, is_decided = scores.get_prior_probability(), scores.is_decided
    is_wrong = is_decided & (scores.error_probability == 1)
    order = argsort_rows(scores.ids, scores.position)
    sample = find_sample(prior[order], is_decided[order])
    is_sampled = np.isin(np.arange(len(prior)), order[sample.rows] if sample else [])
    # Other decisions may follow another model, or omit the kept labels. So they can only lower the probabilities.
    masks = (scores.is_evidence & _find_representative_rows(prior, is_decided, is_wrong), scores.is_evidence)
    recalibrated = np.minimum(*(recalibrate(prior, is_wrong, mask | is_sampled) for mask in masks))
    scores = replace(scores, error_probability=np.where(is_decided, scores.error_probability, recalibrated))
    if not result.informative or scores.disagrees is None:  # for segmentation, the rate is not a mean of the rows
        return replace(result, row_scores=scores)

    # The scale is 1 unless a sampler drew the rows unevenly from the dataset that the rate describes.
    scale = (result.noise_rate + 1e-12) / (result.row_scores.error_probability.mean(dtype=float) + 1e-12)
    rate, is_kept = float(scale * scores.error_probability.mean(dtype=float)), is_decided & ~is_wrong
    low, high = prior_interval = result.prior_interval or result.noise_rate_interval
    if sample:
        low, high = np.multiply(scale, sample.compute_interval(recalibrated[order], is_wrong[order[sample.rows]]))
    else:
        high -= float(np.mean(is_kept & scores.disagrees))
    low, high = float(max(low, scale * is_wrong.mean())), float(min(high, 1, scale * (1 - is_kept.mean())))
    error_probability, disagrees = torch.from_numpy(scores.error_probability), torch.from_numpy(scores.disagrees)
    return replace(
        result,
        row_scores=scores,
        noise_rate=rate,
        noise_rate_interval=(min(low, rate), max(high, rate)),
        prior_interval=prior_interval,
        review_sample_size=len(sample.rows) if sample else 0,
        estimated_true_accuracy=estimate_true_accuracy(error_probability, disagrees, result.correction_share),
    )


def _record_decisions(scores: RowScores, reviewed: pd.DataFrame) -> RowScores:
    """An id without a position marks all rows of its sample as reviewed, but decides none of them."""
    table, ids = (
        reviewed.reset_index(drop=True).reindex(columns=["id", "position", "is_wrong", "is_evidence"]),
        scores.ids,
    )
    texts = table["id"].dropna().astype(str)  # a table that was saved or merged may have another dtype
    known_ids = texts if ids.dtype == object else pd.Series(map(parse_integer, texts), texts.index, "Int64").dropna()
    table = table.loc[known_ids.index].assign(id=known_ids.astype(ids.dtype))
    is_single_row = table["position"].notna().to_numpy() | (scores.position is None)
    is_reviewed = scores.reviewed | pd.Index(ids, dtype=ids.dtype).isin(table["id"].to_numpy()[~is_single_row])
    table = table[is_single_row]
    positions = None if scores.position is None else table["position"].to_numpy(np.int64)
    rows = find_rows(ids, scores.position, table["id"].to_numpy(), positions)
    is_reviewed[rows[rows >= 0]] = True
    has_outcome = (rows >= 0) & table["is_wrong"].notna().to_numpy()
    if not has_outcome.any():
        return replace(scores, reviewed=is_reviewed)

    def assign(column: np.ndarray | None, values: np.ndarray | bool) -> np.ndarray:
        column = np.zeros(len(ids), bool) if column is None else column.copy()
        column[rows[has_outcome]] = values
        return column

    return replace(
        scores,
        reviewed=is_reviewed,
        prior_probability=scores.get_prior_probability(),
        error_probability=assign(scores.error_probability, table["is_wrong"][has_outcome].to_numpy(bool)),
        is_decided=assign(scores.is_decided, True),
        is_evidence=assign(scores.is_evidence, table["is_evidence"][has_outcome].fillna(True).to_numpy(bool)),
    )


def _find_representative_rows(prior: np.ndarray, is_decided: np.ndarray, is_wrong: np.ndarray) -> np.ndarray:
    """The mask of the rows whose selection for review cannot have depended on their outcome, sample rows aside.

    That is the top of the ranking, as far as nearly all rows are decided. Scattered decisions below it count if they
    look like a random sample, by keeping labels in the lower half of the ranking.
    """
    ranking = argsort_descending(prior)
    run_length = np.append(0, np.where(is_decided[ranking], 1, -_DECIDED_PER_SKIPPED_ROW)).cumsum().argmax()
    is_representative = is_decided.copy()
    low_kept_count = np.count_nonzero((is_decided & ~is_wrong)[ranking[len(prior) // 2 :]])
    if low_kept_count < _MIN_LOW_KEPT_FRACTION * np.count_nonzero(is_decided[ranking[run_length:]]):
        is_representative[ranking[run_length:]] = False
    return is_representative
