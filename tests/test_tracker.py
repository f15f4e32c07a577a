"""`LabelNoiseTracker` gives the monitor's result on the same predictions."""

import io
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch

from cj_lightning import LabelNoiseTracker, LabelNoiseWarning
from tests.distributed.ranks import run_on_ranks
from tests.golden import TASKS, run_monitor


def track_epochs(tracker, case, epochs, rank=0, world_size=1):
    """The logits are those of `ImprovingModel`."""
    for epoch in epochs:
        for ids in torch.arange(len(case.target))[rank::world_size].split(64):
            tracker.update(case.preds[ids] + (7 * case.preds[ids]).sin() / (1 + epoch), case.target[ids], ids)
        tracker.end_epoch()
    return tracker


def assert_same_result(actual, expected):
    columns = ["id", "given_label", "suggested_label", "error_probability", "flagged", "confidence", "variability"]
    pd.testing.assert_frame_equal(actual.samples[columns], expected.samples[columns], atol=1e-4)
    pd.testing.assert_frame_equal(actual.passes.drop(columns="step"), expected.passes.drop(columns="step"), atol=1e-4)
    assert torch.equal(actual.counts, expected.counts)


def check_rank(case, monitor_reports, world_size, rank):
    for split, expected in monitor_reports.items():
        tracker = track_epochs(LabelNoiseTracker(in_sample=split == "train"), case, range(3), rank, world_size)
        assert tracker.report().split == split
        assert_same_result(tracker.report(), expected)


@pytest.mark.parametrize("task", TASKS)
def test_matches_monitor_on_one_and_two_ranks(task):
    case = TASKS[task]()
    monitor_reports = run_monitor(case)
    check_rank(case, monitor_reports, 1, 0)
    run_on_ranks(2, partial(check_rank, case, monitor_reports, 2))


def test_state_restores_the_report_and_continues():
    case = TASKS["token"]()
    tracker, restored = track_epochs(LabelNoiseTracker(), case, range(2)), LabelNoiseTracker()
    torch.save(tracker.state_dict(), file := io.BytesIO())
    restored.load_state_dict(state := torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same_result(restored.report(), tracker.report())
    assert_same_result(track_epochs(restored, case, [2]).report(), track_epochs(tracker, case, [2]).report())
    with pytest.raises(ValueError, match="in_sample must be True"):
        LabelNoiseTracker(in_sample=False).load_state_dict(state)


def test_misuse_raises_and_invalid_rows_warn():
    case, tracker = TASKS["binary"](), LabelNoiseTracker()
    with pytest.raises(ValueError, match="end_epoch"):
        tracker.report()
    with pytest.raises(ValueError, match="ids must be"):
        tracker.update(case.preds, case.target, None)
    tracker.update(case.preds.index_fill(0, torch.tensor([5]), torch.nan), case.target, torch.arange(601))
    with pytest.warns(LabelNoiseWarning, match=r"id 5\b"):
        tracker.end_epoch()
    assert (tracker.report().num_samples, tracker.report().left_out) == (600, 1)


def test_state_1_loads():
    tracker = LabelNoiseTracker()
    tracker.load_state_dict(torch.load(Path(__file__).parent / "fixtures/tracker-state-1.pt", weights_only=True))
    assert tracker.report().samples["given_label"].tolist() == TASKS["binary"]().target[:100].tolist()
    assert tracker.report().passes["number"].tolist() == [1, 2]
