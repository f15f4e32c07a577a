"""Detects training whose predictions are not about each sample's own label, with one host sync per pass."""

import torch
from torch import Tensor

from cj_lightning.data.rows import compute_hard_labels, compute_probabilities
from cj_lightning.data.tasks import TaskAdapter

_INITIAL_BATCH_COUNT = 8
_BATCH_INTERVAL = 32
_MIN_MIXED_FRACTION = 0.1
_MIN_MIXED_ROW_COUNT = 8
_MAX_ROWS_PER_BATCH = 4096
_WEIGHT_TOLERANCE = 0.01
_MIN_DROP_STANDARD_ERRORS = 2.5
_MIN_SKILL_DROP = 0.5  # relative to the mean skill


def is_inspected_batch(batch_index: int) -> bool:
    return batch_index < _INITIAL_BATCH_COUNT or batch_index % _BATCH_INTERVAL == 0


class ReplacedLabelDetector:
    """On a misclassified row, an ordinary loss has its most negative gradient at the label. Other targets do not.

    A compiled step has no gradient to inspect. There, mixing shows as single batches at chance between good ones.
    """

    def __init__(self) -> None:
        self._counts: Tensor | None = None  # rows that are misdirected, misclassified, blended, inspected
        self._skills: list[Tensor] = []  # per batch: the agreement above chance, and its sampling variance

    def add_predictions(self, preds: Tensor, target: Tensor, adapter: TaskAdapter) -> None:
        if not adapter.has_positions and len(target) >= _MIN_MIXED_ROW_COUNT:
            scores, labels = adapter.expand_groups(*adapter.flatten(preds, target.to(preds.device)))
            predicted, labels = compute_probabilities(scores, adapter).argmax(1), compute_hard_labels(labels, adapter)
            skill = (predicted == labels).float() - (predicted == labels.roll(adapter.num_groups)).float()
            self._skills.append(torch.stack([skill.mean(), skill.var() / len(skill)]))

    def add_batch(
        self, preds: Tensor, target: Tensor, gradient: Tensor | None, adapter: TaskAdapter, is_unmixed: Tensor | None
    ) -> Tensor:
        """Return whether this batch's labels seem replaced. They are not if `is_unmixed`, as mixup explains them.

        `gradient` is that of the loss with respect to `preds`.
        """
        has_one_row_per_sample = not adapter.has_positions and adapter.num_groups == 1
        scores, labels = _sample_rows(preds, target, adapter)
        gradient = None if gradient is None else _sample_rows(gradient.reshape(preds.shape), target, adapter)[0]
        if scores.shape[1] == 1:
            scores, labels = torch.cat([-scores, scores], 1), torch.cat([1 - labels, labels], 1)
            gradient = None if gradient is None else torch.cat([-gradient, gradient], 1)
        classes = labels[:, 0].long()
        is_blended = is_misdirected = torch.zeros_like(classes, dtype=torch.bool)
        if labels.shape[1] > 1:  # label smoothing gives every row the same two weights
            (first, second), minimum = labels.topk(2).values.unbind(1), labels.amin(1)
            is_usable = minimum >= 0
            is_diluted = first < first.where(is_usable, 0).amax() - _WEIGHT_TOLERANCE
            is_blended = is_usable & ((second - minimum > _WEIGHT_TOLERANCE) | is_diluted) & has_one_row_per_sample
            classes = labels.argmax(1).where(is_usable, -1)
        is_misclassified = (scores.argmax(1) != classes) & (classes >= 0) & (classes < scores.shape[1])
        if gradient is not None and has_one_row_per_sample:
            minimum, favored_classes = gradient.min(1)
            is_misdirected = (favored_classes != classes) & (minimum < 0) & minimum.isfinite()
        elif gradient is not None:  # a loss such as Dice couples the rows, but never lowers a label's score
            is_misdirected = gradient.gather(1, classes.where(is_misclassified, 0)[:, None])[:, 0] > 0
        masks = [is_misdirected & is_misclassified, is_misclassified, is_blended, torch.ones_like(is_blended)]
        counts = torch.stack(masks).sum(1)
        if is_unmixed is not None:
            counts[::2] *= ~is_unmixed
        self._counts = counts if self._counts is None else self._counts + counts
        return (counts[::2] > _MIN_MIXED_FRACTION * counts[1::2]).any()

    def has_replaced_labels(self) -> bool:
        if len(self._skills) >= _INITIAL_BATCH_COUNT:
            skills, variances = torch.stack(self._skills).cpu().T
            drop = skills.diff().clamp(max=0).square().mean().sqrt()
            if drop > max(_MIN_DROP_STANDARD_ERRORS * variances.mean().sqrt(), _MIN_SKILL_DROP * skills.mean()):
                return True
        pairs = [] if self._counts is None else self._counts.view(2, 2).tolist()
        return any(count >= max(_MIN_MIXED_ROW_COUNT, _MIN_MIXED_FRACTION * total) for count, total in pairs)


def _sample_rows(preds: Tensor, target: Tensor, adapter: TaskAdapter) -> tuple[Tensor, Tensor]:
    """Return evenly spaced rows of scores and labels, both two-dimensional."""
    scores, labels = adapter.expand_groups(*adapter.flatten(preds, target.to(preds.device)))
    step = len(scores) // _MAX_ROWS_PER_BATCH | 1
    return scores[::step].float(), labels.reshape(len(scores), -1)[::step].float()
