"""The entry point for any training loop: the monitor's evidence across epochs, without a Trainer."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist

from cj_lightning.algorithms.confident_learning.pruning import RuleName
from cj_lightning.data.conversion import TensorLike, convert_class_names
from cj_lightning.data.input_format import InputOptions
from cj_lightning.data.inputs import convert_inputs
from cj_lightning.data.tasks import TaskName
from cj_lightning.pipeline.continuity import PassOrigin
from cj_lightning.pipeline.flagging import FlagPolicy
from cj_lightning.pipeline.history import SplitHistory
from cj_lightning.pipeline.tracking import SplitTracker, validate_configuration
from cj_lightning.report import NoiseReport
from cj_lightning.utilities.distributed import Communicator
from cj_lightning.utilities.exceptions import EmptyInputError, InvalidArgumentError, warn
from cj_lightning.utilities.fork_safety import fork_safe
from cj_lightning.utilities.validation import check_state_format

_STATE_FORMAT = 1


class LabelNoiseTracker:
    """Averages one split's predictions over epochs, in a plain loop, Fabric or Accelerate, on any number of ranks.

    Args:
        in_sample: whether the model trains on this split. Epochs in which it memorizes the labels then do not count.
        class_names: in the order of the logits.
        split: the split's name in files and corrections; by default "train" if `in_sample`, else "val".
        task, from_logits, ignore_index, class_dim, rule, budget, min_probability: as for `audit`.
        process_group: the ranks that share the split; by default all, if `torch.distributed` is initialized.

    Raises:
        ValueError: an argument is invalid.

    >>> import torch
    >>> labels = torch.arange(300) % 3
    >>> logits = 5 * torch.eye(3)[labels]
    >>> labels[7] = 0  # its true class is 1
    >>> tracker = LabelNoiseTracker(in_sample=False)
    >>> for ids in torch.arange(300).split(64):
    ...     tracker.update(logits[ids], labels[ids], ids)
    >>> tracker.end_epoch()
    >>> tracker.report().issues["id"].tolist()
    [7]
    """

    def __init__(
        self,
        in_sample: bool = True,
        class_names: Sequence[str] | None = None,
        *,
        split: str | None = None,
        task: TaskName | None = None,
        from_logits: bool | None = None,
        ignore_index: int | None = None,
        class_dim: int | None = None,
        rule: RuleName | None = None,
        budget: int | None = None,
        min_probability: float | None = None,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        self.class_names, self.process_group = convert_class_names(class_names), process_group
        self._options = InputOptions(task, from_logits, ignore_index, class_dim)
        policy, name = (
            FlagPolicy.from_options(rule, budget, min_probability),
            split or ("train" if in_sample else "val"),
        )
        self._tracker = SplitTracker(name, SplitHistory(in_sample), policy, Communicator(), _warn)
        self._report: NoiseReport | None = None
        self._epoch = self._step = 0

    @fork_safe
    def update(self, logits: TensorLike, target: TensorLike, ids: TensorLike) -> None:
        """Add this rank's batch, in the shapes that `audit` takes. `ids` (N,) name each sample alike in every epoch.

        Raises:
            ValueError: the shapes or ids are invalid. Invalid rows are left out, with a warning from `end_epoch`.
        """
        if ids is None:
            raise InvalidArgumentError("ids", "each sample's index in its dataset, or another stable id", ids)
        logits, target, self.class_names = convert_inputs(logits, target, self.class_names, self._options.task)
        if not logits.numel():
            return
        if not self._step:
            allow_soft_labels = self._options.task is not None
            validate_configuration(
                logits, target, ids, self._options, self.class_names, allow_soft_labels=allow_soft_labels
            )
        self._tracker.add_batch(logits, target, ids, self._options)
        self._step += 1

    @fork_safe
    def end_epoch(self) -> None:
        """Count the epoch's batches and update the report. Every rank must call this, even without a batch.

        Raises:
            ValueError: the scores are ambiguous, or an id came with different labels. The epoch is then discarded.
        """
        tracker, epoch, self._epoch = self._tracker, self._epoch, self._epoch + 1
        tracker.communicator = Communicator.from_process_group(self.process_group)
        with tracker.communicator.share_errors():
            origin = PassOrigin(is_training=True)
            result = tracker.end_pass(self._options, self.class_names, epoch=epoch, step=self._step, origin=origin)
        self._report = self._report if result is None else NoiseReport.from_result(result)

    def report(self) -> NoiseReport:
        """The report on the epochs so far, with all ranks' rows. Any rank may call this alone.

        Raises:
            ValueError: no epoch has ended.
        """
        if self._report is None:
            raise EmptyInputError("There is no completed epoch. Call update() for each batch, then end_epoch().")
        return self._report

    @fork_safe
    def state_dict(self) -> dict[str, Any]:
        """The completed epochs as tensors and plain values. Save the first rank's; it loads on any number of ranks."""
        history = self._tracker.history.state_dict()
        return {"format": _STATE_FORMAT, "epoch": self._epoch, "step": self._step, "history": history}

    @fork_safe
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from `state_dict()`, on every rank. Raises `ValueError` if its `in_sample` differs."""
        check_state_format("tracker state", state_dict, _STATE_FORMAT)
        history, old = SplitHistory.from_state(state_dict["history"]), self._tracker
        if history.in_sample != old.history.in_sample:
            raise InvalidArgumentError("in_sample", f"{history.in_sample}, as in the state", old.history.in_sample)
        self._tracker = SplitTracker(old.split, history, old.flag_policy, Communicator(), _warn)
        result = self._tracker.restore_result(self.class_names)
        self._report = None if result is None else NoiseReport.from_result(result)
        self._epoch, self._step = state_dict["epoch"], state_dict["step"]


def _warn(key: str, message: str) -> None:
    warn(f"LabelNoiseTracker: {message}")
