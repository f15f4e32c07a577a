"""Fits the noise model to the evidence, and gives each row its error probability."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cj_lightning.algorithms.evidence.class_sampling import ClassSampling
from cj_lightning.algorithms.evidence.segmentation import REGION_POSITION, adjust_odds_by_area
from cj_lightning.algorithms.evidence.synonyms import find_synonyms
from cj_lightning.algorithms.noise_model.class_index import ClassIndex
from cj_lightning.algorithms.noise_model.informativeness import find_informative_groups
from cj_lightning.algorithms.noise_model.model import NoiseModel, estimate_true_accuracy
from cj_lightning.data.sample_ids import find_rows
from cj_lightning.pipeline.prediction_checks import check_predictions
from cj_lightning.pipeline.result import NEAR_CHANCE_REASON, AuditResult
from cj_lightning.pipeline.row_scores import RowScores
from cj_lightning.pipeline.scan import ImageStatistics, IndexedEvidence, PassResult
from cj_lightning.utilities.exceptions import EmptyInputError


def score_labels(
    pass_result: PassResult,
    class_names: Sequence[str] | None,
    variability: np.ndarray | None = None,
    sampling: ClassSampling | None = None,
) -> AuditResult:
    """A result in which nothing is flagged yet. `variability` has a value for each of `pass_result.rows`.

    `sampling` is that of a sampler that drew the classes unevenly.
    """
    adapter, rows, images = pass_result.adapter, pass_result.rows, pass_result.images
    if not len(rows.ids):
        raise EmptyInputError("There are no labels to score: every row is ignored or invalid.")
    is_informative = None
    if sampling is not None:  # once corrected, even a good model may never predict a rare class
        index, weights = ClassIndex(adapter.num_classes, adapter.num_groups), torch.ones(len(rows.ids), device="cpu")
        is_informative = find_informative_groups(rows.evidence, weights, index)
        rows = replace(rows, evidence=sampling.correct_prior(rows.evidence))
    fitted_rows = rows if images is None else rows.select(np.flatnonzero(rows.positions != REGION_POSITION))
    model = NoiseModel.fit(fitted_rows.evidence, adapter.num_classes, adapter.num_groups, is_informative=is_informative)
    error_probability, suggested = model.compute_posterior(fitted_rows.evidence)
    rate, low, high = model.estimate_noise_rate(error_probability) if model.is_informative else (np.nan,) * 3
    if sampling is not None:
        scale = sampling.compute_rate_scale(rows.evidence.given_class, error_probability)
        rate, low, high = (min(scale * value, 1.0) for value in (rate, low, high))
    disagrees = fitted_rows.evidence.is_ranked_below()
    disagreement_count = int(disagrees.sum())
    true_accuracy = estimate_true_accuracy(error_probability, disagrees, model.correction_share)
    if images is None:
        row_scores = _create_row_scores(rows, error_probability, suggested, variability)
        row_scores = replace(row_scores, disagrees=disagrees.numpy())
        max_flag_threshold = model.compute_short_list_threshold(error_probability, disagreement_count)
    else:
        row_scores, max_flag_threshold = _score_images(model, rows, images, variability), 1.0
    result = AuditResult(
        adapter=adapter,
        class_names=list(class_names or map(str, range(adapter.class_name_count))),
        thresholds=adapter.split_groups(pass_result.thresholds),
        sparse_joint=pass_result.joint,
        row_scores=row_scores,
        withheld_reason=None if model.is_informative else NEAR_CHANCE_REASON,
        noise_rate=rate,
        noise_rate_interval=(low, high),
        synonyms=find_synonyms(fitted_rows.evidence, adapter.num_classes) if model.is_informative else [],
        accuracy=1 - disagreement_count / max(len(disagrees), 1),
        estimated_true_accuracy=true_accuracy if model.is_informative else np.nan,
        correction_share=model.correction_share,
        max_flag_threshold=max_flag_threshold,
        exact=pass_result.is_exact,
        left_out=pass_result.invalid_count,
    )
    return check_predictions(result, fitted_rows)


def _score_images(
    model: NoiseModel, rows: IndexedEvidence, images: ImageStatistics, variability: np.ndarray | None
) -> RowScores:
    """Score each image of the latest pass by its most suspect region."""
    region_indices = np.flatnonzero(rows.positions == REGION_POSITION)
    image_indices = find_rows(images.ids, None, rows.ids[region_indices], None)
    region_indices, image_indices = region_indices[image_indices >= 0], image_indices[image_indices >= 0]
    regions, images = rows.select(region_indices), ImageStatistics(*(column[image_indices] for column in images))
    error_probability, suggested = model.compute_posterior(regions.evidence)
    error_probability = adjust_odds_by_area(error_probability, torch.from_numpy(images.low_probability_fraction))
    variability = None if variability is None else variability[region_indices]
    row_scores = _create_row_scores(regions, error_probability, suggested, variability)
    columns = {name: getattr(images, name) for name in ("suspect_share", "suspect_bits", "class_grids")}
    return replace(row_scores, position=None, **columns)


def _create_row_scores(
    rows: IndexedEvidence, error_probability: Tensor, suggested: Tensor, variability: np.ndarray | None
) -> RowScores:
    return RowScores(
        ids=rows.ids,
        position=rows.positions,
        given=rows.evidence.given_class.int().numpy(),
        suggested=suggested.int().numpy(),
        error_probability=error_probability.float().contiguous().numpy(),
        confidence=rows.evidence.label_probability.contiguous().numpy(),
        flagged=np.zeros(len(rows.ids), bool),
        reviewed=np.zeros(len(rows.ids), bool),
        variability=variability,
    )
