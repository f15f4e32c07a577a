"""The five rules and the scores, beside cleanlab and a plain loop."""

import numpy as np
import pytest
import torch
from cleanlab import count, filter, rank
from hypothesis import given, settings
from hypothesis import strategies as st

from cj_lightning import functional as F
from cj_lightning.algorithms.confident_learning.pruning import PruningRule, compute_cell_quotas
from cj_lightning.pipeline.array_source import ArraySource
from cj_lightning.pipeline.reduction import reduce_pass
from tests.reference import make_noisy_logits, make_noisy_probs

RULES = ["prune_by_noise_rate", "prune_by_class", "both", "confident_learning", "predicted_neq_given"]


@pytest.fixture(scope="module")
def data():
    probs, labels, _ = make_noisy_probs(4000, 6, skill=3.0)
    return probs.double().numpy(), labels.numpy()


def test_counts_equal_cleanlabs_where_no_two_classes_are_confident(data):
    probs, labels = data
    assert F.class_thresholds(probs, labels).min() > 0.5
    assert np.array_equal(
        F.confident_joint(probs, labels, calibrate=False),
        count.compute_confident_joint(labels, probs, calibrate=False),
    )
    assert np.abs(F.confident_joint(probs, labels).numpy() - count.compute_confident_joint(labels, probs)).max() < 1


@pytest.mark.parametrize("rule", RULES)
def test_rules_equal_cleanlabs(data, rule):
    probs, labels = data
    expected = filter.find_label_issues(labels, probs, filter_by=rule, n_jobs=1)
    assert expected.sum() > 300
    assert np.array_equal(F.find_label_issues(probs, labels, rule=rule), expected)


def test_fraction_matches_cleanlab_up_to_rounding(data):
    probs, labels = data
    expected = filter.find_label_issues(labels, probs, frac_noise=0.5, n_jobs=1)
    assert (F.find_label_issues(probs, labels, fraction=0.5).numpy() != expected).sum() <= 6 * 5  # one a cell


@pytest.mark.parametrize("method", ["self_confidence", "normalized_margin", "confidence_weighted_entropy"])
def test_scores_equal_cleanlabs(data, method):
    probs, labels = data
    assert np.allclose(
        F.label_quality(probs, labels, method=method),
        rank.get_label_quality_scores(labels, probs, method=method),
    )


@pytest.mark.parametrize("rule", RULES[:3])
def test_min_per_class(rule):
    probs, labels, _ = make_noisy_probs(200, 4, noise=0.6)
    flags = F.find_label_issues(probs, labels, rule=rule, min_per_class=40)
    sizes, kept = torch.bincount(labels), torch.bincount(labels[~flags])
    assert flags.any()
    assert (kept >= sizes.clamp(max=40)).all()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.integers(1, 1500),
    st.sampled_from([2, 5, 40]),
    st.integers(0, 99),
    st.sampled_from([0, 2, 6]),
    st.booleans(),
)
def test_prune_by_noise_rate_matches_reference_loop(n, k, seed, skill, coarse):
    logits, labels, _ = make_noisy_logits(n, k, seed=seed, skill=skill)
    probs = (logits.round() if coarse else logits).softmax(1)
    joint = reduce_pass(ArraySource(probs, labels)).count_joint()
    expected = torch.zeros(n, dtype=torch.bool)
    for i, j, quota in zip(joint.given, joint.true, compute_cell_quotas(joint, PruningRule()), strict=True):
        rows = (labels == i).nonzero()[:, 0]
        expected[rows[(probs[rows, i] - probs[rows, j]).argsort(stable=True)[:quota]]] = True
    expected &= probs.amax(1) > probs[torch.arange(n), labels]
    assert torch.equal(F.find_label_issues(probs, labels), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rule": "prune"}, "'prune'"),
        ({"fraction": 2}, "got 2"),
        ({"rule": RULES[3], "fraction": 0.5}, "pruning rules"),
    ],
)
def test_invalid_options_raise_with_value(data, options, message):
    with pytest.raises(ValueError, match=message):
        F.find_label_issues(*data, **options)
