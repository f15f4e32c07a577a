"""The Lightning callback: options, hook timing and checkpoint state."""

import os
import re
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from typing import Any, override

import lightning.pytorch as unified
import pytorch_lightning as standalone

from cj_lightning.algorithms.confident_learning.pruning import RuleName
from cj_lightning.callbacks.error_policy import ErrorPolicy
from cj_lightning.callbacks.extraction.ids.recording import install_recording
from cj_lightning.callbacks.extraction.selectors import FieldSelectors, Selector
from cj_lightning.callbacks.lightning_types import LightningModule, Trainer
from cj_lightning.callbacks.logging.publisher import ReportPublisher, get_default_directory, is_dry_run
from cj_lightning.callbacks.result_transfer import ResultTransferFile
from cj_lightning.callbacks.stage_runner import MonitorConfig, StageRunner
from cj_lightning.callbacks.state import MonitorState, ReportsBySplit
from cj_lightning.corrections.corrections import Corrections
from cj_lightning.data.conversion import convert_class_names
from cj_lightning.data.input_format import InputOptions
from cj_lightning.data.tasks import TaskName
from cj_lightning.pipeline.flagging import FlagPolicy
from cj_lightning.report import NoiseReport
from cj_lightning.utilities.distributed import Communicator
from cj_lightning.utilities.exceptions import InputError, InvalidArgumentError
from cj_lightning.utilities.filesystem import join
from cj_lightning.utilities.fork_safety import fork_safe
from cj_lightning.utilities.output_directory import CONCURRENT_PREFIX, claim_directory


class LabelNoiseMonitor(unified.Callback, standalone.Callback):  # type: ignore[misc]
    """Logs the calibrated confident joint after each pass, and flags the samples whose labels are probably wrong.

    It reads the forward passes of `fit`, `validate` and `test`, and needs no change to the model or the dataset.
    Each argument is kept as an attribute of the same name.

    Args:
        name: Separates the files, scalars and state of several monitors, such as one per head.
        dirpath: The output directory, or an fsspec URL. By default `label_noise` in the run's log directory.
        splits: Any of "train", "val" and "test", or one loader of several, such as "val/0".
        logits: A key of the step's output, the name of a submodule, or a function of the step's output.
        target: The labels' key or index in the batch, or a function of the batch.
        ids: The same, for (N,) integer or string ids; or a sequence with an id per sample of the dataset. By default
            a sample's id is its index in the dataset.
        mask: The same, for a mask, of shape (N,) or that of the labels, that is zero where a label does not count.
        class_names: In the order of the logits. By default the `classes` of the dataset, data module or model.
        task: "multiclass", "binary", "multilabel", "token" or "segmentation". By default inferred.
        from_logits: Whether the scores are logits. By default inferred from the loss and the values.
        ignore_index: A label to skip, in addition to -100. By default that of the loss.
        class_dim: 1 for (N, K, ...) or -1 for (N, ..., K) scores. By default inferred from the shapes.
        rule: Flag by this confident learning rule, on the latest pass that counts.
        budget: Flag this many rows, those with the highest error probability.
        min_probability: Flag only rows with at least this error probability.
        corrections: Review decisions, or their files. They recalibrate the reports, and are not flagged again.
        preview: Converts a dataset item (an id, if `ids` is given) to an image, a text or a list of tokens.
        share_samples: Whether to send previews of samples to hosted loggers too.
        verbose: Whether to print a summary when a stage ends.

    Raises:
        InputError: If an argument is invalid. The Trainer raises it if a split's first batch is unreadable or
            ambiguous. Any later failure gives a `LabelNoiseWarning` instead.

    Example:
        >>> import tempfile, torch
        >>> from lightning.pytorch import LightningModule, Trainer
        >>> from torch.utils.data import DataLoader, TensorDataset
        >>> class Model(LightningModule):
        ...     def validation_step(self, batch, batch_idx):
        ...         return {"logits": batch[0]}
        >>> labels = torch.arange(300) % 3
        >>> logits = 5 * torch.eye(3)[labels]
        >>> labels[7] = 0  # its true class is 1
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     monitor = LabelNoiseMonitor(dirpath=directory, verbose=False)
        ...     trainer = Trainer(callbacks=[monitor], devices=1, logger=False, enable_progress_bar=False)
        ...     _ = trainer.validate(Model(), DataLoader(TensorDataset(logits, labels), 64), verbose=False)
        >>> monitor.reports["val"].issues["id"].tolist()
        [7]
    """

    def __init__(
        self,
        *,
        name: str | None = None,
        dirpath: str | os.PathLike[str] | None = None,
        splits: Sequence[str] = ("train", "val", "test"),
        logits: Selector | None = None,
        target: Selector | None = None,
        ids: Selector | Collection[Any] | None = None,
        mask: Selector | None = None,
        class_names: Sequence[str] | None = None,
        task: TaskName | None = None,
        from_logits: bool | None = None,
        ignore_index: int | None = None,
        class_dim: int | None = None,
        rule: RuleName | None = None,
        budget: int | None = None,
        min_probability: float | None = None,
        corrections: str | os.PathLike[str] | list[str] | Corrections | None = None,
        preview: Callable[[Any], Any] | None = None,
        share_samples: bool = False,
        verbose: bool = True,
    ) -> None:
        self.name, self.splits = name, [splits] if isinstance(splits, str) else list(splits)
        self.logits, self.target, self.ids, self.mask = logits, target, ids, mask
        self.task, self.from_logits, self.ignore_index, self.class_dim = task, from_logits, ignore_index, class_dim
        self.rule, self.budget, self.min_probability = rule, budget, min_probability
        self.preview, self.share_samples, self.verbose = preview, share_samples, verbose
        self.class_names = convert_class_names(class_names)
        if corrections is not None and not isinstance(corrections, Corrections):
            corrections = Corrections.load(corrections, self.class_names)
        self.corrections = corrections
        self._dirpath = None if dirpath is None else os.fspath(dirpath)
        self._state, self._transfer_file = MonitorState(), ResultTransferFile()
        self._runner: StageRunner | None = None
        self._create_config()  # validates the options

    def _create_config(self) -> MonitorConfig:
        if self.name is not None and not re.fullmatch(r"\w[\w-]*", self.name):
            raise InvalidArgumentError("name", "a directory name of letters, digits, '_' and '-'", self.name)
        if not self.splits or not all(re.fullmatch(r"train|(val|test)(/\d+)?", split) for split in self.splits):
            raise InvalidArgumentError("splits", "among 'train', 'val', 'test' and such as 'val/1'", self.splits)
        id_selector = self.ids if isinstance(self.ids, int | str) or callable(self.ids) else None
        return MonitorConfig(
            self.splits,
            FieldSelectors(self.logits, self.target, id_selector, self.mask),
            InputOptions(self.task, self.from_logits, self.ignore_index, self.class_dim),
            self.class_names,
            FlagPolicy.from_options(self.rule, self.budget, self.min_probability),
            self.corrections,
            self.ids if id_selector is None else None,
        )

    def _get_state(self) -> MonitorState:
        """Return the latest state. In a launching process, `_state` caches what the workers wrote."""
        if self._runner is None and (state := self._transfer_file.read_if_changed()):
            self._state = MonitorState.from_state(state)
        return self._state

    def _get_runner(self) -> StageRunner:
        assert self._runner is not None, "setup() precedes the other hooks"
        return self._runner

    @property
    def reports(self) -> dict[str, NoiseReport]:
        """The latest report of each split: "train", "val", "test", and "val/1" for a second loader.

        Later passes and runs do not change the returned dictionary.
        """
        return ReportsBySplit(self._get_state().reports)

    @property
    def dirpath(self) -> str | None:
        """The output directory, with a subdirectory per split. Until a run starts, the `dirpath` argument."""
        return self._get_state().output_directory or self._dirpath

    @override
    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_state": self._get_state().get_transfer_state(), "_runner": None}

    @fork_safe
    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, _state=MonitorState.from_state(attributes["_state"]))

    @property
    @override
    def state_key(self) -> str:
        return "LabelNoiseMonitor" if self.name is None else f"LabelNoiseMonitor[{self.name}]"

    @override
    @fork_safe
    def state_dict(self) -> dict[str, Any]:
        """Return each split's history as tensors and plain values, which a weights-only load accepts."""
        return self._get_state().get_checkpoint_state()

    @override
    @fork_safe
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the histories. When `validate` or `test` loads a checkpoint, existing histories are kept."""
        state, histories = self._get_state(), MonitorState.from_state(state_dict).histories
        is_evaluating = self._runner is not None and self._runner.stage != "fit"
        state.histories = histories | state.histories if is_evaluating else histories
        if not is_evaluating:
            state.reports.clear()

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # Load the state before Lightning deep-copies it, which is not fork safe.
        self.load_state_dict(checkpoint["callbacks"].pop(self.state_key, None) or MonitorState().get_checkpoint_state())

    @override
    @fork_safe
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._runner, stage = None, getattr(stage, "value", stage)
        if stage == "predict":
            return
        communicator = Communicator.from_process_group() if trainer.world_size > 1 else Communicator()
        if communicator.world_size != trainer.world_size:
            raise InputError(
                f"LabelNoiseMonitor needs torch.distributed, which {type(trainer.strategy).__name__} lacks."
            )
        config, state = self._create_config(), self._get_state()
        if stage == "fit":
            state.ignore_index = None
        resources = ExitStack()
        directory = communicator.gather_reduce_broadcast(list, lambda _: self._claim_directory(trainer, resources))
        state.output_directory = directory
        error_policy = ErrorPolicy(trainer, config.splits, state.reports)
        publisher = ReportPublisher(
            trainer, stage, self.name, directory, self.preview, self.share_samples, error_policy
        )
        self._runner = StageRunner(trainer, stage, config, state, communicator, error_policy, publisher, resources)
        install_recording(trainer, config.splits, resources)

    def _claim_directory(self, trainer: Trainer, resources: ExitStack) -> str:
        root, previous = self._dirpath or get_default_directory(trainer), self._state.output_directory or ""
        directory = root if self.name is None else join(root, self.name)
        if previous.startswith(join(directory, CONCURRENT_PREFIX)):  # keeps all stages of this monitor together
            directory = previous
        return directory if is_dry_run(trainer) else resources.enter_context(claim_directory(directory))

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        previous_model, self._state.fitted_model = self._state.fitted_model, weakref.ref(pl_module)
        is_other_model = previous_model is not None and previous_model() is not pl_module
        if (is_other_model or trainer.global_step == trainer.current_epoch == 0) and not trainer.ckpt_path:
            self._state.histories.clear()
            self._state.reports.clear()

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._get_runner().start_train_pass()

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        self._get_runner().start_step("train", batch, batch_idx, 0)

    @override
    def on_train_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: object,
        batch: object,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        runner = self._get_runner()
        runner.finish_step(batch, batch_idx, outputs)
        # End the pass now, as a checkpoint of this step or of the following validation precedes on_train_epoch_end.
        if trainer.training and (trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches):
            runner.end_train_pass(is_epoch_end=False)

    on_validation_batch_end = on_test_batch_end = on_train_batch_end

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._get_runner().end_train_pass(is_epoch_end=True)
        if _allows_empty_ranks(trainer):
            self._get_runner().end_passes("val", is_epoch_end=True)

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._get_runner().stage == "validate" and trainer.global_step == 0 and not trainer.ckpt_path:
            self._state.reset_histories("val")  # this may be another model than that of the earlier passes
        self._get_runner().discard_passes("val")

    @override
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._get_runner().start_step("val", batch, batch_idx, dataloader_idx)

    @override
    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            self._get_runner().discard_passes("val")
        elif not _allows_empty_ranks(trainer):
            self._get_runner().end_passes("val")

    @override
    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._state.reset_histories("test")

    @override
    def on_test_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._get_runner().start_step("test", batch, batch_idx, dataloader_idx)

    @override
    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not _allows_empty_ranks(trainer):
            self._get_runner().end_passes("test")

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._runner is not None and stage != "fit" and _allows_empty_ranks(trainer):
            self._runner.end_passes("test" if stage == "test" else "val")
        self._end_stage(trainer)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._end_stage(trainer)

    @fork_safe
    def _end_stage(self, trainer: Trainer) -> None:
        runner, self._runner = self._runner, None
        if runner is None:
            return
        runner.cancel_step()
        with runner.resources:
            if runner.stage == "fit" and trainer.ckpt_path:
                runner.restore_reports()
            if (summary := runner.publisher.save_reports()) and self.verbose:
                print(summary)
        if trainer.local_rank == 0:
            with runner.error_policy.warn_on_output_error("returning results to the launching process"):
                self._transfer_file.write_from_worker(self._state.get_transfer_state)


def _allows_empty_ranks(trainer: Trainer) -> bool:
    """A rank with an empty loader runs no evaluation hook, so the pass must end in a hook that all ranks run."""
    sources = (trainer.lightning_module, getattr(trainer, "datamodule", None))
    is_allowed = any(getattr(each, "allow_zero_length_dataloader_with_multiple_devices", False) for each in sources)
    return is_allowed and trainer.world_size > 1
