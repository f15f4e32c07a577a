"""The confident joint as a heatmap whose diagonal has its own color scale."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from torch import Tensor

from cj_lightning.pipeline.result import AuditResult
from cj_lightning.reporting.plots import captions, layout
from cj_lightning.reporting.plots.class_selection import JointSubmatrix, select_classes
from cj_lightning.reporting.plots.fonts import MUTED_COLOR, TEXT_COLOR, get_text_style, measure_text, shorten_text
from cj_lightning.reporting.text import format_rate
from cj_lightning.utilities.exceptions import InvalidArgumentError

MAX_DETAIL_CLASSES, _DETAIL_SUBSET_SIZE = 21, 12
_MAX_CARD_CLASSES, _CARD_SUBSET_SIZE = 10, 6
_CARD_ANNOTATION_COUNT = 30  # off-diagonal cells; each text costs about a millisecond
_NAME_ROTATION = 30  # degrees; its sine is 1/2
_DIAGONAL_COLORS = LinearSegmentedColormap.from_list("diagonal", ["#eef3fa", "#dbe8f6", "#bed5ed"], under="#eeeeee")
_OFF_DIAGONAL_COLORS = LinearSegmentedColormap.from_list(
    "off_diagonal", ["#fff6e8", "#fdcc8a", "#f78d54", "#c83723", "#7f1414"], under="#eeeeee"
)
_COLOR_KEY = "Blue: model and label agree. Orange to red: they disagree"


def plot_joint(result: AuditResult, ax: Axes | None = None) -> Figure:
    """Plot the calibrated joint with each class's estimated noise rate, on `ax` or in a new figure."""
    submatrix = select_classes(result.cells, result.class_names, MAX_DETAIL_CLASSES, _DETAIL_SUBSET_SIZE)
    notes = [f"{captions.format_joint_source(result)} · {captions.format_off_diagonal(result)}"]
    notes += [captions.format_estimate(result)] if result.informative else []
    heading = layout.Heading("Calibrated confident joint", [*notes, _COLOR_KEY], captions.format_alerts(result))
    noise_rates = result.classes["noise_rate"].iloc[submatrix.labels].tolist() if result.informative else []
    return layout.get_figure(_plot_detail(submatrix, heading, noise_rates, ax))


def plot_joint_card(result: AuditResult) -> Figure:
    """Plot the calibrated joint at the size of a TensorBoard card."""
    submatrix = select_classes(result.cells, result.class_names, _MAX_CARD_CLASSES, _CARD_SUBSET_SIZE)
    estimate = f"About {format_rate(result.noise_rate)} of {result.adapter.unit_name} wrong"
    alerts = captions.format_alerts(result)
    parts = [captions.format_joint_pass(result), captions.format_off_diagonal(result)]
    notes = [] if alerts else [" · ".join(filter(None, parts))]
    heading = layout.Heading(estimate if result.informative else "Confident joint", notes, alerts)

    font_size, margin = layout.CARD_FONT_SIZE, layout.CARD_MARGIN
    row_names, column_names, left = _fit_names(submatrix, font_size, 66 if len(submatrix.labels) > 7 else 108)
    width = layout.CARD_WIDTH - left - 2 * margin
    rotation, bottom = _fit_column_names(column_names, font_size, width)
    height = layout.CARD_HEIGHT - bottom - heading.get_height(font_size) - 2 * margin
    bounds = (margin + left, margin + bottom, width, height)
    ax = layout.create_axes((layout.CARD_WIDTH, layout.CARD_HEIGHT), bounds, layout.CARD_DPI)
    heading.draw(ax, font_size, left + width, -left)
    threshold = np.sort(submatrix.values[~submatrix.is_diagonal])[-_CARD_ANNOTATION_COUNT:].min(initial=np.inf)
    _draw_cells(ax, submatrix, min(1.3 * font_size, width / len(column_names) / 2.4), threshold)
    _draw_names(ax, submatrix, row_names, column_names, rotation, font_size)
    if measure_text(submatrix.column_title, font_size) > width:
        ax.xaxis.label.set(x=1, horizontalalignment="right")
    return layout.get_figure(ax)


def plot_joint_tensor(
    joint: Tensor, class_names: Sequence[str] | None = None, ax: Axes | None = None
) -> tuple[Figure, Axes]:
    """Plot a joint of shape (K, K), or multilabel joints of shape (L, 2, 2), on `ax` or in a new figure."""
    shape = tuple(joint.shape)
    if not ((len(shape) == 2 and shape[0] == shape[1]) or shape[1:] == (2, 2)):
        raise InvalidArgumentError("val", "a joint of shape (K, K) or (L, 2, 2)", shape)
    if class_names is not None and len(class_names) != shape[0]:
        raise InvalidArgumentError("class_names", f"{shape[0]} names for a joint of shape {shape}", len(class_names))
    joint = joint.detach().cpu()
    cells = pd.DataFrame(joint.nonzero().numpy(), columns=["position", "given_label", "true_label"][-len(shape) :])
    cells["calibrated"] = joint[joint != 0].double().numpy()
    names = [str(name) for name in (range(shape[0]) if class_names is None else class_names)]
    submatrix = select_classes(cells, names, MAX_DETAIL_CLASSES, _DETAIL_SUBSET_SIZE)
    ax = _plot_detail(submatrix, layout.Heading("Confident joint", [_COLOR_KEY]), [], ax)
    return layout.get_figure(ax), ax


def _plot_detail(submatrix: JointSubmatrix, heading: layout.Heading, noise_rates: list[float], ax: Axes | None) -> Axes:
    font_size: float = layout.DETAIL_FONT_SIZE
    margin = layout.DETAIL_MARGIN
    row_count, column_count = submatrix.values.shape
    row_names, column_names, left = _fit_names(submatrix, font_size, 190)
    grid_width, height = max(36 * column_count, 350), max(27 * row_count, 100)
    rotation, bottom = _fit_column_names(column_names, font_size, grid_width)
    width, gap = grid_width + 100 * bool(noise_rates), 20 if noise_rates else 8
    size = (left + width + 2 * margin, bottom + height + gap + heading.get_height(font_size) + 2 * margin)
    ax = ax or layout.create_axes(size, (0, 0, *size), layout.DETAIL_DPI)
    scale = layout.shrink_axes(ax, size, (margin + left, margin + bottom, width, height))
    font_size *= scale
    heading.draw(ax, font_size, (left + width) * scale, -left * scale, gap * scale)
    _draw_cells(ax, submatrix, font_size)
    _draw_names(ax, submatrix, row_names, column_names, rotation, font_size)
    if noise_rates:
        _draw_noise_bars(ax, noise_rates, column_count - 0.5, column_count * (width / grid_width - 1), font_size)
    return ax


def _fit_names(submatrix: JointSubmatrix, font_size: float, max_width: float) -> tuple[list[str], list[str], float]:
    """The row and column names, shortened to `max_width`, and the width that the y axis needs."""
    rows = [shorten_text(name, font_size, max_width) for name in submatrix.row_names]
    rows = [
        shorten_text(f"#{label} {name}", font_size, max_width) if rows.count(shortened) > 1 else shortened
        for label, name, shortened in zip(submatrix.labels, submatrix.row_names, rows, strict=True)
    ]
    columns = submatrix.column_names
    if columns[: len(rows)] == submatrix.row_names:
        columns = rows + columns[len(rows) :]
    return rows, columns, max(measure_text(name, font_size) for name in rows) + 1.9 * font_size


def _fit_column_names(names: list[str], font_size: float, grid_width: float) -> tuple[float, float]:
    """The rotation of the column names, and the height that the x axis needs."""
    name_width = max(measure_text(name, font_size) for name in names)
    if name_width + 3 <= grid_width / len(names):
        return 0, 2.8 * font_size
    return _NAME_ROTATION, name_width / 2 + 2.5 * font_size


def _draw_cells(ax: Axes, submatrix: JointSubmatrix, font_size: float, threshold: float = 0) -> None:
    """Off-diagonal cells below `threshold` get a color but no text."""
    values, is_diagonal = submatrix.values, submatrix.is_diagonal
    for colormap, mask in ((_DIAGONAL_COLORS, ~is_diagonal), (_OFF_DIAGONAL_COLORS, is_diagonal)):
        maximum = values[~mask].max(initial=0) or 1
        layer = np.ma.masked_array(values, mask)
        ax.imshow(layer, colormap, aspect="auto", interpolation="nearest", origin="upper", vmin=1e-9, vmax=maximum)
    row_edges, column_edges = (np.arange(count + 1) - 0.5 for count in values.shape)
    ax.hlines(row_edges, -0.5, column_edges[-1], "white", linewidth=font_size / 9)
    ax.vlines(column_edges, -0.5, row_edges[-1], "white", linewidth=font_size / 9)
    style = get_text_style("", font_size)
    for row, column in np.argwhere((values > 0) & (is_diagonal | (values >= threshold))).tolist():
        style["color"] = (
            "white" if values[row, column] > 0.65 * maximum and not is_diagonal[row, column] else TEXT_COLOR
        )
        ax.text(column, row, format_count(values[row, column]), ha="center", va="center_baseline", **style)


def _draw_names(
    ax: Axes, submatrix: JointSubmatrix, rows: list[str], columns: list[str], rotation: float, font_size: float
) -> None:
    ax.set_frame_on(False)
    ax.grid(False)
    ax.tick_params(which="both", length=0, pad=font_size / 4)
    style = get_text_style("".join(rows), font_size)
    ax.set_yticks(range(len(rows)), rows, **style)
    alignment = "right" if rotation else "center"
    ax.set_xticks(range(len(columns)), columns, rotation=rotation, rotation_mode="anchor", ha=alignment, **style)
    ax.set_ylabel(submatrix.row_title, labelpad=font_size / 4, **get_text_style("", font_size, MUTED_COLOR))
    ax.set_xlabel(submatrix.column_title, labelpad=font_size / 4, **get_text_style("", font_size, MUTED_COLOR))


def _draw_noise_bars(ax: Axes, noise_rates: list[float], left: float, width: float, font_size: float) -> None:
    """Extend the x axis from `left` by `width` cells, and draw one bar per row there."""
    ax.set_xlim(-0.5, left + width)
    left += 0.1 * width
    lengths = np.nan_to_num(noise_rates) * 0.5 * width / np.nanmax(noise_rates, initial=0.05)
    bars = ax.barh(range(len(lengths)), lengths, min(0.5, len(lengths) / 7), left, color=MUTED_COLOR)
    labels = ["" if np.isnan(rate) else f"{rate:.1%}" if rate < 0.0995 else f"{rate:.0%}" for rate in noise_rates]
    ax.bar_label(bars, labels, padding=font_size / 3, **get_text_style("", font_size))
    ax.text(left, -0.5, "Wrong labels", va="bottom", **get_text_style("", font_size, MUTED_COLOR))


def format_count(count: float) -> str:
    """Format a count in at most four characters.

    >>> [format_count(count) for count in (0.3, 12.4, 999.7, 5_930, 48_000, 2_500_000)]
    ['0.3', '12', '1.0k', '5.9k', '48k', '2.5M']
    """
    if count < 0.95:
        return f"{count:.1g}"
    for suffix in ("", "k", "M", "G"):
        if count < 999.5:
            return f"{count:.1f}{suffix}" if suffix and count < 9.95 else f"{count:.0f}{suffix}"
        count /= 1000
    return f"{count:.0f}T"
