"""Audit every sample with held-out predictions: train on five folds, and combine their validation reports.

python examples/folds.py
"""

import lightning as L
import torch
from digits import Classifier
from sklearn.datasets import load_digits
from sklearn.model_selection import KFold
from torch.utils.data import DataLoader, Subset, TensorDataset

from cj_lightning import LabelNoiseMonitor, NoiseReport
from cj_lightning.functional import simulate_label_noise


def main(epoch_count: int = 5) -> NoiseReport:
    L.seed_everything(0)
    digits = load_digits()
    labels = simulate_label_noise(digits.target, 0.2)
    dataset = TensorDataset(torch.tensor(digits.data, dtype=torch.float32) / 16, labels)

    reports = []
    for fold, indices in enumerate(KFold(5, shuffle=True, random_state=0).split(labels)):
        train_loader, val_loader = (DataLoader(Subset(dataset, each), batch_size=64) for each in indices)
        monitor = LabelNoiseMonitor(dirpath=f"runs/folds/{fold}", splits=["val"], verbose=False)
        trainer = L.Trainer(
            max_epochs=epoch_count, devices=1, callbacks=[monitor], logger=False, enable_checkpointing=False
        )
        trainer.fit(Classifier(), train_loader, val_loader)
        reports.append(monitor.reports["val"])  # in another process: NoiseReport.load(f"runs/folds/{fold}/val")

    report = NoiseReport.combine(reports)  # the ids are indices into `dataset`, so the folds are disjoint
    print(report)
    print(f"Review: {report.save('runs/folds/combined', dataset)['review']}")
    return report


if __name__ == "__main__":
    main()
