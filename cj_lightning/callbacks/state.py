"""The monitor's results, which outlive a stage, and their versioned state."""

import weakref
from dataclasses import dataclass, field
from typing import Any, Self

from cj_lightning.pipeline.history import SplitHistory
from cj_lightning.report import NoiseReport
from cj_lightning.utilities.validation import check_state_format

STATE_FORMAT = 2


class ReportsBySplit(dict[str, NoiseReport]):
    def __missing__(self, split: str) -> NoiseReport:
        raise KeyError(f"No pass of {split!r} has been completed; there are reports for {list(self)}.")


@dataclass
class MonitorState:
    histories: dict[str, SplitHistory] = field(default_factory=dict)  # only rank 0's hold evidence
    reports: ReportsBySplit = field(default_factory=ReportsBySplit)
    output_directory: str | None = None
    ignore_index: int | None = None  # from one split's loss; it also applies to splits that compute no loss
    fitted_model: weakref.ref[object] | None = None  # of the latest `fit` in this process

    def get_checkpoint_state(self) -> dict[str, Any]:
        splits = {split: history.state_dict() for split, history in self.histories.items()}
        return {"format": STATE_FORMAT, "splits": splits}

    def get_transfer_state(self) -> dict[str, Any]:
        """Return the checkpoint state, and what only another process needs."""
        extras = {"reports": dict(self.reports), "dirpath": self.output_directory, "ignore_index": self.ignore_index}
        return self.get_checkpoint_state() | extras

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        check_state_format("monitor state", state, STATE_FORMAT)
        histories = {split: SplitHistory.from_state(each) for split, each in state["splits"].items()}
        return cls(histories, ReportsBySplit(state.get("reports", {})), state.get("dirpath"), state.get("ignore_index"))

    def reset_histories(self, loop: str) -> None:
        for split, history in self.histories.items():
            if split.startswith(loop):
                history.reset()
