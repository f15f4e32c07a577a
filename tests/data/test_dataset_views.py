"""Wrappers are resolved to the underlying dataset without loading an item."""

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

from cj_lightning.data.dataset_views import create_index_resolver, find_class_names, unwrap_dataset


class UnloadableDataset(Dataset):
    classes = ("cat", "dog")

    def __len__(self):
        return 6

    def __getitem__(self, index):
        pytest.fail("an item was loaded")


class Wrapper(Dataset):
    def __init__(self, inner, map_index=lambda self, index: index, length=None, **attributes):
        vars(self).update(attributes, inner=inner, map_index=map_index, length=length or len(inner))

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.rand(()), self.inner[self.map_index(self, index)]


class TransformedSubset(Subset):
    def __getitem__(self, index):
        return super().__getitem__(index)

    def __getitems__(self, indices):
        return [self[index] for index in indices]


BASE = UnloadableDataset()
ORDER = [5, 3, 1, 0, 2, 4]


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        (Subset(Subset(BASE, torch.tensor([5, 4, 3])), [-1, 0]), [3, 5]),
        (TransformedSubset(BASE, [4, 1]), [4, 1]),
        (Wrapper(Subset(BASE, [4, 1])), [4, 1]),
        (Wrapper(BASE, lambda self, index: self.order[index], order=np.array(ORDER)), ORDER),
        (Wrapper(BASE, lambda self, index: self.rows[index], 2, rows=[2, 5]), [2, 5]),
        (Wrapper(BASE, targets=ORDER), list(range(6))),
        (ConcatDataset([Subset(BASE, [2]), Wrapper(Subset(BASE, [5, 0]))]), [2, 5, 0]),
    ],
)
def test_wrappers_resolve_to_base_indices(dataset, expected):
    rng_state = torch.get_rng_state()
    view = unwrap_dataset(dataset)
    assert view.base is BASE
    assert view.get_indices().tolist() == expected
    assert create_index_resolver(dataset)(np.arange(len(dataset))).tolist() == expected
    assert find_class_names(dataset) == ["cat", "dog"]
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize(
    "dataset",
    [
        Wrapper(BASE, lambda self, index: 5 - index),
        Wrapper(BASE, lambda self, index: index % 6, 12),
        ConcatDataset([BASE, UnloadableDataset()]),
    ],
)
def test_dataset_without_single_index_map_is_its_own_base(dataset):
    assert unwrap_dataset(dataset) == (dataset, None)
