"""Metric state format 1: a `BatchAccumulator` as tensors and plain containers, which a weights-only load accepts.

The keys and column orders here are stored in users' checkpoints. They do not follow renames.
The key "class_grids" is optional: release 0.1.0 neither writes nor reads it.
"""

from collections.abc import Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any

from cj_lightning.algorithms.confident_learning.counting import CellCounts
from cj_lightning.algorithms.confident_learning.thresholds import ClassStatistics
from cj_lightning.algorithms.evidence.segmentation import CLASS_GRID_SHAPES, SegmentationSummary
from cj_lightning.data.rows import InvalidRowSummary, ProbabilityRows
from cj_lightning.data.sample_ids import deserialize_ids, serialize_ids
from cj_lightning.data.tasks import TaskAdapter, create_adapter
from cj_lightning.pipeline.accumulator import BatchAccumulator
from cj_lightning.utilities.exceptions import InputError
from cj_lightning.utilities.validation import check_state_format

FORMAT = 1
_ADAPTER_FIELDS = {
    "task": "name",
    "width": "width",
    "class_dim": "class_dim",
    "ignored": "ignored_labels",
    "from_logits": "from_logits",
}
_ROW_COLUMNS = ("probs", "class_code", "label_probability", "max_probability", "row_index")
_COUNT_COLUMNS = ("diagonal", "cells", "counts")
_IMAGE_COLUMNS = ("probs", "labels", "suspect_share", "suspect_bits", "low_probability_fraction")


def serialize_adapter(adapter: TaskAdapter) -> dict[str, Any]:
    return {key: getattr(adapter, field) for key, field in _ADAPTER_FIELDS.items()}


def deserialize_adapter(state: Mapping[str, Any]) -> TaskAdapter:
    fields = {field: state[key] for key, field in _ADAPTER_FIELDS.items()}
    fields["ignored_labels"] = tuple(fields["ignored_labels"])
    return replace(create_adapter(state["task"], state["width"]), **fields)


def serialize_accumulator(accumulator: BatchAccumulator) -> dict[str, Any]:
    """A copy of the state. Unconverted rows add the key "buffer", so flush first if the state is to be stored."""

    def copy_columns(table: object, names: tuple[str, ...]) -> list[Any] | None:
        return None if table is None else [column.clone() for column in attrgetter(*names)(table)]

    invalid, ids = accumulator.invalid_rows, accumulator.get_ids()
    state = {
        "format": FORMAT,
        "layout": accumulator.adapter and serialize_adapter(accumulator.adapter),
        "probability_sums": accumulator.statistics.probability_sums,
        "label_counts": accumulator.statistics.label_counts,
        "counts": copy_columns(accumulator.get_online_counts(), _COUNT_COLUMNS),
        "rows": [copy_columns(rows, _ROW_COLUMNS) for rows in accumulator.sink.store],
        "regions": copy_columns(accumulator.get_image_summary(), _IMAGE_COLUMNS) or [],
        "fault": invalid and [invalid.invalid_count, invalid.first_row_index, str(InputError(*invalid.first_reason))],
        "ids": None if ids is None else serialize_ids(ids),
        "shapes": [list(shape) for shape in accumulator.batch_shapes],
        "num_samples": accumulator.sample_count,
        "rows_read": accumulator.converted_row_count,
    }
    if (summary := accumulator.get_image_summary()) is not None:
        state["class_grids"] = summary.class_grids.clone()
    if accumulator.buffer:
        state["buffer"] = [column.to("cpu", copy=True) for column in accumulator.buffer.peek()]
    return state


def deserialize_accumulator(state: Mapping[str, Any], accumulator: BatchAccumulator) -> BatchAccumulator:
    """Load `state` into an empty `accumulator`, and return it."""

    def name_columns(columns: list[Any], names: tuple[str, ...]) -> dict[str, Any]:
        return {name: column.cpu() for name, column in zip(names, columns, strict=True)}

    check_state_format("metric state", state, FORMAT)
    if state["layout"] is None:
        return accumulator
    adapter = accumulator.adapter = deserialize_adapter(state["layout"])
    unsupported_key = "counts" if accumulator.sink.supports_report else "rows"
    if adapter.class_name_count != accumulator.options.class_name_count or state[unsupported_key]:
        raise InputError(f"The state is that of a metric with other classes or thresholds: {adapter}.")
    accumulator.statistics = ClassStatistics(state["probability_sums"].cpu(), state["label_counts"].cpu())
    if state["counts"]:
        accumulator.sink.add_counts(CellCounts(**name_columns(state["counts"], _COUNT_COLUMNS)), adapter)
    for columns in state["rows"]:
        accumulator.sink.store.append(ProbabilityRows(**name_columns(columns, _ROW_COLUMNS)))
    if state["regions"]:
        columns = name_columns(state["regions"], _IMAGE_COLUMNS)
        grid_shape = (len(columns["labels"]), 2, *CLASS_GRID_SHAPES[columns["suspect_bits"].ndim - 1])
        grids = state["class_grids"] if "class_grids" in state else columns["labels"].new_full(grid_shape, -1)
        accumulator.image_summaries.append(*SegmentationSummary(**columns, class_grids=grids.short().cpu()))
    if state["fault"]:
        invalid_count, first_row_index, reason = state["fault"]
        accumulator.invalid_rows = InvalidRowSummary(invalid_count, first_row_index, (reason,))
    if state["ids"] is not None:
        accumulator.ids.append(deserialize_ids(state["ids"]))
    if "buffer" in state:
        scores, labels = state["buffer"]
        accumulator.buffer_rows(scores, labels, adapter)
    accumulator.batch_shapes = [(sample_count, length) for sample_count, length in state["shapes"]]
    accumulator.sample_count, accumulator.converted_row_count = state["num_samples"], state["rows_read"]
    return accumulator
