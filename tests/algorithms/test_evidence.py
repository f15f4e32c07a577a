import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cj_lightning.algorithms.evidence.blending import blend_evidence
from cj_lightning.algorithms.evidence.top_k import ALTERNATIVE_COUNT, compute_evidence
from tests.reference import make_noisy_probs

WIDTHS = [2, 3, 5, 10, 31, 32, 256, 257, 1000, 1024, 5001]


def make_random_rows(n, k, scale, seed):
    generator = torch.Generator().manual_seed(seed)
    probs = (torch.randn(n, k, generator=generator) * scale).softmax(1)
    return probs, torch.randint(k, (n,), generator=generator)


@settings(max_examples=80, deadline=None, derandomize=True)
@given(st.sampled_from([0, 1, 70]), st.sampled_from(WIDTHS), st.sampled_from([0, 1, 40, 1e4]), st.integers(0, 99))
def test_evidence_matches_topk(n, k, scale, seed):
    probs, labels = make_random_rows(n, k, scale, seed)
    evidence = compute_evidence(probs, labels)
    others = probs.scatter(1, labels[:, None], -1.0)
    close = {"rtol": 1e-4, "atol": 1e-38}
    torch.testing.assert_close(
        evidence.alternative_probabilities, others.topk(min(k - 1, ALTERNATIVE_COUNT)).values, **close
    )
    torch.testing.assert_close(
        evidence.residual_probability, others.scatter(1, evidence.alternative_classes, 0.0).relu().sum(1), **close
    )
    assert torch.equal(evidence.label_probability, probs[torch.arange(n), labels])
    assert torch.equal(evidence.alternative_probabilities, probs.gather(1, evidence.alternative_classes))
    assert (torch.cat([evidence.alternative_classes, labels[:, None]], 1).sort().values.diff() > 0).all()


@pytest.mark.parametrize("k", [2, 10, 23, 100, 1000])
def test_evidence_is_independent_of_batching(k):
    probs, labels = make_random_rows(1500, k, 2, 0)
    original = probs.clone()
    batches = [compute_evidence(*batch) for batch in zip(probs.split(37), labels.split(37), strict=True)]
    for unbatched, *parts in zip(compute_evidence(probs, labels), *batches, strict=True):
        assert torch.equal(unbatched, torch.cat(parts))
    assert torch.equal(probs, original)


def test_alternatives_are_class_codes_of_label_group():
    evidence = compute_evidence(torch.tensor([[0.2, 0.8], [0.6, 0.4]]), torch.tensor([0, 5]))
    assert evidence.alternative_classes.tolist() == [[1], [4]]
    assert evidence.label_probability.tolist() == pytest.approx([0.2, 0.4])


def test_label_is_not_an_alternative_beside_negative_zeros():
    assert compute_evidence(torch.tensor([[1.0, -0.0, -0.0]]), torch.tensor([0])).alternative_classes.tolist() == [
        [1, 2]
    ]


@pytest.mark.parametrize("k", [2, 3, 4])
def test_blending_is_exact_for_few_classes(k):
    (old, labels), (new, _) = make_random_rows(200, k, 2, 0), make_random_rows(200, k, 2, 1)
    weights = torch.rand(200)
    blended = blend_evidence(compute_evidence(old, labels), compute_evidence(new, labels), weights, k)
    for actual, exact in zip(blended, compute_evidence(old.lerp(new, weights[:, None]), labels), strict=True):
        torch.testing.assert_close(actual, exact)


@pytest.mark.parametrize("k", [5, 10, 300])
def test_blending_many_classes_approximates_mean(k):
    old, labels, _ = make_noisy_probs(500, k, skill=7)
    new = (old.log() + torch.randn_like(old)).softmax(1)
    blended = blend_evidence(compute_evidence(old, labels), compute_evidence(new, labels), torch.full((500,), 0.3), k)
    exact = compute_evidence(old.lerp(new, 0.3), labels)
    assert (blended.label_probability - exact.label_probability).abs().mean() < 0.002
    assert (blended.alternative_probabilities - exact.alternative_probabilities).abs().mean() < 0.005
    assert (torch.cat([blended.alternative_classes, labels[:, None]], 1).sort().values.diff() > 0).all()
    total = blended.label_probability + blended.alternative_probabilities.sum(1) + blended.residual_probability
    torch.testing.assert_close(total, torch.ones(500), atol=0.02, rtol=0)
