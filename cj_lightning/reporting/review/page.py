"""The review page: one self-contained HTML file. It embeds the queue, and a view model for its JavaScript."""

import json
import re
from collections.abc import Callable
from typing import Any, cast

import jinja2
import numpy as np
import pandas as pd

from cj_lightning.pipeline.result import AuditResult
from cj_lightning.reporting.review.estimate_inputs import build_estimate_inputs, select_measurement_rows
from cj_lightning.reporting.review.findings import describe_findings, select_finding_rows
from cj_lightning.reporting.review.previews import PreviewFunction, Tokenizer
from cj_lightning.reporting.review.queue import (
    QUEUE_FORMAT,
    EncodedPreview,
    ReviewQueue,
    build_queue,
    encode_rows,
    fetch_examples,
    fetch_trusted_examples,
)
from cj_lightning.reporting.review.view_model import build_view_model, group_by_pair
from cj_lightning.utilities.exceptions import InputError
from cj_lightning.utilities.filesystem import PathLike, read_bytes

_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("cj_lightning.reporting.review"), autoescape=True)


def render_page(
    result: AuditResult,
    dataset: object,
    preview: PreviewFunction | None,
    tokenizer: Tokenizer | None,
    limit: int | None,
) -> bytes:
    """Return the page's HTML. See `build_queue` for the arguments."""
    adapter, queue = result.adapter, build_queue(result, dataset, preview, tokenizer, limit)
    flagged_rows, measured_rows = result.top(limit).index.tolist(), select_measurement_rows(result)
    finding_rows = select_finding_rows(result)
    page_rows = list(dict.fromkeys(flagged_rows + measured_rows + finding_rows))
    unflagged_table = result.build_row_table(np.array(page_rows[len(flagged_rows) :], np.int64))
    unflagged_rows = encode_rows(result, unflagged_table, dataset, preview, tokenizer)
    rows = queue["suspects"] + unflagged_rows
    codes = sorted({code for pair in group_by_pair(result, rows) for code in pair})
    media_types = (key for key in ("image", "text") if any(key in row for row in rows))
    layout = "mask" if adapter.aggregates_rows else next(media_types, "id")
    examples = fetch_trusted_examples(result, codes, dataset, preview, tokenizer) if layout in ("image", "text") else {}
    image_uris: list[str] = []

    def store_image(uri: str) -> int:
        image_uris.append(uri)
        return len(image_uris) - 1

    def fetch_neighbors(table: pd.DataFrame) -> list[EncodedPreview]:
        previews = fetch_examples(result, dataset, preview, tokenizer, table)
        for encoded in previews:
            _replace_images(encoded, store_image)
        return previews

    view = build_view_model(result, rows, examples) | {
        "unflagged_rows": unflagged_rows,
        "measurement_indices": list(map(page_rows.index, measured_rows)),
        "finding_indices": list(map(page_rows.index, finding_rows)),
        "findings": describe_findings(result, page_rows, fetch_neighbors),
        "estimate": build_estimate_inputs(result, page_rows) if result.informative else None,
    }
    for encoded in (*rows, *(example for group in examples.values() for example in group)):
        _replace_images(encoded, store_image)
    template = _TEMPLATES.get_template("review.html")
    return template.render(queue=queue, view=view, image_uris=image_uris, adapter=adapter, layout=layout).encode()


def read_queue(path: PathLike) -> ReviewQueue:
    """Return the queue that the page at `path` embeds, with its images as data URIs."""
    html = read_bytes(path)
    match = re.search(rb'<script id="queue" type="application/json">(.*?)</script>', html)
    queue = json.loads(match[1]) if match else None
    if queue is None or queue.get("format") not in (1, QUEUE_FORMAT):
        raise InputError(f"{path} is not a complete review page of format 1 or {QUEUE_FORMAT}. Write it again.")
    image_uris = re.findall(rb"<data>([^<]*)</data>", html)

    def read_image(index: int) -> str:
        return image_uris[index].decode()

    for suspect in queue["suspects"] if queue["format"] > 1 else ():
        _replace_images(suspect, read_image)
    return cast(ReviewQueue, queue)


def _replace_images[Old, New](preview: EncodedPreview, convert: Callable[[Old], New]) -> None:
    """Since format 2, the JSON has indices into `<template id="images">`, which browsers parse three times faster."""
    fields = cast(dict[str, Any], preview)
    if "image" in fields:
        fields["image"] = convert(fields["image"])
    if "panels" in fields:
        fields["panels"] = [(caption, convert(image)) for caption, image in fields["panels"]]
