"""Synthetic predictions, timing and Markdown output for the speed and memory benchmarks."""

import platform
import time
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

TIME_SLICE_SECONDS = 0.05
MIN_ROUND_COUNT = 3


def generate_predictions(
    row_count: int, class_count: int, kind: str = "trained", seed: int = 0
) -> tuple[Tensor, Tensor]:
    """Generate logits, and labels of which 20% are redrawn. A trained model's clean accuracy is about 90%."""
    generator = torch.Generator().manual_seed(seed)
    class_weights = torch.logspace(0, -2, class_count) if kind == "imbalanced" else torch.ones(class_count)
    draws = torch.multinomial(class_weights, 2 * row_count, replacement=True, generator=generator)
    true_labels, random_labels = draws.view(2, row_count)
    logits = torch.randn(row_count, class_count, generator=generator)
    if kind == "untrained":
        logits *= 0.1
    else:
        logits[torch.arange(row_count), true_labels] += 2 + torch.tensor(class_count).log() * 0.4
        logits *= 2.5
    labels = torch.where(torch.rand(row_count, generator=generator) < 0.2, random_labels, true_labels)
    labels[:class_count] = torch.arange(class_count)[:row_count]
    return logits, labels


def measure_min_times(jobs: Mapping[str, Callable[[], object]], min_seconds: float) -> dict[str, float]:
    """Return each job's minimum time in seconds. Jobs run round-robin, so that all see the same machine load.

    A short job repeats within its time slice; otherwise it would only be timed with cold caches.
    """
    durations: dict[str, list[float]] = {name: [] for name in jobs}
    round_count, deadline = 0, time.perf_counter() + min_seconds
    while round_count < MIN_ROUND_COUNT or time.perf_counter() < deadline:
        for name, job in jobs.items():
            slice_end = time.perf_counter() + TIME_SLICE_SECONDS
            while (start := time.perf_counter()) < slice_end:
                job()
                durations[name].append(time.perf_counter() - start)
        round_count += 1
    return {name: min(seconds) for name, seconds in durations.items()}


def print_row(cells: Sequence[object], *, header: bool = False) -> None:
    row = "| " + " | ".join(map(str, cells)) + " |"
    print(f"\n{row}\n|{'---|' * len(cells)}" if header else row, flush=True)


def describe_hardware() -> str:
    gpu_name = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return f"torch {torch.__version__}, {torch.get_num_threads()} threads on {platform.machine()}, {gpu_name}"
