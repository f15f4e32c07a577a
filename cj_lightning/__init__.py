"""Find wrong labels while you train. Names load on first use, so the command starts without torch."""

lazy from cj_lightning import functional
lazy from cj_lightning.auditing import audit, audit_features
lazy from cj_lightning.callbacks.label_noise_monitor import LabelNoiseMonitor
lazy from cj_lightning.corrections.corrections import Corrections
lazy from cj_lightning.inference.auditing import audit_model
lazy from cj_lightning.metrics import ConfidentJoint, MultilabelConfidentJoint
lazy from cj_lightning.report import NoiseReport
lazy from cj_lightning.tracker import LabelNoiseTracker
lazy from cj_lightning.utilities.exceptions import LabelNoiseWarning

__all__ = [
    "ConfidentJoint",
    "Corrections",
    "LabelNoiseMonitor",
    "LabelNoiseTracker",
    "LabelNoiseWarning",
    "MultilabelConfidentJoint",
    "NoiseReport",
    "audit",
    "audit_features",
    "audit_model",
    "functional",
]
