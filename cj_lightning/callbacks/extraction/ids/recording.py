"""Records each batch's dataset indices as its iterator draws them. Iterating the sampler again would draw others."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate, default_convert

from cj_lightning.callbacks.extraction.ids.collate_observer import (
    SYNCHRONIZED_BATCH_COUNT,
    CollateObservation,
    CollateObserver,
    ObservedBatch,
    compare_samples,
)
from cj_lightning.callbacks.extraction.ids.columns import Leaves, find_leaves
from cj_lightning.callbacks.extraction.ids.sampler_keys import KeyParser, copy_keys
from cj_lightning.callbacks.lightning_types import Trainer
from cj_lightning.data.dataset_snapshot import DatasetSnapshot, DatasetVersion
from cj_lightning.utilities import compatibility
from cj_lightning.utilities.exceptions import InputError
from cj_lightning.utilities.fork_safety import fork_safe
from cj_lightning.utilities.rng_isolation import preserve_rng_state


class BatchRecord(NamedTuple):
    ids: np.ndarray | str  # in the sampler's order, or the reason why there are none
    unpadded_count: int  # later samples are the distributed sampler's padding
    observation: CollateObservation | None
    leaves: Leaves  # of the batch, before any transfer hook
    dataset_version: DatasetVersion | None


class IterationRecorder:
    """The observer of one iterator. It holds no reference to the loader, which owns a persistent iterator."""

    def __init__(self, loader: DataLoader[Any], has_running_workers: bool) -> None:
        self._dataset = loader.dataset
        self._sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        self._is_padded = type(loader.batch_sampler) is BatchSampler and compatibility.is_padding_sampler(self._sampler)
        self._problem = get_unrecordable_reason(loader)
        self.collate_fn: Callable[[Any], object] = loader.collate_fn
        self._unobserved_batch_count = 0
        if loader.collate_fn not in (default_collate, default_convert):
            self.collate_fn = CollateObserver(loader.collate_fn, receives_samples=loader.batch_sampler is not None)
            if has_running_workers and loader.batch_sampler is not None and not self._problem:
                self._unobserved_batch_count = SYNCHRONIZED_BATCH_COUNT // 2
        # Workers keep the dataset as it is now. Without them, a hook may change it before the first batch.
        self._snapshot = DatasetSnapshot.take(loader.dataset, follows_subsets=False) if loader.num_workers else None
        self.start_iteration()

    def start_iteration(self) -> None:
        self._pending_keys: deque[object] = deque()
        self._key_parser, self._remaining_count = KeyParser(), sys.maxsize
        self._version: DatasetVersion | None = None
        self.latest: BatchRecord | None = None
        if self._is_padded:  # a rank's k-th sample is padding if `rank + k * num_replicas >= len(dataset)`
            sampler: Any = self._sampler
            self._remaining_count = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))

    def add_keys(self, keys: object) -> None:
        if self._version is None:
            self._snapshot = self._snapshot or DatasetSnapshot.take(self._dataset, follows_subsets=True)
            self._version = self._snapshot.get_version(self._sampler)
        self._pending_keys.append(copy_keys(keys, self._dataset) if self._problem is None else None)

    @fork_safe
    def finish_batch(self, data: object) -> object:
        keys: Any = self._pending_keys.popleft() or ()
        batch, observation = data if isinstance(data, ObservedBatch) else (data, None)
        leaves, unpadded_count = find_leaves(batch), min(len(keys), self._remaining_count)
        self._remaining_count -= unpadded_count
        if self._unobserved_batch_count and leaves:
            observation = self._compare_with_dataset(keys, leaves)
        ids = self._problem or self._resolve_keys(keys)
        self.latest = BatchRecord(ids, unpadded_count, observation, leaves, self._version)
        return batch

    def _resolve_keys(self, keys: Sequence[object]) -> np.ndarray | str:
        assert self._snapshot is not None, "add_keys() precedes each batch"
        try:
            indices = self._key_parser.parse_keys(keys)
            if indices.dtype != object and indices.min(initial=0) < 0:
                indices %= len(self._dataset)  # type: ignore[arg-type]
            return self._snapshot.resolve_indices(indices)
        except Exception as error:  # the keys are valid for the user's dataset, so the run must continue
            return str(error) if isinstance(error, InputError) else f"the sampler's key {keys[0]!r} is not an index"

    def _compare_with_dataset(self, keys: Sequence[object], leaves: Leaves) -> CollateObservation | None:
        """Workers that ran before the Trainer did send no observation, so load their first samples here too."""
        self._unobserved_batch_count -= 1
        with suppress(Exception), preserve_rng_state(self._dataset):
            samples = [find_leaves(self._dataset[key]) for key in keys]
            observation = compare_samples(samples, leaves, range(len(samples)), copies_from_device=True)
            if observation.is_permuted or observation.left_padding:
                self._problem = "collate_fn reorders or left-pads samples in workers that started before the Trainer"
            return observation
        return None


def get_unrecordable_reason(loader: object) -> str | None:
    if not isinstance(loader, DataLoader):
        return f"the loader is a {type(loader).__name__}, not a DataLoader"
    if isinstance(loader.dataset, IterableDataset):
        return "an IterableDataset has no indices"
    if loader.num_workers and not loader.in_order:
        return "with in_order=False, batches do not arrive in sampler order"
    if compatibility.has_custom_iterator(loader):
        return f"{type(loader).__name__} defines its own iterator"
    return None


def install_recording(trainer: Trainer, splits: Iterable[str], resources: ExitStack) -> None:
    """Record the loops of `splits` until `resources` is closed. Several monitors share the records."""
    for loop_name in {split.partition("/")[0] for split in splits}:
        compatibility.observe_iterators(trainer, loop_name, IterationRecorder)
        resources.callback(compatibility.observe_iterators, trainer, loop_name, None)
