"""Rows stored for the counting pass: in host memory up to a budget, then in an unlinked temporary file."""

import tempfile
import weakref
from collections.abc import Iterator
from functools import cached_property
from io import BufferedRandom
from typing import NamedTuple

import torch

from cj_lightning.data.rows import ProbabilityRows

MEMORY_BUDGET = 256 * 2**20


class _DiskChunk(NamedTuple):
    offset: int
    columns: list[tuple[torch.Size, torch.dtype]]


class RowStore:
    """The operating system removes the file when it is closed or the process dies."""

    def __init__(self) -> None:
        self.byte_count = 0
        self._chunks: list[ProbabilityRows | _DiskChunk] = []
        self._file_size = 0

    @property
    def is_over_budget(self) -> bool:
        return self.byte_count >= MEMORY_BUDGET

    def append(self, rows: ProbabilityRows) -> None:
        rows = ProbabilityRows(*(column.cpu().contiguous() for column in rows))
        if rows.row_count:
            self._chunks.append(self._write_chunk(rows) if self.is_over_budget else rows)
            self.byte_count += sum(column.nbytes for column in rows)

    def __iter__(self) -> Iterator[ProbabilityRows]:
        for chunk in tuple(self._chunks):
            yield self._read_chunk(chunk) if isinstance(chunk, _DiskChunk) else chunk

    @cached_property
    def _file(self) -> BufferedRandom:
        file = tempfile.TemporaryFile(prefix="cj_lightning-")  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def _write_chunk(self, rows: ProbabilityRows) -> _DiskChunk:
        try:
            offset = self._file.seek(self._file_size)
            for column in rows:
                self._file.write(column.numpy().data)
            self._file.flush()
            self._file_size = self._file.tell()
        except OSError as error:
            raise OSError(
                f"Cannot store predictions beyond {MEMORY_BUDGET >> 20} MiB in {tempfile.gettempdir()} ({error}). "
                "Set TMPDIR to a disk with 4 free bytes per sample and class."
            ) from error
        return _DiskChunk(offset, [(column.shape, column.dtype) for column in rows])

    def _read_chunk(self, chunk: _DiskChunk) -> ProbabilityRows:
        rows = ProbabilityRows(*(torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in chunk.columns))
        self._file.seek(chunk.offset)
        for column in rows:
            self._file.readinto(column.numpy().data)
        return rows
