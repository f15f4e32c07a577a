"""Fingerprints of samples and datasets. docs/formats.md defines their text, which is a stored format."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence, Sized
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from xxhash import xxh3_64_intdigest as hash_bytes
lazy import pandas as pd

from cj_lightning.data.content_hashes import hash_column, hash_file, hash_text, hash_values
from cj_lightning.data.dataset_items import FieldKey
from cj_lightning.data.dataset_views import unwrap_dataset
from cj_lightning.data.stored_samples import StoredSamples, read_stored_samples

_SAMPLE_PATTERN = re.compile(r"([ftari])([0-9a-f]{16})([0-9a-f]{8})?(?:-([0-9]{1,9})-([0-9a-f]{8}))?")
_DATASET_PATTERN = re.compile(r"n([0-9]{1,12})-([0-9]{1,12})-([0-9a-f]{8})")
_COLLISION_SUFFIX = re.compile(r"~[0-9]+(?=\.[^.]*\Z|\Z)")  # `cj-lightning apply` writes 1~2.jpg if 1.jpg exists
_MAX_COMPARED_FILE_COUNT = 20_000
_IDENTITY_ROW_COUNT = 32
_MIN_DISTINCT_FRACTION = 0.5


class ContentKind(StrEnum):
    """What a fingerprint hashes, in order of preference. Only fingerprints of one kind are comparable."""

    FILE = "f"
    TEXT = "t"
    INPUT = "a"
    RECORD = "r"
    ID = "i"


class Fingerprint(NamedTuple):
    kind: str
    key: int  # the hash of the content, or of a file's name
    file_hash: int = 0  # 0 unless the sample is a readable file
    copy_tag: int | None = None  # distinguishes samples with equal content; None if the content is unique
    copy_count: int = 1  # of the samples with this content and label; 0 if unknown

    @classmethod
    def parse(cls, text: str | None) -> Self | None:
        """Return None for other text, such as a user's own column of that name."""
        if not text or not (match := _SAMPLE_PATTERN.fullmatch(text)):
            return None
        kind, key, file_hash, count, tag = match.groups()
        return cls(kind, int(key, 16), int(file_hash or "0", 16), int(tag, 16) if tag else None, int(count or 1))

    def format(self) -> str:
        text = f"{self.kind}{self.key:016x}{self.file_hash:08x}" if self.file_hash else f"{self.kind}{self.key:016x}"
        return text if self.copy_tag is None else f"{text}-{self.copy_count}-{self.copy_tag:08x}"


class DatasetFingerprint(NamedTuple):
    """A dataset's length, and a hash of `label_count` of its labels, which renaming the classes does not change."""

    length: int
    label_count: int
    label_hash: int

    @classmethod
    def compute(cls, length: int, labels: np.ndarray | None) -> Self:
        codes = pd.factorize(np.zeros(0) if labels is None else labels, use_na_sentinel=False)[0]
        return cls(length, len(codes), hash_bytes(codes.astype("<i4")) >> 32)

    @classmethod
    def parse(cls, text: str | None) -> Self | None:
        match = _DATASET_PATTERN.fullmatch(text or "")
        return cls(int(match[1]), int(match[2]), int(match[3], 16)) if match else None

    def format(self) -> str:
        return f"n{self.length}-{self.label_count}-{self.label_hash:08x}"


class FingerprintIndex:
    """The fingerprints of one kind for a dataset. `keys` covers every sample; files are read only on request."""

    def __init__(self, kind: str, keys: np.ndarray, labels: np.ndarray | None, paths: list[str] | None) -> None:
        self.kind, self.keys, self.labels, self.paths = kind, keys, labels, paths
        self._file_hashes: dict[int, int] = {}
        self._fingerprints: dict[int, str] = {}

    @classmethod
    def build(cls, samples: StoredSamples, kind: ContentKind) -> Self | None:
        """Return None if the dataset has no content of this kind."""
        if not (fields := _get_content_fields(samples, kind)):
            return None
        if kind is not ContentKind.FILE:
            return cls(kind.value, _hash_fields(samples, fields, np.arange(samples.count)), samples.labels, None)
        paths = samples.read_field(fields[0])
        return cls(kind.value, _hash_file_names(paths), samples.labels, paths)

    @classmethod
    def build_preferred(cls, samples: StoredSamples) -> Self | None:
        """Use the first kind of content that tells most samples apart."""
        for index in filter(None, (cls.build(samples, kind) for kind in ContentKind)):
            min_count = _MIN_DISTINCT_FRACTION * samples.count
            if len(pd.unique(index.keys)) >= min_count or index._distinct_path_count >= min_count:
                return index
        return None

    @property
    def has_unique_paths(self) -> bool:
        return self.paths is not None and self._distinct_path_count == len(self.paths)

    def get_state(self) -> dict[str, Any]:
        """Include the fingerprints that were read so far, since their files may be moved later."""
        return {"kind": self.kind, "keys": self.keys, "fingerprints": list(self._fingerprints.items())}

    @classmethod
    def from_state(cls, state: dict[str, Any], labels: np.ndarray | None, paths: list[str] | None) -> Self:
        index = cls(state["kind"], state["keys"], labels, paths if state["kind"] == ContentKind.FILE else None)
        index._fingerprints = dict(state["fingerprints"])
        return index

    @property
    def has_row_numbers(self) -> bool:
        """Whether the content is 0, 1, 2, ..., which may have been regenerated for another version of the data."""
        rows = np.linspace(0, len(self.keys) - 1, _IDENTITY_ROW_COUNT, dtype=np.int64)
        return self.keys[rows].tolist() == hash_values(rows)

    def get_file_hash(self, index: int) -> int:
        if self.paths is None:
            return 0
        if (file_hash := self._file_hashes.get(index)) is None:
            file_hash = self._file_hashes[index] = hash_file(self.paths[index])
        return file_hash

    def get_copy_tag(self, index: int) -> int:
        """Hash the relative path if it is unique, else the index in this exact sequence of contents."""
        if self.paths is not None and self.has_unique_paths:
            return hash_text(self.paths[index][self._root_length :].replace("\\", "/")) >> 32
        return hash_bytes(b"%d" % index, self._sequence_hash) >> 32

    def group_by_key(self, keys: np.ndarray) -> dict[int, list[int]]:
        """Return the indices of the samples that have each of `keys`."""
        indices = np.flatnonzero(pd.Index(self.keys).isin(keys))
        groups = defaultdict(list)
        for key, index in zip(self.keys[indices].tolist(), indices.tolist(), strict=True):
            groups[key].append(index)
        return groups

    def format_fingerprints(self, indices: np.ndarray) -> list[str]:
        if new_indices := set(indices.tolist()) - self._fingerprints.keys():
            self._fingerprints |= {index: each.format() for index, each in self._compute_fingerprints(new_indices)}
        return [self._fingerprints[index] for index in indices.tolist()]

    def _compute_fingerprints(self, indices: set[int]) -> Iterator[tuple[int, Fingerprint]]:
        for key, group in self.group_by_key(self.keys[list(indices)]).items():
            if len(group) == 1:
                yield group[0], Fingerprint(self.kind, key, self.get_file_hash(group[0]))
                continue
            compared = group if self._can_compare_copies else []
            file_hashes = list(map(self.get_file_hash, compared))
            copy_counts = Counter(file_hashes)
            label_counts = Counter(zip(file_hashes, map(self._get_label, compared), strict=True))
            for index in indices.intersection(group):
                file_hash = self.get_file_hash(index)
                copies = (self.get_copy_tag(index), label_counts[file_hash, self._get_label(index)])
                yield index, Fingerprint(self.kind, key, file_hash, *(() if copy_counts[file_hash] == 1 else copies))

    def _get_label(self, index: int) -> object:
        return None if self.labels is None else self.labels[index]

    @cached_property
    def _can_compare_copies(self) -> bool:
        """Whether few enough files share a name to read them all. Otherwise each may have a copy."""
        return self.paths is None or pd.Index(self.keys).duplicated(keep=False).sum() <= _MAX_COMPARED_FILE_COUNT

    @cached_property
    def _distinct_path_count(self) -> int:
        return len(set(self.paths or ()))

    @cached_property
    def _root_length(self) -> int:
        first, last = min(self.paths or [""]), max(self.paths or [""])
        length = next((index for index, pair in enumerate(zip(first, last, strict=False)) if len(set(pair)) > 1), 0)
        return max(first.rfind(separator, 0, length) for separator in ("/", os.sep)) + 1

    @cached_property
    def _sequence_hash(self) -> int:
        return hash_bytes(self.keys.astype("<u8"))


def identify_dataset(dataset: Sized) -> str:
    """Return the length and a sample of the content of the underlying dataset, without its labels or location."""
    samples = read_stored_samples(unwrap_dataset(dataset).base)
    rows = np.linspace(0, samples.count - 1, min(samples.count, _IDENTITY_ROW_COUNT), dtype=np.int64)
    hashes: list[int] = []
    for index in filter(None, (FingerprintIndex.build(samples.select(rows), kind) for kind in ContentKind)):
        hashes += [*index.keys.tolist(), *map(index.get_file_hash, range(len(rows)))]
        if index.kind == ContentKind.FILE:  # other fields may repeat the root directory
            break
    return f"{samples.count}-{hash_bytes(np.array(hashes, '<u8')):016x}"


def _get_content_fields(samples: StoredSamples, kind: ContentKind) -> Sequence[FieldKey]:
    match kind:
        case ContentKind.FILE:
            return [] if samples.path_field is None else [samples.path_field]
        case ContentKind.TEXT:
            return samples.text_fields
        case ContentKind.INPUT | ContentKind.RECORD:
            return samples.content_fields if samples.has_named_input == (kind is ContentKind.INPUT) else []
        case ContentKind.ID:
            return [] if samples.id_field is None else [samples.id_field]


def _hash_fields(samples: StoredSamples, fields: Sequence[FieldKey], indices: np.ndarray) -> np.ndarray:
    """Combine the columns in the order of their names, so that reordering them changes nothing."""
    keys = np.zeros(len(indices), np.uint64)
    for key in sorted(fields, key=str):
        keys = keys * np.uint64(0x9E3779B97F4A7C15) + hash_column(samples.fields[key], indices)
    return keys


def get_file_names(paths: Iterable[str]) -> list[str]:
    """Split at the separators of every platform."""
    return [(path.replace("\\", "/") if "\\" in path else path).rpartition("/")[2] for path in paths]


def _hash_file_names(paths: list[str]) -> np.ndarray:
    names = [_COLLISION_SUFFIX.sub("", name) if "~" in name else name for name in get_file_names(paths)]
    return np.array(hash_values(names), np.uint64)
