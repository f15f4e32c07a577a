"""Undoes a sampler that draws some classes more often than others: class balancing and undersampling."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from cj_lightning.algorithms.evidence.top_k import TopKEvidence

_MIN_STANDARD_ERRORS = 5  # passes over random subsets also draw the classes a little unevenly


class ClassSampling(NamedTuple):
    """Counts per class code. The field names are stored in monitor state format 2."""

    draw_counts: Tensor  # over all passes, with every repetition of a sample
    dataset_counts: Tensor  # an estimate, which includes the rows that no pass has drawn; zero if unknown

    @classmethod
    def create(cls, code_count: int) -> Self:
        return cls(*torch.zeros(2, code_count, dtype=torch.float64, device="cpu"))

    def add_pass(self, draw_counts: Tensor, known_classes: Tensor, pass_classes: Tensor, is_known: Tensor) -> Self:
        """`known_classes` are of all earlier rows, and `is_known` marks those among the rows of this pass."""
        known, captured, recaptured = (
            classes.bincount(minlength=len(draw_counts)).double()
            for classes in (known_classes, pass_classes, pass_classes[is_known])
        )
        dataset_counts = known * (captured + 1) / (recaptured + 1)  # Bailey's capture-recapture estimate
        return type(self)(self.draw_counts + draw_counts, dataset_counts)

    def is_uneven(self, given_class: Tensor) -> bool:
        """Whether the draws are clearly out of proportion to the classes of the distinct rows."""
        expected = self._count_rows(given_class) * self.draw_counts.sum() / len(given_class)
        return bool(((self.draw_counts - expected).abs() > _MIN_STANDARD_ERRORS * (expected + 1).sqrt()).any())

    def correct_prior(self, evidence: TopKEvidence) -> TopKEvidence:
        """Divide each class's probability by how often each of its rows was drawn, since the model learned that.

        >>> from cj_lightning.algorithms.evidence.top_k import compute_evidence
        >>> evidence = compute_evidence(torch.full((4, 2), 0.5), torch.tensor([0, 0, 0, 1]))
        >>> ClassSampling(torch.tensor([6, 6]), torch.zeros(2)).correct_prior(evidence).label_probability
        tensor([0.7500, 0.7500, 0.7500, 0.2500])
        """
        factors = self._count_rows(evidence.given_class) / self.draw_counts
        is_drawn = factors.isfinite() & (factors > 0)
        factors = (factors / factors[is_drawn].mean()).where(is_drawn, 1).float()
        label_probability = evidence.label_probability * factors[evidence.given_class]
        alternatives = evidence.alternative_probabilities * factors[evidence.alternative_classes]
        alternatives, order = alternatives.sort(dim=1, descending=True, stable=True)
        totals = label_probability + alternatives.sum(1) + evidence.residual_probability
        return TopKEvidence(
            evidence.given_class,
            label_probability / totals,
            evidence.alternative_classes.gather(1, order),
            alternatives / totals[:, None],
            evidence.residual_probability / totals,
        )

    def compute_rate_scale(self, given_class: Tensor, error_probability: Tensor) -> float:
        """The noise rate of the whole dataset, relative to that of the rows drawn so far."""
        weights = (self.dataset_counts / self._count_rows(given_class)).clamp(min=1)[given_class]
        return float((weights * error_probability).mean() / weights.mean() / error_probability.mean().clamp(min=1e-30))

    def _count_rows(self, given_class: Tensor) -> Tensor:
        return given_class.bincount(minlength=len(self.draw_counts)).double()
