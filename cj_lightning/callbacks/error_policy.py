"""The monitor's response to every failure: raise, skip the batch, skip the pass, disable the split, or warn."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto

from cj_lightning.callbacks.extraction.errors import EmptyStepError, LabelMismatchError
from cj_lightning.callbacks.lightning_types import Trainer
from cj_lightning.utilities.exceptions import AmbiguousInputError, InputError, InvalidArgumentError, warn

_MAX_INITIAL_EMPTY_STEPS = 8


class SplitStatus(Enum):
    UNVALIDATED = auto()  # no batch has been read, so an error indicates a wrong configuration
    COLLECTING = auto()
    PASS_SKIPPED = auto()  # until the next pass
    DISABLED = auto()  # until the stage ends


@dataclass
class SplitDiagnostics:
    """One rank's status of a split, and the failures of its current pass."""

    status: SplitStatus = SplitStatus.UNVALIDATED
    reason: str = ""  # for PASS_SKIPPED and DISABLED
    empty_step_count: int = 0
    skipped_batch_reasons: list[str] = field(default_factory=list)
    has_replaced_labels: bool = False

    @property
    def is_active(self) -> bool:
        return self.status in (SplitStatus.UNVALIDATED, SplitStatus.COLLECTING)

    def start_pass(self) -> None:
        self.skipped_batch_reasons, self.has_replaced_labels = [], False
        if self.status is SplitStatus.PASS_SKIPPED:
            self.status = SplitStatus.COLLECTING


def describe_error(error: Exception) -> str:
    """Only an `InputError` is attributed to the input."""
    if isinstance(error, InputError):
        return str(error)
    return f"{'' if isinstance(error, OSError) else 'Unexpected '}{type(error).__name__}: {error}"


@dataclass
class ErrorPolicy:
    """Lives for one stage. Rank 0 issues one `LabelNoiseWarning` for each kind of failure."""

    trainer: Trainer
    monitored_splits: Sequence[str]
    reported_splits: Collection[str]  # a live view
    _warned_keys: set[str] = field(default_factory=set)

    def warn_once(self, key: str, message: str) -> None:
        if key not in self._warned_keys and self.trainer.is_global_zero:
            self._warned_keys.add(key)
            warn(f"LabelNoiseMonitor: {message}")

    def handle_step_error(self, split: str, diagnostics: SplitDiagnostics, error: Exception) -> None:
        """Update `diagnostics`, or raise `error` if it occurred on the first batch of a required split."""
        is_first_batch = diagnostics.status is SplitStatus.UNVALIDATED
        if isinstance(error, EmptyStepError) and split == "train":
            diagnostics.empty_step_count += 1
            if not is_first_batch or diagnostics.empty_step_count <= _MAX_INITIAL_EMPTY_STEPS:
                return
        if is_first_batch and not self._is_split_optional(split, error):
            if isinstance(error, (AmbiguousInputError, LabelMismatchError)):
                error.args += (self._advise_exclusion(split),)
            error.add_note(f"Raised while LabelNoiseMonitor read the first batch of the {split} split.")
            raise error
        if is_first_batch or isinstance(error, LabelMismatchError):
            self._disable_split(split, diagnostics, describe_error(error))
        elif isinstance(error, InputError):
            diagnostics.skipped_batch_reasons.append(describe_error(error))
        else:
            diagnostics.status, diagnostics.reason = SplitStatus.PASS_SKIPPED, describe_error(error)

    def _is_split_optional(self, split: str, error: Exception) -> bool:
        """Training steps are often irregular, test data often has no labels, and one rank must not raise alone."""
        if self.trainer.world_size > 1 and not isinstance(error, InvalidArgumentError):
            return True
        if split == "train":
            is_val_monitored = any(name.startswith("val") for name in self.monitored_splits)
            return (is_val_monitored and self.trainer.enable_validation) or isinstance(error, LabelMismatchError)
        return split.startswith("test") and bool(self.reported_splits)

    def _advise_exclusion(self, split: str) -> str:
        loop, _, index = split.partition("/")
        splits = [name for name in self.monitored_splits if name not in (loop, f"{loop}/{index or 0}")]
        splits += [f"{loop}/{each}" for each in range(int(index or 0)) if loop in self.monitored_splits]
        return f" To leave this split out, pass LabelNoiseMonitor(splits={splits})." if splits else ""

    def _disable_split(self, split: str, diagnostics: SplitDiagnostics, reason: str) -> None:
        diagnostics.status, diagnostics.reason = SplitStatus.DISABLED, reason
        self.warn_once(f"{split} disabled", f"skipping the {split} split. {reason}")

    def accept_pass(self, split: str, diagnostics: SplitDiagnostics, all_ranks: list[SplitDiagnostics]) -> bool:
        """Whether the pass is usable on all ranks. A split that one rank disabled is disabled in `diagnostics` too."""
        reasons = {each.status: each.reason for each in reversed(all_ranks)}
        if SplitStatus.DISABLED in reasons:
            self._disable_split(split, diagnostics, reasons[SplitStatus.DISABLED])
        elif any(each.has_replaced_labels for each in all_ranks):
            self.warn_once(
                "replaced labels",
                "skipping the train passes whose steps replace or move the labels, or mix them in a way that cannot "
                "be traced (distillation, warped masks, mixup in a compiled step or in the dataset): their predictions "
                "do not estimate each sample's label. For mixup, compile the network instead of the LightningModule, "
                "and mix each batch with itself in the step or in collate_fn. Otherwise use the val report.",
            )
        elif SplitStatus.PASS_SKIPPED in reasons:
            self.warn_pass_skipped(split, reasons[SplitStatus.PASS_SKIPPED])
        else:
            if skipped := [reason for each in all_ranks for reason in each.skipped_batch_reasons]:
                self.warn_once(f"{split} batches", f"skipped {len(skipped):,} {split} batches. {skipped[0]}")
            return True
        return False

    def warn_pass_skipped(self, split: str, reason: str) -> None:
        self.warn_once(f"{split} pass", f"skipped a {split} pass; earlier results are unchanged. {reason}")

    @contextmanager
    def skip_pass_on_error(self, split: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.warn_pass_skipped(split, describe_error(error))

    def warn_output_failed(self, output: str, error: Exception) -> None:
        self.warn_once(output, f"{output} failed ({type(error).__name__}: {error}). See monitor.reports for results.")

    @contextmanager
    def warn_on_output_error(self, output: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.warn_output_failed(output, error)
