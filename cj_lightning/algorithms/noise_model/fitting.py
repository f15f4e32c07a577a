"""Fits the class-conditional model: the transition probabilities and the true-class calibrator, alternately."""

from typing import NamedTuple

import torch
from torch import Tensor

from cj_lightning.algorithms.noise_model.calibration import TrueClassCalibrator
from cj_lightning.algorithms.noise_model.candidates import Candidates
from cj_lightning.algorithms.noise_model.class_index import ClassIndex
from cj_lightning.algorithms.noise_model.config import NoiseModelConfig
from cj_lightning.algorithms.noise_model.transitions import TransitionEstimator, Transitions
from cj_lightning.utilities.kernels.optimized import take


class ClassConditionalFit(NamedTuple):
    calibrator: TrueClassCalibrator
    counted_transitions: Transitions
    transitions: Transitions  # after `discount_confusion`
    look_alike_share: float  # the fraction of the flips that `discount_confusion` moved
    true_probs: Tensor  # (M + 1, N) of the fitted rows
    error_probability: Tensor  # (N,) by `counted_transitions`


def fit_class_conditional(
    rows: Candidates, weights: Tensor, index: ClassIndex, config: NoiseModelConfig
) -> ClassConditionalFit:
    """Count the flips on the rows whose class is most certain, improve the calibrator through them, and repeat."""
    membership = rows.probs.clamp(min=1e-3).square_()
    membership /= membership.sum(0)
    # Hard assignment: a fraction of each row of a large class would outweigh a rare similar class.
    is_best = (membership == membership.amax(0)).float()
    anchors = is_best * (_compute_anchor_weights(membership, rows, weights, index, config) / is_best.sum(0))
    overlap = rows.sum_overlap(anchors, rows.probs, index)
    estimator = TransitionEstimator(rows, membership * weights, overlap, index, config)
    wrong = anchors * rows.is_other
    transitions = estimator.estimate(anchors[-1] - wrong[-1], torch.nn.functional.pad(wrong, (0, 0, 0, 1)))
    calibrator = TrueClassCalibrator.initialize(rows, weights, anchors, overlap, index)
    features = calibrator.compute_features(rows)
    true_probs = calibrator.compute_logits(features).softmax(0)
    for remaining_count in reversed(range(config.round_count)):
        likelihood = transitions.compute_likelihood(rows)
        calibrator = calibrator.take_step(features, true_probs, likelihood.right + likelihood.wrong, weights)
        logits = calibrator.compute_logits(features)
        true_probs = logits.softmax(0)
        if remaining_count:
            sharpened = logits.mul_(config.sharpening).softmax(0)
            right, wrong = (sharpened * likelihood.right).sum(0), sharpened.mul_(likelihood.wrong)
            scale = _compute_anchor_weights(true_probs[:-1], rows, weights, index, config)
            scale /= right + wrong.sum(0) + 1e-30
            transitions = estimator.estimate(right * scale, wrong.mul_(scale))

    members = true_probs[:-1] * weights
    sizes = index.sum_by_class(rows.classes, members) + 1
    confusion = rows.sum_overlap(members, true_probs[:-1], index).mul_(config.confusion_share / sizes[:, None])
    discounted = transitions.discount_confusion(confusion, index)
    moved_rates = (discounted.uniform_rates - transitions.uniform_rates) * (index.group_size - 1)
    look_alike_share = float(moved_rates @ sizes / (transitions.flip_rates @ sizes + 1e-9))
    error_probability = likelihood.compute_log_odds(true_probs).sigmoid_()
    return ClassConditionalFit(calibrator, transitions, discounted, look_alike_share, true_probs, error_probability)


def _compute_anchor_weights(
    probs: Tensor, rows: Candidates, weights: Tensor, index: ClassIndex, config: NoiseModelConfig
) -> Tensor:
    """Each row's weight as a confident member of its best class. A class's total is its effective sample size."""
    best, certainty = rows.select_best(probs), probs.amax(0).clamp_(min=1e-2).log_().mul_(config.anchor_exponent).exp_()
    weighted = certainty * weights
    scale = index.sum_by_class(best, weighted) / (index.sum_by_class(best, weighted * certainty) + 1e-36)
    return weighted.mul_(take(scale, best))
