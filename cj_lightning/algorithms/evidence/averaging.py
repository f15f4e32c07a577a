"""Each row's evidence, averaged over the passes of a run. docs/estimate.md explains the method."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from cj_lightning.algorithms.evidence.blending import blend_evidence
from cj_lightning.algorithms.evidence.config import DEFAULT_HISTORY_CONFIG, HistoryConfig
from cj_lightning.algorithms.evidence.memorization import MemorizationDetector, PassStatistics
from cj_lightning.algorithms.evidence.pass_weighting import fit_held_out_weight
from cj_lightning.algorithms.evidence.top_k import ALTERNATIVE_COUNT, TopKEvidence
from cj_lightning.algorithms.noise_model.class_index import ClassIndex
from cj_lightning.algorithms.noise_model.informativeness import find_informative_groups
from cj_lightning.utilities.tensors import find_nonzero_indices

_MIN_COUNTED_WEIGHT = 0.05  # relative to the largest weight of a pass
_CONFIRMING_PASS_COUNT = 2
_MIN_ROW_WEIGHT = 1e-3
_CHUNK_ROW_COUNT = 1 << 14
_UNSEEN_CLASS = -1
_UNINFORMATIVE = -1.0  # in `accepted_pass_count`: the evidence is from a model at chance, and any pass replaces it

# Stored key -> attribute, for the monitor state.
_COLUMN_KEYS = {
    "given": "given_class",
    "confidence": "label_probability",
    "rivals": "alternative_classes",
    "rival_probs": "alternative_probabilities",
    "rest": "residual_probability",
    "trusted": "accepted_pass_count",  # the sum of the row's weights in those passes
    "visits": "pass_count",  # with the next two: Welford's variance of the label probability
    "mean": "running_mean",
    "squares": "squared_deviation_sum",
}


class EvidenceAverager:
    """A running weighted mean of one split's predictions, in 60 bytes per row.

    A held-out split gives each pass the weight that maximizes the likelihood of its labels. The training split
    (`in_sample`) averages its passes with increasing weights, until the model starts to memorize the labels.
    """

    def __init__(
        self,
        num_classes: int,
        num_groups: int = 1,
        in_sample: bool = False,
        config: HistoryConfig = DEFAULT_HISTORY_CONFIG,
    ) -> None:
        self.num_classes, self.num_groups, self.in_sample, self.config = num_classes, num_groups, in_sample, config
        self.detector = MemorizationDetector()
        self._pass_weights: list[float] = []
        self._first_rejected_pass: int | None = None
        empty = torch.zeros(0, dtype=torch.float32, device="cpu")
        alternatives = empty.view(0, min(num_classes - 1, ALTERNATIVE_COUNT))
        evidence = TopKEvidence(empty.int(), empty, alternatives.int(), alternatives, empty)
        self._columns = dict.fromkeys(_COLUMN_KEYS.values(), empty) | evidence._asdict()

    @property
    def pass_count(self) -> int:
        return len(self._pass_weights)

    @property
    def counted_passes(self) -> list[int]:
        """The indices of the passes with a non-negligible weight in `get_evidence()`."""
        min_weight = _MIN_COUNTED_WEIGHT * max(self._pass_weights, default=0.0)
        return [index for index, weight in enumerate(self._pass_weights) if weight > min_weight]

    @property
    def first_memorized_pass(self) -> int | None:
        """The index at which the current sequence of passes rejected for overfitting starts, once confirmed."""
        first = self._first_rejected_pass
        is_confirmed = first is not None and self.pass_count - first >= _CONFIRMING_PASS_COUNT
        return first if is_confirmed or not self.counted_passes else None

    def update(
        self,
        slots: Tensor,
        evidence: TopKEvidence,
        *,
        row_weights: Tensor | None = None,
        is_early: Tensor | None = None,
        is_memorized: bool = False,
    ) -> None:
        """Add one pass: `evidence` for the distinct rows `slots`, which may be new, or a subset.

        In a training pass, `row_weights` is below 1 for mixed rows, and `is_early` marks those of the first batches.
        `is_memorized` says that a held-out pass is over data that the model has memorized.
        """
        if len(slots) == 0:
            self._pass_weights.append(0.0)
            return
        self._grow(int(slots.max()) + 1)
        is_new = self._read("given_class", slots) != evidence.given_class
        self._update_variance(slots, evidence.label_probability, is_new)
        is_new |= not self.counted_passes
        if self.in_sample:
            row_weights = torch.ones_like(evidence.label_probability) if row_weights is None else row_weights
            row_weights = row_weights.clamp(min=_MIN_ROW_WEIGHT)
            weights, is_memorized = self._compute_training_weights(slots, evidence, is_new, row_weights, is_early)
        elif is_memorized:
            weights = is_new.float()
            self._record_rejection(True)
        else:
            weights = self._compute_held_out_weights(slots, evidence, is_new)
        self._merge(slots, evidence, weights)
        weight = float(weights.sum(dtype=torch.float64)) / int((self.get_given_classes() != _UNSEEN_CLASS).sum())
        weight = 0.0 if is_memorized else weight
        self._pass_weights = [previous * (1 - weight) for previous in self._pass_weights] + [weight]
        if self.detector.is_memorized_from_start:
            self._pass_weights, self._first_rejected_pass = [0.0] * self.pass_count, 0

    def has_memorized(self, evidence: TopKEvidence) -> bool:
        """Whether another split's pass over these training rows contradicts fewer labels than the training did."""
        ratio, tolerance = self.config.min_contradiction_ratio, self.config.contradiction_tolerance
        return self.detector.has_lost_contradictions(self._measure_pass(evidence), ratio, tolerance)

    def get_given_classes(self) -> Tensor:
        return self._columns["given_class"]

    def get_evidence(self) -> TopKEvidence:
        """A copy of the averaged evidence of all slots."""
        given, label_probability, classes, probabilities, residual = map(
            self._columns.__getitem__, TopKEvidence._fields
        )
        return TopKEvidence(
            given.long().clamp_(min=0),
            label_probability.clone(),
            classes.long(),
            probabilities.clone(),
            residual.clone(),
        )

    def compute_variability(self) -> Tensor:
        """The standard deviation of the label probability over all passes."""
        return (self._columns["squared_deviation_sum"] / self._columns["pass_count"].clamp(min=1)).clamp_(min=0).sqrt_()

    def state_dict(self) -> dict[str, Any]:
        return {
            "columns": {key: self._columns[name].clone() for key, name in _COLUMN_KEYS.items()},
            "pass_weights": list(self._pass_weights),
            "doubted_since": self._first_rejected_pass,
            "detector": asdict(self.detector),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._columns = {name: state["columns"][key].to("cpu", copy=True) for key, name in _COLUMN_KEYS.items()}
        self._pass_weights = list(state["pass_weights"])
        self._first_rejected_pass = state["doubted_since"]
        if "detector" in state:
            self.detector = MemorizationDetector(**state["detector"])
        elif self.in_sample:  # format 1
            self.detector = MemorizationDetector(self._measure_pass(self.get_evidence()).contradiction_rate)

    def _measure_pass(self, evidence: TopKEvidence) -> PassStatistics:
        return PassStatistics.measure(evidence, torch.ones_like(evidence.label_probability), self.config)

    def _compute_held_out_weights(self, slots: Tensor, evidence: TopKEvidence, is_new: Tensor) -> Tensor:
        if bool(is_new.all()):
            self._record_rejection(False)
            return is_new.float()
        old, new = self._read("label_probability", slots)[~is_new], evidence.label_probability[~is_new]
        weight, is_clearly_worse = fit_held_out_weight(old, new, self.num_classes, self.config.held_out_smoothings)
        self._record_rejection(weight == 0 and (is_clearly_worse or self._first_rejected_pass is not None))
        return is_new.float().clamp_(min=weight)

    def _compute_training_weights(
        self, slots: Tensor, evidence: TopKEvidence, is_new: Tensor, row_weights: Tensor, is_early: Tensor | None
    ) -> tuple[Tensor, bool]:
        """Each row's weight against its history, and whether the pass is memorized."""
        accepted_counts = self._read("accepted_pass_count", slots).masked_fill_(is_new, _UNINFORMATIVE)
        weights, is_memorized = (accepted_counts == _UNINFORMATIVE).float(), False
        if find_informative_groups(evidence, row_weights, ClassIndex(self.num_classes, self.num_groups)).any():
            if self.pass_count == 0 and is_early is not None:
                chance = float(evidence.given_class.bincount().double().square().sum()) / len(slots) ** 2
                self.detector.inspect_first_pass(evidence, is_early, chance * self.num_groups, self.config)
            is_suspect = self._read("alternative_probabilities", slots)[:, 0] > self._read("label_probability", slots)
            statistics = PassStatistics.measure(evidence, row_weights, self.config)
            statistics = statistics.with_suspects(evidence, row_weights * (accepted_counts > 0), is_suspect)
            is_memorized = not self.detector.accept_pass(statistics, self.config)
            self._record_rejection(is_memorized)
            accepted_counts.clamp_(min=0)
            if not is_memorized:
                increments = (1 + self.config.recency_exponent) * row_weights
                weights = increments / (accepted_counts + increments)
                accepted_counts += row_weights
        self._write(slots, accepted_pass_count=accepted_counts)
        return weights, is_memorized

    def _record_rejection(self, is_rejected: bool) -> None:
        if not is_rejected:
            self._first_rejected_pass = None
        elif self._first_rejected_pass is None:
            self._first_rejected_pass = self.pass_count

    def _update_variance(self, slots: Tensor, values: Tensor, is_new: Tensor) -> None:
        names = "pass_count", "running_mean", "squared_deviation_sum"
        count, mean, deviation_sum = (self._read(name, slots).mul_(~is_new) for name in names)
        deviation = values - mean
        mean += deviation / count.add_(1)
        deviation_sum.addcmul_(deviation, values - mean)
        self._write(slots, pass_count=count, running_mean=mean, squared_deviation_sum=deviation_sum)

    def _merge(self, slots: Tensor, evidence: TopKEvidence, weights: Tensor) -> None:
        for rows in _split_indices(weights == 1):
            self._write(slots[rows], **evidence.select(rows)._asdict())
        for rows in _split_indices((weights > 0) & (weights < 1)):
            chunk_slots, new = slots[rows], evidence.select(rows)
            old = TopKEvidence(*(self._read(name, chunk_slots) for name in TopKEvidence._fields))
            new = new._replace(given_class=old.given_class, alternative_classes=new.alternative_classes.int())
            self._write(chunk_slots, **blend_evidence(old, new, weights[rows], self.num_classes)._asdict())

    def _read(self, name: str, slots: Tensor) -> Tensor:
        return self._columns[name].index_select(0, slots)

    def _write(self, slots: Tensor, **columns: Tensor) -> None:
        for name, values in columns.items():
            column = self._columns[name]
            if column.is_inference() and not torch.is_inference_mode_enabled():
                column = self._columns[name] = column.clone()  # an inference tensor is read-only outside that mode
            column.index_copy_(0, slots, values.to(column.dtype))

    def _grow(self, row_count: int) -> None:
        if (new_row_count := row_count - len(self.get_given_classes())) > 0:
            for name, column in self._columns.items():
                fill_value = _UNSEEN_CLASS if name == "given_class" else 0
                self._columns[name] = torch.cat(
                    [column, column.new_full((new_row_count, *column.shape[1:]), fill_value)]
                )


def _split_indices(mask: Tensor) -> tuple[Tensor, ...]:
    indices = find_nonzero_indices(mask)
    return indices.split(_CHUNK_ROW_COUNT) if len(indices) else ()
