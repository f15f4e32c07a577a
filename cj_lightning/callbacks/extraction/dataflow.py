"""Follows labels and scores through one step's operations, to where a loss or a metric compares them."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cj_lightning.callbacks.extraction import operations
from cj_lightning.callbacks.extraction.batch_fields import FieldPath
from cj_lightning.callbacks.extraction.label_views import Operation, derive_label_view
from cj_lightning.callbacks.extraction.lineage import LabelChange, LabelView, ScoreNode, Scoring, list_class_dims
from cj_lightning.callbacks.extraction.loss_terms import LossTerm, derive_terms, update_term
from cj_lightning.data.dataset_items import get_fields
from cj_lightning.data.tasks import IGNORE_INDEX

INDEXING, METRIC = "indexing", "metric"  # as `Scoring.operation`
_MAX_CANDIDATE_COUNT = 16  # bounds the memory that a decoding loop's outputs hold


@dataclass(slots=True)
class Lineage:
    """What one tensor was derived from."""

    labels: LabelView | None = None
    scores: ScoreNode | None = None
    is_score_node: bool = False  # otherwise the tensor is a function of `scores`, such as its softmax or argmax
    terms: dict[Scoring, LossTerm] = field(default_factory=dict)
    reference: weakref.ref[Tensor] | None = None


_NO_LINEAGE = Lineage()


class Dataflow:
    """Refers to the step's tensors weakly, and never reads their values, which would wait for the device."""

    def __init__(self, fields: Mapping[FieldPath, Tensor], input_ids: set[int], *, record_gradients: bool) -> None:
        self.scorings: list[Scoring] = []
        self.candidates: list[ScoreNode] = []  # that no module or combination has consumed
        self.record_gradients, self._input_ids = record_gradients, input_ids
        self._lineages: dict[int, Lineage] = {}
        self._indexed_pairs: dict[int, dict[str, Tensor]] = {}  # by the id of the index tensor
        for path, tensor in fields.items():
            self._set_lineage(tensor, Lineage(LabelView(path, tensor)))

    def get_lineage(self, value: object) -> Lineage:
        return self._lineages.get(id(value), _NO_LINEAGE)

    def _set_lineage(self, tensor: Tensor, lineage: Lineage) -> None:
        lineages, key = self._lineages, id(tensor)
        lineage.reference = weakref.ref(tensor, lambda _: lineages.pop(key, None))
        lineages[key] = lineage

    def close(self) -> None:
        """Break the reference cycles, so that the step's tensors are freed at once."""
        self._indexed_pairs.clear()
        self._lineages.clear()

    def declare_scores(self, tensor: Tensor) -> ScoreNode:
        """Return the node of exactly this tensor."""
        lineage = self.get_lineage(tensor)
        if lineage.scores is not None and lineage.is_score_node:
            return lineage.scores
        node = _create_node(tensor, [lineage.scores] if lineage.scores else [])
        self._set_lineage(tensor, Lineage(lineage.labels, node, True, lineage.terms))
        return node

    def record_operation(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], result: object
    ) -> None:
        name = operations.get_operation_name(function)
        result = args[0] if name == "setitem" else result
        results = result if isinstance(result, (tuple, list)) else (result,)
        if not results or not isinstance(results[0], Tensor) or operations.is_factory(name):
            return
        operands = list_tensors((*args, *kwargs.values()))
        if name in operations.RESHAPES or name == "expand_as":
            operands = [tensor for tensor in operands[:1] if args and tensor is args[0]]
        is_tracked = any(id(tensor) in self._lineages for tensor in operands)
        if not (is_tracked or name in operations.PROJECTIONS or name in operations.LOSSES):
            return
        operation = Operation(name, function, args, kwargs, operands)
        scoring = self._record_scoring(operation)
        lineages = [self.get_lineage(tensor) for tensor in operands]
        for index, tensor in enumerate(results):
            if isinstance(tensor, Tensor) and not tensor.is_nested:
                lineage = self._derive_lineage(operation, lineages, tensor, None if tensor is result else index)
                if scoring is not None:
                    mask = self._get_loss_weight(operation, scoring)
                    lineage.terms[scoring] = update_term(scoring, LossTerm(), mask, tensor)
                self._set_lineage(tensor, lineage)
        if name == "getitem" and isinstance(args[1], Tensor) and isinstance(result, Tensor):
            self._record_indexing(args[1], result)

    def _record_indexing(self, key: Tensor, result: Tensor) -> None:
        """Scores and labels that one tensor indexes belong together, also if NumPy or a later hook compares them."""
        lineage = self.get_lineage(result)
        if not lineage.terms and not self.get_lineage(key).scores and (lineage.scores or lineage.labels):
            pair = self._indexed_pairs.setdefault(id(key), {"key": key})
            pair["scores" if lineage.scores else "target"] = result
            if "scores" in pair and "target" in pair:
                self._add_scoring(INDEXING, pair["scores"], pair["target"], LabelChange.RECODED, is_loss=False)

    def _get_loss_weight(self, operation: Operation, scoring: Scoring) -> Tensor | None:
        """Return a binary cross-entropy's weight per label, unless it depends on the scores, as in a focal loss."""
        weight = operation.kwargs.get("weight") if operation.name in operations.SIGMOID_LOSSES else None
        return None if weight is None or self.get_lineage(weight).scores else weight.expand(scoring.target.shape)

    def _derive_lineage(
        self, operation: Operation, lineages: list[Lineage], result: Tensor, output_index: int | None
    ) -> Lineage:
        nodes = list(dict.fromkeys(each.scores for each in lineages if each.scores))
        if operation.name in operations.PROJECTIONS:
            node = _create_node(result, [])
            self._add_candidate(node, consumed=nodes)
            return Lineage(None, node, True)
        lineage, terms = Lineage(), [each.terms for each in lineages]
        if any(terms):
            lineage.terms = derive_terms(operation, terms, self._list_masks(operation), result)
        if operation.name in operations.LOSSES:
            return lineage
        if views := {id(x): each.labels for x, each in zip(operation.operands, lineages, strict=True) if each.labels}:
            reads_scores = bool(nodes or lineage.terms)
            lineage.labels = derive_label_view(operation, views, result, output_index, reads_scores=reads_scores)
        if nodes and result.ndim:
            lineage.scores, lineage.is_score_node = self._derive_scores(operation, lineages[0], nodes, result)
        return lineage

    def _list_masks(self, operation: Operation) -> list[Tensor]:
        """Return the operands that do not depend on the model. A mask that does leaves out the wrong labels."""
        return [x for x in operation.operands if not (self.get_lineage(x).terms or self.get_lineage(x).scores)]

    def _derive_scores(
        self, operation: Operation, first: Lineage, nodes: list[ScoreNode], result: Tensor
    ) -> tuple[ScoreNode | None, bool]:
        """Return the node of `result`, and whether `result` is that node's tensor."""
        name, operand = operation.name, operation.operands[0]
        if name in operations.READOUTS and first.scores and operand.is_floating_point():
            node = self.declare_scores(operand)
            self._add_candidate(node)
            return node, False
        if name in operations.RESHAPES or (name in operations.SELECTIONS and name not in operations.CONCATENATIONS):
            if first.scores is None or not first.is_score_node or not result.is_floating_point():
                return first.scores, False
            if name in operations.RESHAPES and result.shape == first.scores.values.shape:
                return first.scores, True
            nodes = [first.scores]
        elif not result.is_floating_point():
            nodes[0].is_thresholded |= name == "sum" and not first.terms and operand.shape == nodes[0].values.shape
            return nodes[0], False
        # The sum of several views, once it is divided by their number, is no longer a candidate.
        is_average = name in ("mul", "div") and first.is_score_node and not nodes[0].is_module_output
        is_elementwise = name not in (*operations.RESHAPES, *operations.SELECTIONS, "div") and not is_average
        if len(nodes) == 1 and is_elementwise and result.shape == nodes[0].values.shape:
            return nodes[0], False
        node = _create_node(result, nodes)
        if not any(self.get_lineage(tensor).terms for tensor in operation.operands):
            is_consumer = is_average or len(nodes) > 1
            self._add_candidate(node, [each for each in nodes if is_consumer and each.values.ndim >= 2])
        return node, True

    def _add_candidate(self, node: ScoreNode, consumed: Iterable[ScoreNode] = ()) -> None:
        removed = {node, *(ancestor for each in consumed for ancestor in each.iterate_ancestors())}
        self.candidates = [*(each for each in self.candidates if each not in removed), node][-_MAX_CANDIDATE_COUNT:]

    def record_module_call(self, name: str, inputs: list[Tensor], output: object) -> list[ScoreNode]:
        """Return the nodes of the module's outputs. `name` is "" for the LightningModule."""
        consumed = [node for tensor in inputs if (node := self.get_lineage(tensor).scores)]
        outputs, nodes = find_score_tensors(output), []
        for key, tensor in outputs.items():
            nodes.append(node := self.declare_scores(tensor))
            if name:
                node.head = name if len(outputs) == 1 else f"{name}[{key}]"
                node.sources |= {name, f"{name}[{key}]"}
            node.is_module_output, node.is_model_output = True, node.is_model_output or not name
            node.reads_batch = any(id(tensor) in self._input_ids for tensor in inputs)
            self._add_candidate(node, [*consumed, *filter(None, [node.parent])])
        return nodes

    def record_metric_update(self, args: Sequence[Any], kwargs: Mapping[str, Any], ignore_index: object) -> None:
        match _get_scores_and_target(args, kwargs, "preds"):
            case (Tensor() as preds, Tensor() as target) if self.get_lineage(target).labels:
                if scoring := self._add_scoring(METRIC, preds, target, LabelChange.TRANSFORMED, is_loss=False):
                    scoring.ignore_index = ignore_index if isinstance(ignore_index, int) else IGNORE_INDEX

    def _record_scoring(self, operation: Operation) -> Scoring | None:
        name, _, args, kwargs, operands = operation
        if name in operations.LOSSES:
            scores, target = _get_scores_and_target(args, kwargs, "input")
            if scoring := self._add_scoring(name, scores, target, LabelChange.TRANSFORMED, is_loss=True):
                scoring.ignore_index = kwargs.get("ignore_index", IGNORE_INDEX)
            return scoring
        if name not in operations.SCORING_OPERATIONS:
            return None
        lineages = [(tensor, self.get_lineage(tensor)) for tensor in operands]
        targets = [x for x, each in lineages if each.labels and not each.scores and not each.terms]
        predictions = [x for x, each in lineages if each.scores and not each.terms]
        if not targets or not predictions:
            return None
        scores = min(predictions, key=lambda x: self.get_lineage(x).scores.sequence_number)  # type: ignore[union-attr]
        target = targets[-1]
        if name in operations.LOOKUPS:  # `scores[rows, labels]`, but neither `scores[labels > 0]` nor `centers[labels]`
            is_class_index = name != "getitem" or (isinstance(args[1], tuple) and args[1][-1] is target)
            is_scoring = scores is operands[0] and target.dtype != torch.bool and is_class_index
        else:
            is_scoring = name in operations.COMPARISONS or name.endswith("loss") or scores.shape == target.shape
        is_loss = name not in operations.COMPARISONS and scores.is_floating_point()
        return self._add_scoring(name, scores, target, LabelChange.RECODED, is_loss=is_loss) if is_scoring else None

    def _add_scoring(
        self, name: str, scores: Tensor, target: Tensor, max_change: LabelChange, *, is_loss: bool
    ) -> Scoring | None:
        """Pair the latest ancestors of `scores` and `target` that fit each other."""
        view, lineage = self.get_lineage(target).labels, self.get_lineage(scores)
        # Scores that depend on their labels, as in a margin loss, are replaced by those before the margin.
        earlier = [each for each in lineage.terms if view and each.labels and each.labels.path == view.path]
        is_received = name in (*operations.LOSSES, METRIC) and scores.is_floating_point() and not earlier
        if earlier:
            node = min((each.scores for each in earlier), key=lambda each: each.sequence_number)
        elif is_received:
            node = self.declare_scores(scores)
        elif lineage.scores is None:
            return None
        else:
            node = lineage.scores
        views = [None] if view is None else [each for each in view.iterate_ancestors() if each.change <= max_change]
        for labels in views:
            values = target if labels is None else labels.values
            for ancestor in node.iterate_ancestors():
                if class_dims := list_class_dims(ancestor.values.shape, values.shape):
                    is_direct = is_received and ancestor is node
                    class_dim = class_dims[0 if name in operations.LOSSES or name == METRIC else -1]
                    ancestor.retain(record_gradient=self.record_gradients)
                    scoring = Scoring(name, is_loss, ancestor, labels, target.detach(), view, class_dim, is_direct)
                    self.scorings.append(scoring)
                    return scoring
        return None


def list_tensors(values: Iterable[object]) -> list[Tensor]:
    """Return the tensors in `values` and in its lists, tuples and dicts."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple, dict)):
            tensors += [x for x in (value.values() if isinstance(value, dict) else value) if isinstance(x, Tensor)]
    return tensors


def find_score_tensors(output: object) -> dict[object, Tensor]:
    """Return the fields of `output` that could be scores. A bare tensor has the key None."""
    fields: Mapping[Any, object] = {None: output} if isinstance(output, Tensor) else get_fields(output)
    floats = {key: x for key, x in fields.items() if isinstance(x, Tensor) and x.is_floating_point() and x.ndim}
    return {key: x for key, x in floats.items() if not x.is_nested}


def _get_scores_and_target(args: Sequence[Any], kwargs: Mapping[str, Any], scores_name: str) -> tuple[Any, ...]:
    return (*args, *(kwargs[name] for name in (scores_name, "target") if name in kwargs))[:2]


def _create_node(tensor: Tensor, operands: list[ScoreNode]) -> ScoreNode:
    gradient_edge = None if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)
    node = ScoreNode(tensor.detach(), gradient_edge, operands[0] if len(operands) == 1 else None)
    if operands:
        node.head, node.sources = operands[0].head, frozenset().union(*(each.sources for each in operands))
        node.is_model_output = all(each.is_model_output for each in operands)
    return node
