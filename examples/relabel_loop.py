"""Train, flag, correct, retrain: Fashion-MNIST with wrong labels injected.

The review is simulated from the true labels. With real data, open review.html and save corrections.csv instead.

python examples/relabel_loop.py
"""

import argparse
from pathlib import Path

import lightning as L
import pandas as pd
import torch
from fashion_data import DEFAULT_DATA_DIRECTORY, FashionDataset, load_fashion
from fashion_model import FashionCNN
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from cj_lightning import Corrections, LabelNoiseMonitor, NoiseReport
from cj_lightning.functional import simulate_label_noise


def train_model(
    dataset: Dataset, corrections: Corrections, output_directory: Path, epochs: int
) -> tuple[FashionCNN, NoiseReport]:
    L.seed_everything(0, verbose=False)
    model = FashionCNN()
    monitor = LabelNoiseMonitor(dirpath=output_directory, corrections=corrections)
    quiet_options = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(
        callbacks=[monitor], max_epochs=epochs, devices=1, logger=False, limit_val_batches=0, **quiet_options
    )
    trainer.fit(model, DataLoader(dataset, batch_size=128, shuffle=True))
    return model, monitor.reports["train"]


def simulate_review(report: NoiseReport, true_labels: Tensor, path: Path) -> Corrections:
    decisions = report.issues[["id", "given_label"]]
    decisions.assign(label=true_labels[decisions["id"].tolist()].numpy()).to_csv(path, index=False)
    return Corrections.load(path)


@torch.no_grad()
def compute_accuracy(model: FashionCNN, images: Tensor, labels: Tensor) -> float:
    predictions = torch.cat([model.eval()(batch).argmax(1) for batch in images.split(1000)])
    return (predictions == labels).float().mean().item()


def main(argv: list[str] | None = None) -> pd.DataFrame:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--folder", dest="data_directory", default=DEFAULT_DATA_DIRECTORY, help="directory of the idx files"
    )
    parser.add_argument("--noise", type=float, default=0.2, help="fraction of training labels to corrupt")
    parser.add_argument("--limit", type=int, default=12_000, help="number of training images")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--rounds", type=int, default=2, help="number of review rounds")
    parser.add_argument("--output", type=Path, default="runs/relabel_loop", help="output directory")
    args = parser.parse_args(argv)

    images, true_labels = load_fashion(args.data_directory, limit=args.limit)
    test_set = load_fashion(args.data_directory, train=False, limit=args.limit)
    dataset = FashionDataset(images, simulate_label_noise(true_labels, args.noise, num_classes=10))

    corrections, reviewed_ids, results = Corrections(), set(), []
    for round_index in range(args.rounds + 1):
        output_directory = args.output / f"round{round_index + 1}"
        corrected_dataset = corrections.apply(dataset)
        model, report = train_model(corrected_dataset, corrections, output_directory, args.epochs)
        flagged_ids = set(report.issues["id"])
        labels = torch.stack([label for _, label in corrected_dataset])
        results.append(
            {
                "rounds of review": round_index,
                "wrong labels": int((labels != true_labels).sum()),
                "clean-test accuracy": round(compute_accuracy(model, *test_set), 4),
                "flagged": len(flagged_ids),
                "of them reviewed before": len(flagged_ids & reviewed_ids),
            }
        )
        reviewed_ids |= flagged_ids
        corrections = corrections.merge(simulate_review(report, true_labels, output_directory / "corrections.csv"))
    table = pd.DataFrame(results)
    print(table.to_string(index=False))
    return table


if __name__ == "__main__":
    main()
