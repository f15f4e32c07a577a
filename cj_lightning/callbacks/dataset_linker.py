"""Links each pass's result to the samples of its dataset."""

from dataclasses import replace

import pandas as pd

from cj_lightning.callbacks.extraction.selectors import FieldSelectors
from cj_lightning.corrections.corrections import Corrections
from cj_lightning.data.dataset_views import is_map_style, unwrap_dataset
from cj_lightning.data.fingerprints import identify_dataset
from cj_lightning.data.sample_catalog import DatasetCatalog, IdSource, create_index_catalog, link_custom_ids, read_ids
from cj_lightning.data.stored_samples import read_stored_samples
from cj_lightning.pipeline.result import AuditResult
from cj_lightning.utilities.exceptions import Argument, InputError


class DatasetLinker:
    """Reads and hashes each split's dataset once, and again only if it is replaced or modified."""

    def __init__(self) -> None:
        self._catalogs: dict[str | None, tuple[object, str, DatasetCatalog]] = {}  # by split, with dataset and identity
        self._assigned_ids: dict[str | None, tuple[str, pd.Series]] = {}  # by split: the identity, and indices by id

    def link(self, result: AuditResult, dataset: object, selectors: FieldSelectors) -> AuditResult:
        if not is_map_style(dataset):
            return result
        base = unwrap_dataset(dataset).base
        identity = identify_dataset(base)
        cached = (each for known, version, each in self._catalogs.values() if known is base and version == identity)
        if (catalog := next(cached, None)) is None:
            label_key = selectors.target if isinstance(selectors.target, str | int) else None
            catalog = DatasetCatalog(read_stored_samples(base, label_key))
            _ = catalog.fingerprints  # so that unreadable content fails here, and not in each later output
        self._catalogs[result.split] = base, identity, catalog
        if selectors.ids is None:
            return result.with_catalog(create_index_catalog(catalog, *result.get_sample_labels()))
        return result.with_catalog(link_custom_ids(catalog, dataset, *result.get_sample_labels()))

    def assign_ids(self, split: str, dataset: object, ids: IdSource) -> None:
        """Raise `InputError` unless the sequence `ids` names this dataset's samples, and no other split's."""
        fix = " Put the ids in the batches and pass their key, or select one split with splits=."
        if not is_map_style(dataset):
            raise InputError("A sequence of ", Argument("ids"), f" needs one map-style dataset per split.{fix}")
        identity, indices_by_id = identify_dataset(unwrap_dataset(dataset).base), read_ids(dataset, ids)
        others = (each for name, each in self._assigned_ids.items() if name != split)
        if not indices_by_id.index.is_unique or any(
            known != identity or not each.equals(indices_by_id) for known, each in others
        ):
            raise InputError("A sequence of ", Argument("ids"), f" must name each sample of all splits once.{fix}")
        self._assigned_ids[split] = identity, indices_by_id

    def rename_ids(self, result: AuditResult) -> AuditResult:
        """Replace the recorded indices with the assigned ids, if there are any."""
        if result.split not in self._assigned_ids:
            return result
        indices_by_id = self._assigned_ids[result.split][1]
        unique = indices_by_id.drop_duplicates()
        ids = unique.index.to_series(index=unique.to_numpy()).loc[result.row_scores.ids].to_numpy()
        catalog = result.catalog and replace(result.catalog, dataset_fingerprint=None, indices_by_id=indices_by_id)
        return replace(result, row_scores=replace(result.row_scores, ids=ids), catalog=catalog)

    def find_reviewed_rows(self, result: AuditResult, corrections: Corrections) -> pd.DataFrame:
        """Match the decisions by the ids that reports show, and return the ids that `result` has."""
        rows = corrections.reviewed(self.rename_ids(result))
        assigned = self._assigned_ids.get(result.split)
        return rows if assigned is None else rows.assign(id=assigned[1].loc[rows["id"]].to_numpy())
