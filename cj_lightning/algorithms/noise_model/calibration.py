"""P(true class | prediction): a log-linear function of the model's probabilities, fitted through the flips."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from cj_lightning.algorithms.noise_model.candidates import Candidates
from cj_lightning.algorithms.noise_model.class_index import ClassIndex
from cj_lightning.utilities.kernels.optimized import take

# The optimizer's starting point and trust region.
_INITIAL_LEAD = 3.0  # logits by which a typical row's best class leads the others
_PROTOTYPE_LOGITS = 6.0  # added by a perfect match with a class's mean prediction
_MAX_STEP = 1.5  # root mean square change of the logits
_PRIOR_ROWS = 3.0  # of one-hot predictions in each prototype


@dataclass(frozen=True)
class TrueClassCalibrator:
    """Seven coefficients, shared by all classes, on features of a row and of each class's mean prediction.

    The mean prediction, or prototype, identifies a class by its whole pattern: a model that learned from labels in
    which 40% of the cats are "dog" predicts "60% cat, 40% dog" for an unambiguous cat.
    """

    prototypes: Tensor  # pair table of square roots
    log_sizes: Tensor
    ratio_scale: Tensor
    coefficients: Tensor

    @classmethod
    def initialize(cls, rows: Candidates, weights: Tensor, anchors: Tensor, overlap: Tensor, index: ClassIndex) -> Self:
        """`anchors` (M, N) weights the confident members of each class; `overlap` is theirs with `rows.probs`."""
        table = index.add_diagonal(overlap, index.sum_by_class(rows.classes, anchors * rows.probs) + _PRIOR_ROWS)
        sizes, residual_count = table.sum(1), index.group_size - len(rows.classes)
        lead = max(_INITIAL_LEAD, 1 + math.log(max(residual_count, 1)))
        return cls(
            prototypes=table.div_(sizes[:, None]).sqrt_(),
            log_sizes=(sizes / sizes.mean()).log_(),
            ratio_scale=lead * weights.sum() / (rows.log_ratios.amax(0) @ weights).clamp(min=1e-3),
            coefficients=weights.new_tensor([1, 1, 0, 0, 0, 0, math.log(residual_count) if residual_count else -1e4]),
        )

    def compute_features(self, rows: Candidates) -> Tensor:
        """(7, M + 1, N): for the candidates, then for the residual class."""
        features = rows.probs.new_zeros(len(self.coefficients), len(rows.classes) + 1, len(rows.given))
        log_ratio, match, explained, roots, log_size, size_slope, _ = features[:, :-1]
        torch.mul(rows.log_ratios, self.ratio_scale, out=log_ratio)
        torch.sqrt(rows.probs, out=roots).mul_(_PROTOTYPE_LOGITS)
        prototypes = take(self.prototypes, rows.pair_cells)
        torch.sum(prototypes * roots, 1, out=match)
        prototypes.diagonal().zero_()
        torch.sum(prototypes.mul_(roots[:, None]), 0, out=explained)  # probability that other classes account for
        log_size.copy_(take(self.log_sizes, rows.classes))
        torch.mul(log_size, roots / _PROTOTYPE_LOGITS, out=size_slope)
        features[-1, -1] = 1
        return features

    def compute_logits(self, features: Tensor) -> Tensor:
        """(M + 1, N)."""
        return _combine_features(self.coefficients, features)

    def take_step(self, features: Tensor, probs: Tensor, likelihood: Tensor, weights: Tensor) -> Self:
        """One Gauss-Newton step from the true-class `probs`, for this (M + 1, N) likelihood of each row's label."""
        joint = probs * likelihood
        scores = (features * joint.div_(joint.sum(0) + 1e-30).sub_(probs)).sum(1)
        weighted_scores = scores * weights
        information = (weighted_scores @ scores.T).double()
        information.diagonal().mul_(1.001).add_(1)
        step = torch.linalg.solve(information, weighted_scores.sum(1).double()).float()
        change = _combine_features(step, features)
        variance = change.sub_((change * probs).sum(0)).square_().mul_(probs).sum(0) @ weights / weights.sum()
        return replace(self, coefficients=self.coefficients + step / (variance.sqrt() / _MAX_STEP).clamp(min=1))


def _combine_features(coefficients: Tensor, features: Tensor) -> Tensor:
    return (coefficients @ features.flatten(1)).view(features.shape[1:])
