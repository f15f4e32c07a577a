"""The header's figures, against `NoiseReport.with_corrections`."""

import re

import numpy as np
import pytest
import torch

from cj_lightning import audit
from tests.review import samples

# Half of the last displayed digit, plus the error of the page's histogram.
RATE_TOLERANCE, COUNT_TOLERANCE = 0.001, {"abs": 1, "rel": 0.005}


@pytest.fixture(scope="module")
def case():
    """A weak model's report, whose interval is wide, and the true labels."""
    rng = np.random.default_rng(0)
    true_labels = rng.integers(4, size=3000)
    probs = torch.tensor(2 * (rng.normal(size=(3000, 4)) + 2 * np.eye(4)[true_labels])).softmax(1)
    return audit(probs, np.where(rng.random(3000) < 0.2, rng.integers(4, size=3000), true_labels)), true_labels


def decide_truthfully(review, rows, true_labels):
    review.send_keys(["k" if row.given_label == true_labels[row.id] else "a" for row in rows.itertuples()])


def assert_figures_match(review, report):
    """Return the report with the page's decisions."""
    expected = report.with_corrections(review.download_file())
    rates = [float(text) / 100 for text in re.findall(r"([\d.]+)%", review.page.text_content("#summary div"))]
    assert rates == pytest.approx([*expected.noise_rate_interval, expected.noise_rate], abs=RATE_TOLERANCE)
    remaining_count = int(review.get_text("#remaining-errors").replace(",", ""))
    assert remaining_count == pytest.approx(expected.remaining_error_count, **COUNT_TOLERANCE)
    return expected


def test_hit_rate_remaining_errors_and_yield_follow_decisions(review, case):
    report = case[0]
    review.open_report(report)
    yields = []
    for keys, hit_rate in (("a" * 30, "100%"), ("k" * 20, "60%"), ("k" * 73, "0%")):
        review.send_keys(keys)
        unreviewed = assert_figures_match(review, report).samples.query("not reviewed")
        yields.append(int(review.get_text("#expected-yield")))
        assert yields[-1] == pytest.approx(unreviewed["error_probability"].nlargest(50).sum(), **COUNT_TOLERANCE)
        assert review.get_text("#hit-rate") == hit_rate
    assert yields[-1] < yields[0] / 2


def test_measurement_narrows_interval_and_continues_on_next_page(review, case):
    report, true_labels = case
    rows = report.sample_for_review(200)
    review.open_report(report)
    review.press_keys("m")
    assert review.get_current_id() == rows["id"].iloc[0]
    for start, stop in ((0, 10), (10, 50), (50, 200)):
        decide_truthfully(review, rows[start:stop], true_labels)
        measured = assert_figures_match(review, report)
    assert "Measurement finished" in review.get_text("#end-card")
    widths = [review.page.locator(f"#{name}-interval").bounding_box()["width"] for name in ("first", "current")]
    assert widths[1] < 0.7 * widths[0]

    review.path = review.path.with_name("second.html")
    review.open_report(measured)
    review.press_keys("m")
    decide_truthfully(review, measured.sample_for_review(40), true_labels)
    assert assert_figures_match(review, measured).review_sample_size >= 240


@pytest.mark.parametrize("make_case", [samples.make_token_case, samples.make_segmentation_case])
def test_figures_match_on_tasks_with_positions(review, make_case):
    report = make_case()[0]
    review.open_report(report)
    review.send_keys("kdkkrak")
    assert_figures_match(review, report)
