"""Recovers mixup and CutMix from a batch's loss gradient. No function here synchronizes with the device.

For a cross-entropy, however it is written or scaled, the gradient with respect to the logits is
`slope * probs + intercept - scale * target`, where the intercept comes from label smoothing. The target is zero
except at a row's own label and its partner's. So with the right partners, a line fits all other entries exactly.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_MAX_FITTED_VALUE_COUNT = 1 << 16
_ROUNDING_ERROR = 1e-4  # of a squared gradient in bfloat16
_MAX_RESIDUAL_RATIO = 0.5
_WEIGHT_STEP_COUNT = 1 << 16


class Mixture(NamedTuple):
    is_mixed: Tensor  # () bool: some candidate explains the gradient
    partners: Tensor  # (N,) the sample that is mixed into each row
    own_shares: Tensor  # (N,) of the row's own sample; 1 unless `is_mixed`

    def assign_rows(self) -> tuple[Tensor, Tensor]:
        """For each sample, the row in which it dominates most, and a weight from 1 (unmixed) to 0 (an even mix).

        >>> Mixture(torch.tensor(True), torch.tensor([1, 2, 0]), torch.full((3,), 0.25)).assign_rows()
        (tensor([2, 0, 1]), tensor([0.2500, 0.2500, 0.2500]))
        """
        count = len(self.partners)
        rows = torch.arange(count, device=self.partners.device)
        steps = ((2 * self.own_shares - 1).square() * _WEIGHT_STEP_COUNT).long()
        owners = rows.where(self.own_shares >= 0.5, self.partners)
        best = rows.scatter_reduce(0, owners, steps * count + rows, "amax")
        return best % count, (best // count) / _WEIGHT_STEP_COUNT


def estimate_mixture(probs: Tensor, gradient: Tensor, is_label: Tensor, candidates: Tensor) -> Mixture:
    """Choose the partners among the (M, N) `candidates`, of which the first is `arange(N)`. The others are (N, K)."""
    gradient = gradient / gradient.abs().amax().clamp(min=1e-30)
    fitted = slice(max(_MAX_FITTED_VALUE_COUNT // probs.shape[1], 16))
    is_other = ~(is_label[fitted] | is_label[candidates[:, fitted]])
    slopes, intercepts, residuals = _fit_lines(probs[fitted], gradient[fitted], is_other.float())
    best = residuals.argmin(0, keepdim=True)
    rounding_error = _ROUNDING_ERROR * gradient[fitted].square().mean()
    is_mixed = (residuals[best][0] + rounding_error) < _MAX_RESIDUAL_RATIO * residuals[0]

    partners = candidates[best][0]
    target, is_partner = slopes[best] * probs + intercepts[best] - gradient, is_label[partners]
    own, other = ((target * mask).sum(1).clamp(min=0) for mask in (is_label & ~is_partner, is_partner & ~is_label))
    # A row shows its own share only if its two labels differ, and if the loss is a plain cross-entropy.
    has_share = (own + other > 0) & (residuals[best] <= rounding_error)
    own_shares = (own / (own + other)).where(has_share, own.sum() / (own + other).sum())
    own_shares = own_shares.nan_to_num(1).where(is_mixed, 1)
    return Mixture(is_mixed, partners, own_shares.where(rounding_error.isfinite(), 0.5))  # float16 may overflow


def _fit_lines(x: Tensor, y: Tensor, masks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each mask, the least-squares slope and intercept and the mean squared residual; infinite if it is empty."""
    counts = masks.sum((1, 2), keepdim=True)

    def compute_mean(values: Tensor) -> Tensor:
        return (values * masks).sum((1, 2), keepdim=True) / counts

    x_mean, y_mean = compute_mean(x), compute_mean(y)
    x, y = x - x_mean, y - y_mean
    slopes = compute_mean(x * y) / (compute_mean(x.square()) + 1e-12)
    residuals = compute_mean((y - slopes * x).square()).nan_to_num(torch.inf)
    return slopes.flatten(), (y_mean - slopes * x_mean).flatten(), residuals.flatten()
