"""Every access to a private name of torch, Lightning or torchmetrics. tests/test_compatibility.py tests each one."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol, override

from torch import Tensor, nn, overrides
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, dataloader

if TYPE_CHECKING:
    import lightning.pytorch
    import pytorch_lightning
    from torchmetrics import Metric

    type Trainer = lightning.pytorch.Trainer | pytorch_lightning.Trainer


def has_compiled_steps(module: nn.Module) -> bool:
    """Whether `module` is a LightningModule whose step methods the Trainer has compiled."""
    return getattr(module, "_compiler_ctx", None) is not None


def is_compiled_function(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def get_call_method_name(module: nn.Module) -> str:
    """Return the name of the method that a call of `module` runs, outside any compiled code."""
    return "forward" if module._compiled_call_impl is None else "_compiled_call_impl"


def is_loss_module(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.loss._Loss)


def is_wrapper_attribute(name: str) -> bool:
    """Whether torch.compile, FSDP or activation checkpointing keeps the module that it wraps under `name`."""
    return name in ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def get_function_modes() -> list[TorchFunctionMode]:
    """Return the active modes of this thread, the innermost last."""
    return overrides._get_current_function_mode_stack()


def set_function_modes(modes: list[TorchFunctionMode]) -> None:
    """Replace the active modes, without the side effects of their `__enter__` and `__exit__`."""
    for _ in get_function_modes():
        overrides._pop_mode()
    for mode in modes:
        overrides._push_mode(mode)


def has_custom_iterator(loader: DataLoader[Any]) -> bool:
    return any(getattr(type(loader), name) is not getattr(DataLoader, name) for name in ("__iter__", "_get_iterator"))


class IteratorObserver(Protocol):
    """Sees the keys that a DataLoader's iterator draws, and the batches that it returns, in the same order."""

    collate_fn: Callable[[Any], object]  # for the iterator to call instead of the loader's

    @property
    def latest(self) -> object: ...
    def start_iteration(self) -> None: ...
    def add_keys(self, keys: object) -> None: ...
    def finish_batch(self, data: object) -> object: ...


type ObserverFactory = Callable[[DataLoader[Any], bool], IteratorObserver]  # True if the workers are already running


class _ObservedIterator(dataloader._BaseDataLoaderIter):
    observer: IteratorObserver

    @override
    def _reset(self, loader: object, first_iter: bool = False) -> None:
        self.observer.start_iteration()
        super()._reset(loader, first_iter)

    @override
    def _next_index(self) -> object:
        self.observer.add_keys(keys := super()._next_index())
        return keys

    @override
    def _next_data(self) -> Any:
        return self.observer.finish_batch(super()._next_data())


class _ObservedSingleProcessIterator(_ObservedIterator, dataloader._SingleProcessDataLoaderIter):
    pass


class _ObservedWorkerIterator(_ObservedIterator, dataloader._MultiProcessingDataLoaderIter):
    pass


@dataclass
class _LoaderView:
    loader: DataLoader[Any]
    collate_fn: Callable[[Any], object]

    def __getattr__(self, name: str) -> object:
        return getattr(self.loader, name)


@dataclass
class _ObservedIterable:
    """Iterates exactly as `loader` does, and shares its persistent workers."""

    loader: DataLoader[Any]
    create_observer: ObserverFactory

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[object]:
        loader = self.loader
        if loader.persistent_workers and loader.num_workers and (running := loader._iterator) is not None:
            if not isinstance(running, _ObservedIterator):
                vars(running)["observer"] = self.create_observer(loader, True)
                running.__class__ = _ObservedWorkerIterator
            return iter(loader)
        iterator = object.__new__(_ObservedWorkerIterator if loader.num_workers else _ObservedSingleProcessIterator)
        iterator.observer = self.create_observer(loader, False)
        iterator.__init__(_LoaderView(loader, iterator.observer.collate_fn))  # type: ignore[misc]
        if loader.persistent_workers and loader.num_workers:
            loader._iterator = iterator
        return iterator


def iterate_observed(loader: Iterable[object], create_observer: ObserverFactory) -> Iterator[tuple[object, Any]]:
    """Yield each batch with its observer's `latest`, or with None if the loader cannot be observed."""
    if not isinstance(loader, DataLoader) or has_custom_iterator(loader):
        yield from ((batch, None) for batch in loader)
        return
    iterator: Any = iter(_ObservedIterable(loader, create_observer))
    for batch in iterator:
        yield batch, iterator.observer.latest


@cache
def _create_observed_type(base: type) -> type:
    class ObservedCombinedLoader(base):  # type: ignore[misc]
        """Shares the `__dict__` of a `CombinedLoader`, and keeps its observers' values of the latest batches."""

        __slots__ = ("create_observer", "observations")

        def __iter__(self) -> Any:
            self.observations = deque[list[object]](maxlen=2)  # Lightning may prefetch a batch
            attributes: Any = vars(self)
            loaders = attributes["_flattened"]
            attributes["_flattened"] = [
                _ObservedIterable(each, self.create_observer)
                if isinstance(each, DataLoader) and not has_custom_iterator(each)
                else each
                for each in loaders
            ]
            try:
                return super().__iter__()
            finally:
                attributes["_flattened"] = loaders

        def __next__(self) -> object:
            batch, iterators = super().__next__(), self._iterator.iterators
            observers = [each.observer if isinstance(each, _ObservedIterator) else None for each in iterators]
            self.observations.append([each and each.latest for each in observers])
            return batch

        def reset(self) -> None:
            self.observations = deque()
            super().reset()

        def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
            return object.__new__, (base,), vars(self)

    return ObservedCombinedLoader


@dataclass
class _ObservedSetup:
    """Replaces a loop's `setup_data`. The loop receives its loaders in an observed `CombinedLoader`."""

    loop: Any
    mode: str
    create_observer: ObserverFactory

    def __call__(self) -> None:
        source = self.loop._data_source
        vars(source)["dataloader"] = self._request_loaders
        try:
            type(self.loop).setup_data(self.loop)
        finally:
            vars(source).pop("dataloader", None)

    def _request_loaders(self) -> object:
        del (source := self.loop._data_source).dataloader
        loaders, combined_type = source.dataloader(), sys.modules[type(source).__module__].CombinedLoader
        combined = loaders if isinstance(loaders, combined_type) else combined_type(loaders, self.mode)
        observed: Any = object.__new__(_create_observed_type(type(combined)))  # type: ignore[arg-type]
        observed.__dict__, observed.create_observer = vars(combined), self.create_observer
        return observed


def observe_iterators(trainer: Trainer, loop_name: str, create_observer: ObserverFactory | None) -> None:
    """Observe the iterators of the "train", "val" or "test" loops, or stop doing so. No loader is changed."""
    loops: dict[str, list[object]] = {
        "train": [trainer.fit_loop],
        "val": [trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop],
        "test": [trainer.test_loop],
    }
    for loop in loops[loop_name]:
        vars(loop).pop("setup_data", None)
        if create_observer is not None:
            mode = "max_size_cycle" if loop_name == "train" else "sequential"
            vars(loop)["setup_data"] = _ObservedSetup(loop, mode, create_observer)


def get_batch_observations(trainer: Trainer) -> list[Any]:
    """Return the observers' `latest` for the current batch, aligned with `get_batch_loaders`. May be empty."""
    loop: Any = trainer._active_loop
    observations = getattr(loop._combined_loader, "observations", None)
    prefetched = getattr(loop._data_fetcher, "batches", None)  # None if the step fetches its own batches
    return [] if not observations or prefetched is None else observations[-1 - len(prefetched)]


def split_combined_batch(trainer: Trainer, batch: object) -> list[object]:
    """Return the part of `batch` from each of `get_batch_loaders`. Raise `ValueError` if its structure differs."""
    return trainer._active_loop._combined_loader._spec.flatten_up_to(batch)  # type: ignore[union-attr]


def is_padding_sampler(sampler: object) -> bool:
    """Whether `sampler` is torch's distributed sampler or a Lightning wrapper of it. Subclasses may not pad."""
    return type(sampler).__name__ in ("DistributedSampler", "DistributedSamplerWrapper")


def get_batch_loaders(trainer: Trainer, dataloader_index: int) -> list[object]:
    """Return the loaders that produced the current batch: several if a `CombinedLoader` combines their batches."""
    combined_loader = trainer._active_loop._combined_loader  # type: ignore[union-attr]
    assert combined_loader is not None, "the loop is iterating"
    loaders = combined_loader.flattened
    return [loaders[dataloader_index]] if combined_loader._mode == "sequential" else loaders


def is_metric_synced(metric: Metric) -> bool:
    """Whether the running `compute()` was called on all ranks, and may use collectives."""
    return metric._is_synced


def mark_metric_updated(metric: Metric) -> None:
    """Count an update that bypassed `update()`, so that `compute()` neither warns nor returns its cached value."""
    metric._update_count += 1
    metric._computed = None


def get_logger_step(trainer: Trainer, *, is_epoch_end: bool) -> int:
    """Return the step at which Lightning logs the current hook's metrics. It is not `global_step`."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped - is_epoch_end


def set_forward_cache(metric: Metric, value: Tensor) -> None:
    """Store the result of `forward()`, which `LightningModule.log` reads for a step's value."""
    metric._forward_cache = value  # type: ignore[assignment]
