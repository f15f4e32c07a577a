"""Undoes a step's masks, slices and flips, so that each label of the batch has its own scores or is ignored."""

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from cj_lightning.callbacks.extraction.lineage import LabelChange, LabelView, Scoring, list_class_dims
from cj_lightning.callbacks.extraction.operations import LOSSES, SIGMOID_LOSSES
from cj_lightning.data.conversion import convert_predictions, convert_tensor
from cj_lightning.data.input_format import InputOptions
from cj_lightning.data.tasks import IGNORE_INDEX, has_one_score_per_label, matches_class_dim


class BatchLabels(NamedTuple):
    values: Tensor
    view: LabelView | None  # None unless each value has a known position in a field of the batch
    is_final: bool  # the user's function gave the values, so the step's renumbering does not apply


class AlignedScores(NamedTuple):
    preds: Tensor
    target: Tensor
    gradient: Tensor | None


def align_scores(scorings: list[Scoring], labels: BatchLabels, options: InputOptions) -> AlignedScores:
    """A label that several `scorings` cover gets the scores of the first. Never waits for the device."""
    first = scorings[0]
    is_complete = not (first.is_selection or first.is_masked or (labels.view and labels.view.is_selection))
    if labels.view is None or first.labels is None or is_complete:
        scorings, scores = [first], _convert_scores(first.scores.values)
        arrange: Callable[[Tensor], Tensor] = partial(_arrange_scores, first, labels.values, options)
        gather, is_scored = torch.flatten, None
    else:
        scorings, row_indices, is_scored = _index_rows(scorings, labels.view)
        scores = torch.cat([_flatten_scores(each, _convert_scores(each.scores.values)) for each in scorings])
        gather = partial(torch.index_select, dim=0, index=row_indices.to(scores.device))

        def arrange(values: Tensor) -> Tensor:
            rows = gather(values.reshape(scores.shape) if first.class_dim is None else values)
            return rows if first.class_dim is not None else _arrange_scores(first, labels.values, options, rows)

    if not scores.numel():
        return AlignedScores(scores, labels.values[:0], None)
    gradient = None
    if len(scorings) == 1 and first.scores.gradient is not None:
        gradient = _convert_scores(first.scores.gradient)
        gradient = arrange(gradient if is_scored is None else _flatten_scores(first, gradient))
    target = _read_target(scorings, labels, gather, is_scored)
    preds = arrange(scores)
    return AlignedScores(preds, target.squeeze(1) if preds.ndim == 2 < target.ndim - 1 else target, gradient)


def _convert_scores(scores: Tensor) -> Tensor:
    return convert_predictions(scores.full_tensor() if hasattr(scores, "full_tensor") else scores)  # a DTensor


def _flatten_scores(scoring: Scoring, scores: Tensor) -> Tensor:
    if scoring.class_dim is None:
        return scores.reshape(-1)
    return scores.movedim(scoring.class_dim, -1).reshape(-1, scores.shape[scoring.class_dim])


def _arrange_scores(scoring: Scoring, labels: Tensor, options: InputOptions, scores: Tensor) -> Tensor:
    """Give `scores`, which are in the order of `labels`, a shape from which the task can be inferred."""
    if scores.numel() == labels.numel():
        shapes = [node.values for node in scoring.scores.iterate_ancestors() if node.values.ndim]
        shape = next((x.shape for x in shapes if has_one_score_per_label(x, labels, options.task)), labels.shape)
        is_image = len(shape) == 3 == labels.ndim and scoring.operation in SIGMOID_LOSSES and shape == labels.shape
        return scores.reshape(shape)[:, None] if is_image and options.task is None else scores.reshape(shape)
    if scoring.class_dim is None:
        return scores
    if scores.ndim > 2 and matches_class_dim(scores, labels, scoring.class_dim):
        return (
            scores.movedim(scoring.class_dim, options.class_dim) if scoring.is_direct and options.class_dim else scores
        )
    return _flatten_scores(scoring, scores)


def _index_rows(scorings: list[Scoring], view: LabelView) -> tuple[list[Scoring], Tensor, Tensor]:
    """Return the scorings with distinct rows and, per label, the index of its row and whether it has one."""
    groups: dict[object, list[Scoring]] = {}
    for scoring in scorings:
        assert scoring.labels is not None
        groups.setdefault((scoring.scores, scoring.labels.layout), []).append(scoring)
    field_positions = view.get_root().positions
    slot_count = field_positions.numel() + 1  # `NO_POSITION` wraps around to the last slot
    parts = []
    for group in groups.values():
        assert group[0].labels is not None
        positions = group[0].labels.positions.flatten() % slot_count
        if all(each.is_masked or each.is_narrowed for each in group):
            scored_positions = torch.cat([_list_scored_positions(each) for each in group]) % slot_count
            is_scored = positions.new_zeros(slot_count, dtype=torch.bool).index_fill_(0, scored_positions, True)
            positions = positions.where(is_scored[positions], slot_count - 1)
        parts.append(positions)
    positions = torch.cat(parts)
    row_count = len(positions)
    rows = positions.new_full((slot_count,), row_count)
    rows.scatter_reduce_(0, positions, torch.arange(row_count, device=rows.device), "amin")[-1:].fill_(row_count)
    rows = rows[view.positions.flatten()]
    return [group[0] for group in groups.values()], rows.clamp(max=row_count - 1), rows < row_count


def _list_scored_positions(scoring: Scoring) -> Tensor:
    assert scoring.target_view is not None
    positions = scoring.target_view.get_ancestor(LabelChange.ONE_HOT).positions.flatten()
    if not scoring.is_masked or len(positions) != scoring.target.numel():
        return positions
    masks = [mask.to(positions.device) for mask in scoring.masks if mask is not None]
    return positions.where(reduce(torch.logical_or, masks), -1)


def _read_target(
    scorings: list[Scoring], labels: BatchLabels, gather: Callable[[Tensor], Tensor], is_scored: Tensor | None
) -> Tensor:
    """Return the labels as the step renumbered them, with `IGNORE_INDEX` where it left them out."""
    first, target = scorings[0], labels.values
    is_ignored = [] if is_scored is None else [~is_scored.view(target.shape).to(target.device)]
    if target.is_floating_point() and target.ndim > 1:
        is_ignored.append(target.isnan())  # an unknown attribute
    views = [each.labels for each in scorings if each.labels and labels.view]
    if any(view.change is not LabelChange.NONE for view in views):
        parts = [convert_tensor(view.values, "target").flatten() for view in views]
        received = gather(torch.cat(parts)).to(target.device).reshape(target.shape)
        is_ignored += [target.long() == IGNORE_INDEX, received.long() == first.ignore_index]
        target = target if labels.is_final else received
    elif first.ignore_index != IGNORE_INDEX and first.operation not in LOSSES:
        is_ignored.append(target.long() == first.ignore_index)
    return ignore_labels(target, reduce(torch.logical_or, is_ignored)) if is_ignored else target


def ignore_labels(labels: Tensor, is_ignored: Tensor) -> Tensor:
    return (labels if labels.is_floating_point() else labels.long()).masked_fill(is_ignored, IGNORE_INDEX)


def fits_labels(scores: Tensor, labels: Tensor) -> bool:
    return bool(list_class_dims(scores.shape, labels.shape))
