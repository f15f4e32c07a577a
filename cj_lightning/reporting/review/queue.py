"""The review queue: the flagged rows and their previews as JSON data. The review page stores it."""

from functools import partial
from typing import NotRequired, TypedDict, cast

import numpy as np
import pandas as pd

from cj_lightning.corrections.decisions import IDENTITY_COLUMNS
from cj_lightning.data.tasks import TaskName
from cj_lightning.pipeline.result import AuditResult
from cj_lightning.reporting.review.images import THUMBNAIL_SIZE, encode_data_uri
from cj_lightning.reporting.review.previews import PreviewFunction, SamplePreview, Tokenizer, fetch_previews
from cj_lightning.utilities.exceptions import InvalidArgumentError

QUEUE_FORMAT = 2
DEFAULT_QUEUE_LIMIT = 5000
_EXAMPLES_PER_CLASS = 4
_EXAMPLE_SIZE = 112
_EXAMPLE_TEXT_LENGTH = 400
_TEXT_BUDGET = 200_000_000  # characters per page; a browser's strings hold at most 2^29
_SUSPECT_COLUMNS = ("id", "position", "given_label", "suggested_label", "error_probability", "suspect_share")


class EncodedPreview(TypedDict, total=False):
    image: str  # a data URI
    panels: list[tuple[str, str]]  # caption, data URI
    text: tuple[str, str, str]  # split around the highlight, because JavaScript indexes UTF-16 code units
    legend: list[int]
    problem: str


class Suspect(EncodedPreview):
    id: str
    position: NotRequired[int]
    given_label: int
    suggested_label: int
    error_probability: float


class ReviewQueue(TypedDict):
    """It also has the other keys of `AuditResult.summary`."""

    format: int
    task: TaskName
    split: str | None
    num_flagged: int
    class_names: list[str]
    suspects: list[Suspect]


def build_queue(
    result: AuditResult,
    dataset: object,
    preview: PreviewFunction | None,
    tokenizer: Tokenizer | None,
    limit: int | None,
) -> ReviewQueue:
    """Return the `limit` flagged rows with the highest error probability. See `fetch_previews` for the arguments."""
    if limit is not None and limit < 1:
        raise InvalidArgumentError("limit", "at least 1, or None for all flagged rows", limit)
    suspects = encode_rows(result, result.top(limit), dataset, preview, tokenizer)
    queue = {"format": QUEUE_FORMAT, **result.summary(), "class_names": result.class_names, "suspects": suspects}
    return cast(ReviewQueue, queue)


def encode_rows(
    result: AuditResult,
    rows: pd.DataFrame,
    dataset: object,
    preview: PreviewFunction | None,
    tokenizer: Tokenizer | None,
) -> list[Suspect]:
    """Return rows of `result.samples` with their previews."""
    encode = partial(_encode_preview, max_size=THUMBNAIL_SIZE, max_length=_TEXT_BUDGET // max(len(rows), 1))
    previews = fetch_previews(result, rows, dataset, preview, tokenizer=tokenizer, encode=encode)
    records = rows.filter([*_SUSPECT_COLUMNS, *IDENTITY_COLUMNS]).astype({"id": str}).to_dict("records")
    return [cast(Suspect, record | encoded) for record, encoded in zip(records, previews, strict=True)]


def fetch_trusted_examples(
    result: AuditResult, codes: list[int], dataset: object, preview: PreviewFunction | None, tokenizer: Tokenizer | None
) -> dict[int, list[EncodedPreview]]:
    """Return previews of the unflagged rows with the highest confidence, for each class code in `codes`."""
    scores = result.row_scores
    indices = np.flatnonzero(~scores.flagged & (scores.error_probability < 0.5) & np.isin(scores.given, codes))
    indices = indices[np.argsort(-scores.confidence[indices], kind="stable")]
    indices = indices[pd.Series(indices).groupby(scores.given[indices]).cumcount() < _EXAMPLES_PER_CLASS]
    previews = fetch_examples(result, dataset, preview, tokenizer, result.build_row_table(indices))
    examples: dict[int, list[EncodedPreview]] = {}
    for code, encoded in zip(scores.given[indices].tolist(), previews, strict=True):
        if "image" in encoded or "text" in encoded:
            examples.setdefault(code, []).append(encoded)
    return examples


def fetch_examples(
    result: AuditResult,
    dataset: object,
    preview: PreviewFunction | None,
    tokenizer: Tokenizer | None,
    rows: pd.DataFrame,
) -> list[EncodedPreview]:
    """Return small previews of these rows of `result.samples`."""
    encode = partial(_encode_preview, max_size=_EXAMPLE_SIZE, max_length=_EXAMPLE_TEXT_LENGTH)
    return fetch_previews(result, rows, dataset, preview, tokenizer=tokenizer, encode=encode)


def _encode_preview(preview: SamplePreview, max_size: int, max_length: int) -> EncodedPreview:
    encoded = EncodedPreview()
    if preview.image is not None:
        encoded["image"] = encode_data_uri(preview.image, max_size)
    if preview.panels:
        encoded["panels"] = [(caption, encode_data_uri(panel, max_size)) for caption, panel in preview.panels.items()]
    if text := preview.text:
        start, stop = preview.highlight or (len(text), len(text))
        prefix, token, suffix = text[:start], text[start:stop], text[stop:]
        if len(prefix) > max_length:
            prefix = f"… {prefix[-max_length:]}" if token else f"{prefix[:max_length]} …"
        encoded["text"] = prefix, token, f"{suffix[:max_length]} …" if len(suffix) > max_length else suffix
    if preview.legend:
        encoded["legend"] = list(preview.legend)
    if preview.problem:
        encoded["problem"] = preview.problem
    return encoded
