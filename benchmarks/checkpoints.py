"""`audit_model` on networks that fit over 99% of their noisy Fashion-MNIST labels, beside `audit` on their logits.

python -m benchmarks.checkpoints [--rows N] [--seed N]
"""

import argparse
from itertools import product

import torch
from sklearn.metrics import f1_score
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.measuring import describe_hardware, print_row
from cj_lightning import audit, audit_model
from cj_lightning.functional import simulate_label_noise
from examples.fashion_data import load_fashion

MAX_EPOCH_COUNT = 150


def create_mlp() -> nn.Module:
    return nn.Sequential(
        *(nn.Flatten(), nn.Linear(784, 512), nn.BatchNorm1d(512), nn.ReLU()),
        *(nn.Linear(512, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 10)),
    )


def create_cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 49, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10)),
    )


def fit_model(model: nn.Module, images: Tensor, labels: Tensor) -> None:
    """Train until the model agrees with over 99% of the labels."""
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    for _ in range(MAX_EPOCH_COUNT):
        model.train()
        for rows in torch.randperm(len(images)).split(200):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
        with torch.no_grad():
            predicted = torch.cat([model.eval()(batch).argmax(1) for batch in images.split(500)])
        if (predicted == labels).float().mean() > 0.99:
            break


def compare_audits(model: nn.Module, images: Tensor, given: Tensor, true: Tensor) -> list[str]:
    report = audit_model(model, DataLoader(TensorDataset(images, given), 500))
    with torch.no_grad():
        baseline = audit(torch.cat([model(batch) for batch in images.split(500)]), given)
    values = [baseline.accuracy, (given != true).float().mean()]
    for each in (report, baseline):
        values += [each.noise_rate, f1_score(given != true, each.samples["flagged"])]
    return [report.layer, *(f"{value:.3f}" for value in values)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4000, help="to train on, and as many to hold out")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    print(describe_hardware())
    images, true = load_fashion(train=False, limit=2 * args.rows)
    columns = ["Layer", "Agreement", "True rate", "Estimate", "F1", "`audit` estimate", "`audit` F1"]
    print_row(["Model", "Rows", *columns], header=True)
    for (name, create_model), rate in product({"MLP": create_mlp, "CNN": create_cnn}.items(), (0.1, 0.2)):
        torch.manual_seed(args.seed)
        model, given = create_model(), simulate_label_noise(true, rate, seed=args.seed)
        fit_model(model, images[: args.rows], given[: args.rows])
        for split, rows in {"training": slice(args.rows), "held out": slice(args.rows, None)}.items():
            print_row([name, split, *compare_audits(model, images[rows], given[rows], true[rows])])


if __name__ == "__main__":
    main()
