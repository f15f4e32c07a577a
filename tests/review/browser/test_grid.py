"""Bulk review."""

import numpy as np
import torch

from cj_lightning import Corrections, audit
from tests.review import samples


def test_500_suspects_with_25_exceptions_take_at_most_60_actions(review):
    data = samples.make_predictions(3000, 5, error_interval=6)
    dataset = torch.utils.data.TensorDataset(torch.rand(3000, 8, 8), torch.tensor(data.given_labels))
    issues = review.open_report(audit(data.probs, data.given_labels, budget=500), dataset)
    exception_ids = set(np.random.default_rng(0).choice(issues["id"], 25, replace=False).tolist())
    review.press_keys("g")
    action_count = 2  # with Save
    while not review.page.is_visible("#end-card"):
        for index in [index for index, each in enumerate(review.get_tile_ids()) if each in exception_ids]:
            review.click_tile(index)
            action_count += 1
        review.accept_page()
        action_count += 1
    corrections = Corrections.load(review.download_file())
    expected = data.true_labels.copy()
    expected[list(exception_ids)] = data.given_labels[list(exception_ids)]
    assert samples.get_labels(corrections.apply(dataset)) == expected.tolist()
    assert (corrections.summary()["change"], corrections.summary()["keep"]) == (475, 25)
    assert action_count <= 60


def test_range_of_exceptions_and_one_undo(review):
    issues = review.open_report(*samples.make_multiclass_case()[:2]).set_index("id")
    review.page.click("#matrix [title^='dog → cat']")
    review.press_keys("d", "g")
    dropped_id, *ids = review.get_tile_ids()
    review.click_tile(1)
    review.click_tile(3, "Shift")
    review.press_keys("ArrowRight", "ArrowRight", "Space", "Shift+ArrowRight")
    review.accept_page()
    expected = issues["suggested_label"][ids].to_dict() | issues["given_label"][ids[:3] + ids[4:6]].to_dict()
    assert review.download_decisions() == expected | {dropped_id: "drop"}
    review.press_keys("u")
    assert review.download_decisions() == {dropped_id: "drop"}


def test_marked_tiles_take_any_decision(review):
    review.open_report(*samples.make_multiclass_case()[:2])
    review.press_keys("g", "d", "Space", "Shift+ArrowRight", "d", "ArrowRight", "Space", "c", *"bird", "Enter")
    first_id, second_id, third_id = review.get_tile_ids()[:3]
    assert review.download_decisions() == {first_id: "drop", second_id: "drop", third_id: 2}


def test_bulk_action_covers_only_tiles_on_screen_and_ignores_double_press(review):
    review.open_report(*samples.make_multiclass_case()[:2])
    review.resize_window(500, 420)
    review.press_keys("g")
    boxes = [tile.bounding_box() for tile in review.page.locator("#grid button").all()]
    visible_ids = review.get_tile_ids()[: sum(box["y"] + box["height"] / 2 <= 420 for box in boxes)]
    assert 0 < len(visible_ids) < len(boxes)
    review.accept_page()
    assert set(review.download_decisions()) == set(visible_ids)

    review.press_keys("u")
    review.resize_window(900, 720)
    tile_count = len(review.get_tile_ids())
    review.page.wait_for_selector("#accept-page[aria-disabled=false]")
    review.send_keys("aa")
    assert review.get_reviewed_count() == tile_count < 30
