"""Per-label scores and the paper's flagging rules."""

import math
from typing import Unpack

import torch
from torch import Tensor

from cj_lightning.algorithms.confident_learning.pruning import PruningRule, PruningSelector, RuleName
from cj_lightning.algorithms.confident_learning.quality_scores import QUALITY_FUNCTIONS, QualityMethod
from cj_lightning.data.conversion import TensorLike
from cj_lightning.pipeline.array_source import ArraySource, InputKwargs
from cj_lightning.pipeline.reduction import reduce_pass
from cj_lightning.utilities.validation import check_choice


def label_quality(
    preds: TensorLike, target: TensorLike, *, method: QualityMethod = "normalized_margin", **kwargs: Unpack[InputKwargs]
) -> Tensor:
    """Score each label by how well the prediction supports it.

    Args:
        preds, target, kwargs: as for `audit`.
        method: "normalized_margin", "self_confidence" or "confidence_weighted_entropy".

    Returns:
        Scores in [0, 1] in the shape of the integer labels; lower is more suspect. Ignored labels get NaN.

    Raises:
        ValueError: the input is empty, ambiguous or invalid.

    >>> label_quality([[0.75, 0.25], [0.75, 0.25]], [0, 1]).tolist()
    [0.75, 0.25]
    """
    check_choice("method", method, QUALITY_FUNCTIONS)
    source = ArraySource(preds, target, **kwargs)
    shape = source.adapter.get_label_shape(source.preds, source.target)
    dtype = torch.float64 if source.preds.dtype == torch.float64 else torch.float32
    scores = source.preds.new_full(shape, torch.nan, dtype=dtype)
    for rows in source.iterate_chunks():
        scores.view(-1).index_copy_(0, rows.row_index, QUALITY_FUNCTIONS[method](rows))
    if error := source.create_invalid_row_error(source.adapter):
        raise error
    return scores


def find_label_issues(
    preds: TensorLike,
    target: TensorLike,
    *,
    rule: RuleName = "prune_by_noise_rate",
    fraction: float = 1.0,
    min_per_class: int = 1,
    **kwargs: Unpack[InputKwargs],
) -> Tensor:
    """Flag labels by one of the paper's five rules. None flags the most probable class. `audit` is more accurate.

    Args:
        preds, target, kwargs: as for `audit`.
        rule: "prune_by_noise_rate", "prune_by_class", "both", "confident_learning" or "predicted_neq_given".
        fraction: of the errors that the calibrated joint counts, for the first three rules.
        min_per_class: the number of samples that those rules leave unflagged in each class.

    Returns:
        A boolean mask in the shape of the integer labels.

    Raises:
        ValueError: the input is empty, ambiguous or invalid, or an option does not apply to `rule`.

    >>> find_label_issues([[0.9, 0.1], [0.1, 0.9], [0.2, 0.8]], [0, 0, 1])
    tensor([False,  True, False])
    """
    pruning_rule = PruningRule(rule, fraction, min_per_class)
    with torch.inference_mode():
        source = ArraySource(preds, target, **kwargs)
        reduced = reduce_pass(source)
        selector = PruningSelector(pruning_rule, reduced.thresholds, reduced.count_joint())
        candidates = selector.collect_candidates(reduced.iterate_blocks())
    shape = source.adapter.get_label_shape(source.preds, source.target)
    return selector.select_issues([candidates], math.prod(shape)).view(shape).to(source.preds.device)
