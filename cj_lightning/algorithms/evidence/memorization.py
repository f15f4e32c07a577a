"""Detects the passes in which a model has memorized its labels. docs/estimate.md explains the method."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from cj_lightning.algorithms.evidence.config import HistoryConfig
from cj_lightning.algorithms.evidence.top_k import TopKEvidence

_DECISIVE_STANDARD_ERRORS = 3


class PassStatistics(NamedTuple):
    """Weighted means over the rows of a pass."""

    row_count: float
    contradiction_rate: float
    suspect_rate: float = 0.0  # of the rows whose label the earlier passes disagree with
    suspect_probability: float = 0.0  # of those labels

    @classmethod
    def measure(cls, evidence: TopKEvidence, weights: Tensor, config: HistoryConfig) -> Self:
        margins = _compute_margins(evidence)
        recall = _compute_class_recall(evidence.given_class, margins >= 0, weights)
        contradiction_rate = _compute_mean(recall * (margins < -config.contradiction_margin), weights)
        return cls(float(weights.sum()), contradiction_rate)

    def with_suspects(self, evidence: TopKEvidence, weights: Tensor, is_suspect: Tensor) -> Self:
        """`weights` is zero for the rows that no earlier pass has scored."""
        suspicion = is_suspect * _compute_class_recall(evidence.given_class, ~is_suspect, weights)
        probability = _compute_mean(evidence.label_probability, weights * suspicion)
        return self._replace(suspect_rate=_compute_mean(suspicion, weights), suspect_probability=probability)


@dataclass
class MemorizationDetector:
    """Compares each training pass with those that count. The field names are stored in monitor state format 2.

    A model that learns the classes keeps contradicting the wrong labels, and gives them ever lower probabilities.
    One that memorizes them does the opposite.
    """

    contradiction_rate: float = 0.0  # of the latest pass that counts
    min_suspect_probability: float = math.inf
    has_unconfirmed_start: bool = False  # the only pass that counts is that of an already trained model
    is_memorized_from_start: bool = False

    def inspect_first_pass(
        self, evidence: TopKEvidence, is_early: Tensor, chance: float, config: HistoryConfig
    ) -> None:
        """`is_early` marks the rows of the first batches, and `chance` is the label probability of a guess."""
        early_skill, skill = (
            (float(values.mean()) - chance) / max(1 - chance, 1e-9)
            for values in (evidence.label_probability[is_early], evidence.label_probability)
        )
        if not early_skill >= max(config.min_initial_skill, config.initial_skill_ratio * skill):
            return
        margins = _compute_margins(evidence)
        error_count, contradiction_count = int((margins < 0).sum()), int((margins < -config.contradiction_margin).sum())
        predicted_error_count = float((1 - evidence.label_probability + margins.clamp(max=0)).sum())
        self.has_unconfirmed_start = True
        self.is_memorized_from_start = early_skill > config.saturated_skill or (
            error_count <= config.overfit_ratio * predicted_error_count
            and contradiction_count <= config.overfit_ratio * error_count
        )

    def has_lost_contradictions(self, statistics: PassStatistics, ratio: float, standard_errors: float) -> bool:
        rate = self.contradiction_rate
        min_rate = ratio * rate - standard_errors * math.sqrt(rate / max(statistics.row_count, 1))
        return self.is_memorized_from_start or statistics.contradiction_rate < min_rate

    def accept_pass(self, statistics: PassStatistics, config: HistoryConfig) -> bool:
        """Record an informative training pass, and return whether it counts."""
        ratio = config.min_contradiction_ratio
        if self.has_unconfirmed_start:  # a model that is memorizing already may have been before the first pass
            self.is_memorized_from_start = self.has_lost_contradictions(statistics, ratio, _DECISIVE_STANDARD_ERRORS)
        if self.has_lost_contradictions(statistics, ratio, config.contradiction_tolerance):
            return False
        if statistics.suspect_probability > self.min_suspect_probability * (1 + config.suspect_tolerance):
            return False
        if statistics.suspect_rate > 0:
            self.has_unconfirmed_start = False
            if statistics.contradiction_rate >= config.min_contradicted_share * statistics.suspect_rate:
                self.min_suspect_probability = min(self.min_suspect_probability, statistics.suspect_probability)
        self.contradiction_rate = statistics.contradiction_rate
        return True


def _compute_margins(evidence: TopKEvidence) -> Tensor:
    return evidence.label_probability - evidence.alternative_probabilities[:, 0]


def _compute_mean(values: Tensor, weights: Tensor) -> float:
    return float((values * weights).sum(dtype=torch.float64)) / (float(weights.sum(dtype=torch.float64)) + 1e-12)


def _compute_class_recall(classes: Tensor, is_correct: Tensor, weights: Tensor) -> Tensor:
    """The recall of each row's class. It discounts a class that the model has yet to learn, whose labels all fail."""
    recall = classes.bincount(weights * is_correct) / classes.bincount(weights).clamp(min=1e-12)
    return recall.index_select(0, classes)
