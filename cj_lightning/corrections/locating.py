"""Finding the sample of each decision in the data that `apply` corrects, or refusing."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd

from cj_lightning.corrections.fingerprint_matching import Evidence, Match, match_fingerprints
from cj_lightning.corrections.id_matching import (
    group_by_version,
    match_ids,
    match_indices,
    match_paths,
    verify_versions,
)
from cj_lightning.corrections.label_checks import has_reviewed_label
from cj_lightning.corrections.label_resolution import LabelResolver
from cj_lightning.corrections.merging import DecisionChain, build_chains, get_split
from cj_lightning.corrections.sources import CorrectionSource
from cj_lightning.data.fingerprints import ContentKind, DatasetFingerprint, FingerprintIndex
from cj_lightning.data.sample_catalog import IdSource, read_ids
from cj_lightning.utilities.csv_format import parse_integer
from cj_lightning.utilities.exceptions import AmbiguousInputError, Argument, InvalidFileError, MessagePart, warn

MissingPolicy = Literal["error", "skip"]


def locate_samples(
    chains: Sequence[DecisionChain], source: CorrectionSource, resolver: LabelResolver, ids: IdSource | None
) -> list[Match]:
    """Return a match for each chain: by fingerprint if the data has that kind of content, else by id or path."""

    def build_index(kind: str) -> FingerprintIndex | None:
        is_overridden = kind == ContentKind.ID and ids is not None
        return None if is_overridden else FingerprintIndex.build(source.samples, ContentKind(kind))

    matches, remaining = match_fingerprints(chains, build_index, resolver)
    if ids is not None:
        remaining += (match.chain for match in matches if match.evidence is Evidence.AMBIGUOUS)
        matches = [match for match in matches if match.evidence is not Evidence.AMBIGUOUS]
        is_sequence = not (isinstance(ids, str | int) or callable(ids))
        return matches + match_ids(
            remaining, read_ids(source.data if is_sequence else source.dataset, ids), Evidence.INDEX
        )
    if remaining and (path_field := source.samples.path_field) is not None:
        named = [chain for chain in remaining if chain[-1].path or parse_integer(chain[-1].id) is None]
        path_matches = match_paths(named, source.samples.read_field(path_field)) if named else []
        # Without a dataset fingerprint, `path` may be the user's own column.
        if any(match.sample_index >= 0 or match.chain[-1].dataset_fingerprint for match in path_matches):
            matches += path_matches
            remaining = [chain for chain in remaining if not chain[-1].path and parse_integer(chain[-1].id) is not None]
    return matches + (_match_by_numbering(remaining, chains, source, resolver) if remaining else [])


def _match_by_numbering(
    chains: list[DecisionChain], all_chains: Sequence[DecisionChain], source: CorrectionSource, resolver: LabelResolver
) -> list[Match]:
    """Try each meaning of an id, and use the only one that the dataset's fingerprint and labels allow."""
    versions = group_by_version(all_chains)
    versioned: list[DecisionChain] = []
    unversioned: list[DecisionChain] = []
    for chain in chains:
        (versioned if any(step.dataset_fingerprint in versions for step in chain) else unversioned).append(chain)
    id_maps = list(source.iterate_id_maps())
    if source.subset.indices is not None and versioned:  # `audit` numbers the rows that it receives
        id_maps.append(pd.Series(source.get_subset_indices()))
    versioned_options, unversioned_options = [], []
    for id_map in id_maps:
        is_numbering = (
            versions
            and id_map.index.dtype.kind == "i"
            and id_map.index.sort_values().equals(pd.RangeIndex(len(id_map)))
        )
        read_labels = partial(source.iterate_label_sequences, id_map)
        verified = verify_versions(versions, len(id_map), read_labels, resolver) if is_numbering else set()
        versioned_options.append(match_indices(versioned, id_map, verified))
        unversioned_options.append((match_ids(unversioned, id_map, Evidence.INDEX), bool(verified)))
    matches = _select_numbering(versioned_options, source, resolver)
    if versions and not any(is_verified for _, is_verified in unversioned_options):
        # The other decisions show that the dataset has changed, so a bare index names no sample.
        return matches + [Match(chain, -1, Evidence.STALE) for chain in unversioned]
    return matches + _select_numbering([option for option, _ in unversioned_options], source, resolver)


def _select_numbering(options: list[list[Match]], source: CorrectionSource, resolver: LabelResolver) -> list[Match]:
    distinct = {tuple(match.sample_index for match in option): option for option in reversed(options)}
    counts = {indices: sum(index >= 0 for index in indices) for indices in distinct}
    plausible = [option for indices, option in distinct.items() if counts[indices] > max(counts.values()) / 2]
    if len(plausible) < 2:
        return next(iter(plausible), options[0])
    consistent = [
        option
        for option in plausible
        if all(has_reviewed_label(match, source, resolver) for match in option if match.sample_index >= 0)
    ]
    if len(consistent) > 1:
        raise AmbiguousInputError(
            "The ids of these decisions could be positions, indices of an underlying dataset, or your own ids, and the "
            "reviewed labels do not tell which. Pass ",
            *(Argument("ids"), ": the id column's name, or the id of each sample, such as range(len(dataset))."),
            parameter="ids",
        )
    return (consistent or plausible)[-1]


def select_split(matches: list[Match]) -> list[Match]:
    """Of several splits' decisions, keep those of each split with a sample here. That requires fingerprints."""
    splits = sorted({split for match in matches if (split := get_split(match.chain)) is not None})
    if len(splits) < 2:
        return matches
    if not all(match.chain[-1].fingerprint for match in matches if match.sample_index >= 0):
        problem = f"These decisions were made for {' and '.join(map(repr, splits))}."
        raise AmbiguousInputError(
            f"{problem} Pass this dataset's split: ", Argument("split", splits[0]), ".", parameter="split"
        )
    found_splits = {get_split(match.chain) for match in matches if match.sample_index >= 0}
    return [match for match in matches if get_split(match.chain) in (None, *found_splits)] if found_splits else matches


def require_samples(
    matches: list[Match], source: CorrectionSource, on_missing: MissingPolicy
) -> tuple[list[Match], int]:
    """Return the matches that are in `source.dataset`, one per label, and the number of decisions skipped."""
    found = [match for match in matches if match.sample_index >= 0]
    failures = [match for match in matches if match.sample_index < 0]
    if found:  # a sample that was dropped and is gone needs no change
        failures = [each for each in failures if not _is_applied_drop(each)]
    failures.sort(key=lambda match: match.evidence is not Evidence.STALE)
    if failures and (on_missing == "error" or failures[0].evidence is Evidence.STALE):
        count = sum(match.evidence is failures[0].evidence for match in failures)
        raise InvalidFileError(
            failures[0].chain[-1].location, *_describe_failure(failures[0], count, len(matches), source)
        )
    if failures:
        warn(
            f"Skipped {len(failures):,} of {len(matches):,} decisions, whose samples are not in the dataset or cannot "
            f"be told from a copy. The first is in {failures[0].chain[-1].location}."
        )
    indices = np.array([match.sample_index for match in found], np.int64)
    is_checked = (
        on_missing == "error" and not source.is_corrected and not any(each.chain[-1].fingerprint for each in found)
    )
    if found and is_checked and not np.isin(indices, source.get_subset_indices()).any():
        raise InvalidFileError(
            found[0].chain[0].location,
            f"none of the {len(found):,} reviewed samples is in this Subset, so the decisions were made for another "
            "split. Apply them to that split, or to the whole dataset.",
        )
    found = [match for match, position in zip(found, source.positions[indices].tolist(), strict=True) if position >= 0]
    return found if pd.Index(indices).is_unique else _merge_matches(found), len(failures)


def _is_applied_drop(match: Match) -> bool:
    return match.evidence is Evidence.MISSING and match.chain[-1].action == "drop" and bool(match.chain[-1].fingerprint)


def _describe_failure(match: Match, count: int, total: int, source: CorrectionSource) -> tuple[MessagePart, ...]:
    decision, length = match.chain[-1], source.samples.count
    sample, tally = decision.path or f"id {decision.id!r}", f"({count:,} of {total:,} decisions)"
    skip = ("pass ", Argument("on_missing", "skip"))
    if match.evidence is Evidence.STALE:
        reviewed = DatasetFingerprint.parse(decision.dataset_fingerprint)
        change = (
            "other labels"
            if reviewed is None or reviewed.length == length
            else f"{reviewed.length:,} samples, not {length:,}"
        )
        problem = f"{sample} is an index of a dataset that had {change}, so it may now name another sample {tally}."
        return (
            f"{problem} Apply the decisions to the reviewed data, or pass each sample's former index as ",
            Argument("ids"),
            ".",
        )
    if match.evidence is Evidence.AMBIGUOUS:
        return f"{sample} matches several samples {tally}. Pass unique ", Argument("ids"), ", or ", *skip, "."
    if decision.fingerprint is None and decision.path is None:
        problem = f"{sample} is not in the dataset. Its indices are 0 to {length - 1}; for other ids, pass "
        return problem, Argument("ids", "..."), f". If samples were deleted {tally}, ", *skip, "."
    problem = f"{sample} is not in the dataset, or its content has changed {tally}."
    if count == total:
        return (f"{problem} The decisions were made for other data.",)
    return f"{problem} If these samples were deleted, ", *skip, "."


def _merge_matches(matches: list[Match]) -> list[Match]:
    """Join the decisions that name one label in different ways, such as before and after its file was moved."""
    groups = defaultdict(list)
    for match in matches:
        groups[match.sample_index, match.chain[-1].position].append(match)
    merged = []
    for first, *others in groups.values():
        if others:
            names = {"id": first.chain[-1].id, "split": None, "fingerprint": None, "dataset_fingerprint": None}
            [chain] = build_chains(replace(step, **names) for each in (first, *others) for step in each.chain)  # type: ignore[arg-type]
            first = first._replace(chain=chain)
        merged.append(first)
    return merged
