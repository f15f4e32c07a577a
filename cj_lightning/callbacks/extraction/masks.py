"""Excludes labels that a step's loss does not visibly leave out: padding, and the nodes of other splits."""

from typing import NamedTuple

import torch
from torch import Tensor

from cj_lightning.callbacks.extraction.alignment import ignore_labels
from cj_lightning.callbacks.extraction.batch_fields import FieldPath, format_selector, get_nested_field
from cj_lightning.callbacks.extraction.lineage import Scoring
from cj_lightning.callbacks.extraction.logits_discovery import UNSCORED
from cj_lightning.callbacks.extraction.loss_analysis import check_rows_are_followed
from cj_lightning.callbacks.extraction.selectors import Selector, apply_selector
from cj_lightning.data.conversion import convert_tensor
from cj_lightning.data.input_format import InputOptions, infer_adapter
from cj_lightning.data.tasks import IGNORE_INDEX, TaskAdapter
from cj_lightning.utilities.exceptions import AmbiguousInputError, InputError

_SEARCHED_BATCH_COUNT = 8
_MIN_MASKED_LABEL_COUNT = 8
_SPLIT_MASK_NAMES = {"train": ("train_mask",), "val": ("val_mask", "valid_mask"), "test": ("test_mask",)}


class MaskedStep(NamedTuple):
    batch: object
    fields: dict[FieldPath, Tensor]
    label_path: FieldPath
    scorings: list[Scoring]


class _Padding(NamedTuple):
    path: FieldPath
    value: int  # in that field of the batch
    label: int | None = None  # if only this label is padding


class LabelMasker:
    """Applies the user's mask, or else one that it detects in the first batches."""

    def __init__(self, selector: Selector | None, loop: str, *, check_undeclared_masks: bool) -> None:
        self._selector, self._loop, self._check_undeclared_masks = selector, loop, check_undeclared_masks
        self._padding: _Padding | None = None
        self._searched_count = 0

    def mask_labels(self, step: MaskedStep, preds: Tensor, labels: Tensor, options: InputOptions) -> Tensor:
        """Return `labels` with `IGNORE_INDEX` where they do not count."""
        is_undetermined = self._padding is None or (self._padding.label is None and labels.ndim == 2)
        if self._selector is None and is_undetermined and self._searched_count < _SEARCHED_BATCH_COUNT:
            self._search_batch(step, labels, infer_adapter(preds, labels, options))
            self._searched_count += 1 if labels.ndim > 1 else _SEARCHED_BATCH_COUNT
        return self._apply_mask(step.batch, labels)

    def _search_batch(self, step: MaskedStep, labels: Tensor, adapter: TaskAdapter) -> None:
        fields = {
            path: convert_tensor(value, "mask").to(labels.device)
            for path, value in step.fields.items()
            if value.shape in (labels.shape, labels.shape[:1]) and path != step.label_path
        }
        is_first_batch, is_counted = not self._searched_count, _is_counted(labels, adapter.ignored_labels)
        is_followed = any(each.is_selection or each.is_masked for each in step.scorings)
        if not is_followed or len(step.scorings) > 1:  # a step may score the nodes of all splits
            self._padding = self._padding or _find_split_mask(fields, is_counted, _SPLIT_MASK_NAMES[self._loop])
        fields = {path: value for path, value in fields.items() if value.shape == labels.shape}
        if adapter.has_positions and not adapter.aggregates_rows and labels.ndim == 2:
            self._padding = self._find_token_padding(fields, labels, adapter)
        if self._check_undeclared_masks and is_first_batch:
            if self._padding is None:
                check_rows_are_followed(step.scorings[0])
            is_scored = step.scorings[0].operation != UNSCORED or self._padding is not None
            _check_undeclared_masks(fields, self._apply_mask(step.batch, labels), adapter, is_scored=is_scored)

    def _find_token_padding(
        self, fields: dict[FieldPath, Tensor], labels: Tensor, adapter: TaskAdapter
    ) -> _Padding | None:
        paths = {path[-1]: path for path in fields}
        if (path := paths.get("decoder_attention_mask") or paths.get("attention_mask")) is None:
            return _find_padding(fields, labels, adapter)
        if not (is_masked := fields[path] == 0).any():
            return _Padding(path, 0)
        self._searched_count = _SEARCHED_BATCH_COUNT
        # A mask that covers several labels is that of an encoder, and one that covers none is not needed.
        padding_labels = labels[is_masked & _is_counted(labels, adapter.ignored_labels)].unique()
        return _Padding(path, 0, int(padding_labels)) if len(padding_labels) == 1 else None

    def _apply_mask(self, batch: object, labels: Tensor) -> Tensor:
        if self._selector is not None:
            is_masked = _convert_mask(apply_selector("mask", self._selector, batch), labels) == 0
        elif (padding := self._padding) is not None:
            field = get_nested_field(batch, padding.path)
            if isinstance(field, Tensor) and field.shape not in (labels.shape, labels.shape[:1]):
                return labels  # an encoder's mask, whose length equaled that of the labels by chance
            is_masked = _convert_mask(field, labels) == padding.value
            is_masked = is_masked if padding.label is None else is_masked & (labels == padding.label)
        else:
            return labels
        return ignore_labels(labels, is_masked)


def _convert_mask(value: object, labels: Tensor) -> Tensor:
    mask = convert_tensor(value, "mask").to(labels.device)  # type: ignore[arg-type]
    if mask.shape[:1] != labels.shape[:1] or mask.numel() not in (labels.numel(), len(labels)):
        raise InputError(f"The mask has shape {tuple(mask.shape)}, but the labels {tuple(labels.shape)}.")
    return mask.reshape(labels.shape if mask.numel() == labels.numel() else (-1, *[1] * (labels.ndim - 1)))


def _find_split_mask(fields: dict[FieldPath, Tensor], is_counted: Tensor, names: tuple[str, ...]) -> _Padding | None:
    masks = {path: mask for path, mask in fields.items() if path[-1] in names}
    paths = [path for path, mask in masks.items() if (is_counted & (_convert_mask(mask, is_counted) != 0)).any()]
    return _Padding(paths[0], 0) if paths else None


def _is_counted(labels: Tensor, ignored_labels: tuple[int, ...]) -> Tensor:
    return (labels.long() >= 0) & ~torch.isin(labels.long(), torch.tensor(ignored_labels, device=labels.device))


def _find_padding(fields: dict[FieldPath, Tensor], labels: Tensor, adapter: TaskAdapter) -> _Padding | None:
    """Find a value that an integer field has only in trailing runs of several lengths, all with one label."""
    for path, field in fields.items():
        for value in [] if field.is_floating_point() else field[:, -1].unique().tolist():
            is_value = field == value
            run_lengths, is_trailing = is_value.sum(1), bool((is_value[:, 1:] >= is_value[:, :-1]).all())
            if is_trailing and int(run_lengths.max()) > max(int(run_lengths.min()), 1):
                padding_labels = labels[is_value].unique()
                if len(padding_labels) == 1 and _is_counted(padding_labels, adapter.ignored_labels):
                    return _Padding(path, value, int(padding_labels))
    return None


def _check_undeclared_masks(
    fields: dict[FieldPath, Tensor], labels: Tensor, adapter: TaskAdapter, *, is_scored: bool
) -> None:
    """Raise if a binary field covers a constant label, or is named a mask in a step whose loss is not visible."""
    is_counted = _is_counted(labels, adapter.ignored_labels)
    for path, field in fields.items():
        is_named_mask = not is_scored and labels.ndim == 1 and "mask" in str(path[-1]).lower()
        if (labels.ndim == 1 and not is_named_mask) or field.unique().tolist() != [0, 1]:
            continue
        if torch.equal(field[is_counted].float(), labels[is_counted].float()):
            continue
        for value, selector in ((0, format_selector(path)), (1, f"{format_selector(path, as_function=True)} == 0")):
            masked = labels[is_counted & (field == value)]
            if is_named_mask or (len(masked) >= _MIN_MASKED_LABEL_COUNT and len(masked.unique()) == 1):
                raise AmbiguousInputError(
                    f"The batch's field {path[-1]!r} looks like a mask of labels that do not count. If it is, pass "
                    f"LabelNoiseMonitor(mask={selector}). If every label counts, pass ignore_index={IGNORE_INDEX}.",
                    parameter="mask",
                )
