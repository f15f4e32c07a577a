"""A history holds one dataset's samples, and only those that are still in it."""

import random

import pytest
from torch.utils.data import Dataset, Subset, SubsetRandomSampler, TensorDataset

from cj_lightning import LabelNoiseMonitor, LabelNoiseWarning
from tests.callbacks.helpers import DATASET, FrozenModel, assert_report_matches, make_loader, make_trainer

OTHER_DATASET = TensorDataset(DATASET.tensors[0].roll(1, 1), DATASET.tensors[1])  # with the same labels


class OpaqueDataset(Dataset):
    def __init__(self, get_item):
        self.get_item = get_item

    def __len__(self):
        return 203

    def __getitem__(self, index):
        return self.get_item(index)


def make_opaque(dataset):
    return OpaqueDataset(dataset.__getitem__)


class Reloading(FrozenModel):
    def __init__(self, *loaders):
        super().__init__()
        self.loaders = loaders

    def train_dataloader(self):
        return self.loaders[self.current_epoch]


def fit_reloading(root, monitor, *loaders, ckpt_path=None):
    trainer = make_trainer(root, monitor, max_epochs=len(loaders), reload_dataloaders_every_n_epochs=1)
    trainer.fit(Reloading(*loaders), ckpt_path=ckpt_path)
    return trainer


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, make_opaque])
def test_validate_joins_history_of_same_dataset_only(wrap, tmp_path):
    monitor, model, loader = LabelNoiseMonitor(splits=["val"]), FrozenModel(), make_loader(wrap(DATASET))
    trainer = make_trainer(tmp_path, monitor, max_epochs=1)
    trainer.fit(model, loader, loader)
    trainer.validate(model, make_loader(Subset(loader.dataset, range(100))), verbose=False)
    assert len(monitor.reports["val"].passes) == 2
    assert_report_matches(monitor.reports["val"], DATASET, range(100))
    trainer.validate(model, make_loader(wrap(OTHER_DATASET)), verbose=False)
    assert len(monitor.reports["val"].passes) == 1
    assert_report_matches(monitor.reports["val"], OTHER_DATASET)


@pytest.mark.parametrize(
    ("dataset", "pass_count"), [(OTHER_DATASET, 1), (TensorDataset(*(each.clone() for each in DATASET.tensors)), 2)]
)
def test_reloaded_and_resumed_datasets_are_compared_by_content(dataset, pass_count, tmp_path):
    monitor, resumed, loaders = LabelNoiseMonitor(), LabelNoiseMonitor(), [make_loader(DATASET), make_loader(dataset)]
    fit_reloading(tmp_path, monitor, *loaders)
    fit_reloading(tmp_path, LabelNoiseMonitor(), loaders[0]).save_checkpoint(tmp_path / "first.ckpt")
    fit_reloading(tmp_path, resumed, *loaders, ckpt_path=tmp_path / "first.ckpt")
    for report in (monitor.reports["train"], resumed.reports["train"]):
        assert len(report.passes) == pass_count
        assert_report_matches(report, dataset)


@pytest.mark.parametrize(
    "select",
    [
        lambda rows: make_loader(Subset(DATASET, rows)),
        lambda rows: make_loader(DATASET, sampler=SubsetRandomSampler(rows)),
    ],
)
def test_samples_that_left_are_not_reported(select, tmp_path):
    loaders = [select(range(150)), select(range(50, 203)), select(range(50, 203))]
    fit_reloading(tmp_path, LabelNoiseMonitor(), *loaders[:2]).save_checkpoint(tmp_path / "second.ckpt")
    fit_reloading(tmp_path, monitor := LabelNoiseMonitor(), *loaders, ckpt_path=tmp_path / "second.ckpt")
    assert len(monitor.reports["train"].passes) == 3
    assert_report_matches(monitor.reports["train"], DATASET, range(50, 203))


@pytest.mark.parametrize("is_persistent", [False, True])
def test_subset_indices_changed_during_fit(is_persistent, tmp_path):
    """Persistent workers keep the indices that they started with."""
    subset, monitor = Subset(DATASET, list(range(150))), LabelNoiseMonitor()

    class Model(FrozenModel):
        def on_train_epoch_start(self):
            subset.indices = random.Random(self.current_epoch).sample(range(203), 150)

    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"} if is_persistent else {}
    make_trainer(tmp_path, monitor).fit(Model(), make_loader(subset, shuffle=True, **options))
    assert_report_matches(monitor.reports["train"], DATASET, range(150) if is_persistent else subset.indices)


class ClassBalancedDataset(Dataset):
    """An index selects a class, and a random sample of it."""

    def __init__(self, inputs, labels):
        self.inputs, self.labels = inputs, labels

    def __len__(self):
        return 203

    def __getitem__(self, index):
        row = random.choice((self.labels == index % 4).nonzero()[:, 0])
        return self.inputs[row], self.labels[row]


RANDOM_DATASET = OpaqueDataset(lambda _: DATASET[random.randrange(203)])


@pytest.mark.parametrize(
    ("stage", "dataset"),
    [("fit", RANDOM_DATASET), ("validate", RANDOM_DATASET), ("fit", ClassBalancedDataset(*DATASET.tensors))],
)
def test_dataset_that_ignores_its_index_is_withheld(stage, dataset, tmp_path):
    random.seed(0)
    monitor = LabelNoiseMonitor()
    with pytest.warns(LabelNoiseWarning, match="dataset ignores.*ids="):
        getattr(make_trainer(tmp_path, monitor, max_epochs=3), stage)(FrozenModel(), make_loader(dataset))
    [report] = monitor.reports.values()
    assert not report.informative and report.num_flagged == 0


def test_labels_edited_during_fit_restart_history(tmp_path):
    dataset, monitor = TensorDataset(DATASET.tensors[0], DATASET.tensors[1].clone()), LabelNoiseMonitor()

    class Model(FrozenModel):
        def on_train_epoch_end(self):
            dataset.tensors[1][:] = dataset.tensors[0].argmax(1)

    make_trainer(tmp_path, monitor).fit(Model(), make_loader(dataset))
    assert len(monitor.reports["train"].passes) == 1
    assert_report_matches(monitor.reports["train"], dataset)


@pytest.mark.parametrize("reuses_trainer", [False, True])
def test_each_fold_has_its_own_history_and_reports(reuses_trainer, tmp_path):
    monitor, folds, reports = LabelNoiseMonitor(), [range(150), range(50, 203)], []
    trainer = make_trainer(tmp_path, monitor)
    for rows in folds:
        trainer = trainer if reuses_trainer else make_trainer(tmp_path, monitor)
        trainer.fit_loop.max_epochs = trainer.current_epoch + 1
        trainer.fit(FrozenModel(), make_loader(Subset(DATASET, rows)))
        reports.append(monitor.reports)
    for rows, fold_reports in zip(folds, reports, strict=True):
        assert_report_matches(fold_reports["train"], DATASET, rows)
        assert len(fold_reports["train"].passes) == 1
