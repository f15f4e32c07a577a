"""Near-duplicates: pairs that are much closer than the density of the data around them explains."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from cj_lightning.algorithms.features.neighbors import Neighbors

_MAX_DISTANCE_RATIO = 0.5  # to the distance of the farthest neighbor
_MAX_CHANCE = 1e-5  # that a row has so near a neighbor if rows are independent
_MIN_RADIUS_RATIO = 0.25  # to the diameter of a class
_MAX_GROUP_FRACTION = 0.01


class DuplicatePairs(NamedTuple):
    """Each pair once, with `first < second`, by ascending distance."""

    first: Tensor
    second: Tensor
    distances: Tensor


def find_duplicate_pairs(neighbors: Neighbors, relative_norms: Tensor, class_diameter: float) -> DuplicatePairs:
    indices, distances = neighbors
    row_count, neighbor_count = indices.shape
    # In m dimensions, a row has k * ratio**m other rows within this ratio of its k-th neighbor's distance.
    ratio = min(_MAX_DISTANCE_RATIO, (_MAX_CHANCE / neighbor_count) ** (1 / _estimate_dimension(distances)))
    # The bounds apply where all of a row's neighbors are its duplicates, and where they reach beyond a small class.
    # They shrink for long vectors, whose distances the normalization has shrunk too.
    diameters = class_diameter / relative_norms.clamp(min=1)
    radii = distances[:, -1].clamp(_MIN_RADIUS_RATIO * diameters, diameters)
    rows, columns = (distances <= ratio * radii[:, None]).nonzero(as_tuple=True)
    others, distances = indices[rows, columns], distances[rows, columns]
    is_mutual = distances <= ratio * radii[others]
    keys = (torch.minimum(rows, others) * row_count + torch.maximum(rows, others))[is_mutual]
    keys, inverse = keys.unique(return_inverse=True)
    distances, order = distances.new_empty(len(keys)).scatter_(0, inverse, distances[is_mutual]).sort(stable=True)
    return DuplicatePairs(keys[order] // row_count, keys[order] % row_count, distances)


def _estimate_dimension(distances: Tensor) -> float:
    """The median of the rows' maximum-likelihood intrinsic dimensions (Levina and Bickel, 2004), at least 1."""
    far = distances[:, distances.shape[1] // 2 :]  # the near half may be duplicates
    half_count = distances.shape[1] // 2 + 1
    dimensions = math.log(distances.shape[1] / half_count) / (far[:, -1] / far[:, 0]).log()
    return float(dimensions.nanmedian().nan_to_num(1.0).clamp(min=1))


def group_duplicates(pairs: DuplicatePairs, neighbors: Neighbors) -> Tensor:
    """(N,): the lowest row index of each row's connected component.

    A very large component is a frequent value of discrete features, whose labels are independent, and is not grouped.
    """
    row_count, neighbor_count = neighbors.indices.shape
    rows = torch.arange(row_count, device=pairs.first.device)
    groups = rows
    while not torch.equal(first := groups[pairs.first], second := groups[pairs.second]):
        groups = groups.scatter_reduce(0, torch.maximum(first, second), torch.minimum(first, second), "amin")
        while not torch.equal(roots := groups[groups], groups):
            groups = roots
    return groups.where(groups.bincount()[groups] <= max(neighbor_count, _MAX_GROUP_FRACTION * row_count), rows)
