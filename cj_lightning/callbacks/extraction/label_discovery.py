"""Locates the labels in a split's first step. An ambiguous step raises `InputError`."""

import math
from collections.abc import Container
from typing import NamedTuple

import numpy as np
from torch import Tensor

from cj_lightning.callbacks.extraction.alignment import fits_labels
from cj_lightning.callbacks.extraction.batch_fields import FieldPath, format_selector, get_batch_fields
from cj_lightning.callbacks.extraction.dataflow import INDEXING, METRIC, Dataflow, find_score_tensors
from cj_lightning.callbacks.extraction.lineage import Scoring
from cj_lightning.callbacks.extraction.operations import LOSSES
from cj_lightning.data.dataset_items import find_label_candidates
from cj_lightning.data.field_names import LABEL_NAMES
from cj_lightning.utilities.exceptions import AmbiguousInputError


class FirstStep(NamedTuple):
    batch: object
    outputs: object
    fields: dict[FieldPath, Tensor]
    dataflow: Dataflow
    ids: np.ndarray | None


def may_hold_labels(path: FieldPath, field: Tensor) -> bool:
    """Whether the field is worth following through the first step. Images and features are not."""
    if field.is_nested or field.is_sparse or field.is_complex() or not field.numel():
        return False
    if not field.is_floating_point() or (path and str(path[-1]).lower() in LABEL_NAMES):
        return True
    values = field.nan_to_num()
    if field.ndim > 2:
        return bool((values % 1 == 0).all())
    return bool((values % 1 == 0).all(0).any() or ((values >= 0) & (values <= 1)).all())  # a column may hold labels


def find_label_path(step: FirstStep, excluded_keys: Container[object]) -> FieldPath:
    """By priority: given to a loss, to a metric, conventionally named, compared with scores, or in their range."""
    conventional: list[FieldPath] = [(key,) for key in find_label_candidates(step.batch, excluded_keys)]
    conventional = [path for path in conventional if not any(x[:-1] == path for x in step.fields)]
    conventional = conventional or [path for path in step.fields if path and str(path[-1]).lower() in LABEL_NAMES]
    scorings = [each for each in step.dataflow.scorings if each.labels and each.operation != INDEXING]
    paths = (
        _list_paths([each for each in scorings if each.operation in LOSSES], conventional)
        or _list_paths([each for each in scorings if each.operation == METRIC], conventional)
        or [path for path in _list_paths(scorings, conventional) if path in conventional]
        or conventional
        or _list_paths(scorings, conventional)
    )
    if len(paths) > 1:  # an index or a weight next to the label
        paths = [path for path in paths if path in step.fields and _is_plausible(step.fields[path], step)] or paths
    if len(paths) == 1:
        return paths[0]
    paths = paths or [path for path, field in step.fields.items() if _is_plausible(field, step)]
    names = ", ".join(format_selector(path) for path in paths or [(key,) for key in get_batch_fields(step.batch)])
    advice = f" Pass LabelNoiseMonitor(target={format_selector(paths[0])})." if paths else ""
    problem = (
        f"Cannot determine which field of the batch is the label ({'candidates' if paths else 'fields'}: {names})."
    )
    raise AmbiguousInputError(problem + advice, parameter="target")


def _list_paths(scorings: list[Scoring], preferred: list[FieldPath]) -> list[FieldPath]:
    """Return the fields whose loss has the largest weight. Of several for the same scores, as in mixup, the first."""
    pairs = [(each, each.labels.path) for each in scorings if each.labels]
    pairs = [pair for pair in pairs if pair[1] in preferred] or pairs
    first_paths = {scoring.scores: path for scoring, path in reversed(pairs)}
    weights: dict[FieldPath, float] = {}
    for scoring, _ in pairs:
        path = first_paths[scoring.scores]
        weights[path] = weights.get(path, 0) + scoring.weight
    return [path for path, weight in weights.items() if math.isclose(weight, max(weights.values()))]


def _is_plausible(labels: Tensor, step: FirstStep) -> bool:
    if not may_hold_labels((), labels) or (step.ids is not None and labels.tolist() == step.ids.tolist()):
        return False
    nodes = [*step.dataflow.candidates, *(each.scores for each in step.dataflow.scorings)]
    outputs = [*(node.values for node in nodes), *find_score_tensors(step.outputs).values()]
    is_scored = any(each.labels and each.labels.get_root().values is labels for each in step.dataflow.scorings)
    max_label = int(labels.nan_to_num().long().max())
    return is_scored or any(fits_labels(x, labels) and max_label < max(2, *x.shape[1:], 0) for x in outputs)
