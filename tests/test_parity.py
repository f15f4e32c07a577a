"""Every entry point accepts, refuses and counts the same input alike."""

import json
import pickle
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset

from cj_lightning import ConfidentJoint, LabelNoiseMonitor, LabelNoiseWarning, MultilabelConfidentJoint, audit
from cj_lightning import functional as F
from cj_lightning.cli import main
from cj_lightning.utilities import exceptions
from cj_lightning.utilities.exceptions import InputError, InvalidRowError
from tests.callbacks.helpers import PassThroughModel, make_trainer
from tests.golden import TASKS
from tests.reference import make_noisy_probs

SAMPLE_COUNT = 40
CASES = {name: create() for name, create in TASKS.items()}


def to_probabilities(task, logits):
    class_dim = {"multiclass": 1, "token": -1, "segmentation": 1}.get(task)
    return logits.sigmoid() if class_dim is None else logits.softmax(class_dim)


def replace_sample(values, index, value):
    return values.index_fill(0, torch.tensor([index]), value)


MUTATIONS = {
    "none": lambda task, preds, target, index: (preds, target),
    "probabilities": lambda task, preds, target, index: (to_probabilities(task, preds), target),
    "float16": lambda task, preds, target, index: (preds.half(), target),
    "float64 probabilities": lambda task, preds, target, index: (to_probabilities(task, preds.double()), target),
    "zero logits": lambda task, preds, target, index: (preds * 0, target),
    "ignored sample": lambda task, preds, target, index: (preds, replace_sample(target.float(), index, -100)),
    "NaN": lambda task, preds, target, index: (replace_sample(preds, index, torch.nan), target),
    "label out of range": lambda task, preds, target, index: (preds, replace_sample(target, index, 9)),
    "unnormalized": lambda task, preds, target, index: (to_probabilities(task, preds) * 0.9, target),
    "integer scores": lambda task, preds, target, index: (preds.long(), target),
    "shape mismatch": lambda task, preds, target, index: (preds, target[:, None].repeat_interleave(7, 1)),
}


def get_outcome(compute_counts):
    """The counts, or the error's type and row."""
    try:
        return compute_counts().tolist()
    except InputError as error:
        return type(error), getattr(error, "row_index", None), getattr(error, "position", None)


def run_metric(task, preds, target, batch_size):
    metric_class = MultilabelConfidentJoint if task == "multilabel" else ConfidentJoint
    metric = metric_class(len(CASES[task].counts), calibrate=False)
    for batch in zip(preds.split(batch_size), target.split(batch_size), strict=True):
        metric.update(*batch)
    assert torch.equal(metric.compute(), metric.report().counts)
    return metric.compute()


def run_command(directory, options, preds, target):
    """The non-zero counts, or None if the command refuses the input."""
    np.savez(directory / "input.npz", scores=preds.numpy(), labels=target.numpy())
    arguments = [f"--{name}={value}" for name, value in options.items()]
    exit_code = main(["audit", str(directory / "input.npz"), "--output", str(directory / "report"), *arguments])
    assert exit_code in (0, 2)
    if exit_code == 2:
        return None
    assert json.loads((directory / "report/summary.json").read_text())["left_out"] == 0
    return [count for count in pd.read_csv(directory / "report/matrix.csv")["count"] if count]


def run_monitor(directory, options, preds, target, batch_size):
    """The report, or None if the monitor refuses the input or withholds the split."""
    monitor = LabelNoiseMonitor(verbose=False, **options)
    with warnings.catch_warnings(action="ignore", category=LabelNoiseWarning):
        try:
            loader = DataLoader(TensorDataset(preds, target), batch_size)
            make_trainer(directory, monitor).validate(PassThroughModel(), loader, verbose=False)
        except InputError:
            return None
    return monitor.reports.get("val")


@pytest.mark.parametrize("mutation", MUTATIONS)
@settings(max_examples=5, deadline=None, derandomize=True)
@given(st.sampled_from(list(CASES)), st.integers(0, SAMPLE_COUNT - 1), st.integers(8, SAMPLE_COUNT))
def test_entry_points_agree(mutation, task, index, batch_size):
    preds, target = CASES[task].preds[:SAMPLE_COUNT], CASES[task].target[:SAMPLE_COUNT]
    preds, target = MUTATIONS[mutation](task, preds, target.argmax(1) if task == "multiclass" else target, index)
    options = {"task": task} if task == "multilabel" else {}  # as MultilabelConfidentJoint declares
    expected = get_outcome(lambda: audit(preds, target, **options).counts)
    assert get_outcome(lambda: F.confident_joint(preds, target, calibrate=False, **options)) == expected
    assert get_outcome(lambda: run_metric(task, preds, target, batch_size)) == expected
    with tempfile.TemporaryDirectory() as directory:
        command_counts = run_command(Path(directory), options, preds, target)
        report = run_monitor(directory, options, preds, target, batch_size)
    if isinstance(expected, list):
        assert command_counts == [count for count in np.ravel(expected) if count]
        assert (report.counts.tolist(), report.left_out) == (expected, 0)
    else:
        assert command_counts is None
        # The monitor does not stop a fit for a few invalid rows: it leaves them out and counts them.
        assert report is None or (expected[0] is InvalidRowError and report.left_out > 0)


def audit_with_metric(preds, target, ids=None):
    metric = ConfidentJoint(3)
    metric.update(preds, target, ids)
    return metric.report()


@pytest.mark.parametrize("run", [audit, audit_with_metric])
def test_repeated_row_counts_once_and_conflicting_label_raises(run):
    probs, labels, _ = make_noisy_probs(50, 3)
    ids = torch.arange(55) % 50
    assert run(probs[ids], labels[ids], ids).samples.equals(audit(probs, labels).samples)
    with pytest.raises(exceptions.DuplicateIdError) as raised:
        run(probs[ids], replace_sample(labels[ids], 52, int(labels[2] + 1) % 3), ids)
    assert (raised.value.sample_id, raised.value.row_index) == (2, 52)


def test_audit_refuses_one_id_for_different_predictions():
    """No sampler drew these rows, so dropping one would lose a sample."""
    with pytest.raises(exceptions.DuplicateIdError, match="different predictions"):
        audit([[0.9, 0.1], [0.8, 0.2]], [0, 0], ids=["patient", "patient"])


@pytest.mark.parametrize("run", [audit, audit_with_metric])
def test_dataframe_columns_are_class_names(run):
    probs, labels, _ = make_noisy_probs(50, 3)
    names = np.array(["cat", "dog", "bird"])
    report = run(pd.DataFrame(probs.numpy(), columns=names), names[labels])
    assert report.class_names == names.tolist()
    assert torch.equal(report.counts, audit(probs, labels).counts)


@pytest.mark.parametrize(
    ("preds", "options", "error_class", "fields"),
    [
        ([[0.5, 0.5], [0.5, np.nan]], {"ids": ["a", "b"]}, InvalidRowError, {"row_index": 1, "sample_id": "b"}),
        ([[0.2, 0.3], [0.1, 0.1]], {}, exceptions.AmbiguousInputError, {"parameter": "from_logits"}),
        ([[0.5, 0.5]] * 3, {}, exceptions.ShapeMismatchError, {"preds_shape": (3, 2), "target_shape": (2,)}),
        ([[0.5, 0.5]] * 2, {"budget": -1}, exceptions.InvalidArgumentError, {"parameter": "budget", "value": -1}),
    ],
)
def test_errors_have_fields_that_survive_pickling(preds, options, error_class, fields):
    with pytest.raises(ValueError) as raised:
        audit(preds, [0, 1], **options)
    error = pickle.loads(pickle.dumps(raised.value))
    assert (type(error), str(error)) == (error_class, str(raised.value))
    assert {name: getattr(error, name) for name in fields} == fields
