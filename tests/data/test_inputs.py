"""DataFrames, lists and class codes as the input of `audit` and the metric."""

import numpy as np
import pandas as pd
import pytest
import torch

from cj_lightning import ConfidentJoint, MultilabelConfidentJoint, audit
from tests.review import samples

PROBS, GIVEN, _ = samples.make_predictions(480, 12)
LOGITS = np.log(PROBS) + 9
NAMES = np.array(list("abcdefghijkl"))
COUNTS = audit(PROBS, GIVEN).counts


@pytest.mark.parametrize("template", ["{}", "prob_{}", "class {}"])
def test_columns_in_text_order(template):
    table = pd.DataFrame(PROBS).rename(columns=template.format).sort_index(axis=1)
    assert torch.equal(audit(table, GIVEN).counts, COUNTS)
    metric = ConfidentJoint(12, calibrate=False)
    for rows in (slice(5), slice(5, None)):
        metric.update(table[rows], GIVEN[rows])
    assert torch.equal(metric.compute(), COUNTS)


@pytest.mark.parametrize("scores", [PROBS, LOGITS])
@pytest.mark.parametrize("prefix", ["", "logit_"])
@pytest.mark.parametrize("target", [GIVEN, NAMES[GIVEN], np.eye(12)[GIVEN]], ids=["indices", "names", "one-hot"])
def test_index_label_and_summary_columns_are_not_classes(scores, prefix, target):
    table = pd.DataFrame(scores, columns=NAMES).assign(max=scores.max(1)).add_prefix(prefix)
    table = table.assign(pred_label=scores.argmax(1), label=NAMES[GIVEN]).reset_index(names="Unnamed: 0")
    report = audit(table, target)
    assert report.class_names == NAMES.tolist() and torch.equal(report.counts, COUNTS)


def test_prefixed_columns_are_matched_to_class_names():
    table = pd.DataFrame(PROBS, columns=NAMES).add_prefix("prob_").iloc[:, ::-1]
    assert torch.equal(audit(table, GIVEN, class_names=NAMES).counts, COUNTS)


def test_predicted_classes_give_no_estimate():
    predicted = PROBS.argmax(1) % 2
    for dtype in (bool, int, float):
        assert audit(predicted.astype(dtype), GIVEN % 2).withheld_reason.startswith("hard predictions")
    with pytest.raises(ValueError, match="not a score per class"):
        audit(pd.DataFrame({"pred": predicted, "confidence": PROBS.max(1)}), GIVEN % 2)


@pytest.mark.parametrize("codes", [np.arange(1, 13), np.arange(12) * 5 - 10, np.arange(12)[::-1]])
def test_class_codes(codes):
    assert torch.equal(audit(PROBS, codes[GIVEN], class_names=codes).counts, COUNTS)
    assert audit(pd.DataFrame(PROBS, columns=codes), torch.tensor(codes[GIVEN])).num_flagged == 60
    assert torch.equal(audit(PROBS, GIVEN, class_names=codes.astype(str)).counts, COUNTS)  # names of indices


def test_ignored_and_unknown_class_codes():
    codes, labels = list(range(1, 13)), np.append(GIVEN[:-1] + 1, 0)
    assert audit(PROBS, labels, class_names=codes, ignore_index=0).num_samples == 479
    with pytest.raises(ValueError, match="The label 0 in row 479 is not among class_names"):
        audit(PROBS, labels, class_names=codes)
    with pytest.raises(ValueError, match=r"pass class_names=\[1, 2, 3, .*, 12\]"):
        audit(PROBS, GIVEN + 1)


@pytest.mark.parametrize("dtype", [float, "Int64", object, "str", "category"])
@pytest.mark.parametrize("convert", [pd.Series, list])
def test_missing_labels_are_skipped(dtype, convert):
    labels = pd.Series(NAMES[GIVEN] if dtype in ("str", "category") else GIVEN, dtype=dtype)
    report = audit(PROBS, convert(labels.mask(labels.index % 16 == 0)), class_names=NAMES)
    assert report.num_samples == 450 and sorted(report.issues["id"]) == list(range(8, 480, 16))


@pytest.mark.parametrize(
    "convert",
    [
        lambda targets: [np.flatnonzero(row).tolist() for row in targets],
        lambda targets: [torch.tensor(row).nonzero()[:, 0] for row in targets],
        lambda targets: pd.Series([set(NAMES[:3][row]) for row in targets]),
        lambda targets: pd.Series(list(targets)),
        lambda targets: pd.DataFrame(targets, columns=NAMES[:3]).add_prefix("label_").iloc[:, ::-1],
    ],
    ids=["indices", "tensors", "name sets", "multi-hot cells", "reordered columns"],
)
def test_multilabel_targets(convert):
    data = samples.make_predictions(600, class_count=2)
    probs, targets = data.probs[:, 1].reshape(200, 3), data.given_labels.reshape(200, 3) == 1
    expected = audit(probs, targets).counts
    assert torch.equal(audit(pd.DataFrame(probs, columns=NAMES[:3]), convert(targets)).counts, expected)
    metric = MultilabelConfidentJoint(3, calibrate=False, class_names=NAMES[:3])
    assert torch.equal(metric(pd.Series(list(probs)), convert(targets)), expected)


@pytest.mark.parametrize(
    ("target", "message"),
    [([[0], [3]], r"Row 1 of target is \[3\]"), ([[1, 0, 1], [0, 1]], "Row 0"), ([["a", "b"], ["x"]], "'x' in row 1")],
)
def test_invalid_label_list_raises_with_row(target, message):
    with pytest.raises(ValueError, match=message):
        audit(np.full((2, 3), 0.5), target, class_names=NAMES[:3], task="multilabel")
