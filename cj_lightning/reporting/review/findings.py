"""What the review page shows of a report that was made from features: outliers, duplicates and neighbors."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from cj_lightning.data.sample_ids import find_rows
from cj_lightning.pipeline.result import AuditResult
from cj_lightning.reporting.review.queue import EncodedPreview

_NEIGHBOR_COUNT = 4
_MAX_FINDING_COUNT = 500  # of outliers, and of duplicate pairs
_MAX_PREVIEW_COUNT = 4000  # further neighbors show only their id and label


def select_finding_rows(result: AuditResult) -> list[int]:
    """Return the outliers, then both rows of each duplicate pair: first those that conflict or cross splits."""
    if result.duplicates is None or result.row_scores.neighbor_ids is None:
        return []
    pairs = result.duplicates.sort_values(["labels_conflict", "crosses_splits"], ascending=False, kind="stable")
    ids = pairs[["id", "duplicate_id"]].head(_MAX_FINDING_COUNT).to_numpy(result.row_scores.ids.dtype).ravel()
    rows = [*result.outliers.index[:_MAX_FINDING_COUNT], *find_rows(result.row_scores.ids, None, ids, None)]
    return [int(row) for row in dict.fromkeys(rows) if row >= 0]


def describe_findings(
    result: AuditResult, page_rows: list[int], fetch_examples: Callable[[pd.DataFrame], list[EncodedPreview]]
) -> dict[str, object] | None:
    """`rows` has an entry for each of `page_rows`, whose `neighbors` are indices into the shared `neighbors`."""
    scores, duplicates = result.row_scores, result.duplicates
    if duplicates is None or scores.neighbor_ids is None:
        return None
    neighbor_ids = scores.neighbor_ids[page_rows, :_NEIGHBOR_COUNT]
    indices, rows = pd.factorize(find_rows(scores.ids, None, neighbor_ids.ravel(), None))
    table = result.build_row_table(rows)
    previews = fetch_examples(table.head(_MAX_PREVIEW_COUNT))
    neighbors = table[["id", "given_label"]].astype({"id": str}).to_dict("records")
    for neighbor, preview in zip(neighbors, previews, strict=False):
        neighbor.update(preview)
    ids = scores.ids[page_rows]
    pairs = duplicates[duplicates["id"].isin(ids) | duplicates["duplicate_id"].isin(ids)]
    notes = {
        key: "Duplicate in another split" if pair.crosses_splits else "Duplicate"
        for pair in pairs.itertuples()
        for key in ((pair.id, pair.duplicate_id), (pair.duplicate_id, pair.id))
    }
    columns = (
        ids,
        scores.find_outliers(np.array(page_rows, np.int64)),
        neighbor_ids,
        indices.reshape(neighbor_ids.shape),
    )
    entries = [
        {"is_outlier": is_outlier, "neighbors": others, "notes": [notes.get((id, other)) for other in other_ids]}
        for id, is_outlier, other_ids, others in zip(*(column.tolist() for column in columns), strict=True)
    ]
    return {"neighbors": neighbors, "rows": entries}
