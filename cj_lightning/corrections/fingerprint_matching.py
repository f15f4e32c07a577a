"""Finding reviewed samples by their fingerprints, wherever they are now."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from cj_lightning.corrections.label_resolution import LabelResolver
from cj_lightning.corrections.merging import DecisionChain
from cj_lightning.data.fingerprints import ContentKind, Fingerprint, FingerprintIndex


class Evidence(Enum):
    """Why a sample is taken to be the reviewed one, or why there is none."""

    CONTENT = auto()  # no other sample had this content
    IDENTIFIER = auto()  # a path, the user's id, or an index in a dataset that shows no change
    INDEX = auto()  # an index, which only the reviewed label can confirm
    MISSING = auto()
    AMBIGUOUS = auto()  # several samples have this content
    STALE = auto()  # an index in another version of the dataset


class Match(NamedTuple):
    chain: DecisionChain
    sample_index: int  # in the underlying dataset; -1 if there is none
    evidence: Evidence


def match_fingerprints(
    chains: Sequence[DecisionChain], get_index: Callable[[str], FingerprintIndex | None], resolver: LabelResolver
) -> tuple[list[Match], list[DecisionChain]]:
    """Return a match for each chain whose kind of fingerprint the dataset has, and the other chains."""
    groups: dict[str, list[tuple[Fingerprint, DecisionChain]]] = defaultdict(list)
    matches, other_chains = [], []
    for chain in chains:
        for step in chain:
            if fingerprint := Fingerprint.parse(step.fingerprint):
                groups[fingerprint.kind].append((fingerprint, chain))
                break
        else:
            other_chains.append(chain)
    for kind, group in groups.items():
        index = get_index(kind)
        if index is None or (index.has_row_numbers and all(chain[0].dataset_fingerprint for _, chain in group)):
            other_chains += (chain for _, chain in group)
        else:
            matches += _FingerprintMatcher(index, resolver, group).match_all()
    return matches, other_chains


def is_same_path(first: str, second: str) -> bool:
    """Whether the paths are equal, or one is the other relative to some directory."""
    shorter, longer = sorted((posixpath.normpath(path.replace("\\", "/")) for path in (first, second)), key=len)
    return longer == shorter or longer.endswith(f"/{shorter}")


class _FingerprintMatcher:
    def __init__(
        self, index: FingerprintIndex, resolver: LabelResolver, entries: list[tuple[Fingerprint, DecisionChain]]
    ) -> None:
        self._index, self._resolver, self._entries = index, resolver, entries
        self._groups = index.group_by_key(np.array([fingerprint.key for fingerprint, _ in entries], np.uint64))
        self._indices_by_tag: dict[int, dict[int, int]] = {}  # by key

    def match_all(self) -> list[Match]:
        matches = []
        copies: dict[tuple[object, ...], dict[Fingerprint, list[DecisionChain]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for fingerprint, chain in self._entries:
            if (match := self._match_exactly(fingerprint, chain)) is not None:
                matches.append(match)
            else:
                copies[*fingerprint[:3], self._encode_given(chain)][fingerprint].append(chain)
        for chains_by_fingerprint in copies.values():
            matches += self._match_copies(chains_by_fingerprint)
        return matches

    def _match_exactly(self, fingerprint: Fingerprint, chain: DecisionChain) -> Match | None:
        """Return None if only the labels of the samples with this content can decide."""
        group = self._groups.get(fingerprint.key, [])
        if fingerprint.copy_tag is not None:
            index = self._find_tagged_index(fingerprint)
            if index is None or not self._has_content(index, fingerprint, chain):
                return None
            # Copies that swap their indices keep their tags, unless those are paths.
            is_certain = self._index.has_unique_paths or self._has_label(index, self._encode_given(chain))
            return Match(chain, index, Evidence.IDENTIFIER) if is_certain else None
        candidates = [index for index in group if self._has_content(index, fingerprint, chain)]
        if len(candidates) > 1:  # a copy was added
            candidates = [index for index in candidates if self._has_path(index, chain)]
            return Match(chain, candidates[0], Evidence.IDENTIFIER) if len(candidates) == 1 else None
        if not candidates:
            return Match(chain, -1, Evidence.MISSING)
        if self._index.paths is None:
            is_content = fingerprint.kind != ContentKind.ID
        else:
            is_content = fingerprint.file_hash == self._index.get_file_hash(candidates[0]) != 0
        return Match(chain, candidates[0], Evidence.CONTENT if is_content else Evidence.IDENTIFIER)

    def _match_copies(self, chains_by_fingerprint: dict[Fingerprint, list[DecisionChain]]) -> list[Match]:
        """Match reviewed samples of equal content and label, if all of them remain and were decided alike."""
        (fingerprint, (chain, *_)), *_ = chains_by_fingerprint.items()
        samples, given = list(chains_by_fingerprint.values()), self._encode_given(chain)
        copies = [
            index for index in self._groups.get(fingerprint.key, []) if self._has_content(index, fingerprint, chain)
        ]
        candidates = [index for index in copies if self._has_label(index, given)]
        outcomes = {
            frozenset((each[-1].position, each[-1].action, each[-1].label) for each in chains) for chains in samples
        }
        tagged_indices = [self._find_tagged_index(each) for each in chains_by_fingerprint]
        if not candidates:  # each copy is corrected already, or deleted
            return [
                self._match_corrected_copy(each, copies, tagged_index)
                for chains, tagged_index in zip(samples, tagged_indices, strict=True)
                for each in chains
            ]
        is_complete = len(outcomes) == 1 and len(candidates) == len(samples) == fingerprint.copy_count
        if not is_complete or not set(copies).isdisjoint(tagged_indices):
            return [Match(each, -1, Evidence.AMBIGUOUS) for chains in samples for each in chains]
        pairs = zip(samples, candidates, strict=True)
        return [Match(each, index, Evidence.IDENTIFIER) for chains, index in pairs for each in chains]

    def _match_corrected_copy(self, chain: DecisionChain, copies: list[int], tagged_index: int | None) -> Match:
        label = self._resolver.encode(chain[-1].label)
        corrected = [index for index in copies if self._has_label(index, label)]
        index = tagged_index if tagged_index in copies else next(iter(corrected), None)
        return Match(chain, -1, Evidence.MISSING) if index is None else Match(chain, index, Evidence.IDENTIFIER)

    def _find_tagged_index(self, fingerprint: Fingerprint) -> int | None:
        if fingerprint.key not in self._indices_by_tag:
            group = self._groups.get(fingerprint.key, [])
            self._indices_by_tag[fingerprint.key] = {self._index.get_copy_tag(index): index for index in group}
        return None if fingerprint.copy_tag is None else self._indices_by_tag[fingerprint.key].get(fingerprint.copy_tag)

    def _has_content(self, index: int, fingerprint: Fingerprint, chain: DecisionChain) -> bool:
        """If a file was readable only then or only now, the whole path must agree."""
        file_hash = self._index.get_file_hash(index)
        return file_hash == fingerprint.file_hash or (
            0 in (file_hash, fingerprint.file_hash) and self._has_path(index, chain)
        )

    def _has_path(self, index: int, chain: DecisionChain) -> bool:
        paths = self._index.paths
        return paths is not None and any(step.path and is_same_path(step.path, paths[index]) for step in chain)

    def _has_label(self, index: int, label: object) -> bool:
        return self._resolver.labels is None or self._resolver.labels[index] == label

    def _encode_given(self, chain: DecisionChain) -> object:
        return None if self._resolver.labels is None else self._resolver.encode(chain[0].given)
