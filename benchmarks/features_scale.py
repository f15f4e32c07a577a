"""Time and peak memory of `audit_features` on synthetic embeddings with wrong labels and planted near-duplicates.

python -m benchmarks.features_scale [ROW_COUNT ...]
"""

import argparse
import multiprocessing
import resource
import time

import torch
from sklearn.metrics import f1_score

from benchmarks.measuring import describe_hardware, print_row
from cj_lightning import audit_features

WIDTH, CLASS_COUNT, CHUNK_ROW_COUNT = 384, 100, 10_000


def measure_audit(row_count: int) -> list[str]:
    """10% of the labels are redrawn, and the last 1% of the rows are copies of the first, with noise of 0.1 SD."""
    torch.manual_seed(0)
    true, copy_count = torch.randint(CLASS_COUNT, (row_count,)), row_count // 100
    centers, features = 0.3 * torch.randn(CLASS_COUNT, WIDTH), torch.randn(row_count, WIDTH)
    for rows, labels in zip(features.split(CHUNK_ROW_COUNT), true.split(CHUNK_ROW_COUNT), strict=True):
        rows += centers[labels]
    features[-copy_count:] = features[:copy_count] + 0.1 * torch.randn(copy_count, WIDTH)
    true[-copy_count:] = true[:copy_count]
    given = true.where(torch.rand(row_count) > 0.1, torch.randint_like(true, CLASS_COUNT))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start = time.process_time()
    report = audit_features(features, given)
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    found_count = (report.duplicates["duplicate_id"] - report.duplicates["id"] == row_count - copy_count).sum()
    scores = (
        f1_score(given != true, report.samples["flagged"]),
        found_count / copy_count,
        found_count / len(report.duplicates),
    )
    return [f"{row_count:,}", f"{seconds:.1f}", f"{(peak - before) / 2**20:.2f}", *(f"{each:.3f}" for each in scores)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row_counts", type=int, nargs="*", default=[10_000, 100_000, 1_000_000])
    row_counts = parser.parse_args().row_counts
    print(describe_hardware())
    print_row(["Rows", "CPU s", "GiB beyond the input", "F1", "Duplicate recall", "Duplicate precision"], header=True)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:  # a new peak for each size
        for row in pool.imap(measure_audit, row_counts):
            print_row(row)


if __name__ == "__main__":
    main()
