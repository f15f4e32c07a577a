"""Time that the default monitor and TensorBoard add to a fit: python benchmarks/overhead.py

A small CNN on Fashion-MNIST and, where there is a GPU, a ResNet-50 on random images with 1,000 classes.
"""

import argparse
import logging
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.profilers import SimpleProfiler
from measuring import describe_hardware, print_row
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
lazy from transformers import ResNetConfig, ResNetForImageClassification

from cj_lightning import LabelNoiseMonitor
from cj_lightning.functional import simulate_label_noise

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from fashion_data import DEFAULT_DATA_DIRECTORY, FashionDataset, load_fashion
from fashion_model import FashionCNN


class SmallCNN(FashionCNN):
    """Two convolution and pooling blocks, with ten times the arithmetic of `FashionCNN`."""

    def __init__(self) -> None:
        super().__init__()
        blocks = [(nn.Conv2d(*widths, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for widths in ((1, 32), (32, 64))]
        head = nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)
        self.layers = nn.Sequential(*blocks[0], *blocks[1], *head)


class ResNet50(FashionCNN):
    """Reuses one batch of images on the device; the loader only determines the batch size."""

    def __init__(self, batch_size: int) -> None:
        super().__init__()
        self.layers = ResNetForImageClassification(ResNetConfig(num_labels=1000))
        self.register_buffer("images", torch.randn(batch_size, 3, 224, 224))

    def forward(self, placeholder: Tensor) -> Tensor:
        return self.layers(self.images[: len(placeholder)]).logits


CNNS = {"small": ("Small CNN", SmallCNN), "tiny": ("The examples' CNN", FashionCNN)}


def time_fit(
    create_model: Callable[[], L.LightningModule],
    datasets: list[Dataset],
    batch_size: int,
    with_monitor: bool,
    **options: object,
) -> tuple[float, float]:
    """Return the seconds spent in `Trainer.fit`, including the final report, and in the monitor's hooks."""
    profiler = SimpleProfiler()
    with tempfile.TemporaryDirectory() as output_directory:
        trainer = L.Trainer(
            callbacks=[LabelNoiseMonitor(verbose=False)] if with_monitor else [],
            logger=TensorBoardLogger(output_directory),
            profiler=profiler,
            devices=1,
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        )
        model, start = create_model(), time.perf_counter()
        trainer.fit(model, DataLoader(datasets[0], batch_size, shuffle=True), DataLoader(datasets[1], batch_size))
        seconds = time.perf_counter() - start
    return seconds, sum(sum(times) for hook, times in profiler.recorded_durations.items() if "NoiseMonitor" in hook)


def print_overhead(name: str, fit: Callable[..., tuple[float, float]], pair_count: int) -> None:
    """Print medians over fits in alternating order. The hook time varies less than the total on a busy machine."""
    fit(True, max_epochs=1, limit_train_batches=20)  # warm-up
    baseline_seconds, hook_overheads, total_overheads = [], [], []
    for pair_index in range(pair_count):
        runs = {}
        for with_monitor in (True, False) if pair_index % 2 else (False, True):
            L.seed_everything(0, verbose=False)
            runs[with_monitor] = fit(with_monitor)
        (baseline, _), (seconds, hook_seconds) = runs[False], runs[True]
        baseline_seconds.append(baseline)
        hook_overheads.append(hook_seconds / (seconds - hook_seconds))
        total_overheads.append(seconds / baseline - 1)
    total = f"{median(total_overheads):.1%} ({min(total_overheads):.1%} to {max(total_overheads):.1%})"
    print_row([name, f"{median(baseline_seconds):.1f} s", f"{median(hook_overheads):.1%}", total])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cnns", nargs="*", default=list(CNNS), choices=list(CNNS))
    parser.add_argument(
        "--folder", dest="data_directory", default=DEFAULT_DATA_DIRECTORY, help="Fashion-MNIST directory"
    )
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--resnet-steps", type=int, default=500 if torch.cuda.is_available() else 0)
    parser.add_argument("--resnet-batch", type=int, default=256)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(describe_hardware())
    print_row(["Fit", "Without the monitor", "Added in its hooks", "Added in all (range)"], header=True)
    for title, model_class in map(CNNS.get, args.cnns):
        splits = [load_fashion(args.data_directory, train=train) for train in (True, False)]
        datasets = [FashionDataset(images, simulate_label_noise(labels, 0.2)) for images, labels in splits]
        print_overhead(
            f"{title}, {args.epochs} epochs",
            partial(time_fit, model_class, datasets, 64, max_epochs=args.epochs),
            args.pairs,
        )
    if args.resnet_steps:
        batch_size, train_count = args.resnet_batch, args.resnet_steps * args.resnet_batch
        datasets = [
            TensorDataset(torch.zeros(count), torch.randint(1000, (count,)))
            for count in (train_count, train_count // 25 + 1)
        ]
        fit = partial(
            time_fit, partial(ResNet50, batch_size), datasets, batch_size, max_epochs=1, precision="bf16-mixed"
        )
        print_overhead(f"ResNet-50, {args.resnet_steps} steps of {batch_size}", fit, args.pairs)


if __name__ == "__main__":
    main()
