"""Features of any scale as unit vectors, computed on access so that the input is never copied."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from cj_lightning.utilities.chunking import BLOCK_SIZE, split_rows

_SAMPLE_SIZE = 2048  # rows from which the scales and the principal axes are estimated
_SCALE_QUANTILE = 0.9
_OFFSET = 3.0  # in column scales


class UnitVectors:
    """The `rows` of an (N, D) matrix of any dtype as float32 vectors of norm 1 and width D + 1.

    Each column is centered and scaled. A constant column is appended before the normalization, so that distances are
    nearly Euclidean for a few columns and nearly cosine distances for many.
    """

    def __init__(self, features: Tensor, rows: Tensor) -> None:
        self._features, self._rows, self._cache = features, rows, None
        self.device, self.width = features.device, features.shape[1] + 1
        self._dtype = torch.float64 if features.element_size() == 8 else torch.float32
        sample = features[rows[self.draw_rows(_SAMPLE_SIZE)]].to(self._dtype)
        self._center = sample.median(0).values
        deviations = (sample - self._center).abs_().sort(0, descending=True).values
        # A quantile of the non-zero deviations: unlike the standard deviation, it does not amplify sparse columns.
        ranks = ((1 - _SCALE_QUANTILE) * deviations.count_nonzero(0)).long()
        scales = deviations.gather(0, ranks[None])[0]
        self._scales = scales.where(scales > 0, scales.max() if scales.any() else 1)
        if len(self) * self.width <= 2 * BLOCK_SIZE:
            self._cache = torch.cat([self[span] for span in self.split_rows()])

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        if self._cache is not None:
            return self._cache[rows] if isinstance(rows, slice) else self._cache.index_select(0, rows)
        values = self._features.index_select(0, self._rows[rows]).to(self._dtype).sub_(self._center).div_(self._scales)
        return normalize(pad(values.float(), (0, 1), value=_OFFSET), dim=1)

    def split_rows(self, values_per_row: int = 0) -> Iterator[slice]:
        return split_rows(len(self), max(self.width, values_per_row), self.device)

    def draw_rows(self, count: int) -> Tensor:
        """At most `count` row indices in a random order, which is the same on every call and device."""
        return torch.randperm(len(self), generator=torch.Generator().manual_seed(0), device="cpu")[:count].to(
            self.device
        )

    @cached_property
    def _sample(self) -> Tensor:
        return self[self.draw_rows(_SAMPLE_SIZE)]

    @cached_property
    def mean(self) -> Tensor:
        return self._sample.mean(0)

    @cached_property
    def mean_squared_distance(self) -> float:
        """Between two random rows."""
        return 2 * float((self._sample - self.mean).square().sum(1).mean())

    def compute_relative_norms(self) -> Tensor:
        """(N,): each row's norm before the normalization, divided by the median of these norms."""
        inverse_norms = torch.cat([self[span][:, -1].clone() for span in self.split_rows()]).clamp(min=1e-12)
        return inverse_norms.median() / inverse_norms

    def estimate_class_diameter(self, labels: Tensor) -> float:
        """The lower quartile of the distances between random rows of one label, which wrong labels barely move."""
        rows = self.draw_rows(len(self))
        sorted_labels, order = labels[rows].sort(stable=True)
        starts = rows[rows < len(rows) - 1]
        starts = starts[sorted_labels[starts] == sorted_labels[starts + 1]][:_SAMPLE_SIZE]
        distances = (self[rows[order[starts]]] - self[rows[order[starts + 1]]]).norm(dim=1)
        return float(distances.quantile(0.25)) if len(distances) else self.mean_squared_distance**0.5

    def find_principal_axes(self, count: int) -> Tensor:
        """(width, at most `count`) orthonormal columns that span most of the variance, by subspace iteration."""
        centered = self._sample - self.mean
        axes = centered[:count].T
        for _ in range(2):
            axes = torch.linalg.qr(centered.T @ (centered @ axes)).Q
        return axes
