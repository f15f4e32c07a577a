"""No result is lost to an interruption, a locked or damaged file, or another run."""

import json
import os
import signal
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from cj_lightning import LabelNoiseMonitor, audit
from cj_lightning.cli import main
from cj_lightning.utilities.output_directory import claim_directory
from tests.callbacks.helpers import FrozenModel, fit_monitor, make_logit_dataset
from tests.reference import make_noisy_probs

REPORT_FILES = {"issues.csv", "classes.csv", "pairs.csv", "matrix.csv", "review.html", "summary.json", "report.npz"}


def read_sample_counts(directory, pattern="**/summary.json"):
    return sorted(json.loads(path.read_text())["num_samples"] for path in directory.glob(pattern))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


class CallInSecondEpoch(pl.Callback):
    def __init__(self, function):
        self.function = function

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == (1, 1):
            self.function()


@pytest.mark.parametrize("interrupt", [lambda: signal.raise_signal(signal.SIGTERM), lambda: 1 / 0])
def test_interrupted_run_writes_reports(interrupt, tmp_path):
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises((SystemExit, ZeroDivisionError)):
        fit_monitor(tmp_path, callbacks=[CallInSecondEpoch(interrupt)])
    signal.signal(signal.SIGTERM, handler)
    for split in ("train", "val"):
        assert set(os.listdir(tmp_path / "label_noise" / split)) >= REPORT_FILES


def test_fast_dev_run_writes_nothing(tmp_path):
    fit_monitor(tmp_path)
    files = read_files(tmp_path)
    assert fit_monitor(tmp_path, fast_dev_run=True).reports["val"].num_samples == 32
    assert read_files(tmp_path) == files


def test_concurrent_run_gets_a_subdirectory(tmp_path):
    inner = LabelNoiseMonitor(splits=["val"])
    start_run = CallInSecondEpoch(lambda: fit_monitor(tmp_path, monitor=inner, dataset=make_logit_dataset(100)))
    fit_monitor(tmp_path, monitor=LabelNoiseMonitor(splits=["val"]), callbacks=[start_run])
    assert inner.dirpath == str(tmp_path / "label_noise/concurrent-1")
    assert read_sample_counts(tmp_path, "label_noise/val/summary.json") == [203]
    assert read_sample_counts(tmp_path) == [100, 203]


def test_resumed_run_archives_the_results_of_another_run(tmp_path):
    def fit(**options):
        fit_monitor(tmp_path, monitor=LabelNoiseMonitor(splits=["val"]), **options)

    fit(callbacks=[ModelCheckpoint(tmp_path / "checkpoints", "saved")], enable_checkpointing=True)
    fit(dataset=make_logit_dataset(100))
    fit(ckpt_path=tmp_path / "checkpoints/saved.ckpt", max_epochs=3)
    assert read_sample_counts(tmp_path) == [100, 203, 203]


def test_commands_in_one_directory_keep_each_result(tmp_path):
    def run_command(sample_count):
        probs, labels, _ = make_noisy_probs(sample_count, 3)
        np.savez(tmp_path / "input.npz", probs=probs.numpy(), labels=labels.numpy())
        assert main(["audit", str(tmp_path / "input.npz"), "--output", str(tmp_path / "output")]) == 0

    for sample_count in (100, 200, 200):  # a repetition replaces its own files
        run_command(sample_count)
    with claim_directory(str(tmp_path / "output")):
        run_command(300)
    assert read_sample_counts(tmp_path, "output/summary.json") == [200]
    assert read_sample_counts(tmp_path) == [100, 200, 300]


@pytest.mark.parametrize("locked_name", ["issues.csv", "review.html"])
def test_locked_file_is_written_under_another_name(locked_name, tmp_path, monkeypatch):
    replace = Path.replace

    def replace_unless_locked(source, destination):
        if destination.name == locked_name:
            raise PermissionError(13, "Access is denied")
        return replace(source, destination)

    audit(*make_noisy_probs(100, 3)[:2]).save(tmp_path)
    monkeypatch.setattr(Path, "replace", replace_unless_locked)
    report = audit(*make_noisy_probs(200, 3)[:2])
    paths = report.save(tmp_path)
    assert {Path(path).name for path in paths.values()} ^ REPORT_FILES == {locked_name, locked_name.replace(".", "-2.")}
    assert pd.read_csv(paths["issues"])["id"].tolist() == report.issues["id"].tolist()


@pytest.mark.parametrize("content", [b"", b'{"issues.csv": ["a', b"\xff\xfe\x00", b"[1]", b'{"issues.csv": 3}'])
def test_damaged_checksums_overwrite_nothing(content, tmp_path):
    audit(*make_noisy_probs(100, 3)[:2]).save(tmp_path)
    issues, report = (tmp_path / "issues.csv").read_bytes(), audit(*make_noisy_probs(200, 3)[:2])
    (tmp_path / ".checksums.json").write_bytes(content)
    assert pd.read_csv(report.save(tmp_path)["issues"])["id"].tolist() == report.issues["id"].tolist()
    assert (tmp_path / "issues.csv").read_bytes() == issues


class LoggingModel(FrozenModel):
    def step(self, batch):
        loss = super().step(batch)
        self.log("train_loss" if self.training else "val_loss", loss, on_step=False, on_epoch=True)
        return loss


class RawOptimizerModel(LoggingModel):
    """Its `global_step` stays at 0."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.step(batch))
        self.optimizers(use_pl_optimizer=False).step()


@pytest.mark.parametrize(
    ("model_class", "checkpoint_options"),
    [
        (LoggingModel, {"save_on_train_epoch_end": False}),
        (LoggingModel, {"every_n_train_steps": 14}),
        (RawOptimizerModel, None),
    ],
)
def test_resumed_fit_has_every_pass(model_class, checkpoint_options, tmp_path):
    class SaveAtEnd(pl.Callback):
        def on_train_end(self, trainer, module):
            trainer.save_checkpoint(tmp_path / "saved.ckpt")

    callback = ModelCheckpoint(tmp_path, "saved", **checkpoint_options) if checkpoint_options else SaveAtEnd()
    fit_monitor(tmp_path, model_class(), callbacks=[callback], enable_checkpointing=bool(checkpoint_options))
    reports = fit_monitor(tmp_path, model_class(), ckpt_path=tmp_path / "saved.ckpt", max_epochs=3).reports
    assert reports["train"].passes["epoch"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("model_class", [LoggingModel, RawOptimizerModel])
@pytest.mark.parametrize("options", [{"val_check_interval": 0.5}, {"max_steps": 10}, {"limit_train_batches": 3}])
def test_scalars_share_the_step_axis_of_logged_metrics(model_class, options, tmp_path):
    logger = CSVLogger(tmp_path)
    fit_monitor(tmp_path, model_class(), logger=logger, **options)
    metrics = pd.read_csv(Path(logger.log_dir, "metrics.csv")).set_index("step")
    for split in ("train", "val"):
        steps = [metrics[name].dropna().index.tolist() for name in (f"label_noise/{split}/flagged", f"{split}_loss")]
        assert steps[0] == steps[1] != []


def test_resumed_fit_without_an_epoch_left_writes_the_reports(tmp_path):
    callbacks = [ModelCheckpoint(tmp_path, "saved")]
    expected = fit_monitor(tmp_path / "killed", callbacks=callbacks, enable_checkpointing=True).reports
    reports = fit_monitor(tmp_path, ckpt_path=tmp_path / "saved.ckpt").reports
    for split in ("train", "val"):
        columns = ["id", "error_probability", "flagged"]
        pd.testing.assert_frame_equal(reports[split].samples[columns], expected[split].samples[columns])
        assert set(os.listdir(tmp_path / "label_noise" / split)) >= REPORT_FILES
    assert "fingerprint" in reports["train"].issues
