"""One split's evidence by sample id, across the passes of a run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cj_lightning.algorithms.evidence.averaging import EvidenceAverager
from cj_lightning.algorithms.evidence.class_sampling import ClassSampling
from cj_lightning.algorithms.evidence.config import DEFAULT_HISTORY_CONFIG, HistoryConfig
from cj_lightning.data.sample_ids import (
    argsort_rows,
    concatenate_ids,
    deserialize_ids,
    find_rows,
    serialize_ids,
)
from cj_lightning.pipeline.continuity import Membership, PassOrigin
from cj_lightning.pipeline.pass_state import NO_ROWS, deserialize_pass, serialize_pass
from cj_lightning.pipeline.result import AuditResult, PassJoint
from cj_lightning.pipeline.scan import IndexedEvidence, PassResult
from cj_lightning.pipeline.scoring import score_labels

_MEMORIZED_TRAINING_REASON = (
    "memorized labels: the model already fits its training labels in the first monitored pass, wrong ones included. "
    "Monitor the training from its start, or audit held-out predictions"
)
_MEMORIZED_HELD_OUT_REASON = (
    "memorized labels: this is the training data, and the model has memorized it, wrong labels included. "
    "Use the report of the train split"
)


class PassSampling(NamedTuple):
    """How the rows of a pass were drawn."""

    draw_counts: Tensor  # per class code, with every repetition of a sample
    early_ids: np.ndarray  # of the first batches
    row_weights: Tensor | None = None  # below 1 for the mixed rows


class HistoryUpdate(NamedTuple):
    result: AuditResult  # of all the evidence, with nothing flagged yet
    rule_flags: np.ndarray | None  # of the latest pass that counts, in the row order of `result`
    id_problem: str | None  # a reason to withhold the estimate


class _EvidenceTable:
    """The averaged evidence for one task and set of ids. A row's slot is its index in `ids` and in the averager."""

    def __init__(self, shape: Sequence[Any], in_sample: bool, config: HistoryConfig) -> None:
        self.shape = _, num_classes, num_groups = list(shape)
        self.averager = EvidenceAverager(num_classes, num_groups, in_sample, config)
        self.ids: np.ndarray = np.zeros(0, np.int64)
        self.positions: np.ndarray | None = None
        self.pass_records: list[dict[str, Any]] = []
        self.membership = Membership()
        self.id_problem: str | None = None  # of the latest pass
        self.class_sampling = ClassSampling.create(num_classes * num_groups)  # only for a training split
        self.counted_pass: PassResult | None = None  # the latest that counts; no rows, and its rule flags by slot

    def find_slots(self, rows: IndexedEvidence) -> np.ndarray:
        """-1 for a new row."""
        if np.array_equal(self.ids, rows.ids) and np.array_equal(self.positions, rows.positions):  # type: ignore[arg-type]
            return np.arange(len(rows.ids))
        return find_rows(self.ids, self.positions, rows.ids, rows.positions)

    def compute_relabeled_fraction(self, slots: np.ndarray, rows: IndexedEvidence) -> float:
        is_known = slots >= 0
        previous_classes = self.averager.get_given_classes().numpy()[slots[is_known]]
        return float(np.mean(previous_classes != rows.evidence.given_class.numpy()[is_known])) if is_known.any() else 0

    def has_memorized(self, shape: Sequence[Any], rows: IndexedEvidence) -> bool:
        """Whether `rows`, of another split, are rows of this training split that the model has memorized."""
        if self.shape != shape or self.ids.dtype != rows.ids.dtype:
            return False
        slots = self.find_slots(rows)
        is_same_data = np.mean(slots >= 0) > 0.5 and self.compute_relabeled_fraction(slots, rows) == 0
        return bool(is_same_data) and self.averager.has_memorized(rows.evidence)

    def add_pass(
        self, slots: np.ndarray, pass_result: PassResult, origin: PassOrigin, sampling: PassSampling, is_memorized: bool
    ) -> None:
        """Also replaces each -1 in `slots` with a new slot."""
        rows, averager = pass_result.rows, self.averager
        if averager.in_sample and not pass_result.adapter.aggregates_rows:
            self.class_sampling = self.class_sampling.add_pass(
                sampling.draw_counts,
                averager.get_given_classes(),
                rows.evidence.given_class,
                torch.from_numpy(slots >= 0),
            )
        if len(new_rows := np.flatnonzero(slots < 0)):
            slots[new_rows] = np.arange(len(self.ids), len(self.ids) + len(new_rows))
            self.ids = concatenate_ids([self.ids, rows.ids[new_rows]])
            if rows.positions is not None:
                previous = [] if self.positions is None else [self.positions]
                self.positions = np.concatenate([*previous, rows.positions[new_rows]])
        is_early = None
        if averager.in_sample and averager.pass_count == 0:
            is_early = torch.from_numpy(pd.Index(rows.ids, dtype=rows.ids.dtype).isin(sampling.early_ids))
        averager.update(
            torch.from_numpy(slots),
            rows.evidence,
            row_weights=sampling.row_weights,
            is_early=is_early,
            is_memorized=is_memorized,
        )
        has_lost_rows = self.membership.add_pass(slots, len(self.ids), origin)  # which an earlier joint includes
        if (
            self.counted_pass is None
            or has_lost_rows
            or averager.counted_passes[-1:] in ([], [averager.pass_count - 1])
        ):
            rule_flags = None
            if pass_result.rule_flags is not None:
                rule_flags = np.zeros(len(self.ids), bool)
                rule_flags[slots] = pass_result.rule_flags
            self.counted_pass = replace(pass_result, rows=NO_ROWS, rule_flags=rule_flags)

    def describe_passes(self) -> list[dict[str, Any]]:
        counted, onset = set(self.averager.counted_passes), self.averager.first_memorized_pass
        return [
            {**record, "counted": index in counted, "memorising": onset is not None and index >= onset}
            for index, record in enumerate(self.pass_records)
        ]


class SplitHistory:
    """`in_sample` says that the model trains on this split."""

    def __init__(self, in_sample: bool, config: HistoryConfig = DEFAULT_HISTORY_CONFIG) -> None:
        self.in_sample, self.config = in_sample, config
        self._last_pass_number = 0
        self._table: _EvidenceTable | None = None

    def reset(self) -> None:
        """Discard the evidence. Pass numbers continue, so that no file name is used twice."""
        self._table = None

    def add_pass(
        self,
        pass_result: PassResult,
        class_names: Sequence[str] | None,
        *,
        split: str,
        epoch: int,
        step: int,
        origin: PassOrigin,
        sampling: PassSampling,
        training_history: SplitHistory | None = None,
    ) -> HistoryUpdate:
        """Evidence of other data is discarded, and rows that left the dataset are not reported."""
        adapter, rows, table = pass_result.adapter, pass_result.rows, self._table
        shape = [adapter.name, adapter.num_classes, adapter.num_groups]
        slots, is_same_data, id_problem = np.full(len(rows.ids), -1), False, None
        if table is not None and table.shape == shape and table.ids.dtype == rows.ids.dtype:
            slots = table.find_slots(rows)
            relabeled_fraction = table.compute_relabeled_fraction(slots, rows)
            is_same_data, id_problem = table.membership.check_pass(origin, adapter, slots, relabeled_fraction)
        if table is None or not is_same_data:
            table = self._table = _EvidenceTable(shape, self.in_sample, self.config)
            slots[:] = -1
        training_table = None if training_history is None else training_history._table
        is_memorized = training_table is not None and training_table.has_memorized(shape, rows)
        table.add_pass(slots, pass_result, origin, sampling, is_memorized)
        table.id_problem = origin.id_problem or id_problem

        result, rule_flags = self._score_table(table, class_names)
        self._last_pass_number += 1
        rates = {"off_diagonal_share": pass_result.joint.off_diagonal_share, "noise_rate": float(result.noise_rate)}
        table.pass_records.append({"number": self._last_pass_number, "epoch": epoch, "step": step, **rates})
        result = replace(result, split=split, pass_records=table.describe_passes())
        if result.sparse_joint is not pass_result.joint:
            joint = PassJoint(pass_result.joint, adapter.split_groups(pass_result.thresholds), pass_result.is_exact)
            result = replace(result, uncounted_joint=joint, left_out=pass_result.invalid_count)
        return HistoryUpdate(result, rule_flags, table.id_problem)

    def get_result(self, class_names: Sequence[str] | None, split: str) -> HistoryUpdate | None:
        """The result so far, without a new pass. None before the first pass, or for a state of format 1."""
        if (table := self._table) is None or table.counted_pass is None:
            return None
        result, rule_flags = self._score_table(table, class_names)
        return HistoryUpdate(
            replace(result, split=split, pass_records=table.describe_passes()), rule_flags, table.id_problem
        )

    def _score_table(
        self, table: _EvidenceTable, class_names: Sequence[str] | None
    ) -> tuple[AuditResult, np.ndarray | None]:
        assert table.counted_pass is not None
        evidence, rule_flags = table.averager.get_evidence(), table.counted_pass.rule_flags
        order = argsort_rows(table.ids, table.positions)
        order = order[table.membership.is_present[order]]
        rows = IndexedEvidence(table.ids, table.positions, evidence).select(order)
        variability = table.averager.compute_variability().numpy()[order]
        if rule_flags is not None:
            rule_flags = np.pad(rule_flags, (0, len(table.ids) - len(rule_flags)))[order]
        # Names that were inferred from a dataset may not be those of the model's classes.
        names = class_names if len(class_names or ()) == table.counted_pass.adapter.class_name_count else None
        sampling = table.class_sampling if table.class_sampling.is_uneven(evidence.given_class) else None
        result = score_labels(replace(table.counted_pass, rows=rows), names, variability, sampling)
        if not table.averager.counted_passes:
            reason = _MEMORIZED_TRAINING_REASON if self.in_sample else _MEMORIZED_HELD_OUT_REASON
            return result.withhold_estimate(reason), None
        return result, rule_flags

    def state_dict(self) -> dict[str, Any]:
        """A split in the monitor state: only tensors and plain values, as a weights-only load requires."""
        state = {"in_sample": self.in_sample, "last_number": self._last_pass_number}
        if (table := self._table) is None:
            return {**state, "history": None}
        return {
            **state,
            "shape": list(table.shape),
            "ids": serialize_ids(table.ids),
            "position": None if table.positions is None else torch.from_numpy(table.positions),
            "passes": list(table.pass_records),
            "membership": table.membership.state_dict(),
            "history": table.averager.state_dict(),
            "id_problem": table.id_problem,
            "class_sampling": table.class_sampling._asdict(),
            "counted_pass": table.counted_pass and serialize_pass(table.counted_pass),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        history = cls(state["in_sample"])
        history._last_pass_number = state["last_number"]
        if state["history"] is not None:
            table = history._table = _EvidenceTable(state["shape"], history.in_sample, history.config)
            table.ids, table.pass_records = deserialize_ids(state["ids"]), list(state["passes"])
            table.positions = None if state["position"] is None else state["position"].cpu().numpy()
            table.membership = Membership.from_state(state.get("membership"), len(table.ids))
            table.averager.load_state_dict(state["history"])
            table.id_problem = state.get("id_problem")
            if counts := state.get("class_sampling"):
                table.class_sampling = ClassSampling(**{name: column.cpu() for name, column in counts.items()})
            if (counted_pass := state.get("counted_pass")) is not None:
                table.counted_pass = deserialize_pass(counted_pass)
        return history
