"""The tuned constants of the evidence across passes. `python -m benchmarks.history_ablation` shows their effects."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class HistoryConfig:
    """A contradiction is a row in which another class leads the label by `contradiction_margin`."""

    # The weights of the passes.
    recency_exponent: float = 1.0
    """The k-th training pass that counts has a weight of about k to this power."""
    held_out_smoothings: tuple[float, ...] = (0.1, 0.3, 1.0)
    """The candidate weights of the uniform distribution in a held-out label's likelihood, which wrong labels need."""

    # The onset of memorization.
    contradiction_margin: float = 0.3
    """In probability. The mistakes of a model that is still close to chance are smaller."""
    min_contradiction_ratio: float = 0.9
    """A pass is memorized if its contradictions are below this fraction of the last counted pass's..."""
    contradiction_tolerance: float = 0.5
    """...by more than this many standard errors."""
    suspect_tolerance: float = 0.03
    """It also is if the mean label probability of the suspects exceeds its minimum by this fraction."""
    min_contradicted_share: float = 0.1
    """That minimum is of the passes with this many contradictions per suspect. Before, the model is still learning."""

    # A model that was trained before its first monitored pass.
    min_initial_skill: float = 0.25
    """It was trained if its first batches reach this fraction of the way from chance to certainty..."""
    initial_skill_ratio: float = 0.8
    """...and this fraction of the whole pass's skill."""
    saturated_skill: float = 0.99
    """It has memorized the labels if those batches reach this skill..."""
    overfit_ratio: float = 2 / 3
    """...or if it errs less than this times as often as it predicts, and less than this fraction is contradictions."""


DEFAULT_HISTORY_CONFIG = HistoryConfig()
