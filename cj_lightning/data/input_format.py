"""Chooses the task adapter: the task and class axis from shapes, then logits or probabilities from values."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from cj_lightning.data.conversion import FEATURES_ADVICE
from cj_lightning.data.tasks import (
    ADAPTER_CLASSES,
    MultilabelAdapter,
    TaskAdapter,
    TaskName,
    create_adapter,
    get_position_shape,
    has_one_score_per_label,
    matches_class_dim,
)
from cj_lightning.utilities.chunking import BLOCK_SIZE, split_samples
from cj_lightning.utilities.exceptions import AmbiguousInputError, Argument, InputError, MessagePart, ShapeMismatchError
from cj_lightning.utilities.validation import check_between, check_choice

MAX_CLASSES = 1_000_000
SUM_TOLERANCE = 0.02  # of a typical row: published float16 probabilities miss 1 by up to 0.014
ROW_TOLERANCE = 0.06  # of any row: ten probabilities rounded to two decimals miss 1 by up to 0.05
VALUE_TOLERANCE = 1e-3
_SAMPLED_ROW_COUNT = 512
_SUPPORTED_SHAPES = (
    "(N, K) scores with (N,) labels or (N, K) one-hot or multilabel targets, (N,) binary scores, "
    "or (N, K, ...), (N, ..., K) or (N, 1, ...) scores with (N, ...) labels"
)


@dataclass(frozen=True)
class InputOptions:
    """The user's keyword arguments about the input. None means inferred."""

    task: TaskName | None = None
    from_logits: bool | None = None
    ignore_index: int | None = None
    class_dim: int | None = None
    class_name_count: int | None = None  # a metric's num_classes or num_labels

    def __post_init__(self) -> None:
        check_choice("task", self.task, (None, *ADAPTER_CLASSES))
        check_choice("from_logits", self.from_logits, (None, True, False))
        check_choice("class_dim", self.class_dim, (None, 1, -1))


class InputStatistics(NamedTuple):
    """Counts over a sample of rows. They add up across ranks, so that all ranks infer the same format."""

    row_count: int = 0
    probability_row_count: int = 0
    value_count: int = 0
    unit_value_count: int = 0  # values in [0, 1]
    multi_hot_row_count: int = 0  # targets that are not one class


def infer_adapter(preds: Tensor, target: Tensor, options: InputOptions) -> TaskAdapter:
    """The adapter that the shapes imply. `resolve_adapter` completes it from the values."""

    def create_mismatch_error(*expected: MessagePart) -> ShapeMismatchError:
        return ShapeMismatchError(preds.shape, target.shape, *expected)

    name = options.task
    if preds.ndim == 0 or target.ndim == 0:
        raise create_mismatch_error(_SUPPORTED_SHAPES)
    if name == "multilabel":
        if preds.ndim != 2 or preds.shape != target.shape:
            raise create_mismatch_error("(N, L) predictions and (N, L) targets")
        width, class_dim = preds.shape[1], 1
    else:
        if has_one_score_per_label(preds, target, name):
            width, class_dim, position_ndim = 1, 1, len(get_position_shape(preds))
        else:
            class_dim = _infer_class_dim(preds, target, options)
            width = preds.shape[class_dim]
            position_ndim = preds.ndim - 2 if len(preds) == len(target) else target.ndim - 1
        name = _infer_task_name(width, position_ndim, name)
        if options.task not in (None, name) or position_ndim > 3:
            raise create_mismatch_error("the shapes of ", Argument("task", options.task or name))
    check_between("The number of classes", width, 1, MAX_CLASSES)
    adapter = create_adapter(name, width)
    if options.class_name_count not in (None, adapter.class_name_count):
        raise InputError(f"Expected {options.class_name_count} classes, but preds has shape {tuple(preds.shape)}.")
    return replace(adapter, class_dim=class_dim, ignored_labels=get_ignored_labels(adapter, options))


def get_ignored_labels(adapter: TaskAdapter, options: InputOptions) -> tuple[int, ...]:
    requested_labels = [] if options.ignore_index is None else [options.ignore_index]
    return tuple(sorted(adapter.default_ignored_labels.union(requested_labels)))


def _infer_task_name(width: int, position_ndim: int, requested_name: TaskName | None) -> TaskName:
    if position_ndim:
        return "token" if position_ndim == 1 or requested_name == "token" else "segmentation"
    return "binary" if width == 1 or (width == 2 and requested_name == "binary") else "multiclass"


def _infer_class_dim(preds: Tensor, target: Tensor, options: InputOptions) -> int:
    if preds.ndim == 2 and (preds.shape == target.shape or len(preds) == target.numel()):
        return 1
    dims = [dim for dim in (1, -1) if preds.ndim > 2 and matches_class_dim(preds, target, dim)]
    if options.class_dim is not None:
        dims = [dim for dim in dims if dim == options.class_dim]
    elif preds.shape == target.shape:
        dims = [dim for dim in dims if bool(((target.sum(dim) - 1).abs() <= SUM_TOLERANCE).any())]
        dims = [dim for dim in dims if bool((target.sum(dim) <= 1 + SUM_TOLERANCE).all())]
    if not dims:
        raise ShapeMismatchError(preds.shape, target.shape, _SUPPORTED_SHAPES)
    if len(dims) == 1:
        return dims[0]
    if options.class_name_count is not None:  # torchmetrics' convention
        return 1 if preds.shape[1] == options.class_name_count else -1
    raise AmbiguousInputError(
        f"The class axis of predictions {tuple(preds.shape)} with targets {tuple(target.shape)} is ambiguous. Pass ",
        *(Argument("class_dim", 1), " for (N, K, ...) or ", Argument("class_dim", -1), " for (N, ..., K)."),
        parameter="class_dim",
    )


def compute_input_statistics(scores: Tensor, target: Tensor, adapter: TaskAdapter) -> InputStatistics:
    """The statistics of flattened input."""
    step = max(1, len(scores) // min(_SAMPLED_ROW_COUNT, max(8, 2**17 // adapter.width)))
    sample = scores[::step].float().contiguous()
    sums = sample.sum(1)
    min_sum, max_sum = map(float, sums.aminmax())
    is_normalized = 1 - SUM_TOLERANCE <= min_sum <= max_sum <= 1 + SUM_TOLERANCE
    if is_normalized and target.ndim == 1 and adapter.width > 1 and float(sample.amin()) >= 0:
        return InputStatistics(len(sample), len(sample), sample.numel(), sample.numel())
    usable, multi_hot_row_count = ~sums.isnan(), 0
    if target.ndim == 2:
        is_one_hot = (target.sum(1, dtype=torch.float32) - 1).abs() <= SUM_TOLERANCE
        multi_hot_row_count = int((~is_one_hot & (target.float().amax(1) >= 0)).sum())
    else:
        labels = target[::step].long()
        usable &= ~torch.isin(labels, labels.new_tensor(adapter.ignored_labels))
    sample, sums = sample[usable], sums[usable]
    is_non_negative = sample >= -VALUE_TOLERANCE
    probability_row_count = int((((sums - 1).abs() <= SUM_TOLERANCE) & is_non_negative.all(1)).sum())
    unit_value_count = int((is_non_negative & (sample <= 1 + VALUE_TOLERANCE)).sum())
    if unit_value_count == sample.numel() > 0 and 2 * probability_row_count <= len(sample):
        # Before the input is called ambiguous, look for proof of logits in all rows. All zeros are logits too.
        minimum, maximum = map(float, scores.float().aminmax())
        is_all_zero = maximum == 0 and not adapter.is_sigmoid
        unit_value_count -= minimum < -VALUE_TOLERANCE or maximum > 1 + VALUE_TOLERANCE or is_all_zero
    return InputStatistics(len(sample), probability_row_count, sample.numel(), unit_value_count, multi_hot_row_count)


def resolve_adapter(adapter: TaskAdapter, statistics: InputStatistics, options: InputOptions) -> TaskAdapter:
    """Decide, once for a whole pass, between one-hot and multilabel targets and between logits and probabilities."""
    if statistics.multi_hot_row_count and adapter.name == "multiclass" and options.task is None:
        adapter = MultilabelAdapter("multilabel", adapter.width, adapter.class_dim, adapter.ignored_labels)
    if options.from_logits is not None:
        return replace(adapter, from_logits=options.from_logits)
    if adapter.is_sigmoid:  # an outlier among probabilities is an invalid row, not proof of logits
        return replace(adapter, from_logits=statistics.unit_value_count < 0.99 * statistics.value_count)
    if 2 * statistics.probability_row_count > statistics.row_count:
        return replace(adapter, from_logits=False)
    if statistics.unit_value_count == statistics.value_count > 0:
        raise AmbiguousInputError(
            "The predictions all lie in [0, 1], but their rows do not sum to 1. Pass ",
            *(Argument("from_logits", True), " if they are logits, ", Argument("task", "multilabel")),
            f" if they are independent probabilities, or normalize them. {FEATURES_ADVICE}",
            parameter="from_logits",
        )
    return replace(adapter, from_logits=True)


def resolve_from_head(preds: Tensor, target: Tensor, adapter: TaskAdapter, options: InputOptions) -> TaskAdapter:
    """`resolve_adapter` on the first block of unflattened input."""
    _, preds, target = next(split_samples(preds, target.to(preds.device), BLOCK_SIZE))
    return resolve_adapter(adapter, compute_input_statistics(*adapter.flatten(preds, target), adapter), options)


def check_score_dtype(preds: Tensor, adapter: TaskAdapter, options: InputOptions) -> None:
    """Integers that are not probabilities are predicted classes, unless `from_logits` is set."""
    if adapter.from_logits and options.from_logits is None and not preds.is_floating_point():
        raise InputError(f"preds must be logits or probabilities, not class numbers; got dtype {preds.dtype}.")
