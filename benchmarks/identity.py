"""CPU time of fingerprints in a run, and of `apply`: python benchmarks/identity.py

The files are hard links to 1,000 files of 20 KB in a temporary directory, so they are read from the page cache.
"""

import argparse
import logging
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import pandas as pd
import torch
from measuring import describe_hardware, print_row
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, TensorDataset

from cj_lightning import Corrections, LabelNoiseMonitor, NoiseReport, audit

CLASS_COUNT, DISTINCT_FILE_COUNT, FILE_SIZE, ERROR_INTERVAL = 10, 1000, 20_000, 10


class LogitDataset(Dataset):
    """Yields logits instead of decoded images. With `samples`, it has an ImageFolder's attributes."""

    def __init__(self, logits: Tensor, labels: Tensor, samples: list[tuple[str, int]] | None = None) -> None:
        self.length, self.load = len(labels), lambda index: (logits[index], labels[index])
        self.classes = [f"class{index}" for index in range(CLASS_COUNT)]
        if samples is not None:
            self.samples, self.imgs, self.targets = samples, samples, labels.tolist()

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int | list[int]) -> tuple[Tensor, Tensor]:
        return self.load(index)

    __getitems__ = __getitem__


class PassThroughModel(L.LightningModule):
    def validation_step(self, batch: tuple[Tensor, Tensor], batch_index: int) -> dict[str, Tensor]:
        return {"logits": batch[0]}


def create_files(root: Path, labels: list[int]) -> list[tuple[str, int]]:
    for label in range(CLASS_COUNT):
        (root / f"class{label}").mkdir()
    samples = [(f"{root}/class{label}/{index:07d}.jpg", label) for index, label in enumerate(labels)]
    for index, (path, _) in enumerate(samples):
        if index < DISTINCT_FILE_COUNT:
            Path(path).write_bytes(os.urandom(FILE_SIZE))
        else:
            os.link(samples[index % DISTINCT_FILE_COUNT][0], path)
    return samples


def run_monitor(dataset: Dataset) -> None:
    with tempfile.TemporaryDirectory() as directory:
        monitor = LabelNoiseMonitor(dirpath=directory, preview=lambda item: "", verbose=False)
        trainer = L.Trainer(accelerator="cpu", callbacks=[monitor], logger=False, enable_progress_bar=False)
        trainer.validate(PassThroughModel(), DataLoader(dataset, 8192, collate_fn=tuple), verbose=False)


def measure_cpu_time(job: Callable[[], object], repeat_count: int = 2) -> float:
    durations = []
    for _ in range(repeat_count):
        start = time.process_time()
        job()
        durations.append(time.process_time() - start)
    return min(durations)


def accept_all(report: NoiseReport, data: object) -> Corrections:
    return Corrections.accept_suggestions(report.with_dataset(data), min_probability=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1_000_000, help="a tenth of them are mislabeled")
    sample_count = parser.parse_args().samples
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    labels = torch.arange(sample_count) * CLASS_COUNT // sample_count
    true_labels = (labels + (torch.arange(sample_count) % ERROR_INTERVAL == 0)) % CLASS_COUNT
    logits = 8 * torch.eye(CLASS_COUNT)[true_labels] + torch.randn(sample_count, CLASS_COUNT)
    print(describe_hardware())
    with tempfile.TemporaryDirectory() as directory:
        files = LogitDataset(logits, labels, create_files(Path(directory), labels.tolist()))
        without, with_files = (
            measure_cpu_time(partial(run_monitor, each)) for each in (LogitDataset(logits, labels), files)
        )
        print_row(["A monitored pass", "No stored content", "Files", "Added"], header=True)
        print_row(
            [f"{sample_count:,} samples", *(f"{each:.1f} s" for each in (without, with_files, with_files - without))]
        )

        report = audit(logits, labels, class_names=files.classes, budget=sample_count // ERROR_INTERVAL)
        table = pd.DataFrame({"text": [f"message {index}" for index in range(sample_count)], "label": labels.numpy()})
        cases = {"Files": files, "DataFrame of texts": table, "TensorDataset": TensorDataset(logits, labels)}
        print_row([f"`apply`, {report.num_flagged:,} decisions", "Time"], header=True)
        for name, data in cases.items():
            print_row([name, f"{measure_cpu_time(partial(accept_all(report, data).apply, data)):.1f} s"])
        print_row(
            ["Array of labels", f"{measure_cpu_time(partial(accept_all(report, None).apply, np.array(labels))):.1f} s"]
        )


if __name__ == "__main__":
    main()
