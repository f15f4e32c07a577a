"""Row ranges sized for a CPU's cache or an accelerator's throughput."""

from collections.abc import Iterator

import torch
from torch import Tensor

CHUNK_SIZE = 2**20  # values that fit a CPU's cache
BLOCK_SIZE = 2**23  # values processed at once where the cache does not matter
MIN_ROW_WIDTH = 16  # narrower rows count as this wide, because of their per-row columns


def split_rows(row_count: int, width: int, device: torch.device, value_count: int = CHUNK_SIZE) -> Iterator[slice]:
    """Slices that cover `row_count` rows, of about `value_count` values each; at least a block on an accelerator."""
    if device.type != "cpu":
        value_count = max(value_count, BLOCK_SIZE)
    step = max(1, value_count // max(width, MIN_ROW_WIDTH))
    return (slice(start, min(start + step, row_count)) for start in range(0, row_count, step))


def split_matrix(matrix: Tensor) -> Iterator[slice]:
    return split_rows(len(matrix), matrix.shape[1], matrix.device)


def split_samples(preds: Tensor, target: Tensor, value_count: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """The sample range, predictions and targets of consecutive batches of about `value_count` scores."""
    sample_count = len(target)
    stride = len(preds) // sample_count  # above 1 where `preds` is already flattened
    for span in split_rows(sample_count, preds.numel() // sample_count, preds.device, value_count):
        yield span, preds[span.start * stride : span.stop * stride], target[span]


def copy_row_chunks(matrix: Tensor, indices: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Chunks of `matrix[indices]`. Each overwrites the previous one, as allocation costs more than the copy."""
    chunk = None
    for span in split_rows(len(indices), matrix.shape[1], matrix.device):
        selected = indices[span]
        chunk = torch.index_select(matrix, 0, selected, out=None if chunk is None else chunk[: len(selected)])
        yield span, chunk
