"""Suspect images in a captioned grid."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from cj_lightning.pipeline.result import AuditResult
from cj_lightning.reporting.plots import captions, fonts, layout

_CAPTION_COLORS = (fonts.TEXT_COLOR, fonts.ALERT_COLOR, fonts.MUTED_COLOR)


class _Tile(NamedTuple):
    image: Image.Image
    caption: tuple[str, ...]


def plot_gallery(result: AuditResult, rows: pd.DataFrame, images: Sequence[Image.Image | None]) -> Figure:
    """Plot each of `rows`, from `result.samples`, below its image. Rows without an image are skipped."""
    tiles = _create_tiles(rows, images)
    font_size, margin, column_count, image_size = layout.DETAIL_FONT_SIZE, layout.DETAIL_MARGIN, 5, 101
    key = "Given label → suggested label; the probability that the given label is wrong"
    heading = layout.Heading("Top suspects", [captions.format_source(result), key])
    widest = max(fonts.measure_text(line, font_size) for tile in tiles for line in tile.caption)
    cell_size = (min(max(image_size, widest), 170) + 10, image_size + 5 * font_size)
    width, height = column_count * cell_size[0], math.ceil(len(tiles) / column_count) * cell_size[1]
    size = (width + 2 * margin, height + heading.get_height(font_size) + margin + 6)
    ax = layout.create_axes(size, (margin, 0, width, height), layout.DETAIL_DPI)
    heading.draw(ax, font_size, width, y=6)
    _draw_tiles(ax, tiles, column_count, cell_size, image_size, font_size)
    return layout.get_figure(ax)


def plot_gallery_card(rows: pd.DataFrame, images: Sequence[Image.Image | None]) -> Figure:
    """Plot the first of `rows` that have an image at the size of a TensorBoard card: 8, or 6 with long names."""
    tiles = [_Tile(image, caption[:2]) for image, caption in _create_tiles(rows, images)[:8]]
    font_size, margin = layout.CARD_FONT_SIZE, layout.CARD_MARGIN
    heading = layout.Heading("Top suspects: given → suggested")
    width, height = layout.CARD_WIDTH - 2 * margin, layout.CARD_HEIGHT - heading.get_height(font_size) - margin
    widest = max(fonts.measure_text(line, font_size) for tile in tiles for line in tile.caption)
    column_count = 4 if widest + 5 <= width / 4 else 3
    ax = layout.create_axes((layout.CARD_WIDTH, layout.CARD_HEIGHT), (margin, 0, width, height), layout.CARD_DPI)
    heading.draw(ax, font_size, width)
    _draw_tiles(ax, tiles[: 2 * column_count], column_count, (width / column_count, height / 2), 70, font_size)
    return layout.get_figure(ax)


def _create_tiles(rows: pd.DataFrame, images: Sequence[Image.Image | None]) -> list[_Tile]:
    tiles = []
    for row, image in zip(rows.itertuples(), images, strict=True):
        if "attribute" in rows:
            given, suggested = fonts.format_class_name(row.attribute, row.position), f"is {row.problem}"
        else:
            given = fonts.format_class_name(row.given_name, row.given_label)
            suggested = f"→ {fonts.format_class_name(row.suggested_name, row.suggested_label)}"
        if image is not None:
            sample = fonts.format_class_name(f"id {row.id}", row.Index)
            tiles.append(_Tile(image, (given, suggested, f"{min(row.error_probability, 0.99):.0%} · {sample}")))
    return tiles


def _draw_tiles(
    ax: Axes, tiles: list[_Tile], column_count: int, cell_size: tuple[float, float], image_size: float, font_size: float
) -> None:
    """Data coordinates are points from the upper left corner of `ax`."""
    width, height = layout.get_axes_size(ax)
    ax.set(xlim=(0, width), ylim=(height, 0))
    ax.set_axis_off()
    for index, (image, caption) in enumerate(tiles):
        x, y = index % column_count * cell_size[0], index // column_count * cell_size[1] + image_size
        scale = image_size / max(image.size)
        extent = (x, x + image.width * scale, y, y - image.height * scale)
        thumbnail = image.convert("RGB")  # a copy
        thumbnail.thumbnail((2 * image_size, 2 * image_size))
        ax.imshow(
            thumbnail, aspect="auto", interpolation="nearest" if scale > 1 else "auto", origin="upper", extent=extent
        )
        for line, color in zip(caption, _CAPTION_COLORS, strict=False):
            line, y = fonts.shorten_text(line, font_size, cell_size[0] - 5), y + 1.22 * font_size
            ax.text(x, y, line, **fonts.get_text_style(line, font_size, color))
