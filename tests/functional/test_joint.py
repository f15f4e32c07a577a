"""The confident joint: cases with known answers, and the plain reference on random input."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cj_lightning import functional as F
from tests.reference import compute_reference_counts, make_noisy_logits, make_noisy_probs


def counts(*args, **kwargs):
    return F.confident_joint(*args, calibrate=False, **kwargs)


def test_calibration_of_the_labelnoise_example():
    raw = [[106, 5, 4, 7], [9, 77, 6, 3], [5, 5, 58, 3], [4, 7, 3, 32]]
    calibrated = F.calibrate_joint(raw, [196, 143, 101, 60])
    assert calibrated[0].tolist() == pytest.approx([170.295082, 8.032787, 6.426230, 11.245902], abs=1e-6)
    assert calibrated[3].tolist() == pytest.approx([5.217391, 9.130435, 3.913043, 41.739130], abs=1e-6)


def test_most_probable_confident_class_is_counted():
    assert counts([[0.45, 0.30, 0.25]], [0], thresholds=[0.8, 0.2, 0.2])[0].tolist() == [0, 1, 0]


def test_lowest_index_breaks_tie():
    assert counts([[0.2, 0.4, 0.4]], [2], thresholds=[0.3, 0.3, 0.3])[2].tolist() == [0, 1, 0]


def test_zero_probability_is_not_confident():
    assert counts([[0.0, 1.0]], [0], thresholds=[0.0, np.inf]).sum() == 0


def test_class_without_samples_has_empty_row_and_column():
    probs = [[0.5, 0.1, 0.4], [0.1, 0.1, 0.8], [0.1, 0.8, 0.1], [0.1, 0.7, 0.2]]
    calibrated = F.confident_joint(probs, [0, 0, 1, 1])
    assert calibrated.tolist() == [[2, 0, 0], [0, 2, 0], [0, 0, 0]]
    assert F.class_thresholds(probs, [0, 0, 1, 1]).tolist() == pytest.approx([0.3, 0.75, np.inf])
    assert F.noise_matrix(calibrated).tolist() == F.inverse_noise_matrix(calibrated).tolist() == np.eye(3).tolist()


def test_row_without_counts_calibrates_to_diagonal():
    joint = F.confident_joint([[0.6, 0.4], [0.5, 0.5], [0.1, 0.9]], [0, 0, 1], thresholds=[0.99, 0.8])
    assert joint.tolist() == [[2, 0], [0, 1]]


def test_one_sample():
    assert counts([[0.3, 0.7]], [0]).tolist() == [[1, 0], [0, 0]]
    assert F.find_label_issues([[0.3, 0.7]], [0]).tolist() == [False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_identical_probabilities_reach_threshold(dtype):
    probs = torch.tensor([[0.9, 0.1]], dtype=dtype).repeat(1_000_000, 1)
    assert counts(probs, torch.zeros(1_000_000, dtype=torch.long))[0, 0] == 1_000_000


@pytest.mark.parametrize("label_type", [np.uint8, np.uint16, np.int32, np.float32, ">i4"])
def test_published_dtypes_are_accepted(label_type):
    probs, labels, _ = make_noisy_probs(300, 5)
    half = probs.half().numpy()
    assert torch.equal(counts(half, labels.numpy().astype(label_type)), compute_reference_counts(half, labels))
    assert counts([[1.00001, 0.0], [0.0, 1.0]], [0, 1]).tolist() == [[1, 0], [0, 1]]


def test_labels_as_names():
    probs = [[0.9, 0.1], [0.2, 0.8]]
    assert counts(probs, ["cat", "dog"], class_names=["cat", "dog"]).tolist() == [[1, 0], [0, 1]]
    with pytest.raises(ValueError, match="'dgo' in row 1"):
        counts(probs, ["cat", "dgo"], class_names=["cat", "dog"])
    with pytest.raises(ValueError, match="class_names"):
        counts(probs, ["cat", "dog"])


@pytest.mark.parametrize("function", [F.confident_joint, F.class_thresholds, F.find_label_issues, F.label_quality])
@pytest.mark.parametrize("make", [make_noisy_probs, make_noisy_logits])
def test_nan_row_raises_with_index(function, make):
    preds, labels, _ = make(5000, 4)
    preds[4211, 2] = torch.nan
    with pytest.raises(ValueError, match=r"row 4211: .*NaN"):
        function(preds, labels)


@pytest.mark.parametrize(
    ("preds", "target", "options", "message"),
    [
        ([[0.5, 0.5], [0.5, 0.5]], [0, 2], {}, "row 1: its label is 2"),
        ([[0.5, 0.5], [0.5, 0.5]], [0, 0.5], {}, "its label is 0.5"),
        ([[0.5, 0.5], [0.5, 0.5]], [0, 1, 1], {}, r"\(2, 2\) do not fit targets of shape \(3,\)"),
        ([[0.9, 0.8], [0.1, 0.2]], [0, 1], {}, "from_logits=True"),
        ([[2.0, -1.0]], [0], {"from_logits": False}, "from_logits=True"),
        ([0, 2, 1], [0, 1, 1], {}, "not class numbers"),
        ([], [], {}, "no predictions"),
        ([[0.5, 0.5]], [0], {"thresholds": [0.5]}, "2 values"),
        ([[0.5, 0.5]], [0], {"thresholds": [0.5, np.nan]}, "got nan"),
        ([[0.5, 0.5]], [0], {"class_names": ["a", "b", "c"]}, "3 names"),
        (torch.zeros(1, 1).expand(1, 1_000_001), [0], {}, "1,000,000"),
    ],
)
def test_invalid_input_raises_with_value(preds, target, options, message):
    with pytest.raises(ValueError, match=message):
        F.confident_joint(preds, target, **options)


def test_logits_are_inferred_from_one_value_outside_unit_range():
    logits = torch.rand(3000, 3)
    logits[1777] = torch.tensor([4.0, 0.0, -1.0])
    labels = torch.randint(3, (3000,))
    assert torch.equal(counts(logits, labels), compute_reference_counts(logits.softmax(1), labels))


def test_ignored_rows_are_not_validated():
    probs, labels, _ = make_noisy_probs(200, 3)
    labels[:120:2], labels[1:120:2], probs[:120] = 7, -100, torch.nan
    assert torch.equal(counts(probs, labels, ignore_index=7), compute_reference_counts(probs[120:], labels[120:]))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.integers(1, 300),
    st.sampled_from([2, 3, 10, 40]),
    st.integers(0, 999),
    st.sampled_from([0, 1, 5]),
    st.booleans(),
)
def test_counts_equal_the_reference_in_any_order(n, k, seed, skill, coarse):
    logits, labels, _ = make_noisy_logits(n, k, seed=seed, skill=skill)
    probs = (logits.round() if coarse else logits).softmax(1)  # rounded logits make many ties
    order = torch.randperm(n)
    assert torch.equal(counts(probs[order], labels[order]), compute_reference_counts(probs, labels))
    assert torch.allclose(F.confident_joint(probs, labels).sum(1), torch.bincount(labels, minlength=k).double())


@pytest.mark.parametrize(("n", "k"), [(150_000, 3), (3000, 1000)])
def test_counts_equal_the_reference_across_chunks(n, k):
    probs, labels, _ = make_noisy_probs(n, k)
    expected = compute_reference_counts(probs, labels)
    assert torch.equal(counts(probs, labels), expected)
    assert torch.equal(counts(probs, labels, thresholds=F.class_thresholds(probs, labels)), expected)


def test_distributions():
    calibrated = torch.tensor([[6.0, 2.0], [0.0, 2.0]], dtype=torch.float64)
    assert F.normalized_joint(calibrated).tolist() == [[0.6, 0.2], [0.0, 0.2]]
    assert [prior.tolist() for prior in F.priors(calibrated)] == [[0.8, 0.2], [0.6, 0.4]]
    assert F.noise_matrix(calibrated).tolist() == [[1.0, 0.5], [0.0, 0.5]]
    assert F.inverse_noise_matrix(calibrated).tolist() == [[0.75, 0.25], [0.0, 1.0]]


def test_simulated_noise():
    true = torch.arange(30_000) % 3
    state = torch.get_rng_state()
    uniform, pair = F.simulate_label_noise(true, 0.3), F.simulate_label_noise(true, 0.3, kind="pair")
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(uniform, F.simulate_label_noise(true, 0.3))
    assert (torch.bincount((uniform - true) % 3) / 30_000).tolist() == pytest.approx([0.7, 0.15, 0.15], abs=0.01)
    assert (torch.bincount((pair - true) % 3) / 30_000).tolist() == pytest.approx([0.7, 0.3], abs=0.01)
    matrix = torch.tensor([[0.9, 0.0, 0.5], [0.1, 1.0, 0.0], [0.0, 0.0, 0.5]])
    drawn = torch.bincount(F.simulate_label_noise(true, noise_matrix=matrix) * 3 + true, minlength=9) / 10_000
    assert torch.allclose(drawn.view(3, 3), matrix, atol=0.02)


@pytest.mark.parametrize("width", [1, 3, 21])
def test_identical_logits_reach_threshold_at_any_index(width):
    for row in torch.randn(40, width):
        logits, labels = row.repeat(101, 1), torch.zeros(101, dtype=torch.long)
        assert F.confident_joint(logits, labels, calibrate=False, from_logits=True)[0, 0] == 101
