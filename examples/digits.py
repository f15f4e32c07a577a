"""The demo: corrupt 20% of the labels of scikit-learn's digits, train once, and score the flagged samples.

python examples/digits.py
"""

import argparse
import sys
import warnings

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from cj_lightning import LabelNoiseMonitor, NoiseReport
from cj_lightning.functional import simulate_label_noise


class Classifier(L.LightningModule):
    """A standard LightningModule, with no code for the monitor."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Flatten(), nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
        )

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self.layers(images), labels)

    def validation_step(self, batch: list[Tensor]) -> None:
        images, labels = batch
        self.log("val_loss", nn.functional.cross_entropy(self.layers(images), labels))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=2e-3)


def print_scores(reports: dict[str, NoiseReport], error_mask: Tensor) -> None:
    """Score each report against `error_mask`, which is True where a label was corrupted."""
    print("\nsplit  true noise  estimated  flagged  precision  recall")
    for split, report in reports.items():
        is_wrong = error_mask.numpy()[report.samples["id"]]
        true_positives = is_wrong[report.samples["flagged"]].sum()
        precision, recall = true_positives / max(report.num_flagged, 1), true_positives / max(is_wrong.sum(), 1)
        print(
            f"{split:<5}  {is_wrong.mean():>10.1%}  {report.noise_rate:>9.1%}  {report.num_flagged:>7}"
            f"  {precision:>9.1%}  {recall:>6.1%}"
        )


def main(argv: list[str] | None = None) -> LabelNoiseMonitor:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--noise", type=float, default=0.2, help="fraction of labels to corrupt")
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--output", default="runs", help="output directory")
    args = parser.parse_args(argv)
    L.seed_everything(0, verbose=False)

    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    true_labels = torch.tensor(digits.target)
    labels = simulate_label_noise(true_labels, args.noise)
    train_set, val_set = random_split(TensorDataset(images, labels), [0.7, 0.3])

    monitor = LabelNoiseMonitor()
    trainer = L.Trainer(
        callbacks=[monitor],
        logger=TensorBoardLogger(args.output, name="digits", default_hp_metric=False),
        max_epochs=args.epochs,
        accelerator="cpu",
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=sys.stdout.isatty(),
    )
    trainer.fit(Classifier(), DataLoader(train_set, batch_size=32, shuffle=True), DataLoader(val_set, batch_size=256))

    print_scores(monitor.reports, error_mask=labels != true_labels)
    print(f"\nSee every epoch:     {sys.executable} -m tensorboard.main --logdir {args.output}/digits")
    print(f"Review the suspects: {monitor.dirpath}/train/review.html")
    return monitor


if __name__ == "__main__":
    warnings.filterwarnings("ignore", category=PossibleUserWarning)  # the num_workers hint applies to large datasets
    main()
