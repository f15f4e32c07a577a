"""Reading dataset items without changing the items that training reads later."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType

import numpy as np
import torch

_MAX_DEPTH = 6  # wrapper, dataset, Compose, its list, transform, generator
_MAX_CONTAINER_LENGTH = 64  # longer containers are assumed to hold samples


@contextmanager
def preserve_rng_state(*roots: object) -> Iterator[None]:
    """Restore the global generators, and the state that `__getitem__` commonly changes in objects under `roots`.

    That state is private generators (as in Albumentations), and the attribute bindings of datasets and transforms:
    a call counter may seed an augmentation, and a lazily opened file must not be inherited by forked workers.
    Other in-place changes, such as an entry added to a cache, remain.
    """
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with ExitStack() as stack, torch.random.fork_rng(devices), torch.no_grad():
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for value in _find_reachable_objects(roots):
            if isinstance(value, torch.Generator | np.random.RandomState):
                stack.callback(value.set_state, value.get_state())  # type: ignore[arg-type]
            elif isinstance(value, np.random.Generator):
                stack.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
            elif type(value) is random.Random:  # `SystemRandom` has no state
                stack.callback(value.setstate, value.getstate())
            elif hasattr(value, "__dict__") and (callable(value) or hasattr(type(value), "__getitem__")):
                stack.callback(_restore_attributes, vars(value), dict(vars(value)))
        yield


def _find_reachable_objects(roots: Iterable[object]) -> Iterable[object]:
    """Search attributes and short containers breadth first, without entering classes, modules or tensors."""
    visited: dict[int, object] = {}
    for _ in range(_MAX_DEPTH + 1):
        level = {id(root): root for root in roots if not isinstance(root, type | ModuleType | torch.Tensor)}
        roots = [child for key in level.keys() - visited.keys() for child in _get_children(level[key])]
        visited |= level
    return visited.values()


def _get_children(value: object) -> Iterable[object]:
    if not isinstance(value, list | tuple | dict):
        return getattr(value, "__dict__", {}).values()
    return () if len(value) > _MAX_CONTAINER_LENGTH else value.values() if isinstance(value, dict) else value


def _restore_attributes(attributes: dict[str, object], snapshot: dict[str, object]) -> None:
    for name in attributes.keys() - snapshot.keys():
        del attributes[name]
    attributes.update(snapshot)
