"""The entry point for a trained model."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from cj_lightning.algorithms.features.layer_selection import LayerStatistics, select_layer
from cj_lightning.auditing import audit
from cj_lightning.callbacks.dataset_linker import DatasetLinker
from cj_lightning.callbacks.extraction.selectors import FieldSelectors, Selector
from cj_lightning.data.conversion import convert_class_names
from cj_lightning.data.dataset_views import find_class_names
from cj_lightning.data.features import convert_feature_input
from cj_lightning.data.sample_ids import argsort_rows, find_duplicates, find_rows
from cj_lightning.inference.model_runner import ModelOutputs, ModelRunner
from cj_lightning.pipeline.features import FeatureAnalysis
from cj_lightning.pipeline.flagging import FlagPolicy
from cj_lightning.pipeline.result import OUTPUT_LAYER, AuditResult
from cj_lightning.report import NoiseReport
from cj_lightning.utilities.exceptions import DuplicateIdError, InputError

_MIN_SELECTION_ROW_COUNT, _SELECTION_ROWS_PER_CLASS = 5000, 20
_UNDECIDABLE_REASON = (
    "the model may have memorized these labels: it agrees with nearly all, and its earlier layers are too weak to "
    "check them. Use audit_features on pretrained embeddings or, if the model has not seen them, pass layer='output'"
)


def audit_model(
    model: nn.Module,
    dataloader: Iterable[Any],
    class_names: Sequence[str] | None = None,
    *,
    forward: Callable[[Any], Any] | None = None,
    target: Selector | None = None,
    ids: Selector | None = None,
    layer: str | None = None,
    ignore_index: int | None = None,
) -> NoiseReport:
    """Find wrong labels with a trained classifier, also among the labels that it has memorized.

    One pass without gradients records the logits and a few layers. The labels are judged from the last of these
    that does not encode them, which `report.layer` names. The model and the random generators remain as they were.

    Args:
        model: any module or LightningModule with one label per sample. It runs on the device where it is.
        dataloader: batches of inputs and labels, in any order.
        class_names: by default, those of the dataset or the model.
        forward: a function from a batch to its logits, if the batch's fields are not the arguments of `model`.
        target, ids: a key or a function of the batch, as in `LabelNoiseMonitor`.
        layer: judge from "input", "output" or the submodule of this name.
        ignore_index: a label to skip, besides -100.

    Returns:
        The report, with its rows in the order of their ids, and with the findings of `audit_features`.

    Raises:
        ValueError: the labels, ids or logits cannot be identified. The message names the keyword to pass.

    >>> from torch.utils.data import DataLoader, TensorDataset
    >>> labels = torch.arange(200) % 2
    >>> inputs = torch.randn(200, 2, generator=torch.Generator().manual_seed(0)) + 8 * torch.eye(2)[labels]
    >>> labels[7] = 0
    >>> report = audit_model(nn.Identity(), DataLoader(TensorDataset(inputs, labels), 50, shuffle=True))
    >>> report.layer, report.issues["id"].tolist()
    ('output', [7])
    """
    dataset, selectors = getattr(dataloader, "dataset", None), FieldSelectors(forward, target, ids, None)
    names = convert_class_names(class_names) or find_class_names(dataset) or find_class_names(model)
    runner = ModelRunner(model, selectors, names, layer)
    result = _judge_labels(runner.run_pass(dataloader), names, layer, ignore_index, runner.device)
    return NoiseReport.from_result(DatasetLinker().link(result, dataset, selectors))


def _judge_labels(
    outputs: ModelOutputs, names: list[str] | None, layer: str | None, ignore_index: int | None, device: torch.device
) -> AuditResult:
    rows = np.flatnonzero(~find_duplicates(outputs.ids))  # a sampler may repeat a sample
    _check_repeated_labels(outputs, rows)
    rows = rows[argsort_rows(outputs.ids[rows], None)]
    from_output = audit(outputs.logits[rows], outputs.target[rows], outputs.ids[rows], names, ignore_index=ignore_index)
    if from_output.adapter.has_label_lists:
        raise InputError("audit_model needs one label per sample. For several, pass held-out predictions to audit.")
    if layer not in (None, OUTPUT_LAYER, *outputs.layers):
        raise InputError(f"The layer {layer!r} does not give one finite vector per sample. Select another.")
    scores = from_output.row_scores
    rows = rows[find_rows(outputs.ids[rows], None, scores.ids, None)]  # without the unlabeled ones

    def analyze_layer(name: str, subset: np.ndarray | slice = slice(None)) -> FeatureAnalysis:
        features = torch.cat(outputs.layers[name])[rows[subset]].to("cpu" if device.type == "mps" else device)
        return FeatureAnalysis(
            convert_feature_input(features, scores.given[subset], scores.ids[subset], from_output.class_names)
        )

    if layer is None:
        row_count = max(_MIN_SELECTION_ROW_COUNT, _SELECTION_ROWS_PER_CLASS * len(from_output.class_names))
        subset = np.random.default_rng(0).permutation(len(rows))[:row_count]
        probes = [analyze_layer(name, subset).audit_labels(FlagPolicy()) for name in outputs.layers]
        if (index := _select_result(probes, from_output)) is None:
            return from_output.withhold_estimate(_UNDECIDABLE_REASON)
        layer = [*outputs.layers, OUTPUT_LAYER][index]
    if not outputs.layers:
        return replace(from_output, layer=layer)
    analysis = analyze_layer(list(outputs.layers)[-1] if layer == OUTPUT_LAYER else layer)
    result = from_output if layer == OUTPUT_LAYER else analysis.audit_labels(FlagPolicy())
    return replace(analysis.add_findings(result), layer=layer)


def _select_result(probes: list[AuditResult], from_output: AuditResult) -> int | None:
    def summarize_result(result: AuditResult) -> LayerStatistics:
        error_probability = torch.from_numpy(result.row_scores.error_probability) * result.informative
        label_probability = 0.0 if result is from_output else torch.from_numpy(result.row_scores.confidence)
        return LayerStatistics.compute(result.accuracy, error_probability, label_probability)

    return select_layer([*map(summarize_result, probes), summarize_result(from_output)])


def _check_repeated_labels(outputs: ModelOutputs, first_rows: np.ndarray) -> None:
    expected = outputs.target[first_rows[find_rows(outputs.ids[first_rows], None, outputs.ids, None)]]
    if len(rows := (outputs.target != expected).nonzero()):
        raise DuplicateIdError(outputs.ids[[int(rows[0, 0])]].tolist()[0], int(rows[0, 0]), "labels")
