"""P(given label | true class), estimated from soft counts that may be very sparse."""

from typing import NamedTuple

import torch
from torch import Tensor

from cj_lightning.algorithms.noise_model.candidates import Candidates
from cj_lightning.algorithms.noise_model.class_index import ClassIndex
from cj_lightning.algorithms.noise_model.config import NoiseModelConfig
from cj_lightning.utilities.kernels.optimized import take

_MAX_FLIP_RATE = 0.95


class LabelLikelihood(NamedTuple):
    """P(a row's given label | true class), split by whether the label is then right or wrong.

    Both are (M + 1, N): for the candidates, then for the residual class.
    """

    right: Tensor
    wrong: Tensor

    def compute_log_odds(self, true_probs: Tensor) -> Tensor:
        """The log odds of a wrong label, by Bayes' rule."""
        wrong, right = ((true_probs * part).sum(0).add_(1e-18) for part in (self.wrong, self.right))
        return wrong.div_(right).log_()


class Transitions(NamedTuple):
    """True class t gets another label g with the probability `pair_rates[t, g] + uniform_rates[t]`."""

    flip_rates: Tensor  # per class, to any other label
    pair_rates: Tensor
    uniform_rates: Tensor
    residual_rate: Tensor  # from a class that is not a candidate to one label

    def get_rates(self, classes: Tensor, cells: Tensor) -> Tensor:
        """The probabilities of the flips `cells`, whose true classes are `classes`."""
        return take(self.pair_rates, cells).add_(take(self.uniform_rates, classes))

    def compute_likelihood(self, rows: Candidates) -> LabelLikelihood:
        right = torch.cat([1 - rows.is_other, rows.given_share[None]]).mul_(take(1 - self.flip_rates, rows.given))
        from_candidates = self.get_rates(rows.classes, rows.given_cells).mul_(rows.is_other)
        return LabelLikelihood(right, torch.cat([from_candidates, (1 - rows.given_share)[None] * self.residual_rate]))

    def discount_confusion(self, confusion: Tensor, index: ClassIndex) -> Transitions:
        """Spread uniformly the flips of each pair that are few relative to the pair table `confusion`.

        Look-alike classes cause confident mistakes, which would outrank real errors between dissimilar classes.
        """
        mean_pair_rates = self.flip_rates / (index.group_size - 1) - self.uniform_rates
        excess = (self.pair_rates - mean_pair_rates[:, None]).clamp_(min=0)
        discount = confusion.square().div_(confusion.square().addcmul_(excess, excess).add_(1e-30)).mul_(excess)
        uniform_rates = self.uniform_rates + discount.sum(1) / (index.group_size - 1)
        return self._replace(pair_rates=self.pair_rates - discount, uniform_rates=uniform_rates)


class TransitionEstimator:
    """Counts flips with absolute discounting, as n-gram models count words.

    A pair retains its count above `pair_discount`. The remainder is pooled, and redistributed partly to the classes
    that the model finds similar and partly uniformly.
    """

    def __init__(
        self, rows: Candidates, membership: Tensor, overlap: Tensor, index: ClassIndex, config: NoiseModelConfig
    ) -> None:
        """`membership` (M, N) is a weighted initial estimate of the true classes; `overlap` measures similarity."""
        self._rows, self._index, self._config = rows, index, config
        # The model's mistakes only add disagreement, so a class's disagreement rate bounds its flip rate.
        agreeing = index.sum_by_class(rows.classes, membership * (1 - rows.is_other))
        self._max_rates = (1 - agreeing / (index.sum_by_class(rows.classes, membership) + 1)).clamp(max=_MAX_FLIP_RATE)
        self._similarity = (overlap + 0.1 / (index.group_size - 1)).div_(overlap.sum(1, keepdim=True) + 0.1)
        self._similar_share = 0.5

    def estimate(self, right: Tensor, wrong: Tensor) -> Transitions:
        """From each row's soft counts: `right` (N,) for its label, `wrong` (M + 1, N) for the other classes."""
        rows, index, prior_count = self._rows, self._index, self._config.prior_row_count
        counts, residual_count = index.sum_by_pair(rows.given_cells, wrong[:-1]), wrong[-1].sum()
        flip_counts = counts.sum(1)
        sizes = index.sum_by_class(rows.given, right) + flip_counts
        total_size = sizes.sum() + residual_count + 1
        overall_rate = (flip_counts.sum() + residual_count + 0.5) / total_size
        prior_flips = sizes * (residual_count / total_size) + prior_count * overall_rate
        flip_rates = ((flip_counts + prior_flips) / (sizes + prior_count)).minimum(self._max_rates)

        pooled = counts.clamp(max=self._config.pair_discount)
        pooled_counts, scale = pooled.sum(1) + prior_flips, flip_rates / (flip_counts + prior_flips)
        share = self._update_similar_share(pooled, residual_count)
        pair_rates = counts.sub_(pooled).addcmul_(self._similarity, share * pooled_counts[:, None]).mul_(scale[:, None])
        uniform_rates = pooled_counts * scale * ((1 - share) / (index.group_size - 1))
        return Transitions(flip_rates, pair_rates, uniform_rates, overall_rate / index.group_size)

    def _update_similar_share(self, pooled: Tensor, residual_count: Tensor) -> float:
        """Two EM steps for the weight of the similarity distribution in a mixture with the uniform one."""
        total_count = float(pooled.sum() + residual_count)
        for _ in range(2):
            uniform = (1 / self._similar_share - 1) / max(self._index.width - 1, 1)
            similar_count = float((self._similarity / (self._similarity + uniform)).mul_(pooled).sum())
            self._similar_share = (similar_count + 1) / (total_count + 2)
        return self._similar_share
