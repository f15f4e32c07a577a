"""Chooses the logits among the tensors that a step scored against the labels, returned, or computed last."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from torch import Tensor, nn

from cj_lightning.callbacks.extraction.alignment import BatchLabels, fits_labels
from cj_lightning.callbacks.extraction.dataflow import INDEXING, METRIC, find_score_tensors
from cj_lightning.callbacks.extraction.errors import LabelMismatchError, LogitsNotFoundError
from cj_lightning.callbacks.extraction.lineage import ScoreNode, Scoring, list_class_dims
from cj_lightning.callbacks.extraction.loss_analysis import has_replaced_labels, receives_labels
from cj_lightning.callbacks.extraction.operations import LOSSES
from cj_lightning.callbacks.extraction.selectors import Selector, apply_selector
from cj_lightning.callbacks.extraction.step_tracer import StepTrace
from cj_lightning.data.conversion import convert_predictions
from cj_lightning.data.dataset_items import get_fields
from cj_lightning.data.field_names import STEP_SCORE_NAMES
from cj_lightning.utilities.exceptions import InputError, InvalidArgumentError

UNSCORED = "unscored"  # as `Scoring.operation`


@dataclass(frozen=True)
class LogitsChoice:
    """What the first step established, and later steps must repeat."""

    head: str
    is_partial: bool  # the step left labels out


@dataclass
class LogitsFinder:
    model: nn.Module
    selector: Selector | None
    is_module_name: bool
    is_training: bool
    other_heads: Collection[str]  # that other splits chose; a live view
    choice: LogitsChoice | None = None
    is_returned: bool = False  # the latest step returned its logits as such

    def find_scorings(self, trace: StepTrace, outputs: object, labels: BatchLabels) -> list[Scoring]:
        """Return how the logits were compared with `labels`, or nothing if the step used none of these labels."""
        scorings = self._list_scorings(trace, labels)
        returned = self._read_returned_logits(outputs)
        self.is_returned = returned is not None
        if returned is not None:
            scorings = self._use_returned(trace.dataflow.declare_scores(returned), scorings, labels)
        elif self.is_module_name:
            scorings = self._use_module(trace, scorings, labels)
        elif same_head := [x for x in scorings if self.choice is None or x.scores.head == self.choice.head]:
            scorings = self._choose_head(same_head)
        elif self.choice is not None and self.choice.is_partial:
            return []
        else:
            scorings = [_create_scoring(self._find_unscored(trace, outputs, labels), labels)]
        if scorings and self.choice is None:
            self.choice = LogitsChoice(scorings[0].scores.head, scorings[0].is_selection or scorings[0].is_masked)
        return scorings

    def _list_scorings(self, trace: StepTrace, labels: BatchLabels) -> list[Scoring]:
        """Return the scorings of `labels`. Those whose target was not followed from the batch are matched by value."""
        dataflow, view = trace.dataflow, labels.view
        scorings = [x for x in dataflow.scorings if x.operation != INDEXING or x.scores in dataflow.candidates]
        followed = [x for x in scorings if x.labels and view and x.labels.path == view.path]
        followed = [x for x in followed if x.labels and view and view.column in (None, x.labels.column)]
        if self.choice is None and not self.is_training:  # in training, the mixup detection judges changed labels
            followed = [x for x in followed if not has_replaced_labels(x)]
        if followed:
            return followed
        losses = [x for x in scorings if x.operation in LOSSES and fits_labels(x.scores.values, labels.values)]
        losses = [x for x in losses if self.choice is not None or receives_labels(x, labels.values)]
        return [replace(each, labels=None, target_view=None) for each in losses]

    def _read_returned_logits(self, outputs: object) -> Tensor | None:
        selector, fields = self.selector, get_fields(outputs)
        if selector is None:
            scores = fields.get("logits")
            return scores if isinstance(scores, Tensor) and scores.is_floating_point() else None
        if self.is_module_name and selector not in find_score_tensors(outputs):
            return None
        if not callable(selector) and selector not in fields and self.choice is None:
            children = [name for name, _ in self.model.named_children()]
            constraint = f"a key of the step's output ({list(fields)}) or the name of a submodule ({children})"
            raise InvalidArgumentError("logits", constraint, selector)
        scores = apply_selector("logits", selector, outputs)
        return scores if isinstance(scores, Tensor) else convert_predictions(scores)

    def _use_returned(self, node: ScoreNode, scorings: list[Scoring], labels: BatchLabels) -> list[Scoring]:
        ancestors = set(node.iterate_ancestors())
        related = [x for x in scorings if not ancestors.isdisjoint(x.scores.iterate_ancestors())]
        return self._use_node(node, related, scorings, labels)

    def _use_module(self, trace: StepTrace, scorings: list[Scoring], labels: BatchLabels) -> list[Scoring]:
        name, outputs = str(self.selector), list(dict.fromkeys(trace.selected_outputs))
        if not any(name in node.sources for node in outputs):
            name = name.partition("[")[0]  # the module has a single output in this step
        related = [each for each in scorings if name in each.scores.sources]
        outputs = [node for node in outputs if name in node.sources]
        if len(outputs) == 1 and fits_labels(outputs[0].values, labels.values):
            return self._use_node(outputs[0], related, scorings, labels)
        if related:
            return self._choose_head(related)
        nodes = [node for node in trace.dataflow.candidates if name in node.sources]
        if nodes := _list_fitting(nodes, labels.values) or _list_fitting(outputs, labels.values):
            return self._use_node(_prefer_nodes(nodes)[0], [], scorings, labels)
        shapes = ", ".join(dict.fromkeys(str(tuple(node.values.shape)) for node in outputs))
        problem = f"The module in logits={self.selector!r} returned {shapes or 'no scores'} in this step, "
        problem += f"for labels of shape {tuple(labels.values.shape)}."
        if scorings and not scorings[0].scores.head:
            raise InputError(f"{problem} Remove the option, as in LabelNoiseMonitor(logits=None).")
        heads = [each.scores.head for each in scorings] + _list_fitting_modules(trace, labels.values)
        raise LogitsNotFoundError(problem, next((head for head in heads if head and head != self.selector), None))

    def _use_node(
        self, node: ScoreNode, related: list[Scoring], scorings: list[Scoring], labels: BatchLabels
    ) -> list[Scoring]:
        """Use the logits that the user chose, with the masks and slices that the step applied."""
        fits, own = fits_labels(node.values, labels.values), _create_scoring(node, labels)
        scorings = self._choose_head(related or scorings, allow_ties=True) if scorings else []
        is_moved = any(each.labels and each.labels.is_selection for each in scorings)
        if related and (scorings[0].scores is node or is_moved or not fits):
            return scorings
        scorings = [replace(each, labels=labels.view) if is_moved else each for each in scorings if fits]
        return [replace(each, scores=node, class_dim=own.class_dim, is_direct=False) for each in scorings] or [own]

    def _choose_head(self, scorings: list[Scoring], *, allow_ties: bool = False) -> list[Scoring]:
        """Return the scorings of the main head: those of its loss, or else those of its metrics."""
        if len(scorings) == 1:
            return scorings
        heads: dict[str, list[Scoring]] = {}
        for scoring in scorings:
            heads.setdefault(scoring.scores.head, []).append(scoring)
        ranks = {head: self._rank_head(head, each) for head, each in heads.items()}
        best = [head for head, rank in ranks.items() if rank == max(ranks.values())]
        if self.choice is not None and self.choice.head in heads:
            best = [self.choice.head, *(head for head in best if head != self.choice.head)]
        columns = [each for head in best for each in _keep_strongest(heads[head])]
        if all(each.class_dim is None and each.labels and each.labels.column is not None for each in columns):
            return columns  # a binary head per attribute
        if self.choice is None and not allow_ties:
            _check_unique_module(best)
        return _keep_strongest(heads[best[0]])

    def _rank_head(self, head: str, scorings: list[Scoring]) -> tuple[object, ...]:
        losses = [each for each in scorings if each.is_loss]
        is_measured = any(not each.is_loss and each.operation != INDEXING for each in scorings)
        weight = max((each.weight for each in losses), default=0.0)
        strength = max(map(_get_strength, scorings))
        return bool(losses), not _is_auxiliary(head), is_measured, weight, strength, head in self.other_heads

    def _find_unscored(self, trace: StepTrace, outputs: object, labels: BatchLabels) -> ScoreNode:
        """Return what the step returned under a name such as "preds", or else the last output that fits the labels."""
        dataflow, values = trace.dataflow, labels.values
        nodes = _list_fitting(dataflow.candidates, values)
        returned = {key: x for key, x in find_score_tensors(outputs).items() if fits_labels(x, values)}
        named = {key: x for key, x in returned.items() if str(key).lower() in STEP_SCORE_NAMES}
        matrices = [x for x in (named or returned).values() if x.shape[1:].numel() > 1]
        # One value per sample may be a loss or a predicted class, and an unnamed matrix may be features.
        if len(matrices) == 1 and (named or not nodes):
            return dataflow.declare_scores(matrices[0])
        if len(named) == 1 and not nodes:
            return dataflow.declare_scores(*named.values())
        if self.choice is not None:  # the sanity check chose before training showed which head the loss scores
            scored = [node for node in nodes if node.head in self.other_heads]
            if nodes := [node for node in scored or nodes if node.head == self.choice.head] or scored:
                return _prefer_nodes(nodes)[0]
            raise InputError(f"The step did not produce the logits of {self.choice.head or 'its first batch'}.")
        if not labels.is_final:
            _check_loss_targets(trace, nodes)
        nodes = [node for node in nodes if _has_all_classes(node, values)]
        if not (nodes := _prefer_nodes([node for node in nodes if node.head in self.other_heads] or nodes)):
            shapes = ", ".join(f"{x.head or 'a tensor'}: {tuple(x.values.shape)}" for x in dataflow.candidates[-4:])
            problem = f"Found no logits that fit labels of shape {tuple(values.shape)}"
            problem += f" (last outputs: {shapes})." if shapes else "."
            raise LogitsNotFoundError(problem, next(iter(_list_fitting_modules(trace, values)), None))
        _check_unique_module([node.head for node in nodes])
        return min(nodes, key=lambda node: _rank_output(node, values))


def _create_scoring(node: ScoreNode, labels: BatchLabels) -> Scoring:
    class_dim = (list_class_dims(node.values.shape, labels.values.shape) or [None])[-1]
    return Scoring(UNSCORED, False, node, labels.view, labels.values, labels.view, class_dim)


def _get_strength(scoring: Scoring) -> tuple[bool, bool, bool]:
    return scoring.is_loss, scoring.operation in (*LOSSES, METRIC), scoring.operation != INDEXING


def _keep_strongest(scorings: list[Scoring]) -> list[Scoring]:
    """Return the scorings of the most reliable kind and of one width, those in the labels' own order first."""
    strength = max(map(_get_strength, scorings))
    scorings = [each for each in scorings if _get_strength(each) == strength]
    scorings.sort(key=lambda each: (each.is_selection, -each.weight))
    return [each for each in scorings if _get_width(each) == _get_width(scorings[0])]


def _get_width(scoring: Scoring) -> int | None:
    return None if scoring.class_dim is None else scoring.scores.values.shape[scoring.class_dim]


def _is_auxiliary(head: str) -> bool:
    return re.search(r"(?<![a-z])aux", head.lower()) is not None


def _check_unique_module(heads: list[str]) -> None:
    """Several outputs of one module are not ambiguous: by convention, the first is the main one."""
    if len({head.partition("[")[0] for head in heads if head}) > 1:
        names = list(dict.fromkeys(filter(None, heads)))
        raise LogitsNotFoundError(f"The logits could be the output of any of {', '.join(names)}.", names[0])


def _check_loss_targets(trace: StepTrace, nodes: list[ScoreNode]) -> None:
    """Raise if a loss compared the logits with something other than the labels."""
    losses = [each for each in trace.dataflow.scorings if each.operation in LOSSES]
    if any(node in nodes for each in losses for node in each.scores.iterate_ancestors()):
        raise LabelMismatchError(
            "The loss receives other labels than the batch holds. If the step converts or selects them outside torch, "
            "do the same in a function, and pass it as target= or mask=."
        )


def _list_fitting(nodes: list[ScoreNode], labels: Tensor) -> list[ScoreNode]:
    """Return the nodes that fit `labels`, and that are not a mere function of another that does."""
    nodes = [node for node in nodes if fits_labels(node.values, labels)]
    return [x for x in nodes if not any(each in nodes for each in x.iterate_ancestors() if each is not x)]


def _prefer_nodes(nodes: list[ScoreNode]) -> list[ScoreNode]:
    """Keep what the LightningModule's `forward` returned. Put calls on the unmodified batch first."""
    nodes = [node for node in nodes if node.is_model_output] or nodes
    nodes = [node for node in nodes if not _is_auxiliary(node.head)] or nodes
    return sorted(nodes, key=lambda node: not node.reads_batch)


def _rank_output(node: ScoreNode, labels: Tensor) -> tuple[bool, bool, int]:
    """Among one module's outputs, logits are named so, or are the smallest with a column for each label."""
    width = node.values.numel() // max(1, labels.numel())
    return "logit" not in node.head, width <= max(1, int(labels.nan_to_num().long().max())), width


def _has_all_classes(node: ScoreNode, labels: Tensor) -> bool:
    """False for an embedding that has fewer dimensions than there are classes."""
    if labels.ndim > 1 or node.values.ndim != 2 or node.values.shape[1] == 1:
        return True
    return 2 * int((labels.long() >= node.values.shape[1]).sum()) < len(labels) or not len(labels)


def _list_fitting_modules(trace: StepTrace, labels: Tensor) -> list[str]:
    """Return the modules whose output fits `labels`, the last one first."""
    shapes = trace.inner_shapes | {x.head: x.values.shape for x in trace.dataflow.candidates if x.parent is None}
    return [name for name, shape in reversed(shapes.items()) if name and list_class_dims(shape, labels.shape)]
