"""A `RowSource` for predictions that are all available at once."""

import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypedDict, Unpack, override

import numpy as np
import torch
from torch import Tensor

from cj_lightning.algorithms.confident_learning.thresholds import ClassStatistics, compute_class_statistics
from cj_lightning.algorithms.evidence.segmentation import SegmentationSummary, summarize_images
from cj_lightning.data.conversion import (
    TensorLike,
    check_class_names,
)
from cj_lightning.data.input_format import (
    InputOptions,
    InputStatistics,
    check_score_dtype,
    infer_adapter,
    resolve_from_head,
)
from cj_lightning.data.inputs import convert_inputs
from cj_lightning.data.label_encoding import decode_class_codes, parse_class_codes
from cj_lightning.data.rows import ProbabilityRows, are_all_labels_classes
from cj_lightning.data.sample_ids import convert_ids
from cj_lightning.data.tasks import IGNORE_INDEX, TaskAdapter, TaskName
from cj_lightning.pipeline.sources import RowSource, SourceFormat
from cj_lightning.utilities.chunking import CHUNK_SIZE, split_matrix, split_samples
from cj_lightning.utilities.exceptions import Argument, EmptyInputError, InvalidRowError
from cj_lightning.utilities.tensor_buffer import GrowableTensorBuffer


class InputKwargs(TypedDict, total=False):
    """The keywords of `audit` that describe the input, and `validate_args=False` to skip the check of the scores."""

    class_names: Sequence[str] | None
    task: TaskName | None
    from_logits: bool | None
    ignore_index: int | None
    class_dim: int | None
    validate_args: bool


class ArraySource(RowSource):
    """Predictions that are all in memory or memory-mapped. They are read again for each stage, and never copied."""

    is_sampled = False

    def __init__(
        self,
        preds: TensorLike,
        target: TensorLike,
        ids: TensorLike | None = None,
        on_progress: Callable[[float], None] | None = None,
        /,
        **kwargs: Unpack[InputKwargs],
    ) -> None:
        """`on_progress` receives the number of reads so far, with its fractional part."""
        class_names, validate_scores = kwargs.pop("class_names", None), kwargs.pop("validate_args", True)
        options = InputOptions(**kwargs)  # type: ignore[misc]
        super().__init__(options, validate_scores)
        self.preds, target, self.class_names = convert_inputs(preds, target, class_names, options.task)
        self.target = target = target.to(self.preds.device)
        if not self.preds.numel():
            raise EmptyInputError(f"There are no predictions: preds has shape {tuple(self.preds.shape)}.")
        self.adapter = resolve_from_head(self.preds, target, infer_adapter(self.preds, target, options), options)
        check_score_dtype(self.preds, self.adapter, options)
        check_class_names(self.class_names, self.adapter)
        if (codes := parse_class_codes(self.class_names)) and self._has_class_labels:
            # Names such as ImageFolder's "0", "1", "10" describe indices; column names and integers are the labels.
            prefer_codes = class_names is None or not any(isinstance(name, str) for name in class_names)
            labels = decode_class_codes(target, codes, self.adapter.ignored_labels, prefer_codes=prefer_codes)
            if labels is not None:
                self.target, self.adapter = labels, replace(self.adapter, ignored_labels=(IGNORE_INDEX,))
        self.sample_count, self.batch_shapes = len(target), self.adapter.get_batch_shapes(self.preds, target)
        converted_ids = None if ids is None else convert_ids(ids, self.sample_count)
        self._ids = converted_ids.to("cpu", copy=True).numpy() if isinstance(converted_ids, Tensor) else converted_ids
        self._memory_map, self._on_progress, self._read_count = _find_shared_memory_map(preds), on_progress, 0

    def get_input_ids(self) -> np.ndarray:
        return np.arange(self.sample_count) if self._ids is None else self._ids

    @override
    def get_format(self) -> SourceFormat:
        return SourceFormat(self.adapter, InputStatistics())

    @override
    def compute_statistics(self, adapter: TaskAdapter) -> ClassStatistics:
        return compute_class_statistics(self.iterate_blocks(), adapter.code_count)

    @override
    def get_ids(self) -> np.ndarray | None:
        return self._ids

    @override
    def iterate_chunks(self) -> Iterator[ProbabilityRows]:
        rows_per_sample = self.preds.numel() // (self.sample_count * self.adapter.width)
        for samples, preds, target in self._iterate_batches():
            if self._rows_view is not None:
                yield self._rows_view.select(samples)
                continue
            scores, labels = self.adapter.flatten(preds, target)
            for span in split_matrix(scores):
                offset = samples.start * rows_per_sample + span.start
                yield self._read_rows(scores[span], labels[span], offset, self.adapter)
        self.validate_scores = False  # the first read has validated them

    @override
    def iterate_blocks(self) -> Iterable[ProbabilityRows]:
        return self.iterate_chunks() if self._rows_view is None or self._on_progress else [self._rows_view]

    @override
    def get_image_summary(self) -> SegmentationSummary | None:
        if not self.adapter.aggregates_rows:
            return None
        buffer = GrowableTensorBuffer(self.sample_count)
        for _, preds, target in self._iterate_batches():
            buffer.append(*summarize_images(preds, target, self.adapter))
        return SegmentationSummary(*buffer.get_columns())

    @override
    def create_invalid_row_error(self, adapter: TaskAdapter) -> InvalidRowError | None:
        """Advise `class_names` if the labels look like class codes."""
        if self.invalid_rows is not None and self.class_names is None and self._has_class_labels:
            codes = [label for label in self.target.unique().tolist() if label not in adapter.ignored_labels]
            if len(codes) == adapter.num_classes and codes != list(range(len(codes))):
                advice = ". If the labels are codes in the order of the scores, pass ", Argument("class_names", codes)
                self.invalid_rows = self.invalid_rows._replace(first_reason=self.invalid_rows.first_reason + advice)
        return super().create_invalid_row_error(adapter)

    @property
    def _has_class_labels(self) -> bool:
        """Whether each label is one number, and not a one-hot or multi-hot vector."""
        is_vector = self.adapter.width > 1 and self.target.shape == self.preds.shape
        return not is_vector and not self.adapter.has_label_lists

    def _iterate_batches(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        for span, preds, target in split_samples(self.preds, self.target, CHUNK_SIZE):
            yield span, preds, target
            if self._memory_map is not None and hasattr(mmap, "MADV_DONTNEED"):
                self._memory_map.madvise(mmap.MADV_DONTNEED)  # release the pages that were read
            if self._on_progress is not None:
                self._on_progress(self._read_count + span.stop / self.sample_count)
        self._read_count += 1

    @cached_property
    def _rows_view(self) -> ProbabilityRows | None:
        """All rows without a copy, if the input is already a matrix of probabilities with one class index per row."""
        preds, target, adapter = self.preds, self.target, self.adapter
        if adapter.from_logits or self._memory_map is not None or preds.shape != (*target.shape, adapter.num_classes):
            return None
        if preds.ndim != 2 or preds.dtype not in (torch.float32, torch.float64) or not preds.is_contiguous():
            return None
        if target.is_floating_point() or not are_all_labels_classes(target.long(), adapter):
            return None
        return self._read_rows(preds, target, 0, adapter)


def _find_shared_memory_map(array: object) -> mmap.mmap | None:
    if getattr(array, "mode", None) not in ("r", "r+"):  # releasing a copy-on-write map would lose its edits
        return None
    while not isinstance(array, mmap.mmap) and array is not None:
        array = getattr(array, "base", None)
    return array
