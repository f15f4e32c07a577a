"""Runs a LightningModule under a monitor, follows each refusal's advice, and compares the reports with `audit`."""

import re
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field
from unittest.mock import Mock, patch

import pandas as pd
import torch
from torch import nn

from cj_lightning import LabelNoiseMonitor, LabelNoiseWarning, audit
from cj_lightning.callbacks.logging.publisher import ReportPublisher
from cj_lightning.utilities.exceptions import InputError
from tests.callbacks.helpers import CLASS_COUNT, get_monitor_warnings, make_loader, make_trainer

SAMPLE_COUNT = 48


def make_scores(*shape, class_count=CLASS_COUNT, seed=0):
    """Return informative logits of shape (*shape, class_count), and labels of which a tenth are wrong."""
    generator = torch.Generator().manual_seed(seed)
    classes = torch.randint(class_count, shape, generator=generator)
    logits = torch.randn(*shape, class_count, generator=generator) + 5 * nn.functional.one_hot(classes, class_count)
    return logits, (classes + (torch.rand(shape, generator=generator) < 0.1)) % class_count


def make_records(**columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def make_tuples(*columns):
    return list(zip(*columns, strict=True))


LOGITS, LABELS = make_scores(SAMPLE_COUNT)
TOKEN_LOGITS, TAGS = make_scores(SAMPLE_COUNT, 6)
IS_TOKEN = torch.arange(6) < (torch.arange(SAMPLE_COUNT) % 4 + 3)[:, None]
PIXEL_LOGITS, MASKS = make_scores(SAMPLE_COUNT, 8, 6)
PIXEL_LOGITS = PIXEL_LOGITS.movedim(-1, 1)


@dataclass
class Outcome:
    reports: dict
    advised_options: dict = field(default_factory=dict)


def read_advice(message):
    """Return the options of the first `LabelNoiseMonitor(...)` in `message`."""
    call = re.search(r"LabelNoiseMonitor\((.*?)\)(?=[.,] [A-Zo]|\.$)", message)
    assert call, f"No option is advised: {message}"
    return eval(f"dict({call[1]})", {"torch": torch})


def fit_following_advice(model_type, root, **options):
    """Fit `model_type()`. After an error or a warning, fit again with the options that it advises."""
    advised_options = {}
    for _ in range(3):
        torch.manual_seed(0)
        model = model_type()
        monitor = LabelNoiseMonitor(verbose=False, **options | advised_options)
        loaders = model.make_loaders() if hasattr(model, "make_loaders") else [make_loader(model.dataset, 16)] * 2
        with warnings.catch_warnings(record=True) as records:
            warnings.simplefilter("always", LabelNoiseWarning)
            try:
                make_trainer(root, monitor, max_epochs=1, num_sanity_val_steps=1).fit(model, *loaders)
                messages = get_monitor_warnings(records)
            except InputError as error:
                messages = [str(error)]
        if not messages:
            return Outcome(monitor.reports, advised_options)
        advised_options |= read_advice(messages[0])
    raise AssertionError(f"The advice {advised_options} does not work: {messages[0]}")


def assert_report_equals_audit(report, preds, target, **options):
    """Assert that `report` has exactly the rows, labels and probabilities of an audit of `preds` and `target`."""
    expected = audit(preds, target, **options)
    assert report.summary()["task"] == expected.summary()["task"]
    assert torch.equal(report.counts, expected.counts)
    columns = [name for name in ("id", "position", "given_label", "confidence") if name in expected.samples]
    actual, expected = (
        each.samples[columns].sort_values(columns[:2], ignore_index=True) for each in (report, expected)
    )
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, atol=0.01)


def check_case(model_type, root, **options):
    """`model_type.expected` holds the logits and labels of both splits, or of each split by name.

    The files take most of the time, so only a model with `writes_files` has them.
    """
    skip_files = patch.multiple(ReportPublisher, publish_report=Mock(), save_reports=Mock(return_value=None))
    with nullcontext() if hasattr(model_type, "writes_files") else skip_files:
        outcome = fit_following_advice(model_type, root, **options)
    expected = model_type.expected
    expected = expected if isinstance(expected, dict) else {"train": expected, "val": expected}
    assert outcome.reports.keys() == expected.keys(), outcome.advised_options
    for split, (preds, target) in expected.items():
        assert_report_equals_audit(outcome.reports[split], preds, target)
    assert sorted(outcome.advised_options) == list(getattr(model_type, "advised_options", ())), outcome.advised_options
