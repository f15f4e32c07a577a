"""Column tensors that grow by appending rows."""

import torch
from torch import Tensor


class GrowableTensorBuffer:
    """Copies rows into buffers whose capacity doubles.

    A list of small tensors would fragment the heap between each batch's large temporaries, and leak gigabytes.
    """

    def __init__(self, expected_length: int = 0) -> None:
        self._length, self._capacity, self._expected_length = 0, 0, expected_length
        self._buffers: list[Tensor] = []

    def __len__(self) -> int:
        return self._length

    def append(self, *columns: Tensor) -> None:
        start, stop = self._length, self._length + columns[0].shape[0]
        if stop > self._capacity or not self._buffers:
            self._reallocate(max(2 * self._capacity, self._expected_length, stop), columns)
        for buffer, column in zip(self._buffers, columns, strict=True):
            buffer[start:stop] = column
        self._length = stop

    def _reallocate(self, capacity: int, templates: tuple[Tensor, ...]) -> None:
        columns, self._capacity = self.get_columns(), capacity
        with torch.inference_mode(False):  # writable both inside and outside inference mode
            self._buffers = [template.new_empty(capacity, *template.shape[1:]) for template in templates]
        for buffer, column in zip(self._buffers, columns, strict=False):
            buffer[: self._length] = column

    def get_columns(self) -> list[Tensor]:
        """Views that later appends do not change; none before the first append."""
        return [buffer[: self._length] for buffer in self._buffers]

    def get_compact_columns(self) -> list[Tensor]:
        """The columns without unused capacity in their storage, which pickle would serialize too."""
        return [column if self._length == self._capacity else column.clone() for column in self.get_columns()]
