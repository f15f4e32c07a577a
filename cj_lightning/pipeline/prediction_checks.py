"""Withholds the estimate when the form of the predictions, and not label noise, explains their disagreement."""

from cj_lightning.algorithms.class_permutation import find_permuted_classes, find_permuted_labels
from cj_lightning.pipeline.result import AuditResult
from cj_lightning.pipeline.scan import IndexedEvidence

_MIN_CONFIDENT_ODDS = 2  # of the predicted class to the given class
_LISTED_PAIR_COUNT = 3


def check_predictions(result: AuditResult, rows: IndexedEvidence) -> AuditResult:
    """Return `result`, without its estimate if `rows` are hard predictions or show a permutation of the classes."""
    reason = _describe_hard_predictions(result, rows) or _describe_permutation(result, rows)
    return result if reason is None else result.withhold_estimate(reason)


def _describe_hard_predictions(result: AuditResult, rows: IndexedEvidence) -> str | None:
    """Thresholded sigmoid scores would make every mistake of the model a certain label error."""
    probability = rows.evidence.label_probability
    if not result.adapter.is_sigmoid or result.adapter.from_logits or probability.frac().any() or probability.all():
        return None
    return "hard predictions: every score is 0 or 1, like a predicted class. Pass probabilities or logits"


def _describe_permutation(result: AuditResult, rows: IndexedEvidence) -> str | None:
    evidence = rows.evidence
    given, is_misclassified = evidence.given_class.numpy(), evidence.is_ranked_below().numpy()
    if result.adapter.num_groups > 1:
        pairs = find_permuted_labels(rows.ids, given, (given % 2 == 1) != is_misclassified)
    else:
        predicted = given + is_misclassified * (evidence.alternative_classes[:, 0].numpy() - given)
        is_confident = evidence.alternative_probabilities[:, 0] > _MIN_CONFIDENT_ODDS * evidence.label_probability
        pairs = find_permuted_classes(given, predicted, is_confident.numpy())
    if not pairs:
        return None
    names = result.class_names
    listed_pairs = list(pairs.items())[:_LISTED_PAIR_COUNT]
    examples = ", ".join(f"{names[source]!r} as {names[target]!r}" for source, target in listed_pairs)
    return (
        f"classes are permuted: the model predicts {examples}{', ...' if len(pairs) > _LISTED_PAIR_COUNT else ''}. "
        "Put the score columns and the class names in the order in which the labels number the classes"
    )
