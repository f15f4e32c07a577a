"""A fixed number of rows for each segmented image or volume, whatever its size."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool3d, avg_pool3d

from cj_lightning.algorithms.evidence.top_k import TopKEvidence, compute_evidence
from cj_lightning.data.rows import compute_hard_labels, compute_probabilities
from cj_lightning.data.tasks import IGNORE_INDEX, TaskAdapter
from cj_lightning.utilities.kernels.optimized import compute_row_max

REGION_POSITION = 0  # of an image's most suspect region; its other positions are sampled pixels
_SAMPLED_PIXEL_COUNT = 31  # per image; the noise model is fitted on these
_GRID_SHAPES = {2: (1, 64, 64), 3: (16, 16, 16)}
CLASS_GRID_SHAPES = {2: (32, 32), 3: (16, 16, 16)}
_REGION_SIDE_FRACTION = 1 / 16
_MIN_REGION_SIDE = 4  # pixels, so that the thin disagreement along a boundary does not fill a region
_LOW_PROBABILITY_RATIO = 0.025  # of the label's probability to the maximum
_MIN_SUSPECT_CELL_MARGIN = 0.25
_AREA_EXPONENT = 1.5
_AREA_OFFSET = 1e-3
_GOLDEN_RATIO_CONJUGATE = (math.sqrt(5) - 1) / 2


class SegmentationSummary(NamedTuple):
    """Per image, on the CPU."""

    probs: Tensor  # (B, positions, K); averaged over the region at REGION_POSITION
    labels: Tensor  # (B, positions)
    suspect_share: Tensor  # (B,) the fraction of pixels whose label is not the most probable class
    suspect_bits: Tensor  # a coarse grid of those pixels, packed along its last axis
    low_probability_fraction: Tensor  # (B,) the fraction of pixels whose label is very improbable
    class_grids: Tensor  # (B, 2, *grid) int16: the given and the predicted class at each cell's center

    def compute_evidence(self) -> tuple[Tensor, Tensor, TopKEvidence]:
        """The image index, position and evidence of each labeled position."""
        images, positions = (self.labels != IGNORE_INDEX).nonzero(as_tuple=True)
        return images, positions, compute_evidence(self.probs[images, positions], self.labels[images, positions])


def summarize_images(preds: Tensor, target: Tensor, adapter: TaskAdapter) -> SegmentationSummary:
    image_count, *image_shape = adapter.get_label_shape(preds, target)
    pixel_count, sides, grid_shape = math.prod(image_shape), (1, *image_shape)[-3:], _GRID_SHAPES[len(image_shape)]
    scores, target = adapter.flatten(preds, target)
    probs, labels = compute_probabilities(scores, adapter), compute_hard_labels(target, adapter)
    max_probability = compute_row_max(probs)
    is_valid = (labels >= 0) & (labels < adapter.num_classes) & probs.sum(1).isfinite()
    is_valid &= ~torch.isin(labels, labels.new_tensor(adapter.ignored_labels))
    labels = labels.where(is_valid, IGNORE_INDEX)
    margin = (max_probability - probs.gather(1, labels.clamp(min=0)[:, None])[:, 0]).float().where(is_valid, 0)
    is_improbable = margin > (1 - _LOW_PROBABILITY_RATIO) * max_probability
    pooled_margin = adaptive_avg_pool3d(margin.view(-1, 1, *sides), grid_shape)
    probs = probs.view(image_count, pixel_count, -1)
    labels, margin, is_valid, is_improbable = (
        column.view(image_count, pixel_count) for column in (labels, margin, is_valid, is_improbable)
    )

    # The region is the pixels of the worst window that have the same label as its most suspect pixel.
    is_in_window = _find_worst_window(pooled_margin, sides)
    worst_pixel = ((margin + 1) * is_in_window + 1).mul_(is_valid).argmax(1, keepdim=True)
    region_label = labels.gather(1, worst_pixel)
    is_in_region = ((labels == region_label) & is_in_window).scatter_(1, worst_pixel, True).logical_and_(is_valid)
    images, pixels = is_in_region.nonzero(as_tuple=True)
    region_probs = probs.new_zeros(image_count, probs.shape[2]).index_add_(0, images, probs[images, pixels])
    region_probs /= is_in_region.sum(1, keepdim=True).clamp_(min=1)

    steps = torch.arange(1, _SAMPLED_PIXEL_COUNT + 1, dtype=torch.float64, device="cpu")
    sampled_pixels = ((steps * _GOLDEN_RATIO_CONJUGATE).frac() * pixel_count).long()
    is_suspect_cell = (pooled_margin > _MIN_SUSPECT_CELL_MARGIN).view(-1, *grid_shape[-len(image_shape) :])
    centers = torch.as_tensor(compute_cell_centers(image_shape), device=probs.device)
    valid_count = is_valid.sum(1).clamp_(min=1)
    return SegmentationSummary(
        torch.cat([region_probs[:, None], probs[:, sampled_pixels]], 1).float().cpu(),
        torch.cat([region_label, labels[:, sampled_pixels]], 1).cpu(),
        ((margin > 0).sum(1) / valid_count).cpu(),
        torch.from_numpy(np.packbits(is_suspect_cell.cpu().numpy(), axis=-1)),
        (is_improbable.sum(1) / valid_count).cpu(),
        torch.stack([labels[:, centers], probs[:, centers].argmax(-1)], 1).short().cpu(),
    )


def compute_cell_centers(image_shape: Sequence[int]) -> np.ndarray:
    """The flat index of the pixel at the center of each cell of an image's class grid."""
    axes = zip(CLASS_GRID_SHAPES[len(image_shape)], image_shape, strict=True)
    coordinates = [(2 * np.arange(cell_count) + 1) * side // (2 * cell_count) for cell_count, side in axes]
    return np.asarray(np.ravel_multi_index(np.ix_(*coordinates), tuple(image_shape)))


def adjust_odds_by_area(error_probability: Tensor, low_probability_fraction: Tensor) -> Tensor:
    """Scale each image's odds by its relative area of improbable labels, as a shifted mask has no one bad region."""
    area = low_probability_fraction + _AREA_OFFSET
    scaled = error_probability * (area / area.mean()) ** _AREA_EXPONENT
    return scaled / (scaled + (1 - error_probability))


def _find_worst_window(pooled_margin: Tensor, sides: tuple[int, ...]) -> Tensor:
    """The (B, pixels) mask of the window with the highest mean margin."""
    grid_shape = pooled_margin.shape[2:]
    window_shape = [
        min(cell_count, math.ceil(cell_count * max(_REGION_SIDE_FRACTION, _MIN_REGION_SIDE / side)))
        for cell_count, side in zip(grid_shape, sides, strict=True)
    ]
    means = avg_pool3d(pooled_margin, window_shape, stride=1)
    corner = torch.unravel_index(means.flatten(1).argmax(1), means.shape[2:])
    axis_masks = []
    for start, length, cell_count, side in zip(corner, window_shape, grid_shape, sides, strict=True):
        cells = (2 * torch.arange(side, device=means.device) + 1) * cell_count // (2 * side)
        axis_masks.append((cells >= start[:, None]) & (cells < start[:, None] + length))
    depth, height, width = axis_masks
    return (depth[:, :, None, None] & height[:, None, :, None] & width[:, None, None, :]).flatten(1)
