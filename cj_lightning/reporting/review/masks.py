"""The panels of a segmentation sample: its image, given mask, predicted mask and suspect pixels."""

import colorsys
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter, ImageOps

from cj_lightning.algorithms.evidence.segmentation import compute_cell_centers
from cj_lightning.data.label_values import as_array, is_mask
from cj_lightning.reporting.review.content import SampleContent
from cj_lightning.reporting.review.images import THUMBNAIL_SIZE, create_thumbnail

_OVERLAY_COLOR = (255, 45, 85)
_MAX_MISMATCH_FRACTION = 0.2  # of the cells outside the largest class


class MaskPanels(NamedTuple):
    overlay: Image.Image
    panels: dict[str, Image.Image]  # by caption
    labels: list[int]  # the classes that the masks show


def get_class_color(label: int) -> tuple[int, ...]:
    """Class 0, usually the background, is dark; the other hues advance by the golden ratio."""
    color = colorsys.hsv_to_rgb(label * 0.618 % 1, 0.6, 0.95) if label else (0.15, 0.16, 0.2)
    return tuple(round(channel * 255) for channel in color)


def is_aligned(content: SampleContent, given_grid: np.ndarray) -> bool:
    """False if the item's mask differs from the one that the model was given, as after a random crop or flip."""
    is_known = given_grid >= 0
    if (mask := _get_mask(content, given_grid.ndim)) is None or not is_known.any():
        return True
    labels = given_grid[is_known]
    mismatch_count = np.count_nonzero(mask.ravel()[compute_cell_centers(mask.shape)][is_known] != labels)
    return bool(mismatch_count <= _MAX_MISMATCH_FRACTION * (len(labels) - np.bincount(labels).max()))


def draw_panels(
    content: SampleContent, suspect_mask: NDArray[np.bool_], class_grids: np.ndarray, class_count: int
) -> MaskPanels:
    """A volume is shown by the slice with the most suspect cells."""
    depth = (int(suspect_mask.sum((1, 2)).argmax()) + 0.5) / len(suspect_mask) if suspect_mask.ndim == 3 else 0.5
    (given, predicted), is_same_view = class_grids, is_aligned(content, class_grids[0])
    if is_same_view and (mask := _get_mask(content, given.ndim)) is not None:
        given = mask
    masks = {"Given mask" if is_same_view else "Given mask, as transformed": given, "Predicted mask": predicted}
    masks = {caption: _select_slice(mask, depth) for caption, mask in masks.items() if mask.max() >= 0}
    panels, size = {}, (THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    if content.image is not None:
        thumbnail = create_thumbnail(content.image, depth, applies_exif=False)  # the mask has the stored orientation
        panels["Image"] = ImageOps.contain(thumbnail, size, Image.Resampling.NEAREST).convert("RGB")
        size = panels["Image"].size if is_same_view else size
    panels |= {caption: _colorize_mask(mask, class_count, size) for caption, mask in masks.items()}
    backgrounds = [panel for caption, panel in panels.items() if is_same_view or caption != "Image"]
    background = backgrounds[0] if backgrounds else Image.new("RGB", size, "lightgray")
    labels = {int(label) for mask in masks.values() for label in np.unique(mask) if 0 <= label < class_count}
    return MaskPanels(_draw_overlay(background, _select_slice(suspect_mask, depth)), panels, sorted(labels))


def _get_mask(content: SampleContent, ndim: int) -> np.ndarray | None:
    if content.label is None or not is_mask(content.label):
        return None
    mask = as_array(content.label).squeeze()
    return mask if mask.ndim == ndim else None  # else it is one-hot or has colors


def _select_slice(mask: np.ndarray, relative_depth: float) -> np.ndarray:
    return mask[int(relative_depth * len(mask))] if mask.ndim == 3 else mask


def _colorize_mask(mask: np.ndarray, class_count: int, size: tuple[int, int]) -> Image.Image:
    """Labels outside [0, class_count) are white."""
    labels, inverse = np.unique(mask.astype(np.int64), return_inverse=True)
    palette = [get_class_color(label) if 0 <= label < class_count else (255, 255, 255) for label in labels.tolist()]
    image = Image.fromarray(np.array(palette, np.uint8)[inverse.reshape(mask.shape)])
    return image.resize(size, Image.Resampling.NEAREST)


def _draw_overlay(background: Image.Image, mask: np.ndarray) -> Image.Image:
    """Return a copy of `background` with the True cells of `mask`, scaled to its size, tinted and outlined."""
    panel = background.copy()
    region = Image.fromarray(mask.astype(np.uint8) * 255).resize(panel.size, Image.Resampling.NEAREST)
    inner, interior = (np.asarray(region.filter(ImageFilter.MinFilter(size))) for size in (3, 5))
    opacity = np.where(interior, 80, np.asarray(region)).astype(np.uint8)
    panel.paste(_OVERLAY_COLOR, mask=Image.fromarray(opacity))
    panel.paste("white", mask=Image.fromarray(inner - interior))  # a second outline, for red images
    return panel
