"""Memory and time at ImageNet scale, with default settings: python benchmarks/scale.py [CASE ...]

Each case runs in a fresh process. The temporary directory needs 10 GB of free space.
"""

import argparse
import gc
import logging
import multiprocessing
import pickle
import resource
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import pandas as pd
import psutil
import torch
import torch.distributed as dist
from measuring import describe_hardware, generate_predictions, print_row
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from cj_lightning import ConfidentJoint, LabelNoiseMonitor, cli

IMAGENET_SIZE = 1_281_167
MIB = 2**20


class PredictionDataset(Dataset):
    """Any number of predictions, repeated from a small pool, so that the dataset's memory is constant."""

    def __init__(self, length: int, class_count: int) -> None:
        self.length = length
        self.logits, self.labels = generate_predictions(min(length, 2**24 // class_count), class_count)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        logits, labels = self.__getitems__([index])
        return logits[0], labels[0]

    def __getitems__(self, indices: list[int]) -> tuple[Tensor, Tensor]:
        """In sequential reads, each repetition of the pool shifts its classes, so that every class occurs."""
        pool_size, class_count = self.logits.shape
        pool_indices = torch.as_tensor(indices) % pool_size
        is_sequential = indices[-1] - indices[0] == len(indices) - 1
        shift = indices[0] // pool_size * pool_size % class_count if is_sequential else 0
        return self.logits[pool_indices].roll(shift, 1), (self.labels[pool_indices] + shift) % class_count

    def create_loader(self, *, shuffle: bool = False) -> DataLoader:
        return DataLoader(self, 256, shuffle, collate_fn=tuple)


class SegmentationDataset(Dataset):
    def __init__(self) -> None:
        self.mask = torch.randint(21, (8, 8)).repeat_interleave(64, 0).repeat_interleave(64, 1)
        self.logits = torch.randn(21, 512, 512).scatter_(0, self.mask[None], 5.0)

    def __len__(self) -> int:
        return 500

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        mask = self.mask.clone()
        mask[:64, : 64 * (index % 10 == 0)] = index % 21
        return self.logits, mask

    def create_loader(self) -> DataLoader:
        return DataLoader(self, 2)


class IdentityModule(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        return {"loss": self.weight * 0, "logits": batch[0]}

    validation_step = training_step

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters())


def fit_with_monitor(
    output_directory: str, loader: DataLoader, epochs: int, *callbacks: L.Callback, **options: object
) -> str:
    monitor = LabelNoiseMonitor(verbose=False)
    default_options = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = L.Trainer(
        default_root_dir=output_directory,
        callbacks=[monitor, *callbacks],
        max_epochs=epochs,
        **default_options | options,
    )
    trainer.fit(IdentityModule(), loader)
    report = monitor.reports["train"]
    return f"{report.num_samples:,} counted, {'exact' if report.exact else 'not exact'}"


# Each `prepare_*` function creates its input and returns the workload to measure.
type Workload = Callable[[], str]


def prepare_metric(output_directory: str, row_count: int = IMAGENET_SIZE) -> Workload:
    loader = PredictionDataset(row_count, 1000).create_loader()

    def run_workload() -> str:
        metric = ConfidentJoint(1000)
        for batch in loader:
            metric.update(*batch)
        return f"{metric.compute().sum():,.0f} counted, {metric.report().num_flagged:,} flagged"

    return run_workload


def prepare_monitor(output_directory: str, row_count: int = IMAGENET_SIZE, class_count: int = 1000) -> Workload:
    loader = PredictionDataset(row_count, class_count).create_loader(shuffle=class_count <= 1000)
    return partial(fit_with_monitor, output_directory, loader, 2)


def prepare_command(output_directory: str) -> Workload:
    dataset = PredictionDataset(IMAGENET_SIZE, 1000)
    paths = [f"{output_directory}/{name}.npy" for name in ("preds", "labels")]
    header, labels = {"descr": "<f4", "fortran_order": False, "shape": (IMAGENET_SIZE, 1000)}, []
    with open(paths[0], "wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for logits, target in dataset.create_loader():
            file.write(logits.numpy().data)
            labels += target.tolist()  # small tensors would fragment the heap
    np.save(paths[1], labels)
    return partial(run_command, output_directory, *paths)


def run_command(output_directory: str, *paths: str) -> str:
    with redirect_stdout(None):
        return f"exit code {cli.main(['audit', *paths, '--output', f'{output_directory}/report'])}"


def write_parquet(path: str, row_count: int, class_count: int) -> None:
    logits, labels = generate_predictions(row_count, class_count)
    pd.DataFrame(logits.numpy()).add_prefix("logit_").assign(label=labels.numpy()).to_parquet(path)


def prepare_parquet(output_directory: str, row_count: int, class_count: int) -> Workload:
    """Another process writes the file, because writing takes more memory than the workload."""
    path = f"{output_directory}/predictions.parquet"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(write_parquet, path, row_count, class_count).result()
    return partial(run_command, output_directory, path)


def prepare_segmentation(output_directory: str) -> Workload:
    return partial(fit_with_monitor, output_directory, SegmentationDataset().create_loader(), 2)


def prepare_leak_check(output_directory: str) -> Workload:
    loader, process, usage = PredictionDataset(50_000, 100).create_loader(), psutil.Process(), []

    class UsageRecorder(L.Callback):
        def on_train_epoch_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
            gc.collect()
            usage.append((process.memory_info().rss / MIB, process.num_fds()))

    def run_workload() -> str:
        fit_with_monitor(output_directory, loader, 50, UsageRecorder())
        memory_growth, descriptor_growth = np.median(usage[-10:], 0) - np.median(usage[10:20], 0)
        return f"epochs 41-50 against 11-20: {memory_growth:+.0f} MiB, {descriptor_growth:+.0f} open files"

    return run_workload


def prepare_exchange(output_directory: str, row_count: int = 200_000) -> Workload:
    """Rank 1 logs the pickled size of the objects that it sends and receives in each collective."""
    log_path, loader = Path(output_directory, "bytes"), PredictionDataset(row_count, 1000).create_loader()

    def log_payload_sizes(collective: Callable[..., None]) -> Callable[..., None]:
        def run_collective(*args: object, **options: object) -> None:
            collective(*args, **options)
            caller_module = sys._getframemodulename(1)  # Lightning calls these functions too
            if dist.get_rank() == 1 and caller_module.startswith("cj_lightning"):
                sent, received = {"gather_object": (args[0], None), "broadcast_object_list": (None, args[0])}.get(
                    collective.__name__, args[1::-1]
                )
                with log_path.open("a") as file:
                    print(len(pickle.dumps(sent)), len(pickle.dumps(received)), file=file)

        return run_collective

    def run_workload() -> str:
        for name in ("gather_object", "all_gather_object", "broadcast_object_list"):
            setattr(dist, name, log_payload_sizes(getattr(dist, name)))
        fit_with_monitor(output_directory, loader, 1, devices=2, strategy="ddp_fork")
        sent, received = np.loadtxt(log_path).sum(0)
        sent, received = 2 * sent / row_count, received / row_count
        return f"a rank sends {sent:.0f} bytes per own sample, receives {received:.0f} per sample"

    return run_workload


CASES: dict[str, tuple[str, Callable[[str], Workload]]] = {
    "metric-tenth": ("Metric, 128k×1000", partial(prepare_metric, row_count=IMAGENET_SIZE // 10)),
    "metric": ("Metric, 1.28M×1000", prepare_metric),
    "monitor-tenth": ("Monitor, 128k×1000, 2 epochs", partial(prepare_monitor, row_count=IMAGENET_SIZE // 10)),
    "monitor": ("Monitor, 1.28M×1000, 2 epochs", prepare_monitor),
    "command": ("Command, 1.28M×1000 .npy", prepare_command),
    "parquet-wide": ("Command, 100×20,000 .parquet", partial(prepare_parquet, row_count=100, class_count=20_000)),
    "parquet": ("Command, 50k×1000 .parquet", partial(prepare_parquet, row_count=50_000, class_count=1000)),
    "classes": ("Monitor, 100k×20,000, 2 epochs", partial(prepare_monitor, row_count=100_000, class_count=20_000)),
    "segmentation": ("Monitor, 500 images of 512×512×21, 2 epochs", prepare_segmentation),
    "leaks": ("Monitor, 50k×100, 50 epochs", prepare_leak_check),
    "exchange": ("Monitor, 200k×1000, 2 ranks", prepare_exchange),
}


def measure_case(name: str) -> None:
    title, prepare = CASES[name]
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if name == "exchange":
        torch.set_num_threads(1)  # a process that has started threads cannot fork
    with tempfile.TemporaryDirectory() as output_directory:
        run_workload = prepare(output_directory)
        initial_rss, start = psutil.Process().memory_info().rss, time.perf_counter()
        result = run_workload()
        seconds = time.perf_counter() - start
    peak_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print_row([title, f"{(peak_rss - initial_rss) / MIB:,.0f} MiB", f"{seconds:.1f} s", result])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    print(describe_hardware())
    print_row(["Case", "Peak memory added", "Time", "Result"], header=True)
    for name in parser.parse_args().cases or CASES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(measure_case, name).result()


if __name__ == "__main__":
    main()
