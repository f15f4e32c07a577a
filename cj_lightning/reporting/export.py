"""Writing a report directory."""

import hashlib
import json
import posixpath

import pandas as pd

from cj_lightning.corrections.decisions import ISSUE_COLUMNS
from cj_lightning.corrections.files import SUMMARY_FILE_NAME
from cj_lightning.pipeline.result import AuditResult
from cj_lightning.reporting.review import page, queue
from cj_lightning.reporting.review.previews import PreviewFunction, Tokenizer
from cj_lightning.utilities.csv_format import encode_csv
from cj_lightning.utilities.filesystem import PathLike, exists, join, read_bytes, write_atomic
from cj_lightning.utilities.output_directory import list_unedited_files, move_to_archive, write_output
from cj_lightning.utilities.state_archive import encode_state

FORMAT_VERSION = 1
PAGE_FILE_NAME = "review.html"
_STATE_FILE_NAME = "report.npz"
_OWNER_FILE_NAME = ".owner"
_MATRIX_DIRECTORY_NAME = "matrices"


def write_issues(result: AuditResult, output_directory: PathLike) -> str:
    """Write issues.csv, or issues-2.csv if a user has edited it, and return the path."""
    return write_output(output_directory, "issues.csv", _encode_suspects(result.issues, result.split))


def write_matrix(result: AuditResult, output_directory: PathLike, stage: str) -> None:
    """Write the non-zero cells of the latest pass's confident joint."""
    name = f"{_MATRIX_DIRECTORY_NAME}/{stage}-{result.pass_records[-1]['number']:04d}.csv"
    write_atomic(join(output_directory, name), _encode_matrix(result.with_latest_joint()))


def archive_other_outputs(result: AuditResult, output_directory: PathLike) -> None:
    """Move the directory's unedited outputs to a subdirectory, unless `result` repeats or continues them."""
    records, owner_path = result.pass_records, join(output_directory, _OWNER_FILE_NAME)
    origin = [records[0][key] for key in ("number", "step", "off_diagonal_share")] if records else result.summary()
    owner = hashlib.sha256(json.dumps(origin).encode()).hexdigest().encode()
    is_same_owner = read_bytes(owner_path) == owner if exists(owner_path) else len(records) > 1
    if not is_same_owner or len(records) == 1:
        names = _MATRIX_DIRECTORY_NAME, PAGE_FILE_NAME, SUMMARY_FILE_NAME, _STATE_FILE_NAME
        move_to_archive(output_directory, [*list_unedited_files(output_directory), *names])
    write_atomic(owner_path, owner)


def save_report(
    result: AuditResult,
    output_directory: PathLike,
    dataset: object = None,
    preview: PreviewFunction | None = None,
    *,
    tokenizer: Tokenizer | None = None,
    limit: int | None = queue.DEFAULT_QUEUE_LIMIT,
) -> dict[str, str]:
    """Write the tables, the review page and summary.json, and return their paths by kind."""
    html = page.render_page(result, dataset, preview, tokenizer, limit)  # may raise, so it precedes every write
    paths = {
        "issues": write_issues(result, output_directory),
        "classes": write_output(output_directory, "classes.csv", encode_csv(result.classes)),
        "pairs": write_output(output_directory, "pairs.csv", encode_csv(result.pairs)),
        "matrix": write_output(output_directory, "matrix.csv", _encode_matrix(result)),
        "review": write_output(output_directory, PAGE_FILE_NAME, html, protect_edits=False),
        "state": write_output(
            output_directory, _STATE_FILE_NAME, encode_state(result.__getstate__()), protect_edits=False
        ),
    }
    if result.duplicates is not None:
        paths["duplicates"] = write_output(output_directory, "duplicates.csv", encode_csv(result.duplicates))
        paths["outliers"] = write_output(
            output_directory, "outliers.csv", _encode_suspects(result.outliers, result.split)
        )
    file_names = {kind: posixpath.basename(path) for kind, path in paths.items()}
    summary = {"format": FORMAT_VERSION, **result.summary(), "class_names": result.class_names, "files": file_names}
    data = json.dumps(summary, indent=1).encode() + b"\n"
    return paths | {"summary": write_output(output_directory, SUMMARY_FILE_NAME, data, protect_edits=False)}


def _encode_suspects(rows: pd.DataFrame, split: str | None) -> bytes:
    return encode_csv(
        rows.assign(label=None, split=split).filter([*ISSUE_COLUMNS, "outlier_score", "suggested_action"])
    )


def _encode_matrix(result: AuditResult) -> bytes:
    return encode_csv(result.cells, significant_digits=12)
