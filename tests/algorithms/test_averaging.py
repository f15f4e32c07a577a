import io

import pytest
import torch
from sklearn.metrics import f1_score

from cj_lightning.algorithms.evidence.averaging import EvidenceAverager
from cj_lightning.algorithms.evidence.top_k import compute_evidence
from cj_lightning.algorithms.noise_model.model import NoiseModel, select_default_flags
from cj_lightning.functional import simulate_label_noise

N, K = 2000, 6
ALL = torch.arange(N)
TRUE = ALL % K
GIVEN = simulate_label_noise(TRUE, 0.2, K)
WRONG = GIVEN != TRUE


def make_evidence(skill, memorization=0.0, labels=GIVEN, merged=False):
    """Logits that favor the true class by `skill`, and the given label in proportion to `memorization`."""
    one_hot = torch.eye(K)
    logits = torch.randn(N, K) + skill * one_hot[TRUE] + memorization * 2 * torch.rand(N, 1).add(0.5) * one_hot[labels]
    if merged:
        logits[:, 1] = logits[:, :2].amax(1) - 0.3
        logits[:, 0] = logits[:, 1] + 0.3
    return compute_evidence(logits.softmax(1), labels)


def average_passes(passes, in_sample):
    history = EvidenceAverager(K, in_sample=in_sample)
    for evidence in passes:
        history.update(ALL, evidence)
    return history


def compute_error_probability(evidence):
    return NoiseModel.fit(evidence, K).compute_posterior(evidence)[0]


def compute_f1(evidence):
    return f1_score(select_default_flags(compute_error_probability(evidence)), WRONG)


def assert_same(first, second):
    assert all(map(torch.equal, first, second, strict=True))


@pytest.mark.parametrize("in_sample", [False, True])
def test_single_pass_is_unchanged(in_sample):
    evidence = make_evidence(3)
    history = average_passes([evidence], in_sample)
    assert_same(history.get_evidence(), evidence)
    assert (history.counted_passes, history.first_memorized_pass) == ([0], None)


@pytest.mark.parametrize("in_sample", [False, True])
def test_average_has_higher_f1_than_each_pass(in_sample):
    passes = [make_evidence(2.5) for _ in range(5)]
    assert compute_f1(average_passes(passes, in_sample).get_evidence()) > max(map(compute_f1, passes)) + 0.05


@pytest.mark.parametrize("in_sample", [False, True])
def test_uninformative_passes_are_not_counted(in_sample):
    history = average_passes([make_evidence(0), make_evidence(0), make_evidence(4), make_evidence(4)], in_sample)
    assert history.counted_passes == [2, 3]


def test_memorized_passes_are_rejected():
    history = average_passes([make_evidence(skill) for skill in (2, 3, 3.5)], in_sample=True)
    early = history.get_evidence()
    for memorization in (0.8, 1.2, 2, 3, 6, 20):
        history.update(ALL, last := make_evidence(3.5, memorization))
    assert_same(history.get_evidence(), early)
    assert (history.counted_passes, history.first_memorized_pass) == ([0, 1, 2], 3)
    assert compute_error_probability(early).mean() == pytest.approx(0.2, abs=0.02)
    assert compute_f1(early) > 0.95
    assert compute_f1(last) < 0.05


def test_slowly_learned_clean_labels_are_not_memorized():
    passes = [
        compute_evidence((0.2 * torch.randn(N, K) + skill * torch.eye(K)[TRUE]).softmax(1), TRUE)
        for skill in (0.3, 0.4, 0.6, 1, 2)
    ]
    assert average_passes(passes, in_sample=True).counted_passes[-1] == 4


def test_slow_memorization_is_rejected():
    """No pass loses a tenth of its predecessor's contradictions."""
    history = average_passes([make_evidence(4, 0.05 * max(epoch - 3, 0)) for epoch in range(16)], in_sample=True)
    assert 3 <= history.counted_passes[-1] < 8
    assert history.first_memorized_pass == history.counted_passes[-1] + 1


@pytest.mark.parametrize(
    ("memorizations", "is_withheld"), [((0, 0, 3), False), ((20,), True), ((6,), True), ((1, 2), True)]
)
def test_trained_model_counts_unless_it_starts_memorized(memorizations, is_withheld):
    history = EvidenceAverager(K, in_sample=True)
    for memorization in memorizations:
        history.update(ALL, make_evidence(4, memorization), is_early=ALL < 128)
    assert (history.counted_passes, history.first_memorized_pass) == (([], 0) if is_withheld else ([0, 1], None))


def test_mixed_rows_have_less_weight():
    history, first, second = EvidenceAverager(K, in_sample=True), make_evidence(4), make_evidence(4)
    is_mixed = ALL % 2 == 0
    history.update(ALL, first, row_weights=(~is_mixed).float())
    history.update(ALL, second, row_weights=is_mixed.float())
    expected = second.label_probability.where(is_mixed, first.label_probability)
    torch.testing.assert_close(history.get_evidence().label_probability, expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("rate", [0.0, 0.05])
def test_passes_with_merged_classes_are_superseded(rate):
    labels = simulate_label_noise(TRUE, rate, K)
    passes = [make_evidence(4, labels=labels, merged=epoch < 2) for epoch in range(8)]
    history = average_passes(passes, in_sample=True)
    assert compute_error_probability(passes[0]).mean() > rate + 0.1
    assert compute_error_probability(history.get_evidence()).mean() == pytest.approx(rate, abs=0.02)


def test_held_out_split_rejects_worse_and_accepts_better_passes():
    history = average_passes([make_evidence(5), make_evidence(5)], in_sample=False)
    good = history.get_evidence()
    history.update(ALL, make_evidence(-3))
    assert history.first_memorized_pass is None
    history.update(ALL, make_evidence(-3))
    assert_same(history.get_evidence(), good)
    assert history.first_memorized_pass == 2
    history.update(ALL, make_evidence(7))
    assert history.first_memorized_pass is None
    assert 4 in history.counted_passes


@pytest.mark.parametrize("in_sample", [False, True])
def test_passes_may_be_shuffled_partial_or_empty(in_sample):
    passes = [make_evidence(3) for _ in range(3)]
    history = EvidenceAverager(K, in_sample=in_sample)
    for evidence in passes:
        order = torch.randperm(N)
        history.update(order, evidence.select(order))
    torch.testing.assert_close(history.get_evidence(), average_passes(passes, in_sample).get_evidence())
    before, half = history.get_evidence(), slice(N // 2, N)
    history.update(ALL[:0], passes[0].select(ALL[:0]))
    history.update(ALL[: N // 2], make_evidence(4).select(ALL[: N // 2]))
    assert_same(history.get_evidence().select(half), before.select(half))
    assert not torch.equal(history.get_evidence().label_probability, before.label_probability)
    assert history.pass_count == 5
    assert 3 not in history.counted_passes


@pytest.mark.parametrize("in_sample", [False, True])
def test_new_and_relabeled_rows_are_reset(in_sample):
    history = EvidenceAverager(K, in_sample=in_sample)
    history.update(ALL[:-10], make_evidence(3).select(ALL[:-10]))
    labels = torch.cat([(GIVEN[:10] + 1) % K, GIVEN[10:]])
    history.update(ALL, latest := make_evidence(3, labels=labels))
    fresh = torch.cat([ALL[:10], ALL[-10:]])
    assert_same(history.get_evidence().select(fresh), latest.select(fresh))
    assert not history.compute_variability()[fresh].any()


def test_variability_is_standard_deviation_over_all_passes():
    passes = [make_evidence(3, memorization) for memorization in (0, 0, 2, 9)]
    expected = torch.stack([evidence.label_probability for evidence in passes]).std(0, correction=0)
    torch.testing.assert_close(average_passes(passes, in_sample=True).compute_variability(), expected)


@pytest.mark.parametrize("in_sample", [False, True])
@pytest.mark.parametrize("stop", [1, 3, 4])
def test_restored_state_gives_identical_result(in_sample, stop):
    passes = [make_evidence(2), make_evidence(3), make_evidence(3, 1), make_evidence(3, 3), make_evidence(4)]
    with torch.inference_mode():
        torch.save(average_passes(passes[:stop], in_sample).state_dict(), file := io.BytesIO())
    resumed, uninterrupted = EvidenceAverager(K, in_sample=in_sample), average_passes(passes, in_sample)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for evidence in passes[stop:]:
        resumed.update(ALL, evidence)
    assert_same(resumed.get_evidence(), uninterrupted.get_evidence())
    assert (resumed.counted_passes, resumed.first_memorized_pass) == (
        uninterrupted.counted_passes,
        uninterrupted.first_memorized_pass,
    )


def test_state_size_is_independent_of_class_count():
    history = EvidenceAverager(20_000)
    history.update(ALL[:50], compute_evidence(torch.randn(50, 20_000).softmax(1), ALL[:50]))
    assert sum(column.nbytes for column in history.state_dict()["columns"].values()) == 60 * 50
