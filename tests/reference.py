"""The paper's definition in plain NumPy, and synthetic predictions."""

import numpy as np
import torch


def compute_reference_counts(probs, labels, thresholds=None):
    probs, labels = np.asarray(probs, np.float64), np.asarray(labels)
    k = probs.shape[1]
    if thresholds is None:
        thresholds = [probs[labels == j, j].mean() if (labels == j).any() else np.inf for j in range(k)]
    confident = (probs >= np.asarray(thresholds) * (1 - 1e-11)) & (probs > 0)
    confident_classes = np.where(confident, probs, -1).argmax(1)
    counts = np.zeros((k, k), np.int64)
    np.add.at(counts, (labels[confident.any(1)], confident_classes[confident.any(1)]), 1)
    return torch.from_numpy(counts)


def make_noisy_logits(n, k, noise=0.2, seed=0, skill=5.0):
    """Logits of a decent model, the given labels and the true ones."""
    generator = torch.Generator().manual_seed(seed)
    true = torch.randint(k, (n,), generator=generator)
    logits = torch.randn(n, k, generator=generator)
    logits[torch.arange(n), true] += skill
    other = (true + torch.randint(1, k, (n,), generator=generator)) % k
    return logits, torch.where(torch.rand(n, generator=generator) < noise, other, true), true


def make_noisy_probs(n, k, **options):
    logits, given, true = make_noisy_logits(n, k, **options)
    return logits.softmax(1), given, true
