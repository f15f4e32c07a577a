"""Validated rows of probabilities: the one form that every algorithm reads."""

from typing import NamedTuple

import torch
from torch import Tensor

from cj_lightning.data.input_format import ROW_TOLERANCE, SUM_TOLERANCE, VALUE_TOLERANCE
from cj_lightning.data.tasks import IGNORE_INDEX, TaskAdapter
from cj_lightning.utilities.chunking import split_matrix
from cj_lightning.utilities.exceptions import Argument, MessagePart
from cj_lightning.utilities.kernels.optimized import compute_row_max, compute_softmax
from cj_lightning.utilities.tensors import concatenate, find_nonzero_indices

_INVALID_LABEL = -(2**40)


class ProbabilityRows(NamedTuple):
    probs: Tensor  # (R, K), float32 or float64
    class_code: Tensor  # (R,) of the given label
    label_probability: Tensor  # (R,)
    max_probability: Tensor  # (R,)
    row_index: Tensor  # (R,) in the input, counting ignored and invalid rows

    @property
    def row_count(self) -> int:
        return self.probs.shape[0]

    def select(self, rows: Tensor | slice) -> ProbabilityRows:
        return ProbabilityRows(*(column[rows] for column in self))

    def to(self, device: torch.device | str) -> ProbabilityRows:
        return ProbabilityRows(*(column.to(device) for column in self))


class InvalidRowSummary(NamedTuple):
    invalid_count: int
    first_row_index: int
    first_reason: tuple[MessagePart, ...]


def compute_probabilities(scores: Tensor, adapter: TaskAdapter) -> Tensor:
    """Class probabilities of at least single precision. A sigmoid score becomes two classes."""
    if scores.dtype != torch.float64:
        scores = scores.float()
    if not adapter.is_sigmoid:
        return compute_softmax(scores) if adapter.from_logits else scores
    if adapter.from_logits:  # the last bit of torch.sigmoid depends on a value's index in its batch
        return torch.cat([scores, -scores], 1).exp_().add_(1).reciprocal_()
    return torch.cat([1 - scores, scores], 1)


def compute_hard_labels(target: Tensor, adapter: TaskAdapter) -> Tensor:
    """Integer labels from integer, boolean, float, one-hot or smoothed targets."""
    if target.ndim == 2:
        weights = target.float()
        max_weight, labels = weights.max(1)
        is_one_class = ((weights.sum(1) - 1).abs() <= SUM_TOLERANCE) & (weights.amin(1) >= 0)
        is_ignored = max_weight <= 0 if adapter.has_positions else max_weight < 0  # zeros pad a sequence
        return labels.where(is_one_class, torch.where(is_ignored, IGNORE_INDEX, _INVALID_LABEL))
    if not target.is_floating_point():
        return target.long()
    rounded = target.round()
    is_valid = rounded == target
    if adapter.is_sigmoid:
        is_valid |= (target >= 0) & (target <= 1)
    return rounded.nan_to_num(0, 0, 0).long().where(is_valid & target.isfinite(), _INVALID_LABEL)


def are_all_labels_classes(labels: Tensor, adapter: TaskAdapter) -> bool:
    """Whether no label is out of range or can be ignored."""
    minimum, maximum = map(int, labels.aminmax())
    is_in_range = minimum >= 0 and maximum < adapter.num_classes
    return is_in_range and not any(minimum <= label <= maximum for label in adapter.ignored_labels)


def read_rows(
    scores: Tensor, target: Tensor, offset: int, adapter: TaskAdapter, *, validate_scores: bool = True
) -> tuple[ProbabilityRows, InvalidRowSummary | None]:
    """Flattened input, which starts at row `offset` of the pass, without its ignored and invalid rows."""
    scores, target = adapter.expand_groups(scores, target)
    labels, probs = compute_hard_labels(target, adapter), compute_probabilities(scores, adapter).contiguous()
    start = offset * adapter.num_groups
    row_index = torch.arange(start, start + len(labels), device=probs.device)
    are_labels_valid = are_all_labels_classes(labels, adapter)
    columns = labels if are_labels_valid else labels.clamp(0, adapter.num_classes - 1)
    label_probability, max_probability, are_scores_valid = _compute_row_statistics(
        probs, columns, adapter, validate_scores
    )
    rows = ProbabilityRows(
        probs, adapter.encode_labels(labels, row_index), label_probability, max_probability, row_index
    )
    if are_labels_valid and are_scores_valid:
        return rows, None
    is_included = ~torch.isin(labels, labels.new_tensor(adapter.ignored_labels))
    is_valid = labels == columns
    if not are_scores_valid:
        is_valid &= ((probs.sum(1) - 1).abs() <= ROW_TOLERANCE) & (probs.amin(1) >= -VALUE_TOLERANCE)
    summary = None
    if len(invalid_indices := find_nonzero_indices(is_included & ~is_valid)):
        first = int(invalid_indices[0])
        reason = _explain_invalid_row(scores[first], target[first], int(labels[first]), adapter)
        summary = InvalidRowSummary(len(invalid_indices), start + first, reason)
    kept_indices = find_nonzero_indices(is_included & is_valid)
    return ProbabilityRows(*(column.index_select(0, kept_indices) for column in rows)), summary


def _compute_row_statistics(
    probs: Tensor, labels: Tensor, adapter: TaskAdapter, validate_scores: bool
) -> tuple[Tensor, Tensor, bool]:
    """In one read of `probs`: the label and maximum probabilities, and whether all rows are probability vectors."""
    label_parts, max_parts, sum_parts, minima = [], [], [], []
    for span in split_matrix(probs):
        chunk = probs[span]
        max_parts.append(compute_row_max(chunk))
        label_parts.append(chunk.gather(1, labels[span, None]))
        if validate_scores and not adapter.from_logits:
            sum_parts.append(chunk.sum(1))
            minima.append(chunk.amin())
    max_probability = concatenate(max_parts)
    if sum_parts:
        min_sum, max_sum, minimum = torch.stack(
            [*concatenate(sum_parts).aminmax(), torch.stack(minima).amin()]
        ).tolist()
        is_valid = min_sum >= 1 - ROW_TOLERANCE and max_sum <= 1 + ROW_TOLERANCE and minimum >= -VALUE_TOLERANCE
    else:  # softmax propagates a NaN to its whole row
        is_valid = not validate_scores or bool(max_probability.sum().isfinite())
    return concatenate(label_parts)[:, 0], max_probability, is_valid


def _explain_invalid_row(scores: Tensor, target: Tensor, label: int, adapter: TaskAdapter) -> tuple[MessagePart, ...]:
    if target.ndim and label == _INVALID_LABEL:
        problem = f"its target sums to {float(target.float().sum()):.4g}, so it is not one class"
        return f"{problem}. Pass ", Argument("task", "multilabel"), " if a sample can have any number of labels"
    if not 0 <= label < adapter.num_classes:
        problem = f"its label is {target.item()}, not a class from 0 to {adapter.num_classes - 1}"
        return f"{problem}. Fix the label, or pass ", Argument("ignore_index"), " if it marks rows to skip"
    scores = scores.double()
    if adapter.from_logits or not bool(scores.isfinite().all()):
        return ("its prediction contains NaN or infinity. Fix or drop the row",)
    value = f"is {float(scores[0]):.6g}" if adapter.is_sigmoid else f"sums to {float(scores.sum()):.6g}"
    problem = f"its prediction {value} (minimum {float(scores.min()):.6g}), which is not a probability"
    return f"{problem}. Normalize the rows, or pass ", Argument("from_logits", True), " if they are logits"
