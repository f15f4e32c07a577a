"""Collectives that keep the ranks in step, whatever fails on one of them.

Every operation starts with the same exchange, in which a rank sends either its message or its exception. A rank that
fails between two operations can therefore join whichever one the others start next.
"""

import pickle
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import torch
import torch.distributed as dist

_SHARED_ATTRIBUTE = "is_raised_on_all_ranks"


@dataclass(frozen=True)
class Communicator:
    """The ranks that count a pass together; by default, this process alone.

    Every rank must make the same calls. If a function raises on one rank, all ranks raise that exception.
    """

    rank: int = 0
    world_size: int = 1
    group: dist.ProcessGroup | None = None

    @classmethod
    def from_process_group(cls, group: dist.ProcessGroup | None = None) -> Self:
        if not (dist.is_available() and dist.is_initialized()):
            return cls()
        return cls(dist.get_rank(group), dist.get_world_size(group), group)

    def all_gather[T](self, compute: Callable[[], T]) -> list[T]:
        """Call `compute` on every rank, and return all results in rank order."""
        if self.world_size == 1:
            return [compute()]
        return [pickle.loads(message) for message in self._exchange(self._serialize(compute))]

    def gather_reduce_broadcast[T, U](self, compute: Callable[[], T], reduce: Callable[[list[T]], U]) -> U:
        """Call `compute` on every rank and `reduce` on the first, and return the reduced value on every rank."""
        if self.world_size == 1:
            return reduce([compute()])
        messages = [self._serialize(compute)] * (1 if self.rank else self.world_size)
        self._exchange(b"")
        with torch.inference_mode(False):
            dist.gather_object(messages[0], None if self.rank else messages, group=self.group, group_dst=0)

        def reduce_messages() -> U:
            return reduce([pickle.loads(messages.pop(0)) for _ in range(self.world_size)])  # frees each message

        reduced = [b"" if self.rank else self._serialize(reduce_messages)]
        self._exchange(b"")
        with torch.inference_mode(False):
            dist.broadcast_object_list(reduced, group=self.group, group_src=0)
        return pickle.loads(reduced[0])

    @contextmanager
    def share_errors(self) -> Iterator[None]:
        """A collective block: an exception that leaves it on one rank leaves it on all ranks."""
        with self._send_error():
            yield
        if self.world_size > 1:
            self._exchange(b"")

    @contextmanager
    def _send_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.world_size > 1 and not hasattr(error, _SHARED_ATTRIBUTE):
                self._exchange(self._copy_error(error))
            raise

    def _serialize(self, compute: Callable[[], object]) -> bytes:
        with self._send_error():
            return pickle.dumps(compute())

    def _exchange(self, message: bytes | Exception) -> list[bytes]:
        """Return the messages of all ranks, or raise the first exception among them."""
        messages = [message] * self.world_size
        with torch.inference_mode(False):
            dist.all_gather_object(messages, message, self.group)
        for each in messages:
            if isinstance(each, Exception):
                setattr(each, _SHARED_ATTRIBUTE, True)
                raise each from None
        return [each for each in messages if isinstance(each, bytes)]

    def _copy_error(self, error: Exception) -> Exception:
        """A picklable copy of `error`, with this rank and the traceback as a note."""
        try:
            duplicate = pickle.loads(pickle.dumps(error))
        except Exception:
            duplicate = RuntimeError(repr(error))
        duplicate.add_note(f"Raised on rank {self.rank}:\n{''.join(traceback.format_exception(error))}")
        return duplicate


SINGLE_PROCESS = Communicator()
