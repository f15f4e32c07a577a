import numpy as np

from cj_lightning import audit_features


def test_page_shows_neighbors_duplicates_and_outliers(review):
    generator, labels = np.random.default_rng(0), np.arange(200) % 2
    features = generator.standard_normal((200, 64)) + 2 * (np.arange(64) % 2 == labels[:, None])
    features[199], features[8] = features[0], generator.normal(0, 3, 64) - 3
    report = audit_features(features, labels, class_names=["cat", "<b>dog"], splits=np.arange(200) // 100)
    review.open_report(report, preview=lambda id: f"text {id}")
    review.press_keys("f")
    assert review.get_tile_ids() == [8, 0, 199] and "no class" in review.get_text("#error-probability")
    review.press_keys("a")
    neighbors = review.page.locator("#neighbors figure").all_inner_texts()
    assert neighbors[0].split("\n")[::2] == ["text 199", "Duplicate in another split · <b>dog · id 199"]
    assert [int(text.split()[-1]) for text in neighbors] == report.get_neighbors(0)["id"].tolist()[:4]
    assert review.download_decisions() == {8: "drop"}
