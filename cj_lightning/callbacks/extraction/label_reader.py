"""Reads each step's labels from where the first step had them, with their positions in the batch."""

from functools import partial

import numpy as np
from torch import Tensor

from cj_lightning.callbacks.extraction.alignment import BatchLabels
from cj_lightning.callbacks.extraction.batch_fields import FieldPath, get_nested_field
from cj_lightning.callbacks.extraction.dataflow import Dataflow
from cj_lightning.callbacks.extraction.label_discovery import FirstStep, find_label_path, may_hold_labels
from cj_lightning.callbacks.extraction.lineage import LabelChange, Scoring
from cj_lightning.callbacks.extraction.selectors import FieldSelectors, apply_selector
from cj_lightning.callbacks.extraction.step_tracer import StepTracer
from cj_lightning.data.conversion import TensorLike, convert_labels
from cj_lightning.data.dataset_items import FieldKey, find_named_keys, get_fields
from cj_lightning.data.field_names import LABEL_NAMES


class LabelReader:
    def __init__(self, selectors: FieldSelectors, class_names: list[str] | None, tracer: StepTracer) -> None:
        self._selectors, self._class_names, self._tracer = selectors, class_names, tracer
        self._is_located = self._is_tensor_field = False
        self.path: FieldPath | None = None  # of the field that the labels derive from
        self._output_key: FieldKey | None = None  # of labels that the step returns next to "logits"
        self._is_output_selection = False

    def select_fields(self, fields: dict[FieldPath, Tensor]) -> dict[FieldPath, Tensor]:
        """Return the fields to follow through a step."""
        if self._is_located:
            return {path: field for path, field in fields.items() if path == self.path}
        return {path: field for path, field in fields.items() if may_hold_labels(path, field)}

    def is_unlabeled(self, fields: dict[FieldPath, Tensor]) -> bool:
        """Whether the batch lacks the field that earlier batches had, as in semi-supervised training."""
        return self._selectors.target is None and self._is_tensor_field and self.path not in fields

    def read_labels(
        self,
        batch: object,
        outputs: object,
        fields: dict[FieldPath, Tensor],
        dataflow: Dataflow,
        ids: np.ndarray | None,
    ) -> BatchLabels:
        selector = self._selectors.target
        if not self._is_located and selector is None:
            self._locate(FirstStep(batch, outputs, fields, dataflow, ids))
        if callable(selector):
            value = self._tracer.trace_function(partial(apply_selector, "target", selector, batch))
        elif selector is not None:
            value = apply_selector("target", selector, batch)
        elif self._output_key is not None and not self._is_output_selection:
            value = apply_selector("target", self._output_key, outputs)
        else:
            value = get_nested_field(batch, self.path or ())
        if self._is_output_selection and self._output_key is not None:
            dataflow.record_metric_update(
                [get_fields(outputs).get(key) for key in ("logits", self._output_key)], {}, None
            )
        view = dataflow.get_lineage(value).labels
        view = view if view is not None and view.change <= LabelChange.TRANSFORMED else None
        if not self._is_located:
            self.path = view.path if view else self.path
            self._is_located, self._is_tensor_field = True, self.path in fields
        return BatchLabels(self._convert(value), view, is_final=callable(selector) or self._output_key is not None)

    def _locate(self, step: FirstStep) -> None:
        outputs = get_fields(step.outputs)
        if "logits" not in outputs or len(keys := find_named_keys(outputs, LABEL_NAMES)) != 1:
            self.path = find_label_path(step, (self._selectors.ids, self._selectors.mask))
            return
        self._output_key, view = keys[0], step.dataflow.get_lineage(outputs[keys[0]]).labels
        if view is not None and view.is_selection and view.change <= LabelChange.TRANSFORMED:
            # The ids are those of the whole batch, unless the user selects them as the step does.
            selector, label_count = self._selectors.ids, len(view.get_root().values)
            if selector is None or len(apply_selector("ids", selector, step.batch)) == label_count:
                self.path, self._is_output_selection = view.path, True

    def _convert(self, value: TensorLike) -> Tensor:
        labels = convert_labels(value, self._class_names)
        return labels if labels.ndim else labels[None]


def select_sample_labels(labels: BatchLabels, scorings: list[Scoring], sample_count: int | None) -> BatchLabels:
    """Return the part of a field that the step scores, if only that part has one label per sample.

    It is a column of a table, or every n-th label of a graph's nodes.
    """
    views = [each.labels for each in scorings if each.labels]
    if not views or labels.view is None or labels.view.is_selection:
        return labels
    ancestors = list(views[0].iterate_ancestors())[::-1]
    if sample_count not in (None, len(labels.values)):
        selected = [view for view in ancestors if view.values.shape[:1] == (sample_count,)]
    else:
        is_single_column = len({view.column for view in views}) == 1 and labels.values.shape[1:].numel() > 1
        selected = [view for view in ancestors if view.column is not None and is_single_column]
    return labels._replace(values=convert_labels(selected[0].values, None), view=selected[0]) if selected else labels
