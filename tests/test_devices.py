"""Parity between CPU and GPU, and host synchronization. Most tests run on the CPU too."""

import ast
import os
import re
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import get_args

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import cj_lightning
from cj_lightning import (
    ConfidentJoint,
    LabelNoiseMonitor,
    LabelNoiseTracker,
    MultilabelConfidentJoint,
    NoiseReport,
    audit,
)
from cj_lightning import functional as F
from cj_lightning.algorithms.confident_learning.pruning import RuleName
from tests.callbacks.helpers import (
    FrozenModel,
    TrainableModel,
    assert_report_matches,
    make_loader,
    make_logit_dataset,
    make_trainer,
)
from tests.distributed.ranks import run_on_ranks
from tests.reference import compute_reference_counts, make_noisy_probs
from tests.tasks import CASES, assert_report_matches_case

GPUS = torch.cuda.device_count()
needs_gpu = pytest.mark.skipif(not GPUS, reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


class SynchronizationDetector(TorchDispatchMode):
    """Raises for each operation whose result or shape the host would have to read from a GPU."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        is_integer_index = operator is torch.ops.aten.index.Tensor and not any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        assert is_integer_index or tags.isdisjoint(operator.tags), f"{operator} synchronizes with the device"
        return operator(*args, **kwargs or {})


@contextmanager
def forbid_synchronization(device):
    if device == "cpu":
        with SynchronizationDetector():
            yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("operation", [lambda x: x.sum().item(), torch.nonzero, lambda x: x[x > 0]])
def test_synchronization_is_detected(device, operation):
    values = torch.ones(3, device=device)
    with pytest.raises((AssertionError, RuntimeError), match="synchroniz"), forbid_synchronization(device):
        operation(values)


@pytest.mark.parametrize("k", [3, 300])
def test_functions_stay_on_the_device(k, device):
    probs, given, _ = make_noisy_probs(5000, k)
    moved = probs.to(device), given.to(device)
    counts = F.confident_joint(*moved, calibrate=False)
    assert counts.device.type == device and torch.equal(counts.cpu(), compute_reference_counts(probs, given))
    for rule in get_args(RuleName):
        assert torch.equal(F.find_label_issues(*moved, rule=rule).cpu(), F.find_label_issues(probs, given, rule=rule))
    assert torch.allclose(F.label_quality(*moved).cpu(), F.label_quality(probs, given))
    assert audit(*moved).issues["id"].tolist() == audit(probs, given).issues["id"].tolist()


def test_every_task(device):
    for make in CASES.values():
        case = make()
        assert_report_matches_case(audit(case.preds.to(device), case.target.to(device)), case)


def test_labels_may_stay_on_the_host(device):
    for make in CASES.values():
        case = make()
        expected = F.confident_joint(case.preds, case.target)
        metric = (MultilabelConfidentJoint if expected.ndim == 3 else ConfidentJoint)(len(expected))
        metric.update(case.preds.to(device), case.target)
        assert torch.allclose(metric.compute().cpu(), expected)
        assert torch.allclose(F.confident_joint(case.preds.to(device), case.target).cpu(), expected)


def test_metric_update_does_not_synchronize(device):
    probs, given, _ = make_noisy_probs(5000, 10)
    metric = ConfidentJoint(10, calibrate=False).to(device)
    first, *others = zip(*(column.to(device).split(100) for column in (probs, given, torch.arange(5000))), strict=True)
    metric.update(*first)
    with forbid_synchronization(device):
        for batch in others:
            metric.update(*batch)
    assert torch.equal(metric.compute().cpu(), compute_reference_counts(probs, given))


class MaskedModel(FrozenModel):
    """Selects all rows by a mask, so that the monitor must replay the selection."""

    def step(self, batch):
        return super().step([part[batch[1] >= 0] for part in batch])


@pytest.mark.parametrize("model_type", [FrozenModel, MaskedModel])
def test_monitor_does_not_synchronize_after_first_batches(model_type, device, tmp_path):
    class SyncCheckingMonitor(LabelNoiseMonitor):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            with forbid_synchronization(device) if batch_idx >= 8 and not trainer.is_last_batch else nullcontext():
                super().on_train_batch_end(trainer, module, outputs, batch, batch_idx)

    monitor, data = SyncCheckingMonitor(), make_logit_dataset(501)
    make_trainer(tmp_path, monitor, accelerator=device, devices=1).fit(model_type(), make_loader(data, 8, shuffle=True))
    assert_report_matches(monitor.reports["train"], data)


@needs_gpu
def test_device_memory_is_bounded():
    probs, given = (column.cuda() for column in make_noisy_probs(1000, 1000)[:2])
    metric, before = ConfidentJoint(1000), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(250):  # 1 GB of predictions
        metric.update(probs, given)
    assert metric.compute().sum().item() == pytest.approx(250_000)
    assert torch.cuda.max_memory_allocated() - before < 256 * 2**20


def test_mixed_precision_training_is_bit_identical(device, tmp_path):
    def run(*callbacks):
        torch.manual_seed(0)
        model, data = TrainableModel(), make_logit_dataset(501)
        precision = "16-mixed" if device == "cuda" else "bf16-mixed"
        trainer = make_trainer(tmp_path, *callbacks, accelerator=device, devices=1, precision=precision)
        trainer.fit(model, make_loader(data, shuffle=True, pin_memory=device == "cuda"), make_loader(data))
        return [*model.state_dict().values(), torch.rand(1, device=device)]

    monitor = LabelNoiseMonitor()
    assert all(map(torch.equal, run(monitor), run(), strict=True))
    assert monitor.reports["train"].num_samples == monitor.reports["val"].num_samples == 501


@needs_gpu
@pytest.mark.parametrize("compile_module", [False, True])
def test_cuda_graphs_with_reused_outputs(compile_module, tmp_path):
    torch._dynamo.reset()
    model, monitor, data = FrozenModel(), LabelNoiseMonitor(), make_logit_dataset(512)
    if compile_module:
        model = torch.compile(model, mode="reduce-overhead")
    else:
        model.model = torch.compile(model.model, mode="reduce-overhead")
    make_trainer(tmp_path, monitor, accelerator="cuda", devices=1).fit(
        model, make_loader(data, shuffle=True), make_loader(data)
    )
    assert_report_matches(monitor.reports["train"], data)
    assert_report_matches(monitor.reports["val"], data)


@needs_gpu
def test_nccl_on_every_gpu(tmp_path):
    monitor, data = LabelNoiseMonitor(), make_logit_dataset(501)
    trainer = make_trainer(tmp_path, monitor, accelerator="cuda", devices=GPUS, strategy="ddp_spawn")
    trainer.fit(FrozenModel(), make_loader(data, shuffle=True), make_loader(data))
    assert_report_matches(monitor.reports["train"], data)
    assert_report_matches(monitor.reports["val"], data)


def test_two_ranks(device, tmp_path):
    run_on_ranks(2, partial(run_rank, device, tmp_path), "nccl" if device == "cuda" else "gloo", "spawn")


def run_rank(device, output_directory, rank):
    """Each rank is a node of its own, which lets NCCL run two on one GPU."""
    os.environ.update(NCCL_HOSTID=f"node-{rank}", NCCL_SOCKET_IFNAME="lo", NODE_RANK=str(rank), LOCAL_RANK="0")
    devices, strategies = 1, ["ddp"]
    if device == "cuda":
        torch.cuda.set_device(rank % GPUS)
        devices, strategies = [rank % GPUS], ["ddp", "fsdp"]
    probs, given, _ = make_noisy_probs(501, 5)
    metric = ConfidentJoint(5, calibrate=False).to(device)
    metric.update(probs[rank::2].to(device), given[rank::2].to(device))
    assert torch.equal(metric.compute().cpu(), compute_reference_counts(probs, given))
    for strategy in strategies:
        monitor, data = LabelNoiseMonitor(), make_logit_dataset(501)
        trainer = make_trainer(
            output_directory, monitor, accelerator=device, devices=devices, num_nodes=2, strategy=strategy
        )
        trainer.fit(FrozenModel(), make_loader(data, shuffle=True), make_loader(data))
        assert_report_matches(monitor.reports["train"], data)
        assert_report_matches(monitor.reports["val"], data)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_dtypes_match_cpu(dtype, device):
    probs, given, _ = make_noisy_probs(2000, 20)
    for function in (F.confident_joint, F.find_label_issues):
        assert torch.equal(function(probs.to(device, dtype), given.to(device)).cpu(), function(probs.to(dtype), given))


def test_deterministic_algorithms(device, tmp_path):
    probs, given, _ = make_noisy_probs(2000, 10)
    monitor, dataset = LabelNoiseMonitor(), make_logit_dataset()
    try:
        trainer = make_trainer(tmp_path, monitor, accelerator=device, devices=1, deterministic=True)
        trainer.fit(FrozenModel(), make_loader(dataset, shuffle=True))
        assert_report_matches(monitor.reports["train"], dataset)
        for rule in get_args(RuleName):
            flags = F.find_label_issues(probs.to(device), given.to(device), rule=rule)
            assert torch.equal(flags.cpu(), F.find_label_issues(probs, given, rule=rule))
        for case in (make() for make in CASES.values()):
            assert_report_matches_case(audit(case.preds.to(device), case.target.to(device)), case)
    finally:
        torch.use_deterministic_algorithms(False)


def test_metric_state_moves_between_devices(device):
    probs, given, _ = make_noisy_probs(500, 5)
    batch = probs.to(device), given.to(device), torch.arange(500, device=device)
    metric, restored = ConfidentJoint(5).to(device), ConfidentJoint(5).to(device)
    metric.persistent(True)
    metric(*batch)
    restored.load_state_dict(metric.state_dict())
    restored.update(*batch)
    assert torch.equal(restored.compute(), metric.compute())
    assert restored.report().num_samples == 500


def test_package_never_relies_on_the_default_device():
    factory_pattern = r"torch\.(arange|as_tensor|empty|eye|full|linspace|ones|rand\w*(?<!_like)|tensor|zeros)"
    calls = [
        (path.name, node.lineno)
        for path in Path(cj_lightning.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and re.fullmatch(factory_pattern, ast.unparse(node.func))
        if "device" not in [keyword.arg for keyword in node.keywords]
    ]
    assert calls == []


def test_results_are_independent_of_the_default_device(tmp_path):
    cases = [make() for make in CASES.values()]
    with torch.device("meta"):
        reports = [audit(case.preds.numpy(), case.target.numpy()) for case in cases]
        tracker = LabelNoiseTracker()
        for _ in range(2):
            tracker.update(cases[0].preds, cases[0].target, list(range(601)))
            tracker.end_epoch()
        tracker.report().save(tmp_path)
        reports.append(NoiseReport.load(tmp_path))
        assert all(report.counts.is_cpu for report in reports)
    for report, case in zip(reports, [*cases, cases[0]], strict=True):
        assert_report_matches_case(report, case)
