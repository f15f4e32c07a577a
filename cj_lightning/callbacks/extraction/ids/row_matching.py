"""Finds the sample that each row of a batch holds, by comparing their values."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from cj_lightning.callbacks.extraction.ids.columns import TEXT_DTYPE, BatchColumns, SampleColumns

UNKNOWN_SAMPLE = -1
_WINDOW_SIZE = 256  # values compared per sample
_TRIAL_SAMPLE_COUNT = 4
_MIN_ROW_COUNT_FOR_VETO = 8  # in a smaller batch, unrelated fields are often equal

type _Window = tuple[slice, ...]


@lru_cache(4096)
def _get_windows(sample_shape: tuple[int, ...], row_shape: tuple[int, ...], from_end: bool) -> tuple[_Window, _Window]:
    """Return the same strided values of a sample and of a row, which is padded or truncated."""
    sample_window, row_window = [], []
    for sample_size, row_size in zip(sample_shape, row_shape, strict=True):
        size = min(sample_size, row_size)
        step, start = int(size // _WINDOW_SIZE ** (1 / len(row_shape))) + 1, row_size - size if from_end else 0
        sample_window.append(slice(0, size, step))
        row_window.append(slice(start, start + size, step))
    return tuple(sample_window), tuple(row_window)


class _FieldPair(NamedTuple):
    """The hypothesis that `rows` is the padded stack of `samples`, in some order."""

    samples: Sequence[np.ndarray]
    rows: np.ndarray
    is_left_padded: bool

    @property
    def is_content(self) -> bool:
        """A number is not: a recoded label may equal another sample's."""
        return self.rows.ndim > 1 or self.rows.dtype == TEXT_DTYPE

    def proves_order(self) -> bool:
        """Whether each row equals the sample at its index, and most differ from all others. O(batch size)."""
        if len(self.samples) != len(self.rows):
            return False
        row_shape = self.rows.shape[1:]
        for index, sample in enumerate(self.samples):
            sample_window, row_window = _get_windows(sample.shape, row_shape, self.is_left_padded)
            value = sample[sample_window].astype(self.rows.dtype, copy=False)
            if value.tobytes() != self.rows[index][row_window].tobytes():
                return False
        rows = self.rows[:, *_get_windows(row_shape, row_shape, False)[1]]
        return len({row.tobytes() for row in rows}) >= 0.9 * len(rows)

    def has_distinct_values(self) -> bool:
        """False if the samples differ only in length, as masks do. A mask that was extended equals another sample's."""
        longest = _FieldPair(self.samples, max(self.samples, key=np.size)[None], is_left_padded=False)
        return len(self.samples) == 1 or not all(longest._compare(sample).item() for sample in self.samples)

    def compare_all(self) -> np.ndarray | None:
        """Return the (samples, rows) matrix of equality, or None if under half of the rows equal a sample."""
        if not any(self._compare(each).any() for each in self.samples[:: len(self.samples) // _TRIAL_SAMPLE_COUNT + 1]):
            return None
        is_equal = np.stack(list(map(self._compare, self.samples)))
        return is_equal if is_equal.any(0).mean() >= 0.5 else None

    def _compare(self, sample: np.ndarray) -> np.ndarray:
        sample_window, row_window = _get_windows(sample.shape, self.rows.shape[1:], self.is_left_padded)
        expected, actual = sample[sample_window].astype(self.rows.dtype, copy=False), self.rows[:, *row_window]
        return ((actual == expected) | np.isnan(expected)).all(tuple(range(1, actual.ndim)))


def _list_pairs(samples: SampleColumns, batch: BatchColumns) -> Iterator[_FieldPair]:
    for column in samples.values():
        for rows in batch.values():
            if rows.ndim == column[0].ndim + 1 and np.can_cast(column[0].dtype, rows.dtype, "same_kind"):
                for layout in (rows, rows.swapaxes(0, 1)) if rows.ndim > 1 else (rows,):  # batch first, or time first
                    yield _FieldPair(column, layout, is_left_padded=False)
                    if any(sample.shape != layout.shape[1:] for sample in column):
                        yield _FieldPair(column, layout, is_left_padded=True)


@np.errstate(all="ignore")
def find_row_samples(samples: SampleColumns, batch: BatchColumns) -> np.ndarray | None:
    """Return each row's sample index or `UNKNOWN_SAMPLE`, or None if no field that tells samples apart is unchanged."""
    pairs = list(_list_pairs(samples, batch))
    proofs = (pair for pair in pairs if pair.is_content and pair.proves_order() and pair.has_distinct_values())
    if proof := next(proofs, None):
        return np.arange(len(proof.rows))
    content = [(pair, matrix) for pair in pairs if pair.is_content and (matrix := pair.compare_all()) is not None]
    candidates = [_select_longest(matrix, pair) for pair, matrix in content if pair.has_distinct_values()]
    best = max((each for each in candidates if each.explained_size), key=attrgetter("explained_size"), default=None)
    if best is None:
        return None
    is_match = best.is_match
    matrices = [matrix for _, matrix in content] + [pair.compare_all() for pair in pairs if not pair.is_content]
    is_matched, is_square = is_match.any(0), is_match.shape[0] == is_match.shape[1]
    for matrix in (each for each in matrices if each is not None and each.shape == is_match.shape):
        if (is_match & matrix).any(0)[is_matched].all():
            is_match = is_match & matrix  # separates samples with equal content
        elif is_square and len(matrix) >= _MIN_ROW_COUNT_FOR_VETO and matrix.diagonal().all():
            return np.arange(len(matrix))  # only the inputs moved, as in CutMix; an id follows its label
    min_unmoved_fraction = 1 if is_matched.all() else 0.5  # augmented rows match nothing, or a prefix by chance
    if is_square and is_match.diagonal()[is_matched].mean() >= min_unmoved_fraction:
        return np.arange(len(is_match))
    return _assign_samples(is_match, samples)


class _Candidate(NamedTuple):
    is_match: np.ndarray  # (samples, rows)
    explained_size: float  # of the samples that identify a row; 0 unless those are the majority


def _select_longest(is_equal: np.ndarray, pair: _FieldPair) -> _Candidate:
    """A padded row also equals each sample that is a prefix of its own. An exact fit precedes a truncated sample."""
    sizes = np.array([sample.size for sample in pair.samples], float)
    sizes[sizes > pair.rows[0].size] = pair.rows[0].size - 0.5
    matched_sizes = np.where(is_equal, sizes[:, None], -1)
    is_match = is_equal & (matched_sizes == matched_sizes.max(0))
    is_identified = is_match[:, is_match.sum(0) == 1].any(1)
    return _Candidate(is_match, sizes[is_identified].sum() * (2 * is_identified.sum() > min(is_match.shape)))


def _assign_samples(is_match: np.ndarray, samples: SampleColumns) -> np.ndarray:
    """Samples that are equal in every field are interchangeable, and assigned in order. Other ties are unknown."""
    match_counts = is_match.sum(0)
    indices = np.where(match_counts == 1, is_match.argmax(0), UNKNOWN_SAMPLE)
    for row in np.flatnonzero(match_counts > 1):
        tied = np.flatnonzero(is_match[:, row])
        if all(len({column[index].tobytes() for index in tied.tolist()}) == 1 for column in samples.values()):
            indices[row] = tied[np.isin(tied, indices).argmin()]
    return indices
