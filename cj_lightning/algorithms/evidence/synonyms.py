"""Finds pairs of classes that the predictions do not separate, as when one class has two names."""

import torch

from cj_lightning.algorithms.evidence.top_k import TopKEvidence

_MAX_EFFECT_SIZE = 0.4  # Cohen's d, plus one standard error
_MIN_CLASS_FRACTION = 0.35  # of the rows of each of the two classes, whose two most probable classes are the pair
_MIN_VARIANCE = 1e-4
_MAX_ROWS_PER_CLASS = 2000  # on average


def find_synonyms(evidence: TopKEvidence, num_classes: int) -> list[tuple[int, int]]:
    """The pairs i < j that are often the top two classes, and between which p_i / (p_i + p_j) cannot decide."""
    if num_classes == 2:  # such a model is at chance
        return []
    evidence = evidence.select(slice(None, None, 1 + len(evidence.given_class) // (_MAX_ROWS_PER_CLASS * num_classes)))
    class_sizes = evidence.given_class.bincount(minlength=num_classes)
    is_in_top_two = ~evidence.is_ranked_below(1)
    row_cells = (evidence.given_class * num_classes + evidence.alternative_classes[:, 0])[is_in_top_two]
    pair_probability = evidence.label_probability + evidence.alternative_probabilities[:, 0]
    fractions = (evidence.label_probability / pair_probability)[is_in_top_two].double()
    cells, cell_indices, counts = row_cells.unique(return_inverse=True, return_counts=True)
    means, squares = (cell_indices.bincount(values) / counts for values in (fractions, fractions.square()))
    variances = (squares - means.square()).clamp(min=_MIN_VARIANCE)

    first, second = cells // num_classes, cells % num_classes
    mirrors = torch.searchsorted(cells, second * num_classes + first).clamp_(max=len(cells) - 1)
    effect_sizes = (means + means[mirrors] - 1) / ((variances + variances[mirrors]) / 2).sqrt()
    is_synonym = effect_sizes + (1 / counts + 1 / counts[mirrors]).sqrt() < _MAX_EFFECT_SIZE
    is_frequent = counts > _MIN_CLASS_FRACTION * class_sizes[first]
    is_synonym &= (
        (cells[mirrors] == second * num_classes + first) & is_frequent & is_frequent[mirrors] & (first < second)
    )
    return list(zip(first[is_synonym].tolist(), second[is_synonym].tolist(), strict=True))
