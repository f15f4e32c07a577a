"""Runs a step under a torch function mode, which is suspended inside the submodules that receive no labels.

So the mode sees the few operations of the step itself, its losses and its metrics, and none of the network's.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, override

import torch
from torch import Size, Tensor, nn
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric

from cj_lightning.callbacks.extraction import module_tree
from cj_lightning.callbacks.extraction.dataflow import Dataflow, find_score_tensors, list_tensors
from cj_lightning.callbacks.extraction.lineage import LabelChange, ScoreNode
from cj_lightning.callbacks.extraction.method_patches import MethodPatch
from cj_lightning.callbacks.lightning_types import LightningModule
from cj_lightning.utilities.compatibility import (
    get_call_method_name,
    get_function_modes,
    has_compiled_steps,
    is_compiled_function,
    is_loss_module,
    set_function_modes,
)

type OperationObserver = Callable[[Callable[..., Any], Sequence[Any], Mapping[str, Any], object], None]


@dataclass
class StepTrace:
    dataflow: Dataflow = field(default_factory=lambda: Dataflow({}, set(), record_gradients=False))
    observer: OperationObserver | None = None
    selected_outputs: list[ScoreNode] = field(default_factory=list)  # of the module that `logits` names
    inner_shapes: dict[str, Size] = field(default_factory=dict)  # of the outputs of modules within modules
    has_module_call: bool = False
    error: Exception | None = None  # of the tracing, which must not interrupt the step

    @contextmanager
    def capture_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = error


class _OperationMode(TorchFunctionMode):
    trace: StepTrace

    @override
    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not torch.compiler.is_compiling():
            try:
                self.trace.dataflow.record_operation(func, args, kwargs, result)
                if self.trace.observer is not None:
                    self.trace.observer(func, args, kwargs, result)
            except Exception as error:
                self.trace.error = error
        return result

    @contextmanager
    def suspend(self) -> Iterator[None]:
        """Remove only this mode from the stack: the others are the user's, or those of other monitors."""
        modes = get_function_modes()
        set_function_modes([mode for mode in modes if mode is not self])
        try:
            yield
        finally:
            set_function_modes(modes)


class StepTracer:
    """Traces the steps of one split. Nothing is installed outside `start` and `stop`."""

    def __init__(self, model: LightningModule, step_name: str, selected: tuple[str, nn.Module] | None) -> None:
        self._model, self._selected, self._mode = model, selected, _OperationMode()
        self._step_patch = MethodPatch(model.trainer.strategy, step_name, self._run_step)
        self.is_compiled = has_compiled_steps(model) or is_compiled_function(getattr(model, step_name))
        self._compiled_calls: list[tuple[str, list[Size], object]] = []
        self._patches: dict[nn.Module, list[MethodPatch]] = {}
        self._called_modules: set[nn.Module] | None = None  # during a pass's first step
        self._depth, self._is_in_compiled_call = 0, False
        self._trace = self._mode.trace = StepTrace()

    def find_modules(self) -> None:
        """Patch all modules in the next step, and in later steps only those that it calls itself."""
        if self.is_compiled and self._patches:
            return  # other patches would recompile the step
        model, self._called_modules = self._model, None if self.is_compiled else set()
        iterate = module_tree.iterate_outermost_modules if self.is_compiled else module_tree.iterate_descendants
        modules = [("", model), *filter(None, [self._selected]), *iterate(model)]
        if not self.is_compiled:
            unregistered = [each for x in module_tree.find_unregistered_modules(model) for each in x.modules()]
            modules += [("", each) for each in unregistered if isinstance(each, module_tree.FAST_PATH_TYPES)]
        self._patches = {}
        for name, module in modules:
            self._patches.setdefault(module, self._create_patches(name, module))

    def _create_patches(self, name: str, module: nn.Module) -> list[MethodPatch]:
        if isinstance(module, Metric):
            handler = partial(self._call_metric, module)
            return [MethodPatch(module, key, handler) for key in ("forward", "update") if not self.is_compiled]
        handler = partial(self._call_module, name, module, module_tree.is_sealed(module))
        patches = [MethodPatch(module, get_call_method_name(module), handler)]
        if module is self._model and not self.is_compiled:
            patches += [MethodPatch(module, "log", self._call_untraced)]
        return patches

    def start(self, trace: StepTrace) -> None:
        self._trace = self._mode.trace = trace
        self._step_patch.apply()

    def stop(self) -> None:
        self._step_patch.remove()
        self._trace = self._mode.trace = StepTrace()

    def trace_function[T](self, function: Callable[[], T]) -> T:
        """Call `function` as if it were part of the current step."""
        with self._mode:
            return function()

    def _run_step(self, step: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        trace, self._compiled_calls, self._is_in_compiled_call = self._trace, [], False
        trace.dataflow.scorings, trace.dataflow.candidates, trace.selected_outputs = [], [], []  # as LBFGS repeats it
        patches = [patch for patches in self._patches.values() for patch in patches]
        with _apply_patches(patches), nullcontext() if self.is_compiled else self._mode:
            output = step(*args, **kwargs)
        with self._trace.capture_error():
            self._finish_step(trace, output)
        return output

    def _finish_step(self, trace: StepTrace, output: object) -> None:
        dataflow, calls, self._compiled_calls = trace.dataflow, self._compiled_calls, []
        for name, input_shapes, module_output in calls:  # without the operations in between, shapes link the calls
            if name and find_score_tensors(module_output):
                nodes = dataflow.candidates
                dataflow.candidates = [x for x in nodes if x.values.shape not in input_shapes or x.head == name]
            self._record_call(name, [], module_output)
        if dataflow.record_gradients and not self.is_compiled:
            returned = map(dataflow.declare_scores, find_score_tensors(output).values())
            for node in [*returned, *([] if dataflow.scorings else dataflow.candidates)]:
                node.record_gradient()
        if calls:
            self._called_modules = None  # other patches would recompile the code
        if self._called_modules is not None and trace.has_module_call:
            outermost = [("", self._model), *module_tree.iterate_outermost_modules(self._model), self._selected]
            kept = self._called_modules | {each[1] for each in outermost if each}
            kept_types = (*module_tree.FAST_PATH_TYPES, Metric)
            self._patches = {x: each for x, each in self._patches.items() if x in kept or isinstance(x, kept_types)}
            self._called_modules = None

    def _call_untraced(self, method: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling():
            return method(*args, **kwargs)
        with self._mode.suspend():
            return method(*args, **kwargs)

    def _call_metric(self, metric: Metric, method: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling() or self._mode not in get_function_modes():
            return method(*args, **kwargs)
        with self._mode.suspend():
            with self._trace.capture_error():
                self._trace.dataflow.record_metric_update(args, kwargs, getattr(metric, "ignore_index", None))
            return method(*args, **kwargs)

    def _call_module(
        self, name: str, module: nn.Module, is_sealed: bool, method: Callable[..., object], /, *args: Any, **kwargs: Any
    ) -> object:
        if self.is_compiled or torch.compiler.is_compiling():
            is_outermost = not self._is_in_compiled_call
            self._is_in_compiled_call = module is not self._model
            output = method(*args, **kwargs)
            self._is_in_compiled_call = not is_outermost
            if (is_outermost and not is_loss_module(module)) or self._is_selected(name):
                self._compiled_calls.append((name, [x.shape for x in args if isinstance(x, Tensor)], output))
            return output
        if self._mode not in get_function_modes():
            return self._call_inner_module(name, method(*args, **kwargs))
        dataflow, inputs = self._trace.dataflow, list_tensors((*args, *kwargs.values()))
        candidates, is_model = dataflow.candidates, module is self._model
        if self._called_modules is not None and not self._depth:
            self._called_modules.add(module)
        is_traced = not is_sealed and (is_model or any(_may_be_target(dataflow, x, module) for x in inputs))
        if is_traced:
            output = method(*args, **kwargs) if is_model else self._call_traced(name, module, method, args, kwargs)
        with self._mode.suspend():
            if not is_traced:
                output = method(*args, **kwargs)
            if not is_model:
                dataflow.candidates = candidates  # the intermediate results of a submodule are not logits
            if name or is_model:
                with self._trace.capture_error():
                    self._record_call(name, inputs, output)
        return output

    def _call_traced(
        self, name: str, module: nn.Module, method: Callable[..., object], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> object:
        """Trace the operations of a module that receives labels, as it may compute the loss."""
        children = [x for x in module_tree.iterate_outermost_modules(module, name) if x[1] not in self._patches]
        self._depth += 1
        try:
            with _apply_patches([patch for child in children for patch in self._create_patches(*child)]):
                return method(*args, **kwargs)
        finally:
            self._depth -= 1

    def _call_inner_module(self, name: str, output: object) -> object:
        with self._trace.capture_error():
            if self._is_selected(name):
                self._record_call(name, [], output)
            elif self._called_modules is not None and name and isinstance(output, Tensor) and not output.is_nested:
                self._trace.inner_shapes |= {name: output.shape} if output.is_floating_point() else {}
        return output

    def _is_selected(self, name: str) -> bool:
        return self._selected is not None and name == self._selected[0]

    def _record_call(self, name: str, inputs: list[Tensor], output: object) -> None:
        trace = self._trace
        nodes, trace.has_module_call = trace.dataflow.record_module_call(name, inputs, output), True
        if self._is_selected(name):
            for node in nodes:
                node.retain(record_gradient=trace.dataflow.record_gradients and not self.is_compiled)
            trace.selected_outputs += nodes


def _may_be_target(dataflow: Dataflow, tensor: Tensor, module: nn.Module) -> bool:
    """Whether `tensor` holds labels. A network that receives `labels == padding` uses it as an attention mask."""
    lineage = dataflow.get_lineage(tensor)
    if lineage.labels is None or lineage.scores is not None:
        return False
    is_mask = lineage.labels.change is not LabelChange.NONE and tensor.dtype == torch.bool
    return not is_mask or next(module.parameters(), None) is None


@contextmanager
def _apply_patches(patches: list[MethodPatch]) -> Iterator[None]:
    try:
        for patch in patches:
            patch.apply()
        yield
    finally:
        for patch in patches:
            patch.remove()
