"""The entry points for predictions or features that the user already has."""

from collections.abc import Callable, Sequence

import pandas as pd

from cj_lightning.algorithms.confident_learning.pruning import RuleName
from cj_lightning.corrections.corrections import Corrections
from cj_lightning.corrections.files import convert_decisions
from cj_lightning.data.conversion import TensorLike
from cj_lightning.data.features import check_not_features, convert_feature_input
from cj_lightning.data.tasks import TaskName
from cj_lightning.pipeline.array_source import ArraySource
from cj_lightning.pipeline.audit import audit_pass
from cj_lightning.pipeline.features import FeatureAnalysis
from cj_lightning.pipeline.flagging import FlagPolicy
from cj_lightning.pipeline.reduction import reduce_pass
from cj_lightning.pipeline.result import AuditResult
from cj_lightning.report import NoiseReport

type Reviewed = Corrections | pd.DataFrame | Callable[[AuditResult], pd.DataFrame]


def audit(
    preds: TensorLike,
    target: TensorLike,
    ids: TensorLike | None = None,
    class_names: Sequence[str] | None = None,
    *,
    task: TaskName | None = None,
    from_logits: bool | None = None,
    ignore_index: int | None = None,
    class_dim: int | None = None,
    rule: RuleName | None = None,
    budget: int | None = None,
    min_probability: float | None = None,
    reviewed: Reviewed | None = None,
    progress: Callable[[float], None] | None = None,
) -> NoiseReport:
    """Find the wrong labels in out-of-sample predictions: tensors, arrays (memory-mapped too), DataFrames or lists.

    Args:
        preds: logits or probabilities: (N, K), (N,) for binary, (N, L) for multilabel, or with more axes
            for tokens and pixels.
        target: the given labels, as class indices, one-hot rows, or names from `class_names`.
        ids: (N,) integers or strings; by default the row indices. A repeated row counts once.
        class_names: in the order of the prediction columns.
        task, from_logits, class_dim: override what is otherwise inferred from the input.
        ignore_index: a label to skip, besides -100.
        rule: flag by one of the paper's five rules instead of by error probability.
        budget: flag this many rows, those with the highest error probability.
        min_probability: flag only rows with at least this error probability.
        reviewed: decisions, used as in `NoiseReport.with_corrections`; or rows never to flag, as a table with `id`
            and, for part of a sample, `position`; or a function of the unflagged report that returns such a table.
        progress: called with the fraction of the work that is done.

    Returns:
        The report, with its rows in the order of the input.

    Raises:
        ValueError: the input is empty, ambiguous or invalid. The message names the row or keyword, and the fix.

    >>> preds, target = [[0.9, 0.1], [0.1, 0.9]] * 50, [1, 1] + [0, 1] * 49
    >>> audit(preds, target, class_names=["cat", "dog"], budget=1).issues[["id", "given_name", "suggested_name"]]
       id given_name suggested_name
    0   0        dog            cat
    """
    policy = FlagPolicy.from_options(rule, budget, min_probability)

    def report_progress(read_count: float) -> None:
        if progress is not None:
            progress(min(read_count / (2 + (rule is not None or source.adapter.aggregates_rows)), 1.0))

    source = ArraySource(
        *(preds, target, ids, progress and report_progress),
        class_names=class_names,
        task=task,
        from_logits=from_logits,
        ignore_index=ignore_index,
        class_dim=class_dim,
    )
    if from_logits is None and source.adapter.from_logits:
        check_not_features(source.preds, source.target)
    find_reviewed_rows = _create_review_lookup(reviewed)
    result = audit_pass(reduce_pass(source), source.class_names, policy, find_reviewed_rows, source.get_input_ids())
    return NoiseReport.from_result(result)


def audit_features(
    features: TensorLike,
    target: TensorLike,
    ids: TensorLike | None = None,
    class_names: Sequence[str] | None = None,
    splits: TensorLike | None = None,
    *,
    ignore_index: int | None = None,
    rule: RuleName | None = None,
    budget: int | None = None,
    min_probability: float | None = None,
    reviewed: Reviewed | None = None,
    progress: Callable[[float], None] | None = None,
) -> NoiseReport:
    """Find wrong labels, near-duplicates and outliers in embeddings or other numeric features, without a model.

    A cross-validated probe predicts each label from the other samples, on the device of `features`.

    Args:
        features: (N, D) numbers of any dtype and scale: a tensor, an array (memory-mapped too) or a DataFrame.
        target: one label per sample, as a class index, a one-hot row or a name. Unlabeled rows are skipped.
        class_names: in the order of the class indices; by default, text labels in sorted order.
        splits: (N,) names such as "train" and "test", for the column `crosses_splits` of `report.duplicates`.
        ids, ignore_index, rule, budget, min_probability, reviewed, progress: as in `audit`.

    Returns:
        The report, with `duplicates`, `outliers` and `get_neighbors`.

    Raises:
        ValueError: the input is too small or invalid. The message names the row or column, and the fix.

    >>> import torch
    >>> target = torch.arange(200) % 2
    >>> features = torch.randn(200, 16, generator=torch.Generator().manual_seed(0)) + 3 * target[:, None]
    >>> features[198], target[7] = features[0], 0
    >>> report = audit_features(features, target)
    >>> report.issues["id"].tolist(), report.duplicates[["id", "duplicate_id"]].to_numpy().tolist()
    ([7], [[0, 198]])
    """
    policy = FlagPolicy.from_options(rule, budget, min_probability)
    data = convert_feature_input(features, target, ids, class_names, splits, ignore_index)
    analysis = FeatureAnalysis(data, progress or (lambda fraction: None))
    result = analysis.audit_labels(policy, _create_review_lookup(reviewed))
    return NoiseReport.from_result(analysis.add_findings(result))


def _create_review_lookup(reviewed: Reviewed | None) -> Callable[[AuditResult], pd.DataFrame | None]:
    if isinstance(reviewed, pd.DataFrame) and {"label", "action"} <= set(reviewed):
        reviewed = Corrections(convert_decisions(reviewed))
    if isinstance(reviewed, Corrections):
        return reviewed.reviewed
    return reviewed if callable(reviewed) else lambda result: reviewed
