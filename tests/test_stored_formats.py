"""Files that release 0.1.0 wrote. They are never regenerated."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from cj_lightning import Corrections, LabelNoiseMonitor, audit
from cj_lightning import functional as F
from cj_lightning.cli import main
from tests.callbacks.helpers import make_trainer
from tests.golden import TASKS, ImprovingModel, create_loader, create_metric

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures" / "0.1.0"
STORED_SAMPLE_COUNT = 12  # the metric states hold each case's first samples


def load_metric(case, name, **options):
    metric = create_metric(case, calibrate=False, **options)
    metric.load_state_dict(torch.load(FIXTURE_DIRECTORY / case.task / name, weights_only=True))
    return metric


@pytest.mark.parametrize("task", TASKS)
def test_metric_state_continues(task):
    case = TASKS[task]()
    metric, ids = load_metric(case, "metric.pt"), torch.arange(len(case.target)) + 100
    metric.update(*(column[STORED_SAMPLE_COUNT:] for column in (case.preds, case.target, ids)))
    assert torch.equal(metric.compute(), case.counts)
    pd.testing.assert_frame_equal(metric.report().samples, audit(case.preds, case.target, ids).samples, atol=1e-3)


@pytest.mark.parametrize("task", TASKS)
def test_metric_state_with_thresholds_continues(task):
    case = TASKS[task]()
    metric = load_metric(case, "metric-thresholds.pt", thresholds=F.class_thresholds(case.preds, case.target))
    metric.update(case.preds[STORED_SAMPLE_COUNT:], case.target[STORED_SAMPLE_COUNT:])
    assert torch.equal(metric.compute(), case.counts)


def test_metric_state_keeps_invalid_row():
    with pytest.raises(ValueError, match=r"row 13\b.*NaN"):
        load_metric(TASKS["multiclass"](), "metric-invalid-row.pt").compute()


@pytest.mark.parametrize("task", TASKS)
def test_checkpoint_resumes_with_its_history(task, tmp_path):
    """The checkpoint holds two epochs. With a third, the result is that of an uninterrupted fit."""
    loader, reports = create_loader(TASKS[task]()), []
    for checkpoint_path in (FIXTURE_DIRECTORY / task / "epoch-2.ckpt", None):
        monitor = LabelNoiseMonitor(verbose=False, splits=["val"] if task in ("multilabel", "binary") else ["train"])
        make_trainer(tmp_path, monitor, max_epochs=3).fit(ImprovingModel(), loader, loader, ckpt_path=checkpoint_path)
        reports += monitor.reports.values()
    resumed, uninterrupted = reports
    assert resumed.passes["number"].tolist() == [1, 2, 3]
    columns = ["id", "given_label", "confidence", "variability"]
    pd.testing.assert_frame_equal(resumed.samples[columns], uninterrupted.samples[columns], atol=1e-3)


@pytest.mark.parametrize("task", TASKS)
def test_report_directory_exports_its_queue(task, tmp_path):
    report_directory = tmp_path / "report"
    shutil.unpack_archive(FIXTURE_DIRECTORY / task / "report.zip", report_directory)
    assert main(["export", str(report_directory), "--output", str(tmp_path)]) == 0
    exported_ids = [int(each["data"]["sample_id"]) for each in json.loads((tmp_path / "tasks.json").read_text())]
    assert exported_ids == pd.read_csv(report_directory / "issues.csv")["id"].head(5).tolist()


@pytest.mark.parametrize("task", ["multiclass", "multilabel", "token"])
def test_corrections_apply(task):
    case, path = TASKS[task](), FIXTURE_DIRECTORY / task / "corrections.csv"
    target = case.target.argmax(1) if task == "multiclass" else case.target
    corrected = Corrections.load(path).apply(torch.utils.data.TensorDataset(case.preds, target))
    decisions, expected = pd.read_csv(path), target.clone()
    keys = [torch.tensor(decisions[name].to_numpy()) for name in ("id", "position") if decisions[name].notna().all()]
    expected[tuple(keys)] = torch.tensor(decisions["label"].to_numpy()).to(target.dtype)
    assert not torch.equal(expected, target)
    assert torch.equal(torch.stack([label for _, label in corrected]), expected)
