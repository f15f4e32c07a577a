"""A failure on one rank is raised on all, and leaves them in step."""

import threading

import pytest

from cj_lightning.utilities.distributed import Communicator
from cj_lightning.utilities.exceptions import InvalidRowError
from tests.distributed.ranks import run_on_ranks


class FailsToUnpickle:
    def __init__(self, rank):
        self.rank = rank

    def __setstate__(self, state):
        if Communicator.from_process_group().rank == state["rank"]:
            raise MemoryError


def check_failures(rank):
    communicator = Communicator.from_process_group()

    def fail_on(failing_rank):
        if rank == failing_rank:
            raise InvalidRowError(7, ("invalid",))

    def return_lock_on(failing_rank):
        return threading.Lock() if rank == failing_rank else None

    for failing_rank in range(3):
        failures = [
            (InvalidRowError, lambda r: communicator.all_gather(lambda: fail_on(r))),
            (InvalidRowError, lambda r: communicator.gather_reduce_broadcast(lambda: fail_on(r), list)),
            (InvalidRowError, lambda r: communicator.gather_reduce_broadcast(list, lambda _: fail_on(0))),
            (InvalidRowError, fail_on),  # between two collectives
            (TypeError, lambda r: communicator.all_gather(lambda: return_lock_on(r))),
            (TypeError, lambda r: communicator.gather_reduce_broadcast(lambda: return_lock_on(r), list)),
            (MemoryError, lambda r: communicator.all_gather(lambda: FailsToUnpickle(r))),
            (MemoryError, lambda r: communicator.gather_reduce_broadcast(list, lambda _: FailsToUnpickle(r))),
        ]
        for error_class, fail in failures:
            for remaining_call_count in range(2):
                with pytest.raises(error_class) as raised, communicator.share_errors():
                    fail(failing_rank)
                    for _ in range(remaining_call_count):
                        communicator.gather_reduce_broadcast(list, list)
                assert "Traceback" in raised.value.__notes__[0]
                assert getattr(raised.value, "row_index", 7) == 7
                assert communicator.all_gather(lambda: rank) == [0, 1, 2]


def test_ranks_stay_in_step_after_any_failure():
    run_on_ranks(3, check_failures)
