"""Collects one split's batches on one rank during a stage."""

from dataclasses import dataclass, field

from torch import Tensor

from cj_lightning.algorithms.confident_learning.pruning import PruningRule
from cj_lightning.callbacks.error_policy import ErrorPolicy, SplitDiagnostics, SplitStatus
from cj_lightning.callbacks.extraction.batch_extractor import BatchExtractor, ExtractedBatch
from cj_lightning.callbacks.extraction.mixup_reader import MixupReader
from cj_lightning.callbacks.extraction.replaced_labels import ReplacedLabelDetector, is_inspected_batch
from cj_lightning.data.input_format import InputOptions
from cj_lightning.data.tasks import TaskAdapter
from cj_lightning.pipeline.scan import check_rule
from cj_lightning.pipeline.tracking import SplitTracker, validate_configuration


@dataclass
class CurrentPass:
    loaders: list[object]  # several if each batch combines their batches
    tracker: SplitTracker | None  # None discards the batches, as in the sanity check
    label_detector: ReplacedLabelDetector = field(default_factory=ReplacedLabelDetector)


@dataclass
class SplitCollector:
    split: str
    extractor: BatchExtractor
    user_options: InputOptions  # the extractor's options and class names also include inferred values
    user_class_names: list[str] | None
    rule: PruningRule | None
    error_policy: ErrorPolicy
    diagnostics: SplitDiagnostics = field(default_factory=SplitDiagnostics)
    current_pass: CurrentPass | None = None
    _first_adapter: TaskAdapter | None = None
    _mixup_reader: MixupReader = field(default_factory=MixupReader)
    _lacks_gradient: bool = False  # in the latest inspected step

    def start_pass(self, loaders: list[object], tracker: SplitTracker | None) -> None:
        self.current_pass = CurrentPass(loaders, tracker)
        self.diagnostics.start_pass()
        self.extractor.start_pass()

    def start_step(self, batch: object, batch_index: int) -> None:
        if self.current_pass is not None and self.diagnostics.is_active:
            self._mixup_reader.start_step()
            self.extractor.start_step(
                self.current_pass.loaders,
                batch,
                batch_index,
                record_gradients=self._is_inspected(batch_index) or self._mixup_reader.has_paired_rows,
                observer=self._mixup_reader.observe_operation if self.split == "train" else None,
            )

    def finish_step(self, batch: object, batch_index: int, outputs: object) -> None:
        if self.current_pass is None or not self.diagnostics.is_active:
            return
        try:
            extracted = self.extractor.finish_step(batch, outputs)
            if extracted is not None and len(extracted.target):
                self._add_batch(self.current_pass, extracted, batch_index)
        except Exception as error:
            self.error_policy.handle_step_error(self.split, self.diagnostics, error)
            if not self.diagnostics.is_active:
                self.current_pass.tracker = None  # frees its memory and temporary file

    def _is_inspected(self, batch_index: int) -> bool:
        return self.split == "train" and (is_inspected_batch(batch_index) or self._first_adapter is None)

    def _add_batch(self, current_pass: CurrentPass, batch: ExtractedBatch, batch_index: int) -> None:
        preds, target, ids, *_ = batch
        options = self.extractor.options
        adapter = self._first_adapter or validate_configuration(
            preds, target, ids, options, self.user_class_names, allow_soft_labels=self.user_options.task is not None
        )
        check_rule(self.rule, adapter)
        if current_pass.tracker is not None:
            weights = None
            if self.split == "train":
                preds, target, weights = self._unmix_batch(current_pass.label_detector, batch, batch_index, adapter)
            current_pass.tracker.add_batch(preds, target, ids, options, weights)
        self._first_adapter, self.diagnostics.status = adapter, SplitStatus.COLLECTING

    def _unmix_batch(
        self, detector: ReplacedLabelDetector, batch: ExtractedBatch, batch_index: int, adapter: TaskAdapter
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return each sample's predictions, its label and, if the batch may be mixed, its weight."""
        if unmixed := self._mixup_reader.unmix_batch(batch, self.extractor.id_reader.record, adapter):
            is_replaced = detector.add_batch(batch.preds, batch.target, batch.gradient, adapter, unmixed.is_mixed)
            return unmixed.preds, unmixed.target, unmixed.weights * ~is_replaced
        if self._is_inspected(batch_index):
            detector.add_batch(batch.preds, batch.target, batch.gradient, adapter, None)
            self._lacks_gradient = batch.gradient is None
        if self._lacks_gradient:
            detector.add_predictions(batch.preds, batch.target, adapter)
        return batch.preds, batch.target, None

    def get_diagnostics(self) -> SplitDiagnostics:
        """Return the diagnostics at the end of a pass. This synchronizes with the device."""
        if self.current_pass is None:
            return SplitDiagnostics()  # this rank had no batch
        self.diagnostics.has_replaced_labels = self.current_pass.label_detector.has_replaced_labels()
        if self.diagnostics.is_active and (problem := self.extractor.embedding_detector.describe_problem()):
            self.diagnostics.status, self.diagnostics.reason = SplitStatus.PASS_SKIPPED, problem
        return self.diagnostics
