"""One adapter per task family. Everything that differs between tasks is a member of its adapter.

Every task is flattened to rows of `num_classes` probabilities and a class code, `group * num_classes + label`.
Only multilabel has several groups: one binary problem for each label.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, override

import numpy as np
import torch
from torch import Tensor
lazy import pandas as pd

from cj_lightning.utilities.exceptions import ShapeMismatchError

TaskName = Literal["multiclass", "binary", "multilabel", "token", "segmentation"]
type BatchShape = tuple[int, int]  # the number of samples, and of positions in each
type ConfusionGrid = tuple[list[str], list[list[tuple[int, int]]]]  # column names; each cell's (given, true) codes

IGNORE_INDEX = -100
_VOID_PIXEL_LABEL = 255
PRESENCE_NAMES = ("absent", "present")
_PROBLEM_NAMES = ("missing", "spurious")


@dataclass(frozen=True)
class TaskAdapter:
    """How to read a task's input as rows, and to present those rows. The base class has one row per sample."""

    name: TaskName
    width: int  # scores per position: 1 for a single sigmoid score
    class_dim: int = 1
    ignored_labels: tuple[int, ...] = (IGNORE_INDEX,)
    from_logits: bool | None = None  # None until the values have been inspected

    unit_name: ClassVar[str] = "labels"  # what the noise rate is a fraction of
    row_name: ClassVar[str] = "samples"  # what `count_samples` counts
    class_noun: ClassVar[str] = "classes"  # what `class_names` names
    flag_noun: ClassVar[str] = "flagged"
    pair_template: ClassVar[str] = "{given_name} -> {suggested_name}"  # formats a row of `pairs`
    preview_kind: ClassVar[Literal["sample", "tokens", "mask"]] = "sample"
    has_positions: ClassVar[bool] = False
    """Whether a sample's labels are a sequence or grid, which padding and augmentation may change between passes."""
    has_label_lists: ClassVar[bool] = False
    """Whether a sample has any number of classes, which may be given as a list."""
    aggregates_rows: ClassVar[bool] = False
    """Whether a report row summarizes all rows of a sample, and so has no label that a decision could change."""

    @property
    def num_classes(self) -> int:
        """Classes per group."""
        return max(self.width, 2)

    @property
    def num_groups(self) -> int:
        return 1

    @property
    def code_count(self) -> int:
        return self.num_groups * self.num_classes

    @property
    def class_name_count(self) -> int:
        return self.num_classes

    @property
    def is_sigmoid(self) -> bool:
        return self.width == 1

    @property
    def default_ignored_labels(self) -> set[int]:
        return {IGNORE_INDEX}

    @override
    def __str__(self) -> str:
        return f"{self.name} {'logits' if self.from_logits else 'probabilities'} of width {self.width}"

    def flatten(self, preds: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Scores (R, width), and targets (R,) or (R, width)."""
        flattened = self._try_flatten(preds, target) if preds.ndim and target.ndim else None
        if flattened is None:
            expected = f"{self.name} input with {self.width} scores per row, like the first batch"
            raise ShapeMismatchError(preds.shape, target.shape, expected)
        return flattened

    def _try_flatten(self, preds: Tensor, target: Tensor) -> tuple[Tensor, Tensor] | None:
        if preds.ndim == 2 and preds.shape[1] == self.width:
            if preds.shape[0] == target.numel():
                return preds, target if target.ndim == 1 else target.reshape(-1)
            if preds.shape == target.shape:
                return preds, target
        if self.width == 1 and has_one_score_per_label(preds, target, self.name):
            return preds.reshape(-1, 1), target.reshape(-1)
        return None

    def expand_groups(self, scores: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Flattened input with one row per group."""
        return scores, target

    def get_label_shape(self, preds: Tensor, target: Tensor) -> tuple[int, ...]:
        """The shape of the input's integer labels: (N,), (N, L), (N, T), (N, H, W) or (N, D, H, W)."""
        return (len(target),)

    def get_batch_shapes(self, preds: Tensor, target: Tensor) -> list[BatchShape]:
        """What `locate_rows` needs to know about this batch."""
        return []

    def locate_rows(self, row_indices: Tensor, batch_shapes: Sequence[BatchShape]) -> tuple[Tensor, Tensor | None]:
        """The sample index of each row and, where a sample has several rows, its position."""
        return row_indices, None

    def encode_labels[T: (Tensor, np.ndarray, int)](self, labels: T, positions: T) -> T:
        """Class codes. `positions` may also be row indices."""
        return labels

    def decode_class_codes[T: (np.ndarray, int)](self, codes: T) -> tuple[T, T]:
        """Each code's index in `class_names`, and its index in `get_value_names`."""
        return codes, codes

    def split_groups(self, values: Tensor) -> Tensor:
        """Values indexed by class code, in their public shape."""
        return values

    def count_samples(self, label_counts: Tensor) -> int:
        return int(label_counts.sum())

    def get_value_names(self, class_names: Sequence[str]) -> list[str]:
        """The names of the values that one label can take."""
        return list(class_names)

    def describe_groups(self, codes: np.ndarray, class_names: Sequence[str]) -> dict[str, object]:
        """The table columns that identify the group of each given class code."""
        return {}

    def get_attribute_name(self, code: int, class_names: Sequence[str]) -> str | None:
        """The name of the class code's group, if the task has groups."""
        return None

    def describe_pair(self, given: int, suggested: int, class_names: Sequence[str]) -> tuple[str, str]:
        """A two-part caption for an error from the class code `given` to `suggested`."""
        return class_names[given], f"→ {class_names[suggested]}"

    def get_confusion_grid(self, indices: list[int], class_names: Sequence[str]) -> ConfusionGrid:
        """A matrix with a row for each of `indices` in `class_names`."""
        return [class_names[index] for index in indices], [[(row, column) for column in indices] for row in indices]


class MultilabelAdapter(TaskAdapter):
    """(N, L) scores and targets: a group of two classes, absent and present, for each of the L labels."""

    class_noun = "labels"
    pair_template = "{attribute} {problem}"
    has_label_lists = True

    @property
    @override
    def num_classes(self) -> int:
        return 2

    @property
    @override
    def num_groups(self) -> int:
        return self.width

    @property
    @override
    def class_name_count(self) -> int:
        return self.width

    @property
    @override
    def is_sigmoid(self) -> bool:
        return True

    @override
    def _try_flatten(self, preds: Tensor, target: Tensor) -> tuple[Tensor, Tensor] | None:
        return (preds, target) if preds.shape == target.shape == (len(preds), self.width) else None

    @override
    def expand_groups(self, scores: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        return scores.reshape(-1, 1), target.reshape(-1)

    @override
    def get_label_shape(self, preds: Tensor, target: Tensor) -> tuple[int, ...]:
        return tuple(target.shape)

    @override
    def locate_rows(self, row_indices: Tensor, batch_shapes: Sequence[BatchShape]) -> tuple[Tensor, Tensor]:
        return row_indices // self.width, row_indices % self.width

    @override
    def encode_labels[T: (Tensor, np.ndarray, int)](self, labels: T, positions: T) -> T:
        return labels + positions % self.width * 2

    @override
    def decode_class_codes[T: (np.ndarray, int)](self, codes: T) -> tuple[T, T]:
        return codes // 2, codes % 2

    @override
    def split_groups(self, values: Tensor) -> Tensor:
        return values.unflatten(0, (-1, 2))

    @override
    def count_samples(self, label_counts: Tensor) -> int:
        return int(self.split_groups(label_counts).sum(1).max())

    @override
    def get_value_names(self, class_names: Sequence[str]) -> list[str]:
        return list(PRESENCE_NAMES)

    @override
    def describe_groups(self, codes: np.ndarray, class_names: Sequence[str]) -> dict[str, object]:
        positions, labels = self.decode_class_codes(codes)
        return {
            "position": positions,
            "attribute": pd.Categorical.from_codes(positions, class_names),
            "problem": pd.Categorical.from_codes(labels, _PROBLEM_NAMES),
        }

    @override
    def get_attribute_name(self, code: int, class_names: Sequence[str]) -> str:
        return class_names[code // 2]

    @override
    def describe_pair(self, given: int, suggested: int, class_names: Sequence[str]) -> tuple[str, str]:
        return class_names[given // 2], _PROBLEM_NAMES[given % 2]

    @override
    def get_confusion_grid(self, indices: list[int], class_names: Sequence[str]) -> ConfusionGrid:
        return list(_PROBLEM_NAMES), [[(2 * index, 2 * index + 1), (2 * index + 1, 2 * index)] for index in indices]


class _PositionalAdapter(TaskAdapter):
    """A label at each position of a sequence or grid, whose size may vary between batches."""

    has_positions = True

    @override
    def _try_flatten(self, preds: Tensor, target: Tensor) -> tuple[Tensor, Tensor] | None:
        dim = self.class_dim
        if flattened := super()._try_flatten(preds, target):
            return flattened
        if preds.ndim <= 2 or preds.shape[dim] != self.width or not matches_class_dim(preds, target, dim):
            return None
        scores = preds.movedim(dim, -1).reshape(-1, self.width)
        is_one_hot = target.shape == preds.shape
        return scores, target.movedim(dim, -1).reshape(scores.shape) if is_one_hot else target.reshape(-1)

    @override
    def get_label_shape(self, preds: Tensor, target: Tensor) -> tuple[int, ...]:
        if self.width > 1:
            return tuple(target.shape if preds.ndim == 2 else preds.movedim(self.class_dim, -1).shape[:-1])
        if preds.ndim != target.ndim:
            return tuple((preds if preds.ndim < target.ndim else target).shape)
        return tuple((target.squeeze(1) if target.ndim > 3 else target).shape)

    @override
    def get_batch_shapes(self, preds: Tensor, target: Tensor) -> list[BatchShape]:
        return [(len(target), preds.numel() // (len(target) * self.width))]

    @override
    def locate_rows(self, row_indices: Tensor, batch_shapes: Sequence[BatchShape]) -> tuple[Tensor, Tensor]:
        sample_counts, lengths = torch.tensor(batch_shapes, dtype=torch.int64, device=row_indices.device).view(-1, 2).T
        row_counts = sample_counts * lengths
        batches = torch.searchsorted(row_counts.cumsum(0), row_indices, right=True)
        offsets, row_lengths = row_indices - (row_counts.cumsum(0) - row_counts)[batches], lengths[batches]
        return (sample_counts.cumsum(0) - sample_counts)[batches] + offsets // row_lengths, offsets % row_lengths


class TokenAdapter(_PositionalAdapter):
    """(N, T, K) or (N, K, T) scores with (N, T) labels."""

    unit_name = row_name = "tokens"
    preview_kind = "tokens"


class SegmentationAdapter(_PositionalAdapter):
    """(N, K, H, W) or (N, K, D, H, W) scores. The joint counts pixels, and the report has a row per image."""

    unit_name = row_name = "pixels"
    flag_noun = "images flagged"
    preview_kind = "mask"
    aggregates_rows = True

    @property
    @override
    def default_ignored_labels(self) -> set[int]:
        return {IGNORE_INDEX, _VOID_PIXEL_LABEL} if self.width <= _VOID_PIXEL_LABEL else {IGNORE_INDEX}


ADAPTER_CLASSES: dict[TaskName, type[TaskAdapter]] = {
    "multiclass": TaskAdapter,
    "binary": TaskAdapter,
    "multilabel": MultilabelAdapter,
    "token": TokenAdapter,
    "segmentation": SegmentationAdapter,
}


def create_adapter(name: TaskName, width: int) -> TaskAdapter:
    return ADAPTER_CLASSES[name](name, width)


def get_position_shape(tensor: Tensor) -> tuple[int, ...]:
    """The axes after the sample axis, without those of size 1."""
    return tuple(size for size in tensor.shape[1:] if size != 1)


def has_one_score_per_label(preds: Tensor, target: Tensor, name: TaskName | None) -> bool:
    """Whether `preds` holds sigmoid scores, without a class axis or with one of size 1."""
    if len(preds) != len(target) or get_position_shape(preds) != get_position_shape(target):
        return False
    if preds.shape[1:].numel() == 1 or (preds.ndim > 3 and preds.shape[1] == 1):
        return True
    if preds.ndim == 3 and target.ndim == 2 and preds.shape[2] == 1:
        return True
    return preds.shape == target.shape and (name, preds.ndim) in (("token", 2), ("segmentation", 3))


def matches_class_dim(preds: Tensor, target: Tensor, dim: int) -> bool:
    """Whether `target` has the shape of `preds`, with axis `dim` unchanged, of size 1 or removed."""
    reduced = preds.narrow(dim, 0, min(1, preds.shape[dim]))
    return target.shape in (preds.shape, reduced.shape, reduced.squeeze(dim).shape)
