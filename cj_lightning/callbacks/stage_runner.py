"""Runs the monitor for one call of fit, validate or test, and ends each pass on all ranks.

A `loop` is "train", "val" or "test". A `split` is a loop's first loader, or another such as "val/1".
"""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch.utils.data import DataLoader

from cj_lightning.callbacks.dataset_checks import DatasetSummary, find_item_problem, find_shard_problem, probe_items
from cj_lightning.callbacks.dataset_linker import DatasetLinker
from cj_lightning.callbacks.error_policy import ErrorPolicy, SplitDiagnostics, SplitStatus
from cj_lightning.callbacks.extraction.batch_extractor import BatchExtractor
from cj_lightning.callbacks.extraction.selectors import FieldSelectors
from cj_lightning.callbacks.lightning_types import Trainer
from cj_lightning.callbacks.logging.publisher import ReportPublisher
from cj_lightning.callbacks.split_collector import SplitCollector
from cj_lightning.callbacks.state import MonitorState
from cj_lightning.corrections.corrections import Corrections
from cj_lightning.data.dataset_snapshot import DatasetVersion
from cj_lightning.data.dataset_views import find_class_names
from cj_lightning.data.input_format import InputOptions
from cj_lightning.data.sample_catalog import IdSource
from cj_lightning.pipeline.continuity import PassOrigin
from cj_lightning.pipeline.flagging import FlagPolicy
from cj_lightning.pipeline.history import SplitHistory
from cj_lightning.pipeline.result import AuditResult
from cj_lightning.pipeline.tracking import SplitTracker
from cj_lightning.report import NoiseReport
from cj_lightning.utilities.compatibility import get_batch_loaders, get_batch_observations, get_logger_step
from cj_lightning.utilities.distributed import Communicator
from cj_lightning.utilities.fork_safety import fork_safe


class MonitorConfig(NamedTuple):
    splits: list[str]
    selectors: FieldSelectors
    input_options: InputOptions
    class_names: list[str] | None
    flag_policy: FlagPolicy
    corrections: Corrections | None
    id_sequence: IdSource | None  # replaces the recorded indices in reports


@dataclass
class StageRunner:
    trainer: Trainer
    stage: str
    config: MonitorConfig
    state: MonitorState
    communicator: Communicator
    error_policy: ErrorPolicy
    publisher: ReportPublisher
    resources: ExitStack  # closed when the stage ends
    has_open_train_pass: bool = True  # a resumed epoch starts without `start_train_pass`
    _collectors: dict[str, SplitCollector] = field(default_factory=dict)
    _linker: DatasetLinker = field(default_factory=DatasetLinker)
    _heads: set[str] = field(default_factory=set)  # the modules whose output a split's step scored
    _active_collector: SplitCollector | None = None  # during a step

    @fork_safe
    def start_step(self, loop: str, batch: object, batch_index: int, loader_index: int) -> None:
        self.cancel_step()
        if loop not in self.config.splits and f"{loop}/{loader_index}" not in self.config.splits:
            return
        if batch is None and get_batch_observations(self.trainer):  # the collate function dropped every sample
            return
        split = f"{loop}/{loader_index}" if loader_index else loop
        collector = self._collectors.get(split)
        if collector is None or collector.current_pass is None:
            collector = self._start_pass(split, get_batch_loaders(self.trainer, loader_index))
        self._active_collector = collector
        collector.start_step(batch, batch_index)

    @fork_safe
    def finish_step(self, batch: object, batch_index: int, outputs: object) -> None:
        collector, self._active_collector = self._active_collector, None
        if collector is not None:
            collector.finish_step(batch, batch_index, outputs)
            if (ignore_index := collector.extractor.options.ignore_index) is not None:
                self.state.ignore_index = ignore_index

    def cancel_step(self) -> None:
        """Remove the hooks of a step that raised or was skipped."""
        if self._active_collector is not None:
            self._active_collector.extractor.cancel_step()
            self._active_collector = None

    def _start_pass(self, split: str, loaders: list[object]) -> SplitCollector:
        config, trainer, loader = self.config, self.trainer, loaders[0] if len(loaders) == 1 else None
        if config.id_sequence is not None:
            self._linker.assign_ids(split, _get_dataset(loader), config.id_sequence)
        if split not in self._collectors:
            class_names = self._find_class_names(_get_dataset(loader))
            extractor = BatchExtractor(
                trainer.lightning_module,
                split.partition("/")[0],
                config.selectors,
                config.input_options,
                class_names,
                self._heads,
            )
            self._collectors[split] = SplitCollector(
                split, extractor, config.input_options, config.class_names, config.flag_policy.rule, self.error_policy
            )
        collector = self._collectors[split]
        if collector.extractor.options.ignore_index is None:
            collector.extractor.options = replace(collector.extractor.options, ignore_index=self.state.ignore_index)
        is_discarded = trainer.sanity_checking or _is_tensor_parallel_replica(trainer)
        collector.start_pass(loaders, None if is_discarded else self._create_tracker(split))
        return collector

    def _create_tracker(self, split: str) -> SplitTracker:
        corrections, previous_report = self.config.corrections, self.state.reports.get(split)
        return SplitTracker(
            split,
            self.state.histories.setdefault(split, SplitHistory(in_sample=split == "train")),
            self.config.flag_policy,
            self.communicator,
            self.error_policy.warn_once,
            find_reviewed_rows=(lambda result: self._linker.find_reviewed_rows(self._link(split, result), corrections))
            if corrections
            else None,
            previous_thresholds=None if previous_report is None else previous_report.with_latest_joint().thresholds,
            training_history=None if split == "train" else self.state.histories.get("train"),
        )

    def discard_passes(self, loop: str) -> None:
        for split in self._get_open_splits(loop):
            self._collectors[split].current_pass = None

    def _get_open_splits(self, loop: str) -> list[str]:
        return [split for split, each in self._collectors.items() if split.startswith(loop) and each.current_pass]

    def start_train_pass(self) -> None:
        self.discard_passes("train")
        self.has_open_train_pass = True

    def end_train_pass(self, *, is_epoch_end: bool) -> None:
        """End the pass once per epoch on every rank, whichever hook is first."""
        if self.has_open_train_pass:
            self.has_open_train_pass = False
            self.end_passes("train", is_epoch_end=is_epoch_end)

    @fork_safe
    def end_passes(self, loop: str, *, is_epoch_end: bool = False) -> None:
        """A collective: every rank must call this, even if it read no batch."""
        self.cancel_step()
        step = get_logger_step(self.trainer, is_epoch_end=is_epoch_end)
        for split in sorted(set().union(*self.communicator.all_gather(lambda: self._get_open_splits(loop)))):
            collector, report = self._collectors.get(split), None
            with self.error_policy.skip_pass_on_error(split), self.communicator.share_errors():
                report = self._end_pass(split, collector)
            if report is not None:
                self.state.reports[split] = report
                self._skip_preview_label_check(collector)
                is_located = report.catalog is not None and self.publisher.preview is None  # else it receives the id
                dataset = self._get_split_dataset(split) if self.config.selectors.ids is None or is_located else None
                self.publisher.publish_report(split, report, dataset, step)
            self.publisher.update_callback_metrics(split, report)
        self.discard_passes(loop)

    def _skip_preview_label_check(self, collector: SplitCollector | None) -> None:
        """Default previews compare each label with the item's default label, which the monitor may not have read."""
        selectors, is_derived = self.config.selectors, collector and collector.extractor.has_derived_labels
        if selectors.ids is None and (selectors.target is not None or is_derived) and self.publisher.preview is None:
            self.publisher.preview = _return_item

    @fork_safe
    def restore_reports(self) -> None:
        """Rebuild each report of a resumed fit that has had no pass since, as when no epoch was left."""
        step = get_logger_step(self.trainer, is_epoch_end=True)
        for split in sorted(self.state.histories.keys() - self.state.reports.keys()):
            with self.error_policy.warn_on_output_error(f"restoring the {split} report"):
                dataset = self._get_split_dataset(split)
                if (result := self._create_tracker(split).restore_result(self._find_class_names(dataset))) is not None:
                    report = self.state.reports[split] = NoiseReport.from_result(self._link(split, result))
                    self.publisher.restore_report(
                        split, report, dataset if self.config.selectors.ids is None else None, step
                    )

    def _find_class_names(self, dataset: object) -> list[str] | None:
        sources = (dataset, getattr(self.trainer, "datamodule", None), self.trainer.lightning_module)
        return self.config.class_names or next(filter(None, map(find_class_names, sources)), None)

    def _end_pass(self, split: str, collector: SplitCollector | None) -> NoiseReport | None:
        all_ranks = self.communicator.all_gather(collector.get_diagnostics if collector else SplitDiagnostics)
        record = collector.extractor.id_reader.record if collector and not collector.extractor.has_node_ids else None
        version = record.dataset_version if record else None
        summaries = self.communicator.all_gather(lambda: self._summarize_dataset(split, version))
        if problem := find_shard_problem(summaries):
            all_ranks.append(SplitDiagnostics(SplitStatus.DISABLED, problem))
        if not self.error_policy.accept_pass(
            split, collector.diagnostics if collector else SplitDiagnostics(), all_ranks
        ):
            return None
        current_pass = collector and collector.current_pass
        tracker = (current_pass and current_pass.tracker) or self._create_tracker(split)
        result = tracker.end_pass(
            self.config.input_options,
            collector.extractor.class_names if collector else self.config.class_names,
            epoch=self.trainer.current_epoch,
            step=self.trainer.global_step,
            origin=PassOrigin(
                self.stage == "fit", self.config.selectors.ids is not None, version, find_item_problem(summaries)
            ),
        )
        return None if result is None else NoiseReport.from_result(self._linker.rename_ids(self._link(split, result)))

    def _summarize_dataset(self, split: str, version: DatasetVersion | None) -> DatasetSummary:
        if version is None or self.config.selectors.ids is not None:
            return DatasetSummary()
        summary = DatasetSummary()
        if self.stage != "fit" or _is_training_over(self.trainer):
            summary = probe_items(self._get_split_dataset(split), self.config.selectors.target)
        return summary._replace(content=version.content)

    def _get_split_dataset(self, split: str) -> object:
        if split not in self._collectors:  # restored from a checkpoint
            loaders = {"train": self.trainer.train_dataloader, "val": self.trainer.val_dataloaders}
            return _get_dataset(loaders.get(split))
        extractor = self._collectors[split].extractor
        return None if extractor.has_node_ids else _get_dataset(extractor.id_reader.loader)

    def _link(self, split: str, result: AuditResult) -> AuditResult:
        """Add the paths, texts and fingerprints of this rank's dataset."""
        with self.error_policy.warn_on_output_error("reading the paths and fingerprints of the samples"):
            return self._linker.link(result, self._get_split_dataset(split), self.config.selectors)
        return result


def _return_item(item: object) -> object:
    return item


def _get_dataset(loader: object) -> object:
    return loader.dataset if isinstance(loader, DataLoader) else None


def _is_training_over(trainer: Trainer) -> bool:
    is_epoch_over = trainer.is_last_batch or trainer.fit_loop.batch_idx + 1 >= trainer.num_training_batches
    is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    return (is_epoch_over and is_last_epoch) or trainer.global_step == trainer.max_steps or trainer.should_stop


def _is_tensor_parallel_replica(trainer: Trainer) -> bool:
    """Tensor-parallel ranks receive the same samples, and only the first counts them."""
    mesh = getattr(trainer.strategy, "device_mesh", None)
    if mesh is None or "tensor_parallel" not in (getattr(mesh, "mesh_dim_names", None) or ()):
        return False
    return mesh.get_local_rank("tensor_parallel") > 0
