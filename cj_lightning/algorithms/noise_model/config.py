"""The tuned constants of the noise model. `python -m benchmarks.detection_ablation` shows the effect of each."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class NoiseModelConfig:
    """Counts are in rows of the fitting sample."""

    # The class-conditional fit.
    sample_size: int = 4096
    """The target size of the fitting sample. It grows with the data, to at most 8 times this."""
    round_count: int = 4
    """Alternations between the transition probabilities and the true-class calibrator."""
    anchor_exponent: int = 8
    """A row's weight in the count of flips is its best class's probability to this power."""
    sharpening: float = 1.15
    """Scales the true-class logits while flips are counted, since the likelihood alone drifts to zero noise."""
    pair_discount: float = 1.0
    """Flips per pair of classes that are pooled, as they may be coincidence."""
    prior_row_count: float = 25.0
    """Rows at the overall flip rate that are added to each class."""
    confusion_share: float = 0.4
    """The fraction of two classes' overlap that is attributed to the model's mistakes, not to flips."""

    # The dependence of errors on ambiguity. Its strength is linear in two statistics, and clamped to [0, 1].
    slope_weight: float = 2.5
    """The weight of `AmbiguityStatistics.flip_slope`."""
    look_alike_weight: float = 55.0
    """The weight of `AmbiguityStatistics.look_alike_rate`."""
    strength_offset: float = 0.7
    """Subtracted, since the model's own mistakes make both statistics positive under any noise."""
    odds_multiplier: float = 2.15
    """At strength 1, the odds of the noise rate relative to those of the class-conditional fit."""
    min_error_share: float = 0.1
    """At strength 1, the least fraction of the model's disagreements that are label errors."""
    disagreement_log_odds: float = 1.5
    """At strength 1, added to the log odds of a row whose label is not the model's most probable class."""
    margin_weight: float = 1.5
    """At strength 1 and if all flips are between look-alike classes, the weight of the model's own margin."""

    # The interval.
    clean_slope: float = 0.6
    """From a flip slope of this times the model's accuracy, its mistakes alone could explain all flips."""

    # The default flags.
    min_flag_probability: float = 0.2
    short_list_share: float = 0.355
    """At strength 1, the least number of flags as a fraction of the disagreements plus the expected errors..."""
    short_list_limit: int = 1500
    """...up to this many rows."""


DEFAULT_CONFIG = NoiseModelConfig()
