"""The torchmetrics entry points."""

from cj_lightning.metrics.confident_joint import ConfidentJoint, MultilabelConfidentJoint

__all__ = ["ConfidentJoint", "MultilabelConfidentJoint"]
