"""Out-of-sample class probabilities from features: linear discriminants by fold, stacked with neighbors' votes."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from cj_lightning.algorithms.features.neighbors import Neighbors
from cj_lightning.algorithms.features.vectors import UnitVectors
from cj_lightning.utilities.chunking import CHUNK_SIZE, split_rows

FOLD_COUNT = 10
_MAX_WIDTH = 512  # wider features are reduced to this many principal components
_SHRINKAGES = (0.1, 3.0)  # added to the covariance, in units of its mean eigenvalue; the stacking weighs them
_PRIOR_VOTE_COUNT = 2.0
_MIN_STACKING_ROW_COUNT, _MAX_STACKING_ROW_COUNT = 256, 10_000


class Probe:
    """Predicts each row from the labels of other rows, never from its own label or those of its group."""

    def __init__(
        self, vectors: UnitVectors, labels: Tensor, class_count: int, neighbors: Neighbors, groups: Tensor
    ) -> None:
        self._vectors, self._labels, self._neighbors, self._groups = vectors, labels, neighbors, groups
        self._axes = vectors.find_principal_axes(_MAX_WIDTH) if vectors.width > _MAX_WIDTH + 1 else None
        self._prior = labels.bincount(minlength=class_count).float() / len(labels)
        self.folds = assign_folds(labels, groups, vectors.draw_rows(len(vectors)))
        self._weights, self._training_counts = self._fit_discriminants()
        row_count = min(max(CHUNK_SIZE // class_count, _MIN_STACKING_ROW_COUNT), _MAX_STACKING_ROW_COUNT)
        self._log_weights = self._fit_stacking(vectors.draw_rows(row_count))

    def predict_rows(self, rows: Tensor) -> Tensor:
        """(R, K) probabilities. A label whose class has no row in the other folds cannot be judged, and gets 1."""
        probs = self._combine_scores(self._compute_scores(rows), self._log_weights)
        labels = self._labels[rows]
        is_unseen = self._training_counts[self.folds[rows], labels] == 0
        return probs.where(~is_unseen[:, None], torch.zeros_like(probs).scatter_(1, labels[:, None], 1))

    def _project_rows(self, rows: Tensor) -> Tensor:
        centered = self._vectors[rows] - self._vectors.mean
        return centered if self._axes is None else centered @ self._axes

    def _fit_discriminants(self) -> tuple[Tensor, Tensor]:
        """The (folds, D + 1, shrinkages * K) weights and (folds, K) class sizes of the rows outside each fold."""
        statistics = [self._sum_rows((self.folds == fold).nonzero()[:, 0]) for fold in range(FOLD_COUNT)]
        grams, sums, counts = (parts.sum(0) - parts for parts in map(torch.stack, zip(*statistics, strict=True)))
        return torch.stack(list(map(_fit_discriminant, grams, sums, counts, strict=True))), counts

    def _sum_rows(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The Gram matrix of these rows, and each class's sum and size."""
        class_count, width = len(self._prior), self._project_rows(rows[:0]).shape[1]
        gram, sums = (rows.new_zeros(size, width, dtype=torch.float64) for size in (width, class_count))
        for span in split_rows(len(rows), self._vectors.width, rows.device):
            values = self._project_rows(rows[span])
            gram += values.T @ values
            sums.index_add_(0, self._labels[rows[span]], values.double())
        return gram, sums, self._labels[rows].bincount(minlength=class_count).double()

    def _compute_scores(self, rows: Tensor) -> Tensor:
        """(R, experts, K) log likelihood ratios: of each discriminant, then of the neighbors' votes."""
        values, folds = pad(self._project_rows(rows), (0, 1), value=1), self.folds[rows]
        scores = values.new_empty(len(rows), self._weights.shape[2])
        for fold, weights in enumerate(self._weights):
            scores[folds == fold] = values[folds == fold] @ weights
        neighbors = self._neighbors.indices[rows]
        is_voter = self._groups[neighbors] != self._groups[rows, None]
        vote_weights = is_voter * is_voter.cumsum(1).clamp(min=1).float().rsqrt()
        votes = values.new_zeros(len(rows), len(self._prior)).scatter_add_(1, self._labels[neighbors], vote_weights)
        vote_scores = (votes / (_PRIOR_VOTE_COUNT * self._prior.clamp(min=1e-9))).log1p()
        return torch.cat([scores, vote_scores], 1).view(len(rows), -1, len(self._prior))

    def _combine_scores(self, scores: Tensor, log_weights: Tensor) -> Tensor:
        return ((scores * log_weights[:, None].exp()).sum(1) + self._prior.log()).softmax(1)

    def _fit_stacking(self, rows: Tensor) -> Tensor:
        """The experts' log weights, fitted along with a rate of random labels, which would otherwise shrink them."""
        scores, labels = self._compute_scores(rows), self._labels[rows, None]
        initial = scores.new_full((1 + scores.shape[1],), -1.5)
        parameters = initial.clone().requires_grad_()
        optimizer = torch.optim.LBFGS([parameters], max_iter=20, tolerance_change=1e-5, line_search_fn="strong_wolfe")

        def compute_loss() -> Tensor:
            optimizer.zero_grad()
            bounded = parameters.clamp(-15, 15)
            label_probability = self._combine_scores(scores, bounded[1:]).gather(1, labels)
            log_likelihood = label_probability.lerp(self._prior[labels], bounded[0].sigmoid()).log().sum()
            loss = ((parameters - initial).square().sum() / 8 - log_likelihood) / len(rows)
            loss.backward()
            return loss.detach()

        optimizer.step(compute_loss)
        return parameters.detach()[1:]


def assign_folds(labels: Tensor, groups: Tensor, random_order: Tensor) -> Tensor:
    """(N,) folds, stratified by label. `groups` holds the index of each group's first row, whose fold all share."""
    first_rows = random_order[groups[random_order] == random_order]
    first_rows = first_rows[labels[first_rows].argsort(stable=True)]
    folds = torch.arange(len(first_rows), device=labels.device) % FOLD_COUNT
    return torch.empty_like(labels).scatter_(0, first_rows, folds)[groups]


def _fit_discriminant(gram: Tensor, sums: Tensor, counts: Tensor) -> Tensor:
    """(D + 1, shrinkages * K) weights of linear discriminant analysis, with the biases in the last row."""
    sizes, total = counts.clamp(min=1), counts.sum().clamp(min=1)
    covariance = (gram - sums.T @ (sums / sizes[:, None])) / total
    center = sums.sum(0) / total
    means = (sums - counts[:, None] * center).T / sizes
    ridge = torch.eye(len(gram), dtype=gram.dtype, device=gram.device) * (covariance.trace() / len(gram) + 1e-7)
    parts = []
    for shrinkage in _SHRINKAGES:
        precision = torch.cholesky_inverse(torch.linalg.cholesky(covariance + shrinkage * ridge))
        weights = precision @ means
        norms = (weights * means).sum(0)
        # James-Stein shrinkage: without it, the sampling error of a rare class's mean would repel its own rows.
        factors = (1 - (precision * covariance).sum() / sizes / norms.clamp(min=1e-12)).clamp(min=0)
        weights *= factors
        parts.append(torch.cat([weights, (-center @ weights - factors.square() * norms / 2)[None]]))
    return torch.cat(parts, 1).float()
