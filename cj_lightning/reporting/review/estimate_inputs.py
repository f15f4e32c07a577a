"""What estimate.js needs to repeat `pipeline.review.apply_review` after each decision, in a size independent of N."""

from itertools import takewhile

import numpy as np
import torch

from cj_lightning.algorithms.review import probability_sample, recalibration
from cj_lightning.data.sample_ids import argsort_rows
from cj_lightning.pipeline.result import AuditResult
from cj_lightning.pipeline.review import REPRESENTATIVE_PARAMETERS, select_review_sample
from cj_lightning.utilities.kernels.optimized import argsort_descending

_MEASUREMENT_COUNT = 200
_SEED = 0  # the default of `sample_for_review`
_PROPOSAL_COUNT = 20_000  # at least 1 in 10 is accepted
_BINS_PER_LOG_ODDS = 8


def select_measurement_rows(result: AuditResult) -> list[int]:
    """Return the rows of `sample_for_review`, or none if decisions cannot change the noise rate."""
    is_measurable = result.informative and result.row_scores.disagrees is not None
    return select_review_sample(result, _MEASUREMENT_COUNT, _SEED).tolist() if is_measurable else []


def build_estimate_inputs(result: AuditResult, page_rows: list[int]) -> dict[str, object]:
    """`rows` describes `page_rows`, and then the rows that were reviewed before the page was written."""
    scores, prior = result.row_scores, result.row_scores.get_prior_probability()
    rows = np.concatenate([page_rows, np.flatnonzero(scores.reviewed)]).astype(np.int64)
    ranks = np.empty(len(prior), np.int64)
    ranks[argsort_descending(prior)] = np.arange(len(prior))
    columns = {"prior": prior[rows], "rank": ranks[rows]}
    if scores.disagrees is not None:
        columns["disagrees"] = scores.disagrees[rows]
    if scores.is_decided is not None and scores.is_evidence is not None:
        columns["is_wrong"] = np.where(scores.is_decided[rows], scores.error_probability[rows] == 1, np.array(None))
        columns["is_evidence"] = scores.is_evidence[rows] | ~scores.is_decided[rows]
    return {
        "parameters": recalibration.get_parameters() | probability_sample.get_parameters() | REPRESENTATIVE_PARAMETERS,
        "histogram": _compute_histogram(prior),
        "rows": {name: column.tolist() for name, column in columns.items()},
        "draws": _list_draws(result, rows),
        "prior_interval": result.prior_interval or result.noise_rate_interval,
    }


def _compute_histogram(probabilities: np.ndarray) -> list[tuple[float, int]]:
    """Return the mean probability and the row count of each non-empty bin of log odds."""
    log_odds = torch.from_numpy(probabilities).logit(1e-7).numpy()
    bins = ((log_odds - log_odds.min()) * _BINS_PER_LOG_ODDS).astype(np.int64)
    counts, sums = np.bincount(bins), np.bincount(bins, probabilities)
    return [(total / count, count) for total, count in zip(sums.tolist(), counts.tolist(), strict=True) if count]


def _list_draws(result: AuditResult, rows: np.ndarray) -> list[int]:
    """Return the sample's draws, with repeats, as indices in `rows`, up to the first draw of any other row."""
    scores, indices = result.row_scores, {row: index for index, row in enumerate(rows.tolist())}
    order = argsort_rows(scores.ids, scores.position)
    draws = probability_sample.list_draws(scores.get_prior_probability()[order], _PROPOSAL_COUNT, _SEED)
    return [indices[row] for row in takewhile(indices.__contains__, order[draws].tolist())]
