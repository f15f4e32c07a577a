"""Three seeds alone and combined, on crowd labels: python benchmarks/combination.py DATA_DIRECTORY"""

import argparse
from pathlib import Path

import numpy as np
import torch
from measuring import print_row
from sklearn.metrics import average_precision_score, f1_score
from torch import Tensor, nn

from cj_lightning import LabelNoiseTracker, NoiseReport


def track_training(features: Tensor, labels: Tensor, seed: int) -> NoiseReport:
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Dropout(0.2), nn.Linear(features.shape[1], 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer, tracker = torch.optim.AdamW(model.parameters()), LabelNoiseTracker()
    for _ in range(6):
        for ids in torch.randperm(len(labels)).split(128):
            logits = model(features[ids])
            tracker.update(logits, labels[ids], ids)
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, labels[ids]).backward()
            optimizer.step()
        tracker.end_epoch()
    return tracker.report()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="with cifar10_features.npz and cifar10_labels.npz")
    directory = parser.parse_args().data_directory
    stored, label_sets = np.load(directory / "cifar10_features.npz"), np.load(directory / "cifar10_labels.npz")
    features = torch.tensor(stored["codes"] * stored["scale"], dtype=torch.float32)
    features = (features - features.mean(0)) / features.std(0)
    print_row(["Labels", "F1 of each seed", "Combined", "AP of each seed", "Combined"], header=True)
    for name in ("aggre_label", "random_label2", "random_label3"):
        labels = label_sets[name][: len(features)].astype(np.int64)
        is_wrong = labels != label_sets["clean_label"][: len(features)]
        reports = [track_training(features, torch.from_numpy(labels), seed) for seed in range(3)]
        tables, cells = [report.samples for report in (*reports, NoiseReport.combine(reports))], []
        for score, column in ((f1_score, "flagged"), (average_precision_score, "error_probability")):
            *seed_scores, combined_score = (f"{score(is_wrong, table[column]):.3f}" for table in tables)
            cells += [", ".join(seed_scores), combined_score]
        print_row([f"`{name}`", *cells])


if __name__ == "__main__":
    main()
