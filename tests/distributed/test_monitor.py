"""The monitor on Lightning's strategies, with real gloo processes, equals the monitor in one process."""

import gc
import os
import pickle
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch.utils.data import DistributedSampler, IterableDataset, Subset, TensorDataset, WeightedRandomSampler

from cj_lightning import LabelNoiseMonitor, LabelNoiseWarning
from tests.callbacks.helpers import (
    FrozenModel,
    PassThroughModel,
    assert_report_matches,
    fit_monitor,
    make_loader,
    make_logit_dataset,
    make_trainer,
)
from tests.tasks import CASES, assert_report_matches_case

ROOT = Path(__file__).parents[2]
LARGE_DATASET = make_logit_dataset(501)


def fit_on_ranks(root, devices=1, model=None, dataset=LARGE_DATASET, strategy="ddp_fork", **options):
    return fit_monitor(root, model, dataset=dataset, devices=devices, strategy=strategy, **options)


@pytest.fixture(scope="module")
def single_process_report(tmp_path_factory):
    return fit_on_ranks(tmp_path_factory.mktemp("single_process"), strategy="auto").reports["val"]


@pytest.mark.parametrize(("strategy", "devices"), [("ddp_fork", 1), ("ddp_fork", 2), ("ddp_fork", 3), ("ddp_spawn", 2)])
def test_launching_process_gets_single_process_reports(strategy, devices, tmp_path):
    dataset = make_logit_dataset(503)
    single_process = fit_on_ranks(tmp_path / "single_process", dataset=dataset, strategy="auto")
    monitor = fit_on_ranks(tmp_path, devices, dataset=dataset, strategy=strategy, logger=True)
    for split in ("train", "val"):
        assert_report_matches(monitor.reports[split], dataset)
        assert monitor.reports[split].samples.equals(single_process.reports[split].samples)
        assert (
            Path(monitor.dirpath, split, "issues.csv").read_text()
            == Path(single_process.dirpath, split, "issues.csv").read_text()
        )
    assert monitor.dirpath == str(tmp_path / "lightning_logs/version_0/label_noise")
    assert monitor.reports["val"] is monitor.reports["val"]


def test_transfer_file_is_private_to_one_monitor_and_deleted_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monitor = LabelNoiseMonitor()
    duplicate = pickle.loads(pickle.dumps(monitor))
    fit_on_ranks(tmp_path, monitor=monitor, max_epochs=1)
    assert not duplicate.reports and set(monitor.reports) == {"val", "train"}
    assert len(list(tmp_path.glob("cj_lightning-*"))) == 1
    del monitor
    gc.collect()
    assert not list(tmp_path.glob("cj_lightning-*"))


def run_scripts(*commands):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    processes = [subprocess.Popen([sys.executable, *map(str, command)], env=environment) for command in commands]
    try:
        assert [process.wait(200) for process in processes] == [0] * len(commands)
    finally:
        for process in processes:
            process.terminate()


def assert_ranks_equal_single_process(root, report):
    expected = report.samples.to_csv()
    assert [Path(root, f"rank-{rank}.csv").read_text() for rank in (0, 1)] == [expected] * 2


def test_ddp(tmp_path, single_process_report):
    run_scripts([ROOT / "tests/distributed/fit.py", tmp_path, 2, 1])
    assert_ranks_equal_single_process(tmp_path, single_process_report)


def test_fork_after_parent_used_openmp_threads(tmp_path):
    run_scripts([ROOT / "tests/distributed/notebook.py", tmp_path])
    assert (tmp_path / "pass_count.txt").read_text() == "2"


def test_two_torchrun_nodes(tmp_path, single_process_report):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    run_scripts(
        *([*torchrun, f"--node-rank={node}", ROOT / "tests/distributed/fit.py", tmp_path, 1, 2] for node in (0, 1))
    )
    assert_ranks_equal_single_process(tmp_path, single_process_report)


@pytest.mark.parametrize("rows", [1, 2])
def test_fewer_samples_than_ranks(rows, tmp_path):
    monitor = fit_on_ranks(tmp_path, 3, dataset=Subset(LARGE_DATASET, range(rows)))
    assert_report_matches(monitor.reports["val"], LARGE_DATASET, range(rows))
    assert_report_matches(monitor.reports["train"], LARGE_DATASET, range(rows))


@pytest.mark.parametrize("name", CASES)
def test_every_task_on_two_ranks(name, tmp_path):
    case = CASES[name]()
    monitor = fit_on_ranks(tmp_path, 2, PassThroughModel(), TensorDataset(case.preds, case.target))
    assert_report_matches_case(monitor.reports["train"], case)
    assert_report_matches_case(monitor.reports["val"], case)


def test_pruning_rule_on_three_ranks(tmp_path):
    single_process, distributed = (
        fit_on_ranks(tmp_path, n, monitor=LabelNoiseMonitor(rule="both")).reports["train"] for n in (1, 3)
    )
    assert distributed.num_flagged > 0 and distributed.samples.equals(single_process.samples)


class Shard(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return ((*LARGE_DATASET[row], f"sample {row:03d}") for row in self.rows)


class ShardedModel(FrozenModel):
    def __init__(self, shard_sizes, is_iterable):
        super().__init__()
        self.shard_sizes, self.is_iterable = shard_sizes, is_iterable
        self.allow_zero_length_dataloader_with_multiple_devices = not is_iterable and 0 in shard_sizes

    def train_dataloader(self):
        dataset = Shard(range(self.global_rank, 500, 2)) if self.is_iterable else LARGE_DATASET
        return make_loader(dataset, sampler=None if self.is_iterable else DistributedSampler(LARGE_DATASET))

    def val_dataloader(self):
        rows = torch.arange(501).split(self.shard_sizes)[self.global_rank].tolist()
        return make_loader(Shard(rows) if self.is_iterable else Subset(LARGE_DATASET, rows))


@pytest.mark.filterwarnings("ignore:.*across ranks is zero", "ignore:Total length of")
@pytest.mark.parametrize("is_iterable", [False, True])
@pytest.mark.parametrize("shard_sizes", [[470, 31], [501, 0], [0, 501]], ids=str)
@pytest.mark.parametrize("stage", ["fit", "validate"])
def test_uneven_or_empty_shards(stage, shard_sizes, is_iterable, tmp_path, single_process_report):
    monitor = LabelNoiseMonitor(ids=2 if is_iterable else None)
    trainer = make_trainer(tmp_path, monitor, devices=2, strategy="ddp_fork", use_distributed_sampler=False)
    getattr(trainer, stage)(ShardedModel(shard_sizes, is_iterable))
    report, single_process = monitor.reports["val"], single_process_report
    assert torch.equal(report.counts, single_process.counts)
    columns = single_process.samples.columns.drop(["id", "dataset_fingerprint"])  # an iterable dataset has neither
    assert report.samples[columns].equals(single_process.samples[columns])


@pytest.mark.parametrize("ids", [None, 2])
def test_ranks_with_own_datasets_need_ids(ids, tmp_path):
    order = LARGE_DATASET.tensors[1][:500].argsort()

    class Model(FrozenModel):
        def on_fit_start(self):
            warnings.showwarning = lambda message, *_: (tmp_path / "warning.txt").write_text(str(message))
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", LabelNoiseWarning)

        def train_dataloader(self):
            rows = order[self.global_rank :: 2]
            return make_loader(TensorDataset(*LARGE_DATASET[rows], rows))

    monitor, options = LabelNoiseMonitor(ids=ids), {"max_epochs": 1, "use_distributed_sampler": False}
    make_trainer(tmp_path, monitor, devices=2, strategy="ddp_fork", **options).fit(Model())
    if ids is None:
        assert not monitor.reports and "Each rank loads another dataset" in (tmp_path / "warning.txt").read_text()
    else:
        assert_report_matches(monitor.reports["train"], LARGE_DATASET, range(500))


def test_sampling_with_replacement(tmp_path):
    monitor, sampler = LabelNoiseMonitor(), WeightedRandomSampler(torch.ones(501), 501)
    make_trainer(tmp_path, monitor, devices=2, strategy="ddp_fork").fit(
        FrozenModel(), make_loader(LARGE_DATASET, sampler=sampler)
    )
    samples = monitor.reports["train"].samples
    assert 300 < len(samples) < 501 and samples["id"].is_unique
    assert samples["given_label"].tolist() == LARGE_DATASET.tensors[1][samples["id"].tolist()].tolist()


@pytest.mark.filterwarnings("ignore::cj_lightning.utilities.exceptions.LabelNoiseWarning")
@pytest.mark.parametrize("column", [0, 1])
def test_invalid_row_on_one_rank_is_skipped(column, tmp_path):
    tensors = [tensor.clone() for tensor in LARGE_DATASET.tensors]
    tensors[column][101] = 17 if column else torch.nan
    report = fit_on_ranks(tmp_path, 2, PassThroughModel(), TensorDataset(*tensors)).reports["val"]
    assert report.left_out == 1
    assert_report_matches(report, LARGE_DATASET, set(range(501)) - {101})


def test_step_that_one_rank_cannot_read_skips_only_its_split(tmp_path):
    class Model(FrozenModel):
        def training_step(self, batch, batch_idx):
            return self.step([part[batch[1] > 0] for part in batch])

        def validation_step(self, batch, batch_idx):
            return self.model.weight.sum() if self.global_rank else self.step(batch)

    with warnings.catch_warnings(action="ignore", category=LabelNoiseWarning):
        reports = fit_on_ranks(tmp_path, 2, Model(), max_epochs=1).reports
    assert list(reports) == ["train"]
    assert_report_matches(reports["train"], LARGE_DATASET, LARGE_DATASET.tensors[1].nonzero()[:, 0].tolist())


def test_early_stopping_stops_every_rank(tmp_path):
    monitor, stopping = LabelNoiseMonitor(), EarlyStopping("label_noise/val/noise_rate", min_delta=0.01, patience=2)
    trainer = make_trainer(tmp_path, monitor, stopping, devices=2, strategy="ddp_fork", max_epochs=20)
    trainer.fit(FrozenModel(), make_loader(LARGE_DATASET), make_loader(LARGE_DATASET))
    assert len(monitor.reports["val"].passes) == 3


@pytest.mark.parametrize(("saved_world_size", "resumed_world_size"), [(3, 2), (1, 3)])
def test_resume_with_different_world_size(saved_world_size, resumed_world_size, tmp_path):
    fit_on_ranks(tmp_path, saved_world_size, enable_checkpointing=True)
    monitor, (checkpoint,) = LabelNoiseMonitor(), tmp_path.glob("checkpoints/*.ckpt")
    trainer = make_trainer(tmp_path / "resumed", monitor, devices=resumed_world_size, strategy="ddp_fork", max_epochs=4)
    trainer.fit(
        FrozenModel(), make_loader(LARGE_DATASET, shuffle=True), make_loader(LARGE_DATASET), ckpt_path=checkpoint
    )
    uninterrupted = fit_on_ranks(tmp_path / "uninterrupted", strategy="auto", max_epochs=4)
    for split in ("train", "val"):
        pd.testing.assert_frame_equal(monitor.reports[split].samples, uninterrupted.reports[split].samples)
        assert len(monitor.reports[split].passes) == 4


def test_fit_then_test_on_one_trainer(tmp_path):
    monitor, model = LabelNoiseMonitor(), FrozenModel()
    trainer = make_trainer(tmp_path, monitor, devices=2, strategy="ddp_fork")
    trainer.fit(model, make_loader(LARGE_DATASET), make_loader(LARGE_DATASET))
    trainer.test(model, make_loader(LARGE_DATASET), verbose=False)
    for split in ("train", "val", "test"):
        assert_report_matches(monitor.reports[split], LARGE_DATASET)
