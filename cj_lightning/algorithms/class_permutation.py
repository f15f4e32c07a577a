"""Detects labels and predictions that number the classes differently."""

import numpy as np

# Noise that moves over 3 in 4 of the labels of each class to one other class is indistinguishable from a permutation.
_MIN_RATIO_TO_DIAGONAL = 3
_MIN_ROW_COUNT = 20
_MIN_ROW_FRACTION = 0.01  # fewer rows are flagged like any others, and hardly change the estimate
_SELECTION_ROW_COUNT = 2  # rows of a cell that only serve to select it, and are no evidence
_MIN_CORRELATION = 0.5
_MAX_CORRELATED_LABELS = 256


def find_permuted_classes(given: np.ndarray, predicted: np.ndarray, is_confident: np.ndarray) -> dict[int, int]:
    """Map each permuted given class to the class that is predicted for it, most rows first. All inputs are (N,).

    Both classes of a pair are rarely predicted for their own labels, which excludes a merged class and a constant
    prediction. Only `is_confident` rows count for a pair, which excludes an untrained model.

    >>> given = np.arange(90) % 3
    >>> find_permuted_classes(given, np.array([0, 2, 1])[given], np.ones(90, bool))
    {1: 2, 2: 1}
    """
    class_count = int(max(given.max(), predicted.max())) + 1
    min_cell_counts = _MIN_RATIO_TO_DIAGONAL * np.bincount(given, given == predicted, class_count)
    is_candidate = np.bincount(given, minlength=class_count) > min_cell_counts
    rows = np.flatnonzero(is_candidate[given] & is_confident & (given != predicted))
    cells, counts = np.unique(given[rows] * class_count + predicted[rows], return_counts=True)
    order = np.argsort(-counts, kind="stable")
    (sources, targets), counts = np.divmod(cells[order], class_count), counts[order]
    is_row_maximum = np.isin(np.arange(len(counts)), np.unique(sources, return_index=True)[1])
    is_displaced = is_row_maximum & (counts >= min_cell_counts[sources]) & (counts > _SELECTION_ROW_COUNT)
    is_column_majority = 2 * counts > np.bincount(targets, counts)[targets]
    is_pair = is_displaced & is_column_majority & np.isin(targets, sources[is_displaced])
    if (counts[is_pair] - _SELECTION_ROW_COUNT).sum() < max(_MIN_ROW_COUNT, _MIN_ROW_FRACTION * len(given)):
        return {}
    return dict(zip(sources[is_pair].tolist(), targets[is_pair].tolist(), strict=True))


def find_permuted_labels(samples: np.ndarray, given: np.ndarray, is_predicted: np.ndarray) -> dict[int, int]:
    """The same for multilabel rows: (N,) sample ids, class codes `2 * label + is_present`, and predicted presence.

    A label is permuted if it correlates with the predictions of another label, and neither does with its own.
    """
    labels, is_present = np.divmod(given, 2)
    label_count = int(labels.max()) + 1
    tables = np.bincount(2 * given + is_predicted, minlength=4 * label_count).reshape(-1, 2, 2).astype(float)
    variance_product = (tables.sum(1) * tables.sum(2)).prod(1)
    self_correlation = np.linalg.det(tables) / np.sqrt(variance_product).clip(1)
    present_counts = tables[:, 1].sum(1)
    is_candidate = (self_correlation < 1 / _MIN_RATIO_TO_DIAGONAL) & (present_counts >= _MIN_ROW_COUNT)
    candidates = np.flatnonzero(is_candidate & (variance_product > 0))[:_MAX_CORRELATED_LABELS]
    if len(candidates) < 2:
        return {}
    rows = np.flatnonzero(np.isin(labels, candidates))
    sample_indices, columns = np.unique_inverse(samples[rows])[1], np.searchsorted(candidates, labels[rows])
    matrices = np.zeros((2, len(candidates), sample_indices.max() + 1), np.float32)
    matrices[:, columns, sample_indices] = is_present[rows], is_predicted[rows]
    matrices -= matrices.mean(2, keepdims=True)
    matrices /= np.linalg.norm(matrices, axis=2, keepdims=True)
    correlation = matrices[0] @ matrices[1].T
    targets = correlation.argmax(1)
    min_correlation = np.maximum(_MIN_CORRELATION, _MIN_RATIO_TO_DIAGONAL * correlation.diagonal())
    is_displaced = correlation.max(1) >= min_correlation
    is_pair = is_displaced & is_displaced[targets] & (correlation.argmax(0)[targets] == np.arange(len(targets)))
    return dict(zip(candidates[is_pair].tolist(), candidates[targets[is_pair]].tolist(), strict=True))
