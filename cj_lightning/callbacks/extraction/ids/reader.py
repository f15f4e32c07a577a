"""Reads each batch's sample ids: the user's, or else the recorded dataset indices."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cj_lightning.callbacks.extraction.errors import LabelMismatchError
from cj_lightning.callbacks.extraction.ids.collate_observer import (
    SYNCHRONIZED_BATCH_COUNT,
    CollateObservation,
    compare_batches,
)
from cj_lightning.callbacks.extraction.ids.columns import find_leaves
from cj_lightning.callbacks.extraction.ids.left_padding import LeftPadding, remove_left_padding
from cj_lightning.callbacks.extraction.ids.order_check import OrderValidator
from cj_lightning.callbacks.extraction.ids.recording import BatchRecord, get_unrecordable_reason
from cj_lightning.callbacks.extraction.ids.row_matching import UNKNOWN_SAMPLE
from cj_lightning.callbacks.extraction.selectors import Selector, apply_selector
from cj_lightning.callbacks.lightning_types import Trainer
from cj_lightning.data.input_format import InputOptions, infer_adapter
from cj_lightning.utilities import compatibility
from cj_lightning.utilities.exceptions import InputError

ID_ADVICE = 'Add an id to each sample and select it: LabelNoiseMonitor(ids="id"), or ids=2 for a tuple\'s third field'
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class BatchIds(NamedTuple):
    ids: Any  # of the kept rows
    kept_rows: np.ndarray | None  # None keeps all; sampler padding and rows of unknown samples are left out
    left_padding: LeftPadding | None  # of all rows

    def align_rows(
        self, labels: Tensor, values: list[Tensor | None], options: InputOptions
    ) -> tuple[Tensor, list[Any]]:
        """Keep the rows of `ids`, without left padding. `values` are the predictions, then tensors in their layout."""
        padding, preds, row_count = self.left_padding, values[0], len(labels)
        transforms: list[Callable[[Tensor], Tensor]] = []
        if padding and preds is not None and labels.ndim == 2 and padding.width - labels.shape[1] in (0, 1):
            adapter = infer_adapter(preds, labels, options)  # the labels may be shifted by one token
            if adapter.has_positions:
                labels, rotate = remove_left_padding(padding, labels, adapter.class_dim)
                transforms.append(rotate)
        if self.kept_rows is not None:
            rows = torch.from_numpy(self.kept_rows).to(labels.device, non_blocking=True)
            labels = labels[rows]
            transforms.append(lambda each: each.unflatten(0, (row_count, -1))[rows.to(each.device)].flatten(0, 1))
        for transform in transforms:
            values = [None if each is None else transform(each) for each in values]
        return labels, values


class SampleIdReader:
    """Serves one split for one stage."""

    def __init__(self, trainer: Trainer | None, selector: Selector | None, model: object = None) -> None:
        """Without a trainer, `model` has the transfer hooks, and `start_batch` needs the `records`."""
        self._trainer, self._selector = trainer, selector
        self._validators = {"collate_fn": OrderValidator(), "a batch transfer hook": OrderValidator()}
        self._advice = ID_ADVICE.replace("LabelNoiseMonitor", "audit_model") if trainer is None else ID_ADVICE
        owners = [model] if trainer is None else _get_hook_owners(trainer)
        hooks = [getattr(each, name, None) for each in owners for name in _TRANSFER_HOOKS]
        self._has_transfer_hook = any(not getattr(hook, "__qualname__", "").startswith("DataHooks.") for hook in hooks)
        self._loaders: list[object] = []
        self._records: list[BatchRecord | None] = []
        self._source_index: int | None = None  # of the loader that provides the labels, if the batch combines several
        self._batch_index, self._hook_moves_rows, self._has_read_ids = 0, False, False

    @property
    def loader(self) -> object:
        """The loader that provides the labels, or None until that is known."""
        return None if self._source_index is None else self._loaders[self._source_index]

    @property
    def record(self) -> BatchRecord | None:
        return None if self._source_index is None or not self._records else self._records[self._source_index]

    @property
    def recorded_ids(self) -> np.ndarray | None:
        return None if self.record is None or isinstance(self.record.ids, str) else self.record.ids

    def start_batch(self, loaders: list[object], batch_index: int, records: Sequence[BatchRecord | None] = ()) -> None:
        self._loaders = loaders
        self._records = list(records) if self._trainer is None else compatibility.get_batch_observations(self._trainer)
        self._source_index, self._batch_index = 0 if len(loaders) == 1 else self._source_index, batch_index

    def read_ids(self, batch: object, labels: Tensor) -> BatchIds:
        """`labels` are the batch's, with a row per sample."""
        if self._source_index is None:
            self._source_index = self._find_source(batch, labels)
        record = self.record
        observation = record and record.observation
        padding = observation.left_padding if observation and len(observation.rows) == len(labels) else None
        if self._selector is not None:
            return BatchIds(apply_selector("ids", self._selector, batch), None, padding)
        if not len(labels):  # every sample was dropped
            return BatchIds(np.zeros(0, np.int64), None, None)
        if record is None or isinstance(record.ids, str):
            error_type = LabelMismatchError if self._has_read_ids else InputError  # earlier ids may be wrong too
            raise error_type(f"Cannot identify the batch's samples: {self._explain_missing_ids()}. {self._advice}.")
        self._has_read_ids = True
        rows = np.arange(len(record.ids))
        has_unrelated_rows = observation and len(labels) == len(rows) != len(observation.rows)
        if observation and observation.sample_count == len(rows) and not has_unrelated_rows:
            rows = self._reorder(rows, observation, "collate_fn")
        if observation := self._observe_transfer(record, batch, len(rows), len(labels)):
            rows = self._reorder(rows, observation, "a batch transfer hook")
            padding = padding and padding._replace(counts=padding.counts[observation.rows])
        if len(rows) != len(labels):
            problem = f"The sampler drew {len(record.ids)} samples, but the batch has {len(labels)} labels"
            raise InputError(f"{problem}. {self._advice}.")
        if (is_kept := (rows != UNKNOWN_SAMPLE) & (rows < record.unpadded_count)).all():
            return BatchIds(record.ids[rows], None, padding)
        return BatchIds(record.ids[rows[is_kept]], np.flatnonzero(is_kept), padding)

    def _explain_missing_ids(self) -> str:
        if self.loader is None:
            return "it combines several loaders, and the labels are not a field of one"
        if self.record is not None:
            return str(self.record.ids)
        return get_unrecordable_reason(self.loader) or "the step fetches its own batches"

    def _reorder(self, rows: np.ndarray, observation: CollateObservation, cause: str) -> np.ndarray:
        validator, evidence = self._validators[cause], observation.order_evidence
        validator.count_batch(is_permuted=evidence is None and observation.is_permuted)
        if evidence is not None and validator.is_reordered(evidence, len(rows)):
            raise LabelMismatchError(
                f"The order of the batch's labels differs from the sampler's: {cause} reorders the samples and "
                f"transforms their inputs. {self._advice}."
            )
        if evidence is not None and validator.expects_permutation and len(rows) > 1:
            raise InputError(f"The rows match no sample, and {cause} has reordered other batches. {self._advice}.")
        return np.append(rows, UNKNOWN_SAMPLE)[observation.rows]

    def _observe_transfer(
        self, record: BatchRecord, batch: object, row_count: int, label_count: int
    ) -> CollateObservation | None:
        """Copies from the device only for a pass's first batches, unless the hooks move or drop rows."""
        if not self._has_transfer_hook:
            return None
        leaves = find_leaves(batch if len(self._loaders) == 1 else self._split_batch(batch)[self._source_index or 0])
        if all(leaf is record.leaves.get(path) for path, leaf in leaves.items()):
            return None
        is_required = self._hook_moves_rows or row_count != label_count or self._batch_index < SYNCHRONIZED_BATCH_COUNT
        if not is_required and not all(getattr(leaf, "is_cpu", True) for leaf in leaves.values()):
            return None
        observation = compare_batches(record.leaves, leaves, row_count, copies_from_device=True)
        if observation is None or len(observation.rows) != label_count:
            return None
        self._hook_moves_rows |= observation.has_moved_rows
        return observation

    def _split_batch(self, batch: object) -> list[object]:
        return [batch] if self._trainer is None else compatibility.split_combined_batch(self._trainer, batch)

    def _find_source(self, batch: object, labels: Tensor) -> int | None:
        """Return the index of the loader whose part of `batch` holds the memory of `labels`."""
        with suppress(ValueError):
            for index, part in enumerate(self._split_batch(batch)):
                tensors = [leaf for leaf in find_leaves(part).values() if isinstance(leaf, Tensor)]
                if any(each.data_ptr() == labels.data_ptr() for each in tensors):
                    return index
        return None


def _get_hook_owners(trainer: Trainer) -> list[object]:
    return [each for each in (trainer.lightning_module, getattr(trainer, "datamodule", None)) if each is not None]
