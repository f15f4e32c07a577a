"""Deciding one sample at a time, on every task, and never by accident."""

import numpy as np
import pytest

from cj_lightning import Corrections, audit
from tests.review import samples
from tests.review.samples import CLASS_NAMES, SPECIAL_CLASS_NAMES, get_labels


def test_keyboard_decisions_persist_across_reload_and_correct_dataset(review, tmp_path):
    report, dataset, true_labels = samples.make_multiclass_case()
    accepted_id, kept_id, changed_id, dropped_id, undone_id, last_id = review.open_report(report, dataset)["id"][:6]
    given_labels = get_labels(dataset)
    third_class = 3 - given_labels[changed_id] - true_labels[changed_id]

    assert [review.page.locator(f"#{name} img").count() for name in ("sample", "classes")] == [1, 8]
    review.press_keys("a", "k", "c", *CLASS_NAMES[third_class][:2].upper(), "Enter", "d", "a")
    review.page.reload()
    assert review.get_text("#progress-text") == "5 of 30 reviewed · not downloaded"
    review.press_keys("u")
    assert review.get_current_id() == undone_id
    review.press_keys("ArrowRight", "A")
    path = review.download_file()

    corrections = Corrections.load(path)
    changes = {accepted_id: true_labels[accepted_id], changed_id: third_class, last_id: true_labels[last_id]}
    expected = dict(enumerate(given_labels)) | changes
    del expected[dropped_id]
    assert get_labels(corrections.apply(dataset)) == list(expected.values())
    assert set(corrections.reviewed(report)["id"]) == {*changes, kept_id, dropped_id}
    corrections.save(tmp_path / "resaved.csv")
    assert (tmp_path / "resaved.csv").read_bytes() == path.read_bytes()


def test_special_characters_are_escaped_and_round_trip(review):
    report, dataset, true_labels = samples.make_special_text_case()
    issues = review.open_report(report, preview={item["id"]: item["text"] for item in dataset}.get)
    assert review.page.text_content("#sample p") == dataset[0]["text"]
    assert review.page.locator("main img, main i, aside b, main b").count() == 0
    review.send_keys("a" * len(issues))
    path = review.download_file()
    assert ",=" not in path.read_text("utf-8") and "\n=" not in path.read_text("utf-8")
    for class_names in (None, SPECIAL_CLASS_NAMES):
        corrected = Corrections.load(path, class_names).apply(dataset, ids="id")
        assert get_labels(corrected, "label") == true_labels.tolist()


@pytest.mark.parametrize(
    ("make_case", "label_key", "selector", "text_template"),
    [
        (samples.make_token_case, "labels", "#sample mark", "w{id}😀{position}"),
        (samples.make_multilabel_case, 1, "#given-name", "{attribute} {given_name}"),
    ],
)
def test_labels_are_corrected_by_position(review, make_case, label_key, selector, text_template):
    report, dataset, true_labels = make_case()
    issues = review.open_report(report, dataset)[:8]
    expected = np.array(get_labels(dataset, label_key))
    expected[issues["id"], issues["position"]] = true_labels[issues["id"], issues["position"]]
    assert review.get_text(selector) == text_template.format(**issues.iloc[0])
    review.press_keys(*"a" * len(issues))
    corrections = Corrections.load(review.download_file(), CLASS_NAMES)
    assert get_labels(corrections.apply(dataset), label_key) == expected.tolist()
    assert len(corrections.reviewed(report)) == len(issues)


@pytest.mark.parametrize("shape", [(20, 12, 3), (80, 3)], ids=["token", "multilabel"])
def test_drop_decides_every_suspect_of_the_sample(review, shape):
    data = samples.make_predictions(240, 3 if len(shape) == 3 else 2, error_interval=2 + 3 * (len(shape) == 3))
    probs = data.probs.reshape(shape) if len(shape) == 3 else data.probs[:, 1].reshape(shape)
    labels = np.where(np.arange(240) < 48, data.given_labels, data.true_labels).reshape(shape[:2])
    issues = review.open_report(audit(probs, labels))
    sample_id, suspect_count = next(iter(issues["id"].value_counts().items()))
    assert suspect_count > 1
    review.load_page(f"#id={sample_id}")
    review.press_keys("d")
    assert review.get_reviewed_count() == suspect_count
    assert review.download_decisions() == {sample_id: "drop"}
    review.press_keys("u")
    assert review.get_reviewed_count() == 0


def test_masks_are_kept_dropped_or_sent_for_relabeling(review):
    report, dataset, _ = samples.make_segmentation_case()
    kept_id, dropped_id, relabel_id = review.open_report(report, dataset)["id"][:3]
    captions = review.page.locator("#sample figcaption").all_inner_texts()
    assert captions == ["Image", "Given mask", "Predicted mask", "Suspect pixels"]
    assert review.page.locator("#legend > span").all_inner_texts() == CLASS_NAMES
    review.press_keys("a", "k", "d", "r")  # "a" is unbound: a mask has no suggestion
    table = Corrections.load(review.download_file()).table
    actions = dict(zip(table["id"].astype(int), table["action"], strict=True))
    assert actions == {kept_id: "keep", dropped_id: "drop", relabel_id: "relabel"}


def test_end_of_pair_and_of_queue_ignores_decision_keys_and_offers_next_step(review):
    issues = review.open_report(*samples.make_multiclass_case()[:2])
    pair_ids = issues.query("given_name == 'dog' and suggested_name == 'cat'")["id"]
    review.page.click("#matrix [title^='dog → cat']")
    review.press_keys(*"a" * len(pair_ids), "d", "k", "c")
    assert review.download_decisions() == dict.fromkeys(pair_ids, 0)
    assert "dog → cat is finished" in review.get_text("#end-card") and "Next pair" in review.get_text("#next-step")
    assert review.page.locator(".finished").all_inner_texts()[1].startswith("dog → cat\n✓")

    review.press_keys("n", "Escape", *"k" * (len(issues) - len(pair_ids)), "d")
    assert "Queue finished" in review.get_text("#end-card")
    assert "drop" not in review.download_decisions().values()


def test_double_click_and_held_keys_decide_one_sample(review):
    review.open_report(*samples.make_multiclass_case()[:2])
    review.page.dblclick("#actions .change")
    assert review.get_reviewed_count() == 1
    review.page.focus("#actions .drop")
    for count, key in enumerate(["Enter", "Space", "k"], 2):
        for _ in range(4):
            review.page.keyboard.down(key)
        review.page.keyboard.up(key)
        assert review.get_reviewed_count() == count


def test_picker_assigns_only_a_chosen_class(review):
    first_id = review.open_report(*samples.make_multiclass_case()[:2])["id"].iloc[0]
    review.press_keys("c", "Enter", *"zz", "Enter")
    assert review.get_text("#picker-message") == "No class matches."
    review.page.click("#picker-cancel")
    review.press_keys("c", "d", "Escape")
    assert review.get_reviewed_count() == 0
    review.press_keys("c", "ArrowDown", "ArrowDown", "Enter")
    assert review.download_decisions() == {first_id: 1}


def test_key_does_not_decide_off_screen_sample(review):
    review.open_report(*samples.make_multiclass_case()[:2])
    review.resize_window(500, 400)
    review.page.locator("#pairs button").last.click()
    review.press_keys("a")
    assert review.get_reviewed_count() == 0
    review.press_keys("a")  # the first press scrolled it into view
    assert review.get_reviewed_count() == 1


def test_uninformative_report_shows_notice(review):
    rng = np.random.default_rng(0)
    review.open_report(audit(rng.dirichlet([5] * 3, 300), rng.integers(3, size=300)))
    review.press_keys("a", "u", "ArrowRight", "g", "Space", "a", "n")
    assert "Not informative yet" in review.get_text("main")
    assert review.get_reviewed_count() == 0
