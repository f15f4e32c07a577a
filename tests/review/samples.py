"""Small seeded inputs with known label errors. Each `make_*_case` returns a report, its dataset and the true labels."""

from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import TensorDataset

from cj_lightning import audit

CLASS_NAMES = ["cat", "dog", "bird"]
SPECIAL_CLASS_NAMES = ["NA", "None", "007", "=SUM(A1)", "<b>x</b>", 'a;"b",c', "$5 café", "drop"]


class Predictions(NamedTuple):
    probs: np.ndarray
    given_labels: np.ndarray
    true_labels: np.ndarray


def make_predictions(row_count=240, class_count=3, error_interval=8, seed=0) -> Predictions:
    """An accurate model's probabilities. One label in `error_interval` is shifted to the next class."""
    rng = np.random.default_rng(seed)
    true_labels = rng.permutation(row_count) % class_count
    logits = rng.normal(size=(row_count, class_count)) * 0.5 + 8 * np.eye(class_count)[true_labels]
    given_labels = np.where(np.arange(row_count) % error_interval, true_labels, (true_labels + 1) % class_count)
    return Predictions(torch.tensor(logits).softmax(1).numpy(), given_labels, true_labels)


def make_multiclass_case():
    probs, given_labels, true_labels = make_predictions()
    images = torch.rand(len(probs), 1, 8, 8, generator=torch.Generator().manual_seed(0))
    dataset = TensorDataset(images, torch.tensor(given_labels))
    return audit(probs, given_labels, class_names=CLASS_NAMES), dataset, true_labels


def make_special_text_case():
    """The ids, class names and texts need escaping in a spreadsheet or in HTML."""
    probs, given_labels, true_labels = make_predictions(160, len(SPECIAL_CLASS_NAMES))
    id_templates = ["00{}", "=A{}+1", "<i>{}</i>", '"{};,é"', " {} "]
    ids = [id_templates[index % len(id_templates)].format(index) for index in range(160)]
    text = "</script><img src=x onerror=alert(1)> 😀 =1+1"
    dataset = [{"id": id, "text": text, "label": int(label)} for id, label in zip(ids, given_labels, strict=True)]
    return audit(probs, given_labels, ids, SPECIAL_CLASS_NAMES), dataset, true_labels


def make_token_case():
    probs, given_labels, true_labels = make_predictions(60 * 7, error_interval=11)
    target = torch.tensor(given_labels).view(60, 7)
    dataset = [
        {"tokens": [f"w{index}😀{position}" for position in range(7)], "labels": labels}
        for index, labels in enumerate(target)
    ]
    return audit(probs.reshape(60, 7, 3), target, class_names=CLASS_NAMES), dataset, true_labels.reshape(60, 7)


def make_multilabel_case():
    probs, given_labels, true_labels = make_predictions(200 * 3, class_count=2, error_interval=13)
    target = torch.tensor(given_labels).view(200, 3).float()
    dataset = TensorDataset(torch.zeros(200, 3, 8, 8), target)
    return audit(probs[:, 1].reshape(200, 3), target, class_names=CLASS_NAMES), dataset, true_labels.reshape(200, 3)


def make_segmentation_case():
    """Every fifth mask labels its top left quarter as class 0 instead of class 1."""
    true_masks = torch.zeros(30, 32, 32, dtype=torch.long)
    true_masks[:, :16, :16], true_masks[:, 20:, 20:] = 1, 2
    given_masks = true_masks.clone()
    given_masks[::5, :16, :16] = 0
    noise = torch.randn(30, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    logits = 8 * torch.nn.functional.one_hot(true_masks).movedim(-1, 1) + noise / 2
    dataset = TensorDataset(torch.full((30, 3, 32, 32), 0.5), given_masks)
    return audit(logits, given_masks, class_names=CLASS_NAMES), dataset, true_masks


def get_labels(dataset, label_key=1):
    return [np.asarray(dataset[index][label_key]).tolist() for index in range(len(dataset))]
