"""Corrections applied to datasets."""

import copy
import re
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from cj_lightning import Corrections
from cj_lightning.data.dataset_views import find_class_names, unwrap_dataset
from cj_lightning.utilities.exceptions import InputError
from tests.review import samples
from tests.review.samples import CLASS_NAMES, get_labels

HEADER = "id,given_label,label\n"
Pair = namedtuple("Pair", "image label")


class PetDataset(list):
    classes = CLASS_NAMES


def create_dataset(count=9):
    return TensorDataset(torch.arange(count), torch.arange(count) % 3)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (0, 1),
        (0.0, 1.0),
        (False, True),
        (0.05, 1.0),
        ("cat", "dog"),
        (np.uint8(0), np.uint8(1)),
        (np.array([0.0]), np.array([1.0])),
        (torch.tensor(0), torch.tensor(1)),
        (torch.tensor([False]), torch.tensor([True])),
        (torch.tensor([1, 0, 0]), torch.tensor([0, 1, 0])),
        (torch.tensor([0.75, 0.125, 0.125]).bfloat16(), torch.tensor([0.125, 0.75, 0.125]).bfloat16()),
        ([1.0, 0.0, 0.0], [0.0, 1.0, 0.0]),
    ],
    ids=repr,
)
def test_label_keeps_type_and_source_is_unmodified(write_file, before, after):
    dataset = [("x", copy.deepcopy(before))]
    corrected = Corrections.load(write_file(HEADER + "0,cat,dog\n"), CLASS_NAMES).apply(dataset)
    assert repr(corrected[0]) == repr(("x", after))
    assert repr(dataset) == repr([("x", before)])


@pytest.mark.parametrize(
    "create_item", [lambda y: ["x", y], lambda y: {"text": "x", "labels": y}, lambda y: Pair("x", y)]
)
def test_item_keeps_type_and_dataset_supplies_class_names(write_file, create_item):
    corrected = Corrections.load(write_file("id,label\n1,Bird\n")).apply(PetDataset([create_item(0), create_item(0)]))
    assert list(corrected) == [create_item(0), create_item(2)]
    assert type(corrected[1]) is type(create_item(0))
    assert find_class_names(corrected) == CLASS_NAMES


def test_original_ids_survive_subsets_and_rounds(write_file):
    subset = Subset(Subset(create_dataset(), [8, 7, 6, 5, 4]), [0, 1, 3])
    first = Corrections.load(write_file(HEADER + "8,2,drop\n5,2,0\n0,0,1\n"))
    once = first.apply(subset)
    assert unwrap_dataset(once)[1].tolist() == get_labels(once, 0) == [7, 5]
    second = Corrections.load(write_file(HEADER + "7,1,2\n"))
    for twice in (second.apply(once), first.merge(second).apply(once), first.merge(second).apply(subset)):
        assert (get_labels(twice, 0), get_labels(twice)) == ([7, 5], [2, 0])


def test_spawned_workers_load_corrected_items(write_file):
    corrected = Corrections.load(write_file(HEADER + "0,0,2\n1,1,drop\n")).apply(create_dataset(4))
    loader = DataLoader(corrected, batch_size=4, num_workers=1, multiprocessing_context="spawn")
    assert [[part.tolist() for part in batch] for batch in loader] == [[[0, 2, 3], [2, 2, 0]]]


@pytest.mark.parametrize("ids", ["name", ["b", "007", "7"], lambda item: item["name"]])
def test_custom_ids(write_file, ids):
    dataset = [{"name": name, "label": 0} for name in ("b", "007", "7")]
    corrected = Corrections.load(write_file("id,label\n007,2\nb,drop\n")).apply(dataset, ids=ids)
    assert list(corrected) == [{"name": "007", "label": 2}, {"name": "7", "label": 0}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            HEADER + "0,0,1\n1,2,0\n",
            "row 3: id '1' was reviewed with the label '2', but this dataset has '1'",
        ),
        (HEADER + "1,0,drop\n", "row 2: id '1' was reviewed with the label '0'"),
        (HEADER + "0,0,1\n1,0,1\n", "row 3: id '1' was reviewed with the label '0'"),
        (HEADER + "9,0,1\n", "row 2: id '9' is not in the dataset. Its indices are 0 to 8"),
        (HEADER + "-1,2,1\n", "id '-1' is not in the dataset"),
        (HEADER + "a.jpg,0,1\n", "pass ids="),
        ("id,label\n0,dog\n", "row 2: 'dog' is not a known class. Pass class_names"),
        ("id,label\n0,1\n0.0,2\n", "Decisions conflict"),
        ("id,position,label\n0,4,1\n", "row 2: position 4 is out of range"),
        ("id,label,split\n0,1,train\n0,2,val\n", "made for 'train' and 'val'"),
    ],
)
def test_mismatched_decisions_raise(write_file, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Corrections.load(write_file(text)).apply(create_dataset())


def test_split_selects_decisions(write_file):
    corrections = Corrections.load(write_file("id,label,split\n0,1,train\n0,2,val\n1,0,test\n"))
    assert get_labels(corrections.apply(create_dataset(2), split="val")) == [2, 1]
    assert get_labels(corrections.apply(create_dataset(2), split=["train", "test"])) == [1, 0]
    with pytest.raises(InputError, match="another split"):
        corrections.apply(Subset(create_dataset(), [3, 4]), split="val")


def test_already_corrected_dataset_is_accepted(write_file):
    assert get_labels(Corrections.load(write_file(HEADER + "0,1,0\n1,0,1\n")).apply(create_dataset(3))) == [0, 1, 2]


def test_attribute_names_and_token_positions(write_file):
    by_name = Corrections.load(write_file("id,attribute,label\n0,bird,present\n0,cat,0\n"), CLASS_NAMES)
    assert get_labels(by_name.apply([("x", np.array([1, 1, 0]))])) == [[0, 1, 1]]
    by_position = Corrections.load(write_file("id,position,given_label,label\n0,1,0,2\n"))
    assert get_labels(by_position.apply([("x", [-100, 0, 1])])) == [[-100, 2, 1]]


def test_mask_rejects_new_class_and_requires_reviewed_class(write_file):
    _, dataset, _ = samples.make_segmentation_case()
    with pytest.raises(InputError, match="row 2: a mask cannot be assigned one class"):
        Corrections.load(write_file("id,label\n0,1\n")).apply(dataset)
    with pytest.raises(InputError, match="its mask in this dataset has no such pixel"):
        Corrections.load(write_file(HEADER + "0,1,drop\n")).apply(dataset)


def test_unknown_class_index_raises(write_file):
    with pytest.raises(InputError, match="row 2: there is no class 7"):
        Corrections.load(write_file("id,label\n1,7\n")).apply(PetDataset([("x", 0)] * 3))


def test_ambiguous_label_field_requires_target(write_file):
    with pytest.raises(InputError, match=r"apply\(dataset, target=1\)"):
        Corrections.load(write_file("id,label\n1,1\n")).apply([("x", 0, 0)] * 3)


def test_non_finite_label_raises_with_location(write_file):
    with pytest.raises(InputError, match="row 2: this sample's label is nan"):
        Corrections.load(write_file("id,label\n0,1\n")).apply([("x", float("nan"))])
