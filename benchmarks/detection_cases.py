"""Held-out predictions of small networks trained on noisy labels, in shapes that the public files lack.

Every task is made of Fashion-MNIST. For 100 or 1,000 classes a sample is two or three images side by side,
and its class is their classes read as digits.
"""

from functools import cache
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from cj_lightning.functional import simulate_label_noise
from examples.fashion_data import load_fashion

Kind = Literal["uniform", "pair"]
KINDS: tuple[Kind, ...] = ("uniform", "pair")
T_SHIRT, SHIRT = 0, 6


class Shape(NamedTuple):
    name: str
    num_classes: int
    train_size: int
    size: int
    imbalance: float = 1
    """The size of the largest class over that of the smallest."""
    repeats: int = 1


SHAPES = [
    Shape("K=2", 2, 5_000, 5_000, repeats=2),
    Shape("K=100", 100, 40_000, 20_000),
    Shape("K=1000", 1_000, 150_000, 50_000),
    Shape("N=300", 10, 1_200, 300, repeats=3),
    Shape("100:1", 10, 10_000, 10_000, imbalance=100, repeats=2),
]


class Case(NamedTuple):
    probs: Tensor
    given: Tensor
    true: Tensor


def make_case(shape: Shape, kind: Kind, rate: float, seed: int) -> Case:
    torch.manual_seed(seed)
    (inputs, train_true), (held_out, true) = (
        _draw_samples(shape, 0, shape.train_size),
        _draw_samples(shape, 1, shape.size),
    )
    labels = simulate_label_noise(train_true, rate, shape.num_classes, kind, seed=2 * seed)
    given = simulate_label_noise(true, rate, shape.num_classes, kind, seed=2 * seed + 1)
    network = _train_network(inputs, labels, shape.num_classes)
    with torch.no_grad():
        return Case(network(held_out).softmax(1), given, true)


@cache
def _load_pool(half_index: int) -> tuple[Tensor, Tensor]:
    images, labels = load_fashion()
    features = (nn.functional.avg_pool2d(images, 2).flatten(1) - 0.286) / 0.353
    return features[half_index::2], labels[half_index::2]


def _draw_samples(shape: Shape, half_index: int, size: int) -> tuple[Tensor, Tensor]:
    """Training and held-out samples come from different halves of the images."""
    features, labels = _load_pool(half_index)
    if shape.num_classes == 2:
        rows = torch.multinomial(((labels == T_SHIRT) | (labels == SHIRT)).float(), size)
        return features[rows], (labels[rows] == SHIRT).long()
    digit_values = 10 ** torch.arange(len(str(shape.num_classes - 1)))
    frequency = (shape.imbalance ** -torch.linspace(0, 1, 10))[torch.randperm(10, generator=_create_seeded_generator())]
    rows = torch.multinomial(frequency[labels], size * len(digit_values), replacement=True).view(size, -1)
    return features[rows].flatten(1), (labels[rows] * digit_values).sum(1)


def _create_seeded_generator() -> torch.Generator:
    return torch.Generator().manual_seed(torch.initial_seed())


def _train_network(inputs: Tensor, labels: Tensor, num_classes: int, epochs: int = 8) -> nn.Module:
    network = nn.Sequential(nn.Linear(inputs.shape[1], 128), nn.ReLU(), nn.Linear(128, num_classes))
    batch_size = min(max(len(labels) // 100, 32), 256)
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    steps = epochs * -(-len(labels) // batch_size)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    for _ in range(epochs):
        for rows in torch.randperm(len(labels)).split(batch_size):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(inputs[rows]), labels[rows]).backward()
            optimizer.step()
            schedule.step()
    return network
