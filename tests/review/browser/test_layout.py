"""Finding samples, and reading them with any window, keyboard or color scheme."""

import numpy as np
import pytest

from cj_lightning import audit
from tests.review import samples

IS_INSIDE_WINDOW = """(elements) => elements.map((each) => each.getBoundingClientRect())
    .every((box) => box.top >= 0 && box.left >= 0 && box.bottom <= innerHeight && box.right <= innerWidth)"""
# WCAG 2 contrast of each displayed text against the first opaque background behind it.
FIND_LOW_CONTRAST = """() => {
    const context = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const getLuminance = (color) => {
        context.fillStyle = color;
        context.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...context.getImageData(0, 0, 1, 1).data].map((value) => value / 255)
            .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4));
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const getBackground = (element) => {
        const color = getComputedStyle(element).backgroundColor;
        return color === "rgba(0, 0, 0, 0)" ? getBackground(element.parentElement) : color;
    };
    const hasText = (element) => [...element.childNodes].some((node) => node.data?.trim());
    return [...document.body.querySelectorAll("*")].filter((each) => each.checkVisibility() && hasText(each))
        .filter((each) => {
            const ratio = getLuminance(getComputedStyle(each).color) / getLuminance(getBackground(each));
            return Math.max(ratio, 1 / ratio) < 4.5 || !each.checkVisibility({ opacityProperty: true });
        }).map((each) => each.outerHTML);
}"""


def test_search_filter_link_and_reset(review):
    data = samples.make_predictions()
    items = [
        {"path": f"batch{index % 16}/{index}.txt", "text": f"{'word ' * 1000}Ending{index}", "label": int(label)}
        for index, label in enumerate(data.given_labels)
    ]
    review.open_report(audit(data.probs, data.given_labels), items)
    for query, expected_id in (("32", 32), ("BATCH8/24.", 24), ("ending200", 200)):
        review.page.fill("#search", query)
        assert review.get_current_id() == review.get_tile_ids()[0] == expected_id
        review.press_keys("Enter", "d")
    review.page.fill("#search", "no such text")
    assert review.get_text("#end-text") == "No suspect matches."
    review.press_keys("Escape")
    review.page.select_option("#decision-filter", "drop")
    assert set(review.get_tile_ids()) == {24, 32, 200}

    link = review.page.get_attribute("#sample-title", "href")
    linked_id = review.get_current_id()
    review.page.goto("about:blank")
    review.load_page(link)
    assert (review.get_current_id(), review.get_text("#decision")) == (linked_id, "Dropped")
    review.press_keys("x")
    assert set(review.download_decisions()) == {24, 32, 200} - {linked_id}


@pytest.mark.parametrize("width", [1280, 900])
def test_long_text_is_complete_and_sample_buttons_and_joint_stay_in_view(review, width):
    report, text = samples.make_multiclass_case()[0], f"{'A long document. ' * 2000}The end."
    review.open_report(report, preview=lambda id: text)
    review.resize_window(width, 720)
    review.page.locator("#pairs button").last.click()
    review.page.hover("#grid")
    review.page.mouse.wheel(0, 2000)
    review.wait_for_frame()
    assert review.page.text_content("#sample p") == text
    assert review.page.eval_on_selector_all("#sample p, #matrix, main button, header *", IS_INSIDE_WINDOW)


def test_buttons_come_early_in_tab_order_and_focus_survives_enter(review):
    review.open_report(*samples.make_multiclass_case()[:2])
    is_focused = "(element) => element === document.activeElement"
    review.page.focus("#save")
    for _ in range(8):
        if not review.page.eval_on_selector("#actions .change", is_focused):
            review.press_keys("Tab")
    review.press_keys("Enter", "Enter")
    assert review.get_reviewed_count() == 2
    for selector in ("#grid button:nth-child(5)", "#pairs button", "#matrix button"):
        review.page.focus(selector)
        review.press_keys("Enter")
        assert review.page.eval_on_selector(selector, is_focused)


@pytest.mark.parametrize("color_scheme", ["dark", "light"])
def test_text_meets_wcag_aa_contrast(review, color_scheme):
    review.page.emulate_media(color_scheme=color_scheme)
    review.open_report(*samples.make_token_case()[:2])
    for keys in (["a", "k", "d", "ArrowLeft"], ["g", "Space"], ["o", "c", "ArrowDown"]):
        review.press_keys(*keys)
        assert review.page.evaluate(FIND_LOW_CONTRAST) == []


def test_large_queue_renders_one_page_and_distinct_names_of_most_confused_classes(review):
    data = samples.make_predictions(12_000, 300, error_interval=2)
    names = [f"Home & Garden > Kitchen > model {index} deluxe edition" for index in range(300)]
    labels = np.where(np.arange(12_000) % 4, data.true_labels, data.given_labels)
    review.open_report(audit(data.probs, labels, class_names=names, budget=5500))
    review.resize_window(900, 720)
    assert review.get_text("#progress-text") == "0 of 5,000 reviewed"
    assert len(set(review.page.locator("#matrix th[scope=row]").all_inner_texts())) == 12
    assert review.page.eval_on_selector("aside", "(aside) => aside.scrollWidth <= aside.clientWidth")
    review.press_keys("PageDown", "c", *"299", "Enter", "ArrowLeft")
    assert review.get_text("#decision") in (f"Now {names[299]}", "Kept")
    assert review.page.locator("*").count() < 2000
