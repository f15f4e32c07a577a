"""Whether predictions say enough about the labels to score them."""

import torch
from torch import Tensor

from cj_lightning.algorithms.evidence.top_k import TopKEvidence
from cj_lightning.algorithms.noise_model.class_index import ClassIndex

_MIN_STANDARD_ERRORS = 3.0
_MIN_KAPPA = 0.1
_FLAT_MARGIN = 0.05  # of the mean top probability above uniform
_MIN_KAPPA_IF_FLAT = 0.3  # an untrained network's outputs correlate slightly with the classes
_MIN_FRACTION_OF_MAX_KAPPA = 0.4
_MIN_AGREEMENT = 0.6


def find_informative_groups(evidence: TopKEvidence, weights: Tensor, index: ClassIndex) -> Tensor:
    """The mask of the groups whose most probable class agrees with the labels significantly more than by chance.

    Chance is Cohen's: the agreement of shuffled predictions. So a constant prediction is at chance.
    """
    weights, given, disagrees = weights.double(), evidence.given_class, evidence.is_ranked_below()

    def sum_by_group(classes: Tensor, values: Tensor) -> Tensor:
        return index.sum_by_class(classes, values).view(index.group_count, index.group_size)

    labeled = sum_by_group(given, weights)
    predicted = sum_by_group(evidence.alternative_classes[:, 0].where(disagrees, given), weights)
    sizes = labeled.sum(1).clamp(min=1e-9)
    chance_agreement = (labeled * predicted).sum(1) / sizes
    excess = sizes - sum_by_group(given, weights * disagrees).sum(1) - chance_agreement
    kappa = excess / (sizes - chance_agreement).clamp(min=1e-6)
    variance = labeled * predicted * (1 - labeled / sizes[:, None]) * (1 - predicted / sizes[:, None])
    variance = 2 * variance.sum(1) / sizes
    is_significant = excess.sum() > _MIN_STANDARD_ERRORS * variance.sum().sqrt()

    top_probability = torch.maximum(evidence.label_probability, evidence.alternative_probabilities[:, 0])
    if top_probability.double() @ weights / sizes.sum() - 1 / index.group_size < _FLAT_MARGIN:
        return (kappa > _MIN_KAPPA_IF_FLAT) & is_significant
    # If most labels of a rare class are wrong, even a perfect model has a low kappa, but the highest possible one.
    max_excess = torch.minimum(labeled, predicted).sum(1) - chance_agreement
    is_precise = excess > torch.maximum(_MIN_FRACTION_OF_MAX_KAPPA * max_excess, _MIN_STANDARD_ERRORS * variance.sqrt())
    is_precise &= excess + chance_agreement > _MIN_AGREEMENT * sizes
    return ((kappa > _MIN_KAPPA) & is_significant) | is_precise
