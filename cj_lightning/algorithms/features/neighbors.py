"""The nearest neighbors of every row: exact up to `MAX_EXACT_ROW_COUNT` rows, and by Faiss above it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor
lazy import faiss

from cj_lightning.algorithms.features.vectors import UnitVectors
from cj_lightning.utilities.chunking import BLOCK_SIZE, split_rows

NEIGHBOR_COUNT = 20
MAX_EXACT_ROW_COUNT = 30_000
_INDEX_WIDTH = 128  # principal components in the approximate index
_ROWS_PER_LIST, _TRAINING_ROWS_PER_LIST, _PROBED_LIST_COUNT = 128, 16, 12


class Neighbors(NamedTuple):
    """Each row's k nearest other rows, by ascending distance."""

    indices: Tensor  # (N, k) int64
    distances: Tensor  # (N, k) float32, Euclidean


def find_neighbors(vectors: UnitVectors, on_progress: Callable[[float], None] = lambda fraction: None) -> Neighbors:
    """The search proposes candidates, whose distances are then computed from differences, without cancellation."""
    row_count, count = len(vectors), min(NEIGHBOR_COUNT, len(vectors) - 1)
    indices = torch.empty(row_count, count, dtype=torch.int64, device=vectors.device)
    distances = torch.empty(row_count, count, dtype=torch.float32, device=vectors.device)
    search = _search_exactly if row_count <= MAX_EXACT_ROW_COUNT else _search_approximately
    for rows, candidates in search(vectors, count + 1):
        for span in split_rows(len(rows), candidates.shape[1] * vectors.width, vectors.device):
            queries, others = rows[span], candidates[span]
            differences = vectors[others.flatten()].view(*others.shape, -1).sub_(vectors[queries][:, None])
            nearest = differences.norm(dim=2).masked_fill_(others == queries[:, None], torch.inf).sort(stable=True)
            distances[queries], indices[queries] = (
                nearest.values[:, :count],
                others.gather(1, nearest.indices[:, :count]),
            )
        on_progress((int(rows[-1]) + 1) / row_count)
    return Neighbors(indices, distances)


def _search_exactly(vectors: UnitVectors, count: int) -> Iterator[tuple[Tensor, Tensor]]:
    matrix, rows = vectors[:], torch.arange(len(vectors), device=vectors.device)
    for span in split_rows(len(matrix), len(matrix), matrix.device, BLOCK_SIZE):
        yield rows[span], (matrix[span] @ matrix.T).topk(count, sorted=False).indices


def _search_approximately(vectors: UnitVectors, count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """An inverted file with lists of a fixed size and a graph over their centroids, so that time is nearly linear."""
    axes, list_count = vectors.find_principal_axes(_INDEX_WIDTH), len(vectors) // _ROWS_PER_LIST
    rows = torch.arange(len(vectors), device=vectors.device)
    spans = list(split_rows(len(vectors), vectors.width, vectors.device, BLOCK_SIZE))

    def project_rows(selected: Tensor) -> Tensor:
        return torch.cat([(vectors[part] - vectors.mean) @ axes for part in selected.split(spans[0].stop)]).cpu()

    index = cast("faiss.IndexIVF", faiss.index_factory(axes.shape[1], f"IVF{list_count}_HNSW16,SQ8"))
    index.cp.niter, index.cp.min_points_per_centroid, index.nprobe = 4, 1, _PROBED_LIST_COUNT
    index.train(project_rows(vectors.draw_rows(list_count * _TRAINING_ROWS_PER_LIST)).numpy())
    for span in spans:
        index.add(project_rows(rows[span]).numpy())
    for span in spans:
        candidates = torch.from_numpy(index.search(project_rows(rows[span]).numpy(), 2 * count)[1]).to(rows.device)
        # Where the probed lists have too few rows, arbitrary rows take the remaining columns.
        yield rows[span], candidates.where(candidates >= 0, rows[: 2 * count])
