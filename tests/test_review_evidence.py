"""`sample_for_review`, `with_corrections` and the other entry points that take decisions."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch

from cj_lightning import Corrections, audit
from cj_lightning.cli import main
from tests import tasks
from tests.algorithms.test_noise_model import make_ambiguous_errors

ROW_COUNT = 6000


@pytest.fixture(scope="module")
def data():
    """Predictions from which the rate reads too low."""
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return [each.numpy() for each in make_ambiguous_errors(ROW_COUNT, 10, 3.5, 0.5, floor=0.03)]


@pytest.fixture(scope="module")
def report(data):
    return audit(*data[:2])


@pytest.fixture
def decide(tmp_path, data):
    def write_decisions(rows, labels=None, **columns):
        table = rows.filter(["id", "position", "given_label"])
        table = table.assign(label=data[2][rows["id"]] if labels is None else labels, **columns)
        table.to_csv(tmp_path / "decisions.csv", index=False)
        return Corrections.load(tmp_path / "decisions.csv")

    return write_decisions


def compute_f1(report, wrong):
    flagged, wrong = report.samples["flagged"], wrong & ~report.samples["reviewed"]
    return 2 * (flagged & wrong).sum() / (flagged.sum() + wrong.sum())


def test_sample_corrects_rate_and_flags_and_interval_covers_truth(report, data, decide):
    wrong = data[1] != data[2]
    reports = [report.with_corrections(decide(report.sample_for_review(200, seed))) for seed in range(10)]
    low, high = np.array([each.noise_rate_interval for each in reports]).T
    assert all(each.review_sample_size >= 200 for each in reports)
    assert np.mean((low < wrong.mean()) & (wrong.mean() < high)) >= 0.9
    assert np.mean(high - low) < np.ptp(report.noise_rate_interval) / 2
    assert np.mean([abs(each.noise_rate - wrong.mean()) for each in reports]) < 0.02
    assert abs(report.noise_rate - wrong.mean()) > 0.08
    assert np.mean([compute_f1(each, wrong) for each in reports]) > compute_f1(report, wrong) + 0.15
    assert "95% confidence interval from a sample of 200" in repr(reports[0])
    assert "sample_for_review" in repr(report)


def test_decided_rows_are_exact_and_original_is_unchanged(report, data, decide):
    before, rows = report.samples.copy(), report.sample_for_review(100)
    updated = report.with_corrections(decide(rows))
    samples = updated.samples
    assert samples.loc[rows.index, "error_probability"].tolist() == (data[1] != data[2])[rows["id"]].tolist()
    assert samples.index[samples["reviewed"]].tolist() == sorted(rows.index)
    assert not (samples["flagged"] & samples["reviewed"]).any()
    assert updated.noise_rate == pytest.approx(samples["error_probability"].mean())
    assert updated.remaining_error_count == pytest.approx(samples["error_probability"][~samples["reviewed"]].sum())
    assert updated.estimated_true_accuracy > report.estimated_true_accuracy
    assert torch.equal(updated.counts, report.counts)
    pd.testing.assert_frame_equal(report.build_row_table(slice(None)), before)


def test_sample_sequence_is_stable_and_independent_of_row_order(report, data):
    ids = report.sample_for_review(50, seed=7)["id"].tolist()
    order = np.random.default_rng(0).permutation(ROW_COUNT)
    assert audit(data[0][order], data[1][order], order).sample_for_review(80, seed=7)["id"].tolist()[:50] == ids
    assert len(set(ids) & set(report.sample_for_review(50, seed=8)["id"])) < 5
    constant = audit([[0.9, 0.1], [0.1, 0.9]] * 500, [0, 1] * 500)
    assert constant.sample_for_review(3)["id"].tolist() == [
        761,
        708,
        855,
    ]  # users' stored decisions depend on the sequence
    assert sorted(constant.sample_for_review(5000)["id"]) == list(range(1000))
    assert constant.sample_for_review(0).empty
    with pytest.raises(ValueError, match=r"count .* got 0\.5"):
        report.sample_for_review(0.5)


def test_decisions_accumulate_and_continue_the_sample(report, decide):
    first = pickle.loads(pickle.dumps(report.with_corrections(decide(report.sample_for_review(60)))))
    corrections = decide(report.sample_for_review(120))
    expected = report.with_corrections(corrections)
    for actual in (first.with_corrections(decide(first.sample_for_review(60))), expected.with_corrections(corrections)):
        pd.testing.assert_frame_equal(actual.samples, expected.samples)
        assert actual.noise_rate_interval == expected.noise_rate_interval


def test_sample_is_recognized_with_skipped_rows_and_among_other_decisions(report, decide):
    rows = pd.concat([report.sample_for_review(200, seed=4321).iloc[np.arange(200) % 15 != 7], report.top(300)])
    assert 180 < report.with_corrections(decide(rows.drop_duplicates("id"))).review_sample_size < 200


def test_sample_of_another_model_still_gives_a_confidence_interval(report, data, decide):
    retrained = audit(np.log(data[0]) + np.random.default_rng(0).normal(0, 1.5, data[0].shape), data[1])
    updated = retrained.with_corrections(decide(report.sample_for_review(300)))
    assert updated.review_sample_size > 30
    assert updated.noise_rate_interval[0] < np.mean(data[1] != data[2]) < updated.noise_rate_interval[1]


@pytest.mark.parametrize("count", [93, 3000])
def test_top_of_ranking_is_no_probability_sample(report, data, decide, count):
    updated = report.with_corrections(decide(report.reflag(budget=count).issues))
    true_rate = np.mean(data[1] != data[2])
    assert updated.review_sample_size == 0
    assert abs(updated.noise_rate - true_rate) < abs(report.noise_rate - true_rate)
    assert updated.noise_rate_interval[0] <= true_rate <= updated.noise_rate_interval[1]


def test_kept_labels_lower_all_probabilities_and_preserve_ranking(report, decide):
    updated = report.with_corrections(decide(report.top(93), "keep"))
    before, after = (each.samples["error_probability"][~updated.samples["reviewed"]] for each in (report, updated))
    assert (after < before).all()
    assert np.diff(after.iloc[before.argsort()]).min() > -1e-6
    assert updated.remaining_error_count < before.sum() / 3
    assert updated.noise_rate_interval[1] < report.noise_rate_interval[1]


def test_complete_review_is_exact(report, data, decide):
    updated, true_rate = report.with_corrections(decide(report.samples)), np.mean(data[1] != data[2])
    assert (updated.noise_rate, *updated.noise_rate_interval) == pytest.approx([true_rate] * 3)
    assert (updated.remaining_error_count, updated.num_flagged, len(updated.sample_for_review(5))) == (0, 0, 0)


def test_errors_found_by_other_means_do_not_change_other_rows(report, data, decide):
    errors = report.samples[data[1] != data[2]].nsmallest(60, "error_probability")
    updated = report.with_corrections(decide(errors))
    assert updated.remaining_error_count == pytest.approx(report.remaining_error_count, rel=0.01)


def test_suspects_of_a_better_model_do_not_inflate_the_rate(report, data, decide):
    weaker = audit(np.log(data[0]) + np.random.default_rng(0).normal(0, 2, data[0].shape), data[1])
    rows = report.reflag(budget=900).issues
    before, updated = weaker.samples["error_probability"].drop(rows.index), weaker.with_corrections(decide(rows))
    assert updated.remaining_error_count < 1.3 * before.sum()


def test_own_random_sample_recalibrates(report, data, decide):
    updated = report.with_corrections(decide(report.samples.sample(400, random_state=0)))
    assert updated.review_sample_size == 0
    assert updated.noise_rate == pytest.approx(np.mean(data[1] != data[2]), abs=0.03)


@pytest.mark.parametrize("columns", [["id"], ["id", "given_label"]])
def test_applied_decisions_do_not_suppress_remaining_errors(report, data, decide, columns):
    rows, labels = report.reflag(budget=900).issues, data[1].copy()
    labels[rows["id"]] = data[2][rows["id"]]
    second_round = audit(data[0], labels)
    updated = second_round.with_corrections(decide(rows[columns]))
    is_reviewed = updated.samples["reviewed"]
    assert (is_reviewed.sum(), updated.samples["error_probability"][is_reviewed].max()) == (900, 0)
    assert updated.remaining_error_count == pytest.approx(second_round.samples["error_probability"][~is_reviewed].sum())


def test_automatic_decisions_are_no_evidence(report):
    updated = report.with_corrections(Corrections.accept_suggestions(report, min_probability=0.5))
    pd.testing.assert_frame_equal(updated.samples, report.samples)
    assert updated.noise_rate_interval == report.noise_rate_interval


def test_flag_options_are_preserved(report, data, decide):
    corrections, by_rule = decide(report.top(10)), audit(*data[:2], rule="both")
    assert report.reflag(budget=25).with_corrections(corrections).num_flagged == 25
    assert set(by_rule.with_corrections(corrections).issues["id"]) == {*by_rule.issues["id"]} - {*report.top(10)["id"]}


def test_audit_and_command_use_decisions(report, data, decide, tmp_path, capsys):
    corrections = decide(report.sample_for_review(100, seed=3))
    expected = report.with_corrections(corrections).noise_rate_interval
    for reviewed in (corrections, corrections.table, corrections.reviewed, corrections.reviewed(report)):
        assert audit(*data[:2], reviewed=reviewed).noise_rate_interval == expected
    np.savez(tmp_path / "predictions.npz", probs=data[0], labels=data[1])
    paths = [str(tmp_path / name) for name in ("predictions.npz", "decisions.csv", "report")]
    main(["audit", paths[0], "--corrections", paths[1], "--output", paths[2]])
    assert pd.read_json(tmp_path / "report/summary.json", typ="series")["noise_rate_interval"] == pytest.approx(
        expected
    )


@pytest.mark.parametrize("make_case", [tasks.make_multilabel_case, tasks.make_token_case, tasks.make_segmentation_case])
def test_drop_decides_one_row_of_any_task(make_case, decide):
    case = make_case()
    report = audit(case.preds, case.target)
    row = report.top(1)
    updated = report.with_corrections(decide(row.drop(columns="given_label"), "drop"))
    assert updated.samples.loc[row.index, "error_probability"].item() == 1
    assert updated.samples["reviewed"].equals(report.samples["id"] == row["id"].item())
    assert updated.noise_rate == pytest.approx(report.noise_rate, abs=0.002)
    assert len(updated.sample_for_review(5)) == 5


def test_unknown_class_name_is_not_counted_as_an_error(tmp_path):
    report = audit([[0.9, 0.1], [0.1, 0.9]] * 50, [1, 0] * 5 + [0, 1] * 45, class_names=["cat", "dog"])
    (tmp_path / "decisions.csv").write_text("id,label\n0,cat\n21,dgo\n")
    is_wrong = Corrections.load(tmp_path / "decisions.csv").reviewed(report).set_index("id")["is_wrong"]
    assert is_wrong[0] and is_wrong.isna()[21]
