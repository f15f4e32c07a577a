"""Measures whether label errors are more frequent on ambiguous samples, as those of people are."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from cj_lightning.algorithms.evidence.top_k import TopKEvidence
from cj_lightning.algorithms.noise_model.candidates import Candidates
from cj_lightning.algorithms.noise_model.class_index import ClassIndex
from cj_lightning.algorithms.noise_model.config import NoiseModelConfig
from cj_lightning.algorithms.noise_model.fitting import ClassConditionalFit
from cj_lightning.utilities.kernels.optimized import find_top_columns, take

_MIN_LOG_RATIO = -8.0  # smaller ratios are outliers: exact zeros, or the tail of an overconfident model
_INTERVAL_STANDARD_ERRORS = 2


class AmbiguityStatistics(NamedTuple):
    """Rates are fractions of all rows."""

    base_rate: float
    """The noise rate of the class-conditional fit."""
    disagreement_rate: float
    """Of the rows whose most probable true class is not their label."""
    undetected_rate: float
    """Of the other rows, weighted by the probability that their label is not their true class."""
    look_alike_rate: float
    """Of the flips to a candidate class that the overlap of the two classes can explain."""
    flip_slope: float
    """The increase of a flip's log rate per standard deviation of the model's log probability for that label."""
    flip_slope_error: float

    def compute_strength(self, config: NoiseModelConfig, standard_errors: float = 0) -> float:
        """From 0, for class-conditional noise, to 1, for errors that depend on ambiguity as those of people do."""
        slope = self.flip_slope + standard_errors * self.flip_slope_error
        strength = config.slope_weight * slope + config.look_alike_weight * self.look_alike_rate
        return min(max(strength - config.strength_offset, 0.0), 1.0)

    def estimate_rate(self, config: NoiseModelConfig) -> float:
        """Extrapolate from the unambiguous rows, on which the flips were counted, to all rows."""
        strength = self.compute_strength(config)
        wrong = self.base_rate * math.pow(config.odds_multiplier, strength)
        rate = max(wrong / (wrong + 1 - self.base_rate), config.min_error_share * strength * self.disagreement_rate)
        return min(rate, max(self.base_rate, self.disagreement_rate))

    def compute_bounds(self, row_count: int, config: NoiseModelConfig) -> tuple[float, float]:
        """From the flips that the model's mistakes cannot explain, to all disagreements and some agreements."""
        high = max(self.disagreement_rate, self.base_rate)
        margin = _INTERVAL_STANDARD_ERRORS * math.sqrt((high * (1 - high) + 2 / row_count) / row_count)
        mistake_share = (self.flip_slope + self.flip_slope_error) / (config.clean_slope * (1 - high) + 1e-9)
        low = self.base_rate * (1 - max(mistake_share, 0))
        high += self.compute_strength(config) * self.undetected_rate
        return max(low - margin, 0.0), min(high + margin, 1.0)


class MarginAdjustment(NamedTuple):
    """Directs the additional errors to the rows whose label the model contradicts."""

    step: float
    slope: float

    @classmethod
    def create(cls, strength: float, look_alike_share: float, config: NoiseModelConfig) -> Self:
        return cls(strength * config.disagreement_log_odds, strength * look_alike_share * config.margin_weight)

    def compute_log_odds(self, evidence: TopKEvidence) -> Tensor:
        margin = evidence.alternative_probabilities[:, 0] - evidence.label_probability
        margin_log_odds = (1 + margin).clamp_(min=1e-6).div_((1 - margin).clamp_(min=1e-6)).log_()
        return margin_log_odds.mul_(self.slope).add_(margin.sign_(), alpha=self.step / 2)


def measure_ambiguity(
    rows: Candidates, weights: Tensor, total_weight: float, fit: ClassConditionalFit, index: ClassIndex
) -> AmbiguityStatistics:
    label_probs, error_probability = fit.true_probs[-2], fit.error_probability  # if the label is a candidate
    disagrees = (label_probs < fit.true_probs[:-1].amax(0)).float().maximum(rows.is_other[-1])
    undetected = (1 - label_probs) * (1 - disagrees)
    look_alike = error_probability * (1 - rows.is_other[-1]) * fit.look_alike_share
    rates = torch.stack([error_probability, disagrees, undetected, look_alike]) @ weights / total_weight
    return AmbiguityStatistics._make([*rates.tolist(), *_measure_flip_slope(rows, weights, fit, index)])


def _measure_flip_slope(
    rows: Candidates, weights: Tensor, fit: ClassConditionalFit, index: ClassIndex
) -> tuple[float, float]:
    """A Poisson regression within each pair (best class, other candidate): the slope and its standard error.

    A candidate's weight falls with its probability of being the true class, so the model's mistakes barely count.
    """
    true_probs, transitions = fit.true_probs, fit.counted_transitions
    best_index = find_top_columns(true_probs[:-1].T, 1).T
    best = rows.classes.gather(0, best_index)
    # The residual class uses the cell of (best, best), which is otherwise unused.
    cells = index.get_columns(torch.cat([rows.classes, best])) + best * index.width
    residual_rates = take(transitions.uniform_rates, best) * (index.group_size - len(rows.classes))
    rates = torch.cat([transitions.get_rates(best, cells[:-1]), residual_rates])
    cell_weights = rates.div_(rates + true_probs + 1e-30).square_().scatter_(0, best_index, 0.0).mul_(weights)
    flips = torch.cat([1 - rows.is_other, rows.is_other[-1:]]).mul_(cell_weights)
    log_ratios = torch.nn.functional.pad(rows.log_ratios, (0, 0, 0, 1)) - rows.log_ratios.gather(0, best_index)
    log_ratios.clamp_(min=_MIN_LOG_RATIO)

    exposures = index.sum_by_pair(cells, cell_weights).add_(1e-9)
    deviations = log_ratios.sub_(take(index.sum_by_pair(cells, cell_weights * log_ratios).div_(exposures), cells))
    expected_flips = take(index.sum_by_pair(cells, flips).div_(exposures), cells).mul_(cell_weights)
    flip_count, score = float(flips.sum()) + 1e-9, float((flips * deviations).sum())
    information = float(expected_flips.mul_(deviations.square_()).sum()) + 1e-6 * flip_count
    return score / math.sqrt(information * flip_count), 1 / math.sqrt(flip_count)
