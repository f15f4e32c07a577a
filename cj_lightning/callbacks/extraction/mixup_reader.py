"""Credits each row of a mixup or CutMix batch to the sample that dominates it, without a host synchronization."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cj_lightning.algorithms.evidence.mixup import Mixture, estimate_mixture
from cj_lightning.callbacks.extraction.batch_extractor import ExtractedBatch
from cj_lightning.callbacks.extraction.ids.collate_mixing import find_label_path
from cj_lightning.callbacks.extraction.ids.recording import BatchRecord
from cj_lightning.data.rows import compute_hard_labels, compute_probabilities
from cj_lightning.data.tasks import TaskAdapter

_MAX_INDEX_COUNT = 4


class UnmixedBatch(NamedTuple):
    preds: Tensor
    target: Tensor
    weights: Tensor  # (N,)
    is_mixed: Tensor  # () bool


class MixupReader:
    """Reads only the batches whose rows the step, the collate function or a transfer hook may have paired."""

    def __init__(self) -> None:
        self.has_paired_rows = False  # in any batch so far; later steps must record their gradient
        self._indices: list[Tensor] = []  # that reordered a tensor's rows in this step
        self._has_shifted_rows = False

    def start_step(self) -> None:
        self._indices, self._has_shifted_rows = [], False

    def observe_operation(
        self, function: Callable[..., object], args: Sequence[Any], kwargs: Mapping[str, Any], result: object
    ) -> None:
        """Record the operations of the step that reorder the rows of a tensor."""
        name = getattr(function, "__name__", "")
        if name not in ("flip", "flipud", "roll", "__getitem__", "index_select") or not isinstance(result, Tensor):
            return
        values, *options = *args, *kwargs.values()
        if name in ("flip", "flipud", "roll"):
            dims = options[1:] if name == "roll" else options
            self._has_shifted_rows |= not dims or 0 in np.ravel(dims)
        elif isinstance(values, Tensor) and values.shape == result.shape and values.ndim:
            index = options[-1][0] if isinstance(options[-1], tuple) and options[-1] else options[-1]
            if isinstance(index, Tensor | np.ndarray | list) and len(self._indices) < _MAX_INDEX_COUNT:
                index = _convert_array(index)
                if index.shape == values.shape[:1] and index.dtype in (torch.int32, torch.int64):
                    self._indices.append(index)

    def unmix_batch(
        self, batch: ExtractedBatch, record: BatchRecord | None, adapter: TaskAdapter
    ) -> UnmixedBatch | None:
        """Return None if nothing suggests mixing. `adapter` must be resolved."""
        if adapter.has_positions:
            return None
        preds, target, count = batch.preds, batch.target, len(batch.target)
        indices = [index for index in self._indices if len(index) == count]
        own_target = _find_own_target(record, batch)
        mixing = record and record.observation and record.observation.mixing
        if mixing := mixing if mixing and len(mixing.partners) == count else None:
            indices.append(_convert_array(mixing.partners))
        if not (indices or self._has_shifted_rows or own_target is not None or len(batch.loss_targets) > 1):
            return None
        self.has_paired_rows = True
        indices = [index.to(preds.device, non_blocking=True) % count for index in indices]
        if own_target is not None:
            mixture, target = _read_soft_target(preds, target, own_target, indices, adapter)
        elif batch.gradient is not None:
            labels = _flatten_labels(preds, target, adapter)
            mixture = _estimate_mixture(preds, batch.gradient, labels, indices, adapter)
        elif mixing:
            own_shares = _convert_array(mixing.own_shares).to(preds.device, non_blocking=True)
            mixture = Mixture(preds.new_ones((), dtype=torch.bool), indices[-1], own_shares)
        else:  # the first such step has not recorded its gradient
            weights = preds.new_zeros(count, dtype=torch.float32)
            return UnmixedBatch(preds, target, weights, weights.any())
        rows, weights = mixture.assign_rows()
        return UnmixedBatch(preds[rows], target, weights, mixture.is_mixed)


def _flatten_labels(preds: Tensor, target: Tensor, adapter: TaskAdapter) -> Tensor:
    _, labels = adapter.expand_groups(*adapter.flatten(preds, target.to(preds.device, non_blocking=True)))
    return compute_hard_labels(labels, adapter)


def _estimate_mixture(
    preds: Tensor, gradient: Tensor, labels: Tensor, indices: list[Tensor], adapter: TaskAdapter
) -> Mixture:
    """Flips and rolls are always candidates, as timm and torchvision use them wherever they run."""
    probs = compute_probabilities(preds.reshape(len(labels), -1), adapter).float()
    gradient = gradient.float().reshape(len(labels), -1)
    gradient = torch.cat([-gradient, gradient], 1) if adapter.is_sigmoid else gradient
    is_label = labels[:, None] == torch.arange(adapter.num_classes, device=preds.device)
    rows = torch.arange(len(preds), device=preds.device)
    candidates = torch.stack([rows, *indices, rows.flip(0), rows.roll(1), rows.roll(-1)])
    probs, gradient, is_label = (each.reshape(len(preds), -1) for each in (probs, gradient, is_label))
    return estimate_mixture(probs, gradient, is_label, candidates)


def _read_soft_target(
    preds: Tensor, target: Tensor, own_target: Tensor, indices: list[Tensor], adapter: TaskAdapter
) -> tuple[Mixture, Tensor]:
    """Return the mixture, and hard labels: the samples' own if they explain `target`."""
    own_labels = _flatten_labels(preds, own_target, adapter)
    gradient = 0.5 - target.to(preds.device, non_blocking=True)  # of a cross-entropy, at constant predictions
    mixture = _estimate_mixture(preds, gradient, own_labels, indices, adapter)
    labels = own_labels.where(mixture.is_mixed, _flatten_labels(preds, target, adapter))
    return mixture, labels.view_as(target).to(target.dtype) if adapter.is_sigmoid else labels


def _convert_array(values: Tensor | np.ndarray | list[Any]) -> Tensor:
    return values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


def _find_own_target(record: BatchRecord | None, batch: ExtractedBatch) -> Tensor | None:
    """Return the samples' labels, if the collate function or a transfer hook has replaced them with soft ones."""
    if record is None or not (target := batch.target).is_floating_point():
        return None
    if record.observation is not None and record.observation.replaced_labels is not None:
        labels = _convert_array(record.observation.replaced_labels)[: len(target)]
        return labels if labels.numel() in (len(target), target.numel()) else None
    original = record.leaves.get(find_label_path(record.leaves))
    if not isinstance(original, Tensor) or not original.numel() == len(target) < target.numel():
        return None
    has_moved_rows = isinstance(batch.ids, np.ndarray) and not np.array_equal(batch.ids, record.ids)
    return None if has_moved_rows else original
