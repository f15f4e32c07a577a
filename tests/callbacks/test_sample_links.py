"""The monitor's outputs name each sample's path, text and fingerprint."""

import pandas as pd
import pytest
import torch
from torch.utils.data import Dataset, Subset

from cj_lightning import Corrections, LabelNoiseMonitor
from tests.callbacks.helpers import DATASET, FrozenModel, make_loader, make_logit_dataset, make_trainer

LOGITS, LABELS = DATASET.tensors
ROWS = range(len(LABELS))
NAMES = [f"row{index}" for index in ROWS]
PATHS = [f"images/{index}.png" for index in ROWS]


class FileDataset(Dataset):
    def __init__(self, order=ROWS):
        self.table = pd.DataFrame({"name": NAMES, "file": PATHS, "email": "a@example.com", "label": LABELS})
        self.get_row = order.__getitem__

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        return LOGITS[self.get_row(index)], LABELS[self.get_row(index)], NAMES[self.get_row(index)]


def validate(root, dataset, **options):
    monitor = LabelNoiseMonitor(verbose=False, preview=lambda item: "", **options)
    make_trainer(root, monitor).validate(FrozenModel(), make_loader(dataset), verbose=False)
    return monitor.reports["val"]


@pytest.mark.parametrize("ids", [None, 2, lambda batch: batch[2], NAMES], ids=["index", "key", "function", "sequence"])
def test_each_form_of_ids_gives_paths_and_excludes_reviewed_samples(tmp_path, ids):
    dataset = Subset(FileDataset(), range(200, 20, -1))
    issues = validate(tmp_path, dataset, ids=ids).issues
    indices = issues["id"] if ids is None else issues["id"].map(NAMES.index)
    assert issues["path"].tolist() == [PATHS[index] for index in indices]
    path = tmp_path / "label_noise" / "val" / "issues.csv"
    assert "example.com" not in path.read_text()
    pd.read_csv(path).assign(label="accept").to_csv(path, index=False)
    corrections = Corrections.load(path)
    corrected = corrections.apply(dataset, ids=ids, target=1)
    assert [int(corrected.dataset[index][1]) for index in indices] == issues["suggested_label"].tolist()
    samples = validate(tmp_path / "next", dataset, ids=ids, corrections=corrections).samples
    assert set(samples["id"][samples["reviewed"]]) == set(issues["id"])


def test_sequence_of_ids_for_two_datasets_raises(tmp_path):
    loaders = [make_loader(make_logit_dataset(seed=seed)) for seed in range(2)]
    with pytest.raises(ValueError, match="sequence of ids"):
        make_trainer(tmp_path, LabelNoiseMonitor(ids=NAMES)).fit(FrozenModel(), *loaders)


def test_columns_in_other_order_than_items_give_no_path(tmp_path):
    report = validate(tmp_path, FileDataset(torch.randperm(len(LABELS)).tolist()))
    assert {"path", "fingerprint"}.isdisjoint(report.issues)
