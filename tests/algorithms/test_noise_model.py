import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from cj_lightning import audit
from cj_lightning.algorithms.evidence.top_k import compute_evidence
from cj_lightning.algorithms.noise_model.config import DEFAULT_CONFIG, NoiseModelConfig
from cj_lightning.algorithms.noise_model.model import NoiseModel, select_default_flags
from cj_lightning.functional import find_label_issues, simulate_label_noise
from tests.reference import make_noisy_probs


def fit_and_score(probs, labels, num_groups=1):
    evidence = compute_evidence(probs, labels)
    model = NoiseModel.fit(evidence, probs.shape[1], num_groups)
    return model, *model.compute_posterior(evidence)


def make_bayes_probabilities(n, k, skill, imbalance=1):
    """Exact class probabilities of Gaussian classes, and the true classes."""
    prior = imbalance ** -torch.linspace(0, 1, k)
    true = torch.multinomial(prior, n, replacement=True)
    features = torch.randn(n, k) + skill * torch.nn.functional.one_hot(true, k)
    return (features * skill + prior.log()).softmax(1), true


@pytest.mark.parametrize("kind", ["uniform", "pair"])
@pytest.mark.parametrize(
    ("n", "k", "skill", "imbalance"),
    [(4000, 2, 2, 1), (4000, 2, 3, 100), (300, 10, 3, 1), (5000, 10, 3, 100), (5000, 100, 4, 1), (6000, 1000, 5, 1)],
)
def test_rate_is_accurate_and_f1_matches_pruning_rule(n, k, skill, imbalance, kind):
    probs, true = make_bayes_probabilities(n, k, skill, imbalance)
    labels = simulate_label_noise(true, 0.2, k, kind, seed=1)
    model, error_probability, suggested = fit_and_score(probs, labels)
    wrong = labels != true
    rate, low, high = model.estimate_noise_rate(error_probability)
    assert model.is_informative
    assert rate == pytest.approx(float(wrong.float().mean()), abs=0.03)
    assert low < wrong.float().mean() < high
    assert (
        f1_score(select_default_flags(error_probability), wrong)
        > f1_score(find_label_issues(probs, labels), wrong) - 0.005
    )
    assert (suggested == true)[wrong].float().mean() > 0.8


def test_probabilities_are_calibrated_when_the_model_is_not():
    probs, true = make_bayes_probabilities(40_000, 5, 2.5)
    labels = simulate_label_noise(true, 0.25, 5, seed=1)
    for temperature in (0.5, 3):
        _, error_probability, _ = fit_and_score((probs.log() / temperature).softmax(1), labels)
        for level in (0.3, 0.6, 0.8, 0.95):
            near = (error_probability - level).abs() < 0.05
            assert (labels != true)[near].float().mean() == pytest.approx(level, abs=0.1)


@pytest.mark.parametrize("imbalance", [1, 30])
def test_learned_pair_noise_is_flagged(imbalance):
    probs, true = make_bayes_probabilities(8000, 10, 3.5, imbalance)
    labels = simulate_label_noise(true, 0.35, 10, "pair", seed=1)
    learned = (probs.lerp(probs.roll(1, 1), 0.35).log() + 0.2 * torch.randn_like(probs)).softmax(1)
    _, error_probability, _ = fit_and_score(learned, labels)
    assert f1_score(select_default_flags(error_probability), labels != true) > 0.93


def test_model_errors_on_clean_labels_are_not_noise():
    probs, true = make_bayes_probabilities(10_000, 10, 2.7)
    _, error_probability, _ = fit_and_score(probs, true)
    assert (probs.argmax(1) != true).float().mean() > 0.12
    assert error_probability.mean() < 0.02


@pytest.mark.parametrize(("k", "skill"), [(2, 0.6), (2, 2), (4, 1), (10, 1.5), (10, 2.7), (100, 3)])
def test_interval_reaches_zero_for_clean_labels(k, skill):
    assert audit(*make_bayes_probabilities(4000, k, skill)).noise_rate_interval[0] < 0.005


def make_ambiguous_errors(n, k, skill, sharpness, floor=0.0):
    """A model's output and labels drawn from it: errors grow with ambiguity, from a uniform `floor`."""
    probs, true = make_bayes_probabilities(n, k, skill)
    label_probs = (probs.log() * sharpness).softmax(1) * (1 - floor) + floor / k
    return label_probs, torch.multinomial(label_probs, 1)[:, 0], true


@pytest.mark.parametrize("k", [2, 10])
def test_errors_on_ambiguous_samples_raise_the_rate_and_f1(k):
    probs, labels, true = make_ambiguous_errors(10_000, k, 3.5, 0.5, floor=0.03)
    evidence, wrong = compute_evidence(probs, labels), labels != true
    rate_errors, f1_scores = [], []
    for config in (DEFAULT_CONFIG, NoiseModelConfig(strength_offset=math.inf)):
        error_probability, _ = NoiseModel.fit(evidence, k, config=config).compute_posterior(evidence)
        rate_errors.append(abs(error_probability.mean() - wrong.float().mean()))
        f1_scores.append(f1_score(select_default_flags(error_probability), wrong))
    low, high = audit(probs, labels).noise_rate_interval
    assert rate_errors[0] < 0.9 * rate_errors[1]
    assert f1_scores[0] > f1_scores[1] + 0.05
    assert low < wrong.float().mean() < high


def test_class_conditional_noise_has_no_ambiguity_strength():
    probs, true = make_bayes_probabilities(10_000, 10, 3)
    model, _, _ = fit_and_score(probs, simulate_label_noise(true, 0.1, 10, seed=1))
    assert model.ambiguity.compute_strength(DEFAULT_CONFIG) == 0


def test_model_that_agrees_with_nearly_every_label_gives_a_short_list():
    probs, labels, true = make_ambiguous_errors(10_000, 10, 4.5, 0.8)
    report, wrong = audit(probs, labels), (labels != true).numpy()
    assert report.accuracy > 0.98
    assert 10 < report.num_flagged < 100
    assert wrong[report.issues["id"]].mean() > 0.3
    assert "0.0%" not in report.headline().split("(")[0]


@pytest.mark.parametrize("kind", ["uniform", "pair"])
def test_accuracy_is_measured_against_given_and_true_labels(kind):
    probs, true = make_bayes_probabilities(10_000, 10, 2.7)
    labels = simulate_label_noise(true, 0.2, 10, kind, seed=1)
    report = audit(probs, labels)
    assert report.accuracy == pytest.approx(float((probs.argmax(1) == labels).float().mean()))
    assert report.estimated_true_accuracy == pytest.approx(float((probs.argmax(1) == true).float().mean()), abs=0.02)


@pytest.mark.parametrize("k", [2, 10, 300])
@pytest.mark.parametrize("imbalance", [1, 100])
@pytest.mark.parametrize("scale", [0, 0.05, 1, 10])
def test_chance_level_model_is_not_informative(k, imbalance, scale):
    prior = imbalance ** -torch.linspace(0, 1, k)
    probs = (torch.randn(2000, k) * scale + prior.log()).softmax(1)
    model, error_probability, _ = fit_and_score(probs, torch.multinomial(prior, 2000, replacement=True))
    assert not model.is_informative
    assert not select_default_flags(error_probability).any()
    assert model.estimate_noise_rate(error_probability)[1:] == (0, 1)


def test_chance_level_group_is_not_flagged():
    probs, labels, true = make_noisy_probs(2000, 2)
    random_probs = torch.randn(2000, 2).softmax(1)
    model, error_probability, suggested = fit_and_score(
        torch.cat([probs, random_probs]), torch.cat([labels, labels + 2]), num_groups=2
    )
    good, bad = select_default_flags(error_probability).split(2000)
    assert model.is_informative
    assert f1_score(good, labels != true) > 0.98
    assert not bad.any()
    assert model.compute_short_list_threshold(error_probability, 4000) >= error_probability[2000:].max()
    assert torch.equal(suggested, torch.cat([1 - labels, 3 - labels]))


@pytest.mark.parametrize(("n", "k"), [(301, 3), (30_001, 10), (3001, 300)])
def test_row_order_does_not_matter(n, k):
    probs, labels, _ = make_noisy_probs(n, k, skill=3.5)
    order = torch.randperm(n)
    _, error_probability, suggested = fit_and_score(probs, labels)
    _, shuffled_probability, shuffled_suggested = fit_and_score(probs[order], labels[order])
    torch.testing.assert_close(shuffled_probability, error_probability[order], atol=1e-6, rtol=0)
    assert torch.equal(shuffled_suggested, suggested[order])


def test_rows_with_identical_predictions_are_sampled_fairly():
    true = torch.randint(3, (60_000,))
    labels = simulate_label_noise(true, 0.1, 3, seed=1)
    _, error_probability, _ = fit_and_score(torch.eye(3)[true], labels)
    assert torch.equal(select_default_flags(error_probability), labels != true)


def test_fit_preserves_rng_state_and_ignores_autocast():
    probs, labels, _ = make_noisy_probs(500, 6)
    state, evidence = torch.get_rng_state(), compute_evidence(probs, labels)
    with torch.autocast("cpu"):
        model = NoiseModel.fit(evidence, 6)
    assert torch.equal(model.compute_posterior(evidence)[0], fit_and_score(probs, labels)[1])
    assert torch.equal(state, torch.get_rng_state())


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    n=st.sampled_from([0, 1, 2, 7, 60, 900]),
    k=st.sampled_from([2, 3, 4, 5, 12, 260]),
    skill=st.sampled_from([-5, 0, 2, 8]),
    scale=st.sampled_from([0, 1e-4, 1, 30, 1e4]),
    noise=st.sampled_from([0, 0.03, 0.5, 1]),
    imbalance=st.sampled_from([1, 100, 1e9]),
    seed=st.integers(0, 99),
)
def test_any_input_gives_probabilities_and_another_class(n, k, skill, scale, noise, imbalance, seed):
    torch.manual_seed(seed)
    true = torch.multinomial(imbalance ** -torch.linspace(0, 1, k), n + 1, replacement=True)[:n]
    probs = ((torch.randn(n, k) + skill * torch.eye(k)[true]) * scale).softmax(1)
    labels = torch.where(torch.rand(n) < noise, (true + 1) % k, true)
    model, error_probability, suggested = fit_and_score(probs, labels)
    assert ((error_probability >= 0) & (error_probability <= 1)).all()
    assert ((suggested != labels) & (suggested >= 0) & (suggested < k)).all()
    rate, low, high = model.estimate_noise_rate(error_probability)
    assert 0 <= low <= rate <= high <= 1


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.floats(0, 1, width=32, allow_subnormal=False), min_size=1, max_size=60))
def test_default_flags_have_the_best_expected_f1(values):
    error_probability = torch.tensor(values)
    flags, ranked = (
        select_default_flags(error_probability),
        error_probability[error_probability > 0.2].sort(descending=True).values,
    )
    options = 2 * ranked.cumsum(0) / (torch.arange(1, len(ranked) + 1) + error_probability.sum())
    assert not flags[error_probability <= 0.2].any()
    if len(ranked):
        assert 2 * error_probability[flags].sum() / (flags.sum() + error_probability.sum()) > options.max() - 1e-3
