"""Joins the results of folds, and averages those of seeds, by sample."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from cj_lightning.algorithms.confident_learning.joint import SparseJoint
from cj_lightning.data.sample_catalog import SampleCatalog
from cj_lightning.data.sample_ids import argsort_rows, concatenate_ids
from cj_lightning.pipeline.flagging import FlagPolicy
from cj_lightning.pipeline.result import AuditResult, get_fields
from cj_lightning.pipeline.row_scores import RowScores
from cj_lightning.utilities.exceptions import InputError, InvalidArgumentError

_AVERAGED_COLUMNS = ("error_probability", "confidence", "variability", "suspect_share", "outlier_score")
_AVERAGED_FIELDS = ("noise_rate", "accuracy", "estimated_true_accuracy", "max_flag_threshold", "correction_share")
_MIN_CORRELATION = 0.15  # of two models' label probabilities, within classes, for the same samples
_MIN_CORRELATED_ROW_COUNT = 50
_DIFFERENT_DATA = (
    "so they are not reports of one dataset. For folds, give each sample its index in the whole as its id."
)


def combine_results(results: Sequence[AuditResult]) -> AuditResult:
    """A row per distinct (id, position), sorted. Each result has the weight of its rows, shared among their copies."""
    _check_results(results)
    first, parts = results[0], [get_fields(result.row_scores) for result in results]
    columns: dict[str, Any] = {"ids": concatenate_ids([part["ids"] for part in parts])}
    for name in parts[0].keys() - {"ids"}:
        if all(part[name] is not None for part in parts):
            columns[name] = np.concatenate([part[name] for part in parts])
    order = argsort_rows(columns["ids"], columns.get("position"))
    sources = np.repeat(np.arange(len(parts)), [len(part["ids"]) for part in parts])[order]
    columns = {name: column[order] for name, column in columns.items()}
    keys = pd.DataFrame({name: columns[name] for name in ("ids", "position") if name in columns})
    is_first = ~keys.duplicated().to_numpy()
    groups = is_first.cumsum() - 1
    copy_counts = np.bincount(groups)
    if not first.adapter.aggregates_rows:
        _check_shared_rows(results, columns, groups, is_first, sources)

    # The copy with the highest error probability supplies the suggestion and each other column that has no mean.
    representatives = np.lexsort((-columns["error_probability"], groups))[is_first]
    combined: dict[str, Any] = {"position": None} | {name: column[representatives] for name, column in columns.items()}
    for name in columns.keys() & _AVERAGED_COLUMNS:
        combined[name] = (np.bincount(groups, columns[name]) / copy_counts).astype(np.float32)
    combined["reviewed"] = np.bincount(groups, columns["reviewed"]) > 0
    row_weights = np.bincount(sources, 1 / copy_counts[groups])
    weights = row_weights / row_weights.sum()
    joint = _add_joints([result.sparse_joint for result in results], row_weights / np.bincount(sources))
    thresholds = torch.stack([result.thresholds for result in results])
    tables = [result.duplicates for result in results if result.duplicates is not None]
    low, high = weights @ [result.noise_rate_interval for result in results]
    result = AuditResult(
        adapter=first.adapter,
        class_names=first.class_names,
        thresholds=thresholds.where(thresholds.isfinite(), torch.nan).nanmean(0).nan_to_num(torch.inf, torch.inf),
        sparse_joint=joint,
        row_scores=RowScores(**combined),
        withheld_reason=None,
        noise_rate_interval=(float(low), float(high)),
        synonyms=sorted({pair for result in results for pair in result.synonyms}),
        exact=len(results) == 1 and first.exact,
        left_out=sum(result.left_out for result in results),
        split=first.split if len({result.split for result in results}) == 1 else None,
        duplicates=pd.concat(tables).drop_duplicates(["id", "duplicate_id"], ignore_index=True) if tables else None,
        catalog=_merge_catalogs([result.catalog for result in results]),
        **{name: float(weights @ [getattr(result, name) for result in results]) for name in _AVERAGED_FIELDS},  # type: ignore[arg-type]
    )
    return FlagPolicy().apply(result)


def _check_results(results: Sequence[AuditResult]) -> None:
    if not results or not all(isinstance(result, AuditResult) for result in results):
        raise InvalidArgumentError("reports", "a non-empty list of reports", [type(each).__name__ for each in results])
    for index, result in enumerate(results):
        result.check_has_all_rows()
        if not result.informative:
            raise InputError(f"Report {index} has no estimate ({result.withheld_reason}). Omit it.")
        if result.row_scores.is_decided is not None:
            raise InputError(
                f"Report {index} includes decisions. Combine the reports first, then call with_corrections."
            )
        if (result.task, result.class_names) != (results[0].task, results[0].class_names):
            raise InputError(f"Reports 0 and {index} differ in their task or class_names, {_DIFFERENT_DATA}")


def _check_shared_rows(
    results: Sequence[AuditResult],
    columns: dict[str, np.ndarray],
    groups: np.ndarray,
    is_first: np.ndarray,
    sources: np.ndarray,
) -> None:
    given, confidence = columns["given"], columns["confidence"]
    if (differs := given != given[is_first][groups]).any():
        raise InputError(
            f"The id {columns['ids'][differs].tolist()[0]!r} has two labels in the reports, {_DIFFERENT_DATA}"
        )
    # Stratified folds of class-sorted data have equal labels in each row, so row indices as ids need another test.
    residuals = confidence - pd.Series(confidence).groupby([sources, given]).transform("mean").to_numpy()
    copies, originals = residuals[~is_first], residuals[is_first][groups[~is_first]]
    has_default_ids = all(each.catalog is None and each.dataset_fingerprint is not None for each in results)
    is_uncorrelated = copies @ originals < _MIN_CORRELATION * np.linalg.norm(copies) * np.linalg.norm(originals)
    if has_default_ids and len(copies) >= _MIN_CORRELATED_ROW_COUNT and is_uncorrelated:
        raise InputError(f"The reports have the same ids but unrelated predictions for them, {_DIFFERENT_DATA}")


def _add_joints(joints: Sequence[SparseJoint], weights: np.ndarray) -> SparseJoint:
    """The weighted sum, rounded."""

    def scale(name: str) -> list[torch.Tensor]:
        return [getattr(joint, name).double() * weight for joint, weight in zip(joints, weights, strict=True)]

    width = joints[0].num_classes
    cells, indices = torch.cat([joint.given * width + joint.true for joint in joints]).unique(return_inverse=True)
    counts = indices.bincount(torch.cat(scale("counts"))).round().long()
    label_counts, diagonal = (torch.stack(scale(name)).sum(0).round().long() for name in ("label_counts", "diagonal"))
    cells, counts = cells[counts > 0], counts[counts > 0]
    return SparseJoint(width, label_counts, diagonal, cells // width, cells % width, counts)


def _merge_catalogs(catalogs: Sequence[SampleCatalog | None]) -> SampleCatalog | None:
    """None unless every report is linked to the dataset."""
    linked = [catalog for catalog in catalogs if catalog is not None]
    if len({catalog.dataset.identify_content() for catalog in linked}) > 1:
        raise InputError("The reports are of datasets with different samples, so their ids cannot be matched.")
    if len(linked) < len(catalogs) or len({catalog.indices_by_id is None for catalog in linked}) > 1:
        return None
    if linked[0].indices_by_id is None:
        is_shared = len({catalog.dataset_fingerprint for catalog in linked}) == 1
        return linked[0] if is_shared else replace(linked[0], dataset_fingerprint=None)
    indices_by_id = pd.concat([catalog.indices_by_id for catalog in linked])
    return replace(linked[0], indices_by_id=indices_by_id[~indices_by_id.index.duplicated()])
