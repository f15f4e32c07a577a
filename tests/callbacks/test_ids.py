"""Each row's id is its index in the dataset, for every sampler and loader."""

import pytest
import torch
from lightning.pytorch import Callback
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
    random_split,
)

from cj_lightning import LabelNoiseMonitor, LabelNoiseWarning
from cj_lightning.utilities.exceptions import InputError
from tests.callbacks.helpers import (
    DATASET,
    FrozenModel,
    PassThroughModel,
    assert_report_matches,
    make_loader,
    make_logit_dataset,
    make_trainer,
)


class UnsizedBatches:
    def __iter__(self):
        return iter(torch.randperm(len(DATASET)).split(29))


class IterableRows(IterableDataset):
    def __iter__(self):
        return ((x, y, f"row {i:03d}") for i, (x, y) in enumerate(DATASET))


ONE_WORKER = {"num_workers": 1, "multiprocessing_context": "fork"}
LOADER_FACTORIES = {
    "shuffled": lambda: make_loader(DATASET, shuffle=True),
    "workers": lambda: make_loader(DATASET, shuffle=True, num_workers=2, multiprocessing_context="fork"),
    "persistent workers": lambda: make_loader(DATASET, shuffle=True, num_workers=1, persistent_workers=True),
    "batches without a length": lambda: DataLoader(DATASET, batch_sampler=UnsizedBatches()),
    "batches as the sampler": lambda: DataLoader(
        DATASET, None, sampler=BatchSampler(RandomSampler(DATASET), 32, False)
    ),
}


@pytest.mark.parametrize("name", LOADER_FACTORIES)
def test_ids_are_dataset_indices(name, tmp_path):
    monitor = LabelNoiseMonitor()
    make_trainer(tmp_path, monitor).fit(FrozenModel(), LOADER_FACTORIES[name](), LOADER_FACTORIES[name]())
    assert_report_matches(monitor.reports["train"], DATASET)
    assert_report_matches(monitor.reports["val"], DATASET)


def test_nested_subsets_and_class_names(tmp_path):
    named_dataset = TensorDataset(*DATASET.tensors)
    named_dataset.classes = ["a", "b", "c", "d"]
    train, val = random_split(Subset(named_dataset, range(3, 203)), [150, 50])
    monitor = LabelNoiseMonitor()
    make_trainer(tmp_path, monitor).fit(FrozenModel(), make_loader(train, shuffle=True), make_loader(val))
    assert_report_matches(monitor.reports["train"], DATASET, [i + 3 for i in train.indices])
    assert_report_matches(monitor.reports["val"], DATASET, [i + 3 for i in val.indices])
    assert monitor.reports["val"].class_names == named_dataset.classes


@pytest.mark.parametrize(
    "options",
    [{"shuffle": True, "drop_last": True}, {"sampler": WeightedRandomSampler(torch.ones(203), 400)}],
)
def test_passes_that_drop_or_repeat_samples_accumulate(options, tmp_path):
    monitor = LabelNoiseMonitor()
    make_trainer(tmp_path, monitor, max_epochs=6).fit(FrozenModel(), make_loader(DATASET, **options))
    report = monitor.reports["train"]
    assert report.num_samples < 203
    assert report.samples["given_label"].tolist() == DATASET.tensors[1].tolist()


def test_extra_iteration_of_loader_keeps_ids_correct(tmp_path):
    class IteratesLoader(Callback):
        def on_train_batch_end(self, trainer, *_):
            next(iter(trainer.train_dataloader))

        on_train_start = on_train_batch_end

    monitor = LabelNoiseMonitor()
    make_trainer(tmp_path, IteratesLoader(), monitor).fit(FrozenModel(), make_loader(DATASET, shuffle=True))
    assert_report_matches(monitor.reports["train"], DATASET)


def test_several_loaders_and_reloading(tmp_path):
    other = make_logit_dataset(90, seed=1)

    class ReloadedLoaders(FrozenModel):
        def train_dataloader(self):
            return make_loader(DATASET, shuffle=True)

        def val_dataloader(self):
            return {"first": make_loader(DATASET), "second": make_loader(other)}

    monitor, second_only = LabelNoiseMonitor(), LabelNoiseMonitor(name="second", splits=["val/1"])
    make_trainer(tmp_path, monitor, second_only, reload_dataloaders_every_n_epochs=1).fit(ReloadedLoaders())
    assert_report_matches(monitor.reports["val"], DATASET)
    assert_report_matches(monitor.reports["val/1"], other)
    assert list(second_only.reports) == ["val/1"]
    assert (tmp_path / "label_noise/val/1/issues.csv").exists()


def test_iterable_dataset_with_user_ids(tmp_path):
    monitor = LabelNoiseMonitor(ids=2)
    make_trainer(tmp_path, monitor).fit(FrozenModel(), make_loader(IterableRows()), make_loader(IterableRows()))
    for report in monitor.reports.values():
        assert report.samples["id"].tolist() == [f"row {i:03d}" for i in range(203)]
        assert report.samples["given_label"].tolist() == DATASET.tensors[1].tolist()


@pytest.mark.parametrize(("option", "is_smoothed"), [("ids", False), ("ids", True), ("mask", False)])
def test_ids_or_mask_field_is_not_a_label_candidate(option, is_smoothed, tmp_path):
    logits, given = DATASET.tensors
    target = torch.eye(4)[given] * 0.8 + 0.05 if is_smoothed else given
    field = torch.arange(203) if option == "ids" else torch.ones(203, dtype=torch.int64)
    monitor = LabelNoiseMonitor(**{option: 2})
    make_trainer(tmp_path, monitor).validate(
        PassThroughModel(), make_loader(TensorDataset(logits, target, field), 2), verbose=False
    )
    assert_report_matches(monitor.reports["val"], DATASET)


def validate(root, loader, model=None, **options):
    monitor = LabelNoiseMonitor(**options)
    make_trainer(root, monitor).validate(model or FrozenModel(), loader, verbose=False)
    return monitor.reports["val"]


def collate_sorted(samples):
    return default_collate(sorted(samples, key=lambda sample: sample[0][0]))


def collate_sorted_and_scaled(samples):
    logits, labels = collate_sorted(samples)
    return 1.001 * logits, labels


class ReversesBatch(FrozenModel):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [field.flip(0) for field in batch]


class KeyedDataset(TensorDataset):
    def __getitem__(self, key):
        return super().__getitem__(key[-1] if isinstance(key, tuple) else key)


KEYED_DATASET = KeyedDataset(*DATASET.tensors)
CLASS_SORTED_DATASET = TensorDataset(*DATASET[DATASET.tensors[1].argsort()])


@pytest.mark.parametrize(("model_type", "options"), [(FrozenModel, ONE_WORKER), (ReversesBatch, {})])
def test_ids_follow_reordered_rows(model_type, options, tmp_path):
    loader = make_loader(CLASS_SORTED_DATASET, collate_fn=collate_sorted, **options)
    assert_report_matches(validate(tmp_path, loader, model_type()), CLASS_SORTED_DATASET)


def test_dropped_samples_and_none_batches(tmp_path):
    def collate_some(samples):
        is_first_batch = torch.equal(samples[0][0], DATASET[0][0])
        return None if is_first_batch else default_collate([sample for sample in samples if sample[0][0] < 2])

    class Model(FrozenModel):
        def step(self, batch):
            return None if batch is None else super().step(batch)

    monitor, loader = LabelNoiseMonitor(), make_loader(DATASET, collate_fn=collate_some)
    with pytest.warns(UserWarning, match="yielded None"):
        make_trainer(tmp_path, monitor, max_epochs=1).fit(Model(), loader, loader)
    for split in ("train", "val"):
        assert_report_matches(monitor.reports[split], DATASET, [i for i in range(32, 203) if DATASET[i][0][0] < 2])


@pytest.mark.parametrize("make_key", [lambda index: ((8, 8), index), lambda index: (index // 32, 8, index)])
def test_index_within_sampler_key(make_key, tmp_path):
    loader = make_loader(KEYED_DATASET, sampler=list(map(make_key, range(203))))
    assert_report_matches(validate(tmp_path, loader), DATASET)


def test_string_keys_are_ids(tmp_path):
    samples = {f"row {index:03d}": sample for index, sample in enumerate(DATASET)}
    report = validate(tmp_path, make_loader(samples, sampler=list(samples)[::-1]))
    assert report.samples["id"].tolist() == list(samples)
    assert report.samples["given_label"].tolist() == DATASET.tensors[1].tolist()


def test_combined_loader_uses_loader_of_labels(tmp_path):
    class Model(FrozenModel):
        def step(self, batch):
            return super().step(batch["labeled"])

    loaders = {"other": make_loader(make_logit_dataset(300, seed=1)), "labeled": make_loader(DATASET, shuffle=True)}
    monitor = LabelNoiseMonitor(target=lambda batch: batch["labeled"][1])
    make_trainer(tmp_path, monitor, max_epochs=1).fit(Model(), loaders)
    assert_report_matches(monitor.reports["train"], DATASET)


@pytest.mark.parametrize(("layout", "ids"), [("class last", None), ("class first", 2), ("flattened", None)])
def test_left_padded_positions(layout, ids, tmp_path):
    lengths = [1, 2, 3, 5, 6, 7, 9, 10] * 4 + [31]
    samples = list(zip(*(field.split(lengths) for field in DATASET.tensors), range(len(lengths)), strict=True))

    def pad_left(samples):
        logits, labels, indices = zip(*samples, strict=True)
        return *(pad_sequence(each, True, 0, "left") for each in (logits, labels)), torch.tensor(indices)

    class Model(FrozenModel):
        def step(self, batch):
            layouts = {"class last": batch[0], "class first": batch[0].mT, "flattened": batch[0].flatten(0, 1)}
            return {"logits": layouts[layout]}

    loader = make_loader(samples, 11, collate_fn=pad_left)
    table = validate(tmp_path, loader, Model(), ids=ids, target=1).samples
    assert table["position"].tolist() == [position for length in lengths for position in range(length)]
    assert table["given_label"].tolist() == DATASET.tensors[1].tolist()
    expected_confidence = DATASET.tensors[0].softmax(1)[range(203), DATASET.tensors[1]]
    assert table["confidence"].tolist() == pytest.approx(expected_confidence.tolist(), abs=0.02)


def start_workers(loader):
    next(iter(loader))
    return loader


UNIDENTIFIABLE_LOADERS = {
    "IterableDataset has no indices": lambda: make_loader(IterableRows()),
    "in_order=False": lambda: make_loader(DATASET, in_order=False, **ONE_WORKER),
    "collate_fn reorders": lambda: make_loader(DATASET, collate_fn=collate_sorted_and_scaled),
    "drew 32 samples": lambda: make_loader(DATASET, collate_fn=lambda rows: collate_sorted_and_scaled(rows[1:])),
    "which part": lambda: make_loader(KEYED_DATASET, sampler=[(index, index) for index in range(203)]),
    "started before": lambda: start_workers(
        make_loader(DATASET, collate_fn=collate_sorted, persistent_workers=True, **ONE_WORKER)
    ),
}


@pytest.mark.parametrize("message", UNIDENTIFIABLE_LOADERS)
def test_unreliable_ids_raise_input_error(message, tmp_path):
    with pytest.raises(InputError, match=f"{message}.*LabelNoiseMonitor\\(ids="):
        validate(tmp_path, UNIDENTIFIABLE_LOADERS[message]())


def test_sampler_keys_that_share_an_index_skip_split(tmp_path):
    loader = make_loader(KEYED_DATASET, sampler=[divmod(index, 64) for index in range(203)])
    monitor = LabelNoiseMonitor()
    with pytest.warns(LabelNoiseWarning, match="may or may not name the same sample"):
        make_trainer(tmp_path, monitor).validate(FrozenModel(), loader, verbose=False)
    assert not monitor.reports


def test_unmatched_batch_of_sorting_collate_is_skipped(tmp_path):
    def collate(samples):
        return (collate_sorted if len(samples) == 32 else collate_sorted_and_scaled)(samples)

    with pytest.warns(LabelNoiseWarning, match="skipped 1 val batches.*reordered other batches"):
        report = validate(tmp_path, make_loader(CLASS_SORTED_DATASET, collate_fn=collate))
    assert_report_matches(report, CLASS_SORTED_DATASET, range(192))


def test_later_batch_with_unknown_missing_row_is_skipped(tmp_path):
    def collate_scaled(samples):
        logits, labels = default_collate(samples if len(samples) == 32 else samples[1:])
        return 1.000001 * logits, labels

    with pytest.warns(LabelNoiseWarning, match="skipped 1 val batches"):
        report = validate(tmp_path, make_loader(DATASET, collate_fn=collate_scaled))
    assert_report_matches(report, DATASET, range(192))
