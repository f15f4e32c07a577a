"""What a step's tensors were derived from: the labels of the batch, or the scores of the model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum, auto
from functools import cached_property
from itertools import count, takewhile

import torch
from torch import Size, Tensor
from torch.autograd.graph import Node

from cj_lightning.callbacks.extraction.batch_fields import FieldPath
from cj_lightning.data.conversion import convert_tensor
from cj_lightning.data.tasks import IGNORE_INDEX

NO_POSITION = -1


class LabelChange(IntEnum):
    """How much a view differs from the batch's field. A view differs at least as much as its parent."""

    NONE = auto()
    RECODED = auto()  # still class indices, as `labels - 1`
    TRANSFORMED = auto()  # any other function of each label, as `labels > 0`
    ONE_HOT = auto()
    UNLOCATED = auto()  # no element belongs to one known label, as under mixup


@dataclass(eq=False)
class LabelView:
    """A tensor derived from a field of the batch."""

    path: FieldPath
    values: Tensor
    parent: LabelView | None = None
    change: LabelChange = LabelChange.NONE
    compute_positions: Callable[[], Tensor] | None = None  # None if the parent's row-major order is kept
    column: int | None = None  # if the view is `field[:, column]`
    is_model_selected: bool = False

    def iterate_ancestors(self) -> Iterator[LabelView]:
        """Yield this view, its parent, and so on to the batch's field."""
        yield self
        if self.parent is not None:
            yield from self.parent.iterate_ancestors()

    def get_root(self) -> LabelView:
        return self if self.parent is None else self.parent.get_root()

    def get_ancestor(self, max_change: LabelChange) -> LabelView:
        return next(view for view in self.iterate_ancestors() if view.change <= max_change)

    @property
    def layout(self) -> LabelView:
        """The earliest ancestor that has the same labels in the same order."""
        return self if self.parent is None or self.compute_positions else self.parent.layout

    @property
    def is_selection(self) -> bool:
        """Whether the labels were selected or reordered."""
        return self.layout.parent is not None

    @cached_property
    def positions(self) -> Tensor:
        """Each element's row-major index in the batch's field, or `NO_POSITION`."""
        if self.compute_positions is not None:
            return self.compute_positions()
        if self.parent is None:
            device = convert_tensor(self.values, "target").device
            return torch.arange(self.values.numel(), device=device).view(self.values.shape)
        return self.layout.positions.reshape(self.values.shape)


@dataclass(eq=False)
class ScoreNode:
    """A floating-point tensor that the model produced, and that may hold class scores."""

    values: Tensor  # detached
    gradient_edge: tuple[Node, int] | None
    parent: ScoreNode | None = None  # if one node was the only operand
    head: str = ""  # the outermost module that returned it or its operand, such as "net" or "net[0]"
    sources: frozenset[str] = frozenset()  # all such modules
    is_module_output: bool = False
    is_model_output: bool = False  # returned by the LightningModule's `forward`
    reads_batch: bool = False  # its module received a field of the batch unchanged
    is_thresholded: bool = False  # the step counts its columns above a threshold
    gradient: Tensor | None = None
    sequence_number: int = field(default_factory=count().__next__)
    _is_retained: bool = False

    def iterate_ancestors(self) -> Iterator[ScoreNode]:
        """Yield this node, its parent, and so on."""
        node: ScoreNode | None = self
        while node is not None:
            yield node
            node = node.parent

    def retain(self, *, record_gradient: bool) -> None:
        """Copy the values, which the step may later modify in place."""
        if not self._is_retained:
            self.values, self._is_retained = self.values.clone(), True
        if record_gradient:
            self.record_gradient()

    def record_gradient(self) -> None:
        if self.gradient_edge is None:
            return
        (function, output_index), self.gradient_edge = self.gradient_edge, None

        def store_gradient(gradients: tuple[Tensor | None, ...]) -> None:
            if (gradient := gradients[output_index]) is not None:
                self.gradient = gradient.detach().clone()

        function.register_prehook(store_gradient)


@dataclass(eq=False)
class Scoring:
    """One comparison of scores with labels, by a loss or a metric."""

    operation: str
    is_loss: bool
    scores: ScoreNode
    labels: LabelView | None  # aligned with `scores`; None if the target does not derive from the batch
    target: Tensor  # as the operation received it
    target_view: LabelView | None  # of `target`: `labels`, or a descendant
    class_dim: int | None  # of `scores`; None if each score has its own label
    is_direct: bool = False  # `operation` received `scores` itself
    ignore_index: int = IGNORE_INDEX
    weight: float = 1.0  # in a sum of several losses
    masks: list[Tensor | None] = field(default_factory=list)  # over `target`, one per reduction of the loss

    @property
    def is_masked(self) -> bool:
        return bool(self.masks) and all(mask is not None for mask in self.masks)

    @property
    def is_selection(self) -> bool:
        """Whether the step selected or reordered the labels before it scored them."""
        return self.labels is not None and (self.labels.is_selection or self.is_narrowed)

    @property
    def is_narrowed(self) -> bool:
        """Whether `target` lacks some of `labels`, as in `logits.argmax(1)[mask] == labels[mask]`."""
        views = self.target_view.iterate_ancestors() if self.target_view else iter(())
        return any(
            view.compute_positions and view.parent and view.values.numel() < view.parent.values.numel()
            for view in takewhile(lambda view: view is not self.labels, views)
        )


def list_class_dims(scores: Size, labels: Size) -> list[int | None]:
    """Return the axes of `scores` that could hold the classes of `labels`, or [None] for one score per label.

    >>> list_class_dims(Size([8, 5, 3]), Size([8, 5])), list_class_dims(Size([8, 1]), Size([8]))
    ([-1], [None])
    """
    label_shape = _squeeze_shape(labels)
    if _squeeze_shape(scores) == label_shape:
        return [None]
    if len(scores) < 3:
        return [-1] if scores and scores[:-1].numel() == labels.numel() else []
    row_shapes = {1: scores[:1] + scores[2:], -1: scores[:-1]}
    return [dim for dim, shape in row_shapes.items() if _squeeze_shape(shape) == label_shape]


def _squeeze_shape(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
