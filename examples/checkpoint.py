"""Audit the training labels of a saved model that has memorized them.

python examples/checkpoint.py
"""

from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from cj_lightning import NoiseReport, audit_model
from cj_lightning.functional import simulate_label_noise

OUTPUT_DIRECTORY = Path("runs/checkpoint")


def create_model() -> nn.Module:
    return nn.Sequential(
        *(nn.Flatten(), nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU()),
        *(nn.Linear(128, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10)),
    )


def train_checkpoint(images: Tensor, labels: Tensor, path: Path) -> None:
    model = create_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(80):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    print(f"The model agrees with {(model(images).argmax(1) == labels).float().mean():.1%} of its labels.")
    torch.save(model.state_dict(), path)


def main() -> NoiseReport:
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images[:1000, None], dtype=torch.float32) / 16
    true_labels = torch.tensor(digits.target[:1000])
    labels = simulate_label_noise(true_labels, 0.2)
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    train_checkpoint(images, labels, OUTPUT_DIRECTORY / "model.pt")

    model, dataset = create_model(), TensorDataset(images, labels)
    model.load_state_dict(torch.load(OUTPUT_DIRECTORY / "model.pt"))
    report = audit_model(model, DataLoader(dataset, batch_size=256))
    print(report)
    print(f"True noise: {(labels != true_labels).float().mean():.1%}")
    print(f"Review: {report.save(OUTPUT_DIRECTORY, dataset)['review']}")
    return report


if __name__ == "__main__":
    main()
