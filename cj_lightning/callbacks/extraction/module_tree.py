"""A model's submodules, under the names that they had before a wrapper such as FSDP changed them."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torchmetrics import Metric

from cj_lightning.utilities.compatibility import get_call_method_name, is_compiled_function, is_wrapper_attribute

# In evaluation, these run other kernels, with other results, unless a torch function mode is active.
FAST_PATH_TYPES = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


def is_compiled(module: nn.Module) -> bool:
    return is_compiled_function(getattr(module, get_call_method_name(module)))


def is_sealed(module: nn.Module) -> bool:
    """Whether the code in `module` must run untraced: it is compiled, replicated, a metric, or has a fast path."""
    return isinstance(module, (*FAST_PATH_TYPES, torch.jit.ScriptModule, DataParallel, Metric)) or is_compiled(module)


def list_children(module: nn.Module, name: str) -> list[tuple[str, nn.Module]]:
    """Return the children of the module `name`. A wrapper has the same name as the module that it wraps."""
    is_parallel = isinstance(module, (DataParallel, DistributedDataParallel))
    return [
        (name if is_parallel or is_wrapper_attribute(key) else f"{name}.{key}".lstrip("."), child)
        for key, child in module.named_children()
    ]


def iterate_descendants(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the descendants that can be patched. In compiled code only the outermost, as a patch prevents fusion."""
    for child_name, child in list_children(module, name):
        yield child_name, child
        if not is_sealed(child) or isinstance(child, FAST_PATH_TYPES):
            yield from iterate_descendants(child, child_name)


def iterate_outermost_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the children, and in place of a container without `forward`, such as a `ModuleList`, its elements."""
    for child_name, child in list_children(module, name):
        if type(child).forward is nn.Module.forward and "forward" not in vars(child):
            yield from iterate_outermost_modules(child, child_name)
        else:
            yield child_name, child


def find_unregistered_modules(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the modules in a plain attribute or list, where a frozen teacher stays out of checkpoints."""
    for name, value in vars(model).items():
        elements = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else [value]
        if name != "_modules" and isinstance(next(iter(elements), None), nn.Module):
            yield from (element for element in elements if isinstance(element, nn.Module))


def find_module(model: nn.Module, name: str) -> nn.Module | None:
    """Return the submodule `name`, which may be spelled with or without the attributes of wrappers."""
    module = model
    for key in filter(lambda key: not is_wrapper_attribute(key), name.split(".")):
        while (child := getattr(module, key, None)) is None or not isinstance(child, nn.Module):
            wrapped = [each for child_name, each in list_children(module, "") if not child_name]
            if not wrapped:
                return None
            module = wrapped[0]
        module = child
    return module
