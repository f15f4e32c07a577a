"""Applying decisions, and returning the data in its own type."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cj_lightning.corrections.dataset import CorrectedDataset, CorrectedSubset, correct_item
from cj_lightning.corrections.label_checks import collect_changes
from cj_lightning.corrections.label_resolution import LabelResolver
from cj_lightning.corrections.locating import MissingPolicy, locate_samples, require_samples, select_split
from cj_lightning.corrections.merging import DecisionChain
from cj_lightning.corrections.sources import CorrectionSource
from cj_lightning.data.dataset_items import FieldKey, find_label_candidates
from cj_lightning.data.dataset_views import find_class_names
from cj_lightning.data.fingerprints import DatasetFingerprint
from cj_lightning.data.label_values import LabelChanges, correct_labels
from cj_lightning.data.sample_catalog import IdSource
from cj_lightning.utilities.exceptions import InvalidFileError
from cj_lightning.utilities.garbage_collection import pause_garbage_collection
from cj_lightning.utilities.rng_isolation import preserve_rng_state


class ApplyOptions(NamedTuple):
    ids: IdSource | None = None
    label_key: FieldKey | None = None
    on_missing: MissingPolicy = "error"
    has_split: bool = False  # whether the user has selected the splits


class CorrectionPlan(NamedTuple):
    """What to do at each position of `source.dataset`."""

    source: CorrectionSource
    changes: dict[int, LabelChanges]
    is_dropped: np.ndarray
    skipped_count: int = 0  # of decisions


def plan_corrections(data: object, chains: Sequence[DecisionChain], options: ApplyOptions) -> CorrectionPlan:
    """Find and validate the sample of each decision, without changing the data or any generator's state."""
    source = CorrectionSource(data, options.label_key)
    if not chains or not len(source.dataset):
        return CorrectionPlan(source, {}, np.zeros(len(source.dataset), bool))
    with preserve_rng_state(source.dataset):
        version = DatasetFingerprint.compute(source.samples.count, source.samples.labels).format()
        resolver = LabelResolver(chains, source.stored_labels, find_class_names(data), version)
        matches = locate_samples(chains, source, resolver, options.ids)
        matches = matches if options.has_split else select_split(matches)
        found, skipped_count = require_samples(matches, source, options.on_missing)
        resolver.learn_names(match[:2] for match in found)
        changes = collect_changes(found, source, resolver)
    is_dropped = np.isin(source.indices, [match.sample_index for match in found if match.chain[-1].action == "drop"])
    positions = np.flatnonzero(np.isin(source.indices, list(changes)) & ~is_dropped)
    pairs = zip(positions.tolist(), source.indices[positions].tolist(), strict=True)
    return CorrectionPlan(source, {position: changes[index] for position, index in pairs}, is_dropped, skipped_count)


@pause_garbage_collection()
def apply_decisions(data: Any, chains: Sequence[DecisionChain], options: ApplyOptions) -> Any:
    """Return a corrected copy or view of `data`, without the dropped samples."""
    if isinstance(data, pd.DataFrame):
        return correct_table(data, chains, options)[0]
    source, changes, is_dropped, _ = plan_corrections(data, chains, options)
    kept = source.subset.get_indices()
    kept = kept[~is_dropped[kept]]
    if isinstance(data, pd.Series):
        return _correct_series(data, changes).iloc[kept]
    if source.is_table:
        corrected = _correct_huggingface_dataset(data, str(source.label_key), changes) if changes else data
        return corrected.select(kept) if is_dropped.any() else corrected
    if type(data) in (list, tuple):
        items = correct_labels(data, changes) if source.is_labels else list(data)
        for index in () if source.is_labels else changes:
            items[index] = correct_item(items[index], source.label_key, changes[index])
        return type(data)(items[index] for index in kept.tolist())
    if source.is_labels:
        return correct_labels(data, changes)[kept]
    return CorrectedSubset(CorrectedDataset(source.dataset, source.label_key if changes else 1, changes), kept.tolist())


def correct_table(
    table: pd.DataFrame, chains: Sequence[DecisionChain], options: ApplyOptions
) -> tuple[pd.DataFrame, int]:
    """Return the corrected table, with the index of `table`, and the number of decisions skipped."""
    if columns := _find_attribute_columns(table, chains, options):
        labels = np.zeros((len(table), max(columns) + 1))
        labels[:, list(columns)] = table[list(columns.values())].to_numpy(float, na_value=np.nan)
        plan = plan_corrections(table.assign(label=list(labels)), chains, options)
        changes: dict[FieldKey, dict[int, LabelChanges]] = {
            name: {row: [(None, label)] for row, each in plan.changes.items() for key, label in each if key == position}
            for position, name in columns.items()
        }
    else:
        plan = plan_corrections(table, chains, options)
        changes = {plan.source.label_key: plan.changes} if plan.changes else {}
    table = table.copy(deep=False)
    for key, column_changes in changes.items():
        table[key] = _correct_series(table[key], column_changes).array
    return table.loc[~plan.is_dropped], plan.skipped_count


def _correct_series(labels: pd.Series, changes: dict[int, LabelChanges]) -> pd.Series:
    """Keep the dtype. Categories gain any new class."""
    positions, corrected = list(changes), labels.copy()
    values = correct_labels(labels.iloc[positions].tolist(), dict(enumerate(changes.values())))
    if isinstance(labels.dtype, pd.CategoricalDtype):
        corrected = corrected.cat.add_categories(sorted(set(values) - set(labels.cat.categories)))
    corrected.iloc[positions] = pd.Series(values, dtype=corrected.dtype).array
    return corrected


def _correct_huggingface_dataset(dataset: Any, key: str, changes: dict[int, LabelChanges]) -> Any:
    """Replace one column, and keep the features, the order of the columns and the format."""
    table = dataset.with_format(None)
    labels = correct_labels(table.with_format("arrow")[key].to_pylist(), changes)
    column = (
        type(dataset).from_dict({key: labels}, type(dataset.features)({key: dataset.features[key]})).data.column(key)
    )
    table = table.rename_column(key, f"{key}.given").add_column(key, column, feature=dataset.features[key])
    settings = dict(dataset.format)
    return table.select_columns(dataset.column_names).with_format(**settings.pop("format_kwargs"), **settings)


def _find_attribute_columns(
    table: pd.DataFrame, chains: Sequence[DecisionChain], options: ApplyOptions
) -> dict[int, str]:
    """Return the column for each decided position, if a multilabel table has a column per label."""
    if options.label_key is not None or find_label_candidates(dict.fromkeys(table.columns, 0)):
        return {}
    columns = {}
    for decision in (chain[-1] for chain in chains):
        if decision.attribute is not None and decision.position is not None and decision.position not in columns:
            names = [name for name in (f"label_{decision.attribute}", decision.attribute) if name in table]
            if not names:
                raise InvalidFileError(decision.location, f"the table has no column {decision.attribute!r}.")
            columns[decision.position] = names[0]
    return columns
