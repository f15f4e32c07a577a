"""Passes, scalars, files and checkpoints over the life of a Trainer."""

import copy
import io
import pickle
import random
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.utils.data import Subset, TensorDataset

from cj_lightning import LabelNoiseMonitor, audit
from cj_lightning.utilities.exceptions import InputError, StateFormatError
from tests.callbacks.helpers import (
    DATASET,
    FrozenModel,
    PassThroughModel,
    TrainableModel,
    assert_report_matches,
    assert_splits_match,
    fit_monitor,
    make_loader,
    make_logit_dataset,
    make_trainer,
)
from tests.reference import make_noisy_logits


class AugmentedDataset(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * (torch.randn(4) + random.random() + np.random.rand()), y


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_weights_and_random_streams_are_bit_identical(options, tmp_path):
    def train_with(*callbacks):
        seed_everything(0, workers=True, verbose=False)
        model, dataset = TrainableModel(), AugmentedDataset(*DATASET.tensors)
        train, val = make_loader(dataset, shuffle=True, **options), make_loader(dataset, **options)
        next(iter(train))
        trainer = make_trainer(tmp_path, *callbacks, logger=TensorBoardLogger(tmp_path), max_epochs=3)
        trainer.validate(model, val, verbose=False)
        trainer.fit(model, train, val)
        return [
            *model.state_dict().values(),
            torch.rand(1),
            torch.tensor([random.random(), np.random.rand()]),
        ]

    monitor = LabelNoiseMonitor(preview=lambda item: str(item[0]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PL_GLOBAL_SEED", "0"), patch.setenv("PL_SEED_WORKERS", "1")  # restored on exit
        assert all(map(torch.equal, train_with(monitor), train_with(), strict=True))
    assert monitor.reports["train"].num_flagged > 20


def test_files_scalars_and_printed_summary(tmp_path, capsys):
    monitor, logger = LabelNoiseMonitor(), CSVLogger(tmp_path)
    make_trainer(tmp_path, monitor, logger=logger, val_check_interval=3).fit(
        FrozenModel(), make_loader(DATASET), make_loader(DATASET)
    )
    report, output_directory = monitor.reports["val"], Path(logger.log_dir, "label_noise/val")
    assert monitor.dirpath == str(output_directory.parent)
    assert report.passes[["number", "epoch", "step"]].to_numpy().tolist() == [
        [1, 0, 3],
        [2, 0, 6],
        [3, 1, 10],
        [4, 1, 13],
    ]
    assert pd.read_csv(output_directory / "issues.csv")["id"].tolist() == report.issues["id"].tolist()
    assert sorted(path.name for path in (output_directory / "matrices").iterdir()) == [
        f"fit-000{n}.csv" for n in (1, 2, 3, 4)
    ]
    assert pd.read_csv(output_directory / "matrices/fit-0004.csv")["count"].sum() == report.counts.sum()
    logged = pd.read_csv(Path(logger.log_dir, "metrics.csv")).dropna(subset="label_noise/val/noise_rate")
    assert logged["step"].tolist() == [2, 5, 9, 12]
    assert logged["label_noise/val/noise_rate"].iloc[-1] == pytest.approx(report.noise_rate)
    printed = capsys.readouterr().out
    assert f"val: {report.headline()}" in printed and str(output_directory / "review.html") in printed


def test_single_pass_flags_equal_audit(tmp_path):
    monitor = LabelNoiseMonitor()
    make_trainer(tmp_path, monitor).test(FrozenModel(), make_loader(DATASET, shuffle=True))
    assert set(monitor.reports["test"].issues["id"]) == set(audit(*DATASET.tensors).issues["id"])
    with pytest.raises(KeyError, match="reports for \\['test'\\]"):
        monitor.reports["val"]


def test_scalars_drive_checkpoints_and_early_stopping(tmp_path):
    key = "label_noise/val/noise_rate"
    checkpoint, stopping = (
        ModelCheckpoint(tmp_path, monitor=key),
        EarlyStopping(key, patience=2, min_delta=0.001),
    )
    monitor = LabelNoiseMonitor()
    trainer = make_trainer(tmp_path, stopping, checkpoint, monitor, max_epochs=20, enable_checkpointing=True)
    trainer.fit(FrozenModel(), make_loader(DATASET), make_loader(DATASET))
    assert trainer.current_epoch == 3
    assert float(checkpoint.best_model_score) == pytest.approx(monitor.reports["val"].noise_rate, abs=0.001)


def test_uninformative_model_logs_no_rate_and_does_not_stop_early(tmp_path):
    dataset, monitor = TensorDataset(*make_noisy_logits(600, 4, skill=0.0)[:2]), LabelNoiseMonitor()
    trainer = make_trainer(tmp_path, monitor, EarlyStopping("label_noise/val/noise_rate"), logger=CSVLogger(tmp_path))
    trainer.fit(FrozenModel(), make_loader(dataset), make_loader(dataset))
    assert trainer.current_epoch == 2 and monitor.reports["val"].issues.empty
    assert "label_noise/val/noise_rate" not in pd.read_csv(Path(trainer.log_dir, "metrics.csv"))


def test_dirpath_accepts_url(tmp_path):
    monitor = LabelNoiseMonitor(dirpath="memory://audits/run")
    make_trainer(tmp_path, monitor).validate(FrozenModel(), make_loader(DATASET))
    with fsspec.open("memory://audits/run/val/issues.csv") as file:
        assert len(pd.read_csv(file)) == monitor.reports["val"].num_flagged > 0


@pytest.mark.parametrize(("options", "rows"), [({"fast_dev_run": True}, 32), ({"limit_val_batches": 2}, 64)])
def test_truncated_pass_reports_only_its_rows(options, rows, tmp_path):
    monitor = LabelNoiseMonitor()
    make_trainer(tmp_path, monitor, logger=True, **options).fit(
        FrozenModel(), make_loader(DATASET), make_loader(DATASET)
    )
    assert_report_matches(monitor.reports["val"], DATASET, range(rows))


def test_validate_then_fit_then_test_then_predict(tmp_path):
    class WithPredictStep(FrozenModel):
        def predict_step(self, batch, batch_idx):
            return batch[0]

    monitor, model, other = LabelNoiseMonitor(), WithPredictStep(), make_logit_dataset(99, seed=1)
    trainer = make_trainer(tmp_path, monitor)
    trainer.validate(model, make_loader(other))
    assert_report_matches(monitor.reports["val"], other)
    trainer.fit(model, make_loader(DATASET), make_loader(DATASET))
    trainer.test(model, make_loader(other))
    trainer.predict(model, make_loader(other))
    assert_report_matches(monitor.reports["val"], DATASET)
    assert_report_matches(monitor.reports["test"], other)
    trainer.validate(model, make_loader(other))  # other data under the same ids restarts the history
    assert_report_matches(monitor.reports["val"], other)
    matrix_paths = sorted(str(path.relative_to(monitor.dirpath)) for path in tmp_path.rglob("val/**/matrices/*"))
    assert matrix_paths == [
        "val/earlier-1/matrices/validate-0001.csv",
        "val/earlier-2/matrices/fit-0001.csv",
        "val/earlier-2/matrices/fit-0002.csv",
        "val/matrices/validate-0003.csv",
    ]


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_new_run_archives_outputs_and_keeps_edited_files(scheme, tmp_path):
    def fit_epochs(dataset, epochs):
        monitor = LabelNoiseMonitor(dirpath=f"{scheme}{tmp_path}")
        make_trainer(tmp_path, monitor, max_epochs=epochs).fit(FrozenModel(), make_loader(dataset))

    filesystem, output_directory = fsspec.url_to_fs(f"{scheme}{tmp_path}/train")
    fit_epochs(DATASET, 3)
    filesystem.pipe_file(f"{output_directory}/classes.csv", b"edited")
    issues = filesystem.cat_file(f"{output_directory}/issues.csv")
    fit_epochs(make_logit_dataset(seed=1), 1)
    assert (
        filesystem.cat_file(f"{output_directory}/earlier-1/issues.csv")
        == issues
        != filesystem.cat_file(f"{output_directory}/issues.csv")
    )
    assert filesystem.cat_file(f"{output_directory}/classes.csv") == b"edited"
    assert [len(filesystem.ls(f"{output_directory}/{name}")) for name in ("matrices", "earlier-1/matrices")] == [1, 3]


def fit_trainable_model(root, epochs, *callbacks, ckpt_path=None):
    torch.manual_seed(0)
    monitor, model = LabelNoiseMonitor(), TrainableModel()
    model.model[3].p = 0  # no random numbers, which a resume would not repeat
    trainer = make_trainer(root, monitor, *callbacks, max_epochs=epochs, enable_checkpointing=True)
    trainer.fit(model, make_loader(DATASET), make_loader(DATASET), ckpt_path=ckpt_path)
    return monitor, trainer


def test_resumed_run_equals_uninterrupted_run(tmp_path):
    uninterrupted, _ = fit_trainable_model(tmp_path / "uninterrupted", 4)
    path = fit_trainable_model(tmp_path / "parts", 2)[1].checkpoint_callback.best_model_path
    assert isinstance(TrainableModel.load_from_checkpoint(path), TrainableModel)
    resumed, _ = fit_trainable_model(tmp_path / "resumed", 4, ckpt_path=path)
    for split in ("train", "val"):
        assert resumed.reports[split].samples.equals(uninterrupted.reports[split].samples)
        assert resumed.reports[split].passes.equals(uninterrupted.reports[split].passes)


def test_state_format_1_loads(tmp_path):
    """The fixture holds two epochs of `FrozenModel` on 60 samples. The third epoch sees half of them."""
    state, dataset = (
        torch.load(Path(__file__).parents[1] / "fixtures/monitor-state-1.pt", weights_only=True),
        make_logit_dataset(60),
    )
    monitor, model, path = LabelNoiseMonitor(), FrozenModel(), tmp_path / "old.ckpt"
    trainer = make_trainer(tmp_path)
    trainer.fit(model, make_loader(dataset))
    trainer.save_checkpoint(path)
    torch.save(torch.load(path, weights_only=True) | {"callbacks": {"LabelNoiseMonitor": state}}, path)
    half = make_loader(Subset(dataset, range(30)))
    make_trainer(tmp_path, monitor, max_epochs=3).fit(model, half, half, ckpt_path=path)
    label_probs = dataset.tensors[0].softmax(1).gather(1, dataset.tensors[1][:, None])[:, 0]
    for split in ("train", "val"):
        report = monitor.reports[split]
        assert report.passes["number"].tolist() == [1, 2, 3]
        assert report.samples["given_label"].tolist() == dataset.tensors[1].tolist()
        assert report.samples["confidence"].tolist() == pytest.approx(label_probs.tolist(), abs=1e-5)


def test_mid_epoch_resume_keeps_ids_correct(tmp_path):
    checkpoint = ModelCheckpoint(tmp_path, every_n_train_steps=3)
    make_trainer(tmp_path, LabelNoiseMonitor(), checkpoint, max_steps=3, enable_checkpointing=True).fit(
        FrozenModel(), make_loader(DATASET, shuffle=True)
    )
    monitor, trained_ids = LabelNoiseMonitor(), []

    class RecordsIds(FrozenModel):
        def step(self, batch):
            trained_ids.extend(batch[2].tolist())
            return super().step(batch)

    dataset = TensorDataset(*DATASET.tensors, torch.arange(len(DATASET)))
    trainer = make_trainer(tmp_path, monitor, max_epochs=1)
    trainer.fit(RecordsIds(), make_loader(dataset, shuffle=True), ckpt_path=checkpoint.best_model_path)
    assert len(trained_ids) == 4 * 32  # the epoch's remaining steps
    assert_report_matches(monitor.reports["train"], DATASET, trained_ids)


def test_pickle_and_deepcopy_keep_options_reports_and_history(tmp_path):
    monitor = fit_monitor(tmp_path, monitor=LabelNoiseMonitor(name="head", target=1, budget=5))
    pickled = pickle.dumps(monitor)
    assert b"cj_lightning.pipeline" not in pickled and b"cj_lightning.algorithms" not in pickled
    for duplicate in (pickle.loads(pickled), copy.deepcopy(monitor)):
        assert (duplicate.name, duplicate.target, duplicate.budget) == ("head", 1, 5)
        assert duplicate.dirpath == monitor.dirpath
        assert_splits_match(duplicate.reports)
        assert duplicate.reports["val"].issues.equals(monitor.reports["val"].issues)
        assert len(duplicate.state_dict()["splits"]["train"]["passes"]) == 2


def test_newer_state_format_raises_state_format_error():
    with pytest.raises(StateFormatError, match="format 3"):
        LabelNoiseMonitor().load_state_dict({"format": 3})


def test_evaluating_earlier_checkpoint_keeps_history(tmp_path):
    first = ModelCheckpoint(tmp_path, monitor="step", mode="min")
    monitor, trainer = fit_trainable_model(tmp_path, 4, first)
    before = monitor.reports["train"].samples
    trainer.test(dataloaders=make_loader(DATASET), ckpt_path="best")
    trainer.validate(dataloaders=make_loader(DATASET), ckpt_path="best")
    assert monitor.reports["train"].samples.equals(before)
    assert len(monitor.reports["val"].passes) == 5
    assert len(monitor.state_dict()["splits"]["train"]["passes"]) == 4


@pytest.mark.parametrize("class_count", [2, 1000])
def test_history_uses_at_most_100_bytes_per_sample(class_count, tmp_path):
    monitor = LabelNoiseMonitor()
    make_trainer(tmp_path, monitor).fit(
        PassThroughModel(), make_loader(TensorDataset(*make_noisy_logits(5000, class_count)[:2]), 1000)
    )
    torch.save(monitor.state_dict(), file := io.BytesIO())
    assert len(file.getvalue()) <= 100 * 5000
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True)["format"] == 2


def test_reviewed_samples_are_not_flagged_again(tmp_path):
    top_issues = audit(*DATASET.tensors).issues.head(5)
    top_issues.assign(label=top_issues["given_label"])[["id", "label"]].to_csv(
        tmp_path / "corrections.csv", index=False
    )
    monitor = LabelNoiseMonitor(corrections=tmp_path / "corrections.csv", budget=10)
    make_trainer(tmp_path, monitor).validate(FrozenModel(), make_loader(DATASET))
    report = monitor.reports["val"]
    assert report.num_flagged == 10 and not set(report.issues["id"]) & set(top_issues["id"])
    assert report.samples["reviewed"].sum() == 5
    expected = audit(*DATASET.tensors).with_corrections(tmp_path / "corrections.csv")
    assert report.noise_rate == pytest.approx(expected.noise_rate, abs=1e-4)
    assert report.samples.set_index("id")["error_probability"][top_issues["id"]].max() == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "../up"}, "'../up'"),
        ({"splits": ["valid"]}, "'valid'"),
        ({"task": "tokens"}, "'tokens'"),
        ({"min_probability": 90}, "90"),
    ],
)
def test_invalid_option_raises_with_its_value(options, message):
    with pytest.raises(InputError, match=message):
        LabelNoiseMonitor(**options)
