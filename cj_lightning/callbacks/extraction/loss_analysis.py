"""What a step's loss says about its labels and scores. Only a split's first step runs this, as it reads values."""

from dataclasses import replace

import torch
from torch import Tensor

from cj_lightning.callbacks.extraction.lineage import LabelChange, Scoring
from cj_lightning.callbacks.extraction.operations import LOSSES, SIGMOID_LOSSES
from cj_lightning.data.conversion import convert_tensor
from cj_lightning.data.input_format import SUM_TOLERANCE, InputOptions
from cj_lightning.data.tasks import IGNORE_INDEX
from cj_lightning.utilities.exceptions import AmbiguousInputError


def receives_labels(scoring: Scoring, labels: Tensor) -> bool:
    """Whether the target of `scoring` has the values of `labels`, wherever it is not ignored."""
    target = convert_tensor(scoring.target, "target").to(labels.device)
    row_count = min(target.numel(), labels.numel())
    actual, expected = (_convert_to_classes(each, row_count) for each in (target, labels))
    is_counted = actual >= 0
    return len(actual) == len(expected) and torch.equal(actual[is_counted], expected[is_counted])


def has_replaced_labels(scoring: Scoring) -> bool:
    """Whether an operation that cannot be followed, such as a sort or a warp, changed the loss's labels."""
    view, labels = scoring.target_view, scoring.labels
    if view is None or labels is None or view.change is not LabelChange.UNLOCATED or not scoring.is_direct:
        return False
    is_comparable = scoring.target.numel() == labels.values.numel()
    return is_comparable and not receives_labels(scoring, convert_tensor(labels.values, "target"))


def check_rows_are_followed(scoring: Scoring) -> None:
    """Raise if the loss has fewer labels than `scoring`, after an operation that cannot be followed."""
    view, labels = scoring.target_view, scoring.labels
    if view is None or labels is None or view.change is not LabelChange.UNLOCATED or scoring.operation not in LOSSES:
        return
    used_count, label_count = scoring.target.numel(), labels.values.numel()
    is_model_selected = any(each.is_model_selected for each in view.iterate_ancestors())
    if used_count < label_count and not scoring.is_direct and not is_model_selected:
        raise AmbiguousInputError(
            f"The loss uses {used_count:,} of the batch's {label_count:,} labels. Select them with a function as "
            f"mask=. If every label counts, pass LabelNoiseMonitor(ignore_index={IGNORE_INDEX}).",
            parameter="mask",
        )


def _convert_to_classes(target: Tensor, row_count: int) -> Tensor:
    if target.numel() != row_count and target.ndim == 2 and len(target) == row_count:
        return target.float().argmax(1)
    return (target.round() if target.is_floating_point() else target).long().reshape(-1)


def infer_options(options: InputOptions, scoring: Scoring, preds: Tensor, labels: Tensor) -> InputOptions:
    """Fill in the unset options that the loss determines, and that one batch's values may not."""
    if scoring.operation not in LOSSES:
        return options
    if options.ignore_index is None and scoring.ignore_index != IGNORE_INDEX:
        options = replace(options, ignore_index=scoring.ignore_index)
    if options.class_dim is None and scoring.is_direct and scoring.class_dim is not None and preds.ndim > 2:
        options = replace(options, class_dim=scoring.class_dim)
    is_sigmoid = scoring.operation in SIGMOID_LOSSES
    if options.task is None and is_sigmoid and labels.shape == preds.shape and preds.ndim == 2 and preds.shape[1] > 1:
        options = replace(options, task="multilabel")
    if options.from_logits is None and scoring.is_direct:
        if is_sigmoid:
            options = replace(options, from_logits=scoring.operation == "binary_cross_entropy_with_logits")
        elif scoring.operation == "cross_entropy" and not _sums_to_one(preds):
            options = replace(options, from_logits=True)  # unless the model already ends in a softmax
    return options


def _sums_to_one(scores: Tensor) -> bool:
    deviations = ((scores.float().sum(dim) - 1).abs() for dim in (min(1, scores.ndim - 1), -1))
    return any(not (deviation > SUM_TOLERANCE).any() for deviation in deviations)
