"""Send a result's images and tables to TensorBoard, Weights & Biases and MLflow."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pytorch_lightning.loggers as standalone
from lightning.pytorch import loggers as unified
from PIL import Image

from cj_lightning.pipeline.result import AuditResult
from cj_lightning.reporting import markdown
from cj_lightning.reporting.review.previews import SamplePreview
lazy from cj_lightning.reporting.plots import gallery, history, joint, layout

type PreviewFetcher = Callable[[pd.DataFrame], list[SamplePreview]]
type ErrorHandler = Callable[[str, Exception], None]

_SUSPECT_COUNT = 20
_MILESTONE_INTERVAL = 10  # passes
# TensorBoard expands only the first two groups by name, which are Lightning's `epoch` and `hp_metric`.
_OVERVIEW_PREFIX = "0_"
_OVERVIEW_CARDS = (  # each card and its source; a later source replaces an earlier one
    ("confident_joint", "confident_joint"),
    ("confident_joint", "confident_joint_counted"),
    ("gallery", "gallery"),
)


def log_report(
    loggers: Iterable[object],
    result: AuditResult,
    *,
    prefix: str,
    step: int,
    previews: PreviewFetcher | None,
    share_samples: bool,
    final: bool,
    on_error: ErrorHandler,
) -> None:
    """Log one pass. With `final`, log only the milestone items, and only if that pass was not a milestone.

    `on_error` receives the name of whatever fails and its exception; the rest is still logged.
    """
    is_milestone = _is_milestone(result.passes)
    if final and is_milestone:
        return
    payload = _LogPayload(result, prefix, step, previews, share_samples, on_error, not final, is_milestone or final)
    for logger in loggers:
        with _report_errors(type(logger).__name__, on_error):
            match logger:
                case unified.TensorBoardLogger() | standalone.TensorBoardLogger():
                    _log_to_tensorboard(logger, payload)
                case unified.WandbLogger() | standalone.WandbLogger():
                    _log_to_wandb(logger, payload)
                case unified.MLFlowLogger() | standalone.MLFlowLogger():
                    _log_to_mlflow(logger, payload)


def _is_milestone(passes: pd.DataFrame) -> bool:
    """Whether the latest pass is the first informative one, or its number is a multiple of the interval."""
    informative_indices = np.flatnonzero(passes["noise_rate"].notna()).tolist()
    return (
        passes.empty or passes["number"].iloc[-1] % _MILESTONE_INTERVAL == 0 or informative_indices == [len(passes) - 1]
    )


@contextmanager
def _report_errors(name: str, on_error: ErrorHandler) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        on_error(name, error)


@dataclass(frozen=True)
class _LogPayload:
    """What one call logs. Each item is created when a logger first needs it, and shared by all loggers."""

    result: AuditResult
    prefix: str
    step: int
    fetch_previews: PreviewFetcher | None
    share_samples: bool
    on_error: ErrorHandler
    is_new_pass: bool
    is_milestone: bool

    def get_tag(self, name: str, group_suffix: str = "") -> str:
        """TensorBoard groups cards by a tag's first component, which `group_suffix` extends."""
        return f"{self.prefix}/{name}".replace("/", f"{group_suffix}/", 1)

    @cached_property
    def suspects(self) -> pd.DataFrame:
        return self.result.top(_SUSPECT_COUNT)

    @cached_property
    def previews(self) -> list[SamplePreview]:
        with _report_errors("previews", self.on_error):
            if self.fetch_previews is not None and len(self.suspects):
                return self.fetch_previews(self.suspects)
        return []

    @cached_property
    def chart_images(self) -> dict[str, Image.Image]:
        """The images that show no sample, by tag."""
        result, figures = self.result, {}
        if self.is_new_pass:
            figures[self.get_tag("confident_joint")] = joint.plot_joint_card(result.with_latest_joint())
        if self.is_new_pass and result.uncounted_joint is not None:  # the joint that the flags rest on
            figures[self.get_tag("confident_joint_counted")] = joint.plot_joint_card(result)
        if self.is_milestone:
            figures[self.get_tag("confident_joint", "_detail")] = joint.plot_joint(result)
        if self.is_milestone and len(result.passes) > 1:
            figures[self.get_tag("passes")] = history.plot_passes(result)
            if result.informative and result.row_scores.variability is not None:
                figures[self.get_tag("sample_map")] = history.plot_sample_map(result)
        return {tag: layout.render_figure(figure) for tag, figure in figures.items()}

    @cached_property
    def gallery_images(self) -> dict[str, Image.Image]:
        images = [preview.image for preview in self.previews] if self.is_milestone else []
        if not any(images):
            return {}
        card = gallery.plot_gallery_card(self.suspects, images)
        detail = gallery.plot_gallery(self.result, self.suspects, images)
        figures = {self.get_tag("gallery"): card, self.get_tag("gallery", "_detail"): detail}
        return {tag: layout.render_figure(figure) for tag, figure in figures.items()}

    @property
    def hosted_images(self) -> dict[str, Image.Image]:
        return self.chart_images | self.gallery_images if self.share_samples else self.chart_images

    @cached_property
    def hosted_table(self) -> pd.DataFrame:
        table = markdown.create_suspects_table(self.suspects, self.previews if self.share_samples else [])
        return table.assign(sample=table["sample"].map(str)) if "sample" in table else table


def _log_to_tensorboard(logger: unified.TensorBoardLogger | standalone.TensorBoardLogger, payload: _LogPayload) -> None:
    writer, result, step = logger.experiment, payload.result, payload.step
    images = payload.chart_images | payload.gallery_images
    for name, source_name in _OVERVIEW_CARDS:
        if (source_tag := payload.get_tag(source_name)) in images:
            images[f"{_OVERVIEW_PREFIX}{payload.get_tag(name)}"] = images[source_tag]
    for tag, image in images.items():
        writer.add_image(tag, np.asarray(image), step, dataformats="HWC")
    if not payload.is_new_pass:
        return
    suspects = markdown.create_suspects_table(payload.suspects, payload.previews)
    writer.add_text(payload.get_tag("summary"), markdown.format_summary(result.with_latest_joint()), step)
    writer.add_text(payload.get_tag("suspects"), markdown.format_suspects(result, suspects), step)
    if result.informative and len(result.class_names) <= joint.MAX_DETAIL_CLASSES:
        for row in result.classes[result.classes["samples"] > 0].itertuples():
            name = re.sub(r"[^\w.-]+", "_", row.name)[:40]
            writer.add_scalar(payload.get_tag(f"{row.label}_{name}", "_by_class"), row.noise_rate, step)


def _log_to_wandb(logger: unified.WandbLogger | standalone.WandbLogger, payload: _LogPayload) -> None:
    for tag, image in payload.hosted_images.items():
        logger.log_image(tag, [image], payload.step)
    if payload.is_milestone and len(payload.suspects):
        logger.log_table(payload.get_tag("suspects"), dataframe=payload.hosted_table, step=payload.step)


def _log_to_mlflow(logger: unified.MLFlowLogger | standalone.MLFlowLogger, payload: _LogPayload) -> None:
    invalid_characters = re.compile(r"[^\w./ -]+", re.ASCII)
    for tag, image in payload.hosted_images.items():
        logger.experiment.log_image(logger.run_id, image, key=invalid_characters.sub("_", tag), step=payload.step)
    if payload.is_milestone and len(payload.suspects):
        # Append to one table: MLflow lists a run's tables in one tag of limited length, which the user's tables need.
        table = payload.hosted_table.assign(**{"pass": max(payload.result.passes["number"], default=1)})
        logger.experiment.log_table(logger.run_id, table, invalid_characters.sub("_", payload.get_tag("suspects.json")))
