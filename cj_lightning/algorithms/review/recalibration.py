"""Refits error probabilities to the outcomes of reviewed rows."""

import numpy as np

# The shift of the log odds is linear between these knots, and constant beyond them. Its Gaussian prior correlates
# neighboring knots only weakly, so a review of the highest probabilities says little about the lowest.
_KNOTS = np.array([-9.0, -6.0, -3.0, 0.0, 3.0, 6.0])
_PRIOR_STANDARD_DEVIATION = 2.0
_PRIOR_CORRELATION_LENGTH = 4.0
_MIN_SLOPE = 0.1  # of the new log odds in the old ones, so that the ranking is preserved
_MAX_LOG_ODDS = 16.0
_MAX_STEP_COUNT = 50


def recalibrate(probabilities: np.ndarray, is_wrong: np.ndarray, is_evidence: np.ndarray) -> np.ndarray:
    """New `probabilities`, fitted to `is_wrong` in the rows of the mask `is_evidence`.

    >>> recalibrate(np.array([0.9] * 20 + [0.01]), np.zeros(21, bool), np.arange(21) < 10)[[0, -1]].round(3)
    array([0.129, 0.003])
    """
    if not is_evidence.any():
        return probabilities
    with np.errstate(divide="ignore"):
        log_odds = np.log(probabilities / (1 - probabilities), dtype=float).clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)
    values = _KNOTS + _fit_shifts(log_odds[is_evidence], is_wrong[is_evidence])
    values = np.minimum.accumulate((values - _MIN_SLOPE * _KNOTS)[::-1])[::-1] + _MIN_SLOPE * _KNOTS
    return _compute_sigmoid(log_odds + np.interp(log_odds, _KNOTS, values - _KNOTS)).astype(probabilities.dtype)


def get_parameters() -> dict[str, object]:
    """The constants for the review page, whose recalibration.js repeats this module."""
    limits = {"min_slope": _MIN_SLOPE, "max_log_odds": _MAX_LOG_ODDS, "max_step_count": _MAX_STEP_COUNT}
    return {"knots": _KNOTS.tolist(), "precision": _compute_prior_precision().tolist(), **limits}


def _compute_prior_precision() -> np.ndarray:
    correlation = np.exp(-np.abs(_KNOTS[:, None] - _KNOTS) / _PRIOR_CORRELATION_LENGTH)
    return np.linalg.inv(correlation * _PRIOR_STANDARD_DEVIATION**2)


def _fit_shifts(log_odds: np.ndarray, is_wrong: np.ndarray) -> np.ndarray:
    """The most probable shift at each knot: a logistic regression by damped Newton steps."""
    features = np.stack([np.interp(log_odds, _KNOTS, unit) for unit in np.eye(len(_KNOTS))])
    precision, shifts = _compute_prior_precision(), np.zeros(len(_KNOTS))
    for _ in range(_MAX_STEP_COUNT):
        probabilities = _compute_sigmoid(log_odds + shifts @ features)
        information = features * (probabilities * (1 - probabilities)) @ features.T + precision
        step = np.linalg.solve(information, features @ (is_wrong - probabilities) - precision @ shifts)
        shifts += step / max(np.abs(step).max(), 1)
        if np.abs(step).max() < 1e-6:
            break
    return shifts


def _compute_sigmoid(log_odds: np.ndarray) -> np.ndarray:
    return np.reciprocal(1 + np.exp(-log_odds))
