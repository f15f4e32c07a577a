"""Runs a model over a loader, and collects each sample's label, id, logits and layer outputs."""

import inspect
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from tqdm import tqdm

from cj_lightning.callbacks.extraction.batch_fields import get_batch_fields
from cj_lightning.callbacks.extraction.dataflow import find_score_tensors
from cj_lightning.callbacks.extraction.ids.reader import SampleIdReader
from cj_lightning.callbacks.extraction.ids.recording import IterationRecorder
from cj_lightning.callbacks.extraction.module_tree import is_compiled, list_children
from cj_lightning.callbacks.extraction.selectors import FieldSelectors, apply_selector
from cj_lightning.data.conversion import convert_labels
from cj_lightning.data.dataset_items import FieldKey, find_label_candidates
from cj_lightning.data.field_names import INPUT_NAME
from cj_lightning.data.sample_ids import SampleIdBuffer, convert_ids
from cj_lightning.inference.layer_recorder import LayerRecorder
from cj_lightning.utilities import compatibility
from cj_lightning.utilities.exceptions import AmbiguousInputError, Argument, EmptyInputError, InputError
from cj_lightning.utilities.rng_isolation import preserve_rng_state
from cj_lightning.utilities.table_readers import PROGRESS_BAR_OPTIONS

_FORWARD_ADVICE = "Pass forward=, a function from a batch to its logits, such as lambda batch: model.net(batch[0])."


class ModelOutputs(NamedTuple):
    """On the CPU, with a row for each sample that the loader drew."""

    logits: Tensor
    target: Tensor
    ids: np.ndarray
    layers: dict[str, list[Tensor]]  # each layer's batches, in the order in which the layers run


class ModelRunner:
    """`selectors.logits`, if set, is the user's function from a batch to its logits."""

    def __init__(
        self, model: nn.Module, selectors: FieldSelectors, class_names: list[str] | None, layer: str | None
    ) -> None:
        self._model, self._selectors, self._class_names = _unwrap_model(model), selectors, class_names
        self.device = next(self._model.parameters(), torch.empty(0, device="cpu")).device
        self._recorder = LayerRecorder(self._model, layer)
        self._id_reader = SampleIdReader(None, selectors.ids, self._model)
        self._label_key: FieldKey | None = None

    def run_pass(self, loader: Iterable[object]) -> ModelOutputs:
        logits, targets, ids, kept_rows = [], [], SampleIdBuffer(), []
        batches = compatibility.iterate_observed(loader, IterationRecorder)
        total = len(loader) if isinstance(getattr(loader, "dataset", loader), Sized) else None  # type: ignore[arg-type]
        with preserve_rng_state(loader), _evaluation_mode(self._model), self._recorder.install_hooks():
            for index, (batch, record) in enumerate(tqdm(batches, "Predicting", total, **PROGRESS_BAR_OPTIONS)):
                self._id_reader.start_batch([loader], index, [record])
                batch = self._transfer_batch(batch)
                labels = self._read_labels(batch)
                batch_ids = self._id_reader.read_ids(batch, labels)
                rows = np.arange(len(labels)) if batch_ids.kept_rows is None else batch_ids.kept_rows
                ids.append(convert_ids(batch_ids.ids, len(rows)))
                indices = torch.tensor(rows, device="cpu")
                logits.append(self._compute_logits(batch, labels).float().cpu()[indices])
                targets.append(labels.cpu()[indices])
                kept_rows.append(indices)
        if not logits:
            raise EmptyInputError("The dataloader yielded no batch.")
        for parts in self._recorder.vectors.values():
            parts[:] = [part[rows] for part, rows in zip(parts, kept_rows, strict=True)]
        return ModelOutputs(torch.cat(logits), torch.cat(targets), ids.to_array(), self._recorder.vectors)

    def _transfer_batch(self, batch: object) -> object:
        model: Any = self._model
        if not hasattr(model, "transfer_batch_to_device"):
            return move_data_to_device(batch, self.device)
        batch = model.transfer_batch_to_device(model.on_before_batch_transfer(batch, 0), self.device, 0)
        return model.on_after_batch_transfer(batch, 0)

    def _read_labels(self, batch: object) -> Tensor:
        if self._selectors.target is None and self._label_key is None:
            self._label_key = self._find_label_key(batch)
        selector = self._label_key if self._selectors.target is None else self._selectors.target
        return torch.atleast_1d(convert_labels(apply_selector("target", selector, batch), self._class_names))  # type: ignore[arg-type]

    def _find_label_key(self, batch: object) -> FieldKey:
        keys, fields = find_label_candidates(batch, [self._selectors.ids]), get_batch_fields(batch)
        if len(keys) > 1:  # unlike a mask, a label is one value; unlike an index, it repeats
            indices = self._id_reader.recorded_ids
            value_counts = {
                key: len(x.unique()) for key in keys if isinstance(x := fields.get(key), Tensor) and x.ndim == 1
            }
            sample_count = max(value_counts.values(), default=0) if indices is None else len(set(indices))
            keys = [key for key, count in value_counts.items() if count < sample_count] or [*value_counts] or keys
        if len(keys) != 1:
            problem = f"Cannot determine which of the batch's fields {keys or list(fields)} is the label. Pass "
            raise AmbiguousInputError(problem, Argument("target"), ", a key or a function.", parameter="target")
        return keys[0]

    def _compute_logits(self, batch: object, labels: Tensor) -> Tensor:
        excluded = (self._label_key, self._selectors.target, self._selectors.ids)
        inputs = {key: value for key, value in get_batch_fields(batch).items() if key not in excluded}
        arrays = [x for x in inputs.values() if isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 1]
        mask = inputs.get("attention_mask")
        self._recorder.start_batch(len(labels), next(iter(arrays), None), mask if isinstance(mask, Tensor) else None)
        if callable(forward := self._selectors.logits):
            output = forward(batch)
        else:
            output = _call_network(_find_network(self._model), batch, inputs)
        logits = _select_logits(output, labels)
        self._recorder.finish_batch(logits.shape[1])
        return logits


def _unwrap_model(model: nn.Module) -> nn.Module:
    """Hooks do not see into compiled or replicated modules."""
    while is_compiled(model) or isinstance(model, (DataParallel, DistributedDataParallel)):
        if not (wrapped := [child for name, child in list_children(model, "") if not name]):
            break
        model = wrapped[0]
    return model


@contextmanager
def _evaluation_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        model.train(modes[model])
        for module, is_training in modes.items():
            module.training = is_training


def _find_network(model: nn.Module) -> nn.Module:
    """Return `model`, or its only child with parameters if it defines no `forward`."""
    if model.forward.__qualname__ not in ("LightningModule.forward", nn.Module.forward.__qualname__):
        return model
    children = [child for child in model.children() if next(child.parameters(), None) is not None]
    if len(children) != 1:
        raise InputError(f"{type(model).__name__} defines no forward method. {_FORWARD_ADVICE}")
    return children[0]


def _call_network(network: nn.Module, batch: object, inputs: dict[FieldKey, object]) -> object:
    """Match the batch's fields, except the label and id, to the parameters of `forward`."""
    parameters = list(inspect.signature(network.forward).parameters.values())
    names = [each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    required = [each.name for each in parameters if each.name in names and each.default is each.empty]
    tensors = {key: value for key, value in inputs.items() if isinstance(value, Tensor)}
    keywords = {str(key): value for key, value in inputs.items() if key in names}
    if not names:  # a wrapper with **kwargs
        keywords = {key: value for key, value in tensors.items() if isinstance(key, str)}
    try:
        if required == ["batch"]:
            return network(batch)
        if keywords and keywords.keys() >= set(required):
            return network(**keywords)
        named_inputs = [value for key, value in tensors.items() if INPUT_NAME.fullmatch(str(key).lower())]
        arguments = list(inputs.values()) if isinstance(batch, (list, tuple)) else named_inputs or [*tensors.values()]
        return network(*arguments[: max(len(required), 1)])
    except Exception as error:
        error.add_note(f"audit_model called {type(network).__name__} with fields of the batch. {_FORWARD_ADVICE}")
        raise


def _select_logits(output: object, labels: Tensor) -> Tensor:
    """Return (B, K): the field "logits", or else the narrowest, since an embedding is wider."""
    candidates = find_score_tensors(output)
    tensors = [candidates["logits"]] if "logits" in candidates else list(candidates.values())
    matrices = [each.reshape(len(labels), -1) for each in tensors if len(each) == len(labels) and each.ndim <= 2]
    if not matrices:
        raise InputError(
            f"audit_model needs a label and a row of logits per sample; got labels of shape {tuple(labels.shape)} and "
            f"outputs of shapes {[tuple(each.shape) for each in tensors]}. For tokens or pixels, pass held-out "
            f"predictions to audit. Otherwise: {_FORWARD_ADVICE}"
        )
    return min(matrices, key=lambda each: each.shape[1])
