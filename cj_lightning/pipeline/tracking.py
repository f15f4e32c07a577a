"""Tracks one split across passes: accumulation, reduction, scan, history and flags. It needs no Trainer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cj_lightning.data.conversion import TensorLike, check_class_names
from cj_lightning.data.input_format import InputOptions
from cj_lightning.data.sample_ids import concatenate_ids, convert_ids, find_rows
from cj_lightning.data.tasks import TaskAdapter
from cj_lightning.pipeline.accumulator import BatchAccumulator
from cj_lightning.pipeline.continuity import PassOrigin
from cj_lightning.pipeline.flagging import FlagPolicy
from cj_lightning.pipeline.history import HistoryUpdate, PassSampling, SplitHistory
from cj_lightning.pipeline.reduction import ReducedPass, reduce_pass
from cj_lightning.pipeline.result import AuditResult
from cj_lightning.pipeline.scan import PassResult, scan_pass
from cj_lightning.pipeline.sinks import BoundedSink
from cj_lightning.utilities.distributed import Communicator
from cj_lightning.utilities.exceptions import AmbiguousInputError, Argument, EmptyInputError

_MAX_SMOOTHED_VALUE_COUNT = 4
_EARLY_SAMPLE_COUNT = 128


@dataclass
class SplitTracker:
    """Call `add_batch` for each of this rank's batches, then `end_pass` on every rank. Only rank 0 fills `history`."""

    split: str
    history: SplitHistory
    flag_policy: FlagPolicy
    communicator: Communicator
    warn_once: Callable[[str, str], None]  # takes a deduplication key and a message
    find_reviewed_rows: Callable[[AuditResult], pd.DataFrame] | None = None
    previous_thresholds: Tensor | None = None
    training_history: SplitHistory | None = None  # for a held-out split, which may turn out to be the training data
    _sample_weights: dict[int, Tensor] = field(default_factory=dict)  # by the index of a batch's first sample
    _accumulator: BatchAccumulator | None = None

    def add_batch(
        self, preds: Tensor, target: Tensor, ids: TensorLike, options: InputOptions, weights: Tensor | None = None
    ) -> None:
        """The `options` of a pass's first batch apply to the whole pass. `weights` (N,) discounts mixed samples."""
        accumulator = self._accumulator or BatchAccumulator(options, BoundedSink(self.previous_thresholds))
        accumulator.add(preds, target, ids)
        self._accumulator = accumulator
        if weights is not None:
            self._sample_weights[accumulator.sample_count - len(weights)] = weights

    def end_pass(
        self, options: InputOptions, class_names: Sequence[str] | None, *, epoch: int, step: int, origin: PassOrigin
    ) -> AuditResult | None:
        """A collective call. Return the flagged result of the whole history, or None if the pass has no valid row.

        `options` serves a rank without batches.
        """
        accumulator, self._accumulator = self._accumulator or BatchAccumulator(options), None
        sample_weights, self._sample_weights = self._sample_weights, {}
        try:
            reduced = reduce_pass(accumulator, self.communicator, skip_invalid_rows=True)
        except EmptyInputError:
            return None
        if error := reduced.invalid_row_error:
            self.warn_once("invalid rows", f"skipped the invalid rows of a {self.split} pass. {error}")
        if not reduced.statistics.label_counts.any():
            self.warn_once(
                f"{self.split} pass", f"a {self.split} pass had no valid row; earlier results are unchanged."
            )
            return None
        weighted_parts = self.communicator.all_gather(lambda: _collect_weights(reduced, sample_weights))

        def finalize(pass_result: PassResult) -> AuditResult:
            update = self.history.add_pass(
                pass_result,
                class_names,
                split=self.split,
                epoch=epoch,
                step=step,
                origin=origin,
                sampling=_describe_sampling(reduced, pass_result.rows.ids, weighted_parts),
                training_history=self.training_history,
            )
            return self._flag_rows(update)

        result = scan_pass(reduced, self.flag_policy.rule, finalize, accumulator.release_rows)
        self.previous_thresholds = result.with_latest_joint().thresholds
        return result

    def restore_result(self, class_names: Sequence[str] | None) -> AuditResult | None:
        """The flagged result of a history that was loaded from a checkpoint, without a new pass."""
        update = self.history.get_result(class_names, self.split)
        return None if update is None else self._flag_rows(update)

    def _flag_rows(self, update: HistoryUpdate) -> AuditResult:
        result, rule_flags, id_problem = update
        if id_problem:
            self.warn_once(f"{self.split} ids", f"withheld the {self.split} estimate ({id_problem}).")
            result = result.withhold_estimate(id_problem)
        reviewed = None if self.find_reviewed_rows is None else self.find_reviewed_rows(result)
        return self.flag_policy.apply(result, rule_flags, reviewed)


def _collect_weights(reduced: ReducedPass, weights: dict[int, Tensor]) -> tuple[np.ndarray, Tensor] | None:
    """The ids and weights of this rank's weighted samples, without duplicates."""
    if not weights:
        return None
    samples = torch.cat([torch.arange(start, start + len(each), device="cpu") for start, each in weights.items()])
    is_kept = slice(None) if reduced.is_duplicate is None else ~reduced.is_duplicate[samples]
    return np.asarray(reduced.ids)[samples[is_kept].numpy()], torch.cat([*weights.values()]).cpu()[is_kept]


def _describe_sampling(
    reduced: ReducedPass, row_ids: np.ndarray, weighted_parts: Sequence[tuple[np.ndarray, Tensor] | None]
) -> PassSampling:
    row_weights = None
    if parts := [part for part in weighted_parts if part is not None]:
        indices = find_rows(concatenate_ids([ids for ids, _ in parts]), None, row_ids, None)
        weights = torch.cat([*(weights for _, weights in parts), torch.ones(1, device="cpu")])  # 1 at index -1
        row_weights = weights[torch.from_numpy(indices)]
    early_ids = np.asarray(reduced.ids[: min(_EARLY_SAMPLE_COUNT, len(reduced.ids) // 4)])
    return PassSampling(reduced.draw_counts, early_ids, row_weights)


def validate_configuration(
    preds: Tensor,
    target: Tensor,
    ids: TensorLike,
    options: InputOptions,
    class_names: Sequence[str] | None,
    *,
    allow_soft_labels: bool,
) -> TaskAdapter:
    """Return the adapter of a split's first batch. Raise `InputError` if the batch shows a wrong configuration."""
    accumulator = BatchAccumulator(options)
    adapter = accumulator.infer_batch_format(preds, target)
    check_class_names(class_names, adapter)
    if adapter.is_sigmoid and not allow_soft_labels and len(values := target.unique()) > _MAX_SMOOTHED_VALUE_COUNT:
        raise AmbiguousInputError(
            f"The targets take {len(values):,} values from {float(values[0]):.4g} to {float(values[-1]):.4g}, as in ",
            *("regression; only classes can be audited. To round soft labels, pass ", Argument("task", adapter.name)),
            ".",
            parameter="task",
        )
    error, valid_count = accumulator.validate_first_batch(preds, target, validate_scores=False)
    if error and error.invalid_count > max(1, valid_count):  # a minority of invalid labels is a data problem
        raise error
    convert_ids(ids, len(target))
    return adapter
