"""Finding the rows of a report that decisions cover."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np
import pandas as pd

from cj_lightning.corrections.fingerprint_matching import Evidence, Match, match_fingerprints
from cj_lightning.corrections.id_matching import group_by_version, match_ids, match_indices, verify_versions
from cj_lightning.corrections.label_resolution import LabelResolver
from cj_lightning.corrections.merging import DecisionChain, get_split
from cj_lightning.data.class_names import ClassReference
from cj_lightning.data.fingerprints import DatasetFingerprint
from cj_lightning.pipeline.result import AuditResult
from cj_lightning.utilities.csv_format import normalize_name
from cj_lightning.utilities.exceptions import warn


def match_rows(chains: Sequence[DecisionChain], report: AuditResult) -> list[tuple[np.ndarray, DecisionChain]]:
    """Return the rows of `report` that each chain covers. Warn if this split's decisions find no sample."""
    scores, adapter = report.row_scores, report.adapter
    sample_codes, ids = pd.factorize(scores.ids)
    rows_by_sample = np.argsort(sample_codes, kind="stable")
    offsets = np.concatenate([[0], np.bincount(sample_codes).cumsum()])
    get_label_index, labels = create_label_lookup(report), adapter.decode_class_codes(scores.given)[1]
    covered = []
    for chain, sample_code, _ in _match_samples(chains, report, ids):
        rows, last = rows_by_sample[offsets[sample_code] : offsets[sample_code + 1]], chain[-1]
        is_covered = (
            np.full(len(rows), last.position is None)
            if scores.position is None
            else scores.position[rows] == last.position
        )
        is_other_position = ~is_covered
        # A mask's given label is that of a region, which varies between runs.
        if chain[0].given is not None and not adapter.aggregates_rows:
            known_labels = {get_label_index(each) for step in chain for each in (step.given, step.label)}
            is_covered &= [label in known_labels for label in labels[rows].tolist()]
        if last.action == "drop" or adapter.aggregates_rows:  # applies to the whole sample
            is_covered |= is_other_position
        if is_covered.any():
            covered.append((rows[is_covered], chain))
    return covered


def create_label_lookup(report: AuditResult) -> Callable[[ClassReference | None], int | None]:
    """Return a function from a decision's class to the report's index. A name outranks an index, which may shift."""
    names = report.adapter.get_value_names(report.class_names)
    indices = {normalize_name(name): index for index, name in enumerate(names) if name != str(index)}
    indices |= {name: index for index, name in enumerate(names) if name != str(index)}

    @cache
    def get_label_index(label: ClassReference | None) -> int | None:
        if label is None or label.name in (None, str(label.index)):
            return None if label is None else label.index
        return indices.get(label.text, indices.get(normalize_name(label.text), label.index))

    return get_label_index


def _match_samples(chains: Sequence[DecisionChain], report: AuditResult, ids: np.ndarray) -> list[Match]:
    """Return the matches in the report, each with the index of its sample in `ids`."""
    catalog, labels = report.catalog, report.get_label_sequence()
    stored_labels = None if catalog is None else catalog.dataset.samples.labels
    resolver = LabelResolver(chains, stored_labels, report.class_names, report.dataset_fingerprint)
    found: list[Match] = []
    remaining, is_any_found = list(chains), False
    if catalog is not None:
        matches, remaining = match_fingerprints(chains, catalog.dataset.get_fingerprint_index, resolver)
        matches = [each for each in matches if each.evidence is Evidence.CONTENT or _is_for_report(each.chain, report)]
        indices = np.array([match.sample_index for match in matches], np.int64)
        codes = pd.Index(catalog.find_indices(ids)).get_indexer(indices).tolist()
        found = [match._replace(sample_index=code) for match, code in zip(matches, codes, strict=True)]
        is_any_found = bool((indices >= 0).any())

    def read_labels(label_count: int) -> Iterator[pd.Series]:
        return (
            pd.Series(each, dtype=each.dtype)
            for each in (stored_labels, labels)
            if each is not None and len(each) == label_count
        )

    remaining = [chain for chain in remaining if _has_split(chain, report)]
    codes_by_id, versions = pd.Series(np.arange(len(ids)), pd.Index(ids, dtype=ids.dtype)), group_by_version(remaining)
    if current := DatasetFingerprint.parse(report.dataset_fingerprint):
        versioned = [chain for chain in remaining if any(step.dataset_fingerprint in versions for step in chain)]
        remaining = [chain for chain in remaining if all(step.dataset_fingerprint not in versions for step in chain)]
        found += match_indices(versioned, codes_by_id, verify_versions(versions, current.length, read_labels, resolver))
    found = [match for match in found + match_ids(remaining, codes_by_id, Evidence.INDEX) if match.sample_index >= 0]
    expected = [chain for chain in chains if chain[-1].action != "drop" and report.split in (None, get_split(chain))]
    if expected and not found and not is_any_found:
        warn(
            f"None of the {len(expected):,} decisions names a sample of this data, so reviewed samples may be flagged "
            f"again. The first, in {expected[0][-1].location}, has the id {expected[0][-1].id!r}. They were made for "
            "other data, or for another version of it."
        )
    return found


def _has_split(chain: DecisionChain, report: AuditResult) -> bool:
    return report.split is None or get_split(chain) in (None, report.split)


def _is_for_report(chain: DecisionChain, report: AuditResult) -> bool:
    """Separate datasets may share paths and ids, so only the same dataset shares them between splits."""
    version = chain[-1].dataset_fingerprint
    return _has_split(chain, report) or (version is not None and version == report.dataset_fingerprint)
