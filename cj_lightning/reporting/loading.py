"""Reading a report directory."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import torch

from cj_lightning.algorithms.confident_learning.joint import SparseJoint
from cj_lightning.corrections.files import SUMMARY_FILE_NAME
from cj_lightning.data.tasks import TaskAdapter, create_adapter
from cj_lightning.pipeline.result import NEAR_CHANCE_REASON, AuditResult
from cj_lightning.pipeline.row_scores import RowScores
from cj_lightning.reporting.export import FORMAT_VERSION
from cj_lightning.utilities.csv_format import parse_integer, unescape_cell
from cj_lightning.utilities.exceptions import InputError, InvalidFileError
from cj_lightning.utilities.filesystem import PathLike, exists, join, read_bytes
from cj_lightning.utilities.state_archive import decode_state
from cj_lightning.utilities.table_readers import TableSchema, read_table
from cj_lightning.utilities.validation import check_state_format

_SCHEMA = TableSchema("a header row", lambda names: "label" in names or "count" in names, lambda name: name == "id")


def load_result(directory: PathLike) -> AuditResult:
    if not exists(summary_path := join(directory, SUMMARY_FILE_NAME)):
        raise InvalidFileError(directory, f"there is no {SUMMARY_FILE_NAME}. Pass the directory of one split's report.")
    with _report_damage(summary_path):
        summary = json.loads(read_bytes(summary_path))
        check_state_format("report", summary, FORMAT_VERSION)
        paths = {kind: join(directory, name) for kind, name in summary["files"].items()}
    with _report_damage(paths.get("state", directory)):
        if "state" in paths:
            return AuditResult.from_state(decode_state(read_bytes(paths["state"])))
        return _build_from_tables(
            summary, *(read_table(paths[kind], _SCHEMA) for kind in ("issues", "matrix", "classes"))
        )


@contextmanager
def _report_damage(path: PathLike) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, LookupError, EOFError, BadZipFile) as error:
        raise InvalidFileError(path, f"the report is damaged ({error!r}). Save it again.") from error


def _build_from_tables(
    summary: dict[str, Any], issues: pd.DataFrame, cells: pd.DataFrame, classes: pd.DataFrame
) -> AuditResult:
    """A directory of release 0.1.0 has only the flagged rows, and neither thresholds nor label probabilities."""
    adapter = create_adapter(summary["task"], summary["num_classes"])
    texts = [unescape_cell(text) for text in issues["id"]]
    integers = [parse_integer(text) for text in texts]
    is_integer = list(map(str, integers)) == texts
    row_scores = RowScores(
        ids=np.array(integers, np.int64) if is_integer else np.array(texts, object),
        position=issues["position"].to_numpy(np.int32) if "position" in issues else None,
        given=_read_class_codes(issues, "given_label", adapter).astype(np.int32),
        suggested=_read_class_codes(issues, "suggested_label", adapter).astype(np.int32),
        error_probability=issues["error_probability"].to_numpy(np.float32, copy=True),
        confidence=np.full(len(issues), np.nan, np.float32),
        flagged=np.ones(len(issues), bool),
        reviewed=np.zeros(len(issues), bool),
    )
    low, high = summary["noise_rate_interval"] or (np.nan, np.nan)
    return AuditResult(
        adapter=adapter,
        thresholds=adapter.split_groups(torch.from_numpy(np.full(adapter.code_count, np.nan))),
        sparse_joint=_build_joint(cells, adapter),
        row_scores=row_scores,
        withheld_reason=None if summary["informative"] else NEAR_CHANCE_REASON,
        noise_rate=summary["noise_rate"] if summary["informative"] else np.nan,
        noise_rate_interval=(low, high),
        accuracy=np.nan,
        estimated_true_accuracy=np.nan,
        stored_class_rates=classes.sort_values("label")["noise_rate"].to_numpy(float),
        **{name: summary[name] for name in ("class_names", "split", "exact", "left_out")},
    )


def _read_class_codes(table: pd.DataFrame, column: str, adapter: TaskAdapter) -> np.ndarray:
    labels = table[column].to_numpy(np.int64)
    return adapter.encode_labels(labels, table["position"].to_numpy(np.int64)) if "position" in table else labels


def _build_joint(cells: pd.DataFrame, adapter: TaskAdapter) -> SparseJoint:
    given = _read_class_codes(cells, "given_label", adapter)
    true, counts = (cells[name].to_numpy(np.int64) for name in ("true_label", "count"))
    is_diagonal = given % adapter.num_classes == true
    totals = (np.bincount(given, values, adapter.code_count) for values in (cells["calibrated"], counts * is_diagonal))
    columns = (
        *(total.round().astype(np.int64) for total in totals),
        *(each[~is_diagonal] for each in (given, true, counts)),
    )
    return SparseJoint(adapter.num_classes, *map(torch.from_numpy, columns))
