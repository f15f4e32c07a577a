"""The error policy, signals and I/O failures: no hang, no corrupt file and no wrong result."""

import itertools
import multiprocessing
import os
import re
import resource
import signal
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import pandas as pd
import psutil
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.utils.data import TensorDataset

from cj_lightning import LabelNoiseMonitor, LabelNoiseWarning
from cj_lightning.callbacks.extraction.masks import LabelMasker
from cj_lightning.utilities.exceptions import InputError
from tests.callbacks.helpers import (
    FrozenModel,
    PassThroughModel,
    assert_report_matches,
    fit_monitor,
    get_monitor_warnings,
    make_logit_dataset,
)

LARGE_DATASET = make_logit_dataset(501)


def start_process(run_child):
    process = multiprocessing.get_context("fork").Process(target=run_child, daemon=True)
    process.start()
    return process


def wait_for_exit_code(process):
    process.join(120)
    return process.exitcode


fit_large = partial(fit_monitor, dataset=LARGE_DATASET)


def fit_with_one_warning(match, root, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        monitor = fit_large(root, max_epochs=3, **options)
    (message,) = get_monitor_warnings(caught)
    assert re.search(match, message)
    return monitor


def assert_files_are_complete(output_directory):
    for path in Path(output_directory).rglob("*.csv"):
        table = pd.read_csv(path)
        assert path.read_text().endswith("\n") and len(table)
        if path.parent.name == "matrices":
            assert table["calibrated"].sum() == pytest.approx(501)


@pytest.mark.parametrize("write_count", [1, 2, 3])
def test_resume_after_sigkill_during_write(write_count, tmp_path):
    def run_child():
        call_numbers = itertools.count(1)

        def kill_after_checkpoint(file):
            if (tmp_path / "saved.ckpt").exists() and next(call_numbers) == write_count:
                os.kill(os.getpid(), signal.SIGKILL)

        os.fsync = kill_after_checkpoint
        fit_large(tmp_path, callbacks=[ModelCheckpoint(tmp_path, "saved")], enable_checkpointing=True, max_epochs=50)

    assert wait_for_exit_code(start_process(run_child)) == -signal.SIGKILL
    assert list(tmp_path.rglob(".*.partial"))
    assert_files_are_complete(tmp_path)
    monitor = fit_large(tmp_path, ckpt_path=tmp_path / "saved.ckpt", max_epochs=6)
    assert_files_are_complete(tmp_path)
    for split, report in monitor.reports.items():
        assert_report_matches(report, LARGE_DATASET)
        assert report.passes["number"].tolist() == [1, 2, 3, 4, 5, 6]
        assert (
            pd.read_csv(tmp_path / "label_noise" / split / "issues.csv")["id"].tolist() == report.issues["id"].tolist()
        )
    assert not list(tmp_path.rglob(".*.partial")) and not list(tmp_path.rglob("issues-2.csv"))


def test_sigint_writes_review_page_of_completed_passes(tmp_path):
    def run_child():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would ignore it
        fit_large(tmp_path, max_epochs=10_000)

    process = start_process(run_child)
    while not (tmp_path / "label_noise/train/matrices/fit-0002.csv").exists() and process.is_alive():
        time.sleep(0.01)
    os.kill(process.pid, signal.SIGINT)
    assert wait_for_exit_code(process) == 1
    assert_files_are_complete(tmp_path)
    assert (tmp_path / "label_noise/train/review.html").exists() and (tmp_path / "label_noise/val/review.html").exists()


def test_full_disk_keeps_earlier_files(tmp_path):
    fit_large(tmp_path, dataset=make_logit_dataset(501, seed=1))
    before = (tmp_path / "label_noise/val/issues.csv").read_bytes()

    def run_child():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        monitor = fit_with_one_warning("File too large", tmp_path, monitor=LabelNoiseMonitor(verbose=False))
        assert_report_matches(monitor.reports["val"], LARGE_DATASET)

    assert wait_for_exit_code(start_process(run_child)) == 0
    assert (tmp_path / "label_noise/val/earlier-1/issues.csv").read_bytes() == before
    assert not list(tmp_path.rglob(".*.partial"))


def test_read_only_directory_warns_and_keeps_reports(tmp_path):
    fit_large(tmp_path)  # imports every module before the child drops its privileges

    def run_child():
        if os.geteuid() == 0:  # root ignores permissions
            os.seteuid(65534)
        assert_report_matches(fit_with_one_warning("PermissionError", output_directory).reports["val"], LARGE_DATASET)

    with tempfile.TemporaryDirectory() as output_directory:
        os.chmod(output_directory, 0o555)
        assert wait_for_exit_code(start_process(run_child)) == 0


def test_insufficient_temporary_space_skips_pass(tmp_path, small_memory, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: open("/dev/full", "r+b", buffering=0))  # noqa: SIM115
    monitor = fit_with_one_warning("Set TMPDIR", tmp_path, monitor=LabelNoiseMonitor(splits=["val"]))
    assert not monitor.reports


def test_failing_logger_does_not_affect_next_logger(tmp_path):
    class FailingLogger(CSVLogger):
        def log_metrics(self, metrics, step=None):
            if any("label_noise" in name for name in metrics):
                raise ConnectionError("server unreachable")

    working = CSVLogger(tmp_path, "working")
    monitor = fit_with_one_warning("server unreachable", tmp_path, logger=[FailingLogger(tmp_path), working])
    assert_report_matches(monitor.reports["val"], LARGE_DATASET)
    assert pd.read_csv(Path(working.log_dir, "metrics.csv"))["label_noise/val/flagged"].count() == 3


def test_nan_row_is_skipped_and_counted(tmp_path):
    clean = make_logit_dataset(5000)
    dataset = TensorDataset(clean.tensors[0].clone(), clean.tensors[1])
    dataset.tensors[0][4321, 2] = torch.nan
    monitor = fit_with_one_warning("id 4321", tmp_path, dataset=dataset, model=PassThroughModel())
    for report in monitor.reports.values():
        assert report.left_out == 1
        assert_report_matches(report, clean, set(range(5000)) - {4321})


def test_diverged_run_keeps_earlier_reports(tmp_path):
    class Diverges(PassThroughModel):
        def step(self, batch):
            return super().step([batch[0] * (torch.nan if self.current_epoch else 1)])

    with pytest.warns(LabelNoiseWarning):
        monitor = fit_large(tmp_path, model=Diverges(), max_epochs=3)
    for report in monitor.reports.values():
        assert_report_matches(report, LARGE_DATASET)


def fail_extraction(monkeypatch, first_failing_call):
    """Simulate a bug in the package: a plain `ValueError` from the given call on."""
    call_indices, mask_labels = itertools.count(), LabelMasker.mask_labels

    def mask_labels_or_fail(*args):
        return mask_labels(*args) if next(call_indices) < first_failing_call else int("bug")

    monkeypatch.setattr(LabelMasker, "mask_labels", mask_labels_or_fail)


def test_bug_on_first_batch_keeps_its_type(tmp_path, monkeypatch):
    fail_extraction(monkeypatch, 0)
    with pytest.raises(ValueError, match="first batch of the val split") as raised:
        fit_large(tmp_path)
    assert type(raised.value) is ValueError


def test_bug_on_later_batch_skips_pass_and_is_not_attributed_to_input(tmp_path, monkeypatch):
    fail_extraction(monkeypatch, 20)  # in the second of three passes
    monitor = LabelNoiseMonitor(splits=["val"])
    fit_with_one_warning("skipped a val pass.*Unexpected ValueError", tmp_path, monitor=monitor)
    assert monitor.reports["val"].passes["epoch"].tolist() == [0]
    assert_report_matches(monitor.reports["val"], LARGE_DATASET)


def test_exception_in_selector_function_is_input_error(tmp_path):
    with pytest.raises(InputError, match="The target function raised IndexError") as raised:
        fit_large(tmp_path, monitor=LabelNoiseMonitor(target=lambda batch: batch[2]))
    assert isinstance(raised.value.__cause__, IndexError)


def test_exception_leaves_no_hook_or_open_file(tmp_path, small_memory):
    class Crashes(FrozenModel):
        def training_step(self, batch, batch_idx):
            return self.step(batch) if batch_idx < 14 else 1 / 0

    model, descriptor_count = Crashes(), psutil.Process().num_fds()
    with pytest.raises(ZeroDivisionError) as crash:
        fit_large(tmp_path, model=model)
    assert crash.traceback and psutil.Process().num_fds() <= descriptor_count
    assert not any(module._forward_hooks for module in model.modules())


def test_epochs_leak_no_file_descriptors(tmp_path, small_memory):
    counts = []

    class CountsDescriptors(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            counts.append(psutil.Process().num_fds())

    fit_large(
        tmp_path,
        callbacks=[CountsDescriptors()],
        monitor=LabelNoiseMonitor(splits=["val"]),
        max_epochs=9,
        logger=TensorBoardLogger(tmp_path),
    )
    assert min(counts[-4:]) <= max(counts[2:5])  # TensorBoard's thread periodically reopens its file
