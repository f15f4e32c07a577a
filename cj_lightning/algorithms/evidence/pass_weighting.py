"""The weight of one more pass over a held-out split, chosen without true labels."""

import math

import torch
from torch import Tensor

_CANDIDATE_WEIGHTS = (0.0, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 0.9, 1.0)
_CHUNK_ROW_COUNT = 1 << 14


def fit_held_out_weight(
    old: Tensor, new: Tensor, num_classes: int, smoothings: tuple[float, ...]
) -> tuple[float, bool]:
    """The maximum-likelihood weight of the `new` label probabilities, and whether they alone are clearly worse.

    Held-out labels, even noisy ones, are an unbiased test: an untrained model is soon replaced, and an overfitted
    one gets no weight.
    """
    # Use the smoothing that suits the better side, or a useless pass would get weight for smoothing the other.
    endpoints = [_compute_log_likelihoods(old, new, (0.0, 1.0), each, num_classes).max() for each in smoothings]
    smoothing = smoothings[int(torch.stack(endpoints).argmax())]
    log_likelihoods = _compute_log_likelihoods(old, new, _CANDIDATE_WEIGHTS, smoothing, num_classes)
    is_clearly_worse = float(log_likelihoods[0] - log_likelihoods[-1]) > 2 * math.sqrt(len(old))
    return _CANDIDATE_WEIGHTS[int(log_likelihoods.argmax())], is_clearly_worse


def _compute_log_likelihoods(
    old: Tensor, new: Tensor, weights: tuple[float, ...], smoothing: float, num_classes: int
) -> Tensor:
    weight_column = old.new_tensor(weights)[:, None]
    totals = old.new_full((len(weights),), -len(old) * math.log1p(smoothing), dtype=torch.float64)
    for old_chunk, new_chunk in zip(old.split(_CHUNK_ROW_COUNT), new.split(_CHUNK_ROW_COUNT), strict=True):
        mixture = torch.lerp(old_chunk, new_chunk, weight_column).add_(smoothing / num_classes)
        totals += mixture.log_().sum(1, dtype=torch.float64)
    return totals
