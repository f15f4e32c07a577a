"""Fixed-width summaries of predictions: the given label and its most probable alternatives."""

from typing import NamedTuple

import torch
from torch import Tensor

from cj_lightning.utilities.kernels.optimized import split_top_columns

ALTERNATIVE_COUNT = 4


class TopKEvidence(NamedTuple):
    """The noise model's input, whose size does not depend on the number of classes. Classes are class codes."""

    given_class: Tensor
    """(N,) int64."""
    label_probability: Tensor
    """(N,) float32: the probability of the given class."""
    alternative_classes: Tensor
    """(N, m) int64: the `m = min(K - 1, ALTERNATIVE_COUNT)` most probable other classes, in descending order."""
    alternative_probabilities: Tensor
    """(N, m) float32."""
    residual_probability: Tensor
    """(N,) float32: the total probability of the remaining classes."""

    def select(self, rows: Tensor | slice) -> TopKEvidence:
        """The evidence for a slice of rows, or for a tensor of row indices."""
        if isinstance(rows, slice):
            return TopKEvidence(*(column[rows] for column in self))
        return TopKEvidence(*(column.index_select(0, rows) for column in self))

    def is_ranked_below(self, column: int = 0) -> Tensor:
        """The mask of the rows whose given class ranks below this alternative. The lower class wins a tie."""
        probability, is_lower = (
            self.alternative_probabilities[:, column],
            self.alternative_classes[:, column] < self.given_class,
        )
        return (probability > self.label_probability) | ((probability == self.label_probability) & is_lower)


def compute_evidence(probs: Tensor, class_codes: Tensor) -> TopKEvidence:
    """Reduce (N, K) probabilities to the evidence about each row's label, `class_codes % K`.

    >>> compute_evidence(torch.tensor([[0.2, 0.1, 0.7]]), torch.tensor([0])).alternative_classes
    tensor([[2, 1]])
    """
    probs, class_codes, num_classes = probs.float(), class_codes.long(), probs.shape[1]
    labels = class_codes[:, None] % num_classes
    columns, residual = split_top_columns(probs, labels, min(num_classes - 1, ALTERNATIVE_COUNT))
    alternative_probabilities = probs.gather(1, columns)
    if class_codes.device.type != "cpu" or not torch.equal(class_codes, labels[:, 0]):  # `equal` would synchronize
        columns += class_codes[:, None] - labels
    return TopKEvidence(class_codes, probs.gather(1, labels)[:, 0], columns, alternative_probabilities, residual)


class TopClasses(NamedTuple):
    """Each row's M most probable classes, unordered except that the given class, if among them, is last."""

    classes: Tensor  # (M, N)
    probs: Tensor  # (M, N)
    residual: Tensor  # (N,) the total probability of all other classes
    excludes_given: Tensor  # (N,) mask


def find_top_classes(evidence: TopKEvidence, num_classes: int) -> TopClasses:
    """The first alternatives, and the more probable of the last alternative and the given class."""
    given, label_probability, residual = evidence.given_class, evidence.label_probability, evidence.residual_probability
    classes, probs = evidence.alternative_classes.T, evidence.alternative_probabilities.T
    if num_classes <= ALTERNATIVE_COUNT:
        classes, probs = torch.cat([classes, given[None]]), torch.cat([probs, label_probability[None]])
        return TopClasses(classes, probs, residual, torch.zeros_like(given, dtype=torch.bool))
    excludes_given = evidence.is_ranked_below(-1)
    return TopClasses(
        torch.cat([classes[:-1], (given + excludes_given * (classes[-1] - given))[None]]),
        torch.cat([probs[:-1], torch.maximum(label_probability, probs[-1])[None]]),
        residual + torch.minimum(label_probability, probs[-1]),
        excludes_given,
    )
