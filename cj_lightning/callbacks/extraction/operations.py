"""Groups of torch operations, by the name that `get_operation_name` gives them."""

from collections.abc import Callable

SIGMOID_LOSSES = {"binary_cross_entropy_with_logits", "binary_cross_entropy"}
LOSSES = {"cross_entropy", "nll_loss", *SIGMOID_LOSSES}

COMPARISONS = {"eq", "ne", "and", "logical_and"}
LOOKUPS = {"gather", "take_along_dim", "getitem"}
# The operations in which a custom loss or metric can combine scores with labels.
SCORING_OPERATIONS = {
    *COMPARISONS,
    *LOOKUPS,
    *("add", "sub", "mul", "where", "xlogy", "kl_div", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"),
    *("multi_margin_loss", "soft_margin_loss", "multilabel_soft_margin_loss"),
}

# These keep the elements and their row-major order.
RESHAPES = {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze"),
    *("contiguous", "clone", "detach", "data", "as_subclass", "as_tensor", "tensor", "to", "cpu", "cuda"),
    *("type", "type_as", "long", "int", "short", "byte", "bool", "float", "double", "half", "bfloat16"),
}
CONCATENATIONS = {"cat", "concat", "concatenate", "stack", "hstack", "vstack"}
# These select, move or repeat elements, so that they can be replayed on a tensor of indices.
SELECTIONS = {
    *CONCATENATIONS,
    *("getitem", "masked_select", "index_select", "gather", "take_along_dim", "narrow", "select", "pad"),
    *("split", "chunk", "unbind", "permute", "transpose", "movedim", "swapaxes", "t", "T", "mT", "flip", "roll"),
    *("rot90", "repeat", "repeat_interleave", "tile", "expand", "expand_as", "broadcast_to", "pack_padded_sequence"),
}

# Elementwise operations on labels. The result of the first group holds class indices if its operand does.
RECODINGS = {"add", "sub", "floor_divide", "remainder", "clamp", "clip", "masked_fill", "where", "setitem"}
ELEMENTWISE_OPERATIONS = {
    *RECODINGS,
    *COMPARISONS,
    *("rsub", "mul", "div", "abs", "round", "nan_to_num", "gt", "ge", "lt", "le", "invert", "logical_not"),
}

# The input of these is a tensor of class scores.
READOUTS = {"softmax", "log_softmax", "sigmoid", "log_sigmoid", "logsumexp", "argmax", "max", "topk", "argsort", "sort"}
# The input of these is a tensor of features.
PROJECTIONS = {"linear", "matmul", "mm", "bmm", "addmm", "einsum", "cdist", "conv1d", "conv2d", "conv3d", "embedding"}


def get_operation_name(function: Callable[..., object]) -> str:
    """Return "add" for `torch.add`, `Tensor.add_` and `Tensor.__add__`, and "T" for the property `Tensor.T`."""
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name.strip("_")  # type: ignore[attr-defined]


def is_factory(name: str) -> bool:
    """Whether the operation reads only its operand's shape, type or device, as `zeros_like` and `new_ones` do."""
    return name.endswith("_like") or name.startswith("new")
