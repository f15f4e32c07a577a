"""Detects ordinal regression, whose logits are those of K - 1 thresholds and not of K classes."""

from torch import Tensor

from cj_lightning.callbacks.extraction.lineage import Scoring
from cj_lightning.callbacks.extraction.operations import LOSSES
from cj_lightning.utilities.exceptions import AmbiguousInputError


def check_not_ordinal(scoring: Scoring, labels: Tensor) -> None:
    """Raise if the predicted class is a count of columns, or if single columns are scored against several classes."""
    nodes = [node for node in scoring.scores.iterate_ancestors() if node.values.shape[:-1] == labels.shape[:1]]
    if labels.ndim != 1 or not nodes or (width := nodes[-1].values.shape[1]) == 1 or int(labels.long().max()) > width:
        return
    if scoring.class_dim is None:
        is_ordinal = int(labels.long().max()) > 1 and scoring.operation not in LOSSES
    else:
        is_ordinal = not scoring.is_loss and any(node.is_thresholded for node in nodes)
    if is_ordinal and scoring.labels is not None:
        field = "batch" + "".join(f"[{key!r}]" for key in scoring.labels.path)
        target = f"lambda batch: ({field}[:, None] - torch.arange({width}).to({field})).clamp(-1, 1)"
        logits = f'logits="{nodes[-1].head}", ' if nodes[-1].head else ""
        raise AmbiguousInputError(
            f"The step's {width} scores per sample are those of thresholds, as in ordinal regression. To audit each "
            f'threshold, pass LabelNoiseMonitor({logits}target={target}, task="multilabel", ignore_index=-1).',
            parameter="target",
        )
