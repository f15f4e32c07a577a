"""Samples that belong to no class.

Junk often forms a cluster of its own, where the distance to the nearest neighbors is small. But its labels disagree
there, so the score is the distance to the nearest prototypes: rows whose neighbors share their label.
"""

import math

import torch
from torch import Tensor

from cj_lightning.algorithms.features.neighbors import Neighbors
from cj_lightning.algorithms.features.vectors import UnitVectors

_PROTOTYPE_COUNT = 1024
_NEAREST_COUNT = 5  # prototypes per score, and the minimum per class
_TAIL_WIDTH = 2.0  # the score is 0.5 this many (90th - 75th percentile) ranges above the 90th percentile
_MIN_DISTANCE_RATIO = 0.75  # to the diameter of a class: in few dimensions, the tail alone is near the classes


def compute_outlier_scores(
    vectors: UnitVectors, labels: Tensor, neighbors: Neighbors, groups: Tensor, class_diameter: float
) -> Tensor:
    """(N,) scores between 0 and 1, increasing with the distance to the nearest prototypes outside the row's group."""
    rows = _select_prototypes(vectors, labels, neighbors)
    prototypes, parts = vectors[rows] - vectors.mean, []
    is_rare = labels[rows].bincount() <= _NEAREST_COUNT  # such a class cannot fill its rows' nearest prototypes
    for span in vectors.split_rows(len(rows)):
        distances = torch.cdist(vectors[span] - vectors.mean, prototypes)
        distances.masked_fill_(groups[span, None] == groups[rows], 2.0)
        nearest = distances.topk(min(_NEAREST_COUNT, len(rows)), largest=False).values
        parts.append(nearest.mean(1).where(~is_rare[labels[span]], nearest[:, 0]))
    distances = torch.cat(parts)
    lower, upper = (distances.kthvalue(math.ceil(fraction * len(distances))).values for fraction in (0.75, 0.9))
    scale = (upper - lower).clamp(min=1e-3)
    threshold = (upper + _TAIL_WIDTH * scale).clamp(min=_MIN_DISTANCE_RATIO * class_diameter)
    # A class of a single group has nothing to be compared with.
    is_judged = labels[groups.unique()].bincount(minlength=len(is_rare))[labels] > 1
    distances = distances.where(is_judged, distances.minimum(threshold))
    return ((distances - threshold) / scale).atan() / math.pi + 0.5


def _select_prototypes(vectors: UnitVectors, labels: Tensor, neighbors: Neighbors) -> Tensor:
    """Equally many random rows of each class, among those whose neighbors agree at least as often as its average."""
    agreement = torch.cat(
        [(labels[neighbors.indices[span]] == labels[span, None]).sum(1) for span in vectors.split_rows()]
    )
    class_sizes = labels.bincount()
    is_typical = (
        agreement * class_sizes[labels] >= torch.zeros_like(class_sizes).index_add_(0, labels, agreement)[labels]
    )
    rows = vectors.draw_rows(len(vectors))
    rows = rows[is_typical[rows]]
    sorted_labels, order = labels[rows].sort(stable=True)
    ranks = torch.arange(len(rows), device=rows.device) - torch.searchsorted(sorted_labels, sorted_labels)
    return rows[order[ranks < max(_NEAREST_COUNT, _PROTOTYPE_COUNT // int(class_sizes.count_nonzero()))]]
