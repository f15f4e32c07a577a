"""Label quality scores in [0, 1]; lower is more suspect."""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from cj_lightning.data.rows import ProbabilityRows
from cj_lightning.utilities.kernels.optimized import compute_row_max

QualityMethod = Literal["self_confidence", "normalized_margin", "confidence_weighted_entropy"]

_EPSILON = 1e-6


def _compute_normalized_margin(rows: ProbabilityRows) -> Tensor:
    other_probs = rows.probs.scatter(1, (rows.class_code % rows.probs.shape[1])[:, None], 0)
    return (rows.label_probability - compute_row_max(other_probs) + 1) / 2


def _compute_confidence_weighted_entropy(rows: ProbabilityRows) -> Tensor:
    entropy = torch.special.entr(rows.probs.clamp(min=0)).sum(1) / math.log(rows.probs.shape[1])
    ratio = (entropy / rows.label_probability.clamp(min=_EPSILON)).clamp_(min=_EPSILON)
    return ratio.log1p() / ratio


QUALITY_FUNCTIONS: dict[QualityMethod, Callable[[ProbabilityRows], Tensor]] = {
    "self_confidence": lambda rows: rows.label_probability,
    "normalized_margin": _compute_normalized_margin,
    "confidence_weighted_entropy": _compute_confidence_weighted_entropy,
}
