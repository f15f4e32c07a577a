"""Finding reviewed samples by id or path, where no fingerprint can be compared."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pandas as pd

from cj_lightning.corrections.decisions import ReviewDecision
from cj_lightning.corrections.fingerprint_matching import Evidence, Match, is_same_path
from cj_lightning.corrections.label_resolution import LabelResolver
from cj_lightning.corrections.merging import DecisionChain
from cj_lightning.data.fingerprints import DatasetFingerprint, get_file_names
from cj_lightning.data.sample_ids import parse_id_texts
from cj_lightning.utilities.csv_format import parse_integer

# Takes a number of labels. Yields the label sequences of that length that a fingerprint may have hashed, indexed by
# id, or nothing if they cannot be known.
type LabelSequences = Callable[[int], Iterable[pd.Series]]

_DUPLICATE_ID = -2


def find_ids(ids: Sequence[str], indices_by_id: pd.Series) -> np.ndarray:
    """Return the index for each id as a file spells it: -1 if it is unknown, and -2 if several samples have it."""
    if indices_by_id.index.has_duplicates:
        groups = indices_by_id.groupby(level=0, sort=False)
        indices_by_id = groups.first().mask(groups.nunique() > 1, _DUPLICATE_ID)
    known_ids = indices_by_id.index
    rows = known_ids.get_indexer(pd.Index(parse_id_texts(ids) if known_ids.dtype.kind == "i" else ids))
    if len(others := np.flatnonzero(rows < 0)):  # such as 12.0 for 12
        integers = [parse_integer(ids[row]) for row in others.tolist()]
        keys = [each if each is None or known_ids.dtype.kind == "i" else str(each) for each in integers]
        rows[others] = known_ids.get_indexer(pd.Index(keys, dtype=object))
    return np.append(indices_by_id.to_numpy(), -1)[rows]


def match_ids(chains: Sequence[DecisionChain], indices_by_id: pd.Series, evidence: Evidence) -> list[Match]:
    indices = find_ids([chain[0].id for chain in chains], indices_by_id).tolist()
    return [_create_match(chain, index, evidence) for chain, index in zip(chains, indices, strict=True)]


def match_paths(chains: Sequence[DecisionChain], paths: Sequence[str]) -> list[Match]:
    """Match each chain's path, or else its id, to the one of `paths` that names the same file."""
    indices_by_name = defaultdict(list)
    for index, name in enumerate(get_file_names(paths)):
        indices_by_name[name].append(index)
    matches, reviewed_paths = [], [chain[-1].path or chain[-1].id for chain in chains]
    for chain, path, name in zip(chains, reviewed_paths, get_file_names(reviewed_paths), strict=True):
        indices = [each for each in indices_by_name.get(name, ()) if is_same_path(path, paths[each])]
        index = indices[0] if len(indices) == 1 else _DUPLICATE_ID if indices else -1
        matches.append(_create_match(chain, index, Evidence.IDENTIFIER))
    return matches


def match_indices(chains: Sequence[DecisionChain], indices_by_id: pd.Series, versions: set[str]) -> list[Match]:
    """Match ids that are indices of a dataset version, if it is among the verified `versions`.

    Steps that only their id has joined must all be verified.
    """
    verified_ids: list[str | None] = []
    for chain in chains:
        ids = [step.id for step in chain if step.dataset_fingerprint in versions]
        is_verified = ids and all(
            step.fingerprint or not step.dataset_fingerprint or step.dataset_fingerprint in versions for step in chain
        )
        verified_ids.append(ids[0] if is_verified else None)
    indices = find_ids([each or "" for each in verified_ids], indices_by_id).tolist()
    return [
        Match(chain, -1, Evidence.STALE) if each is None else _create_match(chain, index, Evidence.IDENTIFIER)
        for chain, each, index in zip(chains, verified_ids, indices, strict=True)
    ]


def group_by_version(chains: Iterable[DecisionChain]) -> dict[str, list[ReviewDecision]]:
    """Group the decisions by the fingerprint of the dataset that they were made for, if they have one."""
    groups = defaultdict(list)
    for chain in chains:
        for step in chain:
            if step.dataset_fingerprint is not None:
                groups[step.dataset_fingerprint].append(step)
    return {text: steps for text, steps in groups.items() if DatasetFingerprint.parse(text)}


def verify_versions(
    versions: dict[str, list[ReviewDecision]], length: int, read_labels: LabelSequences, resolver: LabelResolver
) -> set[str]:
    """Return the versions that are this dataset. Where their labels cannot be compared, an equal length suffices."""
    groups: dict[int, dict[str, list[ReviewDecision]]] = defaultdict(dict)  # by the number of hashed labels
    for text, steps in versions.items():
        if (fingerprint := DatasetFingerprint.parse(text)) and fingerprint.length == length:
            groups[fingerprint.label_count][text] = steps
    verified: set[str] = set()
    for label_count, group in groups.items():
        found: set[str] | None = None
        for labels in read_labels(label_count) if label_count else ():
            if len(found := (found or set()) | _replay_rounds(group, labels, length, resolver)) == len(group):
                break
        verified |= group.keys() if found is None else found
    return verified


def _replay_rounds(
    versions: dict[str, list[ReviewDecision]], labels: pd.Series, length: int, resolver: LabelResolver
) -> set[str]:
    """Return the versions that have `labels`, after applying or reverting the decisions of any rounds."""
    states, pending = [labels], dict(versions)
    for state in states:  # grows by the labels before and after each verified round
        version = DatasetFingerprint.compute(length, state.to_numpy()).format()
        for text, steps in list(pending.items()):
            before = state if text == version else _write_labels(state, steps, "given", resolver)
            if text == version or DatasetFingerprint.compute(length, before.to_numpy()).format() == text:
                del pending[text]
                if not pending:
                    return set(versions)
                states += [before, _write_labels(before, steps, "label", resolver)]
    return versions.keys() - pending.keys()


def _write_labels(labels: pd.Series, steps: list[ReviewDecision], role: str, resolver: LabelResolver) -> pd.Series:
    values = labels.to_numpy(copy=True)
    rows = find_ids([step.id for step in steps], pd.Series(np.arange(len(labels)), labels.index))
    for row, step in zip(rows.tolist(), steps, strict=True):
        if row >= 0 and isinstance(
            value := resolver.encode(getattr(step, role)), str if values.dtype == object else int
        ):
            values[row] = value
    return pd.Series(values, labels.index, dtype=values.dtype)


def _create_match(chain: DecisionChain, index: int, evidence: Evidence) -> Match:
    if index >= 0:
        return Match(chain, index, evidence)
    return Match(chain, -1, Evidence.AMBIGUOUS if index == _DUPLICATE_ID else Evidence.MISSING)
