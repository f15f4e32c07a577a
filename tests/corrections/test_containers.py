"""`apply` returns the type that it was given, and leaves its argument unchanged."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset
lazy from torchvision.datasets import ImageFolder

from cj_lightning import Corrections
from cj_lightning.utilities.exceptions import InputError
from tests.corrections.datasets import (
    CLASS_NAMES,
    Sample,
    TransformWrapper,
    audit_dataset,
    create_huggingface_dataset,
    create_table,
    create_tensor_dataset,
    read_samples,
    review_rows,
    write_images,
)

SAMPLES = [Sample(content, content // 10) for content in range(30)]


@pytest.fixture
def corrections(write_file):
    return Corrections.load(write_file("id,given_label,label\n0,0,2\n1,0,drop\n"), CLASS_NAMES)


@pytest.mark.parametrize(
    "create_labels",
    [
        list,
        tuple,
        lambda labels: np.array(labels, np.uint8),
        lambda labels: np.take(CLASS_NAMES, labels),
        lambda labels: [CLASS_NAMES[label] for label in labels],
        lambda labels: torch.tensor(labels, dtype=torch.float16),
        lambda labels: torch.eye(3)[labels],
        lambda labels: pd.Series(labels, dtype="Int32"),
        lambda labels: pd.Series(pd.Categorical.from_codes(labels, CLASS_NAMES)),
    ],
)
def test_labels_keep_type_and_dtype(corrections, create_labels):
    labels, expected = create_labels([0, 0, 1, 2]), create_labels([2, 1, 2])
    corrected = corrections.apply(labels)
    assert repr(corrected.reset_index(drop=True) if isinstance(labels, pd.Series) else corrected) == repr(expected)
    assert repr(labels) == repr(create_labels([0, 0, 1, 2]))


def test_table_keeps_index_and_dtypes(corrections):
    table = create_table(SAMPLES).astype({"label": "category"}).set_axis([f"row{index // 2}" for index in range(30)])
    original, corrected = table.copy(), corrections.apply(table)
    assert corrected["label"].iloc[0] == "dog"
    pd.testing.assert_frame_equal(corrected[1:], original[2:])
    pd.testing.assert_frame_equal(table, original)


def test_huggingface_dataset_keeps_features_and_format(corrections):
    dataset = create_huggingface_dataset(SAMPLES).select(range(0, 30, 2)).with_format("torch", ["label"])
    corrected = corrections.apply(dataset)
    assert (type(corrected), corrected.features, corrected.format) == (type(dataset), dataset.features, dataset.format)
    assert read_samples(corrected.with_format(None)) == [Sample(0, 2), *SAMPLES[4::2]]
    assert dataset[0]["label"] == 0
    transformed = corrections.apply(dataset.with_transform(lambda batch: {"y": batch["label"]}))
    assert transformed[0] == {"y": 2}


def test_image_folder_attributes_are_corrected_without_decoding(corrections, tmp_path):
    loaded_paths = []
    dataset = ImageFolder(write_images(SAMPLES, tmp_path / "images"), loader=loaded_paths.append)
    original = copy.deepcopy(dataset.samples)
    audit_dataset(ImageFolder(dataset.root)).with_dataset(dataset).build_row_table(np.arange(30))
    assert loaded_paths == []
    corrected = corrections.apply(TransformWrapper(Subset(dataset, [0, 1, 2, 20])))
    assert (corrected.classes, corrected.targets) == (CLASS_NAMES, [2, 0, 2])
    assert corrected.samples == corrected.imgs == [(original[0][0], 2), original[2], original[20]]
    assert len(set(loaded_paths)) == 1
    assert dataset.samples == original


def test_targets_in_other_encoding_than_items_are_not_offered(write_file, tmp_path):
    dataset = ImageFolder(write_images(SAMPLES, tmp_path / "images"), target_transform=[2, 1, 0].__getitem__)
    corrected = Corrections.load(write_file("id,given_label,label\n0,2,1\n")).apply(dataset)
    assert corrected[0][1] == 1
    assert not hasattr(corrected, "targets")


def test_concatenated_datasets_are_corrected_in_any_order(tmp_path):
    first, second = (ImageFolder(write_images(SAMPLES[start::2], tmp_path / str(start))) for start in (0, 1))
    corrections = review_rows(audit_dataset(ConcatDataset([first, second])), {0: 1, 15: 2}, tmp_path / "review.csv")
    corrected = pickle.loads(pickle.dumps(corrections.apply(ConcatDataset([second, first]))))
    assert (corrected.targets[0], corrected.targets[15]) == (2, 1)


def test_subset_subclass_keeps_transform(corrections):
    class NegatedSubset(Subset):
        def __getitem__(self, index):
            features, label = super().__getitem__(index)
            return -features, label

        def __getitems__(self, indices):
            return [self[index] for index in indices]

    features, labels = next(
        iter(DataLoader(corrections.apply(NegatedSubset(create_tensor_dataset(SAMPLES), [15, 1, 0])), 8))
    )
    assert (features[:, 1].tolist(), labels.tolist()) == ([-0.5, -0.5], [1, 2])


def test_names_are_inferred_from_reviewed_indices(write_file):
    table = pd.DataFrame({"text": list("abc"), "label": ["spam", "ham", "eggs"]})
    corrected = Corrections.load(write_file("id,given_label,label\n0,0,1\n1,1,2\n")).apply(table)
    assert corrected["label"].tolist() == ["ham", "eggs", "eggs"]
    with pytest.raises(InputError, match="class 1 has none"):
        Corrections.load(write_file("id,given_label,label\n0,0,1\n")).apply(table)


def test_integer_codes_are_matched_by_name(write_file):
    corrections = Corrections.load(write_file("id,given_name,label_name\n0,1,3\n"), ["1", "2", "3"])
    assert corrections.apply([1, 2, 3]) == [3, 2, 3]


@pytest.mark.parametrize("position", ["", "1"])
def test_class_beyond_labels_of_dataset_raises(write_file, position):
    labels = torch.arange(30) % 3
    with pytest.raises(InputError, match="there is no class 22"):
        Corrections.load(write_file(f"id,position,label\n0,{position},22\n")).apply(
            labels.repeat(2, 1).T if position else labels
        )
