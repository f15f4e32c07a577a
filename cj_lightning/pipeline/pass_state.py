"""A pass without its rows, as monitor state format 2 stores it. The keys do not follow renames."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from cj_lightning.algorithms.confident_learning.joint import SparseJoint
from cj_lightning.algorithms.evidence.top_k import TopKEvidence
from cj_lightning.data.sample_ids import deserialize_ids, serialize_ids
from cj_lightning.pipeline.scan import ImageStatistics, IndexedEvidence, PassResult
from cj_lightning.pipeline.serialization import deserialize_adapter, serialize_adapter

NO_ROWS = IndexedEvidence(np.zeros(0), None, TopKEvidence(*torch.zeros(len(TopKEvidence._fields), 0, device="cpu")))
_JOINT_COLUMNS = ("label_counts", "diagonal", "given", "true", "counts")
_IMAGE_COLUMNS = ("suspect_share", "suspect_bits", "low_probability_fraction", "class_grids")


def serialize_pass(result: PassResult) -> dict[str, Any]:
    images = result.images
    return {
        "layout": serialize_adapter(result.adapter),
        "thresholds": result.thresholds,
        "joint": {name: getattr(result.joint, name) for name in _JOINT_COLUMNS},
        "image_ids": images and serialize_ids(images.ids),
        "images": images and {name: torch.from_numpy(getattr(images, name)) for name in _IMAGE_COLUMNS},
        "rule_flags": None if result.rule_flags is None else torch.from_numpy(result.rule_flags),
        "exact": result.is_exact,
        "left_out": result.invalid_count,
    }


def deserialize_pass(state: Mapping[str, Any]) -> PassResult:
    adapter, images = deserialize_adapter(state["layout"]), None
    if state["images"] is not None:
        columns = {name: column.cpu().numpy() for name, column in state["images"].items()}
        images = ImageStatistics(deserialize_ids(state["image_ids"]), **columns)
    return PassResult(
        adapter=adapter,
        thresholds=state["thresholds"].cpu(),
        joint=SparseJoint(adapter.num_classes, **{name: column.cpu() for name, column in state["joint"].items()}),
        rows=NO_ROWS,
        images=images,
        rule_flags=None if state["rule_flags"] is None else state["rule_flags"].cpu().numpy(),
        is_exact=state["exact"],
        invalid_count=state["left_out"],
    )
