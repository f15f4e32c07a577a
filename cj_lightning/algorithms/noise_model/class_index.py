"""Tables with an entry per class or per pair of classes, in memory that is linear in the number of classes."""

import torch
from torch import Tensor

from cj_lightning.utilities.kernels.optimized import take

_MAX_COLUMNS = 251  # a prime, so that regular numberings of classes do not collide


class ClassIndex:
    """`group_count` independent groups of `group_size` classes, numbered consecutively.

    A pair table has a row per class. Beyond 251 classes, second classes that are equal modulo 251 share a column;
    a class has few frequent partners, so they rarely collide.
    """

    def __init__(self, group_size: int, group_count: int = 1) -> None:
        self.group_size, self.group_count = group_size, group_count
        self.class_count = group_size * group_count
        self.width = min(group_size, _MAX_COLUMNS)
        self._columns = (torch.arange(group_size, device="cpu") % self.width).repeat(group_count)

    def get_columns(self, second: Tensor) -> Tensor:
        """The pair (first, second) is at `first * width + get_columns(second)` in a flattened pair table."""
        return second if self.class_count == self.width else take(self._columns, second)

    def sum_by_class(self, classes: Tensor, values: Tensor) -> Tensor:
        return values.new_zeros(self.class_count).scatter_add_(0, classes.flatten(), values.flatten())

    def sum_by_pair(self, cells: Tensor, values: Tensor) -> Tensor:
        table = values.new_zeros(self.class_count * self.width).scatter_add_(0, cells.flatten(), values.flatten())
        return table.view(self.class_count, self.width)

    def add_diagonal(self, table: Tensor, values: Tensor) -> Tensor:
        """A copy of a pair table, with each class's value added to its pair with itself."""
        return table.scatter_add(1, self._columns[:, None], values[:, None])
