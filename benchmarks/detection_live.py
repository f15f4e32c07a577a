"""`LabelNoiseMonitor()` in Fashion-MNIST runs with injected noise, beside cleanlab on single epochs.

    python -m benchmarks.detection_live [--models mlp cnn dinov2] [--rates 0.2] [--cache DIRECTORY]

The small networks train without regularization, far past memorization. cleanlab gets the same forward passes,
one epoch at a time; selecting its best epoch requires the true labels. With --cache, each run's predictions are
cached, and later calls replay them through the monitor instead of training again.
"""

import argparse
import logging
import tempfile
import warnings
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import lightning as L
import pandas as pd
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import detection_models
from benchmarks.detection_cases import KINDS, Kind
from benchmarks.detection_scores import (
    Row,
    check_target,
    compute_cleanlab_precision,
    compute_f1,
    find_cleanlab_flags,
    print_table,
    score_report,
)
from cj_lightning import LabelNoiseMonitor, NoiseReport
from cj_lightning.functional import simulate_label_noise
from examples.fashion_data import load_fashion


class TrainingConfig(NamedTuple):
    model: str
    optimizer: str
    learning_rate: float
    epochs: int = 40
    batch_size: int = 128
    train_size: int = 12_000
    val_size: int = 5_000


TRAINING_CONFIGS = [
    TrainingConfig("mlp", "adam", 1e-3),
    TrainingConfig("mlp", "sgd", 0.03),
    TrainingConfig("cnn", "adam", 2e-3),
    TrainingConfig("cnn", "sgd", 0.05),
    TrainingConfig("dinov2", "adam", 1e-4, epochs=4, batch_size=64, train_size=5_000, val_size=2_000),
]


class ReplayModule(L.LightningModule):
    """Returns recorded logits, of shape (epochs, N, K) for each split."""

    def __init__(self, logits: dict[str, Tensor]) -> None:
        super().__init__()
        self.recorded_logits = logits
        self.dummy_weight = nn.Parameter(torch.zeros(()))

    def predict(self, split: str, indices: Tensor) -> Tensor:
        return self.recorded_logits[split][self.current_epoch, indices] + 0 * self.dummy_weight

    def training_step(self, batch: list[Tensor]) -> dict[str, Tensor]:
        logits = self.predict("train", batch[0])
        return {"loss": nn.functional.cross_entropy(logits, batch[1]), "logits": logits.detach()}

    def validation_step(self, batch: list[Tensor]) -> dict[str, Tensor]:
        return {"logits": self.predict("val", batch[0])}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0)


class RecordingModule(ReplayModule):
    """Trains a network, and records its logits."""

    def __init__(self, config: TrainingConfig) -> None:
        sizes = {"train": config.train_size, "val": config.val_size}
        super().__init__({split: torch.zeros(config.epochs, size, 10) for split, size in sizes.items()})
        self.config, self.network = config, detection_models.build_network(config.model)
        self.inputs = {
            split: detection_models.load_inputs(config.model, split == "train", size) for split, size in sizes.items()
        }

    def predict(self, split: str, indices: Tensor) -> Tensor:
        logits = self.network(self.inputs[split][indices])
        self.recorded_logits[split][self.current_epoch, indices] = logits.detach()
        return logits

    def configure_optimizers(self) -> torch.optim.Optimizer:
        parameters, learning_rate = self.network.parameters(), self.config.learning_rate
        if self.config.optimizer == "adam":
            return torch.optim.Adam(parameters, learning_rate, fused=True)
        return torch.optim.SGD(parameters, learning_rate, momentum=0.9)


def fit_with_monitor(
    module: ReplayModule, given_labels: dict[str, Tensor], batch_size: int
) -> list[dict[str, NoiseReport]]:
    """Fit `module`, and return the monitor's reports after each epoch."""
    reports: list[dict[str, NoiseReport]] = []
    train, val = (
        TensorDataset(torch.arange(len(given_labels[split])), given_labels[split]) for split in ("train", "val")
    )
    with tempfile.TemporaryDirectory() as output_directory:
        monitor = LabelNoiseMonitor(verbose=False)
        report_recorder = LambdaCallback(on_train_epoch_end=lambda *_: reports.append(dict(monitor.reports)))
        L.Trainer(
            callbacks=[monitor, report_recorder],
            max_epochs=len(module.recorded_logits["train"]),
            default_root_dir=output_directory,
            accelerator="cpu",
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(module, DataLoader(train, batch_size, shuffle=True), DataLoader(val, 1024))
    return reports


def save_run(path: Path, logits: dict[str, Tensor], given: dict[str, Tensor], true: dict[str, Tensor]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"logits": logits, "given": given, "true": true}, path)


def run_case(config: TrainingConfig, kind: Kind, rate: float, seed: int, cache: Path | None) -> Iterator[Row]:
    true_labels = {
        "train": load_fashion(limit=config.train_size)[1],
        "val": load_fashion(train=False, limit=config.val_size)[1],
    }
    given_labels = {
        split: simulate_label_noise(labels, rate, 10, kind, seed=2 * seed + index)
        for index, (split, labels) in enumerate(true_labels.items())
    }
    cache_path = cache and cache / f"{config.model}-{config.optimizer}-{kind}-{rate}-{seed}.pt"
    torch.manual_seed(seed)
    if cache_path and cache_path.exists():
        module = ReplayModule(torch.load(cache_path)["logits"])
        reports = fit_with_monitor(module, given_labels, 4096)
    else:
        module = RecordingModule(config)
        reports = fit_with_monitor(module, given_labels, config.batch_size)
        if cache_path:
            save_run(cache_path, module.recorded_logits, given_labels, true_labels)
    for split in true_labels:
        case_columns = {"model": config.model, "optimizer": config.optimizer, "noise": kind, "rate": rate}
        yield (
            case_columns
            | {"split": split}
            | score_reports(
                [by_split[split] for by_split in reports],
                module.recorded_logits[split],
                given_labels[split],
                true_labels[split],
            )
        )


def score_reports(reports: list[NoiseReport], logits: Tensor, given_labels: Tensor, true_labels: Tensor) -> Row:
    epoch_probs = logits.double().softmax(2).numpy()
    labels, is_wrong = given_labels.numpy(), (given_labels != true_labels).numpy()
    cleanlab_f1 = [compute_f1(find_cleanlab_flags(probs, labels), is_wrong) for probs in epoch_probs]
    monitor_f1 = [compute_f1(report.samples["flagged"].to_numpy(), is_wrong) for report in reports]
    return score_report(reports[-1], is_wrong) | {
        "F1 epoch 1": monitor_f1[0],
        "epoch 3": monitor_f1[2],
        "peak": max(monitor_f1),
        "cleanlab best F1": max(cleanlab_f1),
        "last F1": cleanlab_f1[-1],
        "best AP": max(compute_cleanlab_precision(probs, labels, is_wrong) for probs in epoch_probs),
        "last accuracy": (epoch_probs[-1].argmax(1) == labels).mean(),
        "counted": int(reports[-1].passes["counted"].sum()),
    }


def check_targets(table: pd.DataFrame) -> Iterator[Row]:
    for split, rows in table.groupby("split"):
        if (rows["rate"] == 0.2).any():
            yield check_target(f"{split}: lowest F1 at 20%", rows["F1"][rows["rate"] == 0.2].min(), at_least=0.83)
        f1_margin, error = rows["F1"] - rows["cleanlab best F1"], rows["noise_rate"] - rows["true rate"]
        yield check_target(f"{split}: smallest F1 lead on cleanlab's best epoch", f1_margin.min(), at_least=0)
        yield check_target(f"{split}: largest error of the noise rate", error.abs().max(skipna=False), at_most=0.04)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    models = sorted({config.model for config in TRAINING_CONFIGS})
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--rates", nargs="+", type=float, default=[0.05, 0.2, 0.4])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, help="directory that caches each run's predictions")
    args = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    torch.set_flush_denormal(True)  # denormal values slow a memorizing network several times

    tables = []
    for config in (config for config in TRAINING_CONFIGS if config.model in args.models):
        cases = product(KINDS, args.rates)
        rows = [row for kind, rate in cases for row in run_case(config, kind, rate, args.seed, args.cache)]
        tables.append(print_table(str(config), rows))
    print_table("Targets", check_targets(pd.concat(tables)))


if __name__ == "__main__":
    main()
