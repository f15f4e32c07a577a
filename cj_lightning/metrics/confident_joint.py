"""The confident joint as a torchmetrics Metric."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any, override

import torch
from torch import Tensor
from torchmetrics import Metric
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from cj_lightning.algorithms.confident_learning.pruning import RuleName
from cj_lightning.data.conversion import (
    TensorLike,
    check_class_names,
    convert_class_names,
    convert_labels,
    convert_predictions,
    convert_thresholds,
)
from cj_lightning.data.input_format import MAX_CLASSES, InputOptions, get_ignored_labels
from cj_lightning.data.inputs import convert_inputs
from cj_lightning.data.tasks import TaskAdapter, TaskName, create_adapter
from cj_lightning.pipeline.accumulator import BatchAccumulator
from cj_lightning.pipeline.audit import audit_pass
from cj_lightning.pipeline.flagging import FlagPolicy
from cj_lightning.pipeline.reduction import ReducedPass, reduce_pass, resolve_shared_adapter
from cj_lightning.pipeline.serialization import deserialize_accumulator, serialize_accumulator
from cj_lightning.pipeline.sinks import CountingSink, RowSink
from cj_lightning.report import NoiseReport
from cj_lightning.utilities.compatibility import is_metric_synced, mark_metric_updated, set_forward_cache
from cj_lightning.utilities.distributed import SINGLE_PROCESS, Communicator
from cj_lightning.utilities.exceptions import EmptyInputError, InputError, InvalidArgumentError
from cj_lightning.utilities.fork_safety import fork_safe
lazy from cj_lightning.reporting.plots.joint import plot_joint_tensor

_STATE_KEY = "stream"


class ConfidentJoint(Metric):
    """The (K, K) confident joint: given labels in rows, estimated true labels in columns.

    `update` accumulates each class's probability sum and count and stores the rows; `compute` makes the second,
    thresholded pass. Under `torch.distributed` each rank stores its own rows, and all must call `compute`.

    Args:
        num_classes: K; 2 for one binary score per sample.
        calibrate: scale each row to its number of samples, instead of returning the raw counts.
        ignore_index: a label to skip, besides -100.
        thresholds: (K,) to count in one pass and store no rows; `report` is then unavailable.
        class_names: for labels given as names, the plot and the report. By default a DataFrame's column names.
        task, from_logits, class_dim: override what is otherwise inferred from the input.
        validate_args: check that each row is a probability vector or finite logits.
        kwargs: those of `torchmetrics.Metric`.

    Raises:
        ValueError: an argument is invalid.

    >>> metric = ConfidentJoint(num_classes=2, calibrate=False)
    >>> metric.update([[0.9, 0.1], [0.1, 0.9], [0.2, 0.8]], [0, 0, 1])
    >>> metric.compute()
    tensor([[1, 1],
            [0, 1]])
    """

    is_differentiable = False
    higher_is_better = None
    full_state_update = False

    def __init__(
        self,
        num_classes: int,
        calibrate: bool = True,
        ignore_index: int | None = None,
        *,
        thresholds: TensorLike | None = None,
        class_names: Sequence[str] | None = None,
        task: TaskName | None = None,
        from_logits: bool | None = None,
        class_dim: int | None = None,
        validate_args: bool = True,
        **kwargs: Any,
    ) -> None:
        # The accumulator is not a registered state, so nothing casts it, gathers it or shares it in a compute group.
        super().__init__(**kwargs)
        if self.dist_sync_fn is not None:
            constraint = "None, as the ranks exchange objects through torch.distributed (see process_group)"
            raise InvalidArgumentError("dist_sync_fn", constraint, self.dist_sync_fn)
        self._options = InputOptions(task, from_logits, ignore_index, class_dim, num_classes)
        self.num_classes, self.calibrate, self.validate_args = num_classes, calibrate, validate_args
        adapter = self._declared_adapter
        if not isinstance(num_classes, int) or not 0 < adapter.class_name_count == num_classes <= MAX_CLASSES:
            raise InvalidArgumentError("num_classes", f"an integer between 2 and {MAX_CLASSES:,}", num_classes)
        self.class_names = convert_class_names(class_names)
        check_class_names(self.class_names, adapter)
        self.thresholds = None if thresholds is None else convert_thresholds(thresholds, adapter.code_count)
        self._is_persistent = self._has_input = False
        self._accumulator = self._create_accumulator()

    @fork_safe
    @override
    def update(self, preds: TensorLike, target: TensorLike, ids: TensorLike | None = None) -> None:
        """Add a batch in the shapes that `audit` takes. A sample whose id recurs, on any rank, counts once.

        Raises:
            ValueError: the shapes are wrong, or the first batch has an invalid row. `compute` checks later rows.
        """
        self._has_input = True
        preds, target = self._convert_inputs(preds, target)
        accumulator = self._accumulator
        if accumulator.adapter is None and preds.numel():
            self._check_adapter(accumulator.infer_batch_format(preds, target))
            if error := accumulator.validate_first_batch(preds, target, validate_scores=self.validate_args)[0]:
                raise error
        accumulator.add(preds, target, ids)

    @fork_safe
    @override
    def forward(self, preds: TensorLike, target: TensorLike, ids: TensorLike | None = None) -> Tensor:
        """Add a batch, and return the joint of that batch alone. After an error, nothing has been added."""
        preds, target = self._convert_inputs(preds, target)
        batch = self._create_accumulator()
        if preds.numel():
            adapter = self._accumulator.infer_batch_format(preds, target)
            batch.options = replace(self._options, from_logits=adapter.from_logits, class_dim=adapter.class_dim)
            batch.add(preds, target)
        matrix = self._compute_matrix(batch, self.dist_sync_on_step)
        self.update(preds, target, ids)
        set_forward_cache(self, matrix)
        return matrix

    @fork_safe
    @override
    def compute(self) -> Tensor:
        """The joint of all batches: float64 if calibrated, else int64. Raises `ValueError` for an invalid row."""
        try:
            return self._compute_matrix(self._accumulator, is_metric_synced(self))
        except Exception:
            self.unsync(should_unsync=is_metric_synced(self))  # torchmetrics would refuse the next compute()
            raise

    @fork_safe
    def report(
        self, *, rule: RuleName | None = None, budget: int | None = None, min_probability: float | None = None
    ) -> NoiseReport:
        """The report that `audit` gives with these options, sorted by id. Every rank calls this and gets all rows.

        Raises:
            ValueError: there are no rows, a row is invalid, or the metric has `thresholds`.
        """
        policy = FlagPolicy.from_options(rule, budget, min_probability)
        if self.thresholds is not None:
            raise InputError("With thresholds= the metric keeps no rows to report on. Omit thresholds.")
        with self._reduce(self._accumulator, self.sync_on_compute and self.distributed_available_fn()) as reduced:
            return NoiseReport.from_result(audit_pass(reduced, self.class_names, policy))

    @override
    def plot(self, val: Tensor | None = None, ax: Axes | None = None) -> tuple[Figure, Axes]:
        """Draw `val`, or else `compute()`, as a heatmap on `ax` or on a new figure."""
        return plot_joint_tensor(self.compute() if val is None else val, self.class_names, ax)

    @override
    def reset(self) -> None:
        super().reset()
        self._accumulator, self._has_input = self._create_accumulator(), False

    @property
    @fork_safe
    @override
    def metric_state(self) -> dict[str, Any]:
        """A copy of this rank's sums, counts and rows, which `merge_state` accepts."""
        accumulator = self._accumulator
        if accumulator.adapter is not None and accumulator.adapter.from_logits is None:
            accumulator = self._restore(serialize_accumulator(accumulator))  # flushing would fix the input format
        accumulator.flush()
        return serialize_accumulator(accumulator)

    @fork_safe
    @override
    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Append the rows of a metric with the same classes and thresholds, or of its `metric_state`."""
        if isinstance(incoming_state, ConfidentJoint) and self._has_same_classes(incoming_state):
            incoming_state = serialize_accumulator(incoming_state._accumulator)
        if not isinstance(incoming_state, dict):
            raise InvalidArgumentError(
                "incoming_state", "a metric with the same classes and thresholds", incoming_state
            )
        other = self._restore(incoming_state)
        if other.adapter is not None:
            ignored_labels = get_ignored_labels(other.adapter, self._options)
            if other.adapter.ignored_labels != ignored_labels:
                constraint = f"from a metric with this ignore_index, which skips the labels {ignored_labels}"
                raise InvalidArgumentError("incoming_state", constraint, other.adapter.ignored_labels)
            adapter = resolve_shared_adapter([self._accumulator.get_format(), other.get_format()], self._options)
            self._accumulator.extend(other, adapter)
            self._has_input = True
            mark_metric_updated(self)

    @override
    def persistent(self, mode: bool = False) -> None:
        """Set whether `state_dict` includes this rank's rows."""
        self._is_persistent = mode

    @override
    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self._is_persistent:
            destination[prefix + _STATE_KEY] = self.metric_state

    @fork_safe
    @override
    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if prefix + _STATE_KEY in state_dict:
            self._accumulator = self._restore(state_dict.pop(prefix + _STATE_KEY))
            self._has_input = True
            if self._accumulator.adapter is not None:
                mark_metric_updated(self)
        super()._load_from_state_dict(state_dict, prefix, *args)

    @fork_safe
    @override
    def __getstate__(self) -> dict[str, Any]:
        state = {"_options": asdict(self._options), "_accumulator": serialize_accumulator(self._accumulator)}
        return super().__getstate__() | state

    @fork_safe
    @override
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_options": InputOptions(**state["_options"])})
        self._accumulator = self._restore(state["_accumulator"])

    @property
    def _declared_adapter(self) -> TaskAdapter:
        return create_adapter(self._options.task or "multiclass", self.num_classes)

    def _create_accumulator(self) -> BatchAccumulator:
        sink = RowSink() if self.thresholds is None else CountingSink(self.thresholds)
        return BatchAccumulator(self._options, sink, validate_scores=self.validate_args)

    def _restore(self, state: dict[str, Any]) -> BatchAccumulator:
        return deserialize_accumulator(state, self._create_accumulator())

    def _convert_inputs(self, preds: TensorLike, target: TensorLike) -> tuple[Tensor, Tensor]:
        if isinstance(preds, Tensor) and isinstance(target, Tensor):
            return convert_predictions(preds), convert_labels(target, None)
        preds, target, class_names = convert_inputs(preds, target, self.class_names, self._options.task)
        check_class_names(class_names, self._declared_adapter)
        self.class_names = class_names
        return preds, target

    def _check_adapter(self, adapter: TaskAdapter) -> None:
        if adapter.num_groups != self._declared_adapter.num_groups:
            raise InputError("The targets are not one class per row. Use MultilabelConfidentJoint for multilabel data.")

    def _has_same_classes(self, other: ConfidentJoint) -> bool:
        def describe(metric: ConfidentJoint) -> tuple[object, ...]:
            thresholds = None if metric.thresholds is None else metric.thresholds.tolist()
            return metric.num_classes, metric._declared_adapter.num_groups, thresholds

        return describe(self) == describe(other)

    @contextmanager
    def _reduce(self, accumulator: BatchAccumulator, synchronize: bool) -> Iterator[ReducedPass]:
        if self.update_called and not self._has_input:
            raise InputError(
                "ConfidentJoint has no tensor state that a Running window or a named compute group could share. "
                "Update it directly, and call reset() to start a new window."
            )
        if synchronize and self.distributed_available_fn() and not torch.distributed.is_initialized():
            raise InputError("ConfidentJoint synchronizes only through torch.distributed, which is not initialized.")
        communicator = Communicator.from_process_group(self.process_group) if synchronize else SINGLE_PROCESS
        with communicator.share_errors():
            # If update() spans several epochs, the last prediction of an id is the model's current one.
            reduced = reduce_pass(accumulator, communicator, thresholds=self.thresholds, keep="last")
            self._check_adapter(reduced.adapter)
            yield reduced

    def _compute_matrix(self, accumulator: BatchAccumulator, synchronize: bool) -> Tensor:
        adapter = self._declared_adapter
        try:
            with self._reduce(accumulator, synchronize) as reduced:
                matrix = reduced.count_joint().to_dense(calibrate=self.calibrate)
        except EmptyInputError:
            dtype = torch.float64 if self.calibrate else torch.int64
            matrix = torch.zeros(adapter.code_count, adapter.num_classes, dtype=dtype, device="cpu")
        device = accumulator.device if self.device.type == "cpu" else self.device
        return adapter.split_groups(matrix if device.type == "mps" else matrix.to(device))


class MultilabelConfidentJoint(ConfidentJoint):
    """For each of L labels, the (2, 2) confident joint of absent (0) and present (1), from (N, L) scores and targets.

    Args:
        num_labels: L.
        calibrate, ignore_index, kwargs: as for `ConfidentJoint`; `thresholds` has shape (L, 2).

    >>> metric = MultilabelConfidentJoint(num_labels=3)
    >>> metric([[0.9, 0.1, 0.8], [0.2, 0.7, 0.9]], [[1, 0, 1], [0, 1, 1]]).shape
    torch.Size([3, 2, 2])
    """

    def __init__(self, num_labels: int, calibrate: bool = True, ignore_index: int | None = None, **kwargs: Any) -> None:
        super().__init__(num_labels, calibrate, ignore_index, task="multilabel", **kwargs)
        self.num_labels = num_labels
