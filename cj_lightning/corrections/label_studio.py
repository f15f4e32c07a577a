"""Label Studio exports (JSON, JSON-MIN and CSV) to decision rows."""

import json
from collections.abc import Container, Iterator, Mapping
from typing import Any

from cj_lightning.corrections.decisions import IDENTITY_COLUMNS, DecisionRow
from cj_lightning.utilities.csv_format import parse_integer
from cj_lightning.utilities.exceptions import InvalidFileError
from cj_lightning.utilities.filesystem import PathLike, open_text

_COPIED_KEYS = ("position", "attribute", "split", "given_label", "given_name", "suggested_label", "suggested_name")


def is_export_header(column_names: Container[str]) -> bool:
    return "sample_id" in column_names and "annotation_id" in column_names


def read_json_export(path: PathLike) -> list[DecisionRow]:
    """Return one row per annotation that is not canceled."""
    with open_text(path) as file:
        try:
            tasks = json.load(file)
        except json.JSONDecodeError as error:
            raise InvalidFileError(f"{path}, line {error.lineno}", f"{error.msg}. The file may be truncated.") from None
    rows: list[DecisionRow] = []
    for task_number, task in enumerate(tasks if isinstance(tasks, list) else [tasks], 1):
        try:
            rows += _convert_task(f"{path}, task {task_number}", task)
        except (LookupError, TypeError, AttributeError) as error:
            problem = f"task {task_number} is not from a Label Studio export of these tasks ({error!r})."
            raise InvalidFileError(path, f"{problem} In the project, choose Export, then JSON or CSV.") from None
    return rows


def _convert_task(location: str, task: Mapping[str, Any]) -> Iterator[DecisionRow]:
    """`task` is unvalidated JSON."""
    if "data" not in task:  # JSON-MIN
        yield convert_annotation(location, task)
        return
    for annotation_number, annotation in enumerate(task["annotations"] or (), 1):
        if not annotation.get("was_cancelled"):
            results = [result for result in annotation["result"] or () if "value" in result]  # a relation has none
            choices = {result["from_name"]: result["value"].get("choices") for result in results}
            answers = {name: (choices.get(name) or [""])[0] for name in ("action", "label")}
            yield convert_annotation(f"{location}, annotation {annotation_number}", task["data"] | answers)


def convert_annotation(location: str, record: Mapping[str, object]) -> DecisionRow:
    """Convert a flat record of a task's data and its answers, as in the JSON-MIN and CSV exports."""
    cells = {name: "" if record.get(name) is None else str(record[name]) for name in (*_COPIED_KEYS, *IDENTITY_COLUMNS)}
    action, label = (str(record.get(name) or "").strip() for name in ("action", "label"))
    if is_index := cells["given_label"] and parse_integer(label.removeprefix("#")) is not None:
        label = label.removeprefix("#")  # the export writes "#index" for every class name that begins with "#"
    # An action overrides the preselected class. A name belongs in label_name, because a class may be named "drop".
    cells["label"], cells["label_name"] = (action or label, "") if action or is_index else ("", label)
    return DecisionRow(location, {**cells, "id": str(record["sample_id"]), "source": "label-studio"})
