"""What the page's JavaScript needs beside the queue. Everything that depends on the task is decided here."""

import re
import zlib
from collections import Counter
from collections.abc import Sequence

import numpy as np

from cj_lightning.corrections.decisions import CORRECTION_COLUMNS
from cj_lightning.pipeline.result import AuditResult
from cj_lightning.reporting.class_ranking import select_most_confused_classes
from cj_lightning.reporting.plots import captions
from cj_lightning.reporting.review.masks import get_class_color
from cj_lightning.reporting.review.queue import EncodedPreview, Suspect
from cj_lightning.utilities.csv_format import escape_cell

type CodePair = tuple[int, int]  # the given and the suggested class code
type ViewModel = dict[str, object]

_MAX_MATRIX_ROWS = 12
_SHORT_NAME_LENGTH = 13
_SIGNATURE_ROW_COUNT = 256


def group_by_pair(result: AuditResult, rows: Sequence[Suspect]) -> dict[CodePair, list[int]]:
    """Return the indices in `rows` for each pair of class codes."""
    pairs: dict[CodePair, list[int]] = {}
    for index, row in enumerate(rows):
        position, encode = row.get("position", 0), result.adapter.encode_labels
        pair = encode(row["given_label"], position), encode(row["suggested_label"], position)
        pairs.setdefault(pair, []).append(index)
    return pairs


def build_view_model(
    result: AuditResult, rows: Sequence[Suspect], examples: dict[int, list[EncodedPreview]]
) -> ViewModel:
    """`rows` are all the rows that the page shows, and `examples` the trusted examples by class code."""
    adapter, pairs = result.adapter, group_by_pair(result, rows)
    short_names = abbreviate_names(result.class_names, _SHORT_NAME_LENGTH)
    codes = {code for pair in pairs for code in pair}.union(*(row.get("legend", ()) for row in rows))
    cells = [row.get(column) for row in rows for column in CORRECTION_COLUMNS]
    texts = {cell for cell in (*result.class_names, *cells) if isinstance(cell, str)}
    return {
        "classes": {code: _describe_class(result, code, examples.get(code, [])) for code in sorted(codes)},
        "pairs": [_describe_pair(result, pair, indices, short_names) for pair, indices in pairs.items()],
        "matrix": _describe_matrix(result, list(pairs), short_names),
        "value_names": adapter.get_value_names(result.class_names),
        "short_value_names": adapter.get_value_names(short_names),
        "has_masks": adapter.aggregates_rows,
        "empty_text": "Nothing is flagged." if result.informative else f"{captions.format_estimate(result)}.",
        "dataset": _compute_signature(result),
        "filename": re.sub(r"[^\w.-]", "-", f"corrections-{result.split}.csv" if result.split else "corrections.csv"),
        "csv_columns": CORRECTION_COLUMNS,
        "shared_cells": {"split": result.split, "source": "review", "dataset_fingerprint": result.dataset_fingerprint},
        "escaped_cells": sorted(text for text in texts if escape_cell(text) != text),
    }


def abbreviate_names(names: Sequence[str], max_length: int) -> list[str]:
    """Shorten each name to the part in which it differs from the most similar one, so that all stay distinct.

    >>> abbreviate_names(["cat", "household appliance, kettle", "household appliance, toaster"], 13)
    ['cat', '…kettle', '…toaster']
    """
    ordered, short_names = sorted(set(names)), {}
    for previous, name, following in zip(["", *ordered], ordered, [*ordered[1:], ""], strict=False):
        shared_length = max(_measure_common_prefix(name, other) for other in (previous, following))
        text = name
        if len(name) > max_length and shared_length >= max_length - 1:
            shared_part = re.search(rf"[^\W_]{{0,{max_length - 3}}}\Z", name[: min(shared_length, len(name) - 1)])
            text = f"…{name[shared_part.start() if shared_part else 0 :]}"
        short_names[name] = text if len(text) <= max_length else f"{text[: max_length - 1]}…"
    counts = Counter(short_names[name] for name in names)
    texts = [short_names[name] for name in names]
    return [text if counts[text] == 1 else f"{index}: {text}"[:max_length] for index, text in enumerate(texts)]


def _measure_common_prefix(first: str, second: str) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def _compute_signature(result: AuditResult) -> ViewModel:
    """What identity.js compares to recognize a dataset whose samples have no fingerprints."""
    scores, row_count = result.row_scores, len(result.row_scores.ids)
    rows = np.linspace(0, row_count - 1, min(row_count, _SIGNATURE_ROW_COUNT), dtype=np.int64)
    all_labels, labels = scores.given, result.adapter.decode_class_codes(scores.given[rows])[1]
    if scores.class_grids is not None:  # the row's label is that of a region that the model selects
        all_labels = result.sparse_joint.label_counts.numpy()
        labels = scores.class_grids[rows, 0].reshape(len(rows), -1).max(1)
    return {
        "id_checksum": zlib.crc32(repr((row_count, scores.ids[rows].tolist())).encode()),
        "label_checksum": zlib.crc32(all_labels.tobytes()),  # in the keys of storage format 1
        "labels": labels.tolist(),
    }


def _describe_class(result: AuditResult, code: int, examples: list[EncodedPreview]) -> ViewModel:
    adapter, class_names = result.adapter, result.class_names
    name = adapter.get_value_names(class_names)[adapter.decode_class_codes(code)[1]]
    if (attribute := adapter.get_attribute_name(code, class_names)) is not None:
        name = f"{attribute} {name}"
    return {"name": name, "color": get_class_color(code) if adapter.aggregates_rows else None, "examples": examples}


def _describe_pair(result: AuditResult, pair: CodePair, row_indices: list[int], short_names: list[str]) -> ViewModel:
    heading, detail = result.adapter.describe_pair(*pair, short_names)
    return {
        "given_class": pair[0],
        "suggested_class": pair[1],
        "attribute": result.adapter.get_attribute_name(pair[0], result.class_names),
        "heading": heading,
        "detail": detail,
        "title": " ".join(result.adapter.describe_pair(*pair, result.class_names)),
        "row_indices": row_indices,
    }


def _describe_matrix(result: AuditResult, pairs: list[CodePair], short_names: list[str]) -> ViewModel:
    """Return the calibrated counts of the most confused classes. A cell's `pair_index` indexes `pairs`."""
    adapter, class_names, cells = result.adapter, result.class_names, result.cells
    class_indices = select_most_confused_classes(cells, len(class_names), _MAX_MATRIX_ROWS).tolist()
    column_names, grid = adapter.get_confusion_grid(class_indices, class_names)
    given, true = (adapter.encode_labels(cells[key], cells.get("position", 0)) for key in ("given_label", "true_label"))
    is_visible = given.isin([code for row in grid for code, _ in row])
    counts = cells["calibrated"][is_visible].set_axis([given[is_visible], true[is_visible]]).to_dict()
    pair_indices = {pair: index for index, pair in enumerate(pairs)}

    def describe_cell(pair: CodePair) -> ViewModel:
        count = round(counts.get(pair, 0))
        return {"count": count, "pair_index": pair_indices.get(pair), "is_diagonal": pair[0] == pair[1]}

    columns = zip(column_names, adapter.get_confusion_grid(class_indices, short_names)[0], strict=True)
    return {
        "source": captions.format_joint_source(result),
        "columns": [{"name": name, "short_name": short_name} for name, short_name in columns],
        "rows": [
            {"name": class_names[index], "short_name": short_names[index], "cells": list(map(describe_cell, row))}
            for index, row in zip(class_indices, grid, strict=True)
        ],
    }
