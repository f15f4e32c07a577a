"""What review decisions say about the rows of a report."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from cj_lightning.corrections.merging import DecisionChain
from cj_lightning.corrections.report_matching import create_label_lookup
from cj_lightning.pipeline.result import AuditResult

_MIN_DISAGREEING_FRACTION = 0.9


def build_outcome_table(
    report: AuditResult, matches: Sequence[tuple[np.ndarray, DecisionChain]], chains: Sequence[DecisionChain]
) -> pd.DataFrame:
    """The table of `Corrections.reviewed`. `matches` pairs rows of `report` with those of `chains` that cover them."""
    scores, adapter = report.row_scores, report.adapter
    get_label_index, labels = create_label_lookup(report), adapter.decode_class_codes(scores.given)[1]
    # After `apply`, the errors among the reviewed rows are gone, and the remaining ones would suggest too few.
    matched = {id(chain) for _, chain in matches}
    unmatched = (chain[-1] for chain in chains if id(chain) not in matched)
    is_applied = any(each.action == "drop" and each.split == report.split for each in unmatched)
    outcomes: dict[int, bool | None] = {}
    for rows, chain in matches:
        first, last = chain[0], chain[-1]
        for row in rows.tolist():
            if scores.position is not None and scores.position[row] != last.position:
                outcomes.setdefault(row, None)  # another row of a dropped sample
            elif last.label is None or adapter.aggregates_rows:
                outcomes[row] = last.action != "keep"
            elif get_label_index(last.label) is None:
                outcomes[row] = None  # an unknown class name neither confirms nor refutes the label
            else:
                outcomes[row] = labels[row] != get_label_index(last.label)
                is_applied |= (
                    first.given is not None and not first.is_automatic and labels[row] != get_label_index(first.given)
                )
    indices = sorted(outcomes)
    # Without a recorded given label, an applied change reads as a kept label, usually one that the model agrees with.
    unverified = [row for rows, chain in matches if chain[0].given is None and chain[-1].label for row in rows]
    if unverified and scores.disagrees is not None and not any(outcomes.values()):
        is_applied |= scores.disagrees[unverified].mean() < _MIN_DISAGREEING_FRACTION
    table = report.build_row_table(np.array(indices, np.int64)).filter(["id", "position"]).reset_index(drop=True)
    return table.assign(is_wrong=pd.array([outcomes[row] for row in indices], "boolean"), is_evidence=not is_applied)
