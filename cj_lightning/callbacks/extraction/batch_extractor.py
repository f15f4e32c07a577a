"""Turns each step of one split into predictions, labels and sample ids."""

from collections.abc import Mapping, MutableMapping
from typing import Any, NamedTuple

from torch import Tensor

from cj_lightning.callbacks.extraction.alignment import BatchLabels, align_scores
from cj_lightning.callbacks.extraction.batch_fields import (
    FieldPath,
    find_tensor_fields,
    get_batch_fields,
    get_nested_field,
)
from cj_lightning.callbacks.extraction.dataflow import METRIC, Dataflow
from cj_lightning.callbacks.extraction.embedding_check import EmbeddingDetector
from cj_lightning.callbacks.extraction.errors import EmptyStepError
from cj_lightning.callbacks.extraction.graphs import find_node_ids, get_seed_count
from cj_lightning.callbacks.extraction.ids.reader import BatchIds, SampleIdReader
from cj_lightning.callbacks.extraction.label_reader import LabelReader, select_sample_labels
from cj_lightning.callbacks.extraction.lineage import LabelChange, Scoring
from cj_lightning.callbacks.extraction.logits_discovery import LogitsFinder
from cj_lightning.callbacks.extraction.loss_analysis import infer_options
from cj_lightning.callbacks.extraction.masks import LabelMasker, MaskedStep
from cj_lightning.callbacks.extraction.module_tree import find_module
from cj_lightning.callbacks.extraction.operations import LOSSES
from cj_lightning.callbacks.extraction.ordinal_check import check_not_ordinal
from cj_lightning.callbacks.extraction.selectors import FieldSelectors
from cj_lightning.callbacks.extraction.step_tracer import OperationObserver, StepTrace, StepTracer
from cj_lightning.callbacks.lightning_types import LightningModule
from cj_lightning.data.dataset_items import FieldKey, find_label_candidates
from cj_lightning.data.input_format import InputOptions

_STEP_NAMES = {"train": "training_step", "val": "validation_step", "test": "test_step"}


class ExtractedBatch(NamedTuple):
    preds: Tensor
    target: Tensor  # each row's own label, also if the step mixes the labels
    ids: Any
    gradient: Tensor | None  # of the loss with respect to `preds`
    loss_targets: list[Tensor]  # what each call of a torch loss function received with all of `preds`


class BatchExtractor:
    """`options` gains what the first step's loss implies. `heads` gains this split's, and is shared by all splits."""

    def __init__(
        self,
        model: LightningModule,
        loop: str,
        selectors: FieldSelectors,
        options: InputOptions,
        class_names: list[str] | None,
        heads: set[str],
    ) -> None:
        self.options, self.class_names, self._selectors, self._heads = options, class_names, selectors, heads
        module_name = selectors.logits.partition("[")[0] if isinstance(selectors.logits, str) else ""
        module = find_module(model, module_name) if module_name else None
        self._tracer = StepTracer(model, _STEP_NAMES[loop], None if module is None else (module_name, module))
        self._label_reader = LabelReader(selectors, class_names, self._tracer)
        self._logits_finder = LogitsFinder(model, selectors.logits, module is not None, loop == "train", heads)
        self.id_reader = SampleIdReader(model.trainer, selectors.ids)
        self._masker = LabelMasker(selectors.mask, loop, check_undeclared_masks=options.ignore_index is None)
        self.embedding_detector = EmbeddingDetector()
        self._trace = StepTrace()
        self.has_node_ids = False  # the ids name the nodes of a graph, not the dataset's items
        self.has_derived_labels = False  # the labels may differ from an item's default label
        self._is_first_step = self._is_new_pass = True
        self._fields: dict[FieldPath, Tensor] = {}
        self._original_fields: dict[object, object] = {}  # the step may pop fields from its batch

    def start_pass(self) -> None:
        self.embedding_detector, self._is_new_pass = EmbeddingDetector(), True

    def start_step(
        self,
        loaders: list[object],
        batch: object,
        batch_index: int,
        *,
        record_gradients: bool,
        observer: OperationObserver | None = None,
    ) -> None:
        self._original_fields = dict(batch) if isinstance(batch, MutableMapping) else {}
        self._trace = StepTrace(observer=observer)
        self.id_reader.start_batch(loaders, batch_index)
        with self._trace.capture_error():
            if self._is_new_pass:
                self._tracer.find_modules()
            self._fields, self._is_new_pass = find_tensor_fields(batch), False
            followed, input_ids = self._label_reader.select_fields(self._fields), set(map(id, self._fields.values()))
            self._trace.dataflow = Dataflow(followed, input_ids, record_gradients=record_gradients)
        self._tracer.start(self._trace)

    def cancel_step(self) -> None:
        self._tracer.stop()
        self._trace.dataflow.close()
        self._trace, self._fields, self._original_fields = StepTrace(), {}, {}

    def finish_step(self, batch: object, outputs: object) -> ExtractedBatch | None:
        """Return None if the step scored none of the batch's labels."""
        if self._original_fields and isinstance(batch, Mapping) and not self._original_fields.keys() <= batch.keys():
            batch = self._original_fields | dict(batch)
        try:
            return self._extract(self._trace, batch, outputs)
        finally:
            self.cancel_step()

    def _extract(self, trace: StepTrace, batch: object, outputs: object) -> ExtractedBatch | None:
        if trace.error is not None:
            raise trace.error
        if not (trace.has_module_call or trace.dataflow.scorings or isinstance(outputs, Tensor) or outputs):
            raise EmptyStepError("The step called no module and returned nothing.")
        if self._label_reader.is_unlabeled(self._fields):
            return None
        recorded_ids = self.id_reader.recorded_ids
        labels = self._label_reader.read_labels(batch, outputs, self._fields, trace.dataflow, recorded_ids)
        if not (scorings := self._logits_finder.find_scorings(trace, outputs, labels)):
            return None
        first, label_path = scorings[0], self._label_reader.path or ()
        graph = get_batch_fields(get_nested_field(batch, label_path[:-1]))
        labels, batch_ids = self._identify_samples(batch, graph, labels, scorings)
        preds, target, gradient = align_scores(scorings, labels, self.options)
        if not len(target):
            return None
        if self._is_first_step:
            self._inspect_first_step(batch, first, labels)
            self.options, self._is_first_step = infer_options(self.options, first, preds, target), False
        step = MaskedStep(batch, self._fields, label_path, scorings)
        target = self._masker.mask_labels(step, preds, target, self.options)
        if first.is_loss or first.operation == METRIC:
            self._heads.add(first.scores.head)
        elif first.scores.head not in self._heads and not self._logits_finder.is_returned:
            self.embedding_detector.add_batch(preds, target)
        if (seed_count := get_seed_count(graph)) is not None:
            return ExtractedBatch(preds[:seed_count], target[:seed_count], batch_ids.ids[:seed_count], None, [])
        losses = [x for x in trace.dataflow.scorings if x.operation in LOSSES and x.scores is first.scores]
        has_all_rows = not first.is_selection and batch_ids.kept_rows is None
        target, (preds, gradient) = batch_ids.align_rows(target, [preds, gradient], self.options)
        return ExtractedBatch(preds, target, batch_ids.ids, gradient, [x.target for x in losses if has_all_rows])

    def _identify_samples(
        self, batch: object, graph: dict[FieldKey, object], labels: BatchLabels, scorings: list[Scoring]
    ) -> tuple[BatchLabels, BatchIds]:
        """Return the labels with one row per sample, and the samples' ids."""
        has_user_ids = self._selectors.ids is not None
        node_ids = None if has_user_ids else find_node_ids(graph, labels.values, self.id_reader.loader)
        self.has_node_ids = node_ids is not None
        drawn_ids = None if has_user_ids or self.has_node_ids else self.id_reader.recorded_ids
        labels = select_sample_labels(labels, scorings, None if drawn_ids is None else len(drawn_ids))
        if self.has_node_ids:
            return labels, BatchIds(node_ids, None, None)
        return labels, self.id_reader.read_ids(batch, labels.values)

    def _inspect_first_step(self, batch: object, scoring: Scoring, labels: BatchLabels) -> None:
        if not labels.is_final:
            check_not_ordinal(scoring, labels.values)
        if (view := scoring.labels) is not None:
            is_default_field = [view.path] == [(key,) for key in find_label_candidates(batch)]
            self.has_derived_labels = view.change is not LabelChange.NONE or view.is_selection or not is_default_field
