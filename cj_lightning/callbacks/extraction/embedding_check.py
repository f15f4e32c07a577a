"""Detects an embedding that was taken for logits because no loss shows what the step's output is."""

import torch
from torch import Tensor

_MIN_PAIR_COUNT = 5
_NORM_TOLERANCE = 0.01


class EmbeddingDetector:
    """An embedding has unit length, or its largest column is not its class. Lives for one pass."""

    def __init__(self) -> None:
        self._batches: list[Tensor] = []  # (3, N): each row's largest column, its label, and if it is normalized

    def add_batch(self, preds: Tensor, labels: Tensor) -> None:
        if preds.ndim == 2 and labels.shape == preds.shape[:1] and preds.shape[1] > 1:
            is_normalized = ((preds.float().norm(dim=1) - 1).abs() < _NORM_TOLERANCE) & (preds.amin() < 0)
            self._batches.append(torch.stack([preds.argmax(1), labels.to(preds.device).long(), is_normalized.long()]))

    def describe_problem(self) -> str | None:
        """Return why the pass's scores are not logits, if they are not. This waits for the device."""
        if not self._batches or not (rows := torch.cat(self._batches, 1).cpu())[1].ge(0).any():
            return None
        rows = rows[:, rows[1] >= 0]
        (columns, labels), counts = rows[:2].unique(dim=1, return_counts=True)
        is_majority = (counts >= _MIN_PAIR_COUNT) & (2 * counts > rows[0].bincount()[columns])
        correct_count = counts[columns == labels].sum()
        has_extra_columns = counts[columns > labels.max()].sum() > correct_count
        has_other_classes = 2 * counts[is_majority & (columns != labels)].sum() > correct_count
        if not (rows[2].all() or has_extra_columns or has_other_classes):
            return None
        return (
            "No loss scores the step's output against the labels, and its columns do not stand for their classes: it "
            "is an embedding, not logits. Audit embeddings with audit_features."
        )
