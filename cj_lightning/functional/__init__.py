"""Confident learning as functions that compute on the input's device.

`preds` and `target` are tensors, arrays, DataFrames or lists in the shapes of any task, such as (N, K) logits or
probabilities with (N,) labels. Invalid input raises `ValueError`.
"""

from cj_lightning.functional.distributions import inverse_noise_matrix, noise_matrix, normalized_joint, priors
from cj_lightning.functional.joint import calibrate_joint, class_thresholds, confident_joint
from cj_lightning.functional.label_issues import find_label_issues, label_quality
from cj_lightning.functional.simulation import simulate_label_noise

__all__ = [
    "calibrate_joint",
    "class_thresholds",
    "confident_joint",
    "find_label_issues",
    "inverse_noise_matrix",
    "label_quality",
    "noise_matrix",
    "normalized_joint",
    "priors",
    "simulate_label_noise",
]
