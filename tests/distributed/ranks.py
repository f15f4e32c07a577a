"""Real processes that form a process group."""

import tempfile
from datetime import timedelta

import torch.distributed as dist
from torch.multiprocessing import start_processes


def _run_rank(rank, world_size, store_directory, backend, function):
    dist.init_process_group(backend, f"file://{store_directory}/ranks", timedelta(seconds=60), world_size, rank)
    function(rank)
    dist.barrier()
    dist.destroy_process_group()


def run_on_ranks(world_size, function, backend="gloo", start_method="fork"):
    """Run `function(rank)` in each process; a failed assertion there fails the test."""
    with tempfile.TemporaryDirectory() as store_directory:
        start_processes(
            _run_rank, (world_size, store_directory, backend, function), world_size, start_method=start_method
        )
