"""The nodes of a graph as samples, by the conventions of PyTorch Geometric."""

from collections.abc import Sized

import torch
from torch import Tensor

from cj_lightning.data.dataset_items import FieldKey


def find_node_ids(graph: dict[FieldKey, object], labels: Tensor, loader: object) -> Tensor | None:
    """Return the ids of the nodes of a sampled subgraph, or of a dataset's only graph. None for any other batch."""
    if isinstance(node_ids := graph.get("n_id"), Tensor) and node_ids.shape == labels.shape[:1]:
        return node_ids
    dataset = getattr(loader, "dataset", None)
    if len(labels) > 1 and isinstance(dataset, Sized) and len(dataset) == 1:
        return torch.arange(len(labels), device="cpu")
    return None


def get_seed_count(graph: dict[FieldKey, object]) -> int | None:
    """A sampled subgraph starts with its `batch_size` seed nodes. The others are their neighbors, from any split."""
    return count if "n_id" in graph and isinstance(count := graph.get("batch_size"), int) else None
