"""Selects the rows to flag."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import torch

from cj_lightning.algorithms.confident_learning.pruning import PruningRule, RuleName
from cj_lightning.algorithms.noise_model.model import select_default_flags
from cj_lightning.pipeline.result import NEAR_CHANCE_REASON, AuditResult
from cj_lightning.pipeline.review import apply_review
from cj_lightning.utilities.exceptions import InvalidArgumentError
from cj_lightning.utilities.validation import check_between


@dataclass(frozen=True)
class FlagPolicy:
    """Flag by a pruning `rule`, or else by error probability; then keep at most `budget` rows."""

    rule: PruningRule | None = None
    budget: int | None = None
    min_probability: float | None = None

    @classmethod
    def from_options(
        cls, rule: RuleName | None = None, budget: int | None = None, min_probability: float | None = None
    ) -> Self:
        if budget is not None and (not isinstance(budget, (int, np.integer)) or budget < 0):
            raise InvalidArgumentError("budget", "a number of rows to review, such as 100", budget)
        if min_probability is not None:
            check_between("min_probability", min_probability, 0, 1)
        return cls(None if rule is None else PruningRule(rule), budget, min_probability)

    def apply[Result: AuditResult](
        self, result: Result, rule_flags: np.ndarray | None = None, reviewed: pd.DataFrame | None = None
    ) -> Result:
        """A copy of `result` with new flags, after the decisions in `reviewed`. Reviewed rows are never flagged."""
        result.check_has_all_rows()
        result = result if reviewed is None else apply_review(result, reviewed)
        scores = result.row_scores
        if rule_flags is not None and result.withheld_reason in (None, NEAR_CHANCE_REASON):
            flagged = rule_flags
        elif result.informative and self.budget is None and self.min_probability is None:
            unreviewed = torch.from_numpy(scores.error_probability * ~scores.reviewed)
            flagged = select_default_flags(unreviewed, result.max_flag_threshold).numpy()
        else:
            flagged = np.full(len(scores.ids), result.informative)
        if self.min_probability is not None:
            flagged = flagged & (scores.error_probability >= self.min_probability)
        flagged = flagged & ~scores.reviewed
        if self.budget is not None:
            selected = scores.rank_rows(np.flatnonzero(flagged), self.budget)
            flagged = np.zeros_like(flagged)
            flagged[selected] = True
        options = {"rule": self.rule and self.rule.name, "budget": self.budget, "min_probability": self.min_probability}
        return replace(result, row_scores=replace(scores, flagged=flagged), flag_options=options)
