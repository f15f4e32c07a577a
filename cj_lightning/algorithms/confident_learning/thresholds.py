"""A class's threshold: its mean probability over the samples labeled with it."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from cj_lightning.data.rows import ProbabilityRows

_SUMMED_ROW_COUNT = 2**16
_MEAN_ROUNDING_ERROR = 2.0**-36  # bounds the relative error of a float64 sum of that many rows


@dataclass(frozen=True)
class ClassStatistics:
    """Per class code, on the CPU: the float64 sum of its rows' label probabilities, and their number."""

    probability_sums: Tensor
    label_counts: Tensor

    def __add__(self, other: ClassStatistics) -> ClassStatistics:
        return ClassStatistics(self.probability_sums + other.probability_sums, self.label_counts + other.label_counts)

    @property
    def thresholds(self) -> Tensor:
        """Infinite for a class with no rows."""
        return (self.probability_sums / self.label_counts).where(self.label_counts > 0, torch.inf)


def compute_class_statistics(chunks: Iterable[ProbabilityRows], code_count: int) -> ClassStatistics:
    sums = torch.zeros(code_count, dtype=torch.float64, device="cpu")
    label_counts = sums.long()
    for rows in chunks:
        for start in range(0, rows.row_count, _SUMMED_ROW_COUNT):
            span = slice(start, start + _SUMMED_ROW_COUNT)
            probabilities = rows.label_probability[span].double()
            sums += probabilities.new_zeros(code_count).scatter_add_(0, rows.class_code[span], probabilities).cpu()
        label_counts += torch.bincount(rows.class_code, minlength=code_count).cpu()
    return ClassStatistics(sums, label_counts)


def round_thresholds(thresholds: Tensor, probs: Tensor) -> Tensor:
    """The smallest positive values, in the dtype and on the device of `probs`, that reach the float64 thresholds."""
    exact = (thresholds * (1 - _MEAN_ROUNDING_ERROR)).to(probs.device)
    rounded = exact.to(probs.dtype)
    rounded = rounded.where(rounded >= exact, rounded.nextafter(rounded + 1))
    return rounded.clamp_(min=torch.finfo(probs.dtype).tiny)
