"""Combines the class-conditional fit and the dependence on ambiguity into error probabilities and a noise rate."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from cj_lightning.algorithms.evidence.top_k import TopKEvidence
from cj_lightning.algorithms.noise_model.ambiguity import AmbiguityStatistics, MarginAdjustment, measure_ambiguity
from cj_lightning.algorithms.noise_model.calibration import TrueClassCalibrator
from cj_lightning.algorithms.noise_model.candidates import Candidates, find_candidates
from cj_lightning.algorithms.noise_model.class_index import ClassIndex
from cj_lightning.algorithms.noise_model.config import DEFAULT_CONFIG, NoiseModelConfig
from cj_lightning.algorithms.noise_model.fitting import fit_class_conditional
from cj_lightning.algorithms.noise_model.informativeness import find_informative_groups
from cj_lightning.algorithms.noise_model.sampling import draw_fitting_sample
from cj_lightning.algorithms.noise_model.transitions import Transitions
from cj_lightning.utilities.kernels.optimized import take

_COMPRESSED_LOG_ODDS = 4.0  # higher log odds grow logarithmically, or float32 would round the probabilities to ties
_UNINFORMATIVE_SCALE = 0.05
_CHUNK_ROWS = 1 << 12


@dataclass(frozen=True, kw_only=True)
class NoiseModel:
    """How labels go wrong in one set of predictions, and what those predictions say about the true class.

    >>> from cj_lightning.algorithms.evidence.top_k import compute_evidence
    >>> probs = torch.tensor([[0.9, 0.1], [0.1, 0.9]]).repeat_interleave(100, 0)
    >>> labels = torch.tensor([1] * 10 + [0] * 90 + [1] * 90 + [0] * 10)
    >>> evidence = compute_evidence(probs, labels)
    >>> error_probability, suggested = NoiseModel.fit(evidence, num_classes=2).compute_posterior(evidence)
    >>> int(select_default_flags(error_probability).sum())
    20
    """

    is_informative: bool
    """False if the predictions are too close to chance to score the labels."""
    ambiguity: AmbiguityStatistics
    correction_share: float
    """P(the prediction is the true class | the label is wrong and differs from the prediction)."""
    config: NoiseModelConfig
    _index: ClassIndex
    _calibrator: TrueClassCalibrator
    _transitions: Transitions
    _class_scales: Tensor  # 1, or a small factor on the probabilities of a group that is close to chance
    _adjustment: MarginAdjustment
    _offset: float

    @classmethod
    def fit(
        cls,
        evidence: TopKEvidence,
        num_classes: int,
        num_groups: int = 1,
        config: NoiseModelConfig = DEFAULT_CONFIG,
        is_informative: Tensor | None = None,
    ) -> Self:
        """Fit to CPU evidence. The result does not depend on the order of the rows.

        `is_informative`, a mask of the groups, replaces the test against chance.
        """
        evidence = evidence if len(evidence.given_class) else _create_blank_row(evidence)
        index = ClassIndex(num_classes, num_groups)
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            sample, weights = draw_fitting_sample(evidence, index, config.sample_size)
            if is_informative is None:
                is_informative = find_informative_groups(sample, weights, index)
            class_scales = is_informative.float().clamp(min=_UNINFORMATIVE_SCALE).repeat_interleave(num_classes)
            rows = find_candidates(sample, index)
            fit = fit_class_conditional(rows, weights, index, config)
            row_scales, total_weight = take(class_scales, rows.given), float(weights.sum())
            ambiguity = measure_ambiguity(rows, weights * row_scales, total_weight, fit, index)

            likelihood = fit.transitions.compute_likelihood(rows)
            adjustment = MarginAdjustment.create(ambiguity.compute_strength(config), fit.look_alike_share, config)
            log_odds = likelihood.compute_log_odds(fit.true_probs)
            log_odds += adjustment.compute_log_odds(sample)
            offset = _solve_offset(log_odds, weights * row_scales / total_weight, ambiguity.estimate_rate(config))
            errors = log_odds.add_(offset).sigmoid_() * weights
            return cls(
                is_informative=bool(is_informative.any()),
                ambiguity=ambiguity,
                correction_share=_compute_correction_share(fit.true_probs * likelihood.wrong, errors, rows, sample),
                config=config,
                _index=index,
                _calibrator=fit.calibrator,
                _transitions=fit.transitions,
                _class_scales=class_scales,
                _adjustment=adjustment,
                _offset=offset,
            )

    def compute_posterior(self, evidence: TopKEvidence) -> tuple[Tensor, Tensor]:
        """Each row's probability of a wrong label, and its most probable other class. Any rows may be scored."""
        error_probability = torch.empty_like(evidence.label_probability)
        suggested = torch.empty_like(evidence.given_class)
        for start in range(0, len(suggested), _CHUNK_ROWS):
            rows = slice(start, start + _CHUNK_ROWS)
            error_probability[rows], suggested[rows] = self._score_chunk(evidence.select(rows))
        return error_probability, suggested

    def estimate_noise_rate(self, error_probability: Tensor) -> tuple[float, float, float]:
        """The mean `error_probability` of the fitted rows, and the lowest and highest rate that they allow."""
        rate = float(error_probability.sum(dtype=torch.float64)) / max(len(error_probability), 1)
        if not self.is_informative:
            return rate, 0.0, 1.0
        low, high = self.ambiguity.compute_bounds(len(error_probability), self.config)
        return rate, min(low, rate), max(high, rate)

    def compute_short_list_threshold(self, error_probability: Tensor, disagreement_count: int) -> float:
        """The probability above which rows are flagged even if fewer flags would have a higher expected F1 score.

        If errors may depend on ambiguity, the rate of nearly clean labels is too uncertain to justify a shorter list.
        """
        share = self.config.short_list_share * self.ambiguity.compute_strength(self.config, standard_errors=1)
        count = round(share * (disagreement_count + float(error_probability.sum(dtype=torch.float64))))
        count = min(count, self.config.short_list_limit, len(error_probability) - 1)
        threshold = float(np.partition(error_probability.numpy(), -1 - count)[-1 - count]) if count > 0 else 1.0
        return threshold if bool((self._class_scales == 1).all()) else max(threshold, _UNINFORMATIVE_SCALE)

    def _score_chunk(self, evidence: TopKEvidence) -> tuple[Tensor, Tensor]:
        rows = find_candidates(evidence, self._index)
        true_probs = self._calibrator.compute_logits(self._calibrator.compute_features(rows)).softmax(0)
        likelihood = self._transitions.compute_likelihood(rows)
        log_odds = likelihood.compute_log_odds(true_probs).add_(self._offset)
        log_odds += self._adjustment.compute_log_odds(evidence)
        log_odds = (log_odds - _COMPRESSED_LOG_ODDS).relu_().log1p_().add_(log_odds.clamp(max=_COMPRESSED_LOG_ODDS))
        error_probability = log_odds.neg_().exp_().add_(1).reciprocal_().mul_(take(self._class_scales, rows.given))
        wrong = true_probs.mul_(likelihood.wrong)[:-1]
        return error_probability, rows.select_best(wrong.add_(rows.is_other, alpha=1e-30))


def select_default_flags(
    error_probability: Tensor, max_threshold: float = 1.0, config: NoiseModelConfig = DEFAULT_CONFIG
) -> Tensor:
    """The mask of the rows that maximize the expected F1 score, and of all rows above `max_threshold`.

    The best threshold is half the F1 score that it achieves, so a few fixed-point steps find it.

    >>> select_default_flags(torch.tensor([0.9, 0.45, 0.1, 0.0]))
    tensor([ True,  True, False, False])
    """
    expected_errors, threshold = float(error_probability.sum(dtype=torch.float64)), config.min_flag_probability
    suspects = error_probability[error_probability > threshold].double()
    for _ in range(4):
        is_flagged = suspects > threshold
        threshold = max(
            threshold, float((suspects * is_flagged).sum()) / (int(is_flagged.sum()) + expected_errors + 1e-9)
        )
    return error_probability > min(threshold, max_threshold)


def estimate_true_accuracy(error_probability: Tensor, disagrees: Tensor, correction_share: float) -> float:
    """The expected fraction of the rows whose prediction is the true class."""
    is_correct = torch.where(disagrees, error_probability * correction_share, 1 - error_probability)
    return float(is_correct.sum(dtype=torch.float64)) / max(len(is_correct), 1)


def _compute_correction_share(wrong: Tensor, errors: Tensor, rows: Candidates, sample: TopKEvidence) -> float:
    """`wrong` (M + 1, N) is each class's part in a row's error, and `errors` (N,) the weighted probability of one."""
    shares = (wrong[:-1] * (rows.classes == sample.alternative_classes[:, 0])).sum(0) / (wrong.sum(0) + 1e-30)
    errors = errors * sample.is_ranked_below()
    return float(errors @ shares / (errors.sum() + 1e-30))


def _solve_offset(log_odds: Tensor, fractions: Tensor, rate: float) -> float:
    """The offset of the log odds at which the weighted mean probability is `rate`, by damped Newton steps."""
    offset = 0.0
    for _ in range(12):
        probabilities = (log_odds + offset).sigmoid_()
        mean = float(probabilities @ fractions) + 1e-12
        derivative = float(probabilities.mul_(1 - probabilities) @ fractions) + 1e-12
        step = min(max(math.log((rate + 1e-12) / mean) * mean / derivative, -1.0), 1.0)
        offset += step
        if abs(step) < 1e-2:
            break
    return offset


def _create_blank_row(evidence: TopKEvidence) -> TopKEvidence:
    """One row to fit if there are none. It leaves the model uninformative."""
    blank = TopKEvidence(*(column.new_zeros(1, *column.shape[1:]) for column in evidence))
    return blank._replace(label_probability=blank.label_probability + 1)
