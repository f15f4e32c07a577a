"""Publishes each pass's report to the Trainer's metrics, its loggers and the output directory."""

import os
import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from cj_lightning.callbacks.error_policy import ErrorPolicy
from cj_lightning.callbacks.lightning_types import Trainer
from cj_lightning.callbacks.logging.loggers import log_report
from cj_lightning.report import NoiseReport
from cj_lightning.reporting import export
from cj_lightning.reporting.review.previews import PreviewFunction, fetch_previews
from cj_lightning.utilities.filesystem import join

_ROOT_NAME = "label_noise"
# Finite values for ModelCheckpoint and EarlyStopping: a missing estimate ranks worst.
_FALLBACK_SCALARS = {"noise_rate": 1.0, "off_diagonal_share": 1.0, "flagged": 0.0, "informative": 0.0}


def get_default_directory(trainer: Trainer) -> str:
    """Return `label_noise` in the log directory. Hosted loggers have none, so their run id separates runs."""
    for logger in trainer.loggers:
        if logger.log_dir:
            return join(logger.log_dir, _ROOT_NAME)
    directory = join(trainer.default_root_dir, _ROOT_NAME)
    run_id = re.sub(r"[^\w-]", "_", str(trainer.logger.version or "")) if trainer.logger else ""
    return join(directory, run_id) if run_id else directory


def is_dry_run(trainer: Trainer) -> bool:
    """Lightning writes no logs or checkpoints under `fast_dev_run`, and nor does the monitor."""
    return bool(getattr(trainer, "fast_dev_run", False))


def _get_scalars(report: NoiseReport) -> dict[str, float]:
    scalars = {
        "off_diagonal_share": report.with_latest_joint().off_diagonal_share,
        "flagged": float(report.num_flagged),
        "informative": float(report.informative),
    }
    return scalars | ({"noise_rate": report.noise_rate} if report.informative else {})


class _PublishedReport(NamedTuple):
    report: NoiseReport
    dataset: Any  # None if ids are not its indices
    step: int


@dataclass
class ReportPublisher:
    """Lives for one stage. Only rank 0 writes and logs, and a failed output only warns."""

    trainer: Trainer
    stage: str
    monitor_name: str | None
    output_directory: str
    preview: PreviewFunction | None
    share_samples: bool
    error_policy: ErrorPolicy
    _latest: dict[str, _PublishedReport] = field(default_factory=dict)

    def _get_prefix(self, split: str) -> str:
        return "/".join(filter(None, (_ROOT_NAME, self.monitor_name, split)))

    def _find_tokenizer(self) -> Any:
        sources = (self.trainer.lightning_module, getattr(self.trainer, "datamodule", None))
        return next(filter(None, (getattr(source, "tokenizer", None) for source in sources)), None)

    def update_callback_metrics(self, split: str, report: NoiseReport | None) -> None:
        for name, value in (_FALLBACK_SCALARS | (_get_scalars(report) if report else {})).items():
            key = f"{self._get_prefix(split)}/{name}"
            self.trainer.callback_metrics[key] = torch.tensor(value, dtype=torch.float32, device="cpu")

    def publish_report(self, split: str, report: NoiseReport, dataset: object, step: int) -> None:
        if not self.trainer.is_global_zero or is_dry_run(self.trainer):
            return
        directory, is_first_pass = join(self.output_directory, split), split not in self._latest
        self._latest[split] = _PublishedReport(report, dataset, step)
        with self.error_policy.warn_on_output_error(f"writing to {self.output_directory}"):
            if is_first_pass:
                export.archive_other_outputs(report, directory)
            export.write_issues(report, directory)
            export.write_matrix(report, directory, self.stage)
        scalars = {f"{self._get_prefix(split)}/{name}": value for name, value in _get_scalars(report).items()}
        for logger in self.trainer.loggers:
            with self.error_policy.warn_on_output_error(type(logger).__name__):
                logger.log_metrics(scalars, step=step)
        self._log_report(split, final=False)

    def restore_report(self, split: str, report: NoiseReport, dataset: object, step: int) -> None:
        """Have `save_reports` write a checkpoint's report, if this stage had no pass of `split`."""
        if self.trainer.is_global_zero and split not in self._latest:
            self._latest[split] = _PublishedReport(report, dataset, step)
            with self.error_policy.warn_on_output_error(f"writing to {self.output_directory}"):
                export.archive_other_outputs(report, join(self.output_directory, split))

    def _log_report(self, split: str, *, final: bool) -> None:
        report, dataset, step = self._latest[split]
        fetch = partial(fetch_previews, report, dataset=dataset, preview=self.preview, tokenizer=self._find_tokenizer())
        log_report(
            self.trainer.loggers,
            report,
            prefix=self._get_prefix(split),
            step=step,
            previews=None if dataset is None and self.preview is None else fetch,
            share_samples=self.share_samples,
            final=final,
            on_error=self.error_policy.warn_output_failed,
        )

    def save_reports(self) -> str:
        """Write each split's full report, and return a summary with the paths; empty if there is no report."""
        lines = [f"Label noise{f' of {self.monitor_name}' if self.monitor_name else ''}:"] if self._latest else []
        for split, (report, dataset, _) in sorted(self._latest.items()):
            self._log_report(split, final=True)
            lines.append(f"  {split}: {report.headline()}")
            with self.error_policy.warn_on_output_error(f"writing to {self.output_directory}"):
                paths = self._save_report(report, join(self.output_directory, split), dataset)
                for name in ("issues", "review") if report.num_flagged else ():
                    lines.append(f"    {name}: {paths[name].removeprefix(os.getcwd() + os.sep)}")
        return "\n".join(lines)

    def _save_report(self, report: NoiseReport, directory: str, dataset: Any) -> dict[str, str]:
        try:
            return report.save(directory, dataset, self.preview, tokenizer=self._find_tokenizer())
        except Exception as error:
            paths = report.save(directory)  # succeeds if only the previews failed
            self.error_policy.warn_output_failed("previews", error)
            return paths
