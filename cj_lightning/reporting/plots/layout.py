"""Figures with a heading and fixed margins, in points. A layout engine would double the time to draw one."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox, BboxTransformTo, offset_copy
from PIL import Image

from cj_lightning.reporting.plots.fonts import ALERT_COLOR, MUTED_COLOR, get_text_style, shorten_text

POINTS_PER_INCH = 72
# TensorBoard's first tab shows an image in 300 x 215 CSS pixels or more. A card has one point per CSS pixel.
CARD_WIDTH, CARD_HEIGHT, CARD_FONT_SIZE, CARD_MARGIN, CARD_DPI = 300, 215, 9.5, 2, 2 * POINTS_PER_INCH
DETAIL_FONT_SIZE, DETAIL_MARGIN, DETAIL_DPI = 12, 14, 100
_LINE_SPACING, _TITLE_SCALE = 1.35, 1.2


class NotebookFigure(Figure):
    """A figure that a notebook displays even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


@dataclass(frozen=True)
class Heading:
    """A bold title, then a line for each note and alert."""

    title: str
    notes: Sequence[str] = ()
    alerts: Sequence[str] = ()

    def get_height(self, font_size: float) -> float:
        return _LINE_SPACING * font_size * (_TITLE_SCALE + len(self.notes) + len(self.alerts))

    def draw(self, ax: Axes, font_size: float, max_width: float, x: float = 0, y: float = 0) -> None:
        """Draw with the lower left corner (`x`, `y`) points from the upper left corner of `ax`."""
        title = ax.set_title(self.title, loc="left", y=1, **get_text_style("", _TITLE_SCALE * font_size, bold=True))
        texts = [title]
        for lines, color in ((self.notes, MUTED_COLOR), (self.alerts, ALERT_COLOR)):
            shortened = (shorten_text(line, font_size, max_width) for line in lines)
            texts += [ax.text(0, 1, line, **get_text_style(line, font_size, color)) for line in shortened]
        for index, text in enumerate(reversed(texts)):
            baseline = y + (0.4 + index * _LINE_SPACING) * font_size
            text.set_transform(offset_copy(ax.transAxes, get_figure(ax), x, baseline, "points"))


def create_axes(size: tuple[float, float], bounds: tuple[float, float, float, float], dpi: float) -> Axes:
    """The only axes of a new figure of `size`; `bounds` is (left, bottom, width, height)."""
    inches = (size[0] / POINTS_PER_INCH, size[1] / POINTS_PER_INCH)
    figure = NotebookFigure(inches, dpi, facecolor="white")
    figure.set_layout_engine("none")
    return figure.add_axes(tuple(np.divide(bounds, size * 2)), facecolor="white")


def shrink_axes(ax: Axes, size: tuple[float, float], bounds: tuple[float, float, float, float]) -> float:
    """Draw `ax` at `bounds` in its own rectangle, taken to be `size`. Return the scale of text that then fits."""
    # Unlike `set_position`, a locator still applies after the user's `tight_layout`.
    locator = partial(_locate_axes, Bbox.from_bounds(*np.divide(bounds, size * 2)))
    vars(locator)["get_subplotspec"] = ax.get_subplotspec  # which `tight_layout` requires of a locator
    ax.set_axes_locator(locator)
    return min(1, *np.divide(get_axes_size(ax), size))


def _locate_axes(fractions: Bbox, ax: Axes, renderer: object) -> Bbox:
    return fractions.transformed(BboxTransformTo(ax.get_position(original=True)))


def get_axes_size(ax: Axes) -> tuple[float, float]:
    scale = POINTS_PER_INCH / ax.figure.dpi
    return ax.bbox.width * scale, ax.bbox.height * scale


def get_figure(ax: Axes) -> Figure:
    """The root figure, also for axes in a subfigure."""
    return ax.figure.figure


def render_figure(figure: Figure) -> Image.Image:
    """Rasterize `figure` to an RGB image at its own resolution."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
