"""Two cards about the monitor's passes: which of them counted, and how each sample behaved across them."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cj_lightning.pipeline.result import AuditResult
from cj_lightning.reporting.plots import captions, layout
from cj_lightning.reporting.plots.fonts import ALERT_COLOR, MUTED_COLOR, TEXT_COLOR, get_text_style

_BLUE, _PALE_BLUE = "#2b6cb0", "#dbe8f6"
_MAX_POINT_COUNT = 10_000


def plot_passes(result: AuditResult) -> Figure:
    """Plot the noise estimate and the off-diagonal fraction of each pass, and shade the counted passes."""
    passes = result.passes
    ax = _create_chart(layout.Heading(captions.format_counted_passes(result)), "Pass", "Fraction of labels")
    for column, label, color in (
        ("noise_rate", "estimated noise", ALERT_COLOR),
        ("off_diagonal_share", "off the diagonal", MUTED_COLOR),
    ):
        marker = "o" if len(passes) <= 30 else ""
        ax.plot(passes["number"], passes[column].astype(float), color=color, label=label, marker=marker, markersize=3)
    for index, (first, last) in enumerate(captions.find_counted_ranges(result)):
        ax.axvspan(first - 0.5, last + 0.5, color=_PALE_BLUE, zorder=0, label="" if index else "counted")
    start, end = passes["number"].iloc[[0, -1]] + [-0.5, 0.5]
    if (onset := captions.find_memorization_onset(result)) is not None:
        ax.axvline(onset - 0.5, color=_BLUE, linewidth=1)
        style = get_text_style("", layout.CARD_FONT_SIZE, _BLUE)
        style["transform"] = ax.get_xaxis_transform()
        alignment = "left" if onset - 0.5 < (start + end) / 2 else "right"
        ax.text(onset - 0.5, 0.98, " memorization begins ", ha=alignment, va="top", **style)
    maximum = np.nanmax(passes[["noise_rate", "off_diagonal_share"]].to_numpy(float), initial=0.04)
    ax.set(xlim=(start, end), ylim=(0, min(1, 1.2 * maximum)))
    ax.locator_params("x", integer=True, min_n_ticks=1)
    return _add_legend(ax)


def plot_sample_map(result: AuditResult) -> Figure:
    """Plot confidence against variability, after Swayamdipta et al., "Dataset Cartography" (2020)."""
    scores = result.row_scores
    assert scores.variability is not None, "only the monitor's results have a variability"
    row_count = len(scores.ids)
    # Random rows, because a fixed stride could select the same label of every multilabel sample.
    rows = np.random.default_rng(0).choice(row_count, min(row_count, _MAX_POINT_COUNT), replace=False)
    title = "Sample map" + (f" ({len(rows):,} at random)" if len(rows) < row_count else "")
    heading = layout.Heading(title, ["Wrong labels lie at the bottom, ambiguous ones on the right"])
    ax = _create_chart(heading, "Variability across passes", "Confidence in the label")
    for flagged, label, color in ((False, "not flagged", _BLUE), (True, "flagged", ALERT_COLOR)):
        selected = rows[scores.flagged[rows] == flagged]
        x, y = scores.variability[selected], scores.confidence[selected]
        ax.plot(x, y, "o", label=label, color=color, markersize=2, markeredgewidth=0, alpha=0.5)
    ax.set(xlim=(0, 1.02 * np.nanmax(scores.variability[rows], initial=0.01)), ylim=(0, 1))
    return _add_legend(ax, marker_scale=3)


def _create_chart(heading: layout.Heading, x_label: str, y_label: str) -> Axes:
    font_size, margin = layout.CARD_FONT_SIZE, layout.CARD_MARGIN
    left, bottom, right, legend_height = 46, 29, 12, 17
    height = layout.CARD_HEIGHT - bottom - legend_height - heading.get_height(font_size) - margin
    bounds = (left, bottom, layout.CARD_WIDTH - left - right, height)
    ax = layout.create_axes((layout.CARD_WIDTH, layout.CARD_HEIGHT), bounds, layout.CARD_DPI)
    heading.draw(ax, font_size, layout.CARD_WIDTH - 2 * margin, margin - left, legend_height)
    ax.set_frame_on(False)
    ax.grid(axis="y", color="#cbd1da", linewidth=0.7)
    ax.tick_params(length=0, pad=3, labelsize=font_size, labelcolor=MUTED_COLOR)
    ax.locator_params(nbins=5, steps=[1, 2, 5, 10])
    ax.yaxis.set_major_formatter("{x:.0%}")
    ax.set_xlabel(x_label, labelpad=2, **get_text_style("", font_size))
    ax.set_ylabel(y_label, labelpad=2, **get_text_style("", font_size))
    return ax


def _add_legend(ax: Axes, marker_scale: float = 1) -> Figure:
    spacing = {"borderpad": 0, "borderaxespad": 0.4, "handlelength": 1.1, "handletextpad": 0.4, "columnspacing": 1}
    style = {"frameon": False, "fontsize": layout.CARD_FONT_SIZE, "labelcolor": TEXT_COLOR, "markerscale": marker_scale}
    ax.legend(loc="lower right", bbox_to_anchor=(1.04, 1), ncols=3, **spacing | style)
    return layout.get_figure(ax)
