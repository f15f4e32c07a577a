import logging
import multiprocessing
import os

import pytest
import torch

# Lightning gives each rank a share of the cores unless this is set, and a forked rank's loss can hang on them.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# Or every loader worker would import it again.
multiprocessing.set_forkserver_preload(["lightning.pytorch"])

for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
    logging.getLogger(name).setLevel(logging.WARNING)


@pytest.fixture
def write_file(tmp_path):
    """A function that writes text or bytes to a temporary file and returns its path."""

    def write_file(content, name="corrections.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def small_memory(monkeypatch):
    """Blocks and a memory budget so small that a few thousand rows flush often and spill to disk."""
    monkeypatch.setattr("cj_lightning.pipeline.buffers.BLOCK_SIZE", 16 * 100)
    monkeypatch.setattr("cj_lightning.algorithms.confident_learning.pruning.BLOCK_SIZE", 16 * 100)
    monkeypatch.setattr("cj_lightning.pipeline.row_store.MEMORY_BUDGET", 4000)
