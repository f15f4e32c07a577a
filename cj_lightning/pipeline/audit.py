"""All stages for a single pass, as `audit`, the metric and the command run them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from cj_lightning.pipeline.flagging import FlagPolicy
from cj_lightning.pipeline.reduction import ReducedPass
from cj_lightning.pipeline.result import AuditResult
from cj_lightning.pipeline.scan import PassResult, scan_pass
from cj_lightning.pipeline.scoring import score_labels


def audit_pass(
    reduced: ReducedPass,
    class_names: Sequence[str] | None,
    policy: FlagPolicy,
    find_reviewed_rows: Callable[[AuditResult], pd.DataFrame | None] = lambda result: None,
    input_ids: np.ndarray | None = None,
) -> AuditResult:
    """Scan, score and flag; a collective call."""

    def finalize(pass_result: PassResult) -> AuditResult:
        result = replace(score_labels(pass_result, class_names), input_ids=input_ids)
        return policy.apply(result, pass_result.rule_flags, find_reviewed_rows(result))

    return scan_pass(reduced, policy.rule, finalize)
