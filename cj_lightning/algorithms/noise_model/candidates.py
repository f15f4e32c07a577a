"""Evidence rearranged as the classes that each row may truly belong to."""

from typing import NamedTuple

import torch
from torch import Tensor

from cj_lightning.algorithms.evidence.top_k import TopKEvidence, find_top_classes
from cj_lightning.algorithms.noise_model.class_index import ClassIndex
from cj_lightning.utilities.kernels.optimized import find_top_columns

_PROBABILITY_FLOOR = 1e-12  # spread over the classes, so that a zero has a logarithm


class Candidates(NamedTuple):
    """Each row's M most probable classes; all other classes together are the residual class.

    The set does not depend on the given label, which a fit could otherwise infer from it. Rows lie along the last
    dimension. If the given label is a candidate, it is the last one.
    """

    classes: Tensor  # (M, N)
    probs: Tensor  # (M, N)
    log_ratios: Tensor  # (M, N) log of `probs` over the mean probability of the other classes
    pair_cells: Tensor  # (M, M, N) pair-table cell of (candidate, candidate)
    given: Tensor  # (N,)
    given_cells: Tensor  # (M, N) pair-table cell of (candidate, given label)
    is_other: Tensor  # (M, N) 1 for a candidate that is not the given label, else 0
    given_share: Tensor  # (N,) the given label's fraction of the residual probability; 0 if it is a candidate

    def select_best(self, scores: Tensor) -> Tensor:
        """Each row's candidate with the highest of its (M, N) scores, which lie in [0, 2)."""
        return self.classes.gather(0, find_top_columns(scores.T, 1).T)[0]

    def sum_overlap(self, first: Tensor, second: Tensor, index: ClassIndex) -> Tensor:
        """The pair table of `first[t] * second[k]` summed over the rows, for different candidates t and k."""
        products = first[:, None] * second
        products.diagonal().zero_()
        return index.sum_by_pair(self.pair_cells, products)


def find_candidates(evidence: TopKEvidence, index: ClassIndex) -> Candidates:
    classes, probs, residual, excludes_given = find_top_classes(evidence, index.group_size)
    floor, residual_count = _PROBABILITY_FLOOR / index.group_size, index.group_size - len(classes)
    baseline = (residual / residual_count if residual_count else probs.amin(0)) + floor
    is_other = torch.ones_like(probs)
    is_other[-1] = excludes_given
    row_starts = classes * index.width
    return Candidates(
        classes=classes,
        probs=probs,
        log_ratios=(probs + floor).div_(baseline).log_(),
        pair_cells=row_starts[:, None] + index.get_columns(classes),
        given=evidence.given_class,
        given_cells=row_starts + index.get_columns(evidence.given_class),
        is_other=is_other,
        given_share=(evidence.label_probability + floor).div_(baseline * max(residual_count, 1)).mul_(excludes_given),
    )
