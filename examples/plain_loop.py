"""The ConfidentJoint metric in a plain torch loop, with no Trainer.

python examples/plain_loop.py
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from cj_lightning import ConfidentJoint, NoiseReport
from cj_lightning.functional import simulate_label_noise


def main() -> NoiseReport:
    torch.manual_seed(0)
    digits = load_digits()
    features = torch.tensor(digits.data, dtype=torch.float32) / 16
    true_labels = torch.tensor(digits.target)
    labels = simulate_label_noise(true_labels, 0.2)
    dataset = TensorDataset(features, labels, torch.arange(len(labels)))
    train_set, val_set = random_split(dataset, [0.6, 0.4])

    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    metric = ConfidentJoint(num_classes=10)

    for epoch in range(10):
        for inputs, target, _ in DataLoader(train_set, batch_size=32, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), target).backward()
            optimizer.step()

        metric.reset()
        with torch.no_grad():
            for inputs, target, ids in DataLoader(val_set, batch_size=128):
                metric.update(model(inputs), target, ids=ids)
        joint = metric.compute()  # rows: given label; columns: likely true label
        print(f"epoch {epoch}: {1 - joint.trace() / joint.sum():.1%} off the diagonal")

    report = metric.report()
    print(report)
    print(f"True noise: {(labels != true_labels)[val_set.indices].float().mean():.1%}")
    return report


if __name__ == "__main__":
    main()
