"""The speedup of each optimized kernel over its plain reference: python benchmarks/kernels.py"""

from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import torch
from measuring import describe_hardware, generate_predictions, measure_min_times, print_row
from torch import Tensor

from cj_lightning import functional
from cj_lightning.algorithms.confident_learning import selection
from cj_lightning.utilities.kernels import optimized, reference

SHAPES = [(250_000, 4), (100_000, 10), (10_000, 100), (4000, 1000)]


def count_joint_plainly(probs: Tensor, labels: Tensor) -> Tensor:
    """The definition, without validation."""
    size = probs.shape[1]
    thresholds = labels.bincount(probs.gather(1, labels[:, None])[:, 0].double()) / labels.bincount()
    confident_max, classes = probs.where(probs >= thresholds, 0).max(1)
    return (labels * size + classes)[confident_max > 0].bincount(minlength=size * size)


def prune_without_shortlist(probs: Tensor, labels: Tensor) -> Tensor:
    with patch.object(selection, "RELATIVE_SCAN_COST", torch.inf):
        return functional.find_label_issues(probs, labels)


def create_jobs(logits: Tensor, labels: Tensor) -> dict[str, list[Callable[[], object]]]:
    """The reference and the optimized job of each kernel."""
    probs, count = logits.softmax(1), min(logits.shape[1] - 1, 4)
    row_max = probs.amax(1)
    calls = {
        "compute_softmax": lambda kernel: kernel(logits),
        "compute_row_max": lambda kernel: kernel(probs),
        "find_first_max_column": lambda kernel: kernel(probs.clone(), row_max),
        "find_top_columns": lambda kernel: kernel(probs, count),
        "split_top_columns": lambda kernel: kernel(probs, labels[:, None], count),
        "take": lambda kernel: kernel(probs[0], labels),
        "argsort_descending": lambda kernel: kernel(row_max.numpy()),
        "allocate": lambda kernel: kernel((2**23,), probs.dtype, probs.device).zero_(),
    }
    jobs = {
        name: [partial(call, getattr(module, name)) for module in (reference, optimized)]
        for name, call in calls.items()
    }
    for name, functions in {
        "assign_confident_classes": (count_joint_plainly, functional.confident_joint),
        "select_largest_margins": (prune_without_shortlist, functional.find_label_issues),
    }.items():
        jobs[name] = [partial(function, probs, labels) for function in functions]
    return jobs


def main() -> None:
    print(describe_hardware())
    print_row(["Kernel", *(f"{row_count:,}×{width}" for row_count, width in SHAPES)], header=True)
    jobs_by_shape = [create_jobs(*generate_predictions(*shape)) for shape in SHAPES]
    for name in jobs_by_shape[0]:
        times = [measure_min_times(dict(zip("ab", jobs[name], strict=True)), 0) for jobs in jobs_by_shape]
        print_row([f"`{name}`", *(f"{each['a'] / each['b']:.1f}x" for each in times)])


if __name__ == "__main__":
    main()
