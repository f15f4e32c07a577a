"""Every task equals the reference on its flattened rows, through every interface."""

import pytest
import torch
from torch.utils.data import TensorDataset

from cj_lightning import ConfidentJoint, LabelNoiseMonitor, LabelNoiseWarning, MultilabelConfidentJoint, audit
from cj_lightning import functional as F
from tests import tasks
from tests.callbacks.helpers import PassThroughModel, make_loader, make_trainer
from tests.reference import compute_reference_counts
from tests.tasks import CASES, assert_report_matches_case


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]()


def test_functions_and_audit(case):
    assert torch.equal(F.confident_joint(case.preds, case.target, calibrate=False), case.counts)
    assert_report_matches_case(audit(case.preds, case.target), case)


def test_metric(case, small_memory):
    kind = MultilabelConfidentJoint if case.task == "multilabel" else ConfidentJoint
    metric = kind(len(case.counts), calibrate=False)
    for preds, target in zip(case.preds.split(20), case.target.split(20), strict=True):
        metric(preds, target)
    assert torch.equal(metric.compute(), case.counts)
    assert_report_matches_case(metric.report(), case)


def test_monitor(case, tmp_path):
    monitor, data = LabelNoiseMonitor(), TensorDataset(case.preds, case.target)
    make_trainer(tmp_path, monitor).fit(PassThroughModel(), make_loader(data, 20, shuffle=True), make_loader(data, 20))
    assert_report_matches_case(monitor.reports["train"], case)
    assert_report_matches_case(monitor.reports["val"], case)
    assert (tmp_path / "label_noise/val/review.html").exists()


def test_multilabel_problem_column():
    case = tasks.make_multilabel_case()
    issues = audit(case.preds, case.target, class_names=list("abcd")).issues
    given = case.target[issues["id"].tolist(), issues["position"].tolist()]
    assert issues["problem"].tolist() == ["spurious" if value else "missing" for value in given]
    assert set(issues["attribute"]) == set("abc")
    assert F.find_label_issues(case.preds, case.target).shape == (601, 4)


def test_multilabel_is_inferred_after_one_hot_batches(tmp_path):
    case = tasks.make_multilabel_case()
    order = (case.target.sum(1) != 1).long().argsort(stable=True)
    data, monitor = TensorDataset(case.preds[order], case.target[order]), LabelNoiseMonitor()
    make_trainer(tmp_path, monitor).validate(PassThroughModel(), make_loader(data))
    assert torch.equal(monitor.reports["val"].counts, case.counts)
    with pytest.raises(ValueError, match="MultilabelConfidentJoint"):
        ConfidentJoint(4).update(case.preds, case.target)


def test_ragged_sequences():
    case = tasks.make_token_case()
    lengths = (case.target >= 0).sum(1)
    ragged = [[row[:n].numpy() for row, n in zip(rows, lengths, strict=True)] for rows in (case.preds, case.target)]
    report = audit(*ragged)
    assert_report_matches_case(report, case)
    metric = ConfidentJoint(4, class_dim=-1)
    for preds, target in zip(*ragged, strict=True):
        metric.update(preds[None], target[None])
    assert metric.report().samples.equals(report.samples)
    assert set(report.ranking.query("flagged_count > 0")["id"]) == set(report.issues["id"])
    assert report.ranking["error_probability"].is_monotonic_decreasing and len(report.ranking) == 101
    assert torch.equal(F.label_quality(case.preds, case.target).isnan(), case.target == -100)


def test_ambiguous_class_axis_raises():
    preds, target = torch.randn(6, 4, 4), torch.randint(4, (6, 4))
    with pytest.raises(ValueError, match="class_dim=1"):
        audit(preds, target)
    assert torch.equal(
        audit(preds, target, class_dim=-1).counts,
        compute_reference_counts(preds.softmax(2).view(-1, 4), target.flatten()),
    )


def test_suspect_mask_covers_mislabeled_block():
    case = tasks.make_segmentation_case()
    report = audit(case.preds, case.target)
    mask = report.suspect_mask(4)
    assert mask[:21, 16:32].mean() > 0.95 and mask[24:].mean() < 0.02
    assert report.samples["suspect_share"][4] == pytest.approx(64 / (24 * 31), abs=0.01)


def test_single_channel_images_of_varying_size():
    metric, rows = ConfidentJoint(2, calibrate=False), []
    for shape in ((2, 1, 5, 9), (3, 1, 12, 7)):
        logit, mask = torch.randn(shape), torch.randint(2, shape)
        metric.update(logit, mask)
        rows.append((torch.stack([-logit.flatten(), logit.flatten()], 1).sigmoid(), mask.flatten()))
    assert torch.equal(metric.compute(), compute_reference_counts(*map(torch.cat, zip(*rows, strict=True))))
    assert len(metric.report().samples) == 5


def test_pixels_over_memory_budget_use_previous_thresholds(tmp_path, small_memory):
    case, monitor = tasks.make_segmentation_case(), LabelNoiseMonitor()
    trainer, data = make_trainer(tmp_path, monitor), make_loader(TensorDataset(case.preds, case.target), 4)
    trainer.validate(PassThroughModel(), data)
    first = monitor.reports["val"]
    assert not first.exact and "not the exact" in str(first)
    assert (first.counts - case.counts).abs().sum() < 0.05 * case.counts.sum()
    trainer.validate(PassThroughModel(), data)
    assert_report_matches_case(monitor.reports["val"], case)


def test_ambiguous_sigmoid_probabilities_warn(tmp_path):
    case = tasks.make_multiclass_case(0)
    with pytest.warns(LabelNoiseWarning, match="from_logits=True"):
        make_trainer(tmp_path, LabelNoiseMonitor()).validate(
            PassThroughModel(), make_loader(TensorDataset(case.preds.sigmoid(), case.target))
        )
