"""Whether a pass continues a split's history, and which of the history's rows are still in the dataset."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from cj_lightning.data.dataset_snapshot import DatasetVersion
from cj_lightning.data.tasks import TaskAdapter

_MAX_RELABELED_FRACTION = 0.1  # if more labels change between two passes, the ids name other samples


class PassOrigin(NamedTuple):
    is_training: bool  # the pass is part of `fit`
    has_user_ids: bool = True  # which name a sample in any version of the dataset
    dataset_version: DatasetVersion | None = None
    id_problem: str | None = None  # a reason to withhold the estimate


@dataclass
class Membership:
    """The dataset of a history's latest pass, and the rows that were seen since its set of samples last changed."""

    version: DatasetVersion | None = None
    is_present: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))  # by slot

    def check_pass(
        self, origin: PassOrigin, adapter: TaskAdapter, slots: np.ndarray, relabeled_fraction: float
    ) -> tuple[bool, str | None]:
        """Return whether the pass continues the history, and a reason to withhold its estimate.

        `slots` is -1 for a new row. `relabeled_fraction` is that of the other rows.
        """
        version = origin.dataset_version
        is_same = self.version is None or version is None or self.version.is_same_dataset(version)
        if not origin.is_training:
            return is_same is True and relabeled_fraction == 0 and bool((slots >= 0).all()), None
        if relabeled_fraction <= _MAX_RELABELED_FRACTION:
            return is_same is not False or origin.has_user_ids, None
        if adapter.aggregates_rows or self._has_changed(version):
            return False, None
        cause = "the ids are not unique" if origin.has_user_ids else "the dataset ignores or remaps its index"
        return False, (
            f"unstable ids: labels changed for {relabeled_fraction:.0%} of the sample ids since the previous pass "
            f"(limit: {_MAX_RELABELED_FRACTION:.0%}), so {cause}, or its labels are random. Add a unique id to each "
            "sample and pass it as ids="
        )

    def _has_changed(self, version: DatasetVersion | None) -> bool:
        if self.version is None or version is None:
            return False
        return self.version.selection != version.selection or self.version.is_same_dataset(version) is False

    def add_pass(self, slots: np.ndarray, slot_count: int, origin: PassOrigin) -> bool:
        """Return whether a row has left. In `fit`, a sample that the sampler did not draw is still present."""
        is_present = np.zeros(slot_count, bool)
        if origin.is_training and not self._has_changed(origin.dataset_version):
            is_present[: len(self.is_present)] = self.is_present
        is_present[slots] = True
        has_lost_rows = bool((self.is_present > is_present[: len(self.is_present)]).any())
        self.version, self.is_present = origin.dataset_version, is_present
        return has_lost_rows

    def state_dict(self) -> dict[str, Any]:
        version = None if self.version is None else list(self.version[:-1])
        return {"version": version, "absent_slots": torch.from_numpy(np.flatnonzero(~self.is_present))}

    @classmethod
    def from_state(cls, state: Mapping[str, Any] | None, slot_count: int) -> Self:
        """`state` is None in monitor state 1."""
        membership = cls(is_present=np.ones(slot_count, bool))
        if state is not None:
            membership.version = state["version"] and DatasetVersion(*state["version"])
            membership.is_present[state["absent_slots"].cpu().numpy()] = False
        return membership
