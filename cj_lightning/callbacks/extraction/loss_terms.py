"""Follows a loss after its scoring: its weight in a sum of losses, and the masks before its reduction."""

from typing import NamedTuple

import torch
from torch import Tensor

from cj_lightning.callbacks.extraction import operations
from cj_lightning.callbacks.extraction.label_views import Operation
from cj_lightning.callbacks.extraction.lineage import Scoring


class LossTerm(NamedTuple):
    weight: float = 1.0
    mask: Tensor | None = None  # flat: the elements of an unreduced loss that still count
    is_reduced: bool = False


def derive_terms(
    operation: Operation, operand_terms: list[dict[Scoring, LossTerm]], others: list[Tensor], result: Tensor
) -> dict[Scoring, LossTerm]:
    """`operand_terms` has an entry per operand. `others` are the operands that could be a mask."""
    name, args, factor = operation.name, operation.args, 1.0
    if name in ("mul", "div") and len(args) > 1 and isinstance(args[1], (int, float)) and args[1]:
        factor = abs(args[1]) if name == "mul" else 1 / abs(args[1])
    losses = [tensor for tensor, terms in zip(operation.operands, operand_terms, strict=True) if terms]
    mask = _get_loss_mask(operation, losses[0], others[0]) if len(losses) == 1 and others else None
    merged: dict[Scoring, LossTerm] = {}
    for terms in operand_terms:
        merged |= {key: _merge_terms(merged[key], term) if key in merged else term for key, term in terms.items()}
    for scoring, term in merged.items():
        term = term._replace(weight=term.weight * factor) if factor != 1 else term
        merged[scoring] = update_term(scoring, term, mask, result, is_reordered=name in operations.SELECTIONS)
        if len(losses) > 1 and not losses[0].ndim:
            scoring.weight = term.weight
    return merged


def _merge_terms(first: LossTerm, second: LossTerm) -> LossTerm:
    """An element counts if it counts in either, as in `loss * labels + loss * (1 - labels)`."""
    if first.is_reduced or second.is_reduced:
        return max(first, second, key=lambda term: (not term.is_reduced, term.weight))
    return first._replace(mask=None if first.mask is None or second.mask is None else first.mask | second.mask)


def _get_loss_mask(operation: Operation, loss: Tensor, other: Tensor) -> Tensor | None:
    """Return a tensor that is zero where `operation` leaves an element of `loss` out."""
    name, is_mask = operation.name, other.dtype == torch.bool
    if name in ("getitem", "setitem", "masked_select") and is_mask and other.shape == loss.shape[: other.ndim]:
        other = other.reshape(*other.shape, *[1] * (loss.ndim - other.ndim)).expand(loss.shape)
        return ~other if name == "setitem" else other
    if not 0 < other.ndim <= loss.ndim or any(other.shape[i] not in (1, loss.shape[i]) for i in range(-other.ndim, 0)):
        return None
    if name == "mul" or (name == "where" and is_mask and len(operation.args) > 1 and operation.args[1] is loss):
        return other.expand(loss.shape)
    return ~other.expand(loss.shape) if name == "masked_fill" else None


def update_term(
    scoring: Scoring, term: LossTerm, mask: Tensor | None, result: Tensor, *, is_reordered: bool = False
) -> LossTerm:
    """Apply `mask` to an unreduced loss. Once `result` has other elements than the target, the mask is final."""
    if term.is_reduced or not scoring.is_loss:
        return term
    label_count = scoring.target.numel()
    if mask is not None and mask.numel() == label_count:
        is_counted = mask.detach().flatten() != 0
        term = term._replace(mask=is_counted if term.mask is None else is_counted & term.mask)
    if result.numel() != label_count or not result.ndim or is_reordered:
        scoring.masks.append(term.mask)
        return term._replace(is_reduced=True)
    return term
