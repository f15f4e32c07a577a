"""Records the outputs of a few layers, spread over a model's depth, as one vector per sample."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cj_lightning.callbacks.extraction.dataflow import find_score_tensors
from cj_lightning.callbacks.extraction.module_tree import iterate_descendants
from cj_lightning.pipeline.result import INPUT_LAYER, OUTPUT_LAYER
from cj_lightning.utilities.exceptions import InvalidArgumentError

_LAYER_COUNT = 6  # besides the input
_MAX_WIDTH = 1024
_POOLS: dict[int, Callable[..., Tensor]] = {
    1: functional.adaptive_avg_pool1d,
    2: functional.adaptive_avg_pool2d,
    3: functional.adaptive_avg_pool3d,
}


class LayerRecorder:
    """`vectors` holds each recorded layer's batches, in the order in which the layers run."""

    def __init__(self, model: nn.Module, selected_layer: str | None) -> None:
        self._modules = dict(iterate_descendants(model))
        if selected_layer not in (None, INPUT_LAYER, OUTPUT_LAYER, *self._modules):
            raise InvalidArgumentError("layer", "'input', 'output' or the name of a submodule", selected_layer)
        self.vectors: dict[str, list[Tensor]] = {}
        self._selected_layer, self._is_first_batch = selected_layer, True
        self._batch: dict[str, Tensor] = {}
        self._row_count, self._is_channels_first = 0, True
        self._token_mask: Tensor | None = None

    @contextmanager
    def install_hooks(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, module in self._modules.items():
                stack.enter_context(module.register_forward_hook(partial(self._record_output, name)))
            yield

    def start_batch(self, row_count: int, inputs: Tensor | None, token_mask: Tensor | None) -> None:
        self._batch, self._row_count, self._token_mask, self._is_channels_first = {}, row_count, token_mask, True
        if inputs is not None:
            self._record_tensor(INPUT_LAYER, inputs)

    def finish_batch(self, output_width: int) -> None:
        """A layer is dropped if it did not run, or if its width varies or its values are not finite."""
        if self._is_first_batch:
            self.vectors, self._is_first_batch = {name: [] for name in self._select_layers(output_width)}, False
        for name, parts in list(self.vectors.items()):
            values = self._batch.get(name)
            if values is None or not values.isfinite().all() or (parts and parts[0].shape[1] != values.shape[1]):
                del self.vectors[name]
            else:  # tabular input may need its precision
                parts.append((values if name == INPUT_LAYER else values.bfloat16()).cpu())

    def _select_layers(self, output_width: int) -> list[str]:
        if self._selected_layer in self._batch:
            return [self._selected_layer]
        names: list[str] = []
        for name, values in self._batch.items():  # a container repeats the output of its last child
            if name != INPUT_LAYER and not (names and torch.equal(values, self._batch[names[-1]])):
                names.append(name)
        while names and self._batch[names[-1]].shape[1] <= output_width:
            names.pop()
        indices = np.unique(np.linspace(0, len(names) - 1, min(len(names), _LAYER_COUNT)).round().astype(int))
        return [*self._batch.keys() & {INPUT_LAYER}, *(names[index] for index in indices)]

    def _record_output(self, name: str, module: nn.Module, inputs: object, output: object) -> None:
        if isinstance(module, (nn.Conv1d, nn.Linear, nn.Embedding, nn.RNNBase, nn.LayerNorm)):
            self._is_channels_first = isinstance(module, nn.Conv1d)
        elif isinstance(module, (nn.Conv2d, nn.Conv3d)):
            self._is_channels_first = True
        if (values := next(iter(find_score_tensors(output).values()), None)) is not None:
            self._record_tensor(name, values)

    def _record_tensor(self, name: str, values: Tensor) -> None:
        is_required = self._is_first_batch or name in self.vectors
        if is_required and name not in self._batch and values.ndim > 1 and len(values) == self._row_count:
            self._batch[name] = self._pool_positions(values.float()).clone()  # the next layer may work in place

    def _pool_positions(self, values: Tensor) -> Tensor:
        """Average over tokens, or over the cells of the finest spatial grid that fits `_MAX_WIDTH`."""
        mask = self._token_mask
        if values.ndim == 3 and mask is not None and mask.shape == values.shape[:2]:
            values = values.where(mask[..., None] > 0, 0).sum(1) / mask.count_nonzero(1).clamp(min=1)[:, None]
        elif values.ndim > 2 and not self._is_channels_first:
            values = values.flatten(1, -2).mean(1)
        elif values.ndim - 2 in _POOLS:
            side = max(1, int((_MAX_WIDTH / values.shape[1]) ** (1 / (values.ndim - 2)) + 1e-6))
            values = _POOLS[values.ndim - 2](values, [min(side, size) for size in values.shape[2:]])
        values = values.flatten(1)
        return functional.adaptive_avg_pool1d(values, _MAX_WIDTH) if values.shape[1] > _MAX_WIDTH else values
