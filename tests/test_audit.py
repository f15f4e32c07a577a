import json

import numpy as np
import pandas as pd
import pytest
import torch

from cj_lightning import audit
from cj_lightning import functional as F
from tests.reference import compute_reference_counts, make_noisy_probs

PROBS, GIVEN, TRUE = make_noisy_probs(2000, 5)
WRONG = (GIVEN != TRUE).numpy()
NAMES = ["ant", "bee", "cat", "dog", "eel"]


@pytest.fixture(scope="module")
def report():
    return audit(PROBS, GIVEN, class_names=NAMES)


def test_matrices_match_reference(report):
    assert torch.equal(report.counts, compute_reference_counts(PROBS, GIVEN))
    assert torch.equal(report.calibrated, F.confident_joint(PROBS, GIVEN))
    assert torch.equal(report.thresholds, F.class_thresholds(PROBS, GIVEN))
    assert report.off_diagonal_share == pytest.approx(1 - float(report.joint.trace()))
    assert torch.allclose(report.noise_matrix * report.true_prior, report.joint)
    assert torch.allclose(report.inverse_noise_matrix * report.given_prior[:, None], report.joint)
    cells = report.cells
    assert report.calibrated[cells["given_label"].tolist(), cells["true_label"].tolist()].sum() == pytest.approx(2000)


def test_tables_match_true_labels_and_each_other(report):
    samples, issues = report.samples, report.issues
    assert (samples["flagged"] == WRONG).mean() > 0.99
    assert report.noise_rate == pytest.approx(WRONG.mean(), abs=0.01)
    assert (issues["suggested_label"] == TRUE.numpy()[issues["id"]]).mean() > 0.97
    assert issues["error_probability"].is_monotonic_decreasing
    assert issues.sort_index().equals(samples[samples["flagged"]])
    assert report.top(7).equals(issues.head(7))
    assert report.classes["flagged"].sum() == report.pairs["flagged"].sum() == report.num_flagged == len(issues)
    assert report.classes["noise_rate"].tolist() == pytest.approx(
        [WRONG[k == GIVEN].mean() for k in range(5)], abs=0.02
    )
    assert f"{len(issues)} flagged" in str(report)


def test_string_labels_and_ids(report):
    ids = pd.Series([f"{i:04d}" for i in range(2000)])
    named = audit(PROBS.tolist(), pd.Series(np.array(NAMES)[GIVEN], dtype="category"), ids, NAMES)
    assert torch.equal(named.counts, report.counts)
    assert set(named.issues["id"]) == set(ids[report.issues["id"]])


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([1, 2, 1], "id 1 came with different labels .* row 2"),
        ([1, 2], "Expected 3 ids"),
        ([0.5, 1, 2], "0.5"),
        (["a", None, "c"], "row 1"),
    ],
)
def test_invalid_ids_raise_with_value(ids, message):
    with pytest.raises(ValueError, match=message):
        audit(PROBS[:3], GIVEN[:3], ids)


def test_budget_minimum_probability_and_reviewed_rows(report):
    worst = report.issues["id"].tolist()
    assert audit(PROBS, GIVEN, budget=1).issues["id"].tolist() == worst[:1]
    assert report.reflag(budget=900).num_flagged == 900
    assert report.reflag(budget=0).issues.empty
    assert report.reflag(min_probability=0.99).num_flagged == (report.samples["error_probability"] >= 0.99).sum()
    assert audit(PROBS, GIVEN, budget=5, reviewed=pd.DataFrame({"id": worst[:3]})).issues["id"].tolist() == worst[3:8]
    with pytest.raises(ValueError, match=r"got 0\.1"):
        audit(PROBS, GIVEN, budget=0.1)


def test_rule_matches_find_label_issues():
    flags = audit(PROBS, GIVEN, rule="prune_by_class").samples["flagged"]
    assert flags.tolist() == F.find_label_issues(PROBS, GIVEN, rule="prune_by_class").tolist()


def test_chance_level_model_is_not_informative():
    report = audit(*make_noisy_probs(3000, 10, skill=0.0)[:2])
    assert report.off_diagonal_share > 0.8
    assert report.issues.empty and report.pairs.empty and np.isnan(report.noise_rate)
    assert "not informative yet" in str(report)


def test_withheld_estimate_shows_reason_and_has_no_flags(report):
    withheld = report.withhold_estimate("other data: the ids name other samples")
    assert not withheld.informative and np.isnan(withheld.noise_rate)
    assert withheld.issues.empty and withheld.reflag(budget=5).issues.empty
    assert withheld.headline() == withheld.summary()["withheld_reason"] == "other data: the ids name other samples"


def test_memory_mapped_input_reports_progress(report, tmp_path):
    np.save(tmp_path / "probs.npy", PROBS.numpy())
    steps = []
    mapped = audit(np.load(tmp_path / "probs.npy", mmap_mode="r"), GIVEN, class_names=NAMES, progress=steps.append)
    assert mapped.samples.equals(report.samples)
    assert steps == sorted(steps) and steps[-1] == 1


def test_report_does_not_alias_input():
    probs, given = PROBS.clone(), GIVEN.clone()
    report = audit(probs, given)
    probs.zero_(), given.zero_()
    assert report.samples["given_label"].tolist() == GIVEN.tolist()


def test_many_classes_need_no_dense_matrix():
    report = audit(*make_noisy_probs(60, 40_000, skill=20.0)[:2])
    assert report.cells["calibrated"].sum() == pytest.approx(60)
    with pytest.raises(ValueError, match="`cells`"):
        _ = report.counts


def test_save_and_plot(report, tmp_path):
    paths = report.save(tmp_path)
    assert pd.read_csv(paths["issues"])["id"].tolist() == report.issues["id"].tolist()
    assert json.loads((tmp_path / "summary.json").read_text())["noise_rate"] == report.noise_rate
    assert [label.get_text() for label in report.plot().axes[0].get_yticklabels()] == NAMES


def test_dataframe_columns_are_matched_by_name():
    table, labels = pd.DataFrame(PROBS.numpy(), columns=NAMES), [NAMES[label] for label in GIVEN]
    assert torch.equal(audit(table, labels).counts, compute_reference_counts(PROBS, GIVEN))
    assert torch.equal(
        audit(table[NAMES[::-1]], labels, class_names=NAMES).counts, compute_reference_counts(PROBS, GIVEN)
    )


def test_probabilities_rounded_to_two_decimals():
    probs, given, _ = make_noisy_probs(5000, 10, skill=2.0)
    probs = probs.round(decimals=2)
    assert float((probs.sum(1) - 1).abs().max()) > 0.025
    assert torch.equal(audit(probs, given).counts, compute_reference_counts(probs, given))


@pytest.mark.parametrize("renamed_fraction", [0.5, 0.2])
def test_pairs_mark_one_class_under_two_names(renamed_fraction):
    """The model splits the probability of "eel" between its two names, without regard to the label."""
    fraction = (torch.logit(torch.tensor(renamed_fraction)) + 0.5 * torch.randn(2000, 1)).sigmoid()
    probs = torch.cat([PROBS[:, :4], PROBS[:, 4:] * (1 - fraction), PROBS[:, 4:] * fraction], 1)
    labels = GIVEN + ((GIVEN == 4) & (torch.rand(2000) < renamed_fraction))
    report = audit(probs, labels, class_names=[*NAMES, "moray"])
    assert set(report.pairs.query("same_class")["given_name"]) == {"eel", "moray"}
    assert "eel and moray seem to be one class" in str(report)


def test_heavy_pair_noise_is_not_one_class():
    assert not audit(PROBS, F.simulate_label_noise(TRUE, 0.4, kind="pair")).pairs["same_class"].any()
