"""`NoiseReport.load` and `NoiseReport.combine`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import f1_score
from torch.utils.data import Subset, TensorDataset

from cj_lightning import NoiseReport, audit, audit_features
from tests.callbacks.helpers import fit_monitor
from tests.golden import TASKS
from tests.reference import make_noisy_logits

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"
LOGITS, GIVEN, TRUE = make_noisy_logits(1500, 5, skill=3.0)
FOLDS = torch.arange(1500).view(-1, 3).T


def assert_reports_equal(actual, expected):
    for name in ("samples", "issues", "classes", "pairs", "cells", "passes"):
        pd.testing.assert_frame_equal(getattr(actual, name), getattr(expected, name))
    assert (actual.summary(), str(actual)) == (expected.summary(), str(expected))
    assert torch.equal(actual.thresholds, expected.thresholds)


@pytest.mark.parametrize("task", TASKS)
def test_load_returns_the_saved_report(task, tmp_path):
    case = TASKS[task]()
    report = audit(case.preds, case.target, ids=[f"={index:03}" for index in range(len(case.target))])
    report.save(tmp_path)
    assert_reports_equal(NoiseReport.load(tmp_path), report)


def test_load_and_combine_keep_duplicates_and_neighbors(tmp_path):
    report = audit_features(torch.cat([LOGITS[:300], LOGITS[:5]]).repeat(1, 4), torch.cat([GIVEN[:300], GIVEN[:5]]))
    report.save(tmp_path)
    assert_reports_equal(loaded := NoiseReport.load(tmp_path), report)
    for each in (loaded, NoiseReport.combine([report, loaded])):
        pd.testing.assert_frame_equal(each.duplicates, report.duplicates)
        assert each.get_neighbors(0)["id"].iloc[0] == 300


def test_load_keeps_passes_fingerprints_and_decisions(tmp_path):
    report = fit_monitor(tmp_path).reports["train"]
    loaded = NoiseReport.load(tmp_path / "label_noise/train")
    assert "fingerprint" in loaded.issues
    assert_reports_equal(loaded, report)
    report.sample_for_review(40)[["id", "fingerprint"]].assign(label="keep").to_csv(tmp_path / "decisions.csv")
    loaded.with_corrections(tmp_path / "decisions.csv").save(tmp_path / "reviewed")
    assert_reports_equal(NoiseReport.load(tmp_path / "reviewed"), report.with_corrections(tmp_path / "decisions.csv"))


@pytest.mark.parametrize("task", TASKS)
def test_load_reads_what_a_0_1_0_directory_holds(task, tmp_path):
    shutil.unpack_archive(FIXTURE_DIRECTORY / "0.1.0" / task / "report.zip", tmp_path)
    report, summary = NoiseReport.load(tmp_path), json.loads((tmp_path / "summary.json").read_text())
    assert torch.equal(report.counts, TASKS[task]().counts)
    for name in summary.keys() & report.summary().keys():
        assert report.summary()[name] == pytest.approx(summary[name])
    for name in ("issues", "classes", "pairs"):
        stored = pd.read_csv(tmp_path / f"{name}.csv").select_dtypes("number").dropna(axis=1, how="all")
        np.testing.assert_allclose(getattr(report, name)[list(stored)].astype(float), stored, rtol=1e-4)
    assert "nan" not in str(report)
    with pytest.raises(ValueError, match="only its flagged rows"):
        report.reflag(budget=100)


def test_load_names_a_missing_or_damaged_file(tmp_path):
    with pytest.raises(ValueError, match=r"no summary\.json"):
        NoiseReport.load(tmp_path)
    state_path = Path(audit(LOGITS, GIVEN).save(tmp_path)["state"])
    state_path.write_bytes(state_path.read_bytes()[:999])
    with pytest.raises(ValueError, match=r"report\.npz.*damaged"):
        NoiseReport.load(tmp_path)
    np.savez(state_path, tree=np.array([print], object))
    with pytest.raises(ValueError, match="allow_pickle=False"):
        NoiseReport.load(tmp_path)


def test_combine_joins_folds():
    folds = [audit(LOGITS[ids], GIVEN[ids], ids).with_dataset(TensorDataset(LOGITS, GIVEN)) for ids in FOLDS]
    combined = NoiseReport.combine(folds)
    expected = pd.concat(fold.samples for fold in folds).sort_values("id", ignore_index=True)
    pd.testing.assert_frame_equal(combined.samples.drop(columns="flagged"), expected.drop(columns="flagged"))
    assert torch.equal(combined.counts, sum(fold.counts for fold in folds))
    assert combined.noise_rate == pytest.approx(expected["error_probability"].mean(), abs=1e-6)
    assert (combined.num_samples, combined.exact, "fingerprint" in combined.issues) == (1500, False, True)


def test_combined_seeds_beat_each_seed():
    seeds = [audit(LOGITS + torch.randn_like(LOGITS), GIVEN) for _ in range(3)]
    combined = NoiseReport.combine(seeds)
    scores = [f1_score(GIVEN != TRUE, report.samples["flagged"]) for report in (combined, *seeds)]
    assert scores[0] > max(scores[1:])
    assert torch.equal(combined.calibrated.sum(1).round(), GIVEN.bincount().double())


@pytest.mark.parametrize("task", TASKS)
def test_combining_a_report_with_itself_changes_no_row(task):
    case = TASKS[task]()
    report = audit(case.preds, case.target)
    combined = NoiseReport.combine([report, report])
    pd.testing.assert_frame_equal(combined.samples, report.samples)
    assert torch.equal(combined.counts, report.counts)


def test_combine_refuses_different_data():
    report, order = audit(LOGITS, GIVEN), GIVEN.argsort()
    other_dataset = Subset(TensorDataset(LOGITS + 1, GIVEN), range(1500))
    sorted_folds = [torch.cat([order[GIVEN[order] == k][start:200:2] for k in range(5)]) for start in (0, 1)]
    cases = {
        "class_names": [report, audit(LOGITS, GIVEN, class_names=list("abcde"))],
        "two labels": [audit(LOGITS[ids], GIVEN[ids]) for ids in FOLDS],
        "unrelated predictions": [audit(LOGITS[ids], GIVEN[ids]) for ids in sorted_folds],
        "different samples": [report.with_dataset(TensorDataset(LOGITS, GIVEN)), report.with_dataset(other_dataset)],
        "no estimate": [report, audit(torch.randn_like(LOGITS), GIVEN)],
        "non-empty": [],
    }
    for message, reports in cases.items():
        with pytest.raises(ValueError, match=message):
            NoiseReport.combine(reports)


def test_report_state_1_loads(tmp_path):
    shutil.copy(FIXTURE_DIRECTORY / "report-state-1.npz", tmp_path / "report.npz")
    (tmp_path / "summary.json").write_text('{"format": 1, "files": {"state": "report.npz"}}')
    report = NoiseReport.load(tmp_path)
    assert (report.num_flagged, report.class_names) == (22, ["cat", "dog", "eel"])
    assert report.top(1)[["id", "fingerprint"]].to_numpy().tolist() == [[61, "acfcba0070a5c170b"]]
    assert report.duplicates[["id", "duplicate_id"]].to_numpy().tolist() == [[0, 99]]
