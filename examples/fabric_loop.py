"""Audit the training set in a Fabric loop with `LabelNoiseTracker`.

python examples/fabric_loop.py
fabric run examples/fabric_loop.py --devices 2
"""

import torch
from lightning.fabric import Fabric
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from cj_lightning import LabelNoiseTracker, NoiseReport
from cj_lightning.functional import simulate_label_noise


def main(fabric: Fabric) -> NoiseReport:
    fabric.seed_everything(0)
    digits = load_digits()
    features, labels = torch.tensor(digits.data, dtype=torch.float32) / 16, simulate_label_noise(digits.target, 0.2)
    dataset = TensorDataset(features, labels, torch.arange(len(labels)))  # each sample carries its id
    loader = fabric.setup_dataloaders(DataLoader(dataset, batch_size=32, shuffle=True))
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    model, optimizer = fabric.setup(network, torch.optim.Adam(network.parameters(), lr=3e-3))

    tracker = LabelNoiseTracker()
    for _ in range(10):
        for inputs, target, ids in loader:
            logits = model(inputs)
            tracker.update(logits, target, ids)
            optimizer.zero_grad()
            fabric.backward(nn.functional.cross_entropy(logits, target))
            optimizer.step()
        tracker.end_epoch()

    fabric.save("runs/fabric/last.ckpt", {"model": model, "tracker": tracker})
    fabric.print(tracker.report())
    return tracker.report()


if __name__ == "__main__":
    main(Fabric())
