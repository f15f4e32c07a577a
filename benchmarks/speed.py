"""Time each interface and cleanlab's equivalent in one run: python benchmarks/speed.py [--device cuda]"""

import argparse
import multiprocessing
import os
import warnings
from collections.abc import Callable

import cleanlab
import torch
from cleanlab.count import compute_confident_joint
from cleanlab.experimental.label_issues_batched import find_label_issues_batched
from cleanlab.filter import find_label_issues
from measuring import describe_hardware, generate_predictions, measure_min_times, print_row
from torch import Tensor

from cj_lightning import ConfidentJoint, audit, functional

SHAPES = [(10_000, 10), (1_000_000, 10), (200_000, 100), (50_000, 1000)]
INPUT_KINDS = ["trained", "untrained", "float16", "imbalanced"]
BATCH_SIZE = 256
JOB_GROUPS = [["sum", "joint", "cleanlab_joint"], ["metric", "cleanlab_metric"], ["issues", "audit", "cleanlab_serial"]]
# Timed last: after a fork, the first write to each page causes a page fault.
FINAL_JOB_GROUP = ["cleanlab_batched", "cleanlab_parallel"]


def create_jobs(probs: Tensor, labels: Tensor) -> dict[str, Callable[[], object]]:
    """Only `cleanlab_metric` includes the transfer to the host; cleanlab's other jobs get host arrays."""
    host_labels, host_probs = labels.cpu().numpy(), probs.cpu().numpy()
    batches = list(zip(probs.split(BATCH_SIZE), labels.split(BATCH_SIZE), strict=True))

    def run_metric() -> object:
        metric = ConfidentJoint(probs.shape[1])
        for batch in batches:
            metric.update(*batch)
        joint = metric.compute().cpu()
        metric.reset()
        return joint

    def run_cleanlab_on_batches() -> object:
        host_batches = [(preds.detach().cpu(), target.cpu()) for preds, target in batches]
        preds, target = (torch.cat(column).numpy() for column in zip(*host_batches, strict=True))
        return compute_confident_joint(target, preds)

    return {
        "sum": lambda: probs.sum().item(),
        "joint": lambda: functional.confident_joint(probs, labels).cpu(),
        "issues": lambda: functional.find_label_issues(probs, labels).cpu(),
        "audit": lambda: audit(probs, labels).issues,
        "metric": run_metric,
        "cleanlab_joint": lambda: compute_confident_joint(host_labels, host_probs),
        "cleanlab_metric": run_cleanlab_on_batches,
        "cleanlab_serial": lambda: find_label_issues(host_labels, host_probs, n_jobs=1),
        "cleanlab_parallel": lambda: find_label_issues(host_labels, host_probs, n_jobs=os.cpu_count()),
        "cleanlab_batched": lambda: find_label_issues_batched(host_labels, host_probs, n_jobs=1, verbose=False),
    }


def measure_cells(probs: Tensor, labels: Tensor, min_seconds: float) -> list[str]:
    """Time all jobs on one input, and return the table cells."""
    jobs, times = create_jobs(probs, labels), {}
    for group in JOB_GROUPS:
        times |= measure_min_times({name: jobs[name] for name in group}, min_seconds)
    times |= measure_min_times({name: jobs[name] for name in FINAL_JOB_GROUP}, 0)
    issues_baseline = min(times["cleanlab_serial"], times["cleanlab_parallel"])
    baselines = {
        "joint": times["cleanlab_joint"],
        "issues": issues_baseline,
        "audit": issues_baseline,
        "metric": times["cleanlab_metric"],
    }
    speedups = [
        f"{format_milliseconds(times[name])} / {format_milliseconds(baseline)} = **{baseline / times[name]:.1f}x**"
        for name, baseline in baselines.items()
    ]
    return [format_milliseconds(times["sum"]), *speedups, format_milliseconds(times["cleanlab_batched"])]


def format_milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.{2 if seconds < 0.001 else 1 if seconds < 0.1 else 0}f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=2.0, help="minimum time per group of jobs")
    parser.add_argument("--kinds", nargs="+", default=INPUT_KINDS, choices=INPUT_KINDS)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    multiprocessing.set_start_method("fork")  # the fastest start method for cleanlab's workers
    print(f"{describe_hardware()}; input on {args.device}; cleanlab {cleanlab.__version__}.")
    print("Milliseconds: cj-lightning / cleanlab.")
    columns = ["`confident_joint`", "`find_label_issues`", "`audit`", "Metric", "cleanlab batched"]
    print_row(["Input", "One read", *columns], header=True)
    for kind in args.kinds:
        for row_count, class_count in SHAPES:
            logits, labels = generate_predictions(row_count, class_count, kind)
            probs = logits.softmax(1).to(args.device, torch.float16 if kind == "float16" else torch.float32)
            cells = measure_cells(probs, labels.to(args.device), args.seconds)
            print_row([f"{row_count:,}×{class_count}, {kind}", *cells])


if __name__ == "__main__":
    main()
