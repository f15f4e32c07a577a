"""A probability sample of rows that can be recognized from the decided rows alone, and its confidence interval.

A seed defines a sequence of proposals: a uniformly drawn row, and a threshold. A proposal is accepted if the row's
weight exceeds the threshold. So every prefix is a sample with replacement, with probabilities proportional to the
weights. There are few enough seeds to test them all. Changing the sequence would invalidate users' samples.
"""

import math
from typing import NamedTuple

import numpy as np

_SEED_COUNT = 1024
_MIN_WEIGHT = 0.06
_MAX_WEIGHT = 0.5 + _MIN_WEIGHT
_SCREENED_PROPOSAL_COUNT = 512  # per seed
_DECIDED_FRACTION = 0.95  # expected of a sample's rows; reviewers may skip a few
_MAX_GAIN = 0.5  # per decided draw, which limits the skipped rows to about 1 in 7
_MIN_LOG_LIKELIHOOD_RATIO = math.log(_SEED_COUNT / 1e-3)  # a false positive rate of at most 1 in 1,000
_NORMAL_QUANTILE = 1.96


class ProbabilitySample(NamedTuple):
    rows: np.ndarray  # decided and distinct
    inclusion_probabilities: np.ndarray  # of all rows

    def compute_interval(self, probabilities: np.ndarray, is_wrong: np.ndarray) -> tuple[float, float]:
        """The 95% confidence interval of the noise rate, from the outcomes `is_wrong` of `rows`.

        The difference estimator corrects the mean of all `probabilities` by the weighted residuals of the sample.
        """
        weights = 1 / self.inclusion_probabilities
        residuals = is_wrong - probabilities[self.rows]
        total = probabilities.sum(dtype=float) + residuals @ weights[self.rows]
        # Errors are rare in the rows with the largest weights, and a sample without any underestimates the variance.
        sample_variance = residuals**2 @ (weights * (weights - 1))[self.rows]
        variance = max(sample_variance, (probabilities * (1 - probabilities)) @ (weights - 1))
        low = total - _NORMAL_QUANTILE * math.sqrt(variance)
        high = total + _NORMAL_QUANTILE * math.sqrt(variance + weights.max() * (weights.max() - 1))
        return float(low) / len(weights), float(high) / len(weights)


def draw_sample(probabilities: np.ndarray, is_reviewed: np.ndarray, count: int, seed: int) -> np.ndarray:
    """The first `count` distinct unreviewed rows of the seed's sequence, or all of them if there are fewer."""
    count = min(count, int(np.count_nonzero(~is_reviewed)))
    proposal_count = 4 * count
    while True:
        rows = list_draws(probabilities, proposal_count, seed)
        rows = rows[~is_reviewed[rows]]
        first_indices = np.unique(rows, return_index=True)[1]
        if len(first_indices) >= count:
            return np.take(rows, np.sort(first_indices)[:count])
        proposal_count *= 2


def find_sample(probabilities: np.ndarray, is_decided: np.ndarray) -> ProbabilitySample | None:
    """The longest prefix of a seed's sequence whose rows are decided too often for chance.

    A sample that was drawn with other probabilities, as before retraining, still contains a smaller uniform one:
    the proposals that any weight accepts.
    """
    screened = _propose_rows(np.arange(_SEED_COUNT)[:, None], _SCREENED_PROPOSAL_COUNT, len(is_decided))
    for weights in (_compute_weights(probabilities), np.full(len(is_decided), _MIN_WEIGHT)):
        chance = weights @ is_decided / weights.sum()
        if not 0 < chance < _DECIDED_FRACTION:
            continue
        gain, loss = (
            min(math.log(_DECIDED_FRACTION / chance), _MAX_GAIN),
            math.log((1 - _DECIDED_FRACTION) / (1 - chance)),
        )
        row_scores = np.where(is_decided, gain, loss)
        seed = _score_prefixes(*screened, weights, row_scores).max(1).argmax()
        proposal_count = _SCREENED_PROPOSAL_COUNT + 4 * int(is_decided.sum() * _MAX_WEIGHT / _MIN_WEIGHT)
        rows, thresholds = _propose_rows(np.array(seed), proposal_count, len(weights))
        scores = _score_prefixes(rows, thresholds, weights, row_scores)
        if scores.max() >= _MIN_LOG_LIKELIHOOD_RATIO:
            rows, thresholds = rows[: scores.argmax() + 1], thresholds[: scores.argmax() + 1]
            draws = rows[(weights[rows] > thresholds) & is_decided[rows]]
            inclusion_probabilities = -np.expm1(len(draws) * np.log1p(-weights / weights.sum()))
            return ProbabilitySample(np.unique(draws), inclusion_probabilities)
    return None


def list_draws(probabilities: np.ndarray, proposal_count: int, seed: int) -> np.ndarray:
    """The accepted rows, with repeats, among the first proposals of the seed's sequence."""
    rows, thresholds = _propose_rows(np.array(seed % _SEED_COUNT), proposal_count, len(probabilities))
    return np.compress(_compute_weights(probabilities[rows]) > thresholds, rows)


def get_parameters() -> dict[str, object]:
    """The constants for the review page, whose estimate.js repeats `find_sample` for one seed."""
    return {
        "min_weight": _MIN_WEIGHT,
        "decided_fraction": _DECIDED_FRACTION,
        "max_gain": _MAX_GAIN,
        "min_log_likelihood_ratio": _MIN_LOG_LIKELIHOOD_RATIO,
        "normal_quantile": _NORMAL_QUANTILE,
    }


def _compute_weights(probabilities: np.ndarray) -> np.ndarray:
    """Neyman allocation, with a floor for the errors that the model is confident about."""
    return np.add(np.sqrt(probabilities * (1 - probabilities)), _MIN_WEIGHT, dtype=float)


def _propose_rows(seeds: np.ndarray, count: int, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows and thresholds from SplitMix64. NumPy's generators do not promise the same sequence in every version."""
    bits = ((seeds.astype(np.uint64) << 40) + np.arange(1, count + 1, dtype=np.uint64)) * 0x9E3779B97F4A7C15
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    bits ^= bits >> 31
    return ((bits >> 32) * row_count >> 32).astype(np.int64), (bits & 0xFFFFFFFF) * (_MAX_WEIGHT / 2**32)


def _score_prefixes(
    rows: np.ndarray, thresholds: np.ndarray, weights: np.ndarray, row_scores: np.ndarray
) -> np.ndarray:
    return np.cumsum(row_scores[rows] * (weights[rows] > thresholds), -1)
