"""Progress across reloads, reruns, releases and tabs, and the downloaded files."""

import json
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cj_lightning import Corrections, audit
from cj_lightning.reporting.review.page import read_queue
from tests.golden import TASKS
from tests.review import samples
from tests.review.browser.driver import ReviewPage

RELEASED_FIXTURES = Path(__file__).parents[2] / "fixtures" / "0.1.0"


@pytest.mark.parametrize("task", ["multiclass", "multilabel", "token", "segmentation"])
def test_decisions_stored_by_released_page_are_loaded(review, task):
    review.path.write_bytes(zipfile.Path(RELEASED_FIXTURES / task / "report.zip", "review.html").read_bytes())
    review.load_page()
    review.press_keys("k", "d")
    expected = pd.read_csv(review.download_file())
    case, class_names = TASKS[task](), read_queue(review.path)["class_names"]
    review.open_report(audit(case.preds, case.target, class_names=class_names))
    assert review.get_reviewed_count() >= 2 and not review.page.is_visible("#foreign")
    pd.testing.assert_frame_equal(pd.read_csv(review.download_file())[expected.columns], expected)


def test_progress_survives_fixed_label_without_fingerprints(review):
    data = samples.make_predictions()
    fixed_id, kept_id, dropped_id = review.open_report(audit(data.probs, data.given_labels))["id"][:3]
    review.press_keys("a", "k", "d")
    labels = data.given_labels.copy()
    labels[fixed_id] = data.true_labels[fixed_id]
    review.open_report(audit(data.probs, labels))
    assert review.get_reviewed_count() == 2 and not review.page.is_visible("#foreign")
    assert review.download_decisions() == {fixed_id: labels[fixed_id], kept_id: labels[kept_id], dropped_id: "drop"}
    assert len(Corrections.load(review.download_file()).apply(list(enumerate(labels)))) == len(labels) - 1


def test_progress_follows_samples_that_are_reordered_under_renumbered_classes(review):
    data = samples.make_predictions()
    texts = np.array([f"document {index}" for index in range(240)])
    changed_id, dropped_id = review.open_report(audit(data.probs, data.given_labels, None, list("abc")))["id"][:2]
    review.press_keys("a")  # before the page has fingerprints
    review.open_report(audit(data.probs, data.given_labels, None, list("abc")), texts.tolist())
    review.press_keys("d")
    review.open_report(audit(data.probs[::-1, ::-1], 2 - data.given_labels[::-1], None, list("cba")), list(texts[::-1]))
    assert review.download_decisions() == {239 - changed_id: 2 - data.true_labels[changed_id], 239 - dropped_id: "drop"}


@pytest.mark.parametrize(("row_count", "seed"), [(200, 0), (240, 1)])
def test_different_dataset_at_same_path_inherits_no_decisions(review, row_count, seed):
    data, other = samples.make_predictions(), samples.make_predictions(seed=seed)
    dropped_ids = review.open_report(audit(data.probs, data.given_labels))["id"][:8]
    review.press_keys(*"d" * 8)
    review.open_report(audit(other.probs[:row_count], other.given_labels[:row_count]))
    assert (review.get_reviewed_count(), review.get_text("#foreign-count")) == (0, "8")
    assert review.download_decisions("#save-foreign") == dict.fromkeys(dropped_ids, "drop")


def test_undo_reverts_only_decisions_of_its_own_tab(review):
    first_id, second_id, third_id = review.open_report(samples.make_multiclass_case()[0])["id"][:3]
    review.press_keys("d", "d")
    with review.page.context.new_page() as page:
        other_tab = ReviewPage(page, review.path)
        other_tab.load_page()
        other_tab.press_keys("u", "d", "ArrowLeft", "ArrowLeft", "k")
        label = other_tab.download_decisions()[second_id]
        review.page.wait_for_selector("#grid .keep")
    review.press_keys("u")
    assert review.download_decisions() == {first_id: "drop", second_id: label, third_id: "drop"}
    review.press_keys("u", "u")
    assert review.download_decisions() == {second_id: label, third_id: "drop"}


def test_splits_download_to_separate_files_that_load_as_directory(review, tmp_path):
    report = samples.make_multiclass_case()[0]
    for split, name in (("train", "corrections-train.csv"), ("val/1", "corrections-val-1.csv")):
        review.open_report(replace(report, split=split))
        review.press_keys("d")
        assert review.download_file().name == name
        assert review.get_text("#progress-text") == "1 of 30 reviewed · download requested"
    assert Corrections.load(tmp_path).table["split"].tolist() == ["train", "val/1"]


def test_full_storage_is_announced_and_loses_no_decision(review):
    first_id = review.open_report(samples.make_multiclass_case()[0])["id"].iloc[0]
    review.page.evaluate("() => { Storage.prototype.setItem = () => { throw new DOMException('full'); }; }")
    review.press_keys("d")
    assert review.page.is_visible("#storage-warning")
    assert review.download_decisions() == {first_id: "drop"}
    assert not review.page.evaluate("dispatchEvent(new Event('beforeunload', {cancelable: true}))")
    review.page.evaluate("store.isPersistent = true")  # so that the next test can leave the page


def test_storage_format_2_is_loaded(review):
    review.open_report(samples.make_multiclass_case()[0])
    script = "(entries) => entries.forEach(([key, value]) => localStorage.setItem(store.prefix + key, value))"
    review.page.evaluate(script, json.loads((RELEASED_FIXTURES.parent / "review-storage-2.json").read_text()))
    review.page.reload()
    assert review.get_reviewed_count() == 2
    assert review.download_decisions() == {8: samples.make_predictions().true_labels[8], 16: "drop"}
