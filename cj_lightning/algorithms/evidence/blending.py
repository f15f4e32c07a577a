"""The weighted mean of two top-k summaries of the same rows."""

import torch
from torch import Tensor

from cj_lightning.algorithms.evidence.top_k import ALTERNATIVE_COUNT, TopClasses, TopKEvidence, find_top_classes
from cj_lightning.utilities.kernels.optimized import find_top_columns

_JUST_BELOW_ONE = 0.999


def blend_evidence(old: TopKEvidence, new: TopKEvidence, weights: Tensor, num_classes: int) -> TopKEvidence:
    """Average rows that have the same labels; `weights` (N,) is the weight of `new`.

    Exact for a class that is a top class on both sides, and so for up to four classes. Otherwise its probability on
    the other side is imputed. The given class is treated like any other, or being listed would reveal it.
    """
    old_top, new_top = find_top_classes(old, num_classes), find_top_classes(new, num_classes)
    old_imputed, new_imputed = _impute_probability(old_top, num_classes), _impute_probability(new_top, num_classes)
    matches = (old_top.classes[:, None] == new_top.classes).float()
    matched_probs = (matches * (new_top.probs - new_imputed)).sum(1).add_(new_imputed)
    retained_probs = torch.lerp(old_top.probs, matched_probs, weights)
    is_new_class = 1 - matches.sum(0)
    new_class_probs = torch.lerp(old_imputed, new_top.probs, weights).mul_(is_new_class)
    # When both sides have the same top classes, including the given one, the old last alternative fills the list.
    classes = torch.cat([old_top.classes, new_top.classes, old.alternative_classes.T[-1:]])
    probs = torch.cat([retained_probs, new_class_probs, torch.zeros_like(weights)[None]]).clamp_(min=0)
    eligibility = torch.cat([torch.ones_like(is_new_class), is_new_class, torch.full_like(weights, 0.5)[None]])

    is_given = (classes == old.given_class).float()
    sort_keys = (probs + 1e-30).mul_(eligibility).mul_(1 - is_given).T.contiguous()
    columns = find_top_columns(sort_keys, old.alternative_classes.shape[1])
    alternative_classes, alternative_probs = classes.T.gather(1, columns), probs.T.gather(1, columns)

    label_probability = torch.lerp(old.label_probability, new.label_probability, weights)
    if num_classes > ALTERNATIVE_COUNT:
        listed, smallest = (probs * is_given).sum(0), alternative_probs[:, -1]
        label_probability = listed.where(
            listed > smallest, torch.minimum(label_probability, smallest * _JUST_BELOW_ONE)
        )
    total = torch.lerp(old_top.probs.sum(0) + old_top.residual, new_top.probs.sum(0) + new_top.residual, weights)
    residual = total.sub_(label_probability).sub_(alternative_probs.sum(1)).clamp_(min=0)
    return TopKEvidence(old.given_class, label_probability, alternative_classes, alternative_probs, residual)


def _impute_probability(top: TopClasses, num_classes: int) -> Tensor:
    """The mean probability of the classes that are not in `top`."""
    return top.residual / max(num_classes - len(top.probs), 1)
