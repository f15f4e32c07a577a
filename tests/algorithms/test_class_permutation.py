import numpy as np
import pytest
import torch

from cj_lightning import ConfidentJoint, audit
from cj_lightning.algorithms.class_permutation import find_permuted_classes

NAMES = ["ant", "bee", "cow", "doe"]


def make_logits(class_weights=(1, 1, 1, 1), row_count=2000):
    generator = np.random.default_rng(0)
    labels = generator.choice(len(class_weights), row_count, p=np.divide(class_weights, sum(class_weights)))
    return generator.normal(size=(row_count, len(class_weights))) + 4 * np.eye(len(class_weights))[labels], labels


@pytest.mark.parametrize("class_weights", [(1, 1, 1, 1), (10, 10, 10, 1)])
@pytest.mark.parametrize("options", [{}, {"budget": 5}, {"rule": "prune_by_class"}])
def test_swapped_classes_withhold_estimate_and_flags(class_weights, options):
    logits, labels = make_logits(class_weights)
    report = audit(logits[:, [0, 1, 3, 2]], labels, class_names=NAMES, **options)
    assert not report.informative and report.issues.empty
    assert "'cow' as 'doe'" in report.withheld_reason and "ant" not in report.withheld_reason


def test_metric_reports_inverted_binary_scores():
    logits, labels = map(torch.tensor, make_logits((3, 1)))
    metric = ConfidentJoint(2)
    metric.update(logits.flip(1), labels)
    assert "permuted" in metric.report().headline()


@pytest.mark.parametrize("noisy_classes", [[1, 0, 3, 2], [1, 2, 3, 0]])
@pytest.mark.parametrize("noise_rate", [0.45, 0.6])
def test_heavy_pair_noise_is_not_a_permutation(noisy_classes, noise_rate):
    logits, labels = make_logits()
    given = np.where(np.random.default_rng(1).random(2000) < noise_rate, np.take(noisy_classes, labels), labels)
    assert "permuted" not in audit(logits, given).headline()


def test_merged_class_constant_prediction_and_untrained_model_are_not_permutations():
    logits, labels = make_logits()
    assert audit(logits, np.minimum(labels, 2)).informative
    for scores in (np.add(logits, [20, 0, 0, 0]), logits[:, ::-1] / 50):
        assert "permuted" not in audit(scores, labels).headline()


@pytest.mark.parametrize("rows_per_class", [1, 3, 5])
def test_chance_confusions_among_many_classes_are_not_a_permutation(rows_per_class):
    generator, given = np.random.default_rng(0), np.arange(20_000).repeat(rows_per_class)
    is_wrong = generator.random(len(given)) < 0.4
    predicted = given ^ is_wrong * generator.integers(1, 4, len(given))
    assert find_permuted_classes(given, predicted, is_wrong) == {}


def test_swapped_multilabel_columns_withhold_estimate():
    generator = np.random.default_rng(0)
    targets = generator.random((1000, 4)) < [0.5, 0.3, 0.1, 0.3]
    logits = 6 * targets - 3 + generator.normal(size=targets.shape)
    assert "'bee' as 'cow', 'cow' as 'bee'." in audit(logits[:, [0, 2, 1, 3]], targets, class_names=NAMES).headline()
    logits[:, 1:3] = generator.normal(size=(1000, 2))  # two labels that the model has not learned
    assert audit(logits, targets).informative
