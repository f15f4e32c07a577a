"""Selects the layer of a trained model from which to judge its labels, without knowing the true ones.

An output that has memorized the labels no longer exposes the errors of which a probe on an earlier layer is sure.
But a weak probe is also sure of some of its own mistakes, which a better output rightly contradicts.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

from torch import Tensor

_INTERPOLATION_ACCURACY = 0.99  # few models reach it without memorizing
_SURE_MISTAKE_FACTOR = 0.7  # times a probe's squared rate of unsure disagreements, bounds its sure mistakes
_TOLERANCE = 0.1  # of a probe's disagreements: the sure errors that a later layer may lose
_NEGLIGIBLE_RATE = 0.02


class LayerStatistics(NamedTuple):
    """Fractions of all rows."""

    accuracy: float  # against the given labels
    sure_error_rate: float

    @classmethod
    def compute(cls, accuracy: float, error_probability: Tensor, label_probability: Tensor | float = 0.0) -> Self:
        """The powers count the rows with an error probability near 1 and a label probability near 0.

        A probe needs the latter condition, since the noise model may read the mistakes of a weak one as errors.
        """
        return cls(accuracy, float((error_probability**4 * (1 - label_probability) ** 8).mean()))

    @property
    def required_error_rate(self) -> float:
        return self.sure_error_rate - _TOLERANCE * (1 - self.accuracy)

    def proves_memorization(self, output: LayerStatistics) -> bool:
        sure_mistake_rate = _SURE_MISTAKE_FACTOR * (1 - self.accuracy - self.sure_error_rate) ** 2
        return output.sure_error_rate < min(self.sure_error_rate - sure_mistake_rate, self.required_error_rate)


def select_layer(layers: Sequence[LayerStatistics]) -> int | None:
    """The index of the last layer that has not memorized the labels, or None if that is undecidable.

    The last of `layers` is the output.

    >>> select_layer([LayerStatistics(0.6, 0.11), LayerStatistics(0.7, 0.12), LayerStatistics(1.0, 0.0)])
    1
    >>> select_layer([LayerStatistics(0.4, 0.1), LayerStatistics(0.9, 0.0)])  # a weak layer, and clean labels
    1
    >>> select_layer([LayerStatistics(0.4, 0.1), LayerStatistics(1.0, 0.0)]) is None
    True
    """
    output = layers[-1]
    if rates := [layer.required_error_rate for layer in layers if layer.proves_memorization(output)]:
        return max(index for index, layer in enumerate(layers) if layer.sure_error_rate >= max(rates))
    is_suspect = max(layer.required_error_rate for layer in layers) > _NEGLIGIBLE_RATE
    return None if is_suspect and output.accuracy > _INTERPOLATION_ACCURACY else len(layers) - 1
