"""In a forked rank, as under `ddp_notebook`, OpenMP deadlocks on the thread pool that the parent process started."""

import os
from collections.abc import Callable
from functools import wraps

import torch

_IMPORTING_PID = os.getpid()


def fork_safe[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Run `function` on one thread in a forked process, and restore the thread count afterwards."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if os.getpid() == _IMPORTING_PID:
            return function(*args, **kwargs)
        thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return function(*args, **kwargs)
        finally:
            torch.set_num_threads(thread_count)

    return wrapper
