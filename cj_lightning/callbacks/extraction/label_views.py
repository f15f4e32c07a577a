"""The rules by which an operation on labels gives a new `LabelView`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cj_lightning.callbacks.extraction import operations
from cj_lightning.callbacks.extraction.lineage import NO_POSITION, LabelChange, LabelView


class Operation(NamedTuple):
    name: str
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    operands: list[Tensor]


def derive_label_view(
    operation: Operation, views: dict[int, LabelView], result: Tensor, output_index: int | None, *, reads_scores: bool
) -> LabelView | None:
    """`views` holds the operands' views by `id`. `output_index` is that of `result` in a tuple of results."""
    name, first_view = operation.name, views.get(id(operation.operands[0]))
    if name in operations.RESHAPES:
        if first_view is None or first_view.values is result:
            return first_view
        return LabelView(first_view.path, result, first_view, first_view.change, None, first_view.column)
    parent = min(views.values(), key=lambda view: (view.values.dtype == torch.bool, view.change))
    if name in operations.SELECTIONS and first_view:
        parent = first_view
    elif name == "getitem" and parent.values.dtype == torch.bool:
        return None  # `inputs[labels >= 0]`
    views = {key: view for key, view in views.items() if view.path == parent.path}
    change = max(view.change for view in views.values())
    if name in operations.SELECTIONS and (first_view or name in operations.CONCATENATIONS):
        # A selection by the model's output, such as that of the smallest losses, leaves out the wrong labels.
        if reads_scores or parent.change is LabelChange.UNLOCATED:
            return LabelView(parent.path, result, parent, LabelChange.UNLOCATED, is_model_selected=reads_scores)
        compute_positions = partial(_replay_selection, operation, views, result, output_index)
        change = min(change, LabelChange.ONE_HOT) if name in operations.CONCATENATIONS else parent.change
        return LabelView(parent.path, result, parent, change, compute_positions, _get_column(operation, parent))
    if name == "one_hot" and change < LabelChange.UNLOCATED:
        compute_positions = partial(_expand_positions, parent, result)
        return LabelView(parent.path, result, parent, LabelChange.ONE_HOT, compute_positions)
    if reads_scores or not _is_elementwise(operation, views, parent, result):
        return LabelView(parent.path, result, _find_common_ancestor(parent, views), LabelChange.UNLOCATED)
    is_recoded = (name in operations.RECODINGS or name == "getitem") and not result.is_floating_point()
    change = max(parent.change, LabelChange.RECODED if is_recoded else LabelChange.TRANSFORMED)
    return LabelView(parent.path, result, parent, change, None, parent.column)


def _find_common_ancestor(view: LabelView, views: dict[int, LabelView]) -> LabelView:
    """The labels of `share * labels + (1 - share) * labels[order]` are `labels`, not either term."""
    shared = set.intersection(*(set(each.iterate_ancestors()) for each in views.values()))
    return next((each for each in view.iterate_ancestors() if each in shared), view)


def _is_elementwise(operation: Operation, views: dict[int, LabelView], parent: LabelView, result: Tensor) -> bool:
    """Whether each element of `result` is a function of one label. `table[labels]` is, and a blend of two is not."""
    if operation.name not in operations.ELEMENTWISE_OPERATIONS and operation.name != "getitem":
        return False
    is_blend = operation.name in ("add", "sub") and sum(operand.ndim > 0 for operand in operation.operands) > 1
    return not is_blend and all(
        view.layout is parent.layout and view.values.shape == result.shape and view.change < LabelChange.UNLOCATED
        for view in views.values()
    )


def _get_column(operation: Operation, parent: LabelView) -> int | None:
    if operation.name == "getitem" and parent.values.ndim == 2 and not parent.is_selection:
        match operation.args[1]:
            case (slice(start=None, stop=None, step=None), int(column)):
                return column
    return parent.column


def _expand_positions(parent: LabelView, one_hot: Tensor) -> Tensor:
    return parent.positions[..., None].expand(one_hot.shape)


def _replay_selection(
    operation: Operation, views: dict[int, LabelView], result: Tensor, output_index: int | None
) -> Tensor:
    """Apply `operation` to the positions of its operands."""

    def get_positions(tensor: Tensor) -> Tensor:
        view = views.get(id(tensor))
        if view is None or view.change is LabelChange.UNLOCATED:
            return next(iter(views.values())).get_root().positions.new_full(tensor.shape, NO_POSITION)
        return view.positions

    name, function, (source, *args), kwargs, _ = operation
    if name in operations.CONCATENATIONS:
        return function([get_positions(part) for part in source], *args, **kwargs)
    if name == "pad":
        return torch.constant_pad_nd(get_positions(source), args[0] if args else kwargs["pad"], NO_POSITION)
    positions = get_positions(source)
    args, kwargs = (
        _move_tensors(args, positions.device),
        {k: _move_tensors(x, positions.device) for k, x in kwargs.items()},
    )
    if name == "getitem":
        args = [_convert_mask_to_indices(args[0], result)]
    positions = function(positions, *args, **kwargs)
    return positions if output_index is None else positions[output_index]


def _move_tensors(value: Any, device: torch.device) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_move_tensors(element, device) for element in value)
    return value.to(device) if isinstance(value, Tensor) and not value.is_cpu else value


def _convert_mask_to_indices(key: object, result: Tensor) -> object:
    """Indexing with a mask waits for the device to count its elements, and `result` already has that count."""
    match key if isinstance(key, tuple) else (key,):
        case (Tensor(dtype=torch.bool) as mask, *rest) if mask.ndim:
            return (*mask.nonzero_static(size=len(result)).unbind(1), *rest)
    return key
